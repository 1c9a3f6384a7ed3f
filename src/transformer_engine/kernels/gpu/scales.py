"""Amaxes and scales, for kernels to call."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import formats

FLOAT_MAX = tl.constexpr(formats.FLOAT_MAX)


@triton.jit
def amax_of(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest magnitude, skipping NaN and keeping inf."""
    amax = tl.max(tl.abs(x), axis)
    return tl.where(amax > 0, amax, 0.0)


@triton.jit
def record(address: tl.tensor, amax: tl.tensor) -> None:
    """Raise a stored amax. Floats that are not negative order as their bits do."""
    bits = amax.to(tl.int32, bitcast=True)
    tl.atomic_max(address.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def divide(numerator: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    """A correctly rounded quotient."""
    return tl.math.div_rn(tl.full(denominator.shape, numerator, tl.float32), denominator)


@triton.jit
def scale_from(
    amax: tl.tensor, LARGEST: tl.constexpr, POWER_OF_2: tl.constexpr, EPSILON: tl.constexpr,
    CEILING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scale that takes `amax` to LARGEST; CEILING stands in for inf."""
    if EPSILON > 0:
        amax = tl.maximum(amax, tl.full(amax.shape, EPSILON, tl.float32))
    scale = divide(LARGEST, amax)
    scale = tl.where(scale > FLOAT_MAX, CEILING, scale)
    if POWER_OF_2:
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where((amax > 0) & (amax <= FLOAT_MAX), scale, 1.0)
