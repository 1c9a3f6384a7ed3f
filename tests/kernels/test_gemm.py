from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from support import DEVICE, relative_error
from support.encodings import SCHEMES, operand, randn, slot_for, values
from transformer_engine.kernels.cast import cast
from transformer_engine.kernels.cast.activation import ACTIVATIONS, Activation
from transformer_engine.kernels.cast.cast import Prologue
from transformer_engine.kernels.cast.formats import E5M2, HIGH_PRECISION, CastSpec, Operand, Scheme
from transformer_engine.kernels.gemm import choice, cublas, fused, gpu
from transformer_engine.kernels.gemm.gemm import gemm
from transformer_engine.kernels.gemm.product import Product
from transformer_engine.kernels.launch import backend

SCHEMES = {**SCHEMES, "none": HIGH_PRECISION}
PAIRS = [
    "tensor given",
    "block tile",
    "block block",
    "mx mx",
    "nv nv_tile",
    "given mx",
    "none none",
]


def product_of(pair, rows, cols, depth, dtype=torch.bfloat16, split=True, bias=None):
    a, b = (operand(randn(n, depth), SCHEMES[name]) for n, name in zip((rows, cols), pair.split()))
    exact = values(a)[:, :depth] @ values(b)[:, :depth].t()
    return Product(a, b, dtype, split, bias), exact if bias is None else exact + bias


@pytest.mark.parametrize("pair", PAIRS)
@given(shape=st.tuples(st.integers(1, 150), *[st.integers(0, 70).map(lambda n: 2 * n + 1)] * 2))
def test_any_shape_against_float64(pair, either_path, shape):
    product, exact = product_of(pair, *shape, bias=randn(shape[1]))
    residual = randn(*shape[:2]).copysign(exact).bfloat16()  # a sum that cancels has any error
    assert relative_error(gemm(product, residual), exact + residual) < 8e-3


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("depth", [0, 272])
def test_writing_to_float32_totals(pair, accumulate, depth, either_path):
    a, b = (
        cast.cast(
            randn(depth, n), CastSpec(SCHEMES[name], False, True), slot_for(SCHEMES[name])
        ).col
        for n, name in zip((130, 272), pair.replace("nv_tile", "nv").split())
    )
    totals = randn(130, 272, dtype=torch.float32)
    exact = values(a)[:, :depth] @ values(b)[:, :depth].t() + accumulate * totals
    gemm(Product(a, b, torch.float32), totals if accumulate else None, totals)
    assert relative_error(totals, exact) < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS[:3])
@pytest.mark.parametrize("rows", [2404, 2401])
@pytest.mark.parametrize("extra", ["", "bias", "residual", "totals", "out"])
def test_large_products_split_their_sums(pair, rows, extra):
    dtype = torch.float32 if extra == "totals" else torch.float16
    bias = randn(2304) if extra == "bias" else None
    product, exact = product_of(pair, rows, 2304, 8192, dtype, bias=bias)
    addend = randn(rows, 2304, dtype=dtype) if extra in ("residual", "totals") else None
    exact = exact if addend is None else exact + addend
    out = {"totals": addend, "out": torch.empty(rows, 2304, dtype=dtype, device=DEVICE)}.get(extra)
    assert relative_error(gemm(product, addend, out), exact) < 5e-4  # unsplit, it is about 2e-3


def uneven(rows, depth):
    """Each block has a magnitude of its own, so that a misplaced scale shows."""
    by_tile = torch.rand(-(-rows // 128), -(-depth // 128), device=DEVICE).mul(4).exp2()
    by_tile = by_tile.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :depth]
    by_row = torch.rand(rows, 1, device=DEVICE).mul(4).exp2()
    return (randn(rows, depth) * by_tile * by_row / 256).bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS[:3])
