"""Casts inside RoPE and attention's kernel give the bytes, scales and amaxes of separate ones."""

import collections
import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from support import DEVICE, simulate
from support.attention import leaves, offsets
from support.compiler import run_in_compiler
from support.modules import emulation_is_expected
from support.steps import assert_same, state_of
from transformer_engine.common import recipe as recipes
from transformer_engine.engine.attention import fp8, heads
from transformer_engine.kernels.attention import fp8_codes, rope
from transformer_engine.kernels.attention.fp8_codes import Scaling
from transformer_engine.kernels.attention.rope import CosSin, Positions, QKVLayout, Rotation
from transformer_engine.kernels.attention.terms import Rule
from transformer_engine.kernels.cast import cast
from transformer_engine.kernels.cast.formats import E5M2, CastSpec, ScaleRef, Scheme

pytestmark = [
    emulation_is_expected,
    pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel"),
    pytest.mark.usefixtures("triton_path"),
]
BF16 = torch.bfloat16
DELAYED = recipes.DelayedScaling(fp8_dpa=True, amax_history_len=4)
#: A layout, the width that turns, the rule, the first two dimensions, and any spans.
CASES = {
    "grouped": (QKVLayout(10, 2, 64, True, False, 0), 64, dict(sequence_first=True), (19, 2), None),
    "padded": (
        QKVLayout(3, 3, 32, False, True, 1), 12, {}, (2, 21), [[0, 21, 3, 9, 0], [2, 5, 0, 0, 0]],
    ),
    "packed": (
        QKVLayout(2, 1, 128, False, False, 0), 128, dict(packed=True), (40, 1),
        [[1, 9, 1, 7, 0], [12, 0, 12, 0, 0], [12, 20, 14, 26, 0]],
    ),
    "unrotated": (QKVLayout(4, 2, 16, True, False, 1), 0, {}, (1, 9), None),
}  # fmt: skip


def one(value):
    return torch.tensor([value], device=DEVICE)


def rotation_of(name, dtype):
    layout, width, _, tokens, _ = CASES[name]
    kinds = layout.heads + 2 * layout.groups
    sizes = torch.logspace(-2, 1, kinds)[:, None]  # so that each group has a scale of its own
    qkv = (torch.randn(*tokens, kinds, layout.head_dim) * sizes).flatten(2).to(DEVICE, dtype)
    angles = torch.randn(40, 1, 1, width, device=DEVICE) if width else None
    return Rotation(qkv, layout, angles, angles)


def encoded(name, tensors, given, rotations):
    """The values of the codes that attention reads, their scales, and the amax."""
    rule, spans, amax = Rule(1.0, **CASES[name][2]), CASES[name][4], one(0.0)
    spans = spans and torch.tensor(spans, dtype=torch.int32, device=DEVICE)
    tensors = [each.transpose(0, 1) if rule.packed else each for each in tensors]
    codes = fp8_codes.encode(tensors, spans, rule, Scaling(given=given), amax, rotations)
    decoded = enumerate(fp8_codes.decode(codes, torch.float32, rule))
    return [fp8_codes.real_tokens(x, spans, rule, i > 0) for i, x in decoded], codes.scales, amax


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_rope_writes_attentions_codes(name, delayed):
    rotation = rotation_of(name, torch.float16 if name == "padded" else BF16)
    if name == "packed":  # gaps may hold anything
        rotation.qkv[0], rotation.qkv[10] = 1e6, torch.inf
    given, parts = one(24.0) if delayed else None, rope.split_qkv(*rotation)
    actual = encoded(name, [torch.zeros_like(each) for each in parts], given, {0: rotation})
    with simulate.reference():
        assert_same(actual, encoded(name, parts, given, {}))


@pytest.mark.parametrize("delayed", [False, True])
def test_queries_and_keys_that_turn_by_themselves(delayed):
    """As after QK norms, and by a table of cosines and sines."""
    q, k, v = (torch.randn(2, 21, n, 32, device=DEVICE, dtype=BF16) for n in (6, 3, 3))
    table, given = CosSin(*torch.randn(2, 21, 32, device=DEVICE)), one(24.0) if delayed else None
    rotations = {
        which: Rotation(x, QKVLayout(x.shape[2], 0, 32, False, False, 1), table, None)
        for which, x in enumerate((q, k))
    }
    actual = encoded("padded", (q, k, v), given, rotations)
    turned = [rope.rotate(x, table, False, 1) for x in (q, k)]
    with simulate.reference():
        assert_same(actual, encoded("padded", (*turned, v), given, {}))


def merged(name, grads, rotation):
    layout, angles = rotation[1:3]
    shape = *CASES[name][3], rotation.qkv.shape[2]
    return heads.Merged(shape, BF16, tuple(grads), layout, angles, angles, Positions())


