"""The stages between a projection and attention: they split heads, and rotate queries and keys.

Packed tokens have no batch dimension. The kernels see them as a batch of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.attention import rope
from ...kernels.attention.rope import Angles, CosSin, Positions, QKVLayout, Rotation
from ...kernels.cast.formats import Operand, ScaleRef
from ...kernels.launch.backend import fp8_chip_of, kernel_reads
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, Stage, check_width


def _batched(x: Tensor, dims: int) -> Tensor:
    return x if x.dim() == dims else x.unsqueeze(1)


def _positions(cu_seqlens: Tensor | None) -> Positions:
    return Positions(None, None if cu_seqlens is None else cu_seqlens.contiguous())


def _table(cos: Tensor, sin: Tensor) -> CosSin:
    return CosSin(lazy.matrix(cos), lazy.matrix(sin))


def _can_cast(*tensors: Tensor) -> bool:
    return kernel_reads(*tensors) and fp8_chip_of(tensors[0]) is not None


class Rotated(lazy.Lazy):
    """Of heads that are yet to be rotated, so that FP8 attention can have them written in FP8.

    Its inputs are a tensor of its shape, a `Rotation`, which of that one's results it is, and a
    dict that those results share, in case one of them is wanted in high precision.
    """

    def tensor(self) -> Tensor:
        _, rotation, which, written = self.take()
        x, layout, angles, _, positions = rotation
        if not layout.groups:
            form = layout.interleaved_pairs, layout.sequence_dim, positions
            return lazy.shaped(rope.rotate(x, angles, *form), self.shape)
        if not written:
            written.update(enumerate(rope.split_qkv(*rotation)))
        return lazy.shaped(written.pop(which), self.shape)

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        return lazy.tensor(lazy.matrix(self.tensor()), addend)


def for_casts(values: Sequence[Value]) -> tuple[list[Tensor], dict[int, Rotation]]:
    """The `heads` and `rotations` that `fp8_codes.encode` takes, from q, k and v."""
    heads, rotations = [], {}
    sources = [each.inputs[1] if isinstance(each, Rotated) else None for each in values]
    is_joint = sources[0] is sources[1] is sources[2]
    for which, (value, rotation) in enumerate(zip(values, sources)):
        if isinstance(value, Rotated) and rotation and (is_joint or not rotation.layout.groups):
            like, rotations[which], *_ = value.take()
            heads.append(like)
        else:
            heads.append(lazy.tensor(value))
    return heads, rotations


class Merged(lazy.EncodesRows):
    """Of the gradients of q, k and v, and the other arguments of `rope.merge_qkv`."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        grads, *rest = self.take()
        return lazy.tensor(lazy.matrix(rope.merge_qkv(*grads, *rest)), addend)

    def like(self) -> Tensor | None:
        return self.inputs[0][0] if _can_cast(*self.inputs[0]) else None

    def encode_rows(self, row: Operand, scale_ref: ScaleRef) -> None:
        grads, layout, q_angles, k_angles, positions = self.take()
        rope.encode_merged(grads, layout, q_angles, k_angles, positions, row, scale_ref)


def _views(qkv: Tensor, layout: QKVLayout) -> Sequence[Tensor]:
    """Q, K and V, if they lie one after another."""
    counts = layout.heads, layout.groups, layout.groups
    return qkv.reshape(*qkv.shape[:-1], sum(counts), layout.head_dim).split(counts, -2)


