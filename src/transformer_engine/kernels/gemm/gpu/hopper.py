"""Hopper's dense FP8 GEMM, with its fused epilogues. `hopper_loop` says how it runs."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon

from ...cast.activation import Activation
from ...cast.formats import BLOCKS, NO_SCALE, Encoded, ScaleRef
from ...cast.gpu import sums
from ...cast.gpu.cast import NO_ACTIVATION, NOTHING
from ...launch.backend import Chip
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, Tiles, kernel
from ...launch.trace import smaller
from ..product import Product, aligned_rows
from .hopper_epilogue import Outputs
from .hopper_loop import Scales, block_height, multiply
from .hopper_tiles import Tiling

AVAILABLE = not triton.knobs.runtime.interpret  # Gluon has no interpreter
BAND = 16


@kernel
@gluon.jit
def _hopper_gemm(
    a: Tiles, b: Tiles, a_scale: Scalars, b_scale: Scalars, bias: Pointer, totals: Pointer,
    out: Pointer, other: Pointer, row: Pointer, col: Pointer, partials: Pointer,
    given: Scalars, amax: Scalars, scale_inv: Scalars,
    rows: Count, cols: Size, depth: Count, col_width: Size, band: Count,
    a_down: Stride, a_across: Count, b_down: Stride, b_across: Count,
    BF16: tl.constexpr, SPLIT: tl.constexpr, SHARING: tl.constexpr, KIND: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    OFFSET: tl.constexpr, TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """`cols` is the product's width, or half of it before a gated activation."""
    # Before a gate, a tile's two halves come from the product's two halves.
    PAIRED: tl.constexpr = GATED and KIND == "activation"
    multiply(
        a, b, Scales(a_scale, a_down, a_across, 0), Scales(b_scale, b_down, b_across, 0), (0, 0),
        bias, totals,
        Tiling(
            rows, cols, depth, 128 if PAIRED else 256, cols if PAIRED else 128, band,
            1, None, None, 1,
        ),
        Outputs(out, None, other, None, row, col, col_width, partials, given, amax, scale_inv),
        BF16, SPLIT, SHARING, KIND, FUNCTION, GATED, ALPHA, LIMIT, OFFSET, TO_NAN, False,
    )  # fmt: skip


def gemm(
    product: Product, chip: Chip, out: Tensor | None, other: Tensor | None = None,
    kind: str = "none", function: Activation = NO_ACTIVATION,
    encoded: Encoded = NOTHING, scale_ref: ScaleRef = NO_SCALE,
) -> None:  # fmt: skip
    """Run the product, and then by `kind`:

    - "none": write it to `out`, plus `other`.
    - "accumulate": add it to `out`, which is float32.
    - "activation": write it to `out`, and its activation to `encoded`.
    - "gradient": as the gradient of the activation of `other`, write that of `other` to `encoded`.

    The last two need per-tensor scales.
    """
    (_, a, a_scale, _), (b_scheme, b, b_scale, _), dtype, split, bias = product
    assert a_scale is not None and b_scale is not None
    a, b = aligned_rows(a), aligned_rows(b)
    sharing, strides = 0, [0, 0, 0, 0]
    if b_scheme.scaling in BLOCKS:
        sharing, strides = BLOCKS[b_scheme.scaling][0], [*a_scale.stride(), *b_scale.stride()]
        split = True
    (rows, depth), cols, advance = a.shape, b.shape[0], 256
    if kind == "activation" and function.gated:
        cols, advance = cols // 2, 128
    down = -(-rows // 128)
    row, col, totals = encoded
    partials = None
    if totals is not None:
        blocks = 128 // block_height.fn(split) * down
        partials = a.new_empty((blocks, totals.shape[0]), dtype=torch.float32)
    _hopper_gemm(
        (smaller(down * -(-cols // advance), chip.processors),), (a, 128, 128), (b, 128, 128),
        a_scale, b_scale, bias, *((out, None) if kind == "accumulate" else (None, out)), other,
        row and row.data, col and col.data, partials, scale_ref.scale, scale_ref.amax,
        row and row.scale,
        rows, cols, depth, col.data.shape[1] if col else 0, BAND, *strides,
        dtype != torch.float16, split, sharing, kind, *function,
        row is not None and row.scheme.inf_to_nan, maxnreg=128,
    )  # fmt: skip
    if partials is not None and totals is not None:
        sums.add_rows(partials, totals)
