"""Hopper's grouped GEMM: the dense one's loop and epilogues, over the tiles of all the experts."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon

from ...cast.activation import Activation
from ...cast.formats import BLOCKS, NO_SCALE, Encoded, ScaleRef
from ...cast.gpu.cast import NO_ACTIVATION, NOTHING
from ...launch.backend import Chip
from ...launch.gpu.launcher import Count, Heads, Pointer, Scalars, Size, Stride, Tiles, kernel
from ...launch.trace import smaller
from ..product import Grouping, Product, aligned_rows
from .hopper import BAND
from .hopper_epilogue import Outputs
from .hopper_loop import Scales, multiply
from .hopper_tiles import Tiling


@kernel
@gluon.jit
def _hopper_grouped_gemm(
    offsets: Scalars, a: Tiles, a_transposed: Heads, b: Tiles, b_transposed: Heads,
    a_scale: Scalars, b_scale: Scalars, bias: Pointer, totals: Pointer, out: Pointer,
    members: Scalars, weights: Scalars, row: Pointer, col: Pointer,
    given: Scalars, amax: Scalars, scale_inv: Scalars,
    rows: Count, cols: Size, depth: Count, col_width: Size, band: Count, groups: Count,
    b_rows_each: Count, b_depth_each: Count,
    a_down: Stride, a_across: Count, b_down: Stride, b_across: Count, b_scales_each: Count,
    BY_ROWS: tl.constexpr, SPARE: tl.constexpr,
    BF16: tl.constexpr, SPLIT: tl.constexpr, SHARING: tl.constexpr, KIND: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """Each operand comes in one of its two forms. `cols` is as in the dense kernel."""
    PADDED: tl.constexpr = a_scale is not None  # column-wise copies give each group whole tiles
    starts = offsets + groups + 1 if PADDED else offsets
    multiply(
        a_transposed if a is None else a, b_transposed if b is None else b,
        Scales(a_scale, a_down, a_across, 0),
        Scales(b_scale, b_down, b_across, b_scales_each if BY_ROWS else 0),
        (b_rows_each, b_depth_each) if BY_ROWS else (0, 0), bias, totals,
        Tiling(
            rows, cols, depth, 128 if GATED else 256, cols if GATED else 128, band, groups,
            offsets if BY_ROWS else None, None if BY_ROWS else starts, 128 if PADDED else 1,
        ),
        Outputs(out, members, None, weights, row, col, col_width, None, given, amax, scale_inv),
        BF16, SPLIT, SHARING, KIND, FUNCTION, GATED, ALPHA, LIMIT, OFFSET, TO_NAN, SPARE,
    )  # fmt: skip


def _forms(data: Tensor) -> tuple[tuple[Tensor, int, int] | None, ...]:
    """An operand as `Tiles`, or as `Heads` if it lies transposed."""
    if data.itemsize == 1:
        return (aligned_rows(data), 128, 128), None
    if data.stride(1) == 1:
        return (data, 128, 64), None
    return None, (data.t().unsqueeze(0).unsqueeze(0), 64, 128)


def gemm(
    product: Product, chip: Chip, grouping: Grouping, out: Tensor, kind: str = "none",
    function: Activation = NO_ACTIVATION, weights: Tensor | None = None,
    encoded: Encoded = NOTHING, scale_ref: ScaleRef = NO_SCALE,
) -> None:  # fmt: skip
    """As the dense `gemm`, with no residual or gradient. `weights` multiply an activation's rows.

    The kind "overwrite" writes a float32 `out`. Grouped by rows, `b` holds all the groups'
    matrices: one below the other, or side by side.
    """
    (_, a, a_scale, _), (b_scheme, b, b_scale, _), dtype, split, bias = product
    by, groups, cols, b_step, b_scales_each, _, members = grouping
    (a_tiles, a_heads), (b_tiles, b_heads) = _forms(a), _forms(b)
    if a_heads is not None:  # each MMA group's rows come by themselves
        a_heads = a_heads[0], 64, 64
    sharing, strides = 0, [0, 0, 0, 0]
    if a_scale is None or b_scale is None:
        split = False  # products of 16 bits are summed in float32 anyway
    elif b_scheme.scaling in BLOCKS:
        sharing, strides = BLOCKS[b_scheme.scaling][0], [*a_scale.stride(), *b_scale.stride()]
        split = True
    else:
        a_scale, b_scale = a_scale.contiguous(), b_scale.contiguous()
    (rows, depth), advance, count = a.shape, 256, groups.experts
    if function.gated:
        cols, advance = cols // 2, 128
    down = groups.tiles if by == "rows" else count * -(-rows // 128)
    row, col, _ = encoded
    _hopper_grouped_gemm(
        (smaller(down * -(-cols // advance), chip.processors),), groups.on(a.device),
        a_tiles, a_heads, b_tiles, b_heads, a_scale, b_scale, bias,
        *((out, None) if out.dtype == torch.float32 else (None, out)), members, weights,
        row and row.data, col and col.data, scale_ref.scale, scale_ref.amax, row and row.scale,
        rows, cols, depth, col.data.shape[1] if col else 0, BAND, count, *b_step,
        *strides, b_scales_each, by == "rows", by == "rows" and groups.host is None,
        dtype != torch.float16, split, sharing, kind, *function,
        row is not None and row.scheme.inf_to_nan, maxnreg=128,
    )  # fmt: skip
