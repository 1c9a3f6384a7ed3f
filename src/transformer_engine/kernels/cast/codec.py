"""Every scheme's arithmetic in plain PyTorch: the reference for the casts, and the CPU path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import BLOCKS, E2M1, E4M3, FLOAT_MAX, LARGEST, PER_TENSOR, Operand, Scheme

#: Bit i is set where the Hadamard transform negates element i of a run of 16.
HADAMARD_SIGNS = 0b1101_0111_1110_1000
NV_RANGE = LARGEST[E2M1] * LARGEST[E4M3]


def amax_of(x: Tensor, dims: tuple[int, ...] = ()) -> Tensor:
    """The largest magnitude, skipping NaN and keeping inf."""
    if not dims and not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return x.abs().nan_to_num(0.0, torch.inf).amax(dims, keepdim=bool(dims)).float()


def _divide(numerator: float, denominator: Tensor) -> Tensor:
    # `numerator / denominator` would multiply by a reciprocal, and round twice.
    return torch.full_like(denominator, numerator) / denominator


def scale_from(amax: Tensor, scheme: Scheme, ceiling: float = FLOAT_MAX) -> Tensor:
    """The scale that takes `amax` to the format's largest value; `ceiling` stands in for inf."""
    amax = amax.clamp(min=scheme.epsilon)
    scale = _divide(LARGEST[scheme.dtype], amax).nan_to_num(1.0, ceiling)
    if scheme.power_of_2:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((amax == 0) | ~amax.isfinite(), 1.0, scale)


def nan_where_inf(scale: Tensor, amax: Tensor) -> Tensor:
    """`scale`, or NaN where `amax` is inf."""
    return torch.where(amax.isinf(), torch.nan, scale)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)


def _to_e2m1(x: Tensor, stochastic: bool) -> Tensor:
    # Codes are linear in the magnitude on each of [0, 2], [2, 4] and [4, 6].
    size = x.abs().nan_to_num(6.0).clamp(max=6.0)
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size, size / 2))
    if stochastic:  # `rand_like` would deal the numbers out by the input's strides
        steps = steps.floor() + (torch.rand(x.shape, device=x.device) < steps.frac())
    else:
        steps = steps.round()
    codes = (steps + 2 * (size >= 2) + 2 * (size >= 4) + 8 * x.signbit()).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _from_e2m1(data: Tensor) -> Tensor:
    codes = torch.stack((data & 15, data >> 4), dim=-1).flatten(1)
    step = (codes & 7).float()
    size = torch.where(step < 4, step / 2, torch.where(step < 6, step - 2, step * 2 - 8))
    return torch.where(codes > 7, -size, size)


def _padded(x: Tensor, height: int, width: int) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))


def hadamard(x: Tensor, inverse: bool = False) -> Tensor:
    """Mix each run of 16 along the rows of a float32 matrix, which is zero-padded to fit."""
    x = _padded(x, 1, 16)
    signs = 0.25 - 0.5 * (HADAMARD_SIGNS >> torch.arange(16, device=x.device) & 1).float()
    runs = x.reshape(-1, 16) if inverse else x.reshape(-1, 16) * signs
    for _ in range(4):
        even, odd = runs[:, 0::2], runs[:, 1::2]
        runs = torch.cat((even + odd, even - odd), dim=1)
    return (runs * signs if inverse else runs).view(x.shape)


def fill_scaled(out: Operand, x: Tensor, scale: Tensor) -> None:
    """Encode `x` with one scale."""
    out.data.copy_(saturate(_padded(x.float() * scale, 1, 16), out.data.dtype))


def fill_blocks(out: Operand, x: Tensor) -> None:
    """Encode `x` block by block. For NVFP4, `out.amax` must hold the tensor's amax."""
    scheme = out.scheme
    assert out.scale is not None
    if not x.numel():
        return
    height, width = BLOCKS[scheme.scaling]
    padded = _padded(x.float(), height, width)
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    nan_in_scales = scheme.inf_to_nan and scheme.dtype == E2M1  # which has no NaN of its own
    amax = amax_of(blocks.where(~blocks.isnan(), torch.inf) if nan_in_scales else blocks, (1, 3))
    if scheme.scaling == "mx":
        bits = (amax * (1 / LARGEST[scheme.dtype])).view(torch.int32)
        # Round the exponent up; a subnormal of at most 2^-127 needs no rounding.
        stored = torch.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
        stored = stored if scheme.inf_to_nan else stored.clamp(max=254)  # 255 is NaN
        scale = _power_of_2(254 - stored)
    elif scheme.dtype == E2M1:
        assert out.amax is not None
        overall = _divide(NV_RANGE, out.amax).clamp(max=FLOAT_MAX)
        overall = torch.where((out.amax == 0) | out.amax.isinf(), 1.0, overall)
        stored = saturate(amax * (overall * (1 / 6)), E4M3).float()
        scale = _divide(1, stored * _divide(1, overall)).clamp(max=FLOAT_MAX)
        stored = nan_where_inf(stored, amax) if nan_in_scales else stored
        stored = stored.expand(-1, height, -1, -1)
    else:
        scale = scale_from(amax, scheme, torch.finfo(x.dtype).max)
        stored = _divide(1, scale)
        scale = nan_where_inf(scale, amax) if scheme.inf_to_nan else scale
    out.scale.copy_(stored.reshape(-1, blocks.shape[2])[: len(out.scale)])
    scaled = (blocks * scale).reshape(padded.shape)[: len(x)]
    if scheme.dtype == E2M1:
        out.data.copy_(_to_e2m1(scaled, scheme.stochastic))
    else:
        out.data.copy_(saturate(scaled[:, : out.data.shape[1]], scheme.dtype))


def _power_of_2(biased: Tensor) -> Tensor:
    return biased.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def decode(operand: Operand) -> Tensor:
    """The float32 values of an operand, with its padding and any Hadamard transform."""
    scheme, data, scale, amax = operand
    if scale is None:
        return data.float() if amax is None else data.float() * (amax * (1 / NV_RANGE))
    if scheme.scaling in PER_TENSOR:
        return data.float() * scale
    height, width = BLOCKS[scheme.scaling]
    values = _from_e2m1(data) if scheme.dtype == E2M1 else data.float()
    if scheme.scaling == "mx":
        scale = _power_of_2(scale)
    elif amax is not None:
        scale = scale.float() * amax * (1 / NV_RANGE)
    else:
        scale = scale.repeat_interleave(height, 0)[: len(data)]
    return values * scale.repeat_interleave(width, 1)[:, : values.shape[1]]
