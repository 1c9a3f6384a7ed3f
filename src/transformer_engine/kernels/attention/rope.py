"""Rotary position embeddings, alone or fused with the split of a QKV projection.

Heads are [A, B, n, d], with the sequence along A or B. Angles are fp32 [rows, 1, 1, r], one for
each of the first r channels, with r even and at most d. The other channels pass through.
"""

from typing import NamedTuple

import torch

from ..cast.formats import Operand, ScaleRef
from ..launch import backend
from . import gpu

Heads = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class QKVLayout(NamedTuple):
    """How a projection's output holds queries, keys and values."""

    heads: int
    groups: int
    head_dim: int
    interleaved_weights: bool  # each group's queries, key and value; else all Q, all K, all V
    interleaved_pairs: bool  # channel 2i turns with 2i + 1; else i with i + r/2
    sequence_dim: int  # 0 for sbhd, 1 for bshd


class Positions(NamedTuple):
    """Which row of the angles each token takes. By default, its index in its sequence.

    Tokens outside all sequences are padding, and take row 0. A token that has no row becomes NaN,
    and so do some or all tokens if `cu_seqlens` do not divide them up. Without `starts`, such a
    token's gradient is left as it is: it may pad a sequence, and its zeros must stay zeros.
    """

    starts: torch.Tensor | None = None  # contiguous; added to each sequence's positions
    cu_seqlens: torch.Tensor | None = None  # contiguous; sequences are packed along A, and B is 1
    cp_size: int = 1  # a rank holds chunks `cp_rank` and `-1 - cp_rank` of `2 * cp_size`
    cp_rank: int = 0


_IN_ORDER = Positions()


class CosSin(NamedTuple):
    """In place of angles: their cosines and sines, which may be scaled, as [rows, r].

    Token n of the flattened [A, B] takes row n % rows. Channel i turns with i + r/2.
    """

    cos: torch.Tensor
    sin: torch.Tensor


Angles = torch.Tensor | CosSin


class Rotation(NamedTuple):
    """The arguments of `split_qkv`, for a cast to read. With no groups, `qkv` has only one kind."""

    qkv: torch.Tensor
    layout: QKVLayout
    q_angles: Angles | None
    k_angles: Angles | None
    positions: Positions = _IN_ORDER


def are_valid(cu_seqlens: torch.Tensor, tokens: int, cp_size: int) -> torch.Tensor:
    """Whether the offsets rise within all ranks' tokens, and let the ranks split each sequence."""
    begin, end = cu_seqlens[:-1], cu_seqlens[1:]
    is_valid = (begin >= 0) & (begin <= end) & (end <= tokens * cp_size)
    if cp_size > 1:
        is_valid = is_valid & ((end - begin) % (2 * cp_size) == 0)
    return is_valid.all()


def rows_of(x: torch.Tensor, sequence_dim: int, positions: Positions) -> torch.Tensor:
    """Each token's position, to broadcast against [A, B]. Tokens outside all sequences get 0.

    With bad `cu_seqlens`, all get -1.
    """
    starts, cu_seqlens, cp_size, cp_rank = positions
    step = torch.arange(x.shape[sequence_dim], device=x.device)
    length: int | torch.Tensor = x.shape[sequence_dim]
    if cu_seqlens is not None:
        bounds = cu_seqlens.long() // cp_size
        sequence = torch.searchsorted(bounds[1:-1].clone(), step, right=True)
        step, length = step - bounds[sequence], bounds.diff()[sequence]
    chunk = length // 2
    rows = (step + chunk * torch.where(step < chunk, cp_rank, 2 * cp_size - 2 - cp_rank))[:, None]
    if starts is not None:
        rows = rows + (starts if cu_seqlens is None else starts[sequence, None])
    rows = rows * ((step >= 0) & (step < length))[:, None]
    if cu_seqlens is not None:
        rows = rows.where(are_valid(cu_seqlens, x.shape[sequence_dim], cp_size), -1)
    return rows.T if sequence_dim else rows


