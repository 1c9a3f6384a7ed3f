import contextlib
from unittest import mock

import pytest
import torch

from support import DEVICE, relative_error
from support.encodings import SCHEMES, randn, slot_for, values
from transformer_engine.kernels.cast import cast
from transformer_engine.kernels.cast import grouped as casts
from transformer_engine.kernels.cast.activation import ACTIVATIONS
from transformer_engine.kernels.cast.cast import Prologue
from transformer_engine.kernels.cast.formats import HIGH_PRECISION, CastSpec, Scheme
from transformer_engine.kernels.gemm import gpu, grouped
from transformer_engine.kernels.gemm.grouped import GroupedProduct
from transformer_engine.kernels.gemm.product import Product
from transformer_engine.kernels.launch import backend, tables
from transformer_engine.kernels.moe.sort import groups_from_counts

SCHEMES = {**SCHEMES, "none": HIGH_PRECISION}


@pytest.mark.parametrize(
    "names", ["none none", "given given", "tensor tensor", "block tile", "block block"]
)
@pytest.mark.parametrize(("cols", "depth"), [(144, 160), (35, 21)])
def test_grouped_products_equal_separate_ones(names, cols, depth, either_path):
    sizes = [130, 0, 1, 77]
    inputs, weights = (SCHEMES[name] for name in names.split())
    x, dy, bias = randn(sum(sizes), depth), randn(sum(sizes), cols), randn(len(sizes), cols)
    members = [(i + 1) * randn(cols, depth) for i in range(len(sizes))]
    spec, slot = CastSpec(inputs, True, True, True), slot_for(inputs, count=len(sizes))
    xs, dys = casts.cast(x, sizes, spec, slot), casts.cast(dy, sizes, spec, slot)
    ws = members, members
    if weights.scaling != "none":
        ws = casts.cast_members(members, CastSpec(weights, col=True), slot)
    rest = tables.groups_of(sizes), x.dtype, True
    y = grouped.gemm_rows(GroupedProduct(xs.row, ws[0], (cols, depth), False, *rest, bias))
    dx = grouped.gemm_rows(GroupedProduct(dys.row, ws[1], (cols, depth), True, *rest))
    dws = grouped.gemm_depth(Product(dys.col, xs.col, x.dtype), sizes)
    totals = [torch.ones(cols, depth, device=DEVICE) for _ in sizes]
    grouped.gemm_depth(Product(dys.col, xs.col, torch.float32), sizes, totals, accumulate=True)

    for i, (x_i, dy_i, w_i) in enumerate(zip(x.split(sizes), dy.split(sizes), members)):
        a, g, w = (
            [
                values(o)[: len(m), : m.shape[1]]
                for o, m in zip(cast.cast(t, CastSpec(s, col=True), slot_for(s)), (t, t.t()))
            ]
            for t, s in ((x_i, inputs), (dy_i, inputs), (w_i, weights))
        )
        assert relative_error(y.split(sizes)[i], a[0] @ w[0].t() + bias[i]) < 4e-3
        assert relative_error(dx.split(sizes)[i], g[0] @ w[1].t()) < 4e-3
        assert relative_error(dws[i], g[1] @ a[1].t()) < 4e-3
        assert relative_error(totals[i], 1 + g[1] @ a[1].t()) < 3e-4
        assert relative_error(dys.sums[i], dy_i.double().sum(0)) < 4e-3


# More groups than a warp searches at once, and more tiles than the GPU has processors.
SIZES = [0, 700, 1, 128, 0, 0, 129, 63, 64, 65] * 7 + [3001, 0]
SPARE = 200


@contextlib.contextmanager
def hopper_launches(count):
    if backend.chip_of(randn(1, 1)).arch != 90:
        pytest.skip("needs Hopper")
    with mock.patch.object(gpu.hopper_grouped, "gemm", wraps=gpu.hopper_grouped.gemm) as kernel:
        yield
    assert kernel.call_count == count


def rows_of(sizes, width):
    """Each group has a magnitude of its own, and reading a spare row would show."""
    each = [randn(size, width) * 2 ** (i % 3 - 2) for i, size in enumerate(sizes)]
    return torch.cat([*each, randn(SPARE, width) * torch.nan])


def on_device(sizes, rows):
    return groups_from_counts(torch.tensor(sizes, device=DEVICE), rows)


def encoded_weights(stack, scheme):
    if scheme.scaling == "none":
        return stack, stack
    return casts.cast_members(stack, CastSpec(scheme, col=True), slot_for(scheme))[:2]


