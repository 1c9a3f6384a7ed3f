"""Where the rotary kernel's tokens lie: in which sequence, and at which position in it."""

from __future__ import annotations

import triton
import triton.language as tl

from .tiles import clamp


@triton.jit
def _last_begun(
    step: tl.tensor, firsts: tl.tensor, sequences: tl.tensor, ranks: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """A binary search for the last sequence that begins by each token, on one of `ranks`."""
    sequence = 0 * step
    while sequences > 1:
        middle = sequence + sequences // 2
        sequence = tl.where(tl.load(firsts + STRIDE * middle) // ranks <= step, middle, sequence)
        sequences -= sequences // 2
    return sequence


@triton.jit
def finds_bad_offsets(
    token: tl.tensor,
    tokens: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    cp_size: tl.tensor,
) -> tl.tensor:
    """Token n checks the offsets of sequence n, so that all programs together read each once."""
    is_bad = token < 0
    for first in range(0, sequences, tokens):  # once, unless sequences outnumber tokens
        at, is_sequence = cu_seqlens + first + token, first + token < sequences
        begin, end = tl.load(at, is_sequence, 0), tl.load(at + 1, is_sequence, 0)
        is_bad |= (begin < 0) | (end < begin) | (end > tokens * cp_size)
        is_bad |= (cp_size > 1) & ((end - begin) % (2 * cp_size) != 0)
    return is_bad


@triton.jit
def position_of(
    step: tl.tensor,
    sequence: tl.tensor,
    length: tl.tensor,
    starts: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    cp_size: tl.tensor,
    cp_rank: tl.tensor,
) -> tl.tensor:
    """Each token's row of the angles, as the reference's `rows_of` gives it."""
    is_covered = step < length
    if cu_seqlens is not None:
        sequence = _last_begun(step, cu_seqlens, sequences, cp_size, 1)
        begin = tl.load(cu_seqlens + sequence) // cp_size
        length = tl.load(cu_seqlens + sequence + 1) // cp_size - begin
        step = step - begin
        is_covered = (step >= 0) & (step < length)
    chunk = length // 2
    position = step + chunk * tl.where(step < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)
    if starts is not None:
        position += tl.load(starts + sequence, is_covered, 0)
    return tl.where(is_covered, position, 0).to(tl.int64)


@triton.jit
def is_spanned(
    spans: tl.tensor,
    sequences: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    BATCH_DIM: tl.constexpr,
) -> tl.tensor:
    """Whether attention reads these tokens. `spans` points to a sequence's first and its count."""
    if BATCH_DIM is None:
        step, sequence = outer, _last_begun(outer, spans, sequences, 1, 5)
    else:
        step = inner if BATCH_DIM == 0 else outer
        sequence = clamp(outer if BATCH_DIM == 0 else inner, sequences - 1)
    step -= tl.maximum(tl.load(spans + 5 * sequence), 0)
    return (step >= 0) & (step < tl.load(spans + 5 * sequence + 1))
