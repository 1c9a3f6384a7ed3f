"""The main loop of Hopper's GEMM, whose epilogue runs beside the next tile's multiplications.

A program stays on its processor and has four roles, which meet at barriers in shared memory:

    producer -> a ring of operand tiles -> two MMA groups -> one rounded 128x256 tile -> epilogue

Each MMA group has 64 of the rows, so one can add up partial sums while the other multiplies.
The epilogue does whatever follows the GEMM, in blocks of 64x64: a residual, or an activation or
its gradient and then a cast to both orientations. Block scales go round the ring with their tiles.

A step takes 128 bytes of the depth. An operand of 16 bits may lie transposed in memory: it then
comes as `Heads`, so that a copy can stop where a group's depth ends.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...launch.gpu import warps
from ...launch.gpu.heads import corner
from ...launch.gpu.warps import load_tile, new_barriers, next_stage, reinterpret
from .hopper_epilogue import Outputs, epilogue
from .hopper_tiles import ROUNDED, Tile, Tiling, result_of, tile_count, tile_of

STAGES = tl.constexpr(3)


class Scales(NamedTuple):
    """An operand's inverse scales, and their strides along its rows, depth and groups."""

    at: tl.tensor
    down: tl.tensor
    across: tl.tensor
    each_group: tl.tensor


class Terms(NamedTuple):
    """What an MMA group needs once it has a tile's sums. Those that it has no use for are None."""

    a_scale: tl.tensor
    b_scale: tl.tensor
    bias: tl.tensor
    width: tl.tensor  # of the whole product
    totals: tl.tensor  # float32, to add the product to or to overwrite
    members: tl.tensor  # or the address of each group's


@gluon.constexpr_function
def block_height(split: bool) -> int:
    """The rows that the epilogue takes at a time. Split sums leave it fewer registers."""
    return 32 if split else 64


@gluon.constexpr_function
def _operand_layout(dtype: tl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)


@gluon.constexpr_function
def _step(dtype: tl.dtype) -> int:
    return 1024 // dtype.primitive_bitwidth


