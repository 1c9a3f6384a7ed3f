"""The gradient of attention's sinks, in one launch and in a fixed order."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...launch.gpu.launcher import Count, Scalars, kernel

_BLOCK = tl.constexpr(4096)


@kernel
@triton.jit
def _sink_gradient(
    result: Scalars, sinks: Scalars, lse: Scalars, delta: Scalars, rows: Count, queries: Count
) -> None:
    head, heads = tl.program_id(0), tl.num_programs(0)
    sink, total = tl.load(sinks + head), tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, rows, _BLOCK):
        i = start + tl.arange(0, _BLOCK)
        at = ((i // queries).to(tl.int64) * heads + head) * queries + i % queries
        logits = sink - tl.load(lse + at, i < rows, 0.0)
        weights = tl.exp(tl.minimum(logits, 0.0, tl.PropagateNan.ALL))
        total += weights * tl.load(delta + at, i < rows, 0.0)
    tl.store(result + head, -tl.sum(total))


def gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """As `attention.sink_gradient`, for dense statistics."""
    batch, heads, queries = lse.shape
    result, rows = sinks.new_empty(sinks.shape), batch * queries
    _sink_gradient((heads,), result, sinks.contiguous(), lse, delta, rows, queries, num_warps=16)
    return result
