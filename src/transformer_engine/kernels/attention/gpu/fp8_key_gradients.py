"""FP8 attention's backward pass on Hopper, second kernel: the keys' and values' gradients.

It works on transposed logits, so that P and dS are left operands and stay in registers. Both are
rounded to E5M2: a column of P spans more binades than E4M3 has.

FP8 tensor cores add in about 14 bits, and no registers are left for float32 totals. So every so
often each sum moves its leading 8 bits to shared memory, and goes on from the exact remainder.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...cast.gpu import scales
from ...launch.gpu.launcher import Count, Pointer, Real, Scalars, Stride, Tiles, kernel
from ...launch.gpu.warps import (
    VECTOR,
    load_elements,
    load_tile,
    new_barriers,
    next_stage,
    start_product,
)
from ..fp8_codes import Codes
from ..terms import Rule
from . import fp8_casts, fp8_tiles, tiles
from .fp8_casts import Gradient
from .fp8_query_gradient import units
from .fp8_tiles import as_operand, masked, sums_layout

_STAGES = tl.constexpr(3)
#: The steps between two moves. Terms of one sign lose under 3% in so many, and 7% in 64.
_RUN = tl.constexpr(16)
_TWO_TO_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")  # four times the rate of `to`
_LEADING = tl.constexpr(gl.NVMMASharedLayout(128, 16))
_XOR = tl.constexpr("xor.b32 $0, $1, $2;")


@gluon.jit
def _producer(
    sources: tl.tuple, ring: tl.tuple, corners: tl.tuple, work: tl.tuple, strides: tl.tuple
) -> None:
    k, v, q, grad, q_columns, grad_columns, shifts, means = sources
    own_tiles, row_tiles, column_tiles, statistics, ready, loaded, consumed = ring
    k_row, q_row, q_tile, q_count = corners
    _, last, steps, group = work
    queries, query_slots = strides
    WIDTH: tl.constexpr = own_tiles.shape[2]
    mbarrier.expect(ready.index(0), 2 * 128 * WIDTH)
    for half in gl.static_range(2):
        load_tile(k, [k_row + 64 * half, 0], ready.index(0), own_tiles.index(2 * half))
        load_tile(v, [k_row + 64 * half, 0], ready.index(0), own_tiles.index(2 * half + 1))
    i = gl.arange(0, 64, gl.BlockedLayout([1], [32], [1], [0]))
    stage, phase, at, head = 0, 1, last, 0
    for _step in range(steps):
        row, tile = q_row + head * queries + at, q_tile + head * query_slots + at // 64
        mbarrier.wait(consumed.index(stage), phase)
        done = loaded.index(stage)
        load_elements(statistics.index(2 * stage), shifts + row + i, i < q_count - at)
        load_elements(statistics.index(2 * stage + 1), means + row + i, i < q_count - at)
        async_copy.mbarrier_arrive(done)
        mbarrier.expect(done, 4 * 64 * WIDTH)
        load_tile(q, [row, 0], done, row_tiles.index(2 * stage))
        load_tile(grad, [tile * 64, 0], done, row_tiles.index(2 * stage + 1))
        load_tile(q_columns, [tile * WIDTH, 0], done, column_tiles.index(2 * stage))
        load_tile(grad_columns, [tile * WIDTH, 0], done, column_tiles.index(2 * stage + 1))
        stage, phase = next_stage(stage, phase, _STAGES)
        at, head = _next_queries(at, head, group)


@gluon.jit
def _next_queries(at: tl.tensor, head: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Each head of the group, from the last queries back. Under a causal mask, programs that
    start together then read the same tiles at the same time."""
    is_last = head + 1 == group
    return gl.where(is_last, at - 64, at), gl.where(is_last, 0, head + 1)


@gluon.jit
def _carry(sums: tl.tensor, leading: tl.tensor) -> tl.tensor:
    """Move a sum's leading bits to those in shared memory, and return the remainder."""
    sums += leading.load(sums.type.layout).to(gl.float32)
    rounded = gl.inline_asm_elementwise(_TWO_TO_BF16, "=r,f,f", [sums], gl.bfloat16, True, 2)
    leading.store(rounded)
    return sums - rounded.to(gl.float32)


@gluon.jit
def _renewed(operand: tl.tensor, stage: tl.tensor) -> tl.tensor:
    """A copy of the bytes, through a zero that the compiler does not know.

    If a loop multiplies the same registers in each lap, ptxas 12.8 and 12.9 may reuse them for
    something else after the first.
    """
    tl.static_assert(_STAGES <= 4)
    inputs = operand.to(gl.int8, bitcast=True), stage >> 2
    copy = gl.inline_asm_elementwise(_XOR, "=r,r,r,r,r,r", inputs, gl.int8, True, 4)
    return copy.to(operand.dtype, bitcast=True)


