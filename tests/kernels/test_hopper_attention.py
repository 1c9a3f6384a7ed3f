"""Hopper's warp-specialized attention, against float64. Gluon runs only on the GPU."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate
from support.attention import TOLERANCE, assert_same_function, leaves, offsets, one_sequence
from transformer_engine.kernels.attention import attention, gpu
from transformer_engine.kernels.attention.terms import NO_LOGIT, UNBOUNDED, Extras, Rule
from transformer_engine.kernels.launch import backend

BF16 = torch.bfloat16
on_hopper = pytest.mark.skipif(
    DEVICE != "cuda" or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


class Variant(NamedTuple):
    """What the kernels are compiled for."""

    key: int
    value: int
    dtype: torch.dtype = BF16
    sinks: bool = False
    softcap: float = 0.0
    dropout: float = 0.0
    masked: bool = False


class Shape(NamedTuple):
    """What they learn from their plan. A span is as in `Extras`, without the last field."""

    batch: int
    queries: int
    keys: int
    window: tuple[int, int] = (-1, 0)
    bottom_right: bool = False
    spans: tuple[tuple[int, int, int, int], ...] = ()
    heads: tuple[int, int] = (4, 2)
    sequence_first: bool = False


def documents(lengths, gap=0):
    starts = [gap * (i + 1) + sum(lengths[:i]) for i in range(len(lengths))]
    tokens = starts[-1] + lengths[-1] + gap
    return Shape(1, tokens, tokens, spans=tuple((at, n, at, n) for at, n in zip(starts, lengths)))


VARIANTS = {
    "128": Variant(128, 128),
    "64 with sinks": Variant(64, 64, sinks=True),
    "192 and 128": Variant(192, 128),
    "256 capped": Variant(256, 256, softcap=2.0),
    "80": Variant(80, 72),
    "40 with all": Variant(40, 56, torch.float16, True, 3.0, 0.25, True),
    "128 masked": Variant(128, 128, torch.float16, dropout=0.1, masked=True),
}
SHAPES = {
    "one tile": Shape(1, 128, 128, (-1, -1), heads=(1, 1)),
    "causal": Shape(2, 512, 512),
    "ragged": Shape(3, 333, 333, sequence_first=True),
    "full": Shape(2, 65, 449, (-1, -1), heads=(3, 3)),
    "one key": Shape(2, 129, 1, (-1, -1)),
    "window": Shape(1, 1000, 1000, (200, 0), heads=(6, 1)),
    "both sides": Shape(2, 300, 500, (33, 70), True),
    "diagonal": Shape(1, 257, 257, (0, 0)),
    "queries with no key": Shape(1, 450, 130, bottom_right=True),
    "keys with no query": Shape(1, 130, 450),
    "padded": Shape(3, 300, 400, (-1, -1), spans=((0, 300, 0, 1), (0, 0, 0, 64), (0, 129, 0, 383))),
    "padded causal": Shape(2, 260, 260, (-1, 0), True, ((0, 63, 0, 200), (0, 260, 0, 0))),
    "packed": documents([1, 127, 0, 128, 129, 700, 64, 0]),
    "packed with gaps": documents([65, 3, 256, 191], gap=150)._replace(window=(90, 0)),
    "packed across": Shape(1, 400, 600, (-1, -1), spans=((0, 270, 5, 40), (270, 130, 45, 550))),
    "many blocks each": Shape(2, 1100, 1100, (400, 0), heads=(36, 12)),
    "many chunks": documents([1 + 7 * i % 23 for i in range(270)]),
}


def sequences(shape):
    """The batch row, the queries and the keys of each sequence."""
    spans = shape.spans or [(0, shape.queries, 0, shape.keys)] * shape.batch
    for n, (i, queries, j, keys) in enumerate(spans):
        yield n % shape.batch, slice(i, i + queries), slice(j, j + keys)


def new_call(variant, shape):
    """Queries, keys, values and the output's gradient, with NaN for padding, and the terms."""
    (heads, groups), batch = shape.heads, shape.batch
    sizes = (
        (shape.queries, heads, variant.key), (shape.keys, groups, variant.key),
        (shape.keys, groups, variant.value), (shape.queries, heads, variant.value),
    )  # fmt: skip
    tensors = [
        torch.full((batch, *n), torch.nan, dtype=variant.dtype, device=DEVICE) for n in sizes
    ]
    for row, queries, keys in sequences(shape):
        for tensor, tokens in zip(tensors, (queries, keys, keys, queries)):
            tensor[row, tokens].normal_()
    packed, hidden = len(shape.spans) > batch, None
    if variant.masked:
        hidden = torch.rand(batch, 1, 1, shape.keys, device=DEVICE) < 0.3
        hidden[-1, ..., 130:] = False
    extras = Extras(
        sinks=torch.randn(heads, device=DEVICE) if variant.sinks else None,
        hidden=hidden,
        spans=torch.tensor([(*n, 0) for n in shape.spans]).int().to(DEVICE)
        if shape.spans
        else None,
        seed=torch.tensor([5, -77]).int().to(DEVICE) if variant.dropout else None,
    )
    rule = Rule(
        variant.key**-0.5, *(UNBOUNDED if side < 0 else side for side in shape.window),
        shape.bottom_right, softcap=variant.softcap, dropout=variant.dropout,
        sequence_first=shape.sequence_first, packed=packed, max_logit=variant.sinks,
    )  # fmt: skip
    return tensors, extras, rule


