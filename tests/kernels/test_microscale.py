"""MXFP8 and NVFP4 without their tensor cores: casts that write values, for a BF16 GEMM."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import DEVICE, relative_error, simulate
from support.encodings import SCHEMES, assert_same_bytes, randn, values
from support.modules import build, data, emulation_is_expected, flat, step
from transformer_engine.kernels.cast import cast, norm
from transformer_engine.kernels.cast.activation import ACTIVATIONS
from transformer_engine.kernels.cast.cast import Prologue
from transformer_engine.kernels.cast.formats import FIRST_MICROSCALING_ARCH, CastSpec
from transformer_engine.kernels.gemm import choice, cublas
from transformer_engine.kernels.gemm.gemm import gemm
from transformer_engine.kernels.gemm.product import Product
from transformer_engine.kernels.launch import backend

every_scheme = pytest.mark.parametrize("name", ["mx", "nv", "nv_tile"])


@pytest.fixture(autouse=True)
def _widens(triton_path):
    chip = backend.fp8_chip_of(torch.empty(0, device=DEVICE))
    if chip is None or chip.arch >= FIRST_MICROSCALING_ARCH:
        pytest.skip("needs Ada or Hopper")


def at_once(scheme):
    return CastSpec(scheme, col=True, at_once=(True, True))


def assert_same_values(widened, encoded):
    """Exactly, but for NVFP4's overall scale, which each has apart."""
    for got, want in zip(widened[:2], encoded[:2]):
        assert got.scale is None and got.data.dtype == torch.bfloat16
        torch.testing.assert_close(got.amax, want.amax, rtol=0, atol=0)
        expected = cast.decode(want._replace(amax=None), torch.float32)
        torch.testing.assert_close(got.data.float(), expected, rtol=0, atol=0, equal_nan=True)


@every_scheme
@given(rows=st.integers(0, 70), cols=st.integers(0, 80), size=st.sampled_from([1e-20, 1.0, 1e30]))
def test_values_are_those_of_the_reference_bytes(name, rows, cols, size):
    x = randn(2 * rows + 1, 2 * cols + 1) * size
    with simulate.reference():
        expected = cast.cast(x, CastSpec(SCHEMES[name], col=True))
    assert_same_values(cast.cast(x, at_once(SCHEMES[name])), expected)


@every_scheme
@pytest.mark.parametrize("special", [torch.inf, torch.nan])
def test_values_lose_no_inf_and_no_nan(name, special):
    x = randn(33, 47)
    x[20, 40] = special
    row, col, _ = cast.cast(x, at_once(SCHEMES[name]._replace(inf_to_nan=True)))
    assert values(row)[20, 40].isnan() and values(col)[40, 20].isnan()


def test_stochastic_values_are_those_of_the_bytes():
    x, scheme = randn(70, 144), SCHEMES["nv"]._replace(stochastic=True)
    casts = []
    for spec in (at_once(scheme), CastSpec(scheme, col=True)):
        torch.manual_seed(1)
        casts.append(cast.cast(x, spec))
    assert_same_values(*casts)


@pytest.mark.parametrize("name", ["mx", "nv"])
@pytest.mark.parametrize("kind", ["norm", "activation", "gradient"])
@pytest.mark.parametrize("rows", [70, pytest.param(4100, marks=pytest.mark.gpu)])
def test_a_fused_prologue_changes_no_byte(name, kind, rows):
    x = randn(rows, 256 if rows < 100 else 2048)
    if kind == "norm":
        gamma, beta = randn(2, x.shape[1])
        prologue = Prologue(kind, norm.Norm(True, 1e-5, True, gamma, beta, norm.new_stats(x, True)))
        norm.measure(x, prologue.norm)
    else:
        dy = randn(rows, x.shape[1] // 2) if kind == "gradient" else None
        prologue = Prologue(kind, None, ACTIVATIONS["swiglu"], dy)
    spec, unfused = CastSpec(SCHEMES[name], True, True, True), cast.compute(x, prologue)
    actual = cast.cast(x, spec, prologue=prologue)
    with simulate.reference():
        assert_same_bytes(actual, cast.cast(unfused, spec))
    assert relative_error(actual.sums, unfused.double().sum(0)) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mx", "nv"])
@pytest.mark.parametrize("sides", ["row row", "row col", "col col"])
@pytest.mark.parametrize("extra", ["", "bias", "residual", "totals", "new_totals"])
def test_large_products_against_float64(name, sides, extra):
    rows, cols, depth = 2401, 2312, 4100
    scheme = SCHEMES[name]._replace(hadamard=False)
    a, b = (
        getattr(cast.cast(randn(*(n, depth)[:: 1 if side == "row" else -1]), at_once(scheme)), side)
        for n, side in zip((rows, cols), sides.split())
    )
    dtype = torch.float32 if "totals" in extra else torch.bfloat16
    bias = 64 * randn(cols) if extra == "bias" else None
    addend = 64 * randn(rows, cols, dtype=dtype) if extra in ("residual", "totals") else None
    out = torch.full((rows, cols), torch.nan, device=DEVICE) if extra == "new_totals" else None
    exact = values(a) @ values(b).t() + sum(t for t in (bias, addend) if t is not None)
    with mock.patch.object(cublas, "widened", wraps=cublas.widened) as library:
        y = gemm(Product(a, b, dtype, True, bias), addend, addend if extra == "totals" else out)
    library.assert_called_once()
    assert relative_error(y, exact) < (1e-4 if "totals" in extra else 4e-3)


@emulation_is_expected
@pytest.mark.skipif(DEVICE == "cuda", reason="there, every test of a module takes this path")
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_module_trains_as_it_does_on_bytes(recipe):
    def run():
        with simulate.fresh_traces():
            return flat(step(build("mlp"), recipe, *data(shape=(9, 2, 32))))

    with mock.patch.object(cast, "FIRST_MICROSCALING_ARCH", 0):
        expected = run()
    for got, want in zip(run(), expected):
        assert relative_error(got, want) < 1e-3


@pytest.mark.gpu
@emulation_is_expected
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_large_layer_replays_cublas_products(recipe):
    def run(passes=4):
        module = build("linear", 2560)
        batches = [data(shape=(rows, 2560)) for rows in (4096, 4096, 4096, 4160)[-passes:]]
        return [step(module, recipe, *batch) for batch in batches]

    with mock.patch.object(cublas, "widened", wraps=cublas.widened) as library:
        simulate.both_ways(run)
    actual = run()[-1]
    with mock.patch.object(choice, "widened_suits_cublas", return_value=False), simulate.untraced():
        errors = [*map(relative_error, actual, run(1)[0])]
    assert library.called and max(errors) < 2e-3, errors
