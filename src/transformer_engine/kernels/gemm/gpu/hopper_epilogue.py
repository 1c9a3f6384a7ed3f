"""What follows the Hopper GEMM: a residual, or an activation or its gradient and then a cast."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...cast.gpu import activation, scales
from ...launch.gpu.warps import prefetch_lines, reinterpret
from .hopper_tiles import ROUNDED, Tiling, entry, result_of, tile_count, tile_of

_WIDE = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_FP8_NAN = tl.constexpr(0x7F)  # in E4M3 and in E5M2


class Outputs(NamedTuple):
    """What an epilogue reads and writes. Those that it has no use for are None."""

    out: tl.tensor  # the product
    members: tl.tensor  # or the address of each group's
    other: tl.tensor  # a residual, or the activation's input for a gradient
    weights: tl.tensor  # one for each row, which multiplies the activation
    row: tl.tensor  # the activation or its gradient, in both orientations
    col: tl.tensor
    col_width: tl.tensor
    partials: tl.tensor  # its column sums, for each block of rows
    given: tl.tensor
    amax: tl.tensor
    scale_inv: tl.tensor  # one for each group


@gluon.constexpr_function
def _patches(height: int, order: int) -> gl.DistributedLinearLayout:
    """A block of `height` x 64, in which a thread has 4 rows by `height / 8` columns.

    Both orientations of the bytes then go straight from registers to memory. `order` says which
    one is consecutive in the registers.
    """
    down, across = [[1, 0], [2, 0]], [[0, 1], [0, 2], [0, 4]][: 3 if height == 64 else 2]
    lanes = [[0, height // 8], [0, height // 4], [4, 0], [8, 0], [16, 0]]
    warps = [[0, 32], [32, 0]] if height == 64 else [[0, 16], [0, 32]]
    registers = across + down if order else down + across
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [height, 64])


@gluon.jit
def _block(
    top: tl.tensor, start: tl.tensor, shape: tl.tuple, width: tl.tensor,
    HEIGHT: tl.constexpr, LAYOUT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's offset in a matrix of `width`, its elements' offsets from that, and their mask."""
    m = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    n = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    mask = (m < shape[0] - top) & (n < shape[1] - start)
    return top.to(gl.int64) * width + start, m * width + n, mask


