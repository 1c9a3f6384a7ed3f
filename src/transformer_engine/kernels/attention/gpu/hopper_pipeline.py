"""How blocks and tiles reach the MMA groups of Hopper's attention kernels, and results leave.

A program stays on its processor. Its warps have three roles, which meet at barriers:

    dispatcher: takes the next block from the plan, and loads its rows into a free buffer
    producer:   walks along each block's columns, and loads them into a ring of tiles
    MMA group:  computes 64 of the rows, and leaves the result in their buffer

The dispatcher then stores that result. With two buffers, both copies run beside the other block's
multiplications. Copies stop at a sequence's end, so padding and neighbours read as zeros.
Nothing here depends on the tiles' dtype.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...launch.gpu import warps
from ...launch.gpu.heads import corner
from ...launch.gpu.warps import new_barriers
from .hopper_plan import HEAD, RECORD, Block

HALF = tl.constexpr(64)  # the rows of one MMA group
#: Heads go in sections, which the L2 cache can hold. A section needs about this many blocks for
#: each program, or its costliest would still run when all else is done.
_BLOCKS_EACH = tl.constexpr(4)
#: A program takes its next block when this many columns of the last are left to load: soon enough
#: to hide the copy of its rows, and late enough to leave it to a program that is idle sooner.
_NOTICE = tl.constexpr(384)
#: In shared memory a record has a field for each lane of a warp, so that each has one writer.
_LANES = tl.constexpr(32)


class Buffers(NamedTuple):
    """The blocks that a program holds."""

    records: tl.tensor
    tiles: tl.tuple  # for each tensor, two halves in each buffer
    posted: tl.tensor  # the record is there
    loaded: tl.tensor  # the rows are there
    ending: tl.tensor  # few columns are left to load
    finished: tl.tensor  # the result is there


class Ring(NamedTuple):
    """Tiles of columns on their way to the MMA groups."""

    tiles: tl.tuple  # for each tensor, one in each stage
    loaded: tl.tensor
    consumed: tl.tensor


@gluon.constexpr_function
def _tile_layout(shape: list[int], dtype: tl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(shape), dtype)


@gluon.jit
def new_tiles(source: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = source.block_shape[3]
    WIDTH: tl.constexpr = source.block_shape[4]
    LAYOUT: tl.constexpr = _tile_layout([ROWS, WIDTH], source.dtype)
    return gl.allocate_shared_memory(source.dtype, [COUNT, ROWS, WIDTH], LAYOUT)


@gluon.jit
def new_buffers(tiles: tl.tuple, PRODUCERS: tl.constexpr) -> Buffers:
    COUNT: tl.constexpr = tiles[0].shape[0] // 2
    records = gl.allocate_shared_memory(gl.int32, [COUNT, _LANES], warps.VECTOR)
    posted, loaded = new_barriers(COUNT, 1), new_barriers(COUNT, 1)
    ending, finished = new_barriers(COUNT, PRODUCERS), new_barriers(COUNT, 2)
    return Buffers(records, tiles, posted, loaded, ending, finished)


@gluon.jit
def new_ring(tiles: tl.tuple, STATISTICS: tl.constexpr = False) -> Ring:
    """With `STATISTICS`, a stage waits for the producer's own stores as well as for its copies."""
    STAGES: tl.constexpr = tiles[0].shape[0]
    return Ring(tiles, new_barriers(STAGES, 2 if STATISTICS else 1), new_barriers(STAGES, 2))


@gluon.jit
def advance(place: tl.tuple, barriers: tl.tensor) -> tl.tuple:
    """The index and the phase that follow `place`, in a circle of barriers."""
    return warps.next_stage(place[0], place[1], barriers.shape[0])


@gluon.jit
def first_place() -> tl.tuple:
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def wait(barriers: tl.tensor, place: tl.tuple) -> None:
    mbarrier.wait(barriers.index(place[0]), place[1])


@gluon.jit
def arrive(barriers: tl.tensor, place: tl.tuple) -> None:
    mbarrier.arrive(barriers.index(place[0]))


@gluon.jit
def _fields() -> tl.tensor:
    """The positions in a record, all of which each thread holds."""
    return gl.arange(0, _LANES, gl.BlockedLayout([_LANES], [32], [gl.num_warps()], [0]))


