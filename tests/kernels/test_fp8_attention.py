"""FP8 attention's passes against float64: Hopper's kernels there, and elsewhere the emulation.

Each setting below is a variant to compile, so tests share them.
"""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from support import DEVICE, relative_error, simulate
from support.attention import one_sequence
from transformer_engine.kernels.attention import fp8, fp8_codes
from transformer_engine.kernels.attention.fp8_codes import Scaling
from transformer_engine.kernels.attention.terms import POISON, UNBOUNDED, Extras, Rule, heads_third

pytestmark = pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel for this GPU")
BF16 = torch.bfloat16
CAUSAL = Rule(128**-0.5, right=0)
#: On inputs that E4M3 holds exactly: the rounding of P and dS, for the output, dq, dk and dv.
ROUNDING = 0.03, 0.07, 0.07, 0.065
windows = st.tuples(*[st.sampled_from([-1, 0, 1, 63, 130])] * 2)


def exact(*shape, dtype=BF16):
    """Normal values, rounded to what any scale near their amax keeps."""
    return torch.randn(shape).mul(16).to(torch.float8_e4m3fn).to(DEVICE, dtype) / 16


def heads(batch, queries, keys, width=128, dtype=BF16, draw=exact):
    """q, k, v and the output's gradient."""
    forms = (queries, 4), (keys, 2), (keys, 2), (queries, 4)
    return [draw(batch, *form, width, dtype=dtype) for form in forms]


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(DEVICE, dtype)


def both_passes(q, k, v, grad, rule, extras=None, scale=None, in_fp8=True):
    """The output and the gradients, and then any amaxes. Without spans it records those."""
    extras, slots = extras or Extras(), torch.zeros(6, 1, device=q.device)
    qkv, *amaxes = slots if extras.spans is None else [None] * 6
    scaling = Scaling(given=scale and torch.tensor([scale], device=q.device))
    codes = fp8_codes.encode((q, k, v), extras.spans, rule, scaling, qkv)
    out, lse, _ = fp8.forward(codes, q.dtype, extras, rule, fp8.Amaxes(None, *amaxes[:2]))
    *grads, _, dsinks = fp8.backward(
        grad, codes, out, lse, extras, rule, False, fp8.Amaxes(*amaxes[2:]), in_fp8
    )
    return out, *grads, dsinks, slots.flatten()


def in_float64(q, k, v, grad, spans, sinks=None, hidden=None, **options):
    """`spans` has each sequence's row of the batch, and its slices of queries and keys."""
    leaves = [t.double().requires_grad_() for t in (q, k, v, *([] if sinks is None else [sinks]))]
    out = torch.zeros_like(leaves[0])
    for row, i, j in spans:
        parts = leaves[0][row, i], leaves[1][row, j], leaves[2][row, j]
        options |= dict(hidden=None if hidden is None else hidden[row, j])
        y, _ = one_sequence(*parts, sinks=None if sinks is None else leaves[3], **options)
        out[row, i] = y.view(parts[0].shape)
    return out.detach(), *torch.autograd.grad(out, leaves, grad.double())


def whole(batch):
    return [(row, slice(None), slice(None)) for row in range(batch)]


def rule_for(window, width=128, **options):
    return Rule(width**-0.5, *(UNBOUNDED if side < 0 else side for side in window), **options)


def assert_close_in_each_token(actual, expected):
    """A wrong token at an edge would vanish in the whole tensor's error."""
    for name, got, want, bound in zip("oqkv", actual, expected, ROUNDING):
        errors, sizes = ((t.double().flatten(2).square().mean(2)) for t in (got - want, want))
        sizes = sizes + 0.02**2  # a row with one key has gradients of zero, but for rounding
        assert errors.sum() <= bound**2 * sizes.sum() * (1 + 64 / sizes.numel()), name
        assert (errors <= (3 * bound) ** 2 * (sizes + sizes.mean() / 4)).all(), name


@given(st.integers(1, 400), st.integers(1, 400), windows, st.booleans(), st.booleans())
@example(640, 640, (-1, 0), False, False)
@example(129, 1100, (-1, -1), False, True)
@example(300, 65, (-1, 0), True, False)
def test_ragged_lengths_and_windows(queries, keys, window, bottom_right, sequence_first):
    tensors = heads(2, queries, keys)
    rule = rule_for(window, bottom_right=bottom_right, sequence_first=sequence_first)
    laid_out = [heads_third(t.transpose(1, 2), rule) for t in tensors]
    actual = [t.transpose(0, 1) if sequence_first else t for t in both_passes(*laid_out, rule)[:4]]
    expected = in_float64(*tensors, whole(2), window=window, bottom_right=bottom_right)
    assert_close_in_each_token(actual, expected)


