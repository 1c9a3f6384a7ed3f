"""Attention over several ranks gives one process's outputs and gradients."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.attention import leaves, offsets
from support.modules import ERROR, flat, step
from support.ranks import run_ranks
from support.reference import randomized
from support.steps import RECIPES
from transformer_engine.engine.attention import context_parallel
from transformer_engine.pytorch.attention import DotProductAttention

COMM_TYPES = "p2p", "all_gather", "a2a"
#: The module's options, and the call's.
CASES = [
    (dict(), dict()),
    (dict(qkv_format="bshd", attn_mask_type="no_mask"), dict(checkpoint_core_attention=True)),
    (
        dict(window_size=(5, 0), softmax_type="learnable", softcap=2.0, return_max_logit=True),
        dict(),
    ),
    (dict(attn_mask_type="no_mask", window_size=(3, 9)), dict(core_attention_bias_type="alibi")),
    (dict(attn_mask_type="causal_bottom_right"), dict()),
    (dict(attn_mask_type="padding_causal"), dict(cu_seqlens_q=[13, 32])),
    (dict(qkv_format="thd", attn_mask_type="padding"), dict(cu_seqlens_q=[8, 0, 24])),
    (
        dict(
            qkv_format="thd",
            attn_mask_type="padding_causal",
            window_size=(6, 0),
            kv_channels=(8, 4),
        ),
        dict(cu_seqlens_q=[11, 3], cu_seqlens_q_padded=[16, 8]),
    ),
]


def _share(lengths, group=None):
    """This rank's positions among sequences of those lengths."""
    group = group or dist.group.WORLD
    size, rank = group.size(), group.rank()
    sequences = torch.arange(sum(lengths)).split(lengths)
    return torch.cat([s.tensor_split(2 * size)[c] for s in sequences for c in (rank, -1 - rank)])


def _compare(comm_type, options, call, compiled=False, recipe=None):
    attention = DotProductAttention(8, **{"kv_channels": 8, "num_gqa_groups": 4, **options})
    layout, lengths = attention.qkv_format, [32]
    if layout == "thd":
        lengths = call.get("cu_seqlens_q_padded", call["cu_seqlens_q"])
        lengths = [*lengths, 32 - sum(lengths)]
    dim, key_lengths = (
        max(layout.find("s"), 0),
        [48] if "right" in attention.attn_mask_type else lengths,
    )
    heads = (8, 8), (4, 8), (4, attention.hidden_size_per_attention_head_v)
    whole = [
        torch.randn(sum(n), *(2,) * (layout != "thd"), *head).movedim(0, dim).requires_grad_()
        for n, head in zip((lengths, key_lengths, key_lengths), heads)
    ]
    call = {
        name: offsets(value) if isinstance(value, list) else value for name, value in call.items()
    }
    parameters = [torch.nn.init.normal_(p) for p in attention.parameters()]

    def run(tensors):
        with te.autocast(recipe is not None, recipe=recipe):
            result = attention(*tensors, **call)
        out, *largest = result if attention.return_max_logit else (result,)
        grad = out.detach().cos()
        grad = grad.mul(8).round() / 8 if recipe else grad  # E4M3 holds these exactly
        return out, *torch.autograd.grad(out, [*tensors, *parameters], grad), *largest

    expected = list(run(whole))
    shares = [_share(n) for n in (lengths, lengths, key_lengths, key_lengths)]
    expected[:4] = [t.index_select(dim, share) for t, share in zip(expected, shares)]
    attention.set_context_parallel_group(dist.group.WORLD, None, None, comm_type)
    if compiled:
        attention.compile(backend="aot_eager")
    actual = run([t.index_select(dim, share) for t, share in zip(whole, shares[1:])])
    if parameters:
        dist.all_reduce(actual[4])
    # In FP8, a chunk's own scale changes only what is subnormal.
    assert max(map(relative_error, actual, expected)) < (1e-3 if recipe else 1e-5), (options, call)