@pytest.mark.parametrize(("rows", "cols", "depth"), [(4101, 2000, 8201), (1345, 1824, 100)])
@pytest.mark.parametrize("extra", ["", "bias", "residual", "totals"])
def test_hoppers_kernel_against_float64(pair, rows, cols, depth, extra):
    left, right = (SCHEMES[name] for name in pair.split())
    a, b = operand(uneven(rows, depth), left), operand(uneven(cols, depth), right)
    if backend.chip_of(a.data).arch != 90:
        pytest.skip("needs Hopper")
    dtype = torch.float32 if extra == "totals" else torch.float16
    bias = randn(cols) if extra == "bias" else None
    addend = randn(rows, cols, dtype=dtype) if extra in ("residual", "totals") else None
    exact = values(a) @ values(b).t() + sum(t for t in (bias, addend) if t is not None)
    with (
        mock.patch.object(choice, "suits_cublas", return_value=False),
        mock.patch.object(gpu.hopper, "gemm", wraps=gpu.hopper.gemm) as kernel,
    ):
        y = gemm(Product(a, b, dtype, True, bias), addend, addend if extra == "totals" else None)
    kernel.assert_called_once()
    assert relative_error(y, exact) < 5e-4


@pytest.mark.gpu
def test_large_unsplit_products():
    product, exact = product_of("given given", 4101, 2000, 8208, split=False, bias=randn(2000))
    assert relative_error(gemm(product), exact) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS[:3])