@gluon.jit
def _prefetch(
    x: tl.tensor, top: tl.tensor, start: tl.tensor, shape: tl.tuple, GATED: tl.constexpr
) -> None:
    """Bring 32 x 256 elements of `x` into the L2 cache, and their twins in the second half."""
    rows, cols = shape[0], shape[1]
    i = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    m, n = gl.minimum(top + i // 4, rows - 1), gl.minimum(start + i % 4 * 64, cols - 1)
    for half in gl.static_range(2 if GATED else 1):
        at = x + (m.to(gl.int64) * (2 if GATED else 1) + half) * cols + n
        prefetch_lines(at)


@gluon.jit
def _own_amax(v: tl.tensor) -> tl.tensor:
    """That of each thread's own elements, which needs no exchange."""
    HEIGHT: tl.constexpr = v.shape[0]
    return gl.max(gl.max(gl.abs(v).reshape(HEIGHT // 4, 4, 512 // HEIGHT, HEIGHT // 8), 3), 1)


@gluon.jit
def _encode(
    v: tl.tensor, top: tl.tensor, start: tl.tensor, shift: tl.tensor, width: tl.tensor,
    shape: tl.tuple, padded_top: tl.tensor, scale: tl.tensor, to: Outputs,
) -> None:  # fmt: skip
    """Write a block whose columns are `shift` further on, in a result of `width`."""
    row, col, partials, col_width = to.row, to.col, to.partials, to.col_width
    HEIGHT: tl.constexpr = v.shape[0]
    BY_ROWS: tl.constexpr = _patches(HEIGHT, 1)
    if partials is not None:
        n = start + gl.arange(0, 64, gl.SliceLayout(0, BY_ROWS))
        at = partials + (top // HEIGHT).to(gl.int64) * width + shift + n
        gl.store(at, gl.sum(v, 0), n < shape[1])
    if row is not None:
        q = scales.narrowed(v * scale, row.dtype.element_ty, shape[0])
        corner, within, mask = _block(top, start, shape, width, HEIGHT, BY_ROWS)
        gl.store(row + (corner + shift) + within, q, mask)
        if col is not None:
            BY_COLS: tl.constexpr = _patches(HEIGHT, 0)
            m = gl.arange(0, HEIGHT, gl.SliceLayout(1, BY_COLS))[:, None]
            n = gl.arange(0, 64, gl.SliceLayout(0, BY_COLS))[None, :]
            at = col + ((start + shift).to(gl.int64) * col_width + padded_top) + (n * col_width + m)
            q = gl.convert_layout(q, BY_COLS, assert_trivial=True)
            gl.store(at, q, (m < col_width - padded_top) & (n < shape[1] - start))


@gluon.jit
def _fill_with_nan(tiling: Tiling, to: Outputs, HALVES: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Write NaN over all of this program's tiles, which are WIDTH wide in each half.

    It shares no offsets with `_encode`, which would then stay in registers through the main loop.
    """
    cols = tiling.cols
    LAYOUT: tl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    nan = gl.full([WIDTH], _FP8_NAN, gl.int8, LAYOUT).to(to.row.dtype.element_ty, bitcast=True)
    for index in range(gl.program_id(0), tile_count(tiling), gl.num_programs(0)):
        tile = tile_of(index, tiling)
        n = (tile.first + gl.arange(0, WIDTH, LAYOUT)).to(gl.int64)
        for down in range(gl.minimum(tile.end - tile.top, 128)):
            m = tile.top.to(gl.int64) + down
            for half in gl.static_range(HALVES):
                gl.store(to.row + (m * HALVES + half) * cols + n, nan, n < cols)
                if to.col is not None:
                    at = to.col + (half * cols + n) * to.col_width + (tile.padded_top + down)
                    gl.store(at, nan, n < cols)


@gluon.jit
def _fill_spare_rows(tiling: Tiling, out: tl.tensor, width: tl.tensor) -> None:
    """The rows after the last group are zero, or NaN if the groups' sizes were wrong."""
    table, groups = tiling.by_rows, tiling.groups
    for m in range(entry(table, groups) + gl.program_id(0), tiling.rows, gl.num_programs(0)):
        value = gl.where(entry(table, 2 * groups + 2) != 0, float("nan"), 0.0)
        for start in range(0, width, 1024):
            n = start + gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
            gl.store(
                out + gl.cast(m, gl.int64) * width + n, value.to(out.dtype.element_ty), n < width
            )


@gluon.jit
def epilogue(
    handover: tl.tuple, tiling: Tiling, to: Outputs,
    KIND: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, OFFSET: tl.constexpr, TO_NAN: tl.constexpr, HEIGHT: tl.constexpr,
    SPARE: tl.constexpr,
) -> None:  # fmt: skip
    rounded, ready, finished = handover
    PAIRED: tl.constexpr = GATED and KIND == "activation"
    LAYOUT: tl.constexpr = _WIDE if KIND == "none" else _patches(HEIGHT, 1)
    DOWN: tl.constexpr = 64 // HEIGHT
    ACROSS: tl.constexpr = 2 if PAIRED else 4
    blocks = reinterpret(rounded, rounded.dtype, [8 * DOWN, HEIGHT, 64], ROUNDED)
    cols = tiling.cols
    width = 2 * cols if GATED else cols
    scale = 1.0
    if to.given is not None:
        scale = gl.load(to.given)
        inverse = gl.div_rn(gl.to_tensor(1.0), scale)
        if tiling.by_rows is None:
            gl.store(to.scale_inv, inverse, gl.program_id(0) == 0)
        else:
            for group in range(gl.program_id(0), tiling.groups, gl.num_programs(0)):
                gl.store(to.scale_inv + group, inverse)
    largest = _own_amax(gl.zeros([HEIGHT, 64], gl.float32, _patches(HEIGHT, 1)))
    IS_IDLE: tl.constexpr = KIND == "accumulate" or KIND == "overwrite"  # float32 passes it by
    turn, tiles = 0, 0 if IS_IDLE else tile_count(tiling)
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        tile = tile_of(index, tiling)
        shape, first = (tile.end, cols), tile.first
        if to.out is not None:
            out = result_of(tile, tiling, to.out, to.members)
        if to.other is not None:
            for ahead in gl.static_range(HEIGHT // 32):
                _prefetch(to.other, tile.top + 32 * ahead, first, shape, GATED)
        for step in range(2 * DOWN * ACROSS):
            band, across = step // ACROSS, step % ACROSS
            which, top, start = band // DOWN, tile.top + HEIGHT * band, first + 64 * across
            padded = tile.padded_top + HEIGHT * band
            corner, within, mask = _block(top, start, shape, width, HEIGHT, LAYOUT)
            if to.other is not None:
                z = gl.load(to.other + corner + within, mask, other=0.0)
                if GATED:
                    twin = gl.load(to.other + (corner + cols) + within, mask, other=0.0)
                if (across < HEIGHT // 32) & (band < 2 * DOWN - 1):
                    _prefetch(to.other, top + HEIGHT + 32 * across, first, shape, GATED)
            if to.weights is not None:
                m = top + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))
                weight = gl.load(to.weights + m, m < tile.end, other=0.0).to(gl.float32)
            mbarrier.wait(ready.index(which), turn)
            block = (4 * which + across) * DOWN + band % DOWN
            y = blocks.index(block).load(LAYOUT)
            if PAIRED:
                twin = blocks.index(block + 2 * DOWN).load(LAYOUT)
            mbarrier.arrive(finished.index(which), pred=(step + 1) % (DOWN * ACROSS) == 0)

            if KIND == "none":
                if to.other is not None:
                    y = (y.to(gl.float32) + z.to(gl.float32)).to(y.dtype)
                gl.store(out + corner + within, y, mask)
            elif not IS_IDLE:
                if KIND == "activation":
                    # Backward is the next to need these, so they should not crowd the L2 cache.
                    gl.store(out + corner + within, y, mask, cache_modifier=".cs")
                    if GATED:
                        gl.store(out + (corner + cols) + within, twin, mask, cache_modifier=".cs")
                        v = activation.gated(
                            y.to(gl.float32), twin.to(gl.float32), FUNCTION, ALPHA, LIMIT, OFFSET
                        )
                    else:
                        v = activation.plain(y.to(gl.float32), FUNCTION, ALPHA)
                    if to.weights is not None:
                        v *= weight[:, None]
                    v = gl.where(mask, v, 0.0)
                elif GATED:
                    v, second = activation.gated_gradient(
                        z.to(gl.float32), twin.to(gl.float32), y.to(gl.float32),
                        FUNCTION, ALPHA, LIMIT, OFFSET,
                    )  # fmt: skip
                    v, second = scales.rounded(v, y.dtype), scales.rounded(second, y.dtype)
                    largest = gl.maximum(largest, _own_amax(second))
                    _encode(second, top, start, cols, width, shape, padded, scale, to)
                else:
                    v = activation.plain_gradient(
                        z.to(gl.float32), y.to(gl.float32), FUNCTION, ALPHA
                    )
                largest = gl.maximum(largest, _own_amax(v))
                _encode(v, top, start, 0, cols if PAIRED else width, shape, padded, scale, to)
        turn ^= 1
    if to.amax is not None or TO_NAN:
        overall = gl.max(gl.max(largest, 1), 0)  # its barrier orders the stores on either side
    if to.amax is not None:
        scales.record(to.amax, overall)
    if TO_NAN:  # afterwards, as the loop has no register to spare
        if overall > scales.FLOAT_MAX:
            _fill_with_nan(tiling, to, 2 if GATED and not PAIRED else 1, 64 * ACROSS)
    if SPARE:
        _fill_spare_rows(tiling, to.out, width)
