"""The tiled cast: a prologue, then both orientations, the amax and column sums from one read."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch import tables
from ...launch.gpu import groups
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..activation import Activation
from ..cast import IDENTITY, Prologue
from ..formats import HIGH_PRECISION, LARGEST, Encoded, ScaleRef, Scheme
from . import activation, norm, scales, sums

ROWS = tl.constexpr(tables.GROUP_TILE)
NO_ACTIVATION = Activation("")
NOTHING = Encoded(None, None)
_BLOCK_CEILINGS = {d: torch.finfo(d).max for d in (torch.float32, torch.bfloat16, torch.float16)}


@triton.jit
def _emit(
    v: tl.tensor, tile: tl.tensor, m: tl.tensor, m_end: tl.tensor,
    start: tl.tensor, n_end: tl.tensor, row_end: tl.tensor, scale: tl.tensor,
    row: tl.tensor, col: tl.tensor, row_scale: tl.tensor, col_scale: tl.tensor, partials: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, row_width: tl.tensor, col_width: tl.tensor,
    SCALING: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_2: tl.constexpr, EPSILON: tl.constexpr,
    CEILING: tl.constexpr, TO_NAN: tl.constexpr, SOURCE: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile whose columns begin at `start`. It is zero past `m_end` and `n_end`.

    WIDE says that its values have more bits than SOURCE has.
    """
    n = start + tl.arange(0, v.shape[1])
    if partials is not None:
        tl.store(partials + tile.to(tl.int64) * cols + n, tl.sum(v, 0), n < n_end)
    if WIDE and SCALING == "given" and col is not None:
        # Both orientations must start from this: see `narrowed` on conversions with two readers.
        v, scale = scales.rounded(v * scale, col.dtype.element_ty), 1.0
    if SCALING == "tile":
        amax = scales.amax_of(v, None)
        scale, inverse = scales.block_scales(amax, LARGEST, POWER_OF_2, EPSILON, CEILING, TO_NAN)
        if row is not None:
            tl.store(row_scale + tile * tl.cdiv(cols, 128) + start // 128, inverse)
        if col is not None:
            tl.store(col_scale + start // 128 * tl.cdiv(col_width, 128) + tile, inverse)
    if row is not None:
        if SCALING == "block":
            amax = scales.amax_of(v, 1)
            each, inverse = scales.block_scales(amax, LARGEST, POWER_OF_2, EPSILON, CEILING, TO_NAN)
            tl.store(row_scale + start // 128 * rows + m, inverse, m < m_end)
            q = v * each[:, None]
        elif SCALING == "none":
            q = v
        else:
            q = v * scale
        mask = (m < m_end)[:, None] & (n < row_end)
        q = scales.narrowed(q, row.dtype.element_ty, rows)
        tl.store(row + m[:, None] * row_width + n, q, mask)
    if col is not None:
        if SCALING == "block":
            amax = scales.amax_of(v, 0)
            each, inverse = scales.block_scales(amax, LARGEST, POWER_OF_2, EPSILON, CEILING, TO_NAN)
            tl.store(col_scale + tile.to(tl.int64) * cols + n, inverse, n < n_end)
            q = v * each
            if POWER_OF_2 and SOURCE == tl.bfloat16:
                q = scales.rounded(q, SOURCE)  # exact, and faster to transpose
        else:
            q = v * scale
        padded = tile * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (padded < col_width) & (n < n_end)
        q = scales.narrowed(q, col.dtype.element_ty, rows)
        tl.store(col + n.to(tl.int64) * col_width + padded, q, mask)


@kernel
@triton.jit
def _cast(
    x: Pointer, other: Pointer, gamma: Pointer, beta: Pointer,
    row: Pointer, col: Pointer, row_scale: Scalars, col_scale: Scalars, partials: Pointer,
    given: Scalars, amax: Scalars, skip: Scalars, offsets: Scalars, sources: Scalars,
    tokens: Scalars, weights: Scalars, dots: Scalars,
    rows: Count, cols: Size, x_m: Stride, x_n: Stride, row_width: Size, col_width: Size,
    slot_stride: Count,
    KIND: tl.constexpr, ROUND: tl.constexpr, CENTERED: tl.constexpr, PLUS_ONE: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    SCALING: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_2: tl.constexpr, EPSILON: tl.constexpr,
    CEILING: tl.constexpr, TO_NAN: tl.constexpr, OWN_AMAX: tl.constexpr,
    GROUPS: tl.constexpr, SPARE: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`cols` is the width that the grid covers. `other` is a norm's statistics, or a gradient.

    TO_NAN is the scheme's `inf_to_nan`. OWN_AMAX says that `amax` was measured on this very tensor,
    so it shows any inf. With any other per-tensor scale, each tile looks for one by itself.
    `tokens` and `weights` are the prologue's. `dots` takes a row of partial sums for each COLS.
    """
    if skip is not None:
        if tl.load(skip) != 0:
            return
    across = tl.cdiv(cols, COLS)
    tile, start = tl.program_id(0) // across, tl.program_id(0) % across * COLS
    if offsets is None:
        group, top, first, m_end = 0, tile * ROWS, 0, rows
    else:
        group, top, first, m_end = groups.locate(offsets, tile, GROUPS)
    if SPARE:
        if group == GROUPS:
            return
    m = top.to(tl.int64) + tl.arange(0, ROWS)
    n = start + tl.arange(0, COLS)
    mask = (m < m_end)[:, None] & (n < cols)
    if tokens is not None:
        token = tl.load(tokens + m, m < m_end, other=-1).to(tl.int64)[:, None]
        at, mask = x + token * x_m + n.to(tl.int64) * x_n, mask & (token >= 0)
    elif sources is None:
        at = x + m[:, None] * x_m + n.to(tl.int64) * x_n
    else:
        at = groups.member(sources, group, x) + (m - first)[:, None] * x_m + n
    v = tl.load(at, mask, other=0.0).to(tl.float32)

    DOUBLES: tl.constexpr = GATED and KIND == "gradient"
    second = None
    if GATED:
        second = tl.load(at + cols.to(tl.int64) * x_n, mask, other=0.0).to(tl.float32)
    if weights is not None:
        weight = tl.load(weights + m, m < m_end, other=0.0).to(tl.float32)[:, None]
    if KIND == "norm":
        v = norm.normalized(v, other, gamma, beta, m[:, None], n, rows, cols, CENTERED, PLUS_ONE)
        if CENTERED or beta is not None:
            v = tl.where(mask, v, 0.0)
    elif KIND == "activation":
        v = activation.activated(v, second, FUNCTION, ALPHA, LIMIT, OFFSET)
    elif KIND == "gradient":
        dy = tl.load(other + m[:, None] * cols + n, mask, other=0.0).to(tl.float32)
        if dots is not None:
            y = activation.activated(v, second, FUNCTION, ALPHA, LIMIT, OFFSET)
            tl.store(dots + (start // COLS).to(tl.int64) * rows + m, tl.sum(y * dy, 1), m < m_end)
        if weights is not None:
            dy *= weight
        if GATED:
            v, second = activation.gated_gradient(v, second, dy, FUNCTION, ALPHA, LIMIT, OFFSET)
        else:
            v = activation.plain_gradient(v, dy, FUNCTION, ALPHA)
    if KIND == "activation" and weights is not None:
        v *= weight
    if ROUND:
        v = scales.rounded(v, x.dtype.element_ty)
        if DOUBLES:
            second = scales.rounded(second, x.dtype.element_ty)

    PER_TENSOR: tl.constexpr = SCALING == "given" or SCALING == "tensor"
    RECORDS: tl.constexpr = amax is not None and SCALING != "tensor"
    if RECORDS or (TO_NAN and PER_TENSOR and not OWN_AMAX):
        if DOUBLES:
            largest = scales.amax_of(tl.maximum(tl.abs(v), tl.abs(second)), None)
        else:
            largest = scales.amax_of(v, None)
    if RECORDS:
        scales.record(amax + group * slot_stride, largest)
    scale = 1.0
    if SCALING == "given":
        scale = tl.load(given + group * slot_stride)
    elif SCALING == "tensor":
        overall = tl.load(amax + group * slot_stride)
        scale = scales.scale_from(overall, LARGEST, POWER_OF_2, EPSILON, CEILING)
        if OWN_AMAX:  # an activation's is measured before the rounding that may overflow
            largest = overall.to(x.dtype.element_ty).to(tl.float32)
    if row_scale is not None and PER_TENSOR:
        tl.store(row_scale + group, scales.divide(1.0, scale), (top == first) & (start == 0))
    if TO_NAN and PER_TENSOR:  # the bytes take the NaN, as all tiles share the stored scale
        scale = scales.nan_where_inf(scale, largest)

    width = 2 * cols if DOUBLES else cols
    WIDE: tl.constexpr = KIND != "none" and not ROUND
    _emit(
        v, tile, m, m_end, start, cols, cols if DOUBLES else row_width, scale,
        row, col, row_scale, col_scale, partials, rows, width, row_width, col_width,
        SCALING, LARGEST, POWER_OF_2, EPSILON, CEILING, TO_NAN, x.dtype.element_ty, WIDE,
    )  # fmt: skip
    if DOUBLES:
        _emit(
            second, tile, m, m_end, cols + start, width, width, scale,
            row, col, row_scale, col_scale, partials, rows, width, row_width, col_width,
            SCALING, LARGEST, POWER_OF_2, EPSILON, CEILING, TO_NAN, x.dtype.element_ty, WIDE,
        )  # fmt: skip


def _tiling(scaling: str, prologue: Prologue, writes: bool) -> tuple[int, int, int | None]:
    """A program's columns and warps, and a limit on registers that lets another run beside it."""
    doubles, only_reads = prologue.doubles(), prologue.kind == "none"
    if scaling == "block":
        return (128, 4, 168) if only_reads else (128, 8, 128)
    if scaling == "tile" or not (writes or doubles):
        return 128, 8, None
    if doubles and scaling != "none":
        return 32, 4, 128
    return 64, 4 if only_reads else 8, None


def encode(
    x: Tensor, scheme: Scheme, out: Encoded, scale_ref: ScaleRef, prologue: Prologue = IDENTITY,
    grouped: tables.Groups | None = None, sources: Tensor | None = None, rounds: bool | None = None,
) -> None:  # fmt: skip
    """Fill `out`. With `sources`, each group is a contiguous matrix like `x`, at its address."""
    kind, normed, function, other, tokens, weights, dots = prologue
    scaling = scheme.scaling
    rows, cols = x.shape
    if tokens is not None:
        rows = tokens.shape[0]
    gamma = beta = offsets = partials = partial_dots = None
    centered = plus_one = False
    if normed is not None:
        centered, _, plus_one, gamma, beta, other = normed
    elif other is not None:
        other = other.contiguous()
    function = function or NO_ACTIVATION
    if function.gated:
        cols //= 2

    tiles, count, slot_stride, spare = -(-rows // 128), 0, 0, False
    if grouped is not None:
        offsets, count, spare = grouped.on(x.device), grouped.experts, grouped.host is None
        tiles, rows = grouped.tiles, rows if sources is None else rows * count
        slot_stride = next((t.stride(0) for t in scale_ref[:2] if t is not None), 0)
    row, col, totals = out
    row_data = col_data = row_scale = col_scale = None
    row_width = col_width = 0
    if col is not None:
        _, col_data, col_scale, _ = col
        row_scale, col_width = col_scale, col_data.shape[1]
    if row is not None:
        _, row_data, row_scale, _ = row
        row_width = row_data.shape[1]
    if totals is not None:
        partials = x.new_empty((tiles, totals.shape[-1]), dtype=torch.float32)

    blocks = scaling == "block" or scaling == "tile"
    width, warps, registers = _tiling(scaling, prologue, row is not None or col is not None)
    programs = tiles * -(-cols // width)
    if dots is not None:  # no program writes those of spare rows
        partial_dots = x.new_zeros((-(-cols // width), rows), dtype=torch.float32)
    if not programs and row_scale is not None:
        row_scale.fill_(1.0)
    _cast(
        (programs,), x, other, gamma, beta, row_data, col_data, row_scale, col_scale, partials,
        scale_ref.scale, scale_ref.amax, scale_ref.skip, offsets, sources,
        tokens, weights, partial_dots,
        rows, cols, *x.stride(), row_width, col_width, slot_stride,
        kind, prologue.rounds(scheme) if rounds is None else rounds, centered, plus_one, *function,
        scaling, LARGEST[scheme.dtype], scheme.power_of_2, scheme.epsilon,
        _BLOCK_CEILINGS[x.dtype if blocks else torch.float32], scheme.inf_to_nan,
        scaling == "tensor" and scale_ref.reduce is None, count, spare, width,
        num_warps=warps, maxnreg=registers,
    )  # fmt: skip
    if partial_dots is not None and dots is not None:
        sums.add_rows(partial_dots, dots)
    if partials is not None and totals is not None:
        if offsets is None:
            sums.add_rows(partials, totals)
        else:
            sums.add_groups(partials, totals, offsets)


def raise_amax(
    x: Tensor, amax: Tensor, prologue: Prologue = IDENTITY,
    grouped: tables.Groups | None = None, sources: Tensor | None = None,
) -> None:  # fmt: skip
    rounds = prologue.kind in ("norm", "gradient")
    if prologue.dots is not None:  # the pass that encodes writes them
        prologue = prologue._replace(dots=None)
    encode(x, HIGH_PRECISION, NOTHING, ScaleRef(amax=amax), prologue, grouped, sources, rounds)


@kernel
@triton.jit
def _transpose(
    x: Pointer, out: Pointer, rows: Count, cols: Count, x_width: Size, out_width: Size
) -> None:
    across = tl.cdiv(cols, 128)
    m = (tl.program_id(0) // across * 128 + tl.arange(0, 128)[:, None]).to(tl.int64)
    n = (tl.program_id(0) % across * 128 + tl.arange(0, 128)).to(tl.int64)
    tile = tl.load(x + m * x_width + n, (m < rows) & (n < x_width), other=0)
    tl.store(out + n * out_width + m, tile, (m < out_width) & (n < cols))


def transpose(x: Tensor, out: Tensor) -> None:
    """Transpose padded rows of bytes."""
    (rows, x_width), (cols, out_width) = x.shape, out.shape
    grid = (-(-rows // 128) * -(-cols // 128),)
    _transpose(grid, x.view(torch.uint8), out.view(torch.uint8), rows, cols, x_width, out_width)
