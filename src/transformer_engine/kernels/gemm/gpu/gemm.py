"""The general GEMM: any shape, strides, per-tensor or block scales, and groups of rows or depth."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cast.formats import BLOCKS
from ...launch import trace
from ...launch.backend import Chip
from ...launch.gpu import groups
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..product import Grouping, Product, aligned_rows, bias_dtype


@triton.jit
def tile_at(index: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """Walk the output in bands of tiles, so that neighbours share operands in the L2 cache."""
    top = index // (BAND * across) * BAND
    height = tl.minimum(down - top, BAND)
    within = index % (BAND * across)
    return top + within % height, within // height


@kernel
@triton.jit
def _gemm(
    a: Pointer, b: Pointer, a_scale: Scalars, b_scale: Scalars, bias: Pointer, addend: Pointer,
    out: Pointer, offsets: Scalars, b_members: Scalars, out_members: Scalars,
    rows: Size, cols: Size, depth: Size, down: Count,
    a_m: Stride, a_k: Stride, b_n: Stride, b_k: Stride, b_group: Stride,
    out_m: Stride, out_n: Stride, addend_m: Stride, addend_n: Stride,
    a_scale_m: Count, a_scale_k: Count, b_scale_n: Count, b_scale_k: Count, b_scale_group: Count,
    A_HEIGHT: tl.constexpr, B_HEIGHT: tl.constexpr, BIAS_BF16: tl.constexpr,
    ACCUMULATE: tl.constexpr, PROMOTE: tl.constexpr, ADA: tl.constexpr, PRECISION: tl.constexpr,
    GROUPED: tl.constexpr, GROUPS: tl.constexpr, SPARE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A_HEIGHT and B_HEIGHT are the rows that share a block scale, or 0 for one scale in all."""
    tile_m, tile_n = tile_at(tl.program_id(0), down, tl.cdiv(cols, COLS), 8)
    group, top, m_end, k_start, k_end = 0, tile_m * ROWS, rows, 0, depth
    if GROUPED == "rows":
        group, top, _, m_end = groups.locate(offsets, tile_m, GROUPS)
        if b_members is None:
            b += group * b_group
        else:
            b = groups.member(b_members, group, b)
    elif GROUPED == "depth":
        group = tl.program_id(1)
        k_start, k_end, first_tile, end_tile = groups.span(offsets, group, GROUPS)
        if a_scale is not None:
            k_start, k_end = first_tile * groups.TILE, end_tile * groups.TILE
        if out_members is None:
            out += group.to(tl.int64) * rows * cols
        else:
            out = groups.member(out_members, group, out)

    m = (top + tl.arange(0, ROWS)).to(tl.int64)
    n = (tile_n * COLS + tl.arange(0, COLS)).to(tl.int64)
    if SPARE:
        if group == GROUPS:
            spare = tl.zeros((ROWS, COLS), tl.float32) + groups.spare_value(offsets, GROUPS)
            tl.store(out + m[:, None] * out_m + n * out_n, spare, (m < rows)[:, None] & (n < cols))
            return
    k = (k_start + tl.arange(0, DEPTH)).to(tl.int64)
    a_at = a + m[:, None] * a_m + k * a_k
    b_at = b + n * b_n + k[:, None] * b_k
    acc = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(k_start, k_end, DEPTH):
        inside = start + tl.arange(0, DEPTH) < k_end
        left = tl.load(a_at, (m < m_end)[:, None] & inside, other=0.0)
        right = tl.load(b_at, (n < cols) & inside[:, None], other=0.0)
        if A_HEIGHT:
            block = (start // 128 + 0 * top).to(tl.int64)
            each_row = tl.load(a_scale + m // A_HEIGHT * a_scale_m + block * a_scale_k, m < m_end)
            at = b_scale + group * b_scale_group + n // B_HEIGHT * b_scale_n + block * b_scale_k
            acc += tl.dot(left, right) * each_row[:, None] * tl.load(at, n < cols)
        elif PROMOTE is not None and ADA:
            # There the argument splits no sum. It only stops Triton from folding this one back.
            acc += tl.dot(left, right, max_num_imprecise_acc=PROMOTE)
        else:
            acc = tl.dot(left, right, acc, input_precision=PRECISION, max_num_imprecise_acc=PROMOTE)
        a_at += DEPTH * a_k
        b_at += DEPTH * b_k
    if a_scale is not None and A_HEIGHT == 0:
        # An empty group's scale was never written.
        alpha = tl.load(a_scale + group) * tl.load(b_scale + group)
        acc *= tl.where(k_end > k_start, alpha, 0.0)

    if bias is not None:
        shift = tl.load(bias + group * cols + n, n < cols)
        acc += shift.to(tl.bfloat16 if BIAS_BF16 else out.dtype.element_ty).to(tl.float32)
    mask = (m < m_end)[:, None] & (n < cols)
    out += m[:, None] * out_m + n * out_n
    if ACCUMULATE:
        acc += tl.load(out, mask).to(tl.float32)
    elif addend is not None:
        acc = acc.to(out.dtype.element_ty).to(tl.float32)
        acc += tl.load(addend + m[:, None] * addend_m + n * addend_n, mask).to(tl.float32)
    tl.store(out, acc, mask)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_small(rows: int, cols: int, chip: Chip) -> bool:
    """Whether large tiles would leave most of the GPU idle."""
    return 3 * rows * cols < chip.processors * 128 * 256


def _tiling(itemsize: int, promotes: bool, small: bool, chip: Chip) -> tuple[int, ...]:
    """Rows, columns, depth, warps and stages."""
    depth = 128 // itemsize
    if small:
        return 64, 64, depth, 4, 4
    if chip.arch != 90 or itemsize == 4:
        return 128, 128, depth, 8, 3
    return (128, 128, depth, 8, 4) if promotes else (128, 256, depth, 8, 4)


def gemm(
    product: Product, addend: Tensor | None, out: Tensor | None, chip: Chip,
    grouping: Grouping | None = None,
) -> Tensor:  # fmt: skip
    """As `kernels.gemm.gemm`."""
    (a_scheme, a, a_scale, _), (b_scheme, b, b_scale, _), dtype, split, bias = product
    (rows, depth), cols = a.shape, b.shape[0] if grouping is None else grouping.cols
    if out is None:
        out = a.new_empty((rows, cols), dtype=dtype)
    blocks = a_scheme.scaling in BLOCKS
    heights, scale_strides = (0, 0), (0, 0, 0, 0)
    if blocks:
        assert a_scale is not None and b_scale is not None
        heights = BLOCKS[a_scheme.scaling][0], BLOCKS[b_scheme.scaling][0]
        scale_strides = (*a_scale.stride(), *b_scale.stride())  # type: ignore[assignment]
    elif a_scale is not None and b_scale is not None:  # one for each group
        a_scale, b_scale = a_scale.contiguous(), b_scale.contiguous()
    itemsize = a.itemsize
    if itemsize == 1:
        a, b = aligned_rows(a), aligned_rows(b)
    promotes = itemsize == 1 and (split or blocks)
    small = grouping is None and is_small(rows, cols, chip)
    height, width, step, warps, stages = _tiling(itemsize, promotes, small, chip)

    if promotes and grouping is not None and grouping.by == "depth" and not blocks:
        width, warps, stages = 64, 4, 3  # short sums: several programs share a processor

    down, layers, count, spare = -(-rows // height), 1, 0, False
    by = offsets = b_members = out_members = None
    b_stride = b_scale_stride = 0
    if grouping is not None:
        by, grouped, _, b_step, b_scale_stride, b_members, out_members = grouping
        b_stride = b_step[0] * b.stride(0) + b_step[1] * b.stride(1)
        offsets, count = grouped.on(a.device), grouped.experts
        down, layers = (grouped.tiles, 1) if by == "rows" else (down, count)
        spare = by == "rows" and grouped.host is None
    accumulate = addend is out
    addend = None if accumulate else addend
    tf32 = itemsize == 4 and trace.guard(allows_tf32)
    _gemm(
        (down * -(-cols // width), layers), a, b, a_scale, b_scale, bias, addend, out,
        offsets, b_members, out_members, rows, cols, depth, down,
        *a.stride(), *b.stride(), b_stride, *out.stride()[-2:],
        *((0, 0) if addend is None else addend.stride()), *scale_strides, b_scale_stride,
        *heights, bias_dtype(dtype) != dtype and (a_scale is not None or itemsize < 4), accumulate,
        128 if promotes else None, chip.arch == 89, "tf32" if tf32 or itemsize < 4 else "ieee",
        by, count, spare, height, width, step, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