lengths = st.tuples(st.integers(0, 270), st.integers(0, 270), st.integers(0, 70))


@given(st.lists(lengths, min_size=1, max_size=4), windows)
@example([(128, 128, 0), (0, 0, 0), (1, 1, 0), (257, 257, 3)], (-1, 0))
def test_packed_sequences_with_gaps_and_sinks(sequences, window):
    rows, spans, q_at, k_at = [], [], 0, 0
    for queries, keys, gap in [*sequences, (40, 40, 5)]:
        rows.append([q_at, queries, k_at, keys, 0])
        spans.append((0, slice(q_at, q_at + queries), slice(k_at, k_at + keys)))
        q_at, k_at = q_at + queries + gap, k_at + keys + gap
    tensors, sinks = heads(1, q_at, k_at, 64, torch.float16), normal(4, dtype=torch.float32)
    extras = Extras(sinks=sinks, spans=torch.tensor(rows).to(DEVICE, torch.int32))
    rule = rule_for(window, 64, bottom_right=True, packed=True)
    actual = both_passes(*with_nan_outside(tensors, spans), rule, extras)
    expected = in_float64(*tensors, spans, sinks, window=window, bottom_right=True)
    assert_close_in_each_token(actual, expected)
    assert (actual[4] - expected[4]).norm() < 0.05 * expected[4].norm() + 0.02 * q_at**0.5


def with_nan_outside(tensors, spans):
    spoiled = [torch.full_like(t, torch.nan) for t in tensors]
    for row, i, j in spans:
        for new, old, tokens in zip(spoiled, tensors, (i, j, j, i)):
            new[row, tokens] = old[row, tokens]
    return spoiled


@given(st.lists(lengths, min_size=1, max_size=3), windows)
@example([(270, 270, 0), (0, 0, 0), (5, 0, 0), (64, 129, 0)], (-1, 0))
@example([(270, 270, 70), (200, 260, 33)], (-1, -1))
def test_padded_sequences_with_hidden_keys(sequences, window):
    rows = torch.tensor([[0, queries, 0, keys, 0] for queries, keys, _ in sequences])
    spans = [(i, slice(each[0]), slice(each[1])) for i, each in enumerate(sequences)]
    on_the_left = torch.arange(270) < 2 * torch.tensor(sequences)[:, 2:]
    hidden = (on_the_left | (torch.rand(len(rows), 270) < 0.2) & on_the_left[:, :1]).to(DEVICE)
    tensors = heads(len(rows), 270, 270)
    extras = Extras(hidden=hidden[:, None, None], spans=rows.to(DEVICE, torch.int32))
    actual = both_passes(*with_nan_outside(tensors, spans), rule_for(window), extras)
    assert_close_in_each_token(actual, in_float64(*tensors, spans, hidden=hidden, window=window))


def test_wrong_offsets_give_nan():
    spans = torch.tensor([[0, 70, 0, POISON, 0]]).to(DEVICE, torch.int32)
    extras = Extras(sinks=torch.zeros(4, device=DEVICE), spans=spans)
    out = both_passes(*heads(1, 70, 70, 64, torch.float16), CAUSAL._replace(packed=True), extras)[0]
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("size", "bounds"), [(1, (0.054, 0.107, 0.106, 0.086)), (2, (0.093, 0.148, 0.145, 0.116))]
)
def test_the_error_is_within_nvidias(size, bounds):
    q, k, v, grad = heads(2, *[2048 if DEVICE == "cuda" else 256] * 2, draw=normal)
    tensors = q * size, k * size, v, grad
    actual = both_passes(*tensors, CAUSAL, scale=32.0)
    errors = [*map(relative_error, actual, in_float64(*tensors, whole(2), window=(-1, 0)))]
    assert all(0.02 < error < bound for error, bound in zip(errors, bounds)), errors
    torch.testing.assert_close(both_passes(*tensors, CAUSAL, scale=32.0), actual, rtol=0, atol=0)


def test_amaxes():
    q, k, v, grad = heads(2, 200, 200)
    out, dq, dk, dv, _, amaxes = both_passes(q, k, v, grad, CAUSAL, scale=1.0)
    groups = (q, k, v), (out,), (torch.ones(1),), (grad,), (dq, dk, dv)
    expected = [max(t.abs().max().item() for t in group) for group in groups]
    assert amaxes[:5].tolist() == pytest.approx(expected, rel=2**-8)
    d_weights = torch.einsum("bihd,bjhd->bhij", grad.float(), v.float().repeat_interleave(2, 2))
    assert d_weights.abs().max() < amaxes[5] < 20 * d_weights.abs().max()


