"""Differentiable moves of tokens to their experts and back. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...kernels.moe.permute import (
    combine_rows,
    gather_rows,
    gather_values,
    inverse_map,
    resize_chunks,
    slot_dots,
    spread_rows,
)
from .quantized_rows import can_move_rows, select_rows


class Spread(torch.autograd.Function):
    """Token order to expert order. Returns the rows, and the moved `probs` if there are any."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor | None, row_map: Tensor, length: int, is_padded: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(row_map)
        if can_move_rows(x):
            inverse, owners = inverse_map(row_map, length)
            rows = select_rows(x, inverse)
            return (rows,) if probs is None else (rows, gather_values(probs, inverse, owners))
        spread = gather_rows if is_padded else spread_rows
        return tuple(spread(x, row_map, length, None, probs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, dprobs: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (row_map,) = ctx.saved_tensors
        dx, dprobs = (*combine_rows(grad, row_map, None, dprobs), None)[:2]
        return dx, dprobs, None, None, None


class Combine(torch.autograd.Function):
    """Expert order to token order. Returns the tokens, and the moved `probs` if there are any."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probs: Tensor | None,
        row_map: Tensor,
        weights: Tensor | None,
        is_padded: bool,
    ) -> tuple[Tensor, ...]:
        ctx.length, ctx.is_padded = x.shape[0], is_padded
        ctx.save_for_backward(row_map, weights, x if ctx.needs_input_grad[3] else None)
        if can_move_rows(x):  # only where nothing is summed, as when chunks are sorted
            assert weights is None and row_map.shape[1] == 1
            moved = [] if probs is None else combine_rows(probs[:, None], row_map, None, None)
            return select_rows(x, row_map), *moved
        return tuple(combine_rows(x, row_map, weights, probs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, dprobs: Tensor | None = None) -> tuple[Tensor | None, ...]:
        row_map, weights, x = ctx.saved_tensors
        spread = gather_rows if ctx.is_padded else spread_rows
        dx, dprobs = (*spread(grad, row_map, ctx.length, weights, dprobs), None)[:2]
        dweights = None if x is None else slot_dots(grad, x, row_map, weights.dtype)
        return dx, dprobs, None, dweights, None


class Resize(torch.autograd.Function):
    """Lengthens chunks of rows with zeros, or cuts them short."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, old: list[int], new: list[int]) -> Tensor:
        ctx.sizes = new, old
        return resize_chunks(x, old, new)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Resize.apply(grad, *ctx.sizes), None, None
