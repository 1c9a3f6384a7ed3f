"""Attention's backward pass on Hopper: one kernel for the queries, and one for keys and values.

Both make the logits again. That is two products more than one kernel would take, but each result
has one writer: it repeats bit for bit, and needs no float32 copy to zero, add to and round.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...launch.gpu.launcher import Count, Heads, Pointer, Real, Scalars, kernel
from ...launch.gpu.warps import VECTOR, start_product
from . import hopper_pipeline as pipeline
from . import hopper_tiles as mma
from . import tiles
from .hopper_pipeline import HALF, Buffers, Ring, advance, arrive, wait
from .hopper_plan import Block
from .hopper_tiles import Terms
from .tiles import LOG2_E


@gluon.jit
def _weights(
    z: tl.tensor, lse: tl.tensor, block: Block, top: tl.tensor, at: tl.tensor, flags: tl.tensor,
    terms: Terms, CAPPED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's weights, and the same times the soft cap's derivative. `lse` is in base 2."""
    if CAPPED:
        z = tiles.tanh(z * terms.to_cap)
    weights = mma.exp2_now(mma.hide(z, block, top, at, flags) * terms.to_logit - lse)
    return weights, weights * (1 - z * z) if CAPPED else weights


@gluon.jit
def _scaled(
    result: tl.tensor, factor: tl.tensor, block: Block, top: tl.tensor, mask: tl.tuple
) -> tl.tensor:
    """A gradient, with zeros in the rows of padding. No row has a part in another."""
    if mask[0] is not None or block.rows < block.written:
        rows = top + mma.row_numbers(result.shape[1])
        real = rows < block.rows
        if mask[0] is not None:
            real &= ~mma.is_masked(mask, block, block.row + rows, real)
        result = gl.where(real[:, None], result, 0.0)
    return result * factor