def _all_cases(comm_type):
    for options, call in CASES:
        _compare(comm_type, options, call)
    if dist.get_world_size() == 2:
        _compare(comm_type, *CASES[0], compiled=True)
        for case, name in zip(CASES, itertools.cycle(["current", "block"])):
            _compare(comm_type, *case, recipe=RECIPES[name](fp8_dpa=True))


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("size", [2, 4])
def test_agrees_with_one_process(size, comm_type):
    run_ranks(size, _all_cases, comm_type)


def _layers():
    """A layer with RoPE. Each rank's scales are its own, so FP8's errors are independent."""
    whole, share = randomized(te.TransformerLayer(32, 64, 4, None, 1e-5, 0, 0)), _share([32])
    x, dy = torch.randn(2, 32, 2, 32)
    angles = te.RotaryPositionEmbedding(8)(32)
    for name, comm_type in zip([None] * 3 + [*RECIPES], itertools.cycle(COMM_TYPES)):
        one, part = copy.deepcopy(whole), copy.deepcopy(whole)
        part.set_context_parallel_group(dist.group.WORLD, None, None, comm_type)
        for _ in range(1 + (name == "delayed")):
            y, dx, grads = flat(step(one, name, x, dy, rotary_pos_emb=angles))
            actual = flat(step(part, name, x[share], dy[share], rotary_pos_emb=angles))
        dist.all_reduce(actual[2])
        error = max(map(relative_error, actual, (y[share], dx[share], grads)))
        assert error < (ERROR[name] if name else 1e-5), (name, comm_type, error)


@pytest.mark.parametrize("size", [2, 4])
def test_a_layer_with_rope_under_every_recipe(size):
    run_ranks(size, _layers)


def _delayed_fp8_attention():
    attention = DotProductAttention(2, 8, cp_group=dist.group.WORLD, cp_comm_type="a2a")
    qkv = torch.ones(3, 16, 1, 2, 8)
    qkv[..., 1, :] = 7  # the head that rank 1 attends with
    with te.autocast(recipe=RECIPES["delayed"](fp8_dpa=True)):
        attention(*qkv)
    return attention.fp8_meta["scaling_fwd"].scale[2].item()


def test_ranks_agree_on_attentions_delayed_scale():
    assert run_ranks(2, _delayed_fp8_attention) == [448 / 7] * 2


