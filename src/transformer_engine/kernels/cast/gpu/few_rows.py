"""Casts of a few rows with one scale, as in decoding. Their time is that of starting kernels.

So whatever makes the values also leaves an amax for each of its programs, in memory that needs no
zeroing first. One more kernel finds the scale and rounds.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import ceil_div
from ...launch.gpu import early
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..formats import LARGEST, Operand, ScaleRef
from . import scales
from .scales import FLOAT_MAX

COLS = tl.constexpr(2048)  # of one row, for each program
_AMAXES = tl.constexpr(512)  # that are read at once


@triton.jit
def hand_over(
    v: tl.tensor, y: tl.tensor, at: tl.tensor, mask: tl.tensor, amaxes: tl.tensor,
    given: tl.tensor, inverse: tl.tensor, TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile to `y`, with its amax for `encode`. It is zero outside `mask`.

    A `given` scale needs no second kernel: then `y` takes the bytes, and `amaxes` is its history's.
    """
    largest = scales.amax_of(v, None)
    if given is None:
        tl.store(amaxes + tl.program_id(0), largest)
    else:
        scale = tl.load(given)
        tl.store(inverse, scales.divide(1.0, scale), tl.program_id(0) == 0)
        if amaxes is not None:
            scales.record(amaxes, largest)
        v *= scales.nan_where_inf(scale, largest) if TO_NAN else scale
    tl.store(y + at, v, mask)


@triton.jit
def _piece(x: tl.tensor, cols: tl.tensor, x_m: tl.tensor) -> tl.tuple:
    """This program's values, with their row and columns. It waits for them."""
    across = tl.cdiv(cols, COLS)
    m, n = tl.program_id(0) // across, tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    early.release()
    early.wait()
    return tl.load(x + m * x_m + n, n < cols, other=0.0).to(tl.float32), m, n


@kernel
@triton.jit
def _measure_rows(x: Pointer, amaxes: Scalars, cols: Size, x_m: Stride) -> None:
    tl.store(amaxes + tl.program_id(0), scales.amax_of(_piece(x, cols, x_m)[0], None))


@kernel
@triton.jit
def _encode_rows(
    x: Pointer, amaxes: Scalars, data: Pointer, inverse: Scalars,
    cols: Size, x_m: Stride, count: Count,
    LARGEST: tl.constexpr, POWER_OF_2: tl.constexpr, EPSILON: tl.constexpr, TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    v, m, n = _piece(x, cols, x_m)
    i = tl.arange(0, _AMAXES)
    largest = tl.load(amaxes + i, i < count, other=0.0)
    for start in range(_AMAXES, count, _AMAXES):
        largest = tl.maximum(largest, tl.load(amaxes + start + i, start + i < count, other=0.0))
    amax = tl.max(largest)
    scale = scales.scale_from(amax, LARGEST, POWER_OF_2, EPSILON, FLOAT_MAX)
    tl.store(inverse, scales.divide(1.0, scale), tl.program_id(0) == 0)
    if TO_NAN:  # an activation's amax is measured before the rounding that may overflow
        scale = scales.nan_where_inf(scale, amax.to(x.dtype.element_ty).to(tl.float32))
    tl.store(data + m.to(tl.int64) * cols + n, v * scale, n < cols)


def encode(x: Tensor, amaxes: Tensor | None, out: Operand) -> None:
    """Fill `out`, scaled by the largest of `amaxes`, or else by the amax of `x`."""
    (rows, cols), (scheme, data, inverse, _) = x.shape, out
    grid = (rows * ceil_div(cols, COLS.value),)
    if amaxes is None:
        _measure_rows(grid, x, amaxes := x.new_empty(grid, dtype=torch.float32), cols, x.stride(0))
    _encode_rows(
        grid, x, amaxes, data, inverse, cols, x.stride(0), amaxes.shape[0],
        LARGEST[scheme.dtype], scheme.power_of_2, scheme.epsilon, scheme.inf_to_nan,
    )  # fmt: skip


class Handover:
    """Where a kernel of this many `programs` writes values that are to become `out`."""

    def __init__(
        self, out: Operand, scale_ref: ScaleRef, dtype: torch.dtype, programs: int
    ) -> None:
        self.out, self.is_given = out, out.scheme.scaling == "given"
        #: For `hand_over`: y, amaxes, given and inverse.
        self.tensors: tuple[Any, ...] = out.data, scale_ref.amax, scale_ref.scale, out.scale
        if not self.is_given:
            y = out.data.new_empty(out.data.shape, dtype=dtype)
            self.tensors = y, y.new_empty(programs, dtype=torch.float32), None, None

    def finish(self) -> None:
        """Call this after the kernel."""
        if not self.is_given:
            encode(self.tensors[0], self.tensors[1], self.out)
