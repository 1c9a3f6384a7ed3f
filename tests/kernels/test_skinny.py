"""The kernels for decoding: a few rows against a large FP8 weight."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate
from support.encodings import SCHEMES, assert_same_bytes, operand, randn, slot_for, values
from support.modules import emulation_is_expected, under
from transformer_engine.kernels.cast import cast, norm
from transformer_engine.kernels.cast.activation import ACTIVATIONS
from transformer_engine.kernels.cast.cast import Prologue
from transformer_engine.kernels.cast.formats import CastSpec, Scheme
from transformer_engine.kernels.gemm import choice, fused, gpu
from transformer_engine.kernels.gemm.gemm import gemm
from transformer_engine.kernels.gemm.product import Product
from transformer_engine.kernels.launch import backend

PAIRS = ["tensor given", "block tile", "block block"]


@pytest.fixture
def skinny(triton_path):
    """Any weight counts as large, and the kernel must run."""
    if (chip := backend.chip_of(torch.empty(0, device=DEVICE))).arch != 90:
        pytest.skip("needs Hopper")
    with (
        mock.patch.object(choice, "LARGE_WEIGHT", 1),
        mock.patch.object(gpu.skinny, "gemm", wraps=gpu.skinny.gemm) as spy,
    ):
        yield chip
    assert spy.called


def product_of(pair, rows, cols, depth, dtype=torch.bfloat16, bias=None):
    """Magnitudes vary along both dimensions, so that a misplaced scale shows."""
    a, b = (
        operand(randn(n, depth) * _sizes(n)[:, None] * _sizes(depth), SCHEMES[name])
        for n, name in zip((rows, cols), pair.split())
    )
    exact = values(a) @ values(b).t()
    return Product(a, b, dtype, True, bias), exact if bias is None else exact + bias


def _sizes(count):
    return (0.5 ** (torch.arange(count, device=DEVICE) // 128 % 3)).bfloat16()


@pytest.mark.parametrize("pair", PAIRS)
@given(rows=st.integers(1, 64), cols=st.integers(0, 70), depth=st.integers(1, 700))
def test_any_shape_against_float64(pair, skinny, rows, cols, depth):
    cols = 2 * cols + 1
    product, exact = product_of(pair, rows, cols, depth, bias=randn(cols))
    residual = randn(rows, cols).copysign(exact).bfloat16()  # a sum that cancels has any error
    assert relative_error(gemm(product, residual), exact + residual) < 8e-3


@pytest.mark.parametrize("pair", PAIRS[:2])
@pytest.mark.parametrize("cols", [24, pytest.param(1040, marks=pytest.mark.gpu)])
def test_programs_share_a_long_depth(pair, cols, skinny):
    product, exact = product_of(pair, 5, cols, 8272, torch.float32)
    y = gemm(product)
    assert relative_error(y, exact) < 5e-4
    assert torch.equal(gemm(product), y)


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
@pytest.mark.parametrize("scaling", ["given", "tensor"])
@pytest.mark.parametrize(
    ("cols", "depth"),
    [(80, 272), (208, 48), (16, 4112), pytest.param(17008, 1024, marks=pytest.mark.gpu)],
)
def test_a_fused_activation_is_the_reference_cast_of_the_product(
    name, scaling, cols, depth, skinny
):
    function = ACTIVATIONS[name]
    width = cols * (1 + function.gated)
    product, exact = product_of("tensor given", 7, width, depth, bias=randn(width))
    z, spec = torch.empty_like(exact, dtype=torch.bfloat16), CastSpec(Scheme(scaling))
    slots = [slot_for(spec.scheme, 0.02) for _ in range(2)]
    actual = fused.gemm_activation(product, z, function, spec, slots[0]).row
    assert relative_error(z, exact) < 4e-3
    with simulate.reference():
        expected = cast.cast(z, spec, slots[1], Prologue("activation", None, function)).row
    assert relative_error(values(actual), values(expected)) < 5e-3  # a few roundings flip
    torch.testing.assert_close((actual.scale, slots[0].amax), (expected.scale, slots[1].amax))


@pytest.mark.parametrize("scaling", ["given", "tensor"])
def test_an_overflow_comes_out_as_nan(scaling, skinny):
    a, b = randn(3, 32), randn(160, 32)
    a[-1], b[79::80] = 50, 50
    product = Product(*(operand(t, SCHEMES["given"]) for t in (a, b)), torch.float16)
    spec = CastSpec(Scheme(scaling, inf_to_nan=True))
    z = torch.empty(3, 160, dtype=torch.float16, device=DEVICE)
    y = fused.gemm_activation(product, z, ACTIVATIONS["reglu"], spec, slot_for(spec.scheme))
    assert values(y.row)[-1, -1].isnan()


@given(
    rows=st.integers(1, 64),
    cols=st.sampled_from([16, 208, 2064]),
    special=st.sampled_from([0.0, 1e30, torch.inf, torch.nan]),
)
def test_a_cast_of_few_rows_gives_the_reference_bytes(triton_path, rows, cols, special):
    x, spec = randn(rows, cols + 16)[:, :cols], CastSpec(Scheme("tensor"))
    x[-1, -1] = special
    actual = cast.cast(x, spec)
    with simulate.reference():
        assert_same_bytes(actual, cast.cast(x, spec))


@pytest.mark.parametrize("scaling", ["given", "tensor"])
@pytest.mark.parametrize(("rows", "cols", "centered"), [(37, 208, True), (3, 4096, False)])
def test_a_fused_norm_matches_the_reference(scaling, rows, cols, centered, triton_path):
    x, gamma, beta = randn(rows, cols), randn(cols), randn(cols) if centered else None

    def run():
        settings = norm.Norm(centered, 1e-5, centered, gamma, beta, norm.new_stats(x, centered))
        slot = slot_for(Scheme(scaling))
        row = cast.normalized(x, settings, CastSpec(Scheme(scaling)), slot).row
        return values(row), settings.stats, row.scale, slot.amax

    actual = run()
    with simulate.reference():
        expected = run()
    assert relative_error(actual[0], expected[0]) < 5e-3
    torch.testing.assert_close(actual[1:], expected[1:])
    with mock.patch.object(cast, "FEW_ROWS", 0):  # as in training
        torch.testing.assert_close(actual, run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_kernels_that_start_early_wait_for_their_inputs(skinny):
    """Each product feeds the next through reused memory, with no gap in a CUDA graph."""
    weights = [operand(randn(4096, 4096) / 64, Scheme("tensor")) for _ in range(4)]
    x, graph = randn(16, 4096), torch.cuda.CUDAGraph()

    def run(pause):
        y = x
        for weight in weights * 4:
            row = cast.cast(y, CastSpec(Scheme("tensor"))).row
            pause()
            y = gemm(Product(row, weight, x.dtype), y)
            pause()
        return y

    run(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        y = run(lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(y, expected := run(torch.cuda.synchronize))
        assert torch.equal(run(lambda: None), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
@emulation_is_expected
def test_a_warm_module_decodes_any_number_of_tokens(recipe, skinny):
    options = dict(normalization="RMSNorm", activation="swiglu", bias=False)

    def run():
        torch.manual_seed(0)
        module = te.LayerNormMLP(512, 8704, params_dtype=torch.bfloat16, **options)
        with torch.no_grad():
            return [under(recipe)(module)(randn(rows, 512)) for rows in (3, 3, 3, 16, 1, 9, 40, 3)]

    simulate.both_ways(run)
    actual = run()
    with simulate.reference():
        errors = [*map(relative_error, actual, run())]
    assert max(errors) < 0.03, errors  # the first GEMM's last bits flip roundings to FP8
