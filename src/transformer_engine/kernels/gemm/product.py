"""The description of a matrix product that every back end takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cast.formats import Operand
from ..launch.tables import Groups


class Product(NamedTuple):
    """`a @ b.T + bias` in `dtype`. `split_accumulator` sums in float32 after every 128 terms."""

    a: Operand
    b: Operand
    dtype: torch.dtype
    split_accumulator: bool = True
    bias: Tensor | None = None


class Grouping(NamedTuple):
    """How a GEMM falls into groups: by "rows", each with its own `b`, or by "depth"."""

    by: str
    groups: Groups
    cols: int
    b_step: tuple[int, int] = 0, 0  # the rows and depth from one group's `b` to the next
    b_scale_stride: int = 0  # the same for its scales, in elements
    b_members: Tensor | None = None  # or else each `b` has an address
    out_members: Tensor | None = None


def bias_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the bias of a quantized product in `dtype` is rounded to."""
    return torch.bfloat16 if dtype == torch.float32 else dtype


def aligned_rows(data: Tensor) -> Tensor:
    """FP8 data whose rows are contiguous and start on 16 bytes, as the tensor cores read them.

    Casts write it so, but a saved-tensor hook may hand it back in any layout.
    """
    down, across = data.stride()
    if across == 1 and down % 16 == 0 and data.data_ptr() % 16 == 0:
        return data
    return data.clone(memory_format=torch.contiguous_format)
