"""How a matrix is encoded, and the records that hold the result."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..launch.backend import ceil_div, round_up

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E2M1 = torch.uint8  # two to a byte, the even element in the low half
LARGEST = {E4M3: 448.0, E5M2: 57344.0, E2M1: 6.0}
FLOAT_MAX = torch.finfo(torch.float32).max

#: The rows and columns that share a scale.
BLOCKS = {"block": (1, 128), "tile": (128, 128), "mx": (1, 32), "nv": (1, 16), "nv_tile": (16, 16)}
PER_TENSOR = ("given", "tensor")
MICROSCALED = ("mx", "nv", "nv_tile")
FEW_ROWS = 64  # up to here, as in decoding, casts and GEMMs have kernels of their own
FIRST_MICROSCALING_ARCH = 100  # whose tensor cores read those formats


class Scheme(NamedTuple):
    """How one tensor is encoded.

    `scaling` is "none" for high precision, "given" for one scale that is known beforehand,
    "tensor" for one scale from the tensor's own amax, or a key of `BLOCKS`.

    Conversions to FP8 and FP4 saturate, so an inf would come out finite. With `inf_to_nan` it comes
    out as NaN, and so may the values that share its scale. Finite values saturate either way.
    """

    scaling: str = "none"
    dtype: torch.dtype = E4M3
    power_of_2: bool = False
    epsilon: float = 0.0  # the least amax that a scale is made from
    hadamard: bool = False  # transform the column-wise copy first
    stochastic: bool = False
    inf_to_nan: bool = False


HIGH_PRECISION = Scheme()


class Operand(NamedTuple):
    """One orientation of a matrix, as a GEMM reads it: the sum runs along the rows of `data`.

    Encoded rows are contiguous, and padded with zeros to 16 elements (32 for "mx"). `scale` holds
    inverse scales: one in all, or [row blocks, column blocks]. NVFP4 also has the tensor's amax.

    A cast for a GEMM that runs `at_once` may give an operand with no `scale`. MXFP8 and NVFP4 are
    then widened: `data` has their values in bf16, which holds each exactly once NVFP4's overall
    scale is apart, and may be a transposed view.
    """

    scheme: Scheme
    data: torch.Tensor
    scale: torch.Tensor | None = None
    amax: torch.Tensor | None = None


class Encoded(NamedTuple):
    """A matrix and its transpose, each present if it was wanted."""

    row: Operand | None
    col: Operand | None
    sums: torch.Tensor | None = None  # of each column, before encoding


class Lasting(NamedTuple):
    """The rows of a matrix that stays the same, for many GEMMs to read."""

    row: Operand
    #: Under a "given" scale, which may change: the scale and the amax of each share of the bytes.
    seen: torch.Tensor | None = None


class CastSpec(NamedTuple):
    """What a consumer asks of a cast."""

    scheme: Scheme
    row: bool = True
    col: bool = False
    sums: bool = False
    #: For the rows and the columns: whether one GEMM reads them, and nothing keeps or sends them.
    at_once: tuple[bool, bool] = (False, False)

    def to_keep(self) -> "CastSpec":
        """The same, for bytes and scales that outlast the next GEMM."""
        return self._replace(at_once=(False, False))


class ScaleRef(NamedTuple):
    """The state that a cast reads and writes. Grouped casts have one element for each group."""

    scale: torch.Tensor | None = None  # for "given"
    amax: torch.Tensor | None = None  # for "given": raised to the tensor's
    reduce: Callable[[torch.Tensor], object] | None = None  # agrees on a fresh amax, in place
    skip: torch.Tensor | None = None  # if nonzero, the cast does nothing
    seed: float | None = None  # for "given": first set `scale`, to take the tensor's amax to this


NO_SCALE = ScaleRef()


def allocate_widened(
    scheme: Scheme, rows: int, cols: int, like: torch.Tensor, columns: bool
) -> Operand:
    """Room for the values of a microscaled matrix, or of its `columns`, laid out as the matrix."""
    block = BLOCKS[scheme.scaling][1]
    shape = round_up(rows, block) if columns else rows, round_up(cols, block)
    data = like.new_empty(shape, dtype=torch.bfloat16)
    amax = like.new_empty(1, dtype=torch.float32) if scheme.dtype == E2M1 else None
    return Operand(scheme, data[:, :cols].t() if columns else data, None, amax)


def allocate(scheme: Scheme, rows: int, cols: int, like: torch.Tensor) -> Operand:
    """Room for one orientation of a block-scaled matrix."""
    height, width = BLOCKS[scheme.scaling]
    blocks = ceil_div(cols, width)
    cols = round_up(cols, 32 if scheme.scaling == "mx" else 16)
    data = like.new_empty((rows, cols // 2 if scheme.dtype == E2M1 else cols), dtype=scheme.dtype)
    if scheme.scaling == "block":  # cuBLAS reads these column by column
        scale = like.new_empty_strided((rows, blocks), (1, rows), dtype=torch.float32)
    elif scheme.scaling == "tile":
        scale = like.new_empty((ceil_div(rows, height), blocks), dtype=torch.float32)
    elif scheme.scaling == "mx":
        scale = like.new_empty((rows, blocks), dtype=torch.uint8)
    else:
        scale = like.new_empty((rows, blocks), dtype=E4M3)
        return Operand(scheme, data, scale, like.new_empty(1, dtype=torch.float32))
    return Operand(scheme, data, scale)
