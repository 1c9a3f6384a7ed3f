"""FP8 attention's backward pass on Hopper, first kernel: the queries' gradient.

The logits' gradient, dS = P (dP - delta), is rounded to E5M2. Its scale comes from a bound and not
from an amax: no dP or delta exceeds the length of its row of the gradient times the longest value.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...launch.gpu.launcher import Count, Pointer, Real, Scalars, Stride, Tiles, kernel
from ...launch.gpu.warps import load_tile, new_barriers, next_stage, start_product
from ..fp8_codes import Codes
from ..terms import Rule
from . import fp8_casts, fp8_tiles, tiles
from .fp8_casts import Gradient
from .fp8_tiles import as_operand, masked, sums_layout
from .tiles import LOG2_E

_STAGES = tl.constexpr(3)


@gluon.jit
def _power_above(x: tl.tensor) -> tl.tensor:
    bits = gl.minimum(gl.maximum(x, 2.0**-80), 2.0**100).to(gl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(gl.float32, bitcast=True)


@gluon.jit
def _exponent(power: tl.tensor) -> tl.tensor:
    return ((power.to(gl.int32, bitcast=True) >> 23) - 127).to(gl.float32)


@gluon.jit
def units(norms: tl.tensor, kv_head: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """For sums over queries: what a code of P stands for, and what one of dS does in those.

    P is multiplied by its row's scale of the gradient, which is at most 1/224 of the longest row.
    So the codes of P stay under 2^23 / 224, and those of dS under 2^15.
    """
    gradient, values = gl.load(norms + kv_head), gl.load(norms + groups + kv_head)
    return _power_above(gradient) * 2.0**-23, _power_above(gl.maximum(values, 2.0**-9)) * 2.0**9


@gluon.jit
def _producer(sources: tl.tuple, ring: tl.tuple, corners: tl.tuple, steps: tl.tensor) -> None:
    q, grad, k, v, k_columns = sources
    q_tiles, grad_tiles, k_tiles, v_tiles, column_tiles, ready, loaded, consumed = ring
    q_row, grad_row, k_row, k_tile = corners
    WIDTH: tl.constexpr = q_tiles.shape[2]
    mbarrier.expect(ready.index(0), 2 * 128 * WIDTH)
    for half in gl.static_range(2):
        load_tile(q, [q_row + 64 * half, 0], ready.index(0), q_tiles.index(half))
        load_tile(grad, [grad_row + 64 * half, 0], ready.index(0), grad_tiles.index(half))
    stage, phase = 0, 1
    for step in range(steps):
        mbarrier.wait(consumed.index(stage), phase)
        done = loaded.index(stage)
        mbarrier.expect(done, 3 * 128 * WIDTH)
        load_tile(k, [k_row + 128 * step, 0], done, k_tiles.index(stage))
        load_tile(v, [k_row + 128 * step, 0], done, v_tiles.index(stage))
        load_tile(k_columns, [(k_tile + step) * WIDTH, 0], done, column_tiles.index(stage))
        stage, phase = next_stage(stage, phase, _STAGES)


@gluon.jit
def _consumer(
    ring: tl.tuple, work: tl.tuple, band: tl.tuple, target: tl.tuple, statistics: tl.tuple,
    terms: tl.tuple, hidden: tl.tensor, amax: tl.tensor, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    q_tiles, grad_tiles, k_tiles, v_tiles, column_tiles, ready, loaded, consumed = ring
    first, start, steps = work
    lse, delta, row_scales, shifts, means = statistics
    factor, v_scale, result_scale, p_unit, ds_unit = terms
    first += 64 * WHICH
    WIDTH: tl.constexpr = q_tiles.shape[2]
    own = first + gl.arange(0, 64, gl.SliceLayout(1, sums_layout(128)))
    real = own < target[2]
    row_scale = gl.load(row_scales + own, real, 1.0)
    log_total = gl.load(lse + own, real, 0.0) * LOG2_E
    mean = gl.load(delta + own, real, 0.0) / row_scale / v_scale
    gl.store(shifts + own, _exponent(row_scale) - _exponent(p_unit) - log_total, real)
    gl.store(means + own, mean / ds_unit, real)
    # Here each row has a unit of its own. A row of 128 codes is at most 5069 long, so dS < 2^15.4.
    shift = 11.0 - _exponent(ds_unit) - log_total

    result = gl.zeros([64, WIDTH], gl.float32, sums_layout(WIDTH))
    mbarrier.wait(ready.index(0), 0)
    stage, phase = 0, 0
    for step in range(steps):
        if hidden is not None:
            words = fp8_tiles.hidden_bits(hidden, step)
        mbarrier.wait(loaded.index(stage), phase)
        products = start_product(q_tiles.index(WHICH), k_tiles.index(stage))
        d_weights = start_product(grad_tiles.index(WHICH), v_tiles.index(stage))
        products = hopper.warpgroup_mma_wait(1, deps=(products,))
        weights = gl.exp2(products * factor + shift[:, None])
        d_weights, weights = hopper.warpgroup_mma_wait(0, deps=(d_weights, weights))
        d_logits = weights * (d_weights - mean[:, None])
        d_logits = masked(d_logits, first, start + 128 * step, band, 0.0)
        if hidden is not None:
            d_logits = fp8_tiles.without_hidden(d_logits, words, 0.0)
        operand = as_operand(d_logits, gl.float8e5, WIDTH)
        part = start_product(operand, column_tiles.index(stage))
        part = hopper.warpgroup_mma_wait(0, deps=(part,))
        mbarrier.arrive(consumed.index(stage))
        result += part  # in float32, as the tensor cores would lose a long sum's small terms
        stage, phase = next_stage(stage, phase, _STAGES)

    row_scale = gl.convert_layout(row_scale, gl.SliceLayout(1, sums_layout(WIDTH)), True)
    result = result * (result_scale * ds_unit * 2.0**-11) * row_scale[:, None]
    fp8_tiles.store_rows(result, target, first, amax)


@kernel
@gluon.jit
def _hopper_fp8_query_gradient(
    q: Tiles, grad: Tiles, k: Tiles, v: Tiles, k_columns: Tiles,
    inverses: Scalars, hidden: Scalars, spans: Scalars, sequences: Count,
    batches: Count, heads: Count, group: Count, queries: Count, keys: Count,
    left: Count, right: Count, bottom_right: Count, shift: Count, scale: Real, PACKED: tl.constexpr,
    dq: Pointer, dq_b: Stride, dq_s: Stride, dq_h: Stride, lse: Scalars, delta: Scalars,
    row_scales: Scalars, norms: Scalars, shifts: Scalars, means: Scalars, amax: Scalars,
    slots: Count, query_slots: Count, key_slots: Count, cached: Count,
) -> None:  # fmt: skip
    turn, batch_head = fp8_tiles.job(slots, batches * heads, cached * group)
    batch, head = batch_head // heads, batch_head % heads
    sequence, first, q_first, q_count, k_first, k_count, shift = tiles.locate(
        slots - 1 - turn, batch, spans, sequences, queries, keys, bottom_right, shift,
        128, False, PACKED,
    )  # fmt: skip
    band = left - shift, right + shift, k_count
    start, stop = tiles.reach(first, q_count, k_count, band[0], band[1], 128, 128)
    steps = (gl.maximum(stop - start, 0) + 127) // 128
    grad_tile = batch_head * query_slots + first // 64
    k_tile = batch_head // group * key_slots + start // 128
    if PACKED:
        grad_tile += q_first // 64 + sequence
        k_tile += k_first // 128 + sequence
    row = batch_head * queries + q_first
    corners = row + first, 64 * grad_tile, batch_head // group * keys + k_first + start, k_tile

    q_scale, k_scale, v_scale = fp8_tiles.head_scales(inverses, head // group, heads // group)
    p_unit, ds_unit = units(norms, head // group, heads // group)
    factor = fp8_tiles.logit_factor(q_scale, k_scale, scale)
    terms = factor, v_scale, v_scale * k_scale * scale, p_unit, ds_unit
    statistics = lse + row, delta + row, row_scales + row, shifts + row, means + row
    written = q_count if PACKED else queries - q_first
    target = dq + batch * dq_b + head * dq_h + q_first * dq_s, dq_s, q_count, written
    if hidden is not None:
        hidden += 4 * (batch * key_slots + start // 128)

    ring = (
        fp8_tiles.room_for(q, 2), fp8_tiles.room_for(grad, 2), fp8_tiles.room_for(k, _STAGES),
        fp8_tiles.room_for(v, _STAGES), fp8_tiles.room_for(k_columns, _STAGES),
        new_barriers(1, 1), new_barriers(_STAGES, 1), new_barriers(_STAGES, 2),
    )  # fmt: skip
    hopper.fence_async_shared()
    work = first, start, steps
    gl.warp_specialize(
        [
            (_consumer, (ring, work, band, target, statistics, terms, hidden, amax, 0)),
            (_consumer, (ring, work, band, target, statistics, terms, hidden, amax, 1)),
            (_producer, ((q, grad, k, v, k_columns), ring, corners, steps)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


def query_gradient(
    codes: Codes, grad: Gradient, lse: Tensor, delta: Tensor, dq: Tensor, spans: Tensor | None,
    hidden: Tensor | None, rule: Rule, amax: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fill `dq`, but for the gaps of a packed batch.

    Returns what the next kernel adds to each row's logits to get P, and what it takes from dP.
    """
    (batch, heads, queries, width), keys = codes.q.shape, codes.k.shape[2]
    columns = fp8_casts.transposed(codes.k, spans, rule, True, codes.v, grad.norms[1])
    shifts, means = lse.new_empty(lse.shape), lse.new_empty(lse.shape)
    slots = [
        fp8_casts.slot_count(tokens, size, spans, rule)
        for tokens, size in ((queries, 128), (queries, 64), (keys, 128))
    ]
    q, k, v = map(fp8_tiles.matrix, codes[:3])
    _hopper_fp8_query_gradient(
        (batch * heads * slots[0],), (q, 64, width), (grad.rows, 64, width), (k, 128, width),
        (v, 128, width), (columns, width, 128), *fp8_tiles.problem(codes, spans, hidden, rule),
        *fp8_casts.strided(dq, rule), lse, delta, grad.scales, grad.norms, shifts, means, amax,
        *slots, fp8_tiles.cached_heads(3 * keys * width), maxnreg=168,
    )  # fmt: skip
    return shifts, means
