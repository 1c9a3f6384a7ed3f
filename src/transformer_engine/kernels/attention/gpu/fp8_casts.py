"""FP8 attention's casts, and the transposed tiles that Hopper's kernels read.

FP8 tensor cores want both operands contiguous along the sum. So a product that sums over tokens
reads a copy in tiles of [channels, tokens]. Each sequence starts a tile there, and ends in zeros.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cast.formats import E4M3
from ...cast.gpu import scales
from ...launch.backend import ceil_div
from ...launch.gpu.launcher import Count, Pointer, Scalars, Stride, kernel
from .. import fp8_codes
from ..fp8_codes import Codes, Scaling
from ..terms import Rule
from . import tiles

KEY_TILE, QUERY_TILE = 128, 64
_LEAST_GRADIENT = tl.constexpr(fp8_codes.LEAST_GRADIENT)


def strided(tensor: Tensor, rule: Rule) -> tuple[Tensor, int, int, int]:
    """A tensor with adjacent channels, and its batch, token and head strides."""
    tensor = tensor if tensor.stride(3) == 1 else tensor.contiguous()
    outer, inner, head, _ = tensor.stride()
    return (tensor, inner, outer, head) if rule.sequence_first else (tensor, outer, inner, head)


def span_arguments(spans: Tensor | None) -> tuple[Any, int]:
    return (None, 0) if spans is None else (spans.contiguous(), spans.shape[0])


def slot_count(tokens: int, size: int, spans: Tensor | None, rule: Rule) -> int:
    """The tiles of `size` tokens that one head needs, as `tiles.locate` deals them out."""
    if rule.packed and spans is not None:
        return tokens // size + spans.shape[0]
    return ceil_div(tokens, size)


@triton.jit
def _own_tokens(
    spans: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, heads: tl.tensor, slots: tl.tensor,
    order: tl.tensor, OF_KEYS: tl.constexpr, PACKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A program's batch, head, tile's number and tokens, and which of those are in a span."""
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, slot = rest // slots, rest % slots
    _, first, q_first, q_count, k_first, k_count, _ = tiles.locate(
        slot, batch, spans, sequences, tokens, tokens, 0, 0, order.shape[0], OF_KEYS, PACKED
    )
    rows = (k_first if OF_KEYS else q_first) + first + order
    real = first + order < (k_count if OF_KEYS else q_count)
    return batch, head, (batch * heads + head).to(tl.int64) * slots + slot, rows, real


@triton.jit
def _operand_order(COUNT: tl.constexpr) -> tl.tensor:
    """The token at each place of a transposed tile. See `fp8_tiles.as_operand`."""
    place = tl.arange(0, COUNT)
    return (place & ~14) | (place & 2) << 2 | (place & 12) >> 1


@triton.jit
def _store_transposed(to: tl.tensor, tile: tl.tensor, codes: tl.tensor) -> None:
    COUNT: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = codes.shape[1]
    at = tl.arange(0, WIDTH)[:, None] * COUNT + tl.arange(0, COUNT)[None, :]
    tl.store(to + tile * (WIDTH * COUNT) + at, tl.trans(codes))


