"""Kernels that start before the one ahead of them has ended: Hopper's programmatic launch.

When a kernel takes microseconds, the gaps between kernels take as long. The launcher starts any
kernel that calls `wait` early, and until that call it must neither read nor write a tensor.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import cuda

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_PREFETCH = tl.constexpr("""{
    .reg .pred wanted;
    setp.gt.s32 wanted, $2, 0;
    @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")


@triton.jit
def wait() -> None:
    """Wait until all earlier work on the stream has ended."""
    if _COMPILED:
        cuda.gdc_wait()


@triton.jit
def release() -> None:
    """Let the next kernel start, if it is one that waits."""
    if _COMPILED:
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(at: tl.tensor, size: tl.tensor) -> None:
    """Have the L2 cache fetch `size` bytes from each address, if any. 16 must divide both.

    It may come before `wait`, as all writes pass through that cache.
    """
    if _COMPILED:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [at, size], tl.int32, False, 1)
