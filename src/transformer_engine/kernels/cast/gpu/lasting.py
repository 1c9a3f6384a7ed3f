"""The cast of an unchanged weight under a delayed scale, which only the GPU knows."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...launch.backend import Chip
from ...launch.gpu import early
from ...launch.gpu.launcher import Count, Pointer, Scalars, Size, Stride, kernel
from ..formats import Lasting, ScaleRef
from . import scales

ROWS, COLS = tl.constexpr(64), tl.constexpr(128)


@kernel
@triton.jit
def _follow_scale(
    x: Pointer, data: Pointer, inverse: Scalars, seen: Scalars, given: Scalars, amax: Scalars,
    rows: Count, cols: Size, x_m: Stride, x_n: Stride, width: Size,
    TO_NAN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each program has tiles of its own, and notes in `seen` their scale and their amax."""
    if EARLY:
        early.release()
        early.wait()
    seen += 2 * tl.program_id(0)
    scale, largest = tl.load(given), tl.load(seen + 1)
    if tl.load(seen) != scale:
        across, largest = tl.cdiv(cols, COLS), tl.zeros((), tl.float32)
        for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * across, tl.num_programs(0)):
            m = (tile // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
            n = tile % across * COLS + tl.arange(0, COLS)
            at = x + m * x_m + n.to(tl.int64) * x_n
            v = tl.load(at, (m < rows) & (n < cols), other=0.0).to(tl.float32)
            own = scales.amax_of(v, None)
            v *= scales.nan_where_inf(scale, own) if TO_NAN else scale
            q = scales.narrowed(v, data.dtype.element_ty, rows)
            tl.store(data + m * width + n, q, (m < rows) & (n < width))
            largest = tl.maximum(largest, own)
        tl.debug_barrier()  # every thread has read `seen`
        tl.store(seen, scale)
        tl.store(seen + 1, largest)
        tl.store(inverse, scales.divide(1.0, scale), tl.program_id(0) == 0)
    if amax is not None:
        scales.record(amax, largest)


def follow_scale(x: Tensor, kept: Lasting, scale_ref: ScaleRef, chip: Chip) -> None:
    (scheme, data, inverse, _), seen = kept
    assert seen is not None
    _follow_scale(
        (seen.shape[0],), x, data, inverse, seen, scale_ref.scale, scale_ref.amax,
        *x.shape, *x.stride(), data.shape[1], scheme.inf_to_nan, chip.arch == 90, num_warps=8,
    )  # fmt: skip
