"""Moves rows between token order and expert order.

A row map is an int32 tensor `[tokens + 1, slots]`. Entry `[t, s]` is the row in expert order that
holds slot `s` of token `t`, or -1. The rows in use are the first ones, and the map's last line
holds their count. Entries past the end of the tensor in expert order count as dropped. A token
with an `INVALID` entry in any slot becomes NaN when it is combined.

A padded map has gaps between the rows in use. `spread_rows` would leave those unwritten, so
`gather_rows` takes its place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..launch import backend
from . import gpu
from .routing import at_least_fp32

INVALID = -2
_FLOATS = torch.float32, torch.bfloat16, torch.float16
_MOST_CHUNKS = 1024  # that one program sorts


def _with_count(rows: Tensor, count: Tensor) -> Tensor:
    return torch.cat([rows, count.expand(1, rows.shape[1])]).int()


def map_from_mask(mask: Tensor) -> Tensor:
    """The row map for a `[tokens, experts]` mask. A slot is an expert."""
    chosen = mask.bool()
    if not chosen.numel():
        return mask.new_zeros(mask.shape[0] + 1, mask.shape[1], dtype=torch.int32)
    ends = chosen.T.flatten().cumsum(0, dtype=torch.int32)
    return _with_count((ends.view(mask.shape[::-1]).T * chosen).sub_(1), ends[-1])


def map_from_indices(experts: Tensor) -> Tensor:
    """The row map for `[tokens, topk]` expert numbers, of which negative ones choose nothing."""
    chosen = experts >= 0
    order = experts.where(chosen, torch.iinfo(experts.dtype).max).flatten().argsort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _with_count(rows.view(experts.shape).where(chosen, -1), chosen.sum())


def map_from_chunks(sizes: Tensor, order: Tensor, length: int) -> Tensor:
    """The one-slot row map with which `combine` puts chunks of these sizes in that order.

    All entries are `INVALID` unless the sizes divide up `length` rows and `order` is a permutation.
    """
    count = sizes.shape[0]
    if not torch.compiler.is_compiling() and count <= _MOST_CHUNKS and _on_gpu(sizes, order):
        return gpu.chunks.sorting_map(sizes, order, length)
    is_valid = (order.sort().values == torch.arange(count, device=order.device)) & (sizes >= 0)
    order = order.clamp(0, count - 1)
    new_ends = sizes[order].cumsum(0)
    is_valid = is_valid.all() & (new_ends[-1] == length)
    shifts = sizes.cumsum(0)[order] - new_ends
    rows = torch.arange(length, device=sizes.device)
    chunks = torch.searchsorted(new_ends[:-1], rows, right=True)
    rows = (rows + shifts[chunks]).where(is_valid, INVALID)
    return _with_count(rows[:, None], is_valid * length)


def padded_map(row_map: Tensor, offsets: Tensor) -> Tensor:
    """The map in which the rows of slot `s` lie `offsets[s]` further on."""
    rows = row_map[:-1]
    return torch.cat([rows.where(rows < 0, rows + offsets.int()), row_map[-1:]])


def _on_gpu(x: Tensor, *others: Tensor | None) -> bool:
    return x.numel() > 0 and backend.kernel_reads(x, *others)


def _slots(row_map: Tensor, length: int) -> Tensor:
    """The map's entries, with the unused ones pointing at one spare row past the end."""
    rows = row_map[:-1].long()
    return rows.where((rows >= 0) & (rows < length), length)


def _owners(slots: Tensor, length: int) -> Tensor:
    """For each row, its place in the flattened slots, or one past their end."""
    places = torch.arange(slots.numel(), device=slots.device)
    return slots.new_full((length + 1,), slots.numel()).scatter_(0, slots.flatten(), places)[:-1]


def _with_zeros(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, 1))


def _new_spread(
    x: Tensor, row_map: Tensor, length: int, weights: Tensor | None, probs: Tensor | None
) -> list[Tensor]:
    return [x.new_empty(length, x.shape[1]), *([] if probs is None else [probs.new_empty(length)])]


