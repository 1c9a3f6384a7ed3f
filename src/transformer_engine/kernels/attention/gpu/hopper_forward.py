"""Attention's forward pass on Hopper.

An MMA group starts a step's logits together with the last step's product with the values, so its
softmax runs beside that product. The two groups take turns to start theirs.
"""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...launch.gpu.launcher import Count, Heads, Pointer, Real, Scalars, kernel
from ...launch.gpu.warps import new_barriers, start_product
from . import hopper_pipeline as pipeline
from . import hopper_tiles as mma
from . import tiles
from .hopper_pipeline import HALF, Buffers, Ring, advance, arrive, wait
from .hopper_plan import Block
from .hopper_tiles import Terms
from .tiles import LOG2_E, NO_LOGIT


@gluon.jit
def _softmax_step(
    z: tl.tensor, largest: tl.tensor, total: tl.tensor, block: Block, top: tl.tensor,
    at: tl.tensor, flags: tl.tensor, terms: Terms, seed: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A step's weights, the factor for earlier ones, and the rows' new maxima and sums."""
    if CAPPED:
        z = tiles.tanh(z * terms.to_cap)
    z = mma.hide(z, block, top, at, flags)
    raised = gl.maximum(largest, gl.max(z, 1) * terms.to_logit)
    weights, decay = mma.exp2_now(z * terms.to_logit - raised[:, None]), gl.exp2(largest - raised)
    total = total * decay + gl.sum(weights, 1)
    if seed is not None:
        kept = mma.is_kept(seed, terms, block, block.head, top, at, z.shape[1], False)
        weights = gl.where(kept, weights, 0.0)
    return weights, decay, raised, total


@gluon.jit
def _normalized(
    result: tl.tensor, largest: tl.tensor, total: tl.tensor, block: Block, rows: tl.tensor,
    terms: Terms, lse: tl.tensor, peak: tl.tensor, sink: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Store the rows' statistics, and return their output."""
    WIDTH: tl.constexpr = result.shape[1]
    real, written = rows < block.rows, rows < block.written
    largest, total = gl.where(real, largest, NO_LOGIT * LOG2_E), gl.where(real, total, 0.0)
    at, factor = mma.statistics_at(block, terms, rows), terms.keep_scale
    if peak is not None:
        gl.store(peak + at, largest * (1 / LOG2_E), written)
    if sink is not None:
        raised = gl.maximum(largest, sink * LOG2_E)
        decay = gl.exp2(largest - raised)
        largest, total = raised, total * decay + gl.exp2(sink * LOG2_E - raised)
        factor *= decay
    total = gl.where(total == 0, 1.0, total)
    gl.store(lse + at, (largest + gl.log2(total)) * (1 / LOG2_E), written)
    if block.rows < block.written:
        result = gl.where(mma.each_row(real, WIDTH), result, 0.0)
    factor = gl.where(block.poisoned != 0, float("nan"), factor / total)
    return result * mma.each_row(factor, WIDTH)


@gluon.jit
def _mma_group(
    buffers: Buffers, keys: Ring, values: Ring, turns: tl.tensor, terms: Terms, mask: tl.tuple,
    out: tl.tensor, lse: tl.tensor, peak: tl.tensor, sinks: tl.tensor, seed: tl.tensor,
    CAPPED: tl.constexpr, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    STEP: tl.constexpr = values.tiles[0].shape[1]
    WIDTH: tl.constexpr = values.tiles[0].shape[2]
    top: tl.constexpr = WHICH * HALF
    k, v, rows = keys.tiles[0], values.tiles[0], top + mma.row_numbers(STEP)
    buffer, stage, turn = pipeline.first_place(), pipeline.first_place(), 1 - WHICH
    block = pipeline.next_block(buffers, buffer)
    while block.head >= 0:
        sink = None if sinks is None else gl.load(sinks + block.head)
        total = gl.zeros_like(rows.to(gl.float32))
        largest, result = total + NO_LOGIT * LOG2_E, mma.zeros(WIDTH)
        wait(buffers.loaded, buffer)
        if block.columns > 0:
            query = buffers.tiles[0].index(2 * buffer[0] + WHICH)
            flags = None if mask[0] is None else mma.load_key_mask(mask, block, 0, STEP)
            wait(keys.loaded, stage)
            z = hopper.warpgroup_mma_wait(0, deps=(start_product(query, k.index(stage[0])),))
            arrive(keys.consumed, stage)
            z, decay, largest, total = _softmax_step(
                z, largest, total, block, top, 0, flags, terms, seed, CAPPED
            )
            words = mma.paired(z, v)
            for at in range(STEP, block.columns, STEP):
                weights = mma.paired_operand(words, v)
                last, stage = stage, advance(stage, keys.loaded)
                hidden = None if mask[0] is None else mma.load_key_mask(mask, block, at, STEP)
                wait(keys.loaded, stage)
                mbarrier.wait(turns.index(WHICH), turn)
                logits = start_product(query, k.index(stage[0]))
                wait(values.loaded, last)
                summed = hopper.warpgroup_mma(weights, v.index(last[0]), result, is_async=True)
                mbarrier.arrive(turns.index(1 - WHICH))
                turn ^= 1
                z = hopper.warpgroup_mma_wait(1, deps=(logits,))
                arrive(keys.consumed, stage)
                z, decay, largest, total = _softmax_step(
                    z, largest, total, block, top, at, hidden, terms, seed, CAPPED
                )
                mma.keep_order(buffers, buffer)
                result = hopper.warpgroup_mma_wait(0, deps=(summed, weights))[0]
                arrive(values.consumed, last)
                result *= mma.each_row(decay, WIDTH)
                words = mma.paired(z, v)
            weights = mma.paired_operand(words, v)
            wait(values.loaded, stage)
            summed = hopper.warpgroup_mma(weights, v.index(stage[0]), result, is_async=True)
            result = hopper.warpgroup_mma_wait(0, deps=(summed, weights))[0]
            arrive(values.consumed, stage)
            stage = advance(stage, keys.loaded)
        block = pipeline.read_block(buffers, buffer)  # again, to spare the loop's registers
        result = _normalized(result, largest, total, block, rows, terms, lse, peak, sink)
        pipeline.leave_result(buffers.tiles[0], 2 * buffer[0] + WHICH, out, result)
        arrive(buffers.finished, buffer)
        buffer = advance(buffer, buffers.posted)
        block = pipeline.next_block(buffers, buffer)


@kernel
@gluon.jit
def hopper_attend(
    q: Heads, k: Heads, v: Heads, out: Heads, lse: Scalars, peak: Scalars, sinks: Scalars,
    table: Pointer, counter: Count, first: Count, chunks: Count, chunk: Count,
    group: Count, heads: Count, queries: Count, scale: Real, to_cap: Real, to_logit: Real,
    hidden: Scalars, hidden_b: Count,
    seed: Scalars, threshold: Count, keep_scale: Real, CAPPED: tl.constexpr,
    BUFFERS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    buffers = pipeline.new_buffers((pipeline.new_tiles(q, 2 * BUFFERS),), 2)
    keys = pipeline.new_ring((pipeline.new_tiles(k, STAGES),))
    values = pipeline.new_ring((pipeline.new_tiles(v, STAGES),))
    turns = new_barriers(2, 1)
    hopper.fence_async_shared()
    plan, mask = (table, counter, first, chunks, chunk), (hidden, hidden_b)
    terms = Terms(heads, queries, scale, to_cap, to_logit, threshold, keep_scale)
    gl.warp_specialize(
        [
            (_mma_group, (
                buffers, keys, values, turns, terms, mask, out, lse, peak, sinks, seed, CAPPED, 0,
            )),
            (_mma_group, (
                buffers, keys, values, turns, terms, mask, out, lse, peak, sinks, seed, CAPPED, 1,
            )),
            (pipeline.producer, (buffers, keys, (k,), None, group)),
            (pipeline.producer, (buffers, values, (v,), None, group)),
            (pipeline.dispatcher, (buffers, (q,), out, None, None, plan, heads, group)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )  # fmt: skip