@gluon.constexpr_function
def _wide_loads(width: int) -> gl.DistributedLinearLayout:
    """A thread has the same rows as in a product, but 16 adjacent bytes of them at a time."""
    further = [[0, 1 << bit] for bit in range(5, width.bit_length() - 1)]
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *further]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _load_output(out: tl.tuple, block: Block, top: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = _wide_loads(WIDTH)
    r = top + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    c = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(pipeline.rows_at(out, block, r) + c, (r < block.rows) & (c < 8 * out[4]), 0.0)


@gluon.jit
def _query_group(
    buffers: Buffers, ring: Ring, terms: Terms, mask: tl.tuple, out: tl.tuple, dq: tl.tensor,
    lse: tl.tensor, base_2: tl.tensor, delta: tl.tensor, seed: tl.tensor,
    CAPPED: tl.constexpr, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    k, v = ring.tiles
    STEP: tl.constexpr = k.shape[1]
    top: tl.constexpr = WHICH * HALF
    buffer, stage = pipeline.first_place(), pipeline.first_place()
    block = pipeline.next_block(buffers, buffer)
    while block.head >= 0:
        rows, half = top + mma.row_numbers(STEP), 2 * buffer[0] + WHICH
        statistics = mma.statistics_at(block, terms, rows)
        output = _load_output(out, block, top, v.shape[2])
        total = gl.load(lse + statistics, rows < block.rows, 0.0) * LOG2_E
        wait(buffers.loaded, buffer)
        grad = buffers.tiles[1].index(half).load(output.type.layout)
        mean = gl.sum(output.to(gl.float32) * grad.to(gl.float32), 1)
        mean = gl.convert_layout(mean, rows.type.layout, assert_trivial=True)
        gl.store(delta + statistics, mean, rows < block.written)
        gl.store(base_2 + statistics, total, rows < block.written)

        query, d_out = buffers.tiles[0].index(half), buffers.tiles[1].index(half)
        start, end = mma.seen_columns(block, top, STEP)
        result = mma.zeros(k.shape[2])
        for at in range(0, block.columns, STEP):
            wait(ring.loaded, stage)
            if (start <= at) & (at < end):
                flags = None if mask[0] is None else mma.load_key_mask(mask, block, at, STEP)
                logits = start_product(query, k.index(stage[0]))
                products = start_product(d_out, v.index(stage[0]))
                z = hopper.warpgroup_mma_wait(1, deps=(logits,))
                slopes = _weights(z, total[:, None], block, top, at, flags, terms, CAPPED)[1]
                mma.keep_order(buffers, buffer)
                d_weights = hopper.warpgroup_mma_wait(0, deps=(products,))
                if seed is not None:
                    kept = mma.is_kept(seed, terms, block, block.head, top, at, STEP, False)
                    d_weights = gl.where(kept, d_weights * terms.keep_scale, 0.0)
                dz = mma.operand(slopes * (d_weights - mean[:, None]), k)
                summed = hopper.warpgroup_mma(dz, k.index(stage[0]), result, is_async=True)
                result = hopper.warpgroup_mma_wait(0, deps=(summed, dz))[0]
            arrive(ring.consumed, stage)
            stage = advance(stage, ring.loaded)
        result = _scaled(result, terms.scale, pipeline.read_block(buffers, buffer), top, (None,))
        pipeline.leave_result(buffers.tiles[0], half, dq, result)
        arrive(buffers.finished, buffer)
        buffer = advance(buffer, buffers.posted)
        block = pipeline.next_block(buffers, buffer)


@kernel
@gluon.jit
def hopper_query_gradient(
    q: Heads, grad: Heads, k: Heads, v: Heads, dq: Heads,
    out: Pointer, out_b: Count, out_h: Count, out_s: Count, eights: Count,
    lse: Scalars, base_2: Scalars, delta: Scalars,
    table: Pointer, counter: Count, first: Count, chunks: Count, chunk: Count,
    group: Count, heads: Count, queries: Count, scale: Real, to_cap: Real, to_logit: Real,
    hidden: Scalars, hidden_b: Count,
    seed: Scalars, threshold: Count, keep_scale: Real, CAPPED: tl.constexpr,
    BUFFERS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """For the next kernel it also fills `delta`, and `base_2` with the log-sum-exp in base 2."""
    owned = pipeline.new_tiles(q, 2 * BUFFERS), pipeline.new_tiles(grad, 2 * BUFFERS)
    buffers = pipeline.new_buffers(owned, 1)
    ring = pipeline.new_ring((pipeline.new_tiles(k, STAGES), pipeline.new_tiles(v, STAGES)))
    hopper.fence_async_shared()
    plan, direct = (table, counter, first, chunks, chunk), (out, out_b, out_h, out_s, eights)
    terms = Terms(heads, queries, scale, to_cap, to_logit, threshold, keep_scale)
    mask = hidden, hidden_b
    gl.warp_specialize(
        [
            (_query_group, (
                buffers, ring, terms, mask, direct, dq, lse, base_2, delta, seed, CAPPED, 0,
            )),
            (_query_group, (
                buffers, ring, terms, mask, direct, dq, lse, base_2, delta, seed, CAPPED, 1,
            )),
            (pipeline.producer, (buffers, ring, (k, v), None, group)),
            (pipeline.dispatcher, (buffers, (q, grad), dq, None, direct, plan, heads, group)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )  # fmt: skip


@gluon.jit
def _key_group(
    buffers: Buffers, ring: Ring, statistics: tl.tensor, terms: Terms, mask: tl.tuple,
    group: tl.tensor, dk: tl.tensor, dv: tl.tensor, seed: tl.tensor,
    CAPPED: tl.constexpr, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    """Its products are transposed: their rows are keys."""
    q, grad = ring.tiles
    STEP: tl.constexpr = q.shape[1]
    ACROSS: tl.constexpr = gl.SliceLayout(0, mma.product_layout(STEP))
    top: tl.constexpr = WHICH * HALF
    buffer, stage = pipeline.first_place(), pipeline.first_place()
    block = pipeline.next_block(buffers, buffer)
    while block.head >= 0:
        half = 2 * buffer[0] + WHICH
        wait(buffers.loaded, buffer)
        d_key, d_value = mma.zeros(q.shape[2]), mma.zeros(grad.shape[2])
        start, end = mma.seen_columns(block, top, STEP)
        for head in range(block.head * group, (block.head + 1) * group):
            for at in range(0, block.columns, STEP):
                wait(ring.loaded, stage)
                if (start <= at) & (at < end):
                    query, d_out = q.index(stage[0]), grad.index(stage[0])
                    # No stage is negative. But addresses that the compiler knew to be the same in
                    # each step would be kept in registers, of which there are too few.
                    same = half + (stage[0] >> 31)
                    key, value = buffers.tiles[0].index(same), buffers.tiles[1].index(same)
                    logits = start_product(key, query)
                    if dk is not None:
                        products = start_product(value, d_out)
                    total = statistics.index(2 * stage[0]).load(ACROSS)[None, :]
                    z = hopper.warpgroup_mma_wait(0 if dk is None else 1, deps=(logits,))
                    weights, slopes = _weights(z, total, block, top, at, None, terms, CAPPED)
                    if seed is not None:
                        kept = mma.is_kept(seed, terms, block, head, top, at, STEP, True)
                        weights = gl.where(kept, weights, 0.0)
                    if dv is not None:
                        used = mma.operand(weights, grad)
                        values = hopper.warpgroup_mma(used, d_out, d_value, is_async=True)
                    if dk is not None:
                        mean = statistics.index(2 * stage[0] + 1).load(ACROSS)[None, :]
                        d_weights = hopper.warpgroup_mma_wait(
                            0 if dv is None else 1, deps=(products,)
                        )
                        if seed is not None:
                            d_weights = gl.where(kept, d_weights * terms.keep_scale, 0.0)
                        dz = mma.operand(slopes * (d_weights - mean), q)
                        keys = hopper.warpgroup_mma(dz, query, d_key, is_async=True)
                        d_key = hopper.warpgroup_mma_wait(0, deps=(keys, dz))[0]
                    if dv is not None:
                        d_value = hopper.warpgroup_mma_wait(0, deps=(values, used))[0]
                arrive(ring.consumed, stage)
                stage = advance(stage, ring.loaded)
        block = pipeline.read_block(buffers, buffer)  # again, to spare the loop's registers
        if dk is not None:
            d_key = _scaled(d_key, terms.scale, block, top, mask)
            pipeline.leave_result(buffers.tiles[0], half, dk, d_key)
        if dv is not None:
            d_value = _scaled(d_value, terms.keep_scale, block, top, mask)
            pipeline.leave_result(buffers.tiles[1], half, dv, d_value)
        arrive(buffers.finished, buffer)
        buffer = advance(buffer, buffers.posted)
        block = pipeline.next_block(buffers, buffer)


@kernel
@gluon.jit
def hopper_key_value_gradients(
    k: Heads, v: Heads, q: Heads, grad: Heads, dk: Heads, dv: Heads,
    base_2: Scalars, delta: Scalars,
    table: Pointer, counter: Count, first: Count, chunks: Count, chunk: Count,
    group: Count, heads: Count, queries: Count, scale: Real, to_cap: Real, to_logit: Real,
    hidden: Scalars, hidden_b: Count,
    seed: Scalars, threshold: Count, keep_scale: Real, CAPPED: tl.constexpr,
    BUFFERS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Either gradient may be left out: the registers cannot hold both of a wide head."""
    owned = pipeline.new_tiles(k, 2 * BUFFERS), pipeline.new_tiles(v, 2 * BUFFERS)
    buffers = pipeline.new_buffers(owned, 1)
    ring = pipeline.new_ring(
        (pipeline.new_tiles(q, STAGES), pipeline.new_tiles(grad, STAGES)), True
    )
    shared = gl.allocate_shared_memory(gl.float32, [2 * STAGES, q.block_shape[3]], VECTOR)
    hopper.fence_async_shared()
    plan, statistics = (
        (table, counter, first, chunks, chunk),
        (shared, base_2, delta, heads, queries),
    )
    terms = Terms(heads, queries, scale, to_cap, to_logit, threshold, keep_scale)
    mask = hidden, hidden_b
    gl.warp_specialize(
        [
            (_key_group, (buffers, ring, shared, terms, mask, group, dk, dv, seed, CAPPED, 0)),
            (_key_group, (buffers, ring, shared, terms, mask, group, dk, dv, seed, CAPPED, 1)),
            (pipeline.producer, (buffers, ring, (q, grad), statistics, group)),
            (pipeline.dispatcher, (buffers, (k, v), dk, dv, None, plan, heads // group, 1)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )  # fmt: skip
