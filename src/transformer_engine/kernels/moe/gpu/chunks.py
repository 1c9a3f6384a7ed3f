"""Chunks of rows, one for each expert, resized or reordered in one launch.

The same work in PyTorch's operators takes up to twenty, and Megatron's experts wait on the host.
"""

from __future__ import annotations

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch import tables
from ...launch.backend import ceil_div, next_power_of_2
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..permute import INVALID

_BLOCK = tl.constexpr(2048)
_SEARCHED = tl.constexpr(128)
_INVALID = tl.constexpr(INVALID)


@kernel
@triton.jit
def _resize(
    x: Pointer, out: Pointer, old_starts: Scalars, new_starts: Scalars,
    row_stride: Stride, column_stride: Stride, width: Size, chunks: Count,
) -> None:  # fmt: skip
    """One program writes part of a new row. Each list of starts ends with the total."""
    row = tl.program_id(0).to(tl.int64)
    ended = tl.zeros([_SEARCHED], tl.int32)
    for first in range(0, chunks, _SEARCHED):
        ends = tl.load(new_starts + tl.minimum(first + 1 + tl.arange(0, _SEARCHED), chunks))
        ended += (ends <= row).to(tl.int32)
    chunk = tl.sum(ended, 0)
    source = tl.load(old_starts + chunk) + row - tl.load(new_starts + chunk)
    is_kept = source < tl.load(old_starts + chunk + 1)
    columns = tl.program_id(1).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    at = x + source * row_stride + columns * column_stride
    values = tl.load(at, (columns < width) & is_kept, other=0.0)
    tl.store(out + row * width + columns, values, columns < width)


def resize(x: Tensor, old: list[int], new: list[int]) -> Tensor:
    starts = [
        tables.table(tuple(itertools.accumulate(sizes, initial=0)), x.device)
        for sizes in (old, new)
    ]
    out = x.new_empty((rows := sum(new), width := x.shape[1]))
    _resize((rows, ceil_div(width, _BLOCK.value)), x, out, *starts, *x.stride(), width, len(old))
    return out


@kernel
@triton.jit
def _sorting_map(
    sizes: Scalars, order: Scalars, row_map: Scalars, chunks: Count, length: Count,
    CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes the rows of one place in the order. Each checks all of its arguments."""
    place, every = tl.program_id(0), tl.arange(0, CHUNKS)
    inside = every < chunks
    chosen = tl.load(order + every, inside, other=0)
    old = tl.load(sizes + every, inside, other=0).to(tl.int64)
    is_wrong = (chosen < 0) | (chosen >= chunks) | (old < 0) | (old > length)
    chosen = tl.where(inside & ~is_wrong, chosen, every).to(tl.int32)
    is_wrong |= tl.histogram(chosen, CHUNKS) != 1
    if (tl.max(is_wrong.to(tl.int32), 0) == 0) & (tl.sum(old, 0) == length):
        chunk = tl.load(order + place)
        old_start = tl.sum(tl.where(every < chunk, old, 0), 0)
        new_start = tl.sum(tl.load(sizes + chosen, every < place, other=0).to(tl.int64), 0)
        size = tl.load(sizes + chunk).to(tl.int32)
        for first in range(0, size, _BLOCK):
            rows = first + tl.arange(0, _BLOCK)
            tl.store(row_map + new_start + rows, old_start + rows, rows < size)
        tl.store(row_map + length, length, place == 0)
    else:
        for first in range(place * _BLOCK, length, chunks * _BLOCK):
            rows = first + tl.arange(0, _BLOCK)
            tl.store(row_map + rows, _INVALID, rows < length)
        tl.store(row_map + length, 0, place == 0)


def sorting_map(sizes: Tensor, order: Tensor, length: int) -> Tensor:
    chunks, row_map = sizes.shape[0], sizes.new_empty((length + 1, 1), dtype=torch.int32)
    lanes = max(next_power_of_2(chunks), 128)
    _sorting_map((chunks,), sizes.contiguous(), order.contiguous(), row_map, chunks, length, lanes)
    return row_map
