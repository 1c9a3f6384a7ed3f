"""What passes between stages: a tensor, or one that is not computed yet.

A stage that hands on a `Lazy` lets the next one say in what format to write it. That is all the
fusion there is. A `Lazy` is written once, and lets go of its inputs when it is.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_private as private
from ...kernels.cast import cast, norm
from ...kernels.cast import grouped as grouped_casts
from ...kernels.cast.cast import Prologue
from ...kernels.cast.formats import CastSpec, Encoded, Operand, ScaleRef
from ...kernels.gemm import fused, grouped
from ...kernels.gemm.gemm import gemm
from ...kernels.launch.tables import Groups
from ...kernels.pointwise import pointwise
from ..quantization.unwrapped import Unwrapped


class Source(NamedTuple):
    """A value as the tensors that it is made from, for a backward pass to compute it again."""

    x: Tensor
    prologue: Prologue


class Lazy:
    """A tensor of `shape` and `dtype` that is yet to be computed from `inputs`."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, *inputs: Any) -> None:
        self.shape, self.dtype, self.inputs = shape, dtype, inputs

    def take(self) -> tuple[Any, ...]:
        inputs, self.inputs = self.inputs, ()
        return inputs

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        """Write it in high precision, plus `addend`, with all but its last dimension flattened."""
        raise NotImplementedError

    def tensor(self) -> Tensor:
        return shaped(self.matrix(), self.shape)

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        return cast.cast(self.matrix(), spec, scale_ref)

    def encode_groups(self, groups: Groups, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        """Encode each expert's rows by themselves."""
        return grouped_casts.cast(self.matrix(), groups, spec, scale_ref)

    def source(self) -> Source | None:
        """Its source, if that is saved anyway, or is the smaller one to save."""
        return None


Value = Tensor | Lazy | Unwrapped


def matrix(value: Value) -> Tensor:
    """The value with all but its last dimension flattened."""
    if not isinstance(value, Tensor):
        return value.matrix()
    if value.dim() == 2:
        return value
    return value.reshape(math.prod(value.shape[:-1]), value.shape[-1])


def shaped(new: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor in another shape. Autograd would let no caller change a true view in place."""
    return new if new.dim() == len(shape) else private.unsafe_view(new, shape)


def tensor(value: Value, addend: Tensor | None = None) -> Tensor:
    """The value in high precision, plus `addend`."""
    if isinstance(value, Tensor):
        return value if addend is None else pointwise.add(value, addend)
    if addend is None and isinstance(value, Lazy):
        return value.tensor()
    return shaped(value.matrix(None if addend is None else matrix(addend)), value.shape)


def savable(value: Value, compiled: bool) -> tuple[Tensor, Tensor]:
    """The value's matrix, and what to save of it: the tensor itself, unless that is a copy."""
    x = tensor(value)
    rows = matrix(x)
    return rows, x if compiled or x.is_contiguous() else rows


def encode(value: Value, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
    if isinstance(value, Tensor):
        return cast.cast(matrix(value), spec, scale_ref)
    return value.encode(spec, scale_ref)


def encode_groups(value: Value, groups: Groups, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
    if isinstance(value, Lazy):
        return value.encode_groups(groups, spec, scale_ref)
    return grouped_casts.cast(matrix(value), groups, spec, scale_ref)


def source_of(value: Value) -> Source | None:
    return value.source() if isinstance(value, Lazy) else None


def with_width(shape: Sequence[int], width: int) -> tuple[int, ...]:
    return (*shape[:-1], width)


class EncodesRows(Lazy):
    """Its GPU kernel can cast the rows that it makes, under a scale that is known beforehand.

    The columns are then a transpose of those bytes, which is half as much to read.
    """

    def like(self) -> Tensor | None:
        """A tensor on its device, if its kernel will run."""
        raise NotImplementedError

    def encode_rows(self, row: Operand, scale_ref: ScaleRef) -> None:
        raise NotImplementedError

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        scheme, rows, cols = spec.scheme, math.prod(self.shape[:-1]), self.shape[-1]
        is_known = scheme.scaling == "given" and scheme.inf_to_nan and scale_ref.seed is None
        if not is_known or spec.sums or cols % 16 or not rows or (like := self.like()) is None:
            return super().encode(spec, scale_ref)
        row = cast.per_tensor(CastSpec(scheme), rows, cols, like).row
        assert row is not None
        del like
        self.encode_rows(row, scale_ref)
        return Encoded(row if spec.row else None, cast.transposed(row, cols) if spec.col else None)


class LazyGemm(Lazy):
    """Of a `Product`: a GEMM, which can take what follows as its epilogue."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        return gemm(self.take()[0], addend)


class LazyGroupedGemm(Lazy):
    """Of a `GroupedProduct`, whose epilogue can take an activation."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        return tensor(grouped.gemm_rows(self.take()[0]), addend)


class Normalized(Lazy):
    """Of x and a `Norm`."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        x, settings = self.take()
        y = (x := matrix(x)).new_empty(x.shape)
        norm.measure(x, settings, y)
        return tensor(y, addend)

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        if spec.scheme.scaling == "none":
            return super().encode(spec, scale_ref)
        x, settings = self.take()
        return cast.normalized(matrix(x), settings, spec, scale_ref)

    def source(self) -> Source:
        return Source(self.inputs[0], Prologue("norm", self.inputs[1]))


class InDtype(Lazy):
    """Of a value in another dtype. A quantizing cast reads that value itself."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        return tensor(matrix(self.take()[0]).to(self.dtype), addend)

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        if spec.scheme.scaling == "none":
            return super().encode(spec, scale_ref)
        return encode(self.take()[0], spec, scale_ref)


class NormGradient(Lazy):
    """Of x, dy, a `Norm`, and the gradients of gamma and beta, which it also writes."""

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        x, dy, settings, dgamma, dbeta = self.take()
        return norm.backward(x, dy, settings, dgamma, dbeta, addend)


class _Elementwise(Lazy):
    def matrix(self, addend: Tensor | None = None) -> Tensor:
        row = self.encode(cast.PLAIN, ScaleRef()).row
        assert row is not None
        return tensor(row.data, addend)


class Computed(_Elementwise):
    """Of x and a `Prologue` for experts: a gather, or a scaled activation or its gradient."""

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        x, prologue = self.take()
        return cast.cast(matrix(x), spec, scale_ref, prologue)

    def encode_groups(self, groups: Groups, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        x, prologue = self.take()
        return grouped_casts.cast(matrix(x), groups, spec, scale_ref, prologue)

    def source(self) -> Source | None:
        return None if self.inputs[1].tokens is None else Source(*self.inputs)


class ExpertsActivated(_Elementwise):
    """Of z, a scaled activation's `Prologue`, and the grouped product yet to be written to z.

    Whoever encodes it in groups must use the product's.
    """

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        z, prologue, product = self.take()
        return cast.cast(grouped.gemm_rows(product, z), spec, scale_ref, prologue)

    def encode_groups(self, groups: Groups, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        z, prologue, product = self.take()
        return grouped.gemm_activation(product, z, prologue, spec, scale_ref)


class Activated(_Elementwise):
    """Of z, an activation, and a product that has yet to be written to z, or None."""

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        z, activation, product = self.take()
        if product is None:
            return cast.cast(z, spec, scale_ref, Prologue("activation", None, activation))
        return fused.gemm_activation(product, z, activation, spec, scale_ref)

    def source(self) -> Source:
        return Source(self.inputs[0], Prologue("activation", None, self.inputs[1]))


class ActivationGradient(_Elementwise):
    """Of z, an activation, and the gradient of its output."""

    def encode(self, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        z, activation, dy = self.take()
        if isinstance(dy, LazyGemm):
            return fused.gemm_activation_gradient(dy.take()[0], z, activation, spec, scale_ref)
        return cast.cast(z, spec, scale_ref, Prologue("gradient", None, activation, matrix(dy)))