def computed(tensors, extras, rule):
    """The output, dq, dk, dv, the log-sum-exp and any largest logits and gradient of the sinks."""
    turn = (lambda t: t.transpose(0, 1)) if rule.sequence_first else (lambda t: t)
    batch, queries, heads, _ = tensors[0].shape
    q, k, v, grad = (turn(t).contiguous() for t in tensors)
    out, dq, dk, dv = (torch.full_like(t, torch.nan) for t in (grad, q, k, v))
    lse, peak, delta = torch.full((3, batch, heads, queries), torch.nan, device=DEVICE)
    terms = extras, rule, backend.chip_of(q)
    gpu.hopper.forward(q, k, v, out, lse, peak if rule.max_logit else None, *terms)
    gpu.hopper.backward(grad, q, k, v, out, lse, dq, dk, dv, delta, *terms)
    results = [*map(turn, (out, dq, dk, dv)), lse]
    if extras.sinks is not None:
        results += peak, gpu.sinks.gradient(extras.sinks, lse, delta)
    return results


def dropout_factors(shape, extras, rule):
    """With equal logits, and the identity for values, the reference's output shows its mask."""
    q = torch.zeros(shape.batch, shape.queries, shape.heads[0], 1, device=DEVICE).double()
    v = torch.eye(shape.keys).to(q)[None, :, None].expand(shape.batch, -1, -1, -1)
    terms = Extras(seed=extras.seed), Rule(1.0, dropout=rule.dropout)
    return shape.keys * attention.forward(q, v[..., :1], v, *terms)[0].transpose(1, 2)


def exact(shape, tensors, extras, rule):
    """As `computed`."""
    *qkv, grad = (t.double().nan_to_num().requires_grad_() for t in tensors)
    q, k, v = qkv
    sinks = None if extras.sinks is None else extras.sinks.double().requires_grad_()
    kept = dropout_factors(shape, extras, rule) if rule.dropout else None
    out = torch.zeros_like(grad)
    lse, peak = q.new_full((2, shape.batch, shape.heads[0], shape.queries), NO_LOGIT)
    for row, i, j in sequences(shape):
        if i.start == i.stop or j.start == j.stop:
            continue
        y, z = one_sequence(
            q[row, i], k[row, j], v[row, j], window=shape.window, bottom_right=shape.bottom_right,
            hidden=None if extras.hidden is None else extras.hidden[row, ..., j], sinks=sinks,
            softcap=rule.softcap, kept=1 if kept is None else kept[row, :, i, j],
        )  # fmt: skip
        out[row, i] = y.unflatten(1, (shape.heads[0], -1))
        z = z.detach().clamp(min=NO_LOGIT)
        lse[row, :, i], peak[row, :, i] = z.logsumexp(2), z.amax(2)
    if sinks is None:
        return [out, *torch.autograd.grad(out, qkv, grad), lse]
    *grads, d_sinks = torch.autograd.grad(out, [*qkv, sinks], grad)
    return [out, *grads, lse.logaddexp(sinks[:, None]), peak, d_sinks]


