"""MXFP8 and NVFP4 products on Blackwell's tensor cores, through PyTorch's `scaled_mm`.

This has never run on such a GPU. So each kind of product is first tried on a small example, and is
emulated unless that comes out right.
"""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _torch_private as private
from ..cast import codec
from ..cast.formats import BLOCKS, E2M1, E4M3, FIRST_MICROSCALING_ARCH, MICROSCALED, Operand, Scheme
from ..launch import trace
from ..launch.backend import Chip, ceil_div, round_up
from .product import Product, aligned_rows, bias_dtype

#: The example's rows, columns and depth. Each ends inside a tile of scales, after a whole one.
_EXAMPLE = 136, 152, 160
_TOLERANCE = 0.01  # of the relative error. Rounding to BF16 gives 0.002.


def swizzled(scale: Tensor) -> Tensor:
    """[rows, blocks] one-byte scales, as the flat bytes that cuBLAS reads.

    Those are 128 x 4 tiles, row by row. A tile's (i, j) is at 16 * (i % 32) + 4 * (i // 32) + j.
    """
    down, across = ceil_div(scale.shape[0], 128), ceil_div(scale.shape[1], 4)
    tiles = _padded(scale, 128 * down, 4 * across).reshape(down, 4, 32, across, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """Its bytes, with zeros up to that size."""
    missing = 0, cols - matrix.shape[1], 0, rows - matrix.shape[0]
    return F.pad(matrix.view(torch.uint8), missing) if any(missing) else matrix.view(torch.uint8)


def _side(operand: Operand, rows: int) -> tuple[Tensor, list[Tensor], list[Any], list[Any]]:
    """An operand of `rows` rows for `scaled_mm`: data, scales, their kinds and layouts."""
    scheme, data, scale, amax = operand
    assert scale is not None
    data = aligned_rows(_padded(data, rows, round_up(data.shape[1], 16)))
    blocks, tiled = swizzled(scale), F.SwizzleType.SWIZZLE_32_4_4
    if amax is None:
        scales = [blocks.view(torch.float8_e8m0fnu)]
        return data.view(scheme.dtype), scales, [F.ScalingType.BlockWise1x32], [tiled]
    return (
        data.view(torch.float4_e2m1fn_x2),
        [blocks.view(E4M3), amax * (1 / codec.NV_RANGE)],
        [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise],
        [tiled, F.SwizzleType.NO_SWIZZLE],
    )


def multiply(product: Product) -> Tensor:
    """The product as a new contiguous matrix. cuBLAS needs its columns padded to 16."""
    a, b, dtype, _, bias = product
    cols = b.data.shape[0]
    left, *of_a, swizzle_a = _side(a, a.data.shape[0])
    right, *of_b, swizzle_b = _side(b, round_up(cols, 16))
    if bias is not None:
        bias = F.pad(bias.to(bias_dtype(dtype)), (0, right.shape[0] - cols))
    fused = None if dtype == torch.float32 else bias  # PyTorch refuses one with that output
    y = F.scaled_mm(
        left, right.t(), of_a[0], of_a[1], of_b[0], of_b[1], swizzle_a, swizzle_b, fused, dtype
    )
    y = y if bias is None or bias is fused else y + bias
    return y if y.shape[1] == cols else y[:, :cols].clone(memory_format=torch.contiguous_format)


def _example(scaling: str, element: torch.dtype, rows: int, random: torch.Generator) -> Operand:
    """Random values on the CPU, with scales that differ from each block to the next."""
    depth, options = _EXAMPLE[2], dict[str, Any](generator=random, device="cpu")
    exponents = torch.randint(-2, 3, (rows, depth // BLOCKS[scaling][1]), **options)
    if scaling == "mx":
        data = torch.randn(rows, depth, dtype=torch.float32, **options).to(element)
        return Operand(Scheme("mx", element), data, (127 + exponents).to(torch.uint8))
    data = torch.randint(256, (rows, depth // 2), dtype=E2M1, **options)
    amax = torch.full((1,), float(rows), dtype=torch.float32, device="cpu")
    return Operand(Scheme("nv", E2M1), data, (2.0**exponents).to(E4M3), amax)


def _moved(operand: Operand, device: torch.device) -> Operand:
    scale, amax = (each if each is None else each.to(device) for each in operand[2:])
    return Operand(operand.scheme, operand.data.to(device), scale, amax)


@functools.cache
def is_right(
    device: torch.device, scaling: str, elements: tuple[torch.dtype, torch.dtype],
    dtype: torch.dtype,
) -> bool:  # fmt: skip
    """Whether `multiply` agrees with the emulation on an example. If not, it warns."""
    random = torch.Generator().manual_seed(0)
    with private.without_dispatch_modes(), private.DisableAutocast():
        pair = [_example(scaling, each, rows, random) for each, rows in zip(elements, _EXAMPLE)]
        exact = codec.decode(pair[0]).double() @ codec.decode(pair[1]).double().t()
        bias = exact[0].to(bias_dtype(dtype))
        a, b = (_moved(each, device) for each in pair)
        try:
            y = multiply(Product(a, b, dtype, bias=bias.to(device))).cpu()
        except (RuntimeError, ValueError) as refusal:
            fault = f"was refused ({refusal})"
        else:
            if (error := (y - bias.double() - exact).norm() / exact.norm()) < _TOLERANCE:
                return True
            fault = f"was wrong by {error:.0%}"
    name = "MXFP8" if scaling == "mx" else "NVFP4"
    warnings.warn(
        f"A native {name} product in {dtype} {fault}, so such products are emulated on {device}. "
        "Their results are right, but slower than BF16's.",
        stacklevel=2,
    )
    return False


def takes(product: Product, chip: Chip) -> bool:
    """Whether this GPU multiplies these operands natively."""
    a, b, dtype, _, _ = product
    scaling = a.scheme.scaling[:2]
    if chip.arch < FIRST_MICROSCALING_ARCH or scaling not in MICROSCALED:
        return False
    if scaling != b.scheme.scaling[:2] or not (a.data.shape[0] and b.data.shape[0]):
        return False
    return trace.guard(is_right, a.data.device, scaling, (a.scheme.dtype, b.scheme.dtype), dtype)