@dataclass(frozen=True)
class SplitHeads(Stage):
    """Splits a QKV projection. It may take angles for queries and keys, and then `cu_seqlens`."""

    layout: tuple[Any, ...]  # the fields of a `QKVLayout`
    copies: bool  # give contiguous heads, even where views would do
    cos_sin: bool = False  # it takes each token's cosines and sines in place of the angles

    def _angles(self, first: Any, second: Any) -> tuple[Angles | None, Angles | None]:
        return (table := _table(first, second), table) if self.cos_sin else (first, second)

    def forward(self, setup: Setup, module: None, x: Any, *tensors: Any) -> Forward:
        heads, groups, size, interleaved, *_ = layout = QKVLayout(*self.layout)
        check_width("attention", (heads + 2 * groups) * size, x)
        qkv, tokens, tensors = lazy.tensor(x), x.shape[:-1], (*tensors, None, None, None)[:3]
        q_angles, k_angles, cu_seqlens = tensors
        if (
            self.copies
            or setup.compiled
            or q_angles is not None
            or (interleaved and heads > groups)
        ):
            qkv, angles = qkv.contiguous(), self._angles(q_angles, k_angles)
            rotation = Rotation(_batched(qkv, 3), layout, *angles, _positions(cu_seqlens))
            if setup.policy.attention and not self.copies and qkv.numel() and _can_cast(qkv):
                written: dict[int, Tensor] = {}
                views = enumerate(_views(qkv, layout))  # for their shapes, in any layout
                later = tuple(Rotated(t.shape, t.dtype, t, rotation, i, written) for i, t in views)
                return Forward(later, tensors)
            parts = rope.split_qkv(*rotation)
            return Forward(tuple(lazy.shaped(t, (*tokens, *t.shape[2:])) for t in parts), tensors)
        if interleaved:
            return Forward(qkv.reshape(*tokens, heads, 3, size).unbind(-2), tensors)
        return Forward(tuple(_views(qkv, layout)), tensors)

    def backward(self, setup: Setup, module: None, saved: Any, *grads: Value) -> Backward:
        q_angles, k_angles, cu_seqlens = saved
        parts = tuple(_batched(lazy.tensor(grad), 4) for grad in grads)
        heads, groups, size, *_ = layout = QKVLayout(*self.layout)
        shape = *grads[0].shape[:-2], (heads + 2 * groups) * size
        rest = layout, *self._angles(q_angles, k_angles), _positions(cu_seqlens)
        return Backward((Merged(shape, parts[0].dtype, parts, *rest),))


@dataclass(frozen=True)
class Rotate(Stage):
    """RoPE by itself. Takes heads and their angles, and then `cu_seqlens` if they are packed."""

    interleaved: bool
    sequence_dim: int
    cos_sin: bool = False  # it takes each token's cosines and sines in place of those two

    def _turned(self, x: Tensor, angles: Any, cu_seqlens: Any, back: bool, is_lazy: bool) -> Value:
        if self.cos_sin:
            angles, cu_seqlens = _table(angles, cu_seqlens), None
        heads, positions = _batched(x, 4), _positions(cu_seqlens)
        if heads.is_meta:
            return heads.new_empty(x.shape)
        if is_lazy and x.is_contiguous() and x.numel() and _can_cast(x):
            form = heads.shape[2], 0, heads.shape[3], False, self.interleaved, self.sequence_dim
            rotation = Rotation(heads, QKVLayout(*form), angles, None, positions)
            return Rotated(x.shape, x.dtype, x, rotation, 0, None)
        y = rope.rotate(heads, angles, self.interleaved, self.sequence_dim, positions, back)
        return lazy.shaped(y, x.shape)

    def forward(
        self, setup: Setup, module: None, x: Value, angles: Tensor, cu_seqlens: Tensor | None = None
    ) -> Forward:
        is_lazy = setup.policy.attention is not None
        y = self._turned(lazy.tensor(x), angles, cu_seqlens, False, is_lazy)
        return Forward((y,), (angles, cu_seqlens))

    def backward(self, setup: Setup, module: None, saved: Any, dy: Value) -> Backward:
        angles, cu_seqlens = saved
        return Backward((self._turned(lazy.tensor(dy), angles, cu_seqlens, True, False),))


@dataclass(frozen=True)
class CrossHeads(Stage):
    """Splits cross-attention's two projections: of the queries, and of the keys and values."""

    heads: int
    groups: int
    size: int
    interleaved: bool  # each group's key and value; or else all keys, and then all values

    def forward(self, setup: Setup, module: None, queries: Any, others: Any) -> Forward:
        check_width("attention", self.heads * self.size, queries)
        check_width("attention", 2 * self.groups * self.size, others)
        q = lazy.tensor(queries).unflatten(-1, (self.heads, self.size))
        pairs = (self.groups, 2) if self.interleaved else (2, self.groups)
        kv = lazy.tensor(others).unflatten(-1, (*pairs, self.size))
        parts = q, *kv.unbind(-2 if self.interleaved else -3)
        return Forward(tuple(t.new_empty(t.shape).copy_(t) if setup.compiled else t for t in parts))

    def backward(self, setup: Setup, module: None, saved: None, *grads: Value) -> Backward:
        dq, dk, dv = map(lazy.tensor, grads)
        dkv = torch.stack((dk, dv), dk.dim() - (1 if self.interleaved else 2))
        return Backward((dq.flatten(-2), dkv.flatten(-3)))