def errors(variant, shape):
    """Each result's error, as a fraction of what is allowed."""
    call = new_call(variant, shape)
    actual, expected = computed(*call), exact(shape, *call)
    assert all(map(torch.equal, actual, computed(*call))), "it does not repeat, or holds NaN"
    found = {}
    for name, got, want in zip(("out", "dq", "dk", "dv", "lse", "peak", "sinks"), actual, expected):
        wrong = got.double() - want
        if name in ("lse", "peak"):
            found[name] = (wrong.abs() / (1 + want.abs())).max().item() / 1e-4
            continue
        # Token by token, as one wrong row would be lost in a sum. A gradient may cancel to zero.
        wrong, want = (t.flatten(2) if t.ndim > 1 else t for t in (wrong, want))
        terms = wrong.new_full(wrong.shape[:-1], shape.queries if name == "sinks" else 1)
        for row, i, j in sequences(shape):
            if name == "dk" and j.stop - j.start == 1:  # only each query's rounding is left
                terms[row, j] = max(i.stop - i.start, 1)
        size = want.norm(dim=-1).maximum(0.5 * (want.shape[-1] * terms).sqrt())
        found[name] = (wrong.norm(dim=-1) / size).max().item() / TOLERANCE[variant.dtype]
    return found


@on_hopper
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option_at_each_ragged_edge(variant):
    for name, shape in SHAPES.items():
        found = errors(VARIANTS[variant], shape)
        assert all(error < 1 for error in found.values()), (name, found)


