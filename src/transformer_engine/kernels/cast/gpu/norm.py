"""LayerNorm and RMSNorm. A program holds whole rows."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import Chip, next_power_of_2
from ...launch.gpu import early
from ...launch.gpu.launcher import Count, Pointer, Real, Scalars, Size, Stride, kernel
from ...launch.trace import smaller
from ..formats import NO_SCALE, Operand, ScaleRef
from ..norm import Norm
from . import few_rows, scales, sums


@triton.jit
def gain(gamma: tl.tensor, n: tl.tensor, mask: tl.tensor, PLUS_ONE: tl.constexpr) -> tl.tensor:
    weights = tl.load(gamma + n, mask, other=0.0).to(tl.float32)
    if PLUS_ONE:
        weights += 1
    return weights


@triton.jit
def _mean(x: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Of each row. `/` may be off in its last bit, and equal values would then not cancel."""
    return tl.math.div_rn(tl.sum(x, 1, keep_dims=True), cols.to(tl.float32))


@triton.jit
def standardized(
    x: tl.tensor, stats: tl.tensor, m: tl.tensor, rows: tl.tensor, CENTERED: tl.constexpr
) -> tl.tuple:
    """Rows `m` with zero mean and unit deviation, and their inverse deviations."""
    if CENTERED:
        x -= tl.load(stats + rows + m, m < rows, other=0.0)
    inverse = tl.load(stats + m, m < rows, other=0.0)
    return x * inverse, inverse