@backend.opaque(_new_spread)
def spread_rows(
    x: Tensor, row_map: Tensor, length: int, weights: Tensor | None, probs: Tensor | None
) -> list[Tensor]:
    """Copy each token, times its slots' weights, to its rows. Unused rows are zero.

    `probs`, a value for each slot, is moved alike and returned second.
    """
    results = _new_spread(x, row_map, length, weights, probs)
    if _on_gpu(x, row_map, weights, probs):
        gpu.permute.spread(x, row_map, weights, probs, *results)
        return results
    owners = _owners(_slots(row_map, length), length)
    rows = _with_zeros(x)[owners // row_map.shape[1]]
    if weights is not None:
        rows = at_least_fp32(rows) * _with_zeros(weights.flatten())[owners, None]
    results[0].copy_(rows)
    if probs is not None:
        results[1].copy_(_with_zeros(probs.flatten())[owners])
    return results


def _new_combined(
    x: Tensor, row_map: Tensor, weights: Tensor | None, probs: Tensor | None
) -> list[Tensor]:
    tokens, slots = row_map.shape[0] - 1, row_map.shape[1]
    moved = [] if probs is None else [probs.new_empty(tokens, slots)]
    return [x.new_empty(tokens, x.shape[1]), *moved]


@backend.opaque(_new_combined)
def combine_rows(
    x: Tensor, row_map: Tensor, weights: Tensor | None, probs: Tensor | None
) -> list[Tensor]:
    """The transpose of `spread_rows`: sum each token's rows, weighted, in slot order."""
    results = _new_combined(x, row_map, weights, probs)
    if _on_gpu(x, row_map, weights, probs):
        gpu.permute.combine(x, row_map, weights, probs, *results)
        return results
    if x.is_meta:  # `padding_idx` would tie compiled code to one length
        return results
    slots = _slots(row_map, len(x))
    if results[0].numel():
        table = _with_zeros(at_least_fp32(x))
        weights = None if weights is None else weights.to(table.dtype)
        results[0].copy_(
            F.embedding_bag(
                slots, table, mode="sum", per_sample_weights=weights, padding_idx=len(x)
            )
        )
        results[0].masked_fill_((row_map[:-1] == INVALID).any(1, keepdim=True), torch.nan)
    if probs is not None:
        results[1].copy_(_with_zeros(probs)[slots])
    return results


def inverse_map(row_map: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The one-slot map from each of `length` rows to its token, and each row's owner.

    An owner is a place in the flattened slots, or one past their end. If the count is `INVALID`, so
    is every entry.
    """
    owners, count = _owners(_slots(row_map, length), length), row_map[-1, 0]
    tokens = (owners // row_map.shape[1]).where(count != INVALID, INVALID)
    return _with_count(tokens[:, None], count), owners


def gather_values(values: Tensor, inverse: Tensor, owners: Tensor) -> Tensor:
    """Each row's value, from one for each slot, by the results of `inverse_map`."""
    moved = _with_zeros(values.flatten())[owners]
    # Not in place: PyTorch 2.11 compiles an autograd function's in-place result with no gradient.
    return moved.masked_fill(inverse[:-1, 0] == INVALID, torch.nan)


def gather_rows(
    x: Tensor, row_map: Tensor, length: int, weights: Tensor | None, probs: Tensor | None
) -> list[Tensor]:
    """As `spread_rows`, for a padded map. Each row reads its token, so every row is written."""
    inverse, owners = inverse_map(row_map, length)
    weights = None if weights is None else _with_zeros(weights.flatten())[owners, None]
    (rows,) = combine_rows(x, inverse, weights, None)
    return [rows] if probs is None else [rows, gather_values(probs, inverse, owners)]


def resize_chunks(x: Tensor, old: list[int], new: list[int]) -> Tensor:
    """Lengthen all chunks of rows with zeros, or cut them all short."""
    if x.dim() == 2 and x.dtype in _FLOATS and not torch.compiler.is_compiling() and _on_gpu(x):
        return gpu.chunks.resize(x, old, new)
    spare = [abs(a - b) for a, b in zip(old, new)]
    if sum(new) < sum(old):
        return torch.cat(x.split([n for pair in zip(new, spare) for n in pair])[::2])
    zeros = x.new_zeros(sum(spare), *x.shape[1:]).split(spare)
    return torch.cat([piece for pair in zip(x.split(old), zeros) for piece in pair])


def _new_dots(tokens: Tensor, rows: Tensor, row_map: Tensor, dtype: torch.dtype) -> Tensor:
    return tokens.new_empty(tokens.shape[0], row_map.shape[1], dtype=dtype)


@backend.opaque(_new_dots)
def slot_dots(tokens: Tensor, rows: Tensor, row_map: Tensor, dtype: torch.dtype) -> Tensor:
    """The dot product of each token with each of its rows: the gradient of the weights."""
    dots = _new_dots(tokens, rows, row_map, dtype)
    if _on_gpu(rows, tokens, row_map):
        gpu.permute.dots(tokens, rows, row_map, dots)
        return dots
    (copies,) = spread_rows(at_least_fp32(tokens), row_map, len(rows), None, None)
    return dots.copy_(_with_zeros((copies * rows).sum(1))[_slots(row_map, len(rows))])
