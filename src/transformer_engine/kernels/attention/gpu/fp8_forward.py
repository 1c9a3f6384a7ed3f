"""FP8 attention's forward pass on Hopper.

Three things keep its error from growing with the sequence:

- A tile's weights are rounded relative to that tile's own largest logit. So a dominant key cannot
  push the weights of the other tiles out of E4M3's range.
- The softmax divides by the sum of the rounded weights, which the tensor cores give as a product
  with ones. So the output is a true average of the values.
- FP8 tensor cores add in about 14 bits. They sum only one tile, and float32 sums the tiles.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...cast.formats import Operand, ScaleRef
from ...cast.gpu import scales
from ...launch.gpu.launcher import Count, Pointer, Real, Scalars, Stride, Tiles, kernel
from ...launch.gpu.warps import load_tile, new_barriers, next_stage, start_product
from ..fp8_codes import Codes
from ..terms import Extras, Rule
from . import fp8_casts, fp8_tiles, tiles
from .fp8_tiles import as_operand, masked, sums_layout
from .tiles import LOG2_E, NO_LOGIT, POISON

_STAGES = tl.constexpr(4)
_GROUPS = tl.constexpr(3)  # the softmax takes as long as the products, so two groups leave gaps
_TOP = tl.constexpr(8.0)  # a tile's largest weight is 2 to this power
_DEPTH = tl.constexpr(32.0)  # how far a tile's unit may be under the row's largest logit, in base 2
_ONE = tl.constexpr(0x38)  # in E4M3


@gluon.jit
def _producer(sources: tl.tuple, ring: tl.tuple, corners: tl.tuple, steps: tl.tensor) -> None:
    q, k, v = sources
    q_tiles, k_tiles, v_tiles, ready, loaded, consumed = ring
    q_row, k_row, v_tile = corners
    WIDTH: tl.constexpr = q_tiles.shape[2]
    mbarrier.expect(ready.index(0), _GROUPS * 64 * WIDTH)
    for part in gl.static_range(_GROUPS):
        load_tile(q, [q_row + 64 * part, 0], ready.index(0), q_tiles.index(part))
    stage, phase = 0, 1
    for step in range(steps):
        mbarrier.wait(consumed.index(stage), phase)
        done = loaded.index(stage)
        mbarrier.expect(done, 2 * 128 * WIDTH)
        load_tile(k, [k_row + 128 * step, 0], done, k_tiles.index(stage))
        load_tile(v, [(v_tile + step) * WIDTH, 0], done, v_tiles.index(stage))
        stage, phase = next_stage(stage, phase, _STAGES)


@gluon.jit
def _weights(products: tl.tensor, factor: tl.tensor, peak: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """A tile's weights, each row's largest logit so far, the logit that this tile's weights are
    relative to, and what takes the earlier sums from their `unit` to that one."""
    own = gl.max(products, 1) * factor
    peak = gl.maximum(peak, own)
    own = gl.maximum(own, peak - _DEPTH) - _TOP
    return gl.exp2(products * factor - own[:, None]), peak, own, gl.exp2(unit - own)


@gluon.jit
def _added(sums: tl.tensor, change: tl.tensor, part: tl.tensor) -> tl.tensor:
    change = gl.convert_layout(change, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    return sums * change[:, None] + part


@gluon.jit
def _consumer(
    ring: tl.tuple, ones: tl.tensor, work: tl.tuple, band: tl.tuple, target: tl.tuple,
    terms: tl.tuple, hidden: tl.tensor, sink: tl.tensor, amax: tl.tensor, cast: tl.tuple,
    cast_amax: tl.tensor, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    q_tiles, k_tiles, v_tiles, ready, loaded, consumed = ring
    first, start, steps = work
    factor, v_scale, lse, is_poisoned = terms
    first += 64 * WHICH
    WIDTH: tl.constexpr = q_tiles.shape[2]
    ROWS: tl.constexpr = gl.SliceLayout(1, sums_layout(128))
    peak = gl.full([64], NO_LOGIT * LOG2_E, gl.float32, ROWS)
    unit = peak
    result = gl.zeros([64, WIDTH], gl.float32, sums_layout(WIDTH))
    totals = gl.zeros([64, 8], gl.float32, sums_layout(8))
    mbarrier.wait(ready.index(0), 0)
    stage, phase = 0, 0
    for step in range(steps):
        if hidden is not None:
            words = fp8_tiles.hidden_bits(hidden, step)
        mbarrier.wait(loaded.index(stage), phase)
        products = start_product(q_tiles.index(WHICH), k_tiles.index(stage))
        products = hopper.warpgroup_mma_wait(0, deps=(products,))
        products = masked(products, first, start + 128 * step, band, -float("inf"))
        if hidden is not None:
            products = fp8_tiles.without_hidden(products, words, -float("inf"))
        weights, peak, unit, change = _weights(products, factor, peak, unit)
        part = start_product(as_operand(weights, gl.float8e4nv, WIDTH), v_tiles.index(stage))
        total = start_product(as_operand(weights, gl.float8e4nv, 8), ones)
        part, total = hopper.warpgroup_mma_wait(0, deps=(part, total))
        mbarrier.arrive(consumed.index(stage))
        result, totals = _added(result, change, part), _added(totals, change, total)
        stage, phase = next_stage(stage, phase, _STAGES)

    total = gl.convert_layout(gl.max(totals, 1), ROWS, assert_trivial=True)
    is_blind = total == 0
    log_total = gl.where(is_blind, NO_LOGIT * LOG2_E, unit + gl.log2(total))
    share = v_scale / total
    if sink is not None:
        logit = gl.load(sink) * LOG2_E
        larger = gl.maximum(log_total, logit)
        with_sink = larger + gl.log2(gl.exp2(log_total - larger) + gl.exp2(logit - larger))
        share, log_total = share * gl.exp2(log_total - with_sink), with_sink
    own = first + gl.arange(0, 64, ROWS)
    gl.store(lse + own, gl.where(own < target[2], log_total / LOG2_E, NO_LOGIT), own < target[3])
    OUT_ROWS: tl.constexpr = gl.SliceLayout(1, sums_layout(WIDTH))
    result *= gl.convert_layout(share, OUT_ROWS, assert_trivial=True)[:, None]
    is_blind = gl.convert_layout(is_blind, OUT_ROWS, assert_trivial=True)[:, None]
    result = gl.where(is_blind, gl.where(is_poisoned, float("nan"), 0.0), result)
    fp8_tiles.store_rows(result, target, first, amax, cast, cast_amax)


@kernel
@gluon.jit
def _hopper_fp8_forward(
    q: Tiles, k: Tiles, v: Tiles, inverses: Scalars, hidden: Scalars, spans: Scalars,
    sequences: Count, batches: Count, heads: Count, group: Count, queries: Count, keys: Count,
    left: Count, right: Count, bottom_right: Count, shift: Count, scale: Real, PACKED: tl.constexpr,
    out: Pointer, out_b: Stride, out_s: Stride, out_h: Stride, lse: Scalars, sinks: Scalars,
    amax: Scalars, weights_amax: Scalars, slots: Count, key_slots: Count, cached: Count,
    row: Pointer, row_inverse: Scalars, row_scale: Scalars, row_amax: Scalars,
) -> None:  # fmt: skip
    turn, batch_head = fp8_tiles.job(slots, batches * heads, cached * group)
    batch, head = batch_head // heads, batch_head % heads
    # The last queries see the most keys, so they start first.
    sequence, first, q_first, q_count, k_first, k_count, shift = tiles.locate(
        slots - 1 - turn, batch, spans, sequences, queries, keys, bottom_right, shift,
        64 * _GROUPS, False, PACKED,
    )  # fmt: skip
    band = left - shift, right + shift, k_count
    start, stop = tiles.reach(first, q_count, k_count, band[0], band[1], 64 * _GROUPS, 128)
    # Queries that see no key take one step, in which all is hidden.
    start, steps = gl.where(start < stop, start, 0), gl.maximum((stop - start + 127) // 128, 1)
    k_tile = batch_head // group * key_slots + start // 128
    if PACKED:
        k_tile += k_first // 128 + sequence
    q_row = batch_head * queries + q_first
    corners = q_row + first, batch_head // group * keys + k_first + start, k_tile

    q_scale, k_scale, v_scale = fp8_tiles.head_scales(inverses, head // group, heads // group)
    is_poisoned = first < 0
    if spans is not None:
        is_poisoned = gl.load(spans + 5 * sequence + 3) == POISON
    terms = fp8_tiles.logit_factor(q_scale, k_scale, scale), v_scale, lse + q_row, is_poisoned
    written = q_count if PACKED else queries - q_first
    at = batch * out_b + head * out_h + q_first * out_s
    target, cast = (out + at, out_s, q_count, written), None
    if row is not None:
        cast = row + at, row_scale  # a warp's tuples cannot hold None, which `row_amax` may be
        gl.store(row_inverse, gl.div_rn(1.0, gl.load(row_scale)), gl.program_id(0) == 0)
    if sinks is not None:
        sinks += head
    if hidden is not None:
        hidden += 4 * (batch * key_slots + start // 128)
    if weights_amax is not None:
        if gl.program_id(0) == 0:
            scales.record(weights_amax, gl.to_tensor(1.0))

    ring = (
        fp8_tiles.room_for(q, _GROUPS), fp8_tiles.room_for(k, _STAGES),
        fp8_tiles.room_for(v, _STAGES), new_barriers(1, 1), new_barriers(_STAGES, 1),
        new_barriers(_STAGES, _GROUPS),
    )  # fmt: skip
    # As bits: up to 12.9, ptxas garbles a word that holds one pair of FP8 conversions twice.
    ones = gl.full([8, 128], _ONE, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(v.dtype, [8, 128], v.layout, ones.to(v.dtype, bitcast=True))
    hopper.fence_async_shared()
    work = first, start, steps
    gl.warp_specialize(
        [
            (_consumer, (
                ring, ones, work, band, target, terms, hidden, sinks, amax, cast, row_amax, 0,
            )),
            (_consumer, (
                ring, ones, work, band, target, terms, hidden, sinks, amax, cast, row_amax, 1,
            )),
            (_consumer, (
                ring, ones, work, band, target, terms, hidden, sinks, amax, cast, row_amax, 2,
            )),
            (_producer, ((q, k, v), ring, corners, steps)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )  # fmt: skip


def forward(
    codes: Codes, out: Tensor, lse: Tensor, extras: Extras, rule: Rule,
    amax: Tensor | None, weights_amax: Tensor | None, row: Operand | None, scale_ref: ScaleRef,
) -> None:  # fmt: skip
    """Fill `out` and `lse`, but for the gaps of a packed batch. Any `row` is laid out as `out`."""
    (batch, heads, queries, width), spans, sinks = codes.q.shape, extras.spans, extras.sinks
    values = fp8_casts.transposed(codes.v, spans, rule, True)
    hidden, keys = fp8_casts.packed_mask(extras.hidden, codes), codes.k.shape[2]
    slots = fp8_casts.slot_count(queries, 64 * _GROUPS.value, spans, rule)
    _hopper_fp8_forward(
        (batch * heads * slots,), (fp8_tiles.matrix(codes.q), 64, width),
        (fp8_tiles.matrix(codes.k), 128, width), (values, width, 128),
        *fp8_tiles.problem(codes, spans, hidden, rule), *fp8_casts.strided(out, rule), lse,
        None if sinks is None else sinks.contiguous(), amax, weights_amax,
        slots, fp8_casts.slot_count(keys, 128, spans, rule),
        fp8_tiles.cached_heads(2 * keys * width), *(row[1:3] if row else (None, None)),
        scale_ref.scale, scale_ref.amax, maxnreg=128,
    )  # fmt: skip