@triton.jit
def _largest_norm(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(scales.amax_of(tl.sum(rows * rows, 1), 0))


@triton.jit
def inverse_scale(
    given: tl.tensor, measured: tl.tensor, at: tl.tensor, EPSILON: tl.constexpr
) -> tl.tensor:
    """From a delayed scale, or without one from the amaxes `at` these places of `measured`."""
    if given is not None:
        power = tl.load(given).to(tl.int32, bitcast=True) & 0x7F800000
        scale = power.to(tl.float32, bitcast=True)
    else:
        scale = scales.scale_from(tl.load(measured + at), 448.0, True, EPSILON, scales.FLOAT_MAX)
    return scales.divide(1.0, scale)


@kernel
@triton.jit
def _encode_heads(
    x: Pointer, x_b: Stride, x_s: Stride, x_h: Stride, codes: Pointer, inverses: Scalars,
    own: Scalars, given: Scalars, measured: Scalars, amax: Scalars, spans: Scalars,
    sequences: Count, tokens: Count, heads: Count, group: Count, slots: Count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, OF_KEYS: tl.constexpr, PACKED: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:  # fmt: skip
    """With no `codes`, it only raises each group's amax in `measured`."""
    batch, head, _, rows, real = _own_tokens(
        spans, sequences, tokens, heads, slots, tl.arange(0, ROWS), OF_KEYS, PACKED
    )
    values = tiles.load_rows(x + batch * x_b + head * x_h + rows * x_s, real, WIDTH).to(tl.float32)
    if codes is None:
        scales.record(measured + head // group, scales.amax_of(values, None))
    else:
        if own is not None:
            inverse = tl.load(own)
        else:
            inverse = inverse_scale(given, measured, head // group, EPSILON)
        if (tl.program_id(0) < heads) & (head % group == 0):
            tl.store(inverses + head // group, inverse)
        if amax is not None:
            scales.record(amax, scales.amax_of(values, None))
        at = ((batch * heads + head).to(tl.int64) * tokens + rows) * WIDTH
        tiles.store_rows(
            codes + at, real, scales.scaled(values, scales.divide(1.0, inverse)), WIDTH
        )


def encode(
    x: Tensor, codes: Codes, which: int, spans: Tensor | None, rule: Rule, scaling: Scaling,
    measured: Tensor | None, amax: Tensor | None, writes: bool,
) -> None:  # fmt: skip
    """One pass over q, k or v. Unless it `writes` the codes, it raises a row of `measured`."""
    batch, count, tokens, width = codes[which].shape
    rows = 128 if width <= 64 else 64 if width <= 256 else 8
    slots = slot_count(tokens, rows, spans, rule)
    _encode_heads(
        (batch * count * slots,), *strided(x, rule), codes[which] if writes else None,
        codes.scales[which], scaling.own[which] if scaling.own else None, scaling.given,
        None if measured is None else measured[which], amax, *span_arguments(spans),
        tokens, count, count // codes.k.shape[1], slots,
        width, rows, which > 0, rule.packed, scaling.epsilon,
    )  # fmt: skip


@kernel
@triton.jit
def _transpose_for_hopper(
    codes: Pointer, out: Pointer, values: Pointer, norms: Scalars, spans: Scalars,
    sequences: Count, tokens: Count, heads: Count, slots: Count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, OF_KEYS: tl.constexpr, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, tile, rows, real = _own_tokens(
        spans, sequences, tokens, heads, slots, _operand_order(ROWS), OF_KEYS, PACKED
    )
    at = ((batch * heads + head).to(tl.int64) * tokens + rows) * WIDTH
    _store_transposed(out, tile, tiles.load_rows(codes + at, real, WIDTH))
    if values is not None:
        others = tiles.load_rows(values + at, real, WIDTH).to(tl.float32)
        scales.record(norms + head, _largest_norm(others))


def transposed(
    codes: Tensor, spans: Tensor | None, rule: Rule, of_keys: bool,
    values: Tensor | None = None, norms: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The tiles, one under another. It raises `norms` to each head's longest row of `values`."""
    (batch, heads, tokens, width), rows = codes.shape, KEY_TILE if of_keys else QUERY_TILE
    slots = slot_count(tokens, rows, spans, rule)
    out = codes.new_empty((batch * heads * slots * width, rows))
    _transpose_for_hopper(
        (batch * heads * slots,), codes, out, values, norms, *span_arguments(spans),
        tokens, heads, slots, width, rows, of_keys, rule.packed,
    )  # fmt: skip
    return out


class Gradient(NamedTuple):
    """The output's gradient as the backward kernels read it."""

    rows: Tensor  # E4M3, in tiles of [tokens, channels]
    columns: Tensor  # the transposed tiles
    scales: Tensor  # [batch, heads, queries], inverse
    #: [2, key heads]: the longest row of the gradient, and that of the values and the output in the
    #: values' codes. They bound the logits' gradient, which so needs no amax of its own.
    norms: Tensor


@kernel
@triton.jit
def _encode_gradient_for_hopper(
    grad: Pointer, grad_b: Stride, grad_s: Stride, grad_h: Stride,
    out: Pointer, out_b: Stride, out_s: Stride, out_h: Stride,
    row_tiles: Pointer, column_tiles: Pointer, inverses: Scalars, norms: Scalars, delta: Scalars,
    value_scales: Scalars, amax: Scalars, spans: Scalars,
    sequences: Count, tokens: Count, heads: Count, group: Count, slots: Count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PACKED: tl.constexpr,
) -> None:  # fmt: skip
    order = _operand_order(ROWS)
    batch, head, tile, rows, real = _own_tokens(
        spans, sequences, tokens, heads, slots, order, False, PACKED
    )
    x = tiles.load_rows(grad + batch * grad_b + head * grad_h + rows * grad_s, real, WIDTH)
    y = tiles.load_rows(out + batch * out_b + head * out_h + rows * out_s, real, WIDTH)
    x, y = x.to(tl.float32), y.to(tl.float32)
    amaxes = scales.amax_of(x, 1)
    scale, inverse = scales.block_scales(
        amaxes, 448.0, True, _LEAST_GRADIENT, scales.FLOAT_MAX, True
    )
    codes = scales.narrowed(x * scale[:, None], tl.float8e4nv, tokens)
    tl.store(row_tiles + (tile * ROWS + order[:, None]) * WIDTH + tl.arange(0, WIDTH), codes)
    _store_transposed(column_tiles, tile, codes)

    x = codes.to(tl.float32)
    statistics = (batch * heads + head).to(tl.int64) * tokens + rows
    tl.store(inverses + statistics, inverse, real)
    tl.store(delta + statistics, tl.sum(x * y, 1) * inverse, real)
    scales.record(norms + head // group, scales.amax_of(tl.sqrt(tl.sum(x * x, 1)) * inverse, 0))
    in_codes = _largest_norm(y) / tl.load(value_scales + head // group)
    scales.record(norms + (heads + head) // group, in_codes)
    if amax is not None:
        scales.record(amax, tl.max(amaxes))


def encode_gradient(
    grad: Tensor, out: Tensor, delta: Tensor, codes: Codes, spans: Tensor | None, rule: Rule,
    amax: Tensor | None,
) -> Gradient:  # fmt: skip
    """Also fills `delta` within the spans. The values' share of `norms` is left to `transposed`."""
    (batch, heads, tokens, width), groups = codes.q.shape, codes.k.shape[1]
    slots = slot_count(tokens, QUERY_TILE, spans, rule)
    count = batch * heads * slots
    result = Gradient(
        grad.new_empty((count * QUERY_TILE, width), dtype=E4M3),
        grad.new_empty((count * width, QUERY_TILE), dtype=E4M3),
        delta.new_empty(delta.shape),
        grad.new_zeros((2, groups), dtype=torch.float32),
    )
    _encode_gradient_for_hopper(
        (count,), *strided(grad, rule), *strided(out, rule), *result, delta, codes.scales[2], amax,
        *span_arguments(spans), tokens, heads, heads // groups, slots,
        width, QUERY_TILE, rule.packed,
    )  # fmt: skip
    return result


@kernel
@triton.jit
def _pack_mask_for_hopper(
    hidden: Scalars, hidden_b: Stride, hidden_k: Stride, words: Scalars, keys: Count, slots: Count
) -> None:
    batch, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    word, bit = tl.arange(0, 4), tl.arange(0, 32)[None, :]
    j = 128 * slot + 32 * word[:, None] + bit
    flags = tl.load(hidden + batch * hidden_b + j * hidden_k, j < keys, 0)
    tl.store(words + 4 * tl.program_id(0) + word, tl.sum((flags != 0).to(tl.int32) << bit, 1))


def packed_mask(hidden: Tensor | None, codes: Codes) -> Tensor | None:
    """A mask that hides keys from all queries alike, as a bit for each key of each tile."""
    if hidden is None:
        return None
    batch, _, keys, _ = codes.k.shape
    flags, slots = hidden[:, 0, 0].expand(batch, keys), ceil_div(keys, KEY_TILE)
    words = hidden.new_empty((batch, slots, 4), dtype=torch.int32)
    _pack_mask_for_hopper((batch * slots,), flags, *flags.stride(), words, keys, slots)
    return words
