"""The stages around the experts' GEMMs, from the router's logits to the sum over top-k.

The router's weight multiplies each row's activation, not its output. So its gradient follows from
what the activation saves anyway, and no output of an expert is kept for the backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.cast import cast
from ...kernels.cast.activation import Activation
from ...kernels.cast.cast import Prologue
from ...kernels.cast.formats import HIGH_PRECISION, Operand
from ...kernels.gemm.gemm import gemm
from ...kernels.gemm.product import Product
from ...kernels.moe.permute import combine_rows
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, Stage, check_parameter


class Operands(NamedTuple):
    x: Tensor
    weights: Tensor


def _times(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b.T, in high precision."""
    out = a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
    return gemm(Product(Operand(HIGH_PRECISION, a), Operand(HIGH_PRECISION, b), dtype), None, out)


@dataclass(frozen=True)
class RouterLogits(Stage):
    """x @ weight.T, never quantized, and summed into float32: rounded logits would often tie."""

    name: str
    shape: tuple[int, int]

    def check(
        self, tensors: Sequence[Any], device: torch.device, dtype: torch.dtype | None
    ) -> None:
        check_parameter(self.name, tensors[0], self.shape, device, dtype)

    def forward(self, setup: Setup, module: None, x: Value, weight: Value) -> Forward:
        x, weight = lazy.tensor(x), lazy.tensor(weight)
        return Forward((_times(x, weight.to(x.dtype), torch.float32),), Operands(x, weight))

    def backward(self, setup: Setup, module: None, saved: Operands, dy: Value) -> Backward:
        x, weight = saved
        dy = lazy.tensor(dy).to(x.dtype)
        dx = _times(dy, weight.to(x.dtype).t(), x.dtype) if setup.needs[0] else None
        return Backward((dx, _times(dy.t(), x.t(), x.dtype) if setup.needs[1] else None))


def _gathered(x: Value, index: Tensor) -> Value:
    shape = index.shape[0], x.shape[1]
    return lazy.Computed(shape, x.dtype, lazy.tensor(x), Prologue(tokens=index))


def _summed(rows: Value, row_map: Tensor) -> Tensor:
    return combine_rows(lazy.tensor(rows), row_map, None, None)[0]


@dataclass(frozen=True)
class Dispatch(Stage):
    """Copies each token to its rows. Takes a matrix, and a `Sorted`'s `tokens` and `row_map`."""

    def forward(
        self, setup: Setup, module: None, x: Value, tokens: Tensor, row_map: Tensor
    ) -> Forward:
        return Forward((_gathered(x, tokens),), row_map)

    def backward(self, setup: Setup, module: None, row_map: Tensor, dy: Value) -> Backward:
        return Backward((_summed(dy, row_map),))


@dataclass(frozen=True)
class Combine(Stage):
    """The transpose of `Dispatch`: sums each token's rows in float32, in the order of its slots."""

    def forward(
        self, setup: Setup, module: None, rows: Value, tokens: Tensor, row_map: Tensor
    ) -> Forward:
        return Forward((_summed(rows, row_map),), tokens)

    def backward(self, setup: Setup, module: None, tokens: Tensor, dy: Value) -> Backward:
        return Backward((_gathered(dy, tokens),))


@dataclass(frozen=True)
class SortWeights(Stage):
    """The router's [tokens, top-k] weights as a column, by a `Sorted`'s `slots` and `row_map`."""

    def forward(
        self, setup: Setup, module: None, weights: Value, slots: Tensor, row_map: Tensor
    ) -> Forward:
        column = lazy.tensor(weights).reshape(slots.shape[0], 1)
        return Forward((cast.compute(column, Prologue(tokens=slots)),), row_map)

    def backward(self, setup: Setup, module: None, row_map: Tensor, dy: Value) -> Backward:
        rows = row_map[:-1]
        column = cast.compute(lazy.tensor(dy), Prologue(tokens=rows.flatten()))
        return Backward((column.view(rows.shape),))


@dataclass(frozen=True)
class ScaledActivation(Stage):
    """An activation, times a column with one weight for each row.

    The weights' gradient is written along with that of x. So in a chain, the stage that makes the
    weights must come before the one that makes x.
    """

    function: Activation
    same_groups: bool = False  # the experts before and after it have the same rows

    def forward(self, setup: Setup, module: None, x: Value, weights: Value) -> Forward:
        weights = lazy.tensor(weights)
        prologue = Prologue("activation", None, self.function, weights=weights.contiguous()[:, 0])
        if self.same_groups and isinstance(x, lazy.LazyGroupedGemm):
            (product,) = x.take()
            shape = lazy.with_width(x.shape, prologue.width(z := product.new_result()))
            fused = lazy.ExpertsActivated(shape, x.dtype, z, prologue, product)
            return Forward((fused,), Operands(z, weights))
        z, kept = lazy.savable(x, setup.compiled)
        y = lazy.Computed(lazy.with_width(x.shape, prologue.width(z)), x.dtype, z, prologue)
        return Forward((y,), Operands(kept, weights))

    def backward(self, setup: Setup, module: None, saved: Operands, dy: Value) -> Backward:
        z, weights = saved
        dweights = weights.new_empty(weights.shape) if setup.needs[1] else None
        prologue = Prologue(
            "gradient", None, self.function, lazy.matrix(dy), None, weights.contiguous()[:, 0],
            None if dweights is None else dweights[:, 0],
        )  # fmt: skip
        shape = lazy.with_width(dy.shape, z.shape[-1])
        return Backward((lazy.Computed(shape, dy.dtype, z, prologue), dweights))


@dataclass(frozen=True)
class Deinterleave(Stage):
    """From alternating blocks of `size` gates and `size` linear units, to all the gates first."""

    size: int

    def _swapped(self, x: Value, outer: int, inner: int) -> Tensor:
        rows = lazy.matrix(x)
        out = rows.new_empty(x.shape)
        blocks = rows.reshape(rows.shape[0], outer, inner, self.size).transpose(1, 2)
        out.view(blocks.shape).copy_(blocks)
        return out

    def forward(self, setup: Setup, module: None, x: Value) -> Forward:
        return Forward((self._swapped(x, x.shape[-1] // (2 * self.size), 2),))

    def backward(self, setup: Setup, module: None, saved: None, dy: Value) -> Backward:
        return Backward((self._swapped(dy, 2, dy.shape[-1] // (2 * self.size)),))