@triton.jit
def normalized(
    x: tl.tensor, stats: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    m: tl.tensor, n: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    CENTERED: tl.constexpr, PLUS_ONE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The norm's result for the tile at rows `m` and columns `n`. Its padding may not be zero."""
    y = standardized(x, stats, m, rows, CENTERED)[0] * gain(gamma, n, n < cols, PLUS_ONE)
    if beta is not None:
        y += tl.load(beta + n, n < cols).to(tl.float32)
    return y


@kernel
@triton.jit
def _norm_forward(
    x: Pointer, gamma: Pointer, beta: Pointer, stats: Pointer,
    y: Pointer, amaxes: Scalars, given: Scalars, y_scale: Scalars,
    rows: Count, cols: Size, x_m: Stride, eps: Real,
    CENTERED: tl.constexpr, PLUS_ONE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    ENCODES: tl.constexpr, TO_NAN: tl.constexpr,
) -> None:  # fmt: skip
    """If it ENCODES a few rows, `y` and the three after it are for `few_rows.hand_over`."""
    if ENCODES:
        early.release()
        early.wait()
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.arange(0, COLS)[None, :]
    mask = (m < rows) & (n < cols)
    values = tl.load(x + m * x_m + n, mask, other=0.0).to(tl.float32)
    if CENTERED:
        mean = _mean(values, cols)
        tl.store(stats + rows + m, mean, m < rows)
        values = tl.where(mask, values - mean, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / cols + eps)
    tl.store(stats + m, inverse, m < rows)
    if y is not None:
        values = values * inverse * gain(gamma, n, n < cols, PLUS_ONE)
        if beta is not None:
            values += tl.load(beta + n, n < cols).to(tl.float32)
        if ENCODES:
            if given is None:
                values = scales.rounded(values, x.dtype.element_ty)
            values = tl.where(mask, values, 0.0)
            # Wider stores would regroup the sums above, which must match training's bit for bit.
            at = m * cols + tl.max_contiguous(n, (1, 128 // x.dtype.element_ty.primitive_bitwidth))
            few_rows.hand_over(values, y, at, mask, amaxes, given, y_scale, TO_NAN)
        else:
            tl.store(y + m * cols + n, values, mask)


@kernel
@triton.jit
def _norm_backward(
    x: Pointer, dy: Pointer, addend: Pointer, gamma: Pointer, stats: Pointer,
    dx: Pointer, partials: Pointer, rows: Count, cols: Size, x_m: Stride,
    CENTERED: tl.constexpr, PLUS_ONE: tl.constexpr, BETA: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    program, programs = tl.program_id(0), tl.num_programs(0)
    n = tl.arange(0, COLS)[None, :]
    weights = gain(gamma, n, n < cols, PLUS_ONE)
    dgamma = tl.zeros((ROWS, COLS), tl.float32)
    dbeta = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(program * ROWS, rows, programs * ROWS):
        m = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        mask = (m < rows) & (n < cols)
        values = tl.load(x + m * x_m + n, mask, other=0.0).to(tl.float32)
        grad = tl.load(dy + m * cols + n, mask, other=0.0).to(tl.float32)
        if addend is not None:
            extra = tl.load(addend + m * cols + n, mask)
        unit, inverse = standardized(values, stats, m, rows, CENTERED)
        dgamma += grad * unit
        dbeta += grad
        grad *= weights
        inner = grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / cols)
        if CENTERED:
            inner -= _mean(grad, cols)
        result = inner * inverse
        if addend is not None:
            result = result.to(dx.dtype.element_ty).to(tl.float32) + extra.to(tl.float32)
        tl.store(dx + m * cols + n, result, mask)
    if partials is not None:
        tl.store(partials + program * cols + n, tl.sum(dgamma, 0, keep_dims=True), n < cols)
        if BETA:
            below = partials + (programs + program) * cols
            tl.store(below + n, tl.sum(dbeta, 0, keep_dims=True), n < cols)


@functools.lru_cache(maxsize=256)
def _tiling(cols: int, per_thread: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    width = next_power_of_2(cols)
    warps = min(max(width // (32 * per_thread), 4), 16)
    return max(32 * warps * per_thread // width, 1), width, warps


def _rows_contiguous(x: Tensor) -> Tensor:
    # A sum's order follows the layout, and strides must not change the result.
    return x if x.stride(1) == 1 else x.contiguous()


def forward(
    x: Tensor, norm: Norm, y: Tensor | None, out: Operand | None = None,
    scale_ref: ScaleRef = NO_SCALE,
) -> None:  # fmt: skip
    """Write the statistics, and any result: to `y`, or for a few rows, encoded to `out`."""
    centered, eps, plus_one, gamma, beta, stats = norm
    x = _rows_contiguous(x)
    rows, cols = x.shape[0], int(x.shape[1])
    height, width, warps = _tiling(cols, 32)
    programs = -(-rows // height)
    handover = out and few_rows.Handover(out, scale_ref, x.dtype, programs)
    results = handover.tensors if handover else (y, None, None, None)
    _norm_forward(
        (programs,), x, gamma, beta, stats, *results,
        rows, cols, x.stride(0), eps, centered, plus_one, height, width,
        out is not None, out is not None and out.scheme.inf_to_nan, num_warps=warps,
    )  # fmt: skip
    if handover:
        handover.finish()


def backward(
    x: Tensor, dy: Tensor, norm: Norm, dx: Tensor, dgamma: Tensor | None, dbeta: Tensor | None,
    addend: Tensor | None, chip: Chip,
) -> None:  # fmt: skip
    x = _rows_contiguous(x)
    rows, cols = x.shape[0], int(x.shape[1])
    height, width, warps = _tiling(cols, 16)
    programs = smaller(-(-rows // height), chip.processors * 16 // warps)
    partials = None
    if dgamma is not None:
        partials = x.new_empty((programs * (1 if dbeta is None else 2), cols), dtype=torch.float32)
    _norm_backward(
        (programs,), x, dy.contiguous(), addend if addend is None else addend.contiguous(),
        norm.gamma, norm.stats, dx, partials, rows, cols, x.stride(0),
        norm.centered, norm.zero_centered_gamma, dbeta is not None, height, width, num_warps=warps,
    )  # fmt: skip
    if partials is not None and dgamma is not None:
        sums.add_rows(partials, dgamma, dbeta)