@gluon.jit
def _load_factors(
    to: tl.tensor, scales: Scales, group: tl.tensor, k: tl.tensor, start: tl.tensor, end: tl.tensor,
    SHARING: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `to` with the block scales of the rows from `start` on, or with the one they share."""
    i = gl.arange(0, to.shape[0], gl.BlockedLayout([1], [32], [1], [0])) // SHARING
    at = scales.at + group.to(gl.int64) * scales.each_group
    at += (k // 128).to(gl.int64) * scales.across + (start // SHARING).to(gl.int64) * scales.down
    warps.load_elements(to, at + i * scales.down, i < end - start)


@gluon.jit
def _load_transposed(
    source: tl.tensor, k: tl.tensor, left: tl.tensor, start: tl.tensor, done: tl.tensor,
    to: tl.tensor,
) -> None:  # fmt: skip
    """Load a step of the depth, or the `left` that remain of it and then zeros."""
    count = gl.minimum(left, to.shape[0])
    whole = reinterpret(to, source.dtype, source.block_shape, source.layout)
    load_tile(source, corner(source, 0, 0, k, count, start), done, whole)


@gluon.jit
def _producer(
    a: tl.tensor, b: tl.tensor, a_scales: Scales, b_scales: Scales, b_each_group: tl.tuple,
    ring: tl.tuple, tiling: Tiling,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, SHARING: tl.constexpr,
) -> None:  # fmt: skip
    a_tiles, b_tiles, a_factors, b_factors, loaded, consumed = ring
    STEP: tl.constexpr = _step(a.dtype)
    lefts = reinterpret(a_tiles, a.dtype, [STAGES, 128, STEP], _operand_layout(a.dtype))
    stage, phase = 0, 1
    for index in range(gl.program_id(0), tile_count(tiling), gl.num_programs(0)):
        tile = tile_of(index, tiling)
        top, group = tile.top, tile.group
        b_row, b_k = group * b_each_group[0], group * b_each_group[1]
        for k in range(tile.k_start, tile.k_end, STEP):
            mbarrier.wait(consumed.index(stage), phase)
            done = loaded.index(stage)
            if SHARING:
                for half in gl.static_range(2):
                    to, start = 2 * stage + half, tile.second if half else tile.first
                    m = top + 64 * half
                    _load_factors(a_factors.index(to), a_scales, group, k, m, tile.end, 1)
                    n_end = tiling.cols
                    _load_factors(b_factors.index(to), b_scales, group, k, start, n_end, SHARING)
                async_copy.mbarrier_arrive(done)
            mbarrier.expect(done, 3 * 128 * 128)
            if not A_TRANSPOSED:
                load_tile(a, [top, k], done, lefts.index(stage))
            for half in gl.static_range(2):
                to, start = 2 * stage + half, tile.second if half else tile.first
                if A_TRANSPOSED:
                    _load_transposed(a, k, tile.k_end - k, top + 64 * half, done, a_tiles.index(to))
                if B_TRANSPOSED:
                    _load_transposed(b, b_k + k, tile.k_end - k, start, done, b_tiles.index(to))
                else:
                    load_tile(b, [b_row + start, b_k + k], done, b_tiles.index(to))
            stage, phase = next_stage(stage, phase, STAGES)


@gluon.jit
def _zeros(a_tiles: tl.tensor) -> tl.tensor:
    return gl.zeros([64, 128], gl.float32, warps.mma_layout(128, a_tiles.dtype.primitive_bitwidth))


@gluon.jit
def _partial(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    product = hopper.warpgroup_mma(a, b, _zeros(a), use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=(product,))


@gluon.jit
def _add_scaled(
    acc: tl.tensor, a: tl.tensor, b: tl.tensor, each_row: tl.tensor, b_factors: tl.tensor,
    SHARING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SHARING == 1:
        partial = _partial(a, b) * each_row[:, None]
        factor = b_factors.load(gl.SliceLayout(0, acc.type.layout))[None, :]
    else:
        factor = (each_row * b_factors.load(gl.SliceLayout(1, acc.type.layout)))[:, None]
        partial = _partial(a, b)
    # The compiler would move a plain sum past the next product, and run out of registers.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, factor, acc], gl.float32, False, 1
    )


@gluon.jit
def _deliver(
    acc: tl.tensor, top: tl.tensor, start: tl.tensor, end: tl.tensor, to: tl.tensor,
    alpha: tl.tensor, bias: tl.tensor, totals: tl.tensor, rows: tl.tensor, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    """Scale half a tile, and round it into shared memory or send it to float32 totals."""
    acc *= alpha
    n = start + gl.arange(0, 128, gl.SliceLayout(0, acc.type.layout))
    if bias is not None:
        acc += gl.load(bias + n, n < end, other=0.0).to(to.dtype).to(gl.float32)[None, :]
    if totals is None:
        to.store(acc.to(to.dtype))
    else:
        m = top + gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))
        at = totals + m.to(gl.int64)[:, None] * end + n[None, :]
        inside = (m < rows)[:, None] & (n < end)[None, :]
        if ADDS:  # once to each element, so the result repeats; the atomic only saves a wait
            gl.atomic_add(at, acc, inside, sem="relaxed")
        else:
            gl.store(at, acc, inside)


@gluon.jit
def _prefetch_totals(tile: Tile, tiling: Tiling, terms: Terms, WHICH: tl.constexpr) -> None:
    """Bring an MMA group's totals into the L2 cache. An expert's sums are too short to hide it."""
    i = gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
    m = gl.minimum(tile.top + 64 * WHICH + i // 8, tile.end - 1)
    n = gl.minimum(tile.first + i % 8 * 32, tiling.cols - 1)
    at = result_of(tile, tiling, terms.totals, terms.members) + m.to(gl.int64) * tiling.cols + n
    warps.prefetch_lines(at)


@gluon.jit
def _mma(
    ring: tl.tuple, handover: tl.tuple, tiling: Tiling, terms: Terms,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    SPLIT: tl.constexpr, SHARING: tl.constexpr, ADDS: tl.constexpr, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    a_tiles, b_tiles, a_factors, b_factors, loaded, consumed = ring
    stage, phase, turn = 0, 0, 1
    for index in range(gl.program_id(0), tile_count(tiling), gl.num_programs(0)):
        depth = tiling.depth
        if tiling.by_depth is not None:
            span = tile_of(index, tiling)
            depth = span.k_end - span.k_start
            if ADDS:
                _prefetch_totals(span, tiling, terms, WHICH)
        left, right = _zeros(a_tiles), _zeros(a_tiles)
        for _k in range(0, depth, _step(a_tiles.dtype)):
            mbarrier.wait(loaded.index(stage), phase)
            stored = a_tiles.index(2 * stage + WHICH)
            a = stored.permute((1, 0)) if A_TRANSPOSED else stored
            one_half, other_half = b_tiles.index(2 * stage), b_tiles.index(2 * stage + 1)
            b_left = one_half if B_TRANSPOSED else one_half.permute((1, 0))
            b_right = other_half if B_TRANSPOSED else other_half.permute((1, 0))
            if SHARING:
                EACH_ROW: tl.constexpr = gl.SliceLayout(1, left.type.layout)
                each_row = a_factors.index(2 * stage + WHICH).load(EACH_ROW)
                left = _add_scaled(left, a, b_left, each_row, b_factors.index(2 * stage), SHARING)
                mbarrier.wait(loaded.index(stage), phase)  # keeps ptxas from mixing the halves
                right = _add_scaled(
                    right, a, b_right, each_row, b_factors.index(2 * stage + 1), SHARING
                )
                mbarrier.arrive(consumed.index(stage))
            elif SPLIT:
                left += _partial(a, b_left)
                last = _partial(a, b_right)
                mbarrier.arrive(consumed.index(stage))
                right += last
            else:
                one = hopper.warpgroup_mma(a, b_left, left, is_async=True)
                two = hopper.warpgroup_mma(a, b_right, right, is_async=True)
                left, right = hopper.warpgroup_mma_wait(0, deps=(one, two))
                mbarrier.arrive(consumed.index(stage))
            stage, phase = next_stage(stage, phase, STAGES)
        _finish(left, right, index, tiling, handover, turn, terms, SHARING, ADDS, WHICH)
        turn ^= 1


@gluon.jit
def _finish(
    left: tl.tensor, right: tl.tensor, index: tl.tensor, tiling: Tiling, handover: tl.tuple,
    turn: tl.tensor, terms: Terms, SHARING: tl.constexpr, ADDS: tl.constexpr, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    """Hand an MMA group's sums to the epilogue, or to the totals."""
    rounded, ready, finished = handover
    tile, width, alpha = tile_of(index, tiling), terms.width, 1.0
    if terms.a_scale is not None and not SHARING:
        alpha = gl.load(terms.a_scale + tile.group) * gl.load(terms.b_scale + tile.group)
        if tiling.by_depth is not None:  # an empty group's scales were never written
            alpha = gl.where(tile.k_end > tile.k_start, alpha, 0.0)
    if terms.totals is None:
        mbarrier.wait(finished.index(WHICH), turn)
    for half in gl.static_range(2):
        _deliver(
            right if half else left, tile.top + 64 * WHICH, tile.second if half else tile.first,
            width if half else tiling.cols, rounded.index(2 * WHICH + half), alpha,
            None if terms.bias is None else terms.bias + tile.group.to(gl.int64) * width,
            None if terms.totals is None else result_of(tile, tiling, terms.totals, terms.members),
            tile.end, ADDS,
        )  # fmt: skip
    if terms.totals is None:
        mbarrier.arrive(ready.index(WHICH))


@gluon.jit
def multiply(
    a: tl.tensor, b: tl.tensor, a_scales: Scales, b_scales: Scales, b_each_group: tl.tuple,
    bias: tl.tensor, totals: tl.tensor, tiling: Tiling, to: Outputs,
    BF16: tl.constexpr, SPLIT: tl.constexpr, SHARING: tl.constexpr, KIND: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, TO_NAN: tl.constexpr, SPARE: tl.constexpr,
) -> None:  # fmt: skip
    """Run all four roles. `b_each_group` has the rows and depth from one group's `b` to the next.

    SHARING rows of `b` have one block scale, and each row of `a` its own; 0 is per-tensor scaling.
    """
    A_TRANSPOSED: tl.constexpr = len(a.block_shape) > 2
    B_TRANSPOSED: tl.constexpr = len(b.block_shape) > 2
    STEP: tl.constexpr = _step(a.dtype)
    OPERANDS: tl.constexpr = _operand_layout(a.dtype)
    B_SHAPE: tl.constexpr = [2 * STAGES, STEP, 128] if B_TRANSPOSED else [2 * STAGES, 128, STEP]
    a_tiles = gl.allocate_shared_memory(a.dtype, [2 * STAGES, 64, STEP], OPERANDS)
    b_tiles = gl.allocate_shared_memory(b.dtype, B_SHAPE, OPERANDS)
    a_factors = gl.allocate_shared_memory(gl.float32, [2 * STAGES, 64], warps.VECTOR)
    # A shared scale is repeated for each of an MMA group's rows.
    FACTORS: tl.constexpr = 128 if SHARING == 1 else 64
    b_factors = gl.allocate_shared_memory(gl.float32, [2 * STAGES, FACTORS], warps.VECTOR)
    rounded = gl.allocate_shared_memory(gl.bfloat16 if BF16 else gl.float16, [4, 64, 128], ROUNDED)
    loaded, consumed = new_barriers(STAGES, 1), new_barriers(STAGES, 2)
    ready, finished = new_barriers(2, 1), new_barriers(2, 1)
    hopper.fence_async_shared()

    width = 2 * tiling.cols if GATED and KIND == "activation" else tiling.cols
    terms = Terms(a_scales.at, b_scales.at, bias, width, totals, to.members)
    ring = a_tiles, b_tiles, a_factors, b_factors, loaded, consumed
    handover = rounded, ready, finished
    REGISTERS: tl.constexpr = 216 if SHARING else 208 if SPLIT else 168
    HEIGHT: tl.constexpr = block_height(SPLIT)
    ADDS: tl.constexpr = KIND == "accumulate"
    gl.warp_specialize(
        [
            (epilogue, (
                handover, tiling, to, KIND, FUNCTION, GATED, ALPHA, LIMIT, OFFSET, TO_NAN, HEIGHT,
                SPARE,
            )),
            (_mma, (
                ring, handover, tiling, terms, A_TRANSPOSED, B_TRANSPOSED, SPLIT, SHARING, ADDS, 0,
            )),
            (_mma, (
                ring, handover, tiling, terms, A_TRANSPOSED, B_TRANSPOSED, SPLIT, SHARING, ADDS, 1,
            )),
            (_producer, (
                a, b, a_scales, b_scales, b_each_group, ring, tiling,
                A_TRANSPOSED, B_TRANSPOSED, SHARING,
            )),
        ],
        [4, 4, 1],
        [REGISTERS, REGISTERS, 40 if SHARING else 24],
    )  # fmt: skip