def _by_table(x: torch.Tensor, table: CosSin, transpose: bool) -> torch.Tensor:
    rows, width = table.cos.shape
    turning = x[..., :width].float().reshape(-1, rows, x.shape[2], 2, width // 2)
    cos, sin = (each.float().reshape(rows, 1, 2, -1) for each in table)
    sin = sin * torch.arange(-1, 2, 2, device=x.device)[:, None]
    turned = turning * cos + turning.flip(-2) * (sin.flip(-2) if transpose else sin)
    return x.slice_scatter(turned.reshape(*x.shape[:3], width).to(x.dtype), dim=-1, end=width)


def reference(
    x: torch.Tensor,
    angles: Angles | None,
    interleaved: bool,
    sequence_dim: int,
    positions: Positions = _IN_ORDER,
    transpose: bool = False,
    fused: bool = True,
) -> torch.Tensor:
    """`rotate` in differentiable PyTorch. Unless `fused`, every step rounds to x's dtype."""
    if angles is None:
        return x
    if isinstance(angles, CosSin):
        return _by_table(x, angles, transpose)
    count, width = angles.shape[0], angles.shape[3]
    if positions.starts is None and positions.cu_seqlens is None and positions.cp_size == 1:
        angles = angles[: x.shape[sequence_dim]].transpose(0, sequence_dim)
    else:
        rows = rows_of(x, sequence_dim, positions)
        missing = 0 if transpose and positions.starts is None else torch.nan
        table = torch.nn.functional.pad(angles[:, 0], (0, 0, 0, 0, 0, 1), value=missing)
        angles = table[rows.clamp(-1, count)]

    dtype = torch.promote_types(x.dtype, torch.float32) if fused else x.dtype
    shape, axis = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    pairs = x[..., :width].to(dtype).unflatten(-1, shape)
    turns = angles.to(torch.promote_types(angles.dtype, dtype)).unflatten(-1, shape)
    signs = torch.arange(-1, 2, 2, device=x.device).view((2,) if interleaved else (2, 1))
    cos, sin = turns.cos().to(dtype), (turns.sin() * signs).to(dtype)
    turned = pairs * cos + pairs.flip(axis) * (sin.flip(axis) if transpose else sin)
    turned = turned.flatten(-2).to(x.dtype)
    if width == x.shape[-1]:
        return turned
    return x.slice_scatter(turned, dim=-1, end=width)


def rotate(
    x: torch.Tensor,
    angles: Angles,
    interleaved: bool,
    sequence_dim: int,
    positions: Positions = _IN_ORDER,
    transpose: bool = False,
) -> torch.Tensor:
    """Rotate heads of any strides in fp32, into a new tensor. `transpose` gives the gradient."""
    out = x.new_empty(x.shape)
    if backend.kernel_reads(x):
        layout = QKVLayout(x.shape[2], 0, x.shape[3], False, interleaved, sequence_dim)
        gpu.rope.move(out, x, None, None, layout, angles, None, positions, True, transpose)
    else:
        out.copy_(reference(x, angles, interleaved, sequence_dim, positions, transpose))
    return out


def empty_heads(qkv: torch.Tensor, layout: QKVLayout) -> Heads:
    """Allocate the results of `split_qkv`."""
    a, b, _ = qkv.shape
    heads, groups, dim = layout[:3]
    return (
        qkv.new_empty((a, b, heads, dim)),
        qkv.new_empty((a, b, groups, dim)),
        qkv.new_empty((a, b, groups, dim)),
    )


def empty_qkv(q: torch.Tensor, layout: QKVLayout) -> torch.Tensor:
    """Allocate the result of `merge_qkv`."""
    a, b, _, _ = q.shape
    return q.new_empty((a, b, (layout.heads + 2 * layout.groups) * layout.head_dim))


def views_of(qkv: torch.Tensor, layout: QKVLayout) -> tuple[torch.Tensor, ...]:
    """Q, K and V within `qkv`, each [A, B, runs, heads in a run, d]."""
    runs = layout.groups if layout.interleaved_weights else 1
    sizes = [n // runs for n in (layout.heads, layout.groups, layout.groups)]
    return qkv.unflatten(2, (runs, sum(sizes), layout.head_dim)).split(sizes, 3)


def split_qkv(
    qkv: torch.Tensor,
    layout: QKVLayout,
    q_angles: Angles | None,
    k_angles: Angles | None,
    positions: Positions = _IN_ORDER,
) -> Heads:
    """Split a contiguous [A, B, (heads + 2 * groups) * d] into new tensors, rotating q and k.

    Angles of None rotate nothing. Passing one tensor for both saves computing its sines twice.
    """
    parts = empty_heads(qkv, layout)
    if backend.kernel_reads(qkv):
        gpu.rope.move(qkv, *parts, layout, q_angles, k_angles, positions, False, False)
    elif not qkv.is_meta:
        form = layout.interleaved_pairs, layout.sequence_dim, positions
        for part, view, angles in zip(parts, views_of(qkv, layout), (q_angles, k_angles, None)):
            part.copy_(reference(view.flatten(2, 3), angles, *form))
    return parts


def merge_qkv(
    dq: torch.Tensor,
    dk: torch.Tensor,
    dv: torch.Tensor,
    layout: QKVLayout,
    q_angles: Angles | None,
    k_angles: Angles | None,
    positions: Positions = _IN_ORDER,
) -> torch.Tensor:
    """The gradient of `split_qkv`, from those of its results, which may have any strides."""
    dqkv = empty_qkv(dq, layout)
    if backend.kernel_reads(dq, dk, dv):
        gpu.rope.move(dqkv, dq, dk, dv, layout, q_angles, k_angles, positions, True, True)
    elif not dq.is_meta:
        form = layout.interleaved_pairs, layout.sequence_dim, positions
        for part, view, angles in zip(
            (dq, dk, dv), views_of(dqkv, layout), (q_angles, k_angles, None)
        ):
            view.copy_(reference(part, angles, *form, transpose=True).reshape(view.shape))
    return dqkv


def encode_merged(
    grads: Heads,
    layout: QKVLayout,
    q_angles: Angles | None,
    k_angles: Angles | None,
    positions: Positions,
    row: Operand,
    scale_ref: ScaleRef,
) -> None:
    """Cast `merge_qkv`'s result to `row` as it is made, on a GPU and under a given scale."""
    cast = gpu.rope.Cast(row.scale, scale_ref.scale, amax=scale_ref.amax)
    gpu.rope.move(row.data, *grads, layout, q_angles, k_angles, positions, True, True, cast)