def test_our_kernels_split_their_sums_on_every_gpu(pair):
    product, exact = product_of(pair, 64, 64, 8192, torch.float32)
    chip = backend.chip_of(product.a.data)
    assert relative_error(gpu.gemm.gemm(product, None, None, chip), exact) < 5e-4


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS[:3])
@pytest.mark.parametrize("shape", [(4096, 2048, 3072), (132, 256, 16384), (2048, 1024, 8192)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("split", [False, True])
def test_cublaslt_gives_the_bits_of_pytorchs_call_to_it(pair, shape, dtype, split):
    has_bias = pair == "tensor given" and dtype == torch.bfloat16
    product, _ = product_of(pair, *shape, dtype, split, randn(shape[1]) if has_bias else None)
    a, b, _, _, bias = product
    if not choice.suits_cublas(product, None, backend.chip_of(a.data)):
        pytest.skip("this GPU or this CUDA has no such product")
    blocks = b.scale.dim() == 2
    operands = a.data, b.data.t(), a.scale, b.scale.t() if blocks else b.scale
    expected = torch._scaled_mm(*operands, bias, None, dtype, not (split or blocks))
    assert torch.equal(cublas.scaled(product, None, None), expected)


@pytest.mark.parametrize("pair", PAIRS[:3])
def test_cublas_gets_its_own_layout_from_any_other(pair):
    def scattered(tensor):
        return tensor.new_empty((*tensor.shape, 3))[..., 1].copy_(tensor)

    def arguments(product):
        with mock.patch.object(gpu.cublaslt, "gemm") as library:
            cublas.scaled(product, None, None)
        a, b = library.call_args.args[0][:2]
        return a.data, b.data, a.scale, b.scale

    product, _ = product_of(pair, 132, 256, 512)
    a, b = (Operand(each.scheme, *map(scattered, each[1:3])) for each in product[:2])
    originals = product.a.data, product.b.data, product.a.scale, product.b.scale
    for got, want, original in zip(
        arguments(product._replace(a=a, b=b)), arguments(product), originals, strict=True
    ):
        assert want.data_ptr() == original.data_ptr()  # a cast's own layout is not copied
        assert got.data_ptr() % 16 == 0 and (got.stride() == want.stride() or got.numel() == 1)
        assert torch.equal(got.float(), want.float())


@pytest.mark.gpu
@pytest.mark.parametrize("pair", PAIRS[1:3])
def test_block_scales_stay_away_from_an_old_cublas(pair):
    product, exact = product_of(pair, 4096, 4096, 4096)
    with (
        mock.patch.object(choice, "CUBLAS_TAKES_BLOCKS", False),
        mock.patch.object(cublas, "scaled", side_effect=AssertionError),
    ):
        assert relative_error(gemm(product), exact) < 4e-3


def test_only_a_users_dispatch_mode_costs_the_residual_a_copy():
    product, _ = product_of("none none", 8, 16, 16)
    residual, result = randn(8, 16), randn(8, 16)

    def is_in_place():
        with mock.patch("torch.nn.functional.linear", return_value=result):
            return gemm(product, residual) is result

    assert is_in_place()
    with FlopCounterMode(display=False):
        assert not is_in_place()


def assert_close_encodings(actual, expected):
    for got, want in zip(actual[:2], expected[:2]):
        assert got.data.shape == want.data.shape
        assert relative_error(values(got), values(want)) < 2e-2  # the GEMMs round apart
    assert torch.equal(
        actual.row.data.float().t(), actual.col.data.float()[:, : len(actual.row.data)]
    )
    assert not actual.col.data.float()[:, len(actual.row.data) :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gelu", "exact_gelu", "swiglu", "clamped_swiglu"])
@pytest.mark.parametrize("scaling", ["given", "tensor"])
@pytest.mark.parametrize(("rows", "cols", "depth"), [(1, 16, 16), (4101, 2448, 656)])
def test_fused_activations_match_the_unfused(name, scaling, rows, cols, depth):
    function = ACTIVATIONS.get(name) or Activation(name)
    width = cols * (1 + function.gated)
    product, exact = product_of("given given", rows, width, depth, split=False, bias=randn(width))
    z, spec = torch.empty_like(exact, dtype=torch.bfloat16), CastSpec(Scheme(scaling), col=True)
    slots = [slot_for(spec.scheme, 0.02) for _ in range(2)]
    actual = fused.gemm_activation(product, z, function, spec, slots[0])
    assert relative_error(z, exact) < 4e-3
    expected = cast.cast(z, spec, slots[1], Prologue("activation", None, function))
    assert_close_encodings(actual, expected)
    torch.testing.assert_close(slots[0].amax, slots[1].amax)

    product, _ = product_of("tensor given", rows, cols, depth)
    spec, z = CastSpec(Scheme(scaling, E5M2), True, True, True), 4 * randn(rows, width)
    actual = fused.gemm_activation_gradient(product, z, function, spec, slots[0])
    expected = cast.cast(z, spec, slots[1], Prologue("gradient", None, function, gemm(product)))
    assert_close_encodings(actual, expected)
    assert relative_error(actual.sums, expected.sums) < 5e-3
    torch.testing.assert_close(slots[0].amax, slots[1].amax, rtol=1e-2, atol=0)


@pytest.mark.parametrize("name", ["relu", "reglu"])
@pytest.mark.parametrize("scaling", ["given", "tensor"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("rows", [150, pytest.param(20001, marks=pytest.mark.gpu)])
def test_an_overflow_in_a_fused_product_comes_out_as_nan(name, scaling, split, rows, either_path):
    function, cols = ACTIVATIONS[name], 272
    halves = 1 + function.gated

    def overflowing(width):
        """Only the last row overflows, in the last column of each half."""
        a, b = randn(rows, 32), randn(width, 32)
        a[-1], b[cols - 1 :: cols] = 50, 50
        a, b = (operand(t, SCHEMES["given"]) for t in (a, b))
        return Product(a, b, torch.float16, split)

    spec = CastSpec(Scheme(scaling, inf_to_nan=True), col=True)
    z = torch.empty(rows, halves * cols, dtype=torch.float16, device=DEVICE)
    y = fused.gemm_activation(overflowing(z.shape[1]), z, function, spec, slot_for(spec.scheme))
    assert values(y.row)[-1, cols - 1].isnan() and values(y.col)[cols - 1, rows - 1].isnan()
    dz = fused.gemm_activation_gradient(
        overflowing(cols), z.fill_(1), function, spec, slot_for(spec.scheme)
    )
    assert values(dz.row)[-1, cols - 1 :: cols].isnan().all()
    assert values(dz.col)[cols - 1 :: cols, rows - 1].isnan().all()