class ThreadGroup:
    """Threads as ranks, which lets them share one GPU. Its methods stand in for collectives."""

    def __init__(self, size):
        self.barrier, self.posted = threading.Barrier(size, timeout=300), [None] * size
        self.local = threading.local()

    def size(self):
        return len(self.posted)

    def rank(self):
        return self.local.rank

    def _everyones(self, own):
        self.posted[self.rank()] = own.clone()
        self.barrier.wait()
        posted = list(self.posted)
        self.barrier.wait()
        return posted

    def all_to_all_single(self, out, own, group):
        out.copy_(torch.stack([each[self.rank()] for each in self._everyones(own)]))

    def all_gather(self, outs, own, group):
        outs[:] = self._everyones(own)

    def reduce_scatter(self, out, parts, group):
        out.copy_(sum(self._everyones(torch.stack(parts)))[self.rank()])

    def start_shift(self, own, group):
        return self._everyones(own)[self.rank() - 1], []


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel for this GPU")
@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_the_devices_kernels_serve_four_ranks(comm_type, packed, in_fp8, monkeypatch):
    """In 16 bits and in FP8, with a window, the error is that of one device's kernels."""
    group, lengths = ThreadGroup(4), [1096, 0, 328] if DEVICE == "cuda" else [48, 0, 16]
    for name in ("all_to_all_single", "all_gather", "reduce_scatter"):
        monkeypatch.setattr(context_parallel.dist, name, getattr(group, name))
    monkeypatch.setattr(context_parallel.collectives, "start_shift", group.start_shift)
    lengths, call = (lengths, dict(cu_seqlens_q=offsets(lengths))) if packed else (lengths[:1], {})
    tokens = (sum(lengths),) + (2,) * (not packed)
    *qkv, dy = leaves(*[(*tokens, n, 128) for n in (8, 4, 4, 8)], dtype=torch.bfloat16)
    options = dict(qkv_format="thd", attn_mask_type="padding_causal") if packed else {}

    def run(tensors, dy, recipe, cp_group=None):
        attention = DotProductAttention(8, 128, 4, window_size=(lengths[0] // 2, 0), **options)
        attention.cp_group, attention.cp_comm_type = cp_group, comm_type
        tensors = [each.detach().requires_grad_() for each in tensors]
        with te.autocast(recipe is not None, recipe=recipe):
            out = attention(*tensors, **call)
        return out, *torch.autograd.grad(out, tensors, dy.flatten(-2))

    recipe = RECIPES["current"](fp8_dpa=True) if in_fp8 else None
    exact, whole = run([t.double() for t in qkv], dy.double(), None), run(qkv, dy, recipe)

    def on_rank(rank):
        group.local.rank = rank
        share = _share(lengths, group)
        with torch.autograd.set_multithreading_enabled(False):
            own = run([each[share] for each in qkv], dy[share], recipe, group)
        return [
            relative_error(part, wanted[share]) / relative_error(one[share], wanted[share])
            for part, one, wanted in zip(own, whole, exact)
        ]

    with ThreadPoolExecutor(4) as pool:
        ratios = [*itertools.chain(*pool.map(on_rank, range(4)))]
    assert min(ratios) > 0.5 and max(ratios) < (1.2 if in_fp8 else 2), ratios


def _dropout(comm_type):
    """The output is linear in the values, so <out, grad> = <v, dv> if backward drops alike."""
    attention = DotProductAttention(
        2, 8, None, 0.5, cp_group=dist.group.WORLD, cp_comm_type=comm_type
    )
    torch.manual_seed(dist.get_rank())
    q, k, v = torch.randn(3, 16, 1, 2, 8, dtype=torch.float64)
    out = attention(q, k, v.requires_grad_())
    grad = torch.randn_like(out)
    out.backward(grad)
    assert relative_error(out, attention.eval()(q, k, v)) > 0.3
    return ((out * grad).sum() - (v * v.grad).sum()).item()


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_dropout(comm_type):
    assert abs(sum(run_ranks(2, _dropout, comm_type))) < 1e-10


def _refusals():
    attention, x = DotProductAttention(3, 8, cp_group=dist.group.WORLD), torch.zeros(4, 1, 3, 8)
    with pytest.raises(ValueError, match="two equal chunks"):
        attention(x[:3], x[:3], x[:3])
    with pytest.raises(RuntimeError, match="multiples of 4"):
        attention(*[x[:, 0]] * 3, None, "thd", offsets([3, 5]), attn_mask_type="padding")
    with pytest.raises(NotImplementedError, match="core_attention_bias"):
        attention(x, x, x, core_attention_bias_type="post_scale_bias", core_attention_bias=x)
    with pytest.raises(ValueError, match=r"cp_comm_type.*'ring'"):
        attention.set_context_parallel_group(dist.group.WORLD, None, None, "ring")
    attention.set_context_parallel_group(dist.group.WORLD, None, None, "a2a")
    with pytest.raises(ValueError, match="3 key heads among 2 ranks"):
        attention(x, x, x)


def test_every_rank_refuses_bad_input():
    run_ranks(2, _refusals)


def _alibi_by_heads():
    q, k, v = torch.randn(3, 9, 1, 6, 8)
    expected = DotProductAttention(6, 8)(q, k, v, core_attention_bias_type="alibi")
    attention, rank = DotProductAttention(6, 8, tp_size=2), dist.get_rank()
    attention.set_tensor_parallel_group(dist.group.WORLD)
    actual = attention(*(t.chunk(2, 2)[rank] for t in (q, k, v)), core_attention_bias_type="alibi")
    return relative_error(actual, expected.chunk(2, 2)[rank])


def test_tensor_parallel_ranks_take_their_own_alibi_slopes():
    assert max(run_ranks(2, _alibi_by_heads)) < 1e-6
