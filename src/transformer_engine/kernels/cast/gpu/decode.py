"""Decoding: an operand's bytes and scales to its values."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import ceil_div
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, kernel
from ..formats import BLOCKS, E2M1, Operand
from .microscale import NV_RANGE, power_of_2

TILE = 32, 128


@kernel
@triton.jit
def _decode(
    data: Pointer, stored: Scalars, amax: Scalars, y: Pointer,
    rows: Count, cols: Size, scale_m: Count, scale_n: Count,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(cols, COLS)
    m = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    start = tl.program_id(0) % across * COLS
    n = start + tl.arange(0, COLS)
    if data.dtype.element_ty == tl.uint8:
        half = start // 2 + tl.arange(0, COLS // 2)
        pairs = tl.load(data + m * (cols // 2) + half, (m < rows) & (half < cols // 2), other=0)
        codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint32)
        # E2M1's bits are those of a float32 that is 2^126 times smaller, subnormals included.
        v = ((codes << 22 | codes << 28) & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126
    else:
        v = tl.load(data + m * cols + n, (m < rows) & (n < cols)).to(tl.float32)
    EACH: tl.constexpr = COLS // WIDTH
    b = start // WIDTH + tl.arange(0, EACH)
    at = stored + m // HEIGHT * scale_m + b.to(tl.int64) * scale_n
    scale = tl.load(at, (m < rows) & (b * WIDTH < cols))
    if stored.dtype.element_ty == tl.uint8:
        scale = power_of_2(scale.to(tl.int32))
    scale = scale.to(tl.float32)
    if amax is not None:
        scale = scale * tl.load(amax) * (1 / NV_RANGE)
    v = (v.reshape(ROWS, EACH, WIDTH) * scale[:, :, None]).reshape(ROWS, COLS)
    tl.store(y + m * cols + n, v, (m < rows) & (n < cols))


def decode(operand: Operand, dtype: torch.dtype) -> Tensor:
    """As `codec.decode`."""
    scheme, data, scale, amax = operand
    assert scale is not None
    rows, cols = data.shape[0], data.shape[1] * (2 if scheme.dtype == E2M1 else 1)
    height, width = BLOCKS.get(scheme.scaling, (1, 128))
    y = data.new_empty((rows, cols), dtype=dtype)
    _decode(
        (ceil_div(rows, TILE[0]) * ceil_div(cols, TILE[1]),), data.contiguous(), scale, amax, y,
        rows, cols, *(scale.stride() if scale.dim() == 2 else (0, 0)),
        1 if width == 16 else height, width, *TILE,
    )  # fmt: skip
    return y


def widened(operand: Operand) -> Operand:
    """A microscaled operand with its blocks' scales applied. See `formats.Operand`."""
    if operand.scale is None:
        return operand
    return operand._replace(data=decode(operand._replace(amax=None), torch.bfloat16), scale=None)


@kernel
@triton.jit
def _factors(a_amax: Scalars, b_amax: Scalars, out: Scalars, BETA: tl.constexpr) -> None:
    tl.store(out, (tl.load(a_amax) * (1 / NV_RANGE)) * (tl.load(b_amax) * (1 / NV_RANGE)))
    tl.store(out + 1, BETA)


def factors(a_amax: Tensor, b_amax: Tensor, beta: float) -> Tensor:
    """What the product of two widened NVFP4 operands is to be multiplied by, and then `beta`."""
    _factors((1,), a_amax, b_amax, out := a_amax.new_empty(2), beta, num_warps=1)
    return out
