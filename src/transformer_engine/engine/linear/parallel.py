"""Tensor and sequence parallelism: the linear stage with its collectives.

A matrix that is split along the sequence is encoded first and gathered after, so that ranks
exchange one byte for each element, or half of one. The result is what encoding it whole gives.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...kernels.cast import cast
from ...kernels.cast.formats import BLOCKS, PER_TENSOR, CastSpec, Encoded, Operand, ScaleRef
from ...kernels.gemm.cublas import results_may_be_kept
from ...kernels.gemm.gemm import gemm
from ...kernels.gemm.product import Product
from ..distributed import collectives
from ..quantization.module_inputs import ModuleInputs
from ..quantization.unwrapped import Unwrapped
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Setup
from .linear import Linear, LinearSetup, Saved, SavedOperand, frozen_scale


@dataclass(frozen=True)
class ParallelLinear(Linear):
    """One rank's share of a linear layer."""

    mode: str = "column"  # or "row"
    size: int = 1
    sequence: bool = False  # activations outside the layer are split along their first dimension

    def prepare(self, setup: Setup) -> LinearSetup:
        own = super().prepare(setup)
        if not self.sequence:
            return own
        return own._replace(input=own.input.to_keep(), gradient=own.gradient.to_keep())  # to send

    def _whole(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of all ranks' shares of a sequence."""
        return (shape[0] * self.size, *shape[1:])

    def _start_reduction(
        self, module: ModuleInputs, y: Tensor, shape: Sequence[int], overlap: bool = False
    ) -> tuple[Tensor, Any]:
        y = y.clone() if results_may_be_kept() else y  # the sum and the bias are written over it
        start = collectives.start_scatter if self.sequence else collectives.start_sum
        y, work = start(y, module.group, self.size, overlap)
        return lazy.shaped(y, (shape[0] // self.size, *shape[1:]) if self.sequence else shape), work

    def output(
        self, module: ModuleInputs, product: Product, bias: Tensor | None, shape: Sequence[int]
    ) -> Value:
        if self.mode == "column":
            shape = self._whole(shape) if self.sequence else shape
            return super().output(module, product, bias, shape)
        y, _ = self._start_reduction(module, gemm(product), shape)
        return y if bias is None else y.add_(bias)

    def encode_input(
        self, setup: LinearSetup, module: ModuleInputs, x: Value
    ) -> tuple[Operand, SavedOperand | None]:
        """With a sequence to gather, it saves only this rank's share."""
        if self.sequence and len(x.shape) < 2:
            raise ValueError(
                f"sequence_parallel needs an input of two or more dimensions, got {[*x.shape]}"
            )
        if self.sequence and self.mode == "row":
            collectives.check_divides(x.shape[0], self.size)
        if self.mode == "row" or not self.sequence:
            return super().encode_input(setup, module, x)
        scheme, spec, saved = setup.input.scheme, setup.input, None
        scale_ref = _agreed(module, module.scale_ref("input", self.gemm))
        if scheme.scaling in PER_TENSOR and not setup.input_again:
            own = self._encode_share(module, x, CastSpec(scheme), scale_ref).row
            assert own is not None
            return self.gather_input(module, own), SavedOperand(rows=own) if setup.wgrad else None

        x, kept = lazy.savable(x, setup.compiled)
        if setup.compiled or not _joins(x, spec):
            spec = CastSpec(scheme)
        if setup.policy.calibrating and scale_ref.amax is not None:
            cast.raise_amax(x, scale_ref.amax)
        if setup.wgrad and not spec.col:
            saved = SavedOperand(None, (kept,), frozen_scale(scheme, scale_ref, x))
        if not _joins(x, spec):
            row = cast.cast(self._gathered(module, x), spec, scale_ref).row
            assert row is not None
            return row, saved
        row, col, _ = self._encode_share(module, x, spec, scale_ref)
        assert row is not None
        return self.gather_input(module, row), saved if col is None else SavedOperand(col)

    def gather_input(self, module: ModuleInputs, own: Operand) -> Operand:
        """The forward GEMM's left operand, from this rank's rows of it."""
        return self._start_gather(module, own)()

    def gradients(
        self, setup: LinearSetup, module: ModuleInputs, saved: Saved, dy: Value
    ) -> Backward:
        if self.mode == "column":
            return self._column_gradients(setup, module, saved, dy)
        if not self.sequence:
            return super().gradients(setup, module, saved, dy)
        row, col, sums = self._whole_gradient(setup.gradient, module, lazy.matrix(dy))
        grads, delayed = self.parameter_gradients(setup, module, saved.x, col, sums, dy.dtype)
        dx = self.input_gradient(setup, saved.weight, row, self._whole(dy.shape), dy.dtype)
        return Backward((dx, *grads), delayed)

    def _column_gradients(
        self, setup: LinearSetup, module: ModuleInputs, saved: Saved, dy: Value
    ) -> Backward:
        """The input's gather overlaps one GEMM, and its gradient's reduction the other."""
        x, dx, work = saved.x, None, None
        columns = self._start_columns(setup, module, x) if self.sequence and x else None
        row, col, sums = lazy.encode(dy, setup.gradient, module.scale_ref("grad_output", self.gemm))
        if share := self.input_gradient(setup, saved.weight, row, dy.shape, dy.dtype):
            dx, work = self._start_reduction(module, share.matrix(), share.shape, True)
        x = x if columns is None else SavedOperand(columns())
        grads, delayed = self.parameter_gradients(setup, module, x, col, sums, dy.dtype)
        collectives.wait(work)
        return Backward((dx, *grads), delayed)

    def _start_columns(
        self, setup: LinearSetup, module: ModuleInputs, x: SavedOperand
    ) -> Callable[[], Operand]:
        """Start to gather the input that `encode_input` saved, for the weight's gradient."""
        if x.columns:
            return self._start_gather(module, x.columns, columns=True)
        if x.rows:
            rows = self._start_gather(module, x.rows)
            return lambda: cast.transposed(rows(), self.in_features)
        own = lazy.matrix(x.originals[0])
        whole, work = collectives.start_gather(own, module.group, self.size, True)

        def encoded() -> Operand:
            collectives.wait(work)
            return self.input_columns(setup, x._replace(originals=(whole,)))

        return encoded

    def _whole_gradient(self, spec: CastSpec, module: ModuleInputs, dy: Tensor) -> Encoded:
        """All ranks' gradients of the output, with the sums of this rank's share."""
        scale_ref = _agreed(module, module.scale_ref("grad_output", self.gemm))
        if not (spec.row or spec.col):
            return Encoded(None, None, cast.column_sums(dy))
        if spec.scheme.scaling == "none" or not _joins(dy, spec):
            whole = self._gathered(module, dy)
            row, col, _ = cast.cast(whole, spec._replace(sums=False), scale_ref)
            sums = cast.column_sums(dy) if spec.sums else None
            return Encoded(row if spec.row else None, col, sums)
        if spec.scheme.scaling in PER_TENSOR:
            only_rows = spec._replace(row=True, col=False)
            own, _, sums = self._encode_share(module, dy, only_rows, scale_ref)
            assert own is not None
            row = self._start_gather(module, own)()
            col = cast.transposed(row, dy.shape[1]) if spec.col else None
            return Encoded(row if spec.row else None, col, sums)
        row, col, sums = self._encode_share(module, dy, spec, scale_ref)
        rows = row and self._start_gather(module, row)
        columns = col and self._start_gather(module, col, columns=True)
        return Encoded(rows() if rows else None, columns() if columns else None, sums)

    def _gathered(self, module: ModuleInputs, x: Tensor) -> Tensor:
        return collectives.start_gather(x, module.group, self.size)[0]

    def _encode_share(
        self, module: ModuleInputs, x: Value, spec: CastSpec, scale_ref: ScaleRef
    ) -> Encoded:
        """Encode this rank's rows with any overall scale that the other ranks use too."""
        reduce = functools.partial(collectives.reduce, op=dist.ReduceOp.MAX, group=module.group)
        x = x.matrix() if isinstance(x, Unwrapped) else x  # its scale is this rank's own
        return lazy.encode(x, spec, scale_ref._replace(reduce=reduce))

    def _start_gather(
        self, module: ModuleInputs, own: Operand, columns: bool = False
    ) -> Callable[[], Operand]:
        """Start to gather an operand's rows, or its `columns`. The result waits for them."""
        blocks = own.scheme.scaling in BLOCKS
        started = [
            collectives.start_gather(each, module.group, self.size, True)
            for each in (own.data, own.scale if blocks else None)
            if each is not None
        ]

        def finish() -> Operand:
            collectives.wait(*(work for _, work in started))
            data, *scales = (_side_by_side(t, self.size) if columns else t for t, _ in started)
            scale = scales[0] if blocks else own.scale
            if own.scheme.scaling == "block":  # stored column by column
                scale = scales[0].new_empty_strided(scales[0].shape, (1, data.shape[0]))
                scale.copy_(scales[0])
            return own._replace(data=data, scale=scale)

        return finish


def _agreed(module: ModuleInputs, scale_ref: ScaleRef) -> ScaleRef:
    """A delayed scale that suits every rank's share, even if their amaxes are not reduced."""
    if scale_ref.scale is None or module.shares_scales:
        return scale_ref
    collectives.reduce(least := scale_ref.scale.clone(), dist.ReduceOp.MIN, module.group)
    return scale_ref._replace(scale=least)


def _joins(x: Tensor, spec: CastSpec) -> bool:
    """Whether no block of the whole matrix would lie across two ranks' shares."""
    height, width = BLOCKS.get(spec.scheme.scaling, (1, 1))
    return x.shape[0] % (width if spec.col else height) == 0


def _side_by_side(stacked: Tensor, count: int) -> Tensor:
    """`count` matrices that are one below the other, as one beside the other."""
    rows, cols = stacked.shape[0] // count, stacked.shape[1]
    out = stacked.new_empty((rows, count * cols))
    source = collectives.as_sendable(stacked).view(count, rows, cols).transpose(0, 1)
    collectives.as_sendable(out).view(rows, count, cols).copy_(source)
    return out