@pytest.mark.parametrize("lead", [4.0, 8.0, 12.0])
def test_a_dominant_key_does_not_flush_the_others(lead):
    q, k, v, grad = heads(1, 16, 4096)
    q, k = torch.ones_like(q), k / 8
    k[:, 77] = lead * 128**-0.5
    out = both_passes(q, k, torch.ones_like(v), grad, Rule(128**-0.5))[0]
    assert (out - 1).abs().max() < 2**-7
    v = torch.ones_like(v)
    v[:, 77] = 0  # the output is now the others' share
    k = fp8_codes.decode(fp8_codes.encode((q, k, v), None, CAUSAL, Scaling()), BF16, CAUSAL)[1]
    out = both_passes(q, k, v, grad, Rule(128**-0.5))[0]
    # At worst, the weights that share the dominant key's tile are lost: one tile in 32.
    assert relative_error(out, in_float64(q, k, v, grad, whole(1))[0]) < 1 / 30


@pytest.mark.parametrize("long_side", ["keys", "queries"])
def test_the_error_does_not_grow_with_the_sums(long_side):
    """Terms of one sign show a sum that is kept in too few bits."""
    length = 100_000 if DEVICE == "cuda" else 3000
    q, k, v, grad = heads(1, *((8, length) if long_side == "keys" else (length, 8)))
    q, v, grad = q.abs(), v.abs(), grad.abs()
    k[:, 5] = 1.0 if long_side == "keys" else 0.125  # the key to be found
    k[:, :, :, 0] = v[:, :, :, 0] = k[:, :, :, 1].sign().clamp(min=0) * 4
    actual = both_passes(q, k, v, grad, Rule(128**-0.5))
    errors = [*map(relative_error, actual, in_float64(q, k, v, grad, whole(1)))]
    assert errors[0] < ROUNDING[0] and errors[3] < 0.03, errors
    assert max(errors) < 0.15, errors


@pytest.mark.parametrize(("scale", "leak"), [(2.0**-4, 0), (None, 0.012)])
def test_later_values_reach_earlier_outputs_only_through_a_measured_scale(scale, leak):
    q, k, v, grad = heads(1, 200, 200, draw=normal)
    before = both_passes(q, k, v, grad, CAUSAL, scale=scale)[0]
    v[:, 41:] *= 1000
    after = both_passes(q, k, v, grad, CAUSAL, scale=scale)[0]
    assert relative_error(after[:, :41], before[:, :41]) <= leak


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize("size", [0, 1e-30, 8, 100])
def test_logits_of_any_size_give_finite_gradients(size, in_fp8):
    q, k, v, grad = heads(1, 200, 200, draw=normal)
    results = both_passes(q * size, k * size, v, grad, CAUSAL, in_fp8=in_fp8)[:4]
    assert all(t.isfinite().all() for t in results)
    if in_fp8 or size < 100:  # 16-bit tensor cores round logits in the thousands differently
        totals = grad.float().sum(1).unflatten(1, (2, 2)).sum(2)  # if each row's weights add to 1
        assert relative_error(results[3].float().sum(1), totals) < 0.1


@pytest.mark.parametrize("size", [0, 2.0**-60, 2.0**40])
def test_gradients_of_any_size_keep_their_precision(size):
    q, k, v, grad = heads(1, 200, 200)
    expected = [t * size for t in both_passes(q, k, v, grad, CAUSAL)[1:4]]
    actual = both_passes(q, k, v, grad * size, CAUSAL)[1:4]
    assert max(map(relative_error, actual, expected)) < 0.01


@pytest.mark.parametrize("size", [1e-38, 1])
def test_the_delayed_scale_of_tiny_values_gives_finite_results(size):
    q, k, v, grad = heads(1, 200, 200)
    results = both_passes(q * size, k * size, v * size, grad, CAUSAL, scale=3e38)
    assert all(t.isfinite().all() for t in results[:4])


@pytest.mark.parametrize("which", range(4))
def test_an_overflow_is_not_hidden(which):
    tensors = heads(1, 200, 200)
    tensors[which][0, 100, 1, 3] = torch.inf
    results = both_passes(*tensors, CAUSAL, scale=1.0)
    assert not results[1 if which == 3 else 0].isfinite().all()


def test_the_triton_cast_gives_the_references_bytes(triton_path):
    tensors = heads(2, 70, 33, 64, torch.float16, normal)[:3]
    given_scale, own = torch.tensor([3.0], device=DEVICE), torch.tensor([0.25], device=DEVICE)
    for scaling in (Scaling(), Scaling(given=given_scale), Scaling(own=(own,) * 3)):
        actual = fp8_codes.encode(tensors, None, CAUSAL, scaling)
        with simulate.reference():
            expected = fp8_codes.encode(tensors, None, CAUSAL, scaling)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(actual, expected))