@gluon.jit
def _consumer(
    ring: tl.tuple, leading: tl.tensor, work: tl.tuple, band: tl.tuple, targets: tl.tuple,
    terms: tl.tuple, hidden: tl.tensor, amax: tl.tensor, WHICH: tl.constexpr,
) -> None:  # fmt: skip
    own_tiles, row_tiles, column_tiles, statistics, ready, loaded, consumed = ring
    first, at, steps, group = work
    factor, per_unit, key_scale, value_scale = terms
    first += 64 * WHICH
    WIDTH: tl.constexpr = own_tiles.shape[2]
    COLUMNS: tl.constexpr = gl.SliceLayout(0, sums_layout(64))
    d_key = gl.zeros([64, WIDTH], gl.float32, sums_layout(WIDTH))
    d_value = gl.zeros([64, WIDTH], gl.float32, sums_layout(WIDTH))
    key_bits, value_bits = leading.index(2 * WHICH), leading.index(2 * WHICH + 1)
    key_bits.store(d_key.to(gl.bfloat16))
    value_bits.store(d_value.to(gl.bfloat16))
    mbarrier.wait(ready.index(0), 0)
    # Shared memory could not feed both operands of both narrow products at the tensor cores' rate.
    key = own_tiles.index(2 * WHICH).load(gl.DotOperandLayout(0, sums_layout(64), 4))
    value = own_tiles.index(2 * WHICH + 1)

    stage, phase, head = 0, 0, 0
    for done in range(0, steps, _RUN):
        for _step in range(gl.minimum(steps - done, _RUN)):
            keys = _renewed(key, stage)
            mbarrier.wait(loaded.index(stage), phase)
            products = start_product(keys, row_tiles.index(2 * stage))
            d_weights = start_product(value, row_tiles.index(2 * stage + 1))
            products = hopper.warpgroup_mma_wait(1, deps=(products,))
            shift = statistics.index(2 * stage).load(COLUMNS)  # any sooner, it would spill
            logits = masked(products * factor + shift[None, :], first, at, band, -float("inf"))
            weights = gl.exp2(logits)
            mean = statistics.index(2 * stage + 1).load(COLUMNS)
            q_columns = column_tiles.index(2 * stage).permute((1, 0))
            grad_columns = column_tiles.index(2 * stage + 1).permute((1, 0))
            operand = as_operand(weights, gl.float8e5, WIDTH)
            values_sum = hopper.warpgroup_mma(operand, grad_columns, d_value, is_async=True)
            d_weights = hopper.warpgroup_mma_wait(1, deps=(d_weights,))
            d_logits = weights * (d_weights * per_unit - mean[None, :])
            operand = as_operand(d_logits, gl.float8e5, WIDTH)
            keys_sum = hopper.warpgroup_mma(operand, q_columns, d_key, is_async=True)
            d_value, d_key = hopper.warpgroup_mma_wait(0, deps=(values_sum, keys_sum))
            mbarrier.arrive(consumed.index(stage))
            stage, phase = next_stage(stage, phase, _STAGES)
            at, head = _next_queries(at, head, group)
        if done + _RUN < steps:
            d_key, d_value = _carry(d_key, key_bits), _carry(d_value, value_bits)

    d_key += key_bits.load(sums_layout(WIDTH)).to(gl.float32)
    d_value += value_bits.load(sums_layout(WIDTH)).to(gl.float32)
    if hidden is not None:  # each key has a row to itself, so the loop need not know
        own = 64 * WHICH + gl.arange(0, 64, gl.SliceLayout(1, sums_layout(WIDTH)))
        is_hidden = fp8_tiles.is_hidden(fp8_tiles.hidden_bits(hidden, 0), own)[:, None]
        d_key, d_value = gl.where(is_hidden, 0.0, d_key), gl.where(is_hidden, 0.0, d_value)
    fp8_tiles.store_rows(d_key * key_scale * value_scale, targets[0], first, amax)
    fp8_tiles.store_rows(d_value * value_scale, targets[1], first, amax)


