"""The MXFP8 and NVFP4 cast: a prologue, then both orientations from one read.

A tile is seen in four dimensions: the row within a block, the blocks down, the blocks across, and
the column within a block. Triton deals threads out from the last, so a thread holds whole columns
of a block. Their amaxes and the Hadamard transform then need nothing from another thread.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import ceil_div
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from .. import codec
from ..cast import Prologue
from ..formats import BLOCKS, E4M3, E5M2, LARGEST, Encoded, Scheme
from . import activation, norm, scales, sums
from .cast import NO_ACTIVATION
from .scales import FLOAT_MAX

ROW, COL = (
    tl.constexpr(3),
    tl.constexpr(0),
)  # the dimension along which each orientation's blocks run
NV_RANGE = tl.constexpr(codec.NV_RANGE)
_SIGNS = tl.constexpr(codec.HADAMARD_SIGNS)
_ELEMENTS = {E4M3: tl.float8e4nv, E5M2: tl.float8e5}


@triton.jit
def power_of_2(biased: tl.tensor) -> tl.tensor:
    """The value of an MXFP8 scale."""
    bits = tl.where(biased == 0, 0x400000, tl.where(biased == 255, 0x7FC00000, biased << 23))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _butterflies(v: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """The sum and the difference of each two rows that are APART."""
    pairs = v.reshape(8 // APART, 2, APART * v.shape[1], v.shape[2], 16)
    is_first = tl.arange(0, 2)[None, :, None, None, None] == 0
    total = tl.sum(pairs, 1, keep_dims=True)
    difference = tl.sum(pairs * tl.where(is_first, 1.0, -1.0), 1, keep_dims=True)
    return tl.where(is_first, total, difference).reshape(v.shape)


@triton.jit
def _hadamard(v: tl.tensor) -> tl.tensor:
    """As `codec.hadamard` down each column, rounded to bf16."""
    signs = tl.full((16,), _SIGNS, tl.int32) >> tl.arange(0, 16) & 1
    v *= tl.where(signs == 1, -0.25, 0.25)[:, None, None, None]
    for stage in tl.static_range(4):
        v = _butterflies(v, 1 << stage)
    return scales.rounded(v, tl.bfloat16)


@triton.jit
def _noise(
    seed: tl.tensor, v: tl.tensor, top: tl.tensor, start: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Uniform between -1/2 and 1/2, in 16 bits. It follows from the place alone, not the tiling."""
    m = top + 16 * tl.arange(0, v.shape[1])[:, None, None] + tl.arange(0, 2)[:, None, None, None]
    n = start + 16 * tl.arange(0, v.shape[2])[:, None] + tl.arange(0, 16)
    m, n = tl.broadcast(m, n)
    words = tl.philox(tl.load(seed), n, m, 0 * m + AXIS, 0 * m, 7)  # for eight rows
    i = tl.arange(0, 8)[None, :, None, None, None]
    early = tl.where(i < 2, words[0][:, None], words[1][:, None])
    word = tl.where(i < 4, early, tl.where(i < 6, words[2][:, None], words[3][:, None]))
    bits = tl.where(i % 2 == 0, word << 7, word >> 9) & 0x7FFF80 | 0x3F800040  # from 1 to 2
    return bits.to(tl.float32, bitcast=True).reshape(v.shape) - 1.5


