"""Which back ends can run a product, and which of them is fastest."""

import torch
from torch import Tensor

from ..cast.formats import E5M2, FEW_ROWS, PER_TENSOR, Operand
from ..launch.backend import Chip, ceil_div, fp8_chip_of
from . import gpu
from .product import Product

#: A product of this many steps ends in about the host time that a call to cuBLAS takes, which is
#: several times that of our launches. In a step, each processor takes a 128x256 tile 128 bytes on.
SHORT = 100
#: The bytes from which reading a weight takes longer than starting a kernel.
LARGE_WEIGHT = 2**21
HALVES = (torch.bfloat16, torch.float16)
#: PyTorch refuses block scales if it was built for a CUDA before 12.9.
CUBLAS_TAKES_BLOCKS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def is_native(a: Operand, b: Operand) -> bool:
    """Whether the FP8 tensor cores can take this pair."""
    if a.scheme.scaling in PER_TENSOR:
        return b.scheme.scaling in PER_TENSOR
    return a.scheme.scaling in ("block", "tile") and b.scheme.scaling in ("block", "tile")


def is_short(product: Product, chip: Chip) -> bool:
    """Whether the host's time matters more than the GPU's, so that our kernels beat cuBLAS."""
    a, cols = product.a, product.b.data.shape[0]
    rows, depth = a.data.shape
    if chip.arch != 90:  # our tiles are tuned for Hopper alone
        return a.scale is not None and rows * cols * depth < 2**30
    slower = 2 if a.scheme.scaling in ("block", "tile") else 1
    return slower * _waves(rows, cols, chip) * ceil_div(depth * a.data.itemsize, 128) <= SHORT


def is_skinny(product: Product, chip: Chip, activates: bool = False) -> bool:
    """Whether a native product is of a few rows, whose time goes to reading a large weight.

    One with enough columns for every processor gains only if the kernel also `activates` it.
    """
    (rows, depth), cols = product.a.data.shape, product.b.data.shape[0]
    if chip.arch != 90 or not 0 < rows <= FEW_ROWS or cols * depth < LARGE_WEIGHT:
        return False
    return cols < 2**23 if activates else cols <= 64 * chip.processors


def _waves(rows: int, cols: int, chip: Chip) -> int:
    """The 128x256 tiles that the busiest processor gets."""
    return ceil_div(ceil_div(rows, 128) * ceil_div(cols, 256), chip.processors)


def hopper_for(product: Product, dtypes: tuple[torch.dtype, ...] = HALVES) -> Chip | None:
    """The chip, if the GEMM with fused epilogues takes this product."""
    a, b, dtype, _, _ = product
    chip = fp8_chip_of(a.data)
    if chip is None or chip.arch != 90 or dtype not in dtypes or not gpu.hopper.AVAILABLE:
        return None
    (rows, depth), cols = a.data.shape, b.data.shape[0]
    # A tile's offsets must fit 32 bits.
    fits = 0 < rows < 2**24 and 0 < cols < 2**23 and cols % 16 == 0 and depth > 0
    return chip if fits and a.scheme.scaling != "tile" and is_native(a, b) else None


def suits_hopper(product: Product, addend: Tensor | None, out: Tensor | None, chip: Chip) -> bool:
    a, b, dtype, _, _ = product
    if gpu.gemm.is_small(a.data.shape[0], b.data.shape[0], chip):  # smaller tiles serve better
        return False
    if addend is None:
        return (out is None or out.is_contiguous()) and bool(hopper_for(product))
    if not addend.is_contiguous() or addend.dtype != dtype:
        return False
    if out is None:
        return bool(hopper_for(product))
    return addend is out and bool(hopper_for(product, (torch.float32,)))


def hopper_beats_cublas(product: Product, addend: Tensor | None, chip: Chip) -> bool:
    """cuBLAS has more sizes of tile and is faster at two kinds of sum, but cannot add."""
    a, b, _, split, _ = product
    scaling = b.scheme.scaling
    if addend is None and (split if scaling in PER_TENSOR else scaling != "tile"):
        return False
    rows, cols = a.data.shape[0], b.data.shape[0]
    least_busy = 93 if addend is None else 80  # percent of all the waves' tiles
    room = _waves(rows, cols, chip) * chip.processors * 128 * 256
    return 100 * rows * cols > least_busy * room


def suits_cublas(product: Product, out: Tensor | None, chip: Chip) -> bool:
    a, b, dtype, _, bias = product
    (rows, depth), cols = a.data.shape, b.data.shape[0]
    if not a.data.is_cuda or cols % 16:
        return False
    if a.data.dtype == b.data.dtype == E5M2 or (bias is not None and dtype == torch.float32):
        return False
    if out is not None and (out.data_ptr() % 16 or not out.is_contiguous()):
        return False
    if a.scheme.scaling in PER_TENSOR:
        return True
    if chip.arch != 90 or not CUBLAS_TAKES_BLOCKS:
        return False
    if a.scheme.scaling != "block" or bias is not None or rows % 4:
        return False
    return depth % 128 == 0 if b.scheme.scaling == "block" else depth % 512 == cols % 128 == 0


def widened_suits_cublas(product: Product, out: Tensor | None, chip: Chip) -> bool:
    """cuBLAS writes a product of bf16 operands in bf16, or in float32 if it has no bias."""
    a, b, dtype, _, bias = product
    rows, cols = a.data.shape[0], b.data.shape[0]
    if not a.data.is_cuda or not rows or not cols or cols % 8 or is_short(product, chip):
        return False
    if out is not None and (out.data_ptr() % 16 or not out.is_contiguous()):
        return False
    return dtype == torch.bfloat16 or (dtype == torch.float32 and bias is None)