@kernel
@gluon.jit
def _hopper_fp8_key_gradients(
    k: Tiles, v: Tiles, q: Tiles, grad: Tiles, q_columns: Tiles, grad_columns: Tiles,
    inverses: Scalars, hidden: Scalars, spans: Scalars, sequences: Count,
    batches: Count, heads: Count, group: Count, queries: Count, keys: Count,
    left: Count, right: Count, bottom_right: Count, shift: Count, scale: Real, PACKED: tl.constexpr,
    dk: Pointer, dk_b: Stride, dk_s: Stride, dk_h: Stride, dv: Pointer,
    norms: Scalars, shifts: Scalars, means: Scalars, amax: Scalars, logits_amax: Scalars,
    slots: Count, query_slots: Count, cached: Count,
) -> None:  # fmt: skip
    groups = heads // group
    slot, batch_head = fp8_tiles.job(slots, batches * groups, cached)
    batch, kv_head = batch_head // groups, batch_head % groups
    sequence, first, q_first, q_count, k_first, k_count, shift = tiles.locate(
        slot, batch, spans, sequences, queries, keys, bottom_right, shift, 128, True, PACKED
    )
    band = right + shift, left - shift, q_count
    start, stop = tiles.reach(first, k_count, q_count, band[0], band[1], 128, 64)
    count = (gl.maximum(stop - start, 0) + 63) // 64
    work = first, start + 64 * (count - 1), count * group, group
    q_tile = batch_head * group * query_slots
    if PACKED:
        q_tile += q_first // 64 + sequence
    q_row = batch_head * group * queries + q_first
    corners = batch_head * keys + k_first + first, q_row, q_tile, q_count

    q_scale, k_scale, v_scale = fp8_tiles.head_scales(inverses, kv_head, groups)
    p_unit, ds_unit = units(norms, kv_head, groups)
    factor = fp8_tiles.logit_factor(q_scale, k_scale, scale)
    terms = factor, 1.0 / ds_unit, ds_unit * v_scale * q_scale * scale, p_unit
    if logits_amax is not None:
        if slot == 0:
            bound = 2 * gl.load(norms + kv_head) * gl.load(norms + groups + kv_head) * v_scale
            scales.record(logits_amax, bound)
    offset = batch * dk_b + kv_head * dk_h + k_first * dk_s
    written = k_count if PACKED else keys - k_first
    targets = (dk + offset, dk_s, k_count, written), (dv + offset, dk_s, k_count, written)
    if hidden is not None:
        hidden += 4 * (batch * slots + slot)

    ring = (
        fp8_tiles.room_for(k, 4), fp8_tiles.room_for(q, 2 * _STAGES),
        fp8_tiles.room_for(q_columns, 2 * _STAGES),
        gl.allocate_shared_memory(gl.float32, [2 * _STAGES, 64], VECTOR),
        new_barriers(1, 1), new_barriers(_STAGES, 1), new_barriers(_STAGES, 2),
    )  # fmt: skip
    leading = gl.allocate_shared_memory(gl.bfloat16, [4, 64, k.block_type.shape[1]], _LEADING)
    hopper.fence_async_shared()
    sources = k, v, q, grad, q_columns, grad_columns, shifts, means
    gl.warp_specialize(
        [
            (_consumer, (ring, leading, work, band, targets, terms, hidden, amax, 0)),
            (_consumer, (ring, leading, work, band, targets, terms, hidden, amax, 1)),
            (_producer, (sources, ring, corners, work, (queries, query_slots))),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


def key_value_gradients(
    codes: Codes, grad: Gradient, statistics: tuple[Tensor, Tensor], dk: Tensor, dv: Tensor,
    spans: Tensor | None, hidden: Tensor | None, rule: Rule, amax: Tensor | None,
    logits_amax: Tensor | None,
) -> None:  # fmt: skip
    """Fill `dk` and `dv`, which have the same strides, but for the gaps of a packed batch."""
    (batch, groups, keys, width), queries = codes.k.shape, codes.q.shape[2]
    columns = fp8_casts.transposed(codes.q, spans, rule, False)
    slots = fp8_casts.slot_count(keys, 128, spans, rule)
    q, k, v = map(fp8_tiles.matrix, codes[:3])
    # Programs go down a group's queries nearly in step, so few of its tiles are in use at once.
    cached = fp8_tiles.cached_heads(codes.q.shape[1] // groups * queries * width // 4)
    _hopper_fp8_key_gradients(
        (batch * groups * slots,), (k, 64, width), (v, 64, width), (q, 64, width),
        (grad.rows, 64, width), (columns, width, 64), (grad.columns, width, 64),
        *fp8_tiles.problem(codes, spans, hidden, rule), *fp8_casts.strided(dk, rule), dv,
        grad.norms, *statistics, amax, logits_amax,
        slots, fp8_casts.slot_count(queries, 64, spans, rule), cached, maxnreg=168,
    )  # fmt: skip
