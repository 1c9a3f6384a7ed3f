"""The GEMM for a few rows against FP8 weights, whose time is that of reading the weights.

The weight is the tensor cores' first operand, so that its rows fill their 64, and the few tokens
are their second. Where the weight has too few rows for every processor, programs take fewer each,
or share the depth. They start early, and fetch weights while the kernels ahead are still at work.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cast.activation import Activation
from ...cast.formats import BLOCKS, NO_SCALE, Operand, ScaleRef
from ...cast.gpu import activation, few_rows
from ...cast.gpu.cast import NO_ACTIVATION
from ...launch.backend import Chip, ceil_div
from ...launch.gpu import early
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..product import Product, aligned_rows, bias_dtype

COLS = tl.constexpr(64)  # of a tile of the result. A program fills its SHARE of them.
MOST_PARTS = tl.constexpr(8)  # of the depth


@triton.jit
def _weight_rows(cols: tl.tensor, GATED: tl.constexpr, SHARE: tl.constexpr) -> tl.tuple:
    """This program's rows of the weight, and which exist. A gated one's halves take turns."""
    i = tl.arange(0, COLS)
    if GATED:
        n = tl.program_id(0) * (SHARE // 2) + i // 2
        n, exists = n + i % 2 * (cols // 2), n < cols // 2
    else:
        n = tl.program_id(0) * SHARE + i
        exists = n < cols
    return n, exists & (i < SHARE)


@triton.jit
def _finish(
    acc: tl.tensor, bias: tl.tensor, addend: tl.tensor, out: tl.tensor,
    y: tl.tensor, amaxes: tl.tensor, given: tl.tensor, inverse: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, BIAS_BF16: tl.constexpr, TO_NAN: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of whole sums, which is [columns, rows], and any activation `y` of it."""
    z = acc.trans()
    if bias is not None:
        n, exists = _weight_rows(cols, GATED, SHARE)
        shift = tl.load(bias + n, exists, other=0.0)
        z += shift.to(tl.bfloat16 if BIAS_BF16 else out.dtype.element_ty).to(tl.float32)
    z = z.to(out.dtype.element_ty).to(tl.float32)
    HALVES: tl.constexpr = 2 if GATED else 1
    width = cols // 32 * 16 if GATED else cols
    m, i = tl.arange(0, z.shape[0])[:, None], tl.arange(0, COLS // HALVES)
    j = tl.program_id(0) * (SHARE // HALVES) + i
    at, mask = m * cols + j, (m < rows) & (j < width) & (i < SHARE // HALVES)
    if GATED:  # stored by turns, each value would take a write of its own
        z, second = z.reshape(z.shape[0], COLS // 2, 2).split()
        tl.store(out + width + at, second, mask)
    if addend is not None:
        z += tl.load(addend + at, mask).to(tl.float32)
    tl.store(out + at, z, mask)
    if y is not None:
        if GATED:
            v = activation.gated(z, second, FUNCTION, ALPHA, LIMIT, OFFSET)
        else:
            v = activation.plain(z, FUNCTION, ALPHA)
        v = tl.where(mask, v, 0.0)
        few_rows.hand_over(v, y, m * width + j, mask, amaxes, given, inverse, TO_NAN)


@triton.jit
def _part_at(partials: tl.tensor, part: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    tile = part * tl.num_programs(0) + tl.program_id(0)
    return partials + (tile * COLS + tl.arange(0, COLS)[:, None]) * ROWS + tl.arange(0, ROWS)


@kernel
@triton.jit
def _skinny(
    a: Pointer, b: Pointer, a_scale: Scalars, b_scale: Scalars, partials: Pointer,
    bias: Pointer, addend: Pointer, out: Pointer,
    y: Pointer, amaxes: Scalars, given: Scalars, inverse: Scalars,
    rows: Count, cols: Size, depth: Size, a_m: Stride, b_n: Stride, ahead: Count,
    a_scale_m: Count, a_scale_k: Count, b_scale_n: Count, b_scale_k: Count,
    A_HEIGHT: tl.constexpr, B_HEIGHT: tl.constexpr, PROMOTE: tl.constexpr,
    BIAS_BF16: tl.constexpr, TO_NAN: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, SHARE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A_HEIGHT and B_HEIGHT are the rows that share a block scale, or 0 for one scale in all.

    It fetches the first `ahead` bytes of each of its rows while it waits.
    """
    n, exists = _weight_rows(cols, GATED, SHARE)
    m, k = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    steps, part, parts = tl.cdiv(depth, DEPTH), tl.program_id(1), tl.num_programs(1)
    first, last = part * steps // parts, (part + 1) * steps // parts
    starts = b + n[:, None] * b_n + first * DEPTH
    half = tl.minimum(ahead, depth - first * DEPTH) // 32 * 16  # for each of a row's two threads
    early.prefetch(starts + tl.arange(0, 2) * half, tl.where(exists[:, None], half, 0))
    early.wait()
    early.release()
    if not A_HEIGHT:
        alpha = tl.load(a_scale) * tl.load(b_scale)
    a_at, b_at = a + m * a_m + (first * DEPTH + k)[:, None], starts + k
    acc = tl.zeros((COLS, ROWS), tl.float32)
    for step in range(first, last):
        inside = step * DEPTH + k < depth
        weights = tl.load(b_at, exists[:, None] & inside, other=0.0, eviction_policy="evict_first")
        tokens = tl.load(a_at, (m < rows) & inside[:, None], other=0.0)
        if A_HEIGHT:
            each_row = tl.load(a_scale + m // A_HEIGHT * a_scale_m + step * a_scale_k, m < rows)
            each_col = tl.load(b_scale + n // B_HEIGHT * b_scale_n + step * b_scale_k, exists)
            acc += tl.dot(weights, tokens) * each_row * each_col[:, None]
        else:
            acc = tl.dot(weights, tokens, acc, max_num_imprecise_acc=PROMOTE)
        a_at += DEPTH
        b_at += DEPTH
    if not A_HEIGHT:
        acc *= alpha
    if partials is None:
        _finish(
            acc, bias, addend, out, y, amaxes, given, inverse, rows, cols, BIAS_BF16, TO_NAN,
            FUNCTION, GATED, ALPHA, LIMIT, OFFSET, SHARE,
        )  # fmt: skip
    else:
        tl.store(_part_at(partials, part, ROWS), acc)


@kernel
@triton.jit
def _add_parts(
    partials: Pointer, bias: Pointer, addend: Pointer, out: Pointer,
    y: Pointer, amaxes: Scalars, given: Scalars, inverse: Scalars,
    rows: Count, cols: Size, parts: Count, BIAS_BF16: tl.constexpr, TO_NAN: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, SHARE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    early.release()
    early.wait()
    acc = tl.zeros((COLS, ROWS), tl.float32)
    for part in tl.static_range(MOST_PARTS):
        acc += tl.load(_part_at(partials, part, ROWS), part < parts, other=0.0)
    _finish(
        acc, bias, addend, out, y, amaxes, given, inverse, rows, cols, BIAS_BF16, TO_NAN,
        FUNCTION, GATED, ALPHA, LIMIT, OFFSET, SHARE,
    )  # fmt: skip


class _Tiling(NamedTuple):
    share: int  # a program's rows of the weight
    step: int  # along the depth
    stages: int
    parts: int  # of the depth
    ahead: int  # the bytes of each row that are fetched early


def _tiling(height: int, cols: int, depth: int, blocks: bool, chip: Chip) -> _Tiling:
    """Programs that start early crowd onto the first idle processors, unless they fill them."""
    is_light = height == 16 and not blocks  # a step reads little but weights, and may be long
    share, parts = COLS.value, 1
    if (each := ceil_div(cols, share * chip.processors)) > 1:
        if is_light and each <= 4 and cols <= 56 * each * chip.processors:
            return _Tiling(56, 128, 5, 1, 256)  # all run at once, and more evenly spread
        return _Tiling(share, 256, 4, 1, 256) if is_light else _Tiling(share, 128, 6, 1, 256)
    if is_light and 2 * ceil_div(cols, share) <= chip.processors:
        share //= 2
    room = min(chip.processors // ceil_div(cols, share), MOST_PARTS.value)
    while 2 * parts <= room and depth > 4096 * parts:
        parts *= 2
    return _Tiling(share, 512, 5, parts, 1024) if is_light else _Tiling(share, 128, 12, parts, 512)


def gemm(
    product: Product, addend: Tensor | None, out: Tensor, chip: Chip,
    function: Activation = NO_ACTIVATION, y: Operand | None = None, scale_ref: ScaleRef = NO_SCALE,
) -> None:  # fmt: skip
    """Write the product plus `addend` to `out`; or write it, and encode its `function` in `y`.

    16 must divide the width of `y`.
    """
    (scheme, a, a_scale, _), (b_scheme, b, b_scale, _), dtype, split, bias = product
    assert a_scale is not None and b_scale is not None
    a, b = aligned_rows(a), aligned_rows(b)
    (rows, depth), cols, blocks = a.shape, b.shape[0], scheme.scaling in BLOCKS
    by_block: tuple[int, ...] = (0,) * 6
    if blocks:
        heights = BLOCKS[scheme.scaling][0], BLOCKS[b_scheme.scaling][0]
        by_block = *a_scale.stride(), *b_scale.stride(), *heights
    height = 16 if rows <= 16 else 32 if rows <= 32 else 64
    share, step, stages, parts, ahead = _tiling(height, cols, depth, blocks, chip)
    tiles, partials = ceil_div(cols, share), None
    if parts > 1:
        partials = a.new_empty((parts, tiles, COLS.value, height), dtype=torch.float32)
    handover = y and few_rows.Handover(y, scale_ref, dtype, tiles)
    outputs: tuple[Any, ...] = bias, addend, out, *(handover.tensors if handover else (None,) * 4)
    to_nan = y is not None and y.scheme.inf_to_nan
    epilogue = bias_dtype(dtype) != dtype, to_nan, *function, share, height
    _skinny(
        (tiles, parts), a, b, a_scale, b_scale, partials, *outputs,
        rows, cols, depth, a.stride(0), b.stride(0), ahead, *by_block, 128 if split else None,
        *epilogue, step, num_stages=stages,
    )  # fmt: skip
    if partials is not None:
        _add_parts((tiles,), partials, *outputs, rows, cols, parts, *epilogue)
    if handover:
        handover.finish()
