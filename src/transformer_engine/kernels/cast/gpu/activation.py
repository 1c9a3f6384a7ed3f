"""The activation functions and their gradients, for kernels to call on float32 tiles."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import activation

_LINEAR = tl.constexpr(activation.GELU_LINEAR)
_CUBIC = tl.constexpr(activation.GELU_CUBIC)
_NORMAL_PEAK = tl.constexpr(activation.NORMAL_PEAK)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _sigmoid(x: tl.tensor, GAIN: tl.constexpr) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * (-GAIN * _LOG2_E)))  # fewer instructions than a division
    return root * root


@triton.jit
def _value_and_slope(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr) -> tl.tuple:
    if FUNCTION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif FUNCTION == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif FUNCTION == "gelu":
        s = _sigmoid(x * (_LINEAR + _CUBIC * x * x), 1.0)
        value = x * s
        slope = s + value * (1 - s) * (_LINEAR + 3 * _CUBIC * x * x)
    elif FUNCTION == "exact_gelu":
        # Abramowitz and Stegun's 26.2.17, good to 1e-7. It has no branch, which `erf` has.
        density = _NORMAL_PEAK * tl.exp2(x * x * (-0.5 * _LOG2_E))
        t = 1 / (1 + 0.2316419 * tl.abs(x))
        series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
        s = tl.where(x < 0, tail, 1 - tail)
        value, slope = x * s, s + x * density
    elif FUNCTION == "sigmoid":
        value = _sigmoid(x, ALPHA)
        slope = value * (1 - value)
    else:
        s = _sigmoid(x, ALPHA)
        value = x * s
        slope = s + value * (1 - s) * ALPHA
    return value, slope


@triton.jit
def _clamped(a: tl.tensor, b: tl.tensor, LIMIT: tl.constexpr, OFFSET: tl.constexpr) -> tl.tuple:
    if LIMIT is not None:
        a = tl.where(a > LIMIT, LIMIT, a)
        b = tl.where(b > LIMIT, LIMIT, tl.where(b < -LIMIT, -LIMIT, b))
    if OFFSET != 0:
        b += OFFSET
    return a, b


@triton.jit
def plain(x: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    return _value_and_slope(x, FUNCTION, ALPHA)[0]


@triton.jit
def plain_gradient(
    x: tl.tensor, dy: tl.tensor, FUNCTION: tl.constexpr, ALPHA: tl.constexpr
) -> tl.tensor:
    return dy * _value_and_slope(x, FUNCTION, ALPHA)[1]


@triton.jit
def gated(
    a: tl.tensor, b: tl.tensor,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    a, b = _clamped(a, b, LIMIT, OFFSET)
    return _value_and_slope(a, FUNCTION, ALPHA)[0] * b


@triton.jit
def activated(
    a: tl.tensor, b: tl.tensor,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`gated`, or with None for the second half, `plain`."""
    return plain(a, FUNCTION, ALPHA) if b is None else gated(a, b, FUNCTION, ALPHA, LIMIT, OFFSET)


@triton.jit
def gated_gradient(
    a: tl.tensor, b: tl.tensor, dy: tl.tensor,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    first, second = _clamped(a, b, LIMIT, OFFSET)
    value, slope = _value_and_slope(first, FUNCTION, ALPHA)
    da, db = dy * slope * second, dy * value
    if LIMIT is not None:
        da, db = tl.where(a <= LIMIT, da, 0.0), tl.where(tl.abs(b) <= LIMIT, db, 0.0)
    return da, db
