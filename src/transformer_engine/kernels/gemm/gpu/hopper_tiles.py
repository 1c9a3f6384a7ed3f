"""What the Hopper GEMM's main loop and its epilogue share: the order and layout of tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .gemm import tile_at

ROUNDED = tl.constexpr(gl.NVMMASharedLayout(128, 16))


class Tiling(NamedTuple):
    """A product's size, how tiles cover it, and its groups if it has any."""

    rows: tl.tensor
    cols: tl.tensor
    depth: tl.tensor
    advance: tl.tensor  # columns from one tile to the next
    gap: tl.tensor  # columns from a tile's first half to its second
    band: tl.tensor  # tiles down, which share the columns that they read
    groups: tl.tensor
    by_rows: tl.tensor | None  # the table of `tables.Groups`, if each has rows of the result
    by_depth: tl.tensor | None  # where each starts along the depth, if each has a whole result
    depth_unit: tl.tensor  # of `by_depth`


class Tile(NamedTuple):
    """128 rows by two halves of 128 columns."""

    top: tl.tensor
    end: tl.tensor  # of the rows of its group
    first: tl.tensor  # each half's first column
    second: tl.tensor
    padded_top: tl.tensor  # where its rows go in a column-wise copy
    group: tl.tensor
    k_start: tl.tensor
    k_end: tl.tensor


@gluon.jit
def entry(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Of a table of int64 that fit 32 bits. Reading the low words alone spares registers."""
    return gl.load(table.to(gl.pointer_type(gl.int32)) + 2 * index)


@gluon.jit
def _tiles_down(tiling: Tiling) -> tl.tensor:
    if tiling.by_rows is None:
        down = gl.cdiv(tiling.rows, 128)
    else:
        down = entry(tiling.by_rows, 2 * tiling.groups + 1)
    return down


@gluon.jit
def tile_count(tiling: Tiling) -> tl.tensor:
    count = _tiles_down(tiling) * gl.cdiv(tiling.cols, tiling.advance)
    if tiling.by_depth is not None:
        count *= tiling.groups
    return count


@gluon.jit
def _group_of(down: tl.tensor, tiling: Tiling) -> tl.tensor:
    """The number of groups that end before this tile. Each warp counts them, with no barrier."""
    lanes = gl.arange(0, 64, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    before = gl.zeros_like(lanes)
    for start in range(0, tiling.groups, 64):
        ends = entry(
            tiling.by_rows, tiling.groups + 2 + gl.minimum(start + lanes, tiling.groups - 1)
        )
        before += (ends <= down).to(gl.int32)
    return gl.sum(before, 0)


@gluon.jit
def tile_of(index: tl.tensor, tiling: Tiling) -> Tile:
    downs, acrosses = _tiles_down(tiling), gl.cdiv(tiling.cols, tiling.advance)
    group, k_start, k_end = gl.to_tensor(0), gl.to_tensor(0), tiling.depth
    if tiling.by_depth is not None:
        group, index = index // (downs * acrosses), index % (downs * acrosses)
        k_start = entry(tiling.by_depth, group) * tiling.depth_unit
        k_end = entry(tiling.by_depth, group + 1) * tiling.depth_unit
    down, across = tile_at(index, downs, acrosses, tiling.band)
    top, end, first = down * 128, tiling.rows, across * tiling.advance
    if tiling.by_rows is not None:
        group = _group_of(down, tiling)
        within = down - entry(tiling.by_rows, tiling.groups + 1 + group)
        top, end = entry(tiling.by_rows, group) + 128 * within, entry(tiling.by_rows, group + 1)
    return Tile(top, end, first, first + tiling.gap, down * 128, group, k_start, k_end)


@gluon.jit
def result_of(tile: Tile, tiling: Tiling, out: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Where a tile's result starts. Groups along the depth have one each: stacked, or apart."""
    if members is not None:
        out = gl.multiple_of(gl.load(members + tile.group).to(out.dtype), 16)
    elif tiling.by_depth is not None:
        out += tile.group.to(gl.int64) * tiling.rows * tiling.cols
    return out