@on_hopper
@pytest.mark.parametrize("packed", [False, True], ids=["windowed", "packed"])
def test_the_module_reaches_them_and_replays_at_other_lengths(packed):
    module = te.DotProductAttention(
        4, 128, num_gqa_groups=2, qkv_format="thd" if packed else "bshd", window_size=(150, 0),
        attn_mask_type="padding_causal" if packed else "causal",
    )  # fmt: skip
    with mock.patch.object(gpu.attention, "_launch", side_effect=AssertionError):
        for tokens in (300, 300, 300, 300, 77, 640, 513, 300):
            lengths = [tokens // 3, tokens - tokens // 3] if packed else [tokens]
            (joined,) = leaves((tokens, 8, 128), dtype=BF16)
            qkv, ends = joined.split([4, 2, 2], 1), offsets(lengths)
            if packed:
                actual = module(*qkv, cu_seqlens_q=ends, cu_seqlens_kv=ends)
            else:
                actual = module(*(t[None] for t in qkv))[0]
            parts = zip(*(t.split(lengths) for t in qkv))
            expected = torch.cat([one_sequence(*part, window=(150, 0))[0] for part in parts])
            assert_same_function(actual, expected, [joined])


@on_hopper
@pytest.mark.parametrize("shift", [-100, 170])
def test_shifted_diagonals_under_a_larger_softmax(shift):
    """As context parallelism calls them."""
    q, k, v = torch.randn(3, 1, 600, 2, 128).to(DEVICE, BF16)
    spans = [[0, 280, 0, 360, shift], [280, -5, 360, 0, 0], [320, 280, 400, 200, -shift]]
    terms = Extras(spans=torch.tensor(spans).int().to(DEVICE)), Rule(0.1, 200, 0, packed=True)

    def both_passes():
        out, lse, _ = attention.forward(q, k, v, *terms)
        return out, lse.exp(), *attention.backward(q.cos(), q, k, v, out, lse + 1, *terms)[:3]

    actual = both_passes()
    with simulate.reference():
        assert max(map(relative_error, actual, both_passes())) < TOLERANCE[BF16]


@on_hopper
def test_a_cuda_graph_follows_its_offsets_and_wrong_ones_give_nan():
    module = te.DotProductAttention(2, 128, qkv_format="thd", attn_mask_type="padding_causal")
    qkv, ends = leaves(*[(400, 2, 128)] * 3, dtype=BF16), offsets([100, 300])

    def step():
        out = module(*qkv, cu_seqlens_q=ends, cu_seqlens_kv=ends)
        return out.detach(), *torch.autograd.grad(out, qkv, out.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for lengths in ([399, 1], [130, 130]):
        ends.copy_(offsets(lengths))
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
    ends.copy_(offsets([300, -100]))
    graph.replay()
    assert replayed[0].isnan().all()


@on_hopper
def test_the_deterministic_setting_takes_plain_calls_there():
    module, qkv = te.DotProductAttention(2, 128), leaves(*[(384, 2, 2, 128)] * 3, dtype=BF16)
    spy = mock.patch.object(gpu.hopper, "backward", wraps=gpu.hopper.backward)
    torch.use_deterministic_algorithms(True)
    try:
        with simulate.fresh_traces(), spy as backward:
            runs = [torch.autograd.grad(module(*qkv).square().sum(), qkv) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert backward.called
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@st.composite
def shapes(draw):
    lengths, sides = st.sampled_from([129, 0, 1, 64, 128, 300]), st.sampled_from([-1, 0, 70, 128])
    pairs = draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4))
    band, gap = (draw(st.tuples(sides, sides)), draw(st.booleans())), draw(lengths)
    if len(pairs) == 1 or draw(st.booleans()):
        return Shape(len(pairs), 300, 301, *band, tuple((0, i, 0, j) for i, j in pairs))
    spans, i, j = [], gap, 0
    for queries, keys in pairs:
        spans.append((i, queries, j, keys))
        i, j = i + queries + gap, j + keys + 1
    return Shape(1, i + 1, j, *band, tuple(spans))


@settings(max_examples=6)
@given(shape=shapes())
def test_a_plan_has_each_logit_and_each_token_once(triton_path, shape):
    (q, k, _, _), extras, rule = new_call(Variant(8, 8), shape)
    band = torch.zeros(shape.batch, shape.queries, shape.keys)
    for row, i, j in sequences(shape):
        queries, keys = band[row, i, j].shape
        offset = shape.bottom_right * (keys - queries)
        band[row, i, j] = (
            torch.ones(queries, keys).tril(offset + rule.right).triu(offset - rule.left)
        )
    for work, expected in zip(gpu.hopper_plan.plan(q, k, extras.spans, rule, 2), (band, band.mT)):
        seen, results = torch.zeros_like(expected), torch.zeros(expected.shape[:2])
        for record in work.table[work.first :][: work.chunks * work.chunk].tolist():
            batch, row, rows, written, column, columns, low, high = record[:8]
            part = torch.ones(rows, columns).tril(high).triu(low)
            seen[batch, row : row + rows, column : column + columns] += part
            results[batch, row : row + written] += 1
        assert torch.equal(seen, expected)
        assert results.eq(1).all()


def test_the_sinks_gradient_sums_several_blocks(triton_path):
    sinks, (lse, delta) = torch.randn(3), torch.randn(2, 5, 3, 1001)
    lse = lse.logaddexp(sinks[:, None])
    expected = -((sinks[:, None] - lse.double()).exp() * delta).sum((0, 2))
    actual = gpu.sinks.gradient(*(t.to(DEVICE) for t in (sinks, lse, delta)))
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-4, rtol=1e-4)
