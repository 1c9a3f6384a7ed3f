"""What flash attention's three kernels share: finding a program's tile, and its logits."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import terms as attention_terms

LOG2_E = tl.constexpr(1.4426950408889634)
NO_LOGIT = tl.constexpr(attention_terms.NO_LOGIT)
POISON = tl.constexpr(attention_terms.POISON)
_SPARE_BITS = tl.constexpr(32 - attention_terms.RANDOM_BITS)


@triton.jit
def clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)


@triton.jit
def locate(
    slot: tl.tensor, batch: tl.tensor, spans: tl.tensor, sequences: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, bottom_right: tl.tensor, shift: tl.tensor,
    BLOCK: tl.constexpr, OF_KEYS: tl.constexpr, PACKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A slot's sequence, its first row there, that sequence's span, and its diagonal's offset.

    Packed sequence n owns the slots from start // BLOCK + n on. That is enough for any lengths,
    so the host needs none of them to size the grid.
    """
    sequence = batch
    if PACKED:
        starts = spans + 2 * OF_KEYS
        total = keys if OF_KEYS else queries
        end = sequences
        while end - sequence > 1:
            middle = (sequence + end) // 2
            reached = clamp(tl.load(starts + 5 * middle), total) // BLOCK + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            end = tl.where(reached, end, middle)
        slot -= clamp(tl.load(starts + 5 * sequence), total) // BLOCK + sequence
        slot = tl.where(slot < 0, total // BLOCK + 1, slot)  # before the first sequence
    q_first, q_count, k_first, k_count = 0 * slot, queries, 0 * slot, keys
    if spans is not None:
        span = spans + 5 * sequence
        q_first = clamp(tl.load(span), queries)
        q_count = clamp(tl.load(span + 1), queries - q_first)
        k_first = clamp(tl.load(span + 2), keys)
        k_count = clamp(tl.load(span + 3), keys - k_first)
        shift += tl.load(span + 4)
    shift += bottom_right * (k_count - q_count)
    return sequence, slot * BLOCK, q_first, q_count, k_first, k_count, shift


@triton.jit
def reach(
    first: tl.tensor, count: tl.tensor, others: tl.tensor, behind: tl.tensor, ahead: tl.tensor,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The other side's tokens that a block meets, if n meets n - behind to n + ahead."""
    start = tl.maximum(first - behind, 0) // STEP * STEP
    stop = tl.minimum(tl.minimum(first + BLOCK, count) + ahead, others)
    return start, tl.where(first < count, stop, 0)


@triton.jit
def _tile(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    channels = tl.arange(0, max(triton.next_power_of_2(WIDTH), 16))[None, :]
    mask = real[:, None]
    if channels.shape[1] != WIDTH:
        mask &= channels < WIDTH
    return rows[:, None] + channels, mask


@triton.jit
def load_rows(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Read heads, widened with zeros to a size that the tensor cores take."""
    pointers, mask = _tile(rows, real, WIDTH)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_rows(rows: tl.tensor, real: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, mask = _tile(rows, real, WIDTH)
    tl.store(pointers, values.to(rows.dtype.element_ty), mask)


@triton.jit
def zero_rows(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, max(triton.next_power_of_2(WIDTH), 16)), tl.float32)


@triton.jit
def _entries(
    table: tl.tensor, strides: tl.tuple, batch: tl.tensor, head: tl.tensor, i: tl.tensor,
    j: tl.tensor, real: tl.tensor,
) -> tl.tensor:  # fmt: skip
    at = table + batch * strides[0] + head * strides[1] + i * strides[2] + j * strides[3]
    return tl.load(at, real, 0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    near_zero = x * (1 + square * (-1 / 3 + square * (2 / 15)))  # where the other form cancels
    return tl.where(square < 0.01, near_zero, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def logits(
    products: tl.tensor, i: tl.tensor, j: tl.tensor, first_i: tl.tensor, first_j: tl.tensor,
    batch: tl.tensor, head: tl.tensor, sequence: tl.tensor, band: tl.tuple, scale: tl.tensor,
    softcap: tl.tensor, bias: tl.tensor, bias_strides: tl.tuple, hidden: tl.tensor,
    hidden_strides: tl.tuple, slopes: tl.tensor, slope_strides: tl.tuple,
    CAPPED: tl.constexpr, BIAS_FIRST: tl.constexpr, HIDES_KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Logits in base 2, -inf where hidden, and the soft cap's derivative.

    `i` and `j` are a row and a column of positions, either way round.
    """
    q_count, k_count, shift, left, right = band
    real = (i < q_count) & (j < k_count)
    if bias is not None:
        added = _entries(bias, bias_strides, batch, head, i, j, real).to(tl.float32)
        if BIAS_FIRST:
            products += added
    if CAPPED:
        capped = tanh(products * (scale / softcap))
        z, derivative = capped * (softcap * LOG2_E), 1 - capped * capped
    else:
        z, derivative = products * (scale * LOG2_E), 1.0
    if bias is not None:
        if not BIAS_FIRST:
            z += added * LOG2_E
    if slopes is not None:
        slope = tl.load(slopes + sequence * slope_strides[0] + head * slope_strides[1])
        z -= (slope * LOG2_E) * tl.abs(i + shift - j).to(tl.float32)
    if hidden is not None:
        if HIDES_KEYS:  # from every query alike
            flags = _entries(hidden, hidden_strides, batch, head, 0, j, j < k_count)
        else:
            flags = _entries(hidden, hidden_strides, batch, head, i, j, real)
        z = tl.where(flags != 0, -float("inf"), z)

    last_i, last_j = first_i + i.numel - 1, first_j + j.numel - 1
    crossed = (last_j > first_i + shift + right) | (first_j < last_i + shift - left)
    if crossed | (last_i >= q_count) | (last_j >= k_count):
        seen = real & (j <= i + (shift + right)) & (j >= i + (shift - left))
        z = tl.where(seen, z, -float("inf"))
    return z, derivative


@triton.jit
def softmax(z: tl.tensor, total: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """The weights again, from the log-sum-exp in base 2."""
    z -= total
    if bias is not None:  # beside a bias of -1e9, the rounding of `total` alone could overflow
        z = tl.minimum(z, 0.0, tl.PropagateNan.ALL)
    return tl.exp2(z)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def is_kept(
    seed: tl.tensor, batch_head: tl.tensor, i: tl.tensor, j: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Dropout's mask is a hash of the position, so each kernel finds it in any tile shape."""
    row_bits = _mix(_mix(tl.load(seed) + batch_head) + i.to(tl.uint32))
    bits = _mix(row_bits + _mix(tl.load(seed + 1) + j))
    return (bits >> _SPARE_BITS).to(tl.int32) >= threshold
