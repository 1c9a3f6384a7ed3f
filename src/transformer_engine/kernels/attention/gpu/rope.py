"""Rotary embeddings, applied while heads move between a packed tensor and separate ones.

A tile is [tokens, heads, channels]. Threads spread over tokens and channels and hold the heads in
registers, so each keeps its own sines and cosines for all the heads that it visits.

It can also cast what it writes to FP8: the heads for FP8 attention, or their gradients for the
projection's GEMMs. It rounds to the source's dtype first, so a separate cast gives the same bytes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from ...cast.gpu import scales
from ...launch.backend import ceil_div, next_power_of_2
from ...launch.gpu.launcher import Count, Pointer, Scalars, Stride, kernel
from ..terms import Rule, heads_third
from .fp8_casts import inverse_scale
from .positions import finds_bad_offsets, is_spanned, position_of

if TYPE_CHECKING:
    from ..fp8_codes import Codes, Scaling
    from ..rope import Angles, Positions, QKVLayout, Rotation

_TILE_HEADS = tl.constexpr(4)
_PROGRAM_HEADS = 8  # query heads, with their share of the keys and values
_TILE_VALUES = 2048  # of one head: 16 bytes of each half for each of 128 threads


class Cast(NamedTuple):
    """How `move` casts. Packed gradients have one scale, and heads one for each of their groups."""

    inverses: torch.Tensor | None = None  # takes the inverse scales; without it, nothing is written
    given: torch.Tensor | None = None  # a delayed scale
    measured: torch.Tensor | None = None  # or amaxes like `inverses`, from a pass without those
    amax: torch.Tensor | None = None  # raised to the largest magnitude of all
    spans: torch.Tensor | None = None  # as attention's `Extras` has them: other tokens are skipped
    groups: int = 1
    batch_dim: int | None = 1  # of the heads' first two; a packed batch has None
    epsilon: float = 0.0


_NO_CAST = Cast()


@triton.jit
def _load_pairs(
    at: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    other: tl.tensor,
    WIDTH: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tuple:
    PAIRS: tl.constexpr = triton.next_power_of_2(WIDTH // 2)
    if ADJACENT:
        channel = tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.load(at + channel * stride, mask & (channel < WIDTH), other)
        first, second = tl.split(tl.reshape(both, (at.shape[0], at.shape[1], PAIRS, 2)))
    else:
        channel = tl.arange(0, PAIRS)[None, None, :]
        mask = mask & (channel < WIDTH // 2)
        first = tl.load(at + channel * stride, mask, other)
        second = tl.load(at + (channel + WIDTH // 2) * stride, mask, other)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _channels(COUNT: tl.constexpr, to: tl.tensor) -> tl.tensor:
    """The channels of a store. Threads read 8 each, and would have to trade them to write 16."""
    channels = tl.arange(0, COUNT)
    if to.dtype.element_ty.is_fp8() and COUNT > 8:
        channels = tl.max_contiguous(channels, 8)
    return channels[None, None, :]


@triton.jit
def _store_pairs(
    at: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = first.shape[2]
    if ADJACENT:
        channel = _channels(2 * PAIRS, at)
        both = tl.reshape(tl.join(first, second), (at.shape[0], at.shape[1], 2 * PAIRS))
        tl.store(at + channel, both, mask & (channel < WIDTH))
    else:
        channel = _channels(PAIRS, at)
        mask = mask & (channel < WIDTH // 2)
        tl.store(at + channel, first, mask)
        tl.store(at + channel + WIDTH // 2, second, mask)


@triton.jit
def _matrices(
    angles: tl.tensor,
    sines: tl.tensor,
    rows: tl.tensor,
    position: tl.tensor,
    MISSING: tl.constexpr,
    WIDTH: tl.constexpr,
    ADJACENT: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> tl.tuple:
    """The 2x2 matrix of each token and pair, by rows."""
    has_row = (position >= 0) & (position < rows)
    a, b = _load_pairs(angles + position * WIDTH, 1, has_row, MISSING, WIDTH, ADJACENT)
    if sines is None:
        upper, lower = tl.sin(a), tl.sin(b)
        a, b = tl.cos(a), tl.cos(b)
    else:
        upper, lower = _load_pairs(sines + position * WIDTH, 1, has_row, MISSING, WIDTH, ADJACENT)
    upper = -upper
    if TRANSPOSE:
        upper, lower = lower, upper
    return a, upper, lower, b


@triton.jit
def _move_heads(
    packed: tl.tensor,
    slots: tl.tuple,
    apart: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    is_token: tl.tensor,
    matrix: tl.tuple,
    cast: tl.tuple,
    KIND: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ADJACENT: tl.constexpr,
    PACK: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tl.tensor:
    """In `packed`, the heads begin at slot `first`, with a `gap` after each `run` of them.

    KIND is 0, 1 or 2, for q, k or v. Returns each token's largest magnitude, if a cast asks.
    """
    first, run, gap = slots
    head_stride, channel_stride = strides
    inverses, given, measured, groups = cast
    CASTS: tl.constexpr = inverses is not None or measured is not None
    WRITES: tl.constexpr = inverses is not None or measured is None
    largest = tl.zeros(is_token.shape, tl.float32)
    for base in range(tl.program_id(1) * _TILE_HEADS, heads, tl.num_programs(1) * _TILE_HEADS):
        head = base + tl.arange(0, _TILE_HEADS)[None, :, None]
        mask = is_token & (head < heads)
        source = packed + (first + head + head // run * gap) * DIM
        target = apart + head.to(tl.int64) * head_stride
        stride = channel_stride  # of the source: when unpacking, it is 1 on both sides
        if PACK:
            source, target = target, source
        if WIDTH < DIM:
            rest = WIDTH + tl.arange(0, triton.next_power_of_2(DIM - WIDTH))[None, None, :]
            unrotated = tl.load(source + rest * stride, mask & (rest < DIM), 0.0 if CASTS else None)
        if WIDTH > 0:
            a, b = _load_pairs(source, stride, mask, 0.0, WIDTH, ADJACENT)
            a, b = a * matrix[0] + b * matrix[1], a * matrix[2] + b * matrix[3]
        if CASTS:
            peaks = tl.zeros(mask.shape, tl.float32)
            if WIDTH > 0:
                SOURCE: tl.constexpr = source.dtype.element_ty
                a, b = scales.rounded(a, SOURCE), scales.rounded(b, SOURCE)
                peaks = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 2, keep_dims=True)
            if WIDTH < DIM:
                unrotated = unrotated.to(tl.float32)
                peaks = tl.maximum(peaks, tl.max(tl.abs(unrotated), 2, keep_dims=True))
            peaks = tl.where(peaks > 0, peaks, 0.0)
            largest = tl.maximum(largest, tl.max(peaks, 1, keep_dims=True))
            group = KIND * groups + tl.minimum(head, heads - 1) // (heads // groups)
            if not WRITES:
                scales.record(measured + group, tl.max(peaks, 0, keep_dims=True))
            elif PACK:
                scale = tl.load(given)
            else:
                inverse = inverse_scale(given, measured, group, EPSILON)
                tl.store(inverses + group, inverse, tl.program_id(0) == 0)
                scale = scales.divide(1.0, inverse)
        if WRITES and WIDTH > 0:
            if CASTS:
                a, b = scales.scaled(a, scale), scales.scaled(b, scale)
            _store_pairs(target, a, b, mask, WIDTH, ADJACENT)
        if WRITES and WIDTH < DIM:
            if CASTS:
                unrotated = scales.scaled(unrotated, scale)
            rest = WIDTH + _channels(unrotated.shape[2], target)
            tl.store(target + rest, unrotated, mask & (rest < DIM))
    return largest


@kernel
@triton.jit
def _rope(
    packed: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    q_outer: Stride,
    q_inner: Stride,
    q_head: Stride,
    q_channel: Stride,
    k_outer: Stride,
    k_inner: Stride,
    k_head: Stride,
    k_channel: Stride,
    v_outer: Stride,
    v_inner: Stride,
    v_head: Stride,
    v_channel: Stride,
    q_angles: Pointer,
    k_angles: Pointer,  # None with a K_WIDTH: those of q
    sines: Pointer,  # with these, `q_angles` are the cosines of a `CosSin`
    q_rows: Count,
    k_rows: Count,
    starts: Scalars,
    cu_seqlens: Scalars,
    sequences: Count,
    cp_size: Count,
    cp_rank: Count,
    outers: Count,
    inners: Count,
    heads: Count,
    groups: Count,
    inverses: Scalars,  # from here on, a `Cast`
    given: Scalars,
    measured: Scalars,
    amax: Scalars,
    spans: Scalars,
    scale_groups: Count,
    BATCH_DIM: tl.constexpr,
    EPSILON: tl.constexpr,
    spanned: Count,  # the sequences in `spans`
    DIM: tl.constexpr,
    GROUPED: tl.constexpr,
    ADJACENT: tl.constexpr,
    SEQUENCE_DIM: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    PACK: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    is_token = token < outers * inners
    outer, inner = token // inners, token % inners
    if SEQUENCE_DIM == 0:
        step, sequence, length = outer, inner, outers
    else:
        step, sequence, length = inner, outer % outers, inners
    position = position_of(step, sequence, length, starts, cu_seqlens, sequences, cp_size, cp_rank)
    if cu_seqlens is not None:
        is_bad = finds_bad_offsets(token, outers, cu_seqlens, sequences, cp_size)
        position = tl.where(is_bad, -1, position)
    if sines is not None:
        position = (token % q_rows).to(tl.int64)
    is_query, is_key = is_token, is_token
    if spans is not None:
        is_query &= is_spanned(spans, spanned, outer, inner, BATCH_DIM)
        if k is not None:
            is_key &= is_spanned(spans + 2, spanned, outer, inner, BATCH_DIM)
    outer, inner = outer.to(tl.int64), inner.to(tl.int64)
    packed += token.to(tl.int64) * (heads + 2 * groups) * DIM

    if GROUPED:
        run = heads // groups
        q_slots, k_slots, v_slots = (0, run, 2), (run, 1, run + 1), (run + 1, 1, run + 1)
    else:
        q_slots, k_slots, v_slots = (0, 1, 0), (heads, 1, 0), (heads + groups, 1, 0)

    MISSING: tl.constexpr = 0.0 if TRANSPOSE and starts is None else float("nan")
    matrix = ()
    if Q_WIDTH > 0:
        matrix = _matrices(q_angles, sines, q_rows, position, MISSING, Q_WIDTH, ADJACENT, TRANSPOSE)
    q += outer * q_outer + inner * q_inner
    cast = inverses, given, measured, scale_groups
    largest = _move_heads(
        packed, q_slots, q, (q_head, q_channel), heads, is_query, matrix, cast,
        0, DIM, Q_WIDTH, ADJACENT, PACK, EPSILON,
    )  # fmt: skip
    if k is not None:
        if k_angles is not None:
            matrix = _matrices(
                k_angles, None, k_rows, position, MISSING, K_WIDTH, ADJACENT, TRANSPOSE
            )
        k += outer * k_outer + inner * k_inner
        v += outer * v_outer + inner * v_inner
        of_keys = _move_heads(
            packed, k_slots, k, (k_head, k_channel), groups, is_key, matrix, cast,
            1, DIM, K_WIDTH, ADJACENT, PACK, EPSILON,
        )  # fmt: skip
        of_values = _move_heads(
            packed, v_slots, v, (v_head, v_channel), groups, is_key, (), cast,
            2, DIM, 0, 0, PACK, EPSILON,
        )  # fmt: skip
        largest = tl.maximum(largest, tl.maximum(of_keys, of_values))
    if amax is not None:
        scales.record(amax, tl.max(largest))
    if PACK and inverses is not None:
        tl.store(inverses, scales.divide(1.0, tl.load(given)), tl.program_id(0) == 0)


def move(
    packed: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    layout: QKVLayout,
    q_angles: Angles | None,
    k_angles: Angles | None,
    positions: Positions,
    pack: bool,
    transpose: bool,
    cast: Cast = _NO_CAST,
) -> None:
    """Rotate q and k on their way into `packed`, or out of it. It writes adjacent channels.

    Without k and v the layout has no groups, and `packed` holds only q.
    """
    heads, groups, dim, grouped, adjacent, sequence_dim = layout
    starts, cu_seqlens, cp_size, cp_rank = positions
    outers, inners, _, _ = q.shape
    q_rows = q_width = k_rows = k_width = 0
    is_shared, sines = k_angles is q_angles, None
    if isinstance(q_angles, tuple):
        q_angles, sines = (each.contiguous() for each in q_angles)
        q_rows, q_width = q_angles.shape
    elif q_angles is not None:
        q_angles = q_angles.contiguous()
        q_rows, _, _, q_width = q_angles.shape
    if is_shared:
        k_angles, k_width = None, q_width
    elif k_angles is not None:
        assert not isinstance(k_angles, tuple)  # queries and keys share a `CosSin`
        k_rows, _, _, k_width = k_angles.shape
        k_angles = k_angles.contiguous() if k_width else None
    kv_strides = (0,) * 8 if k is None or v is None else k.stride() + v.stride()
    sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    tokens = min(max(_TILE_VALUES // next_power_of_2(dim), 1), 128)
    _rope(
        (ceil_div(outers * inners, tokens), ceil_div(heads, _PROGRAM_HEADS)),
        packed, q, k, v, *q.stride(), *kv_strides,
        q_angles, k_angles, sines, q_rows, k_rows, starts, cu_seqlens, sequences, cp_size, cp_rank,
        outers, inners, heads, groups, *cast, 0 if cast.spans is None else cast.spans.shape[0],
        dim, grouped, adjacent, sequence_dim, q_width, k_width, tokens, pack, transpose,
    )  # fmt: skip


def encode(
    rotation: Rotation, codes: Codes, which: int, spans: torch.Tensor | None, rule: Rule,
    scaling: Scaling, measured: torch.Tensor | None, amax: torch.Tensor | None, writes: bool,
) -> None:  # fmt: skip
    """As `fp8_casts.encode`, for heads yet to be rotated. With groups it makes all three."""
    qkv, layout = rotation[:2]
    seen = rule._replace(sequence_first=True) if rule.packed else rule  # a column of tokens
    targets = [heads_third(each, seen) for each in (codes[:3] if layout.groups else [codes[which]])]
    cast = Cast(
        codes.scales[which] if writes else None, scaling.given,
        None if measured is None else measured[which], amax if writes else None,
        None if spans is None else spans.contiguous()[:, 2 * which :], codes.k.shape[1],
        None if rule.packed else int(rule.sequence_first), scaling.epsilon,
    )  # fmt: skip
    k, v = targets[1:] or (None, None)
    move(qkv, targets[0], k, v, layout, *rotation[2:], False, False, cast)
