"""Amaxes, scales and the rounding to FP8, for kernels to call."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import formats

FLOAT_MAX = tl.constexpr(formats.FLOAT_MAX)
_ONE_TO_NAN = tl.constexpr(0x7FC00000 - 0x3F800000)  # added to the bits of 1.0, gives a NaN's
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_TWO_TO_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_FOUR_TO_FP8 = """{{
    .reg .b16 low, high;
    .reg .b32 word;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1;
    cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    mov.b32 word, {{low, high}};
    xor.b32 $0, word, $5;
}}"""
_TWO_THROUGH_FP8 = """{{
    .reg .b16 pair;
    cvt.rn.satfinite.{0}x2.f32 pair, $2, $1;
    cvt.rn.f16x2.{0}x2 $0, pair;
}}"""
_AS_E4M3, _AS_E5M2 = (tl.constexpr(_TWO_THROUGH_FP8.format(name)) for name in ("e4m3", "e5m2"))
_TO_E4M3, _TO_E5M2 = (tl.constexpr(_FOUR_TO_FP8.format(name)) for name in ("e4m3", "e5m2"))


@triton.jit
def amax_of(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest magnitude, skipping NaN and keeping inf."""
    amax = tl.max(tl.abs(x), axis)
    return tl.where(amax > 0, amax, 0.0)


@triton.jit
def nan_where_inf(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """`scale`, or NaN where `amax` is inf."""
    return amax * 0.0 + scale  # one instruction, and no predicate


@triton.jit
def scaled(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`x * scale`, with NaN for an inf, which a conversion to FP8 would saturate and so hide."""
    return x * scale + x * 0.0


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


@triton.jit
def block_scales(
    amax: tl.tensor, LARGEST: tl.constexpr, POWER_OF_2: tl.constexpr, EPSILON: tl.constexpr,
    CEILING: tl.constexpr, INF_TO_NAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`scale_from` and its inverse, for FP8. Powers of 2 take no division.

    With INF_TO_NAN, a block that holds an inf is multiplied by NaN.
    """
    if POWER_OF_2 and CEILING > 2.0**127:
        if EPSILON > 0:
            amax = tl.maximum(amax, tl.full(amax.shape, EPSILON, tl.float32))
        # LARGEST is 1.75 times a power of 2: the carry counts a larger fraction as one binade more.
        exponent = (amax.to(tl.int32, bitcast=True) + 0x1FFFFF) & 0x7F800000
        largest = tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
        shift = tl.minimum(largest - exponent, 127 << 23)
        # For an amax of 0 or inf. `nan_where_inf` here would make the block cast spill registers.
        otherwise = tl.minimum(amax.to(tl.int32, bitcast=True), _ONE_TO_NAN) if INF_TO_NAN else 0
        shift = tl.where((amax > 0) & (amax <= FLOAT_MAX), shift, otherwise)
        scale = ((127 << 23) + shift).to(tl.float32, bitcast=True)
        inverse = tl.maximum((127 << 23) - shift, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scale = scale_from(amax, LARGEST, POWER_OF_2, EPSILON, CEILING)
        inverse = divide(1.0, scale)
        if INF_TO_NAN:
            scale = nan_where_inf(scale, amax)
    return scale, inverse


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype).to(tl.float32)`. Rounding in pairs runs at several times the rate.

    The result passes through 16 bits, where Triton then puts a transposition: that takes an
    eighth of the trips to shared memory that one of single bytes does.
    """
    if _INTERPRETED or not (dtype == tl.bfloat16 or dtype.is_fp8()):
        y = x.to(dtype)
    elif dtype.is_fp8():
        CODE: tl.constexpr = _AS_E4M3 if dtype == tl.float8e4nv else _AS_E5M2
        y = tl.inline_asm_elementwise(CODE, "=r,f,f", [x], tl.float16, True, 2)
    else:
        y = tl.inline_asm_elementwise(_TWO_TO_BF16, "=r,f,f", [x], tl.bfloat16, True, 2)
    return y.to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr, size: tl.tensor) -> tl.tensor:
    """`x.to(dtype)`, safe to transpose. `size` is any int32 argument that is not negative.

    Up to 12.9, ptxas joins pairs of FP8 conversions into words, and then gives wrong bytes to any
    other reader of a pair. A word that has passed through a zero unknown to it has no such reader.
    """
    if _INTERPRETED or not dtype.is_fp8():
        q = x.to(dtype)
    else:
        CODE: tl.constexpr = _TO_E4M3 if dtype == tl.float8e4nv else _TO_E5M2
        q = tl.inline_asm_elementwise(CODE, "=r,f,f,f,f,r,r,r,r", [x, size >> 31], tl.int8, True, 4)
        q = q.to(dtype, bitcast=True)
    return q