@pytest.mark.parametrize("name", CASES)
def test_rope_casts_the_projections_gradient(name):
    rotation, spec = (
        rotation_of(name, BF16),
        CastSpec(Scheme("given", E5M2, inf_to_nan=True), col=True),
    )
    grads = rope.split_qkv(*rotation)
    fused, apart = (ScaleRef(one(300.0), one(0.0)) for _ in range(2))
    with mock.patch.object(rope, "merge_qkv", None):
        actual = merged(name, grads, rotation).encode(spec, fused)
    whole = merged(name, grads, rotation).matrix()
    with simulate.reference():
        expected = cast.cast(whole, spec, apart)
    for a, b in zip(actual[:2], expected[:2]):
        assert_same((a.data.float(), a.scale), (b.data.float(), b.scale))
    assert fused.amax == apart.amax

    grads[2][0, 0, 0, 0] = torch.inf
    assert merged(name, grads, rotation).encode(spec, fused).row.data.float().isnan().any()
    assert fused.amax == torch.inf


@contextlib.contextmanager
def separate_casts():
    with (
        simulate.untraced(),
        mock.patch.object(heads, "_can_cast", lambda *_: False),
        mock.patch.object(fp8.Attended, "encode", fp8.lazy.Lazy.encode),
    ):
        yield


@contextlib.contextmanager
def fused_casts():
    """Yields a count of them, by what they write."""
    counts = collections.Counter()

    def counting(owner, name, key, counts_if=lambda *_: True):
        original = getattr(owner, name)

        def call(*args):
            counts[key] += bool(counts_if(*args))
            return original(*args)

        return mock.patch.object(owner, name, call)

    with (
        simulate.fresh_traces(),
        counting(rope.gpu.rope, "encode", "heads"),
        counting(rope, "encode_merged", "gradient"),
        counting(fp8.Attended, "encode_rows", "output", lambda _, row, __: row),
    ):
        yield counts


PACKED = dict(qkv_format="thd", attn_mask_type="padding_causal")
#: A module's options, and the lengths behind its call's offsets.
LAYERS = {
    "sbhd": ({}, {}),
    "bshd": (dict(qkv_format="bshd", qkv_weight_interleaved=False), {}),
    "qk_norm": (dict(qk_norm_type="RMSNorm", qk_norm_before_rope=True), {}),
    "packed": (PACKED, dict(cu_seqlens_q=[9, 5], cu_seqlens_q_padded=[12, 8])),
    "two_offsets": (PACKED, dict(cu_seqlens_q=[9, 5], cu_seqlens_kv=[9, 5])),
}


def train(name, recipe, lengths, repeats=False):
    options, call = LAYERS[name]
    torch.manual_seed(0)
    layer = te.MultiheadAttention(
        64, 2, 64, 0.0, num_gqa_groups=1, bias=False, params_dtype=BF16, fuse_qkv_params=True,
        **options,
    )  # fmt: skip
    angles, results = te.RotaryPositionEmbedding(64)(max(lengths)).to(DEVICE), []
    run = functools.partial(checkpoint, layer, use_reentrant=False) if repeats else layer
    for length in lengths:
        tokens = {"sbhd": (length, 2), "bshd": (2, length), "thd": (length,)}[layer.qkv_format]
        x, dy = leaves(*[(*tokens, 64)] * 2, dtype=BF16)
        with te.autocast(recipe=recipe):
            y = run(x, rotary_pos_emb=angles, **{k: offsets(v) for k, v in call.items()})
        y.backward(dy.detach())
        results += [y, x.grad, *state_of(layer)]
    return results


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *((name, DELAYED) for name in LAYERS),
        ("bshd", recipes.DelayedScaling()),
        ("sbhd", recipes.Float8CurrentScaling(fp8_dpa=True)),
    ],
)
def test_a_layer_trains_to_the_same_bits(name, recipe):
    lengths = (20, 20, 20, 333, 1000)
    if DEVICE == "cpu":  # the interpreter is slow, so only one case gets as far as a replay
        lengths = (20, 20, 21) if name == "packed" else (20,)
    with separate_casts():
        expected = train(name, recipe, lengths)
    with fused_casts() as counts:
        assert_same(train(name, recipe, lengths), expected)
    is_hopper = DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert bool(counts["heads"]) == recipe.fp8_dpa
    assert bool(counts["gradient"]) == recipe.delayed()
    assert bool(counts["output"]) == (is_hopper and recipe is DELAYED)


def compile_a_recomputed_step():
    with simulate.compiled_only(90) as built:
        train("bshd", DELAYED, (20,), repeats=True)
    assert len({each.hash for each in built if each.name == "_hopper_fp8_forward"}) == 2


def test_a_repeated_forward_pass_casts_with_no_amax():
    if DEVICE == "cpu":
        run_in_compiler(compile_a_recomputed_step)
    else:
        assert_same(*(train("bshd", DELAYED, (20,) * 3, repeats) for repeats in (True, False)))


def test_a_change_to_attentions_output_is_caught():
    attention = te.DotProductAttention(2, 64, qkv_format="bshd")
    with te.autocast(recipe=DELAYED):
        out = attention(*leaves(*[(1, 20, 2, 64)] * 3, dtype=BF16))
    with pytest.raises(RuntimeError, match="inplace"):
        out.mul_(2).sum().backward()