@gluon.jit
def _field(record: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return gl.sum(gl.where(_fields() == INDEX, record, 0), 0)


@gluon.jit
def read_block(buffers: Buffers, buffer: tl.tuple) -> Block:
    r = buffers.records.index(buffer[0]).load(_fields().type.layout)
    return Block(
        _field(r, 0), _field(r, 1), _field(r, 2), _field(r, 3), _field(r, 4),
        _field(r, 5), _field(r, 6), _field(r, 7), _field(r, 8), _field(r, HEAD),
    )  # fmt: skip


@gluon.jit
def next_block(buffers: Buffers, buffer: tl.tuple) -> Block:
    wait(buffers.posted, buffer)
    return read_block(buffers, buffer)


@gluon.jit
def _as_result(tiles: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The start of a tile, as a tile of `like`, which may take less room."""
    WIDTH: tl.constexpr = like.block_shape[4]
    PARTS: tl.constexpr = tiles.shape[2] // WIDTH
    parts = warps.reinterpret(
        tiles, tiles.dtype, [tiles.shape[0] * PARTS, HALF, WIDTH], tiles.layout
    )
    return parts.index(index * PARTS)


@gluon.jit
def leave_result(tiles: tl.tensor, index: tl.tensor, like: tl.tensor, result: tl.tensor) -> None:
    """Write over a half of a buffer. All the group's multiplications with it must have ended."""
    warps.sync_threads()
    _as_result(tiles, index, like).store(result.to(like.dtype))
    hopper.fence_async_shared()


@gluon.jit
def _copy(
    heads: tl.tensor, tile: tl.tensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor,
    count: tl.tensor, barrier: tl.tensor,
) -> None:  # fmt: skip
    """Load up to `count` tokens, or with no barrier store them."""
    count = gl.minimum(gl.maximum(count, 0), tile.shape[0])
    at = corner(heads, batch, head, token, count, 0)
    tile = warps.reinterpret(tile, heads.dtype, heads.block_shape, heads.layout)
    if barrier is None:
        warps.store_tile(heads, at, tile)
    else:
        warps.load_tile(heads, at, barrier, tile)


@gluon.constexpr_function
def _bytes(first: tl.block_type, last: tl.block_type, count: int) -> int:
    """Of one tile from each of one or two tensors."""
    return first.nbytes + (count - 1) * last.nbytes


@gluon.jit
def _look_up(ticket: tl.tensor, plan: tl.tuple, heads: tl.tensor, group: tl.tensor) -> tl.tensor:
    """A ticket's record. Tickets run through chunks, then sections, blocks and last heads."""
    table, _, first, chunks, chunk = plan
    section = gl.cdiv(gl.cdiv(_BLOCKS_EACH * gl.num_programs(0), chunk), group) * group
    section = gl.minimum(section, heads)
    which, rest = ticket // (chunk * heads), ticket % (chunk * heads)
    head = gl.minimum(rest // (chunk * section), heads // section - 1) * section
    width = gl.where(head + 2 * section > heads, heads - head, section)  # the last takes the rest
    rest -= head * chunk
    at = table + (first + gl.minimum(which, chunks - 1) * chunk + rest // width) * RECORD
    head = gl.where(which < chunks, head + rest % width, -1)
    field = gl.arange(0, _LANES, gl.BlockedLayout([1], [32], [1], [0]))
    return gl.where(field < HEAD, gl.load(at + field, field < HEAD), head)


@gluon.jit
def rows_at(heads: tl.tuple, block: Block, rows: tl.tensor) -> tl.tensor:
    """Where a block's rows start, in a tensor that the MMA groups read directly.

    Its strides and width come in eights of channels, so the compiler knows that it may load 8.
    """
    at, item, head, token, _ = heads
    start = block.batch.to(gl.int64) * item + block.head.to(gl.int64) * head
    return at + 8 * (start + (block.row + rows).to(gl.int64) * token)


@gluon.jit
def _prefetch(heads: tl.tuple, block: Block) -> None:
    """Bring a block's rows of such a tensor into the L2 cache."""
    i = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    for top in range(0, block.rows, 32):
        rows = rows_at(heads, block, gl.minimum(top + i, block.rows - 1))
        for channel in range(0, 8 * heads[4], 64):
            warps.prefetch_lines(rows + channel)


@gluon.jit
def _post(
    buffers: Buffers, buffer: tl.tensor, record: tl.tensor, inputs: tl.tuple, direct: tl.tuple
) -> None:
    buffers.records.index(buffer).store(record)
    warps.sync_threads()
    mbarrier.arrive(buffers.posted.index(buffer))
    block = read_block(buffers, (buffer,))
    if block.head >= 0:
        loaded = buffers.loaded.index(buffer)
        COUNT: tl.constexpr = len(inputs)
        mbarrier.expect(
            loaded, 2 * _bytes(inputs[0].block_type, inputs[COUNT - 1].block_type, COUNT)
        )
        for half in range(2):
            top = gl.minimum(half * HALF, block.rows)
            for i in gl.static_range(COUNT):
                tile, token = buffers.tiles[i].index(2 * buffer + half), block.row + top
                _copy(inputs[i], tile, block.batch, block.head, token, block.rows - top, loaded)
        if direct is not None:
            _prefetch(direct, block)


@gluon.jit
def dispatcher(
    buffers: Buffers, inputs: tl.tuple, first_result: tl.tensor, second_result: tl.tensor,
    direct: tl.tuple, plan: tl.tuple, heads: tl.tensor, group: tl.tensor,
) -> None:  # fmt: skip
    """Each result takes the place of its input. `group` of the `heads` share their columns."""
    COUNT: tl.constexpr = buffers.posted.shape[0]
    program, programs = gl.program_id(0), gl.num_programs(0)
    for i in range(COUNT):  # who starts with the costliest block gets the cheapest second one
        ticket = gl.where(i == 0, program, 2 * programs - 1 - program)
        _post(buffers, i, _look_up(ticket, plan, heads, group), inputs, direct)
    buffer = first_place()
    block = read_block(buffers, buffer)
    while block.head >= 0:
        wait(buffers.ending, buffer)  # so the producers have read the record
        wait(buffers.finished, buffer)
        for half in range(2):
            top, index = gl.minimum(half * HALF, block.written), 2 * buffer[0] + half
            token, count = block.row + top, block.written - top
            if first_result is not None:
                tile = _as_result(buffers.tiles[0], index, first_result)
                _copy(first_result, tile, block.batch, block.head, token, count, None)
            if second_result is not None:
                tile = _as_result(buffers.tiles[1], index, second_result)
                _copy(second_result, tile, block.batch, block.head, token, count, None)
        following = advance(buffer, buffers.posted)
        if COUNT > 1:
            if read_block(buffers, following).head >= 0:
                wait(buffers.ending, following)
        ticket = COUNT * programs + gl.atomic_add(plan[0] + plan[1], 1, sem="relaxed")
        record = _look_up(ticket, plan, heads, group)
        tma.store_wait(0)
        _post(buffers, buffer[0], record, inputs, direct)
        buffer = following
        block = read_block(buffers, buffer)


@gluon.jit
def producer(
    buffers: Buffers, ring: Ring, sources: tl.tuple, statistics: tl.tuple, group: tl.tensor
) -> None:
    """Columns are keys, or queries if they come with `statistics`: then a group's heads in turn."""
    STEP: tl.constexpr = ring.tiles[0].shape[1]
    COUNT: tl.constexpr = len(sources)
    BYTES: tl.constexpr = _bytes(sources[0].block_type, sources[COUNT - 1].block_type, COUNT)
    buffer, stage = first_place(), first_place()
    block = next_block(buffers, buffer)
    while block.head >= 0:
        if statistics is None:
            first_head, heads = block.head // group, 1
        else:
            first_head, heads = block.head * group, group
        before_notice = heads * gl.cdiv(block.columns, STEP) - _NOTICE // STEP
        if before_notice <= 0:
            arrive(buffers.ending, buffer)
        for head in range(first_head, first_head + heads):
            for at in range(0, block.columns, STEP):
                loaded, token = ring.loaded.index(stage[0]), block.column + at
                if statistics is not None:
                    shared, lse, delta, all_heads, queries = statistics
                    i = gl.arange(0, STEP, gl.BlockedLayout([1], [32], [1], [0]))
                    start = (block.batch * all_heads + head).to(gl.int64) * queries + token
                    real = i < block.columns - at
                    totals = gl.load(lse + start + i, real, 0.0)
                    means = gl.load(delta + start + i, real, 0.0)
                mbarrier.wait(ring.consumed.index(stage[0]), stage[1] ^ 1)
                mbarrier.expect(loaded, BYTES)
                for n in gl.static_range(COUNT):
                    tile = ring.tiles[n].index(stage[0])
                    _copy(sources[n], tile, block.batch, head, token, block.columns - at, loaded)
                if statistics is not None:
                    shared.index(2 * stage[0]).store(totals)
                    shared.index(2 * stage[0] + 1).store(means)
                    warps.sync_threads()
                    mbarrier.arrive(loaded)
                stage, before_notice = advance(stage, ring.loaded), before_notice - 1
                if before_notice == 0:
                    arrive(buffers.ending, buffer)
        buffer = advance(buffer, buffers.posted)
        block = next_block(buffers, buffer)