def decoded(encoded, sizes, width):
    """For each group, both orientations of a grouped cast in float64."""
    spans = enumerate(tables.groups_of(sizes).spans())
    return [
        (
            values(casts.row_part(encoded[0], i, *span))[:, :width],
            values(casts.col_part(encoded[1], i, *span))[:, : sizes[i]],
        )
        if sizes[i]
        else None
        for i, span in spans
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("names", ["none none", "tensor tensor", "block tile", "block block"])
@pytest.mark.parametrize(("cols", "depth"), [(528, 400), (16, 48)])
def test_hoppers_kernel_against_float64(names, cols, depth):
    inputs, weights = (SCHEMES[name] for name in names.split())
    x, dy, count = rows_of(SIZES, depth), rows_of(SIZES, cols), len(SIZES)
    stack = rows_of([cols] * count, depth)[:-SPARE].view(count, cols, depth)
    groups, spec, bias = on_device(SIZES, len(x)), CastSpec(inputs, col=True), randn(count, cols)
    xs, dys = casts.cast(x, groups, spec), casts.cast(dy, groups, spec)
    ws, rest = encoded_weights(stack, weights), (groups, x.dtype, True)
    totals = [torch.ones(cols, depth, device=DEVICE) for _ in SIZES]
    with hopper_launches(5):
        y = grouped.gemm_rows(GroupedProduct(xs.row, ws[0], (cols, depth), False, *rest, bias))
        dx = grouped.gemm_rows(GroupedProduct(dys.row, ws[1], (cols, depth), True, *rest))
        dws = grouped.gemm_depth(Product(dys.col, xs.col, x.dtype), groups)
        grouped.gemm_depth(Product(dys.col, xs.col, torch.float32), groups, totals, True)
        firsts = torch.full((count, cols, depth), torch.nan, device=DEVICE)
        grouped.gemm_depth(Product(dys.col, xs.col, torch.float32), groups, firsts)

    assert not y[-SPARE:].any() and not dx[-SPARE:].any()
    if weights.scaling == "none":
        exact = [(w.double(), w.double().t()) for w in stack]
    else:
        exact = decoded(ws, [cols] * count, depth)
    parts = y[:-SPARE].split(SIZES), dx[:-SPARE].split(SIZES), dws, totals, firsts, bias
    operands = decoded(xs, SIZES, depth), decoded(dys, SIZES, cols), exact
    for y_i, dx_i, dw_i, total, first, bias_i, a, g, w in zip(*parts, *operands, strict=True):
        if a is None:
            assert not dw_i.any() and not first.any() and (total == 1).all()
            continue
        assert relative_error(y_i, a[0] @ w[0].t() + bias_i) < 4e-3
        assert relative_error(dx_i, g[0] @ w[1].t()) < 4e-3
        assert relative_error(dw_i, g[1] @ a[1].t()) < 4e-3
        assert relative_error(total, 1 + g[1] @ a[1].t()) < 3e-4
        assert relative_error(first, g[1] @ a[1].t()) < 3e-4


@pytest.mark.gpu
def test_an_experts_nan_stays_with_it_and_wrong_sizes_poison_every_row():
    sizes, shape = [70, 70, 70], (80, 80)
    x, stack = rows_of(sizes, 80), randn(3 * 80, 80).view(3, 80, 80)
    x[70:140], stack[1] = torch.nan, torch.nan
    groups, wrong = on_device(sizes, len(x)), on_device([70, -1, 70], len(x))
    row, col, _ = casts.cast(x, groups, CastSpec(HIGH_PRECISION, col=True))
    with hopper_launches(3):
        dx = grouped.gemm_rows(GroupedProduct(row, stack, shape, True, groups, x.dtype, True))
        dw = grouped.gemm_depth(Product(col, col, x.dtype), groups)
        poisoned = grouped.gemm_rows(GroupedProduct(row, stack, shape, True, wrong, x.dtype, True))
    for result in (dx[:210].view(3, 70, 80), dw):
        assert result[1].isnan().all() and result[::2].isfinite().all()
    assert poisoned.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scaling", "name", "transposed"),
    [("given", "swiglu", False), ("given", "srelu", False), ("none", "clamped_swiglu", True)],
)
def test_a_fused_activation_matches_the_unfused(scaling, name, transposed):
    scheme = HIGH_PRECISION if scaling == "none" else Scheme(scaling, inf_to_nan=True)
    function, cols, depth, count = ACTIVATIONS[name], 272, 208, len(SIZES)
    width = cols * (1 + function.gated)
    shape = (depth, width) if transposed else (width, depth)
    x, stack = rows_of(SIZES, depth), randn(count * width, depth).view(count, *shape) / 8
    groups, spec = on_device(SIZES, len(x)), CastSpec(scheme, col=True)
    a, b = casts.cast(x, groups, spec, slot_for(scheme)).row, encoded_weights(stack, scheme)[0]
    product = GroupedProduct(a, b, shape, transposed, groups, x.dtype, False, randn(count, width))
    prologue = Prologue("activation", None, function, weights=torch.rand(len(x), device=DEVICE))
    z, slots = product.new_result(), [slot_for(scheme, 0.5) for _ in range(2)]
    with hopper_launches(1), mock.patch.object(grouped, "gemm_rows", side_effect=AssertionError):
        actual = grouped.gemm_activation(product, z, prologue, spec, slots[0])
    assert torch.equal(z, grouped.gemm_rows(product))
    expected = casts.cast(z, groups, spec, slots[1], prologue)
    for got, want in zip(decoded(actual, SIZES, cols), decoded(expected, SIZES, cols)):
        if want is not None:
            assert relative_error(got[0], want[0]) < 1e-3 and torch.equal(got[0].t(), got[1])
    if scaling == "given":
        torch.testing.assert_close(slots[0].amax, slots[1].amax)
        used = tables.groups_of(SIZES).tiles * tables.GROUP_TILE
        padding = expected.col.data[:, :used].float() == 0
        assert not actual.col.data[:, :used].float()[padding].any()

        product.bias[-2, 0] = product.bias[-2, -cols] = torch.inf
        row, col = decoded(
            grouped.gemm_activation(product, z, prologue, spec, slots[0]), SIZES, cols
        )[-2]
        assert row[:, 0].isnan().all() and col[0].isnan().all()
