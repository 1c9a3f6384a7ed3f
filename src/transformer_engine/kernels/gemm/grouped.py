"""GEMMs for many experts, in one launch. `cast.grouped` lays out their operands.

They fill the spare rows that may follow the last group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cast import grouped as casts
from ..cast.cast import Prologue
from ..cast.formats import HIGH_PRECISION, CastSpec, Encoded, Operand, ScaleRef
from ..cast.grouped import col_part, row_part
from ..launch import tables
from ..launch.backend import Chip, ceil_div, chip_of, fp8_chip_of
from ..launch.members import Members, addresses_of, packed
from ..launch.tables import GROUP_TILE, Groups
from . import gpu
from .choice import HALVES
from .gemm import gemm
from .product import Grouping, Product


class GroupedProduct(NamedTuple):
    """Each group of the rows of `a` times its own weight of `shape`, as in a forward pass.

    If `transposed`, as for an input's gradient: then encoded `weights` are the column-wise copy.
    Only they may have "tile" scaling.
    """

    a: Operand
    weights: Operand | Members
    shape: tuple[int, int]
    transposed: bool
    groups: Groups
    dtype: torch.dtype
    split_accumulator: bool
    bias: Tensor | None = None

    def new_result(self) -> Tensor:
        shape = self.a.data.shape[0], self.shape[self.transposed]
        return self.a.data.new_empty(shape, dtype=self.dtype)

    def with_right(self, b: Operand) -> Product:
        return Product(self.a, b, self.dtype, self.split_accumulator, self.bias)


def _chip_for(a: Operand) -> Chip | None:
    return chip_of(a.data) if a.scale is None else fp8_chip_of(a.data)


def _fits_hopper(chip: Chip | None, a: Tensor, cols: int) -> bool:
    """A tile's offsets must fit 32 bits."""
    fits = 0 < a.shape[0] < 2**23 and 0 < cols < 2**23 and cols % 16 == 0 and a.shape[1] > 0
    return chip is not None and chip.arch == 90 and fits and gpu.hopper.AVAILABLE


