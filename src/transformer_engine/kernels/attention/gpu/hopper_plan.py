"""The work list of Hopper's attention kernels: blocks of tokens, with the costliest first.

A kernel owns a block of one side's tokens, its rows, and walks along the other side's, its columns.
Rows are queries, except for the gradients of keys and values. Lengths, padding and the window all
come down to a few numbers for each block, so the kernels have no variants for them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import ceil_div
from ...launch.gpu.launcher import Count, Pointer, Scalars, kernel
from ..terms import Rule, sizes
from .tiles import POISON, clamp

ROWS = tl.constexpr(128)
#: The int32 in a block's record, which holds a `Block`, and in the header, which holds counters.
RECORD = tl.constexpr(16)
#: The most blocks that are sorted together. Neighbours stay close, and so share the L2 cache.
_CHUNK = tl.constexpr(256)


class Block(NamedTuple):
    """Row r sees column c if r + low <= c <= r + high, counted from the first of each."""

    batch: tl.tensor
    row: tl.tensor  # the token of the first row
    rows: tl.tensor  # how many are real
    written: tl.tensor  # how many get a result: padding and the gaps of a packed batch get zeros
    column: tl.tensor  # the token of the first column that any row sees
    columns: tl.tensor
    low: tl.tensor
    high: tl.tensor
    poisoned: tl.tensor
    head: tl.tensor  # added by the program that takes the block; negative when no work is left


HEAD = tl.constexpr(Block._fields.index("head"))


class Plan(NamedTuple):
    """One side's work list, as a kernel's arguments."""

    table: Tensor
    counter: int  # which of the header's counters hands it out
    first: int  # its first record
    chunks: int
    chunk: int  # the blocks in each


@triton.jit
def _packed_sequence(
    slot: tl.tensor, starts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """Each slot's sequence, its block there, and the token at which the next sequence starts.

    Sequence n owns the slots from start // ROWS + n + 1 on, which is enough for any lengths.
    Sequence -1 is the gap before the first.
    """
    sequence, base, candidates = 0 * slot - 1, 0 * slot, sequences + 1
    while candidates > 1:
        middle = sequence + candidates // 2
        reached = clamp(tl.load(starts + 5 * middle), tokens) // ROWS + middle + 1
        sequence = tl.where(reached <= slot, middle, sequence)
        base = tl.where(reached <= slot, reached, base)
        candidates -= candidates // 2
    end = tl.load(starts + 5 * (sequence + 1), sequence + 1 < sequences, tokens)
    return sequence, slot - base, clamp(end, tokens)


@kernel
@triton.jit
def _hopper_plan(
    table: Pointer, spans: Scalars, sequences: Count, queries: Count, keys: Count,
    left: Count, right: Count, bottom_right: Count, shift: Count,
    query_chunks: Count, query_chunk: Count, key_chunk: Count, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists one chunk. Those of the queries come first, and then any of the keys."""
    of_keys = tl.program_id(0) >= query_chunks
    chunk, tokens = tl.where(of_keys, key_chunk, query_chunk), tl.where(of_keys, keys, queries)
    first_slot = (tl.program_id(0) - tl.where(of_keys, query_chunks, 0)) * chunk
    i = tl.arange(0, _CHUNK)
    slot, zeros = first_slot + i, 0 * i
    if PACKED:
        batch, starts = zeros, spans + tl.where(of_keys, 2, 0)
        sequence, block, end = _packed_sequence(slot, starts, sequences, tokens)
    else:
        sequence, block = slot // tl.cdiv(tokens, ROWS), slot % tl.cdiv(tokens, ROWS)
        batch, end = tl.minimum(sequence, sequences - 1), tl.where(sequence < sequences, tokens, 0)

    q_first, q_count, k_first, k_count = zeros, zeros + queries, zeros, zeros + keys
    offset, poisoned = zeros + shift, zeros
    if spans is not None:
        span, exists = spans + 5 * sequence, (sequence >= 0) & (sequence < sequences)
        q_first = clamp(tl.load(span, exists, 0), queries)
        q_count = clamp(tl.load(span + 1, exists, 0), queries - q_first)
        k_first, k_count = clamp(tl.load(span + 2, exists, 0), keys), tl.load(span + 3, exists, 0)
        poisoned, k_count = (k_count == POISON).to(tl.int32), clamp(k_count, keys - k_first)
        offset += tl.load(span + 4, exists, 0)
    offset += bottom_right * (k_count - q_count)

    top = block * ROWS
    row = tl.where(of_keys, k_first, q_first) + top
    written = clamp(end - row, ROWS)
    rows = clamp(tl.where(of_keys, k_count, q_count) - top, written)
    low = top - tl.where(of_keys, right + offset, left - offset)
    high = top + tl.where(of_keys, left - offset, right + offset)
    others = tl.where(of_keys, q_count, k_count)
    start = clamp(low, others)
    columns = tl.where(rows > 0, clamp(high + rows - start, others - start), 0)
    column = tl.where(of_keys, q_first, k_first) + start

    cost = tl.minimum(tl.cdiv(columns, 64), 1 << 20) + (written > 0)
    by_cost = tl.sort(tl.where(i < chunk, -cost, 1) * _CHUNK + i) & (_CHUNK - 1)
    rank = tl.sort(by_cost * _CHUNK + i) & (_CHUNK - 1)
    record = 1 + tl.where(of_keys, query_chunks * query_chunk, 0) + first_slot + rank
    fields = (
        batch, tl.minimum(row, tokens), rows, written, column, columns, low - start, high - start,
        poisoned,
    )  # fmt: skip
    for field in tl.static_range(HEAD):
        tl.store(table + record * RECORD + field, fields[field], i < chunk)
    tl.store(table + i, 0, (i < RECORD) & (tl.program_id(0) == 0))


def plan(q: Tensor, k: Tensor, spans: Tensor | None, rule: Rule, launches: int) -> list[Plan]:
    """A plan for each launch: the first is of queries, and any others are of keys."""
    (batch, queries, _, _), keys = sizes(q, rule), sizes(k, rule)[1]
    packed = rule.packed and spans is not None
    sequences = spans.shape[0] if spans is not None and packed else batch
    lists, records, programs = [], 1, 0
    for tokens in (queries, keys)[:launches]:
        blocks = batch * ceil_div(tokens, ROWS.value)
        if packed:
            blocks = tokens // ROWS.value + sequences + 1
        chunks = ceil_div(blocks, _CHUNK.value)
        chunk = ceil_div(blocks, chunks)
        lists.append((records, chunks, chunk))
        records, programs = records + chunks * chunk, programs + chunks
    table = q.new_empty((records, RECORD.value), dtype=torch.int32)
    plans = [Plan(table, i, *lists[min(i, 1)]) for i in range(launches)]
    _hopper_plan(
        (programs,), table, None if spans is None else spans.contiguous(), sequences, queries, keys,
        rule.left, rule.right, int(rule.bottom_right), rule.shift,
        plans[0].chunks, plans[0].chunk, plans[-1].chunk, packed, num_warps=8,
    )  # fmt: skip
    return plans