@triton.jit
def _rounded_to_e2m1(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Adding 2^23 steps leaves float32 no bits for less than a step, so it rounds to even."""
    size = tl.where(tl.abs(x) < 6, tl.abs(x), 6.0)
    binade = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    two_steps = tl.maximum(binade, 1.0)
    if noise is not None:
        size = tl.abs(size + 0.5 * noise * two_steps)
    size = (size + two_steps * 2.0**22) - two_steps * 2.0**22
    sign = x.to(tl.uint32, bitcast=True) & 0x80000000
    return (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _block_amaxes(
    v: tl.tensor, AXIS: tl.constexpr, SQUARE: tl.constexpr, KEEPS_NAN: tl.constexpr
) -> tl.tensor:
    """With KEEPS_NAN, a NaN counts as inf. By their bits, NaNs are above it."""
    sizes = v.to(tl.int32, bitcast=True) & 0x7FFFFFFF if KEEPS_NAN else tl.abs(v)
    if SQUARE:
        largest = tl.max(tl.max(sizes, COL, keep_dims=True), ROW, keep_dims=True)
    else:
        largest = tl.max(sizes, AXIS, keep_dims=True)
    if KEEPS_NAN:
        largest = tl.minimum(largest, 0x7F800000).to(tl.float32, bitcast=True)
    else:
        largest = tl.where(largest > 0, largest, 0.0)
    return largest


@triton.jit
def _as_matrix(v: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A tile as its orientation's rows and columns."""
    v = v.permute(1, 0, 2, 3) if AXIS == ROW else v.permute(2, 3, 1, 0)
    return v.reshape(v.shape[0] * v.shape[1], v.shape[2] * v.shape[3])


@triton.jit
def _store(
    out: tl.tensor, matrix: tl.tensor, top: tl.tensor, start: tl.tensor,
    rows: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    m = (top + tl.arange(0, matrix.shape[0])[:, None]).to(tl.int64)
    n = start + tl.arange(0, matrix.shape[1])
    tl.store(out + m * width + n, matrix, (m < rows) & (n < width))


@triton.jit
def _emit(
    v: tl.tensor, noise: tl.tensor, data: tl.tensor, stored: tl.tensor, amax: tl.tensor,
    offsets: tl.tensor, inside: tl.tensor, top: tl.tensor, start: tl.tensor,
    rows: tl.tensor, width: tl.tensor,
    AXIS: tl.constexpr, ELEMENT: tl.constexpr, LARGEST: tl.constexpr, SQUARE: tl.constexpr,
    TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write one orientation: its bytes and scales, or without `stored`, the values that they give.

    Values go to `offsets`. The arguments after `inside` place the bytes, in their own orientation.
    """
    BLOCK: tl.constexpr = v.shape[0]
    # E2M1 has no NaN, so a block's scale must carry it.
    largest = _block_amaxes(v, AXIS, SQUARE, TO_NAN and amax is not None)
    if amax is None:
        bits = (largest * (1 / LARGEST)).to(tl.int32, bitcast=True)
        HIGHEST: tl.constexpr = 255 if TO_NAN else 254  # only an inf reaches 255, which is NaN
        kept = tl.where(bits <= 0x400000, 0, tl.minimum((bits + 0x7FFFFF) >> 23, HIGHEST))
        q, step = v * power_of_2(254 - kept), power_of_2(kept)
        if stored is None:
            q = scales.rounded(q, ELEMENT)
    else:
        overall = scales.scale_from(tl.load(amax), NV_RANGE, False, 0.0, FLOAT_MAX)
        kept = largest * (overall * (1 / 6))
        if TO_NAN:
            kept = scales.nan_where_inf(kept, largest)
        kept = scales.rounded(kept, tl.float8e4nv)
        scale = tl.minimum(scales.divide(1.0, kept * scales.divide(1.0, overall)), FLOAT_MAX)
        q, step = _rounded_to_e2m1(v * scale, noise), kept
    if stored is None:
        tl.store(data + offsets, (q * step).reshape(offsets.shape), inside)
    else:
        kept = _as_matrix(kept.to(stored.dtype.element_ty), AXIS)
        if SQUARE:
            each = kept[:, None, :].broadcast_to(kept.shape[0], BLOCK, kept.shape[1])
            kept = each.reshape(kept.shape[0] * BLOCK, kept.shape[1])
        _store(stored, kept, top, start // BLOCK, rows, width // BLOCK)
        if amax is None:
            _store(
                data, _as_matrix(scales.narrowed(q, ELEMENT, rows), AXIS), top, start, rows, width
            )
        else:
            bits = _as_matrix(q * 2.0**-126, AXIS).to(tl.uint32, bitcast=True)  # see `decode`
            codes = (bits >> 22 | bits >> 28).reshape(bits.shape[0], bits.shape[1] // 2, 2)
            pairs = tl.sum((codes & 15) << 4 * tl.arange(0, 2), 2)
            _store(data, pairs.to(tl.uint8), top, start // 2, rows, width // 2)


@kernel
@triton.jit
def _microscale(
    x: Pointer, other: Pointer, gamma: Pointer, beta: Pointer,
    row: Pointer, row_scale: Pointer, row_amax: Scalars,
    col: Pointer, col_scale: Pointer, col_amax: Scalars, partials: Pointer, seed: Scalars,
    rows: Count, cols: Size, x_m: Stride, x_n: Stride,
    KIND: tl.constexpr, CENTERED: tl.constexpr, PLUS_ONE: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, ELEMENT: tl.constexpr, LARGEST: tl.constexpr, SQUARE: tl.constexpr,
    HADAMARD: tl.constexpr, TO_NAN: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`cols` is the result's. An orientation with an amax and no data has that amax raised.

    `other` is a norm's statistics, or a gradient. A thread holds VECTOR neighbouring columns.
    """
    across = tl.cdiv(cols, COLS)
    tile, place = tl.program_id(0) // across, tl.program_id(0) % across
    DOUBLES: tl.constexpr = GATED and KIND == "gradient"
    half = cols // 32 * 16 if DOUBLES else cols
    start = place // 2 * COLS if DOUBLES else place * COLS  # neighbours make the two halves
    DOWN: tl.constexpr = ROWS // BLOCK
    i, top = tl.arange(0, ROWS)[:, None], tile * ROWS
    m = (top + i % DOWN * BLOCK + i // DOWN).to(tl.int64)
    n = start + tl.max_contiguous(tl.arange(0, COLS), VECTOR)[None, :]
    mask = (m < rows) & (n < cols)
    at = x + m * x_m + n.to(tl.int64) * x_n
    v = tl.load(at, mask, other=0.0).to(tl.float32)
    second = None
    if GATED:
        second = tl.load(at + half.to(tl.int64) * x_n, mask, other=0.0).to(tl.float32)
    if KIND == "norm":
        v = norm.normalized(v, other, gamma, beta, m, n, rows, cols, CENTERED, PLUS_ONE)
        v = tl.where(mask, v, 0.0)
    elif KIND == "activation":
        v = activation.activated(v, second, FUNCTION, ALPHA, LIMIT, OFFSET)
    elif KIND == "gradient":
        dy = tl.load(other + m * half + n, mask, other=0.0).to(tl.float32)
        if not GATED:
            v = activation.plain_gradient(v, dy, FUNCTION, ALPHA)
        elif place % 2 == 0:
            v = activation.gated_gradient(v, second, dy, FUNCTION, ALPHA, LIMIT, OFFSET)[0]
        else:
            v = activation.gated_gradient(v, second, dy, FUNCTION, ALPHA, LIMIT, OFFSET)[1]
    if KIND != "none":
        v = scales.rounded(v, x.dtype.element_ty)
    if DOUBLES:
        start, n = start + place % 2 * half, n + place % 2 * half
    if partials is not None:
        totals = tl.sum(v, 0, keep_dims=True)
        tl.store(partials + tile.to(tl.int64) * cols + n, totals, n < cols)

    v = v.reshape(BLOCK, DOWN, COLS // BLOCK, BLOCK)
    height, width = tl.cdiv(rows, BLOCK) * BLOCK, tl.cdiv(cols, BLOCK) * BLOCK
    if row is not None:
        _emit(
            v, None if seed is None else _noise(seed, v, top, start, ROW), row, row_scale, row_amax,
            m * width + n, (m < rows) & (n < width), top, start, rows, width,
            ROW, ELEMENT, LARGEST, SQUARE, TO_NAN,
        )  # fmt: skip
    elif row_amax is not None:
        scales.record(row_amax, scales.amax_of(tl.max(tl.abs(v), 0), None))
    if HADAMARD:
        v = _hadamard(v)
    if col is not None:
        _emit(
            v, None if seed is None else _noise(seed, v, top, start, COL), col, col_scale, col_amax,
            m * width + n, (m < height) & (n < width), start, top, cols, height,
            COL, ELEMENT, LARGEST, SQUARE, TO_NAN,
        )  # fmt: skip
    elif col_amax is not None:
        scales.record(col_amax, scales.amax_of(tl.max(tl.abs(v), 0), None))


def _tiling(scheme: Scheme, prologue: Prologue) -> tuple[int, int, int, int]:
    """A program's rows and columns, a thread's columns, and the warps."""
    if scheme.scaling == "mx":
        return 64, 128, 2, 4
    return 64, 128, 4, 4


def encode(x: Tensor, scheme: Scheme, out: Encoded, prologue: Prologue, measures: bool) -> None:
    """Fill `out`, where NVFP4's amaxes must be. If it `measures`, it only raises those."""
    kind, normed, function, other = prologue[:4]
    rows, cols = x.shape[0], prologue.width(x)
    centered, _, plus_one, gamma, beta, stats = normed or (False, 0.0, False, None, None, None)
    row, col = (
        (None, None, each and each.amax) if measures or each is None else each[1:]
        for each in out[:2]
    )
    height, width, vector, warps = _tiling(scheme, prologue)
    tiles, partials, seed = ceil_div(rows, height), None, None
    if out.sums is not None and not measures:
        partials = x.new_empty((tiles, cols), dtype=torch.float32)
    if scheme.stochastic and not measures:
        seed = torch.randint(2**62, (1,), device=x.device)
    mixes = scheme.hadamard and out.col is not None and scheme.scaling != "mx"
    _microscale(
        (tiles * ceil_div(cols, width),), x, stats if other is None else other.contiguous(),
        gamma, beta, *row, *col, partials, seed, rows, cols, *x.stride(),
        kind, centered, plus_one, *(function or NO_ACTIVATION),
        BLOCKS[scheme.scaling][1], _ELEMENTS.get(scheme.dtype), LARGEST[scheme.dtype],
        scheme.scaling == "nv_tile", mixes,
        scheme.inf_to_nan, height, width, vector, num_warps=warps,
    )  # fmt: skip
    if partials is not None and out.sums is not None:
        sums.add_rows(partials, out.sums)