def _has_aligned_rows(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether the copy engine can read this matrix, and the tensor cores take it."""
    is_aligned = x.stride(1) == 1 and x.stride(0) % 8 == 0 and x.data_ptr() % 16 == 0
    return x.dtype == dtype and is_aligned and x.stride(0) >= x.shape[1]


def _hopper_weights(product: GroupedProduct) -> Operand | None:
    """All the weights as one matrix, if Hopper's kernel takes this product."""
    a, weights, shape, transposed, groups, dtype, _, _ = product
    if dtype not in HALVES or not _fits_hopper(_chip_for(a), a.data, shape[transposed]):
        return None
    if groups.experts * ceil_div(shape[0], GROUP_TILE) * GROUP_TILE >= 2**31:
        return None
    if isinstance(weights, Operand):
        return weights
    if not isinstance(weights, Tensor) or not weights.is_contiguous():
        return None
    stack = weights.flatten(0, 1)
    if not (_has_aligned_rows(a.data, dtype) and _has_aligned_rows(stack, dtype)):
        return None
    return Operand(HIGH_PRECISION, stack.t() if transposed else stack)


def _grouping(product: GroupedProduct, b: Operand) -> Grouping:
    """Where each group's weight is in `b`, which holds them all."""
    (height, _), transposed = product.shape, product.transposed
    tiles_each, scale_stride = ceil_div(height, GROUP_TILE), 0
    step = (
        (0, height if b.scale is None else tiles_each * GROUP_TILE) if transposed else (height, 0)
    )
    if b.scale is not None and b.scale.dim() == 2:
        scales_each = height if b.scheme.scaling == "block" and not transposed else tiles_each
        scale_stride = scales_each * b.scale.stride(int(transposed))
    return Grouping("rows", product.groups, product.shape[transposed], step, scale_stride)


def _one_by_one(product: GroupedProduct, out: Tensor) -> Tensor:
    a, weights, shape, transposed, groups, dtype, split, bias = product
    spans = tables.groups_of((shape[0],) * groups.experts).spans()
    for group, (rows, tiles) in enumerate(groups.spans()):
        if isinstance(weights, Operand):
            b = (col_part if transposed else row_part)(weights, group, *spans[group])
        else:
            b = Operand(HIGH_PRECISION, weights[group].t() if transposed else weights[group])
        left, shift = row_part(a, group, rows, tiles), None if bias is None else bias[group]
        gemm(Product(left, b, dtype, split, shift), out=out[rows])
    out[rows.stop :] = 0
    return out


def gemm_rows(product: GroupedProduct, out: Tensor | None = None) -> Tensor:
    out = product.new_result() if out is None else out
    if out.is_meta:
        return out
    _, weights, shape, transposed, groups = product[:5]
    if (chip := _chip_for(product.a)) is None:
        return _one_by_one(product, out)
    if (b := _hopper_weights(product)) is not None:
        gpu.hopper_grouped.gemm(product.with_right(b), chip, _grouping(product, b), out)
        return out
    if isinstance(weights, Operand):
        b, grouping = weights, _grouping(product, weights)
    elif isinstance(weights, Tensor):
        stack = weights.flatten(0, 1)
        b = Operand(HIGH_PRECISION, stack.t() if transposed else stack)
        grouping = _grouping(product, b)
    else:
        # A tile of spare rows reads the address after the last group's, though it does not use it.
        weights, addresses = packed([*weights, weights[0]] if groups.host is None else weights)
        b = Operand(HIGH_PRECISION, weights[0].t() if transposed else weights[0])
        grouping = Grouping("rows", groups, shape[transposed], b_members=addresses)
    return gpu.gemm.gemm(product.with_right(b), None, out, chip, grouping)


def gemm_activation(
    product: GroupedProduct, z: Tensor, prologue: Prologue, spec: CastSpec, scale_ref: ScaleRef
) -> Encoded:
    """Write the product to `z`, and encode its activation, in the same groups.

    Hopper's epilogue does so if it needs no scale, or knows one for all the groups beforehand.
    """
    groups, scaling, cols = product.groups, spec.scheme.scaling, prologue.width(z)
    given = scale_ref.scale if scaling == "given" and scale_ref.seed is None else None
    is_known = scaling == "none" or (given is not None and given.shape[0] == 1)
    suits = is_known and spec.row and not spec.sums and cols % 16 == 0
    chip, b = _chip_for(product.a), _hopper_weights(product) if suits else None
    if chip is None or b is None or prologue.activation is None:
        return casts.cast(gemm_rows(product, z), groups, spec, scale_ref, prologue)
    if scaling == "none":
        y, scale_ref = z.new_empty((z.shape[0], cols)), ScaleRef()
        out = Encoded(Operand(HIGH_PRECISION, y), None)
    else:
        out = casts.allocate_groups(spec, z.shape[0], cols, groups.experts, z)
    gpu.hopper_grouped.gemm(
        product.with_right(b), chip, _grouping(product, b), z, "activation",
        prologue.activation, prologue.weights, out, scale_ref,
    )  # fmt: skip
    return casts.cast(y, groups, spec) if scaling == "none" else out


def _hopper_sums(product: Product, chip: Chip, out: Tensor, accumulate: bool) -> bool:
    """Whether Hopper's kernel takes these products along the depth."""
    a, b, dtype = product.a.data, product.b.data, product.dtype
    if out.dtype != dtype or (dtype != torch.float32 and (accumulate or dtype not in HALVES)):
        return False
    is_readable = product.a.scale is not None or (
        a.dtype in HALVES and all(_has_aligned_rows(x.t(), a.dtype) for x in (a, b))
    )
    return is_readable and _fits_hopper(chip, a, b.shape[0])


def gemm_depth(
    product: Product,
    sizes: Sequence[int] | Groups,
    outs: Members | None = None,
    accumulate: bool = False,
) -> Members:
    """Each group's own product of two column-wise copies, as weights' gradients are.

    Without `outs`, they are stacked in a new tensor.
    """
    a, b = product.a, product.b
    rows, cols = a.data.shape[0], b.data.shape[0]
    groups, chip, addresses = tables.groups_of(sizes), _chip_for(a), None
    if outs is None:
        outs = a.data.new_empty((groups.experts, rows, cols), dtype=product.dtype)
    if a.data.is_meta:
        return outs
    if isinstance(outs, Tensor):
        out, chip = outs, chip if outs.is_contiguous() else None
    else:
        out, addresses = outs[0], addresses_of(outs) if chip else None
        chip = None if addresses is None else chip
    if chip:
        grouping = Grouping("depth", groups, cols, out_members=addresses)
        if _hopper_sums(product, chip, out, accumulate):
            kind = "none" if out.dtype in HALVES else "accumulate" if accumulate else "overwrite"
            gpu.hopper_grouped.gemm(product, chip, grouping, out, kind)
        else:
            gpu.gemm.gemm(product, out if accumulate else None, out, chip, grouping)
        return outs
    for group, (span, out) in enumerate(zip(groups.spans(), outs)):
        part = product._replace(a=col_part(a, group, *span), b=col_part(b, group, *span))
        if span[0].stop > span[0].start:
            gemm(part, out if accumulate else None, out)
        elif not accumulate:
            out.zero_()
    return outs
