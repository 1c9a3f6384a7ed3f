"""What Hopper's warp-specialized Gluon kernels share: copies, barriers and products."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

#: A vector in shared memory, with no swizzle.
VECTOR = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# Triton 3.9 has only the first names, and 3.6 only the second.
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
load_elements = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def prefetch_lines(at: tl.tensor) -> None:
    """Bring the 128 bytes around each address into the L2 cache."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def new_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def next_stage(stage: tl.tensor, phase: tl.tensor, STAGES: tl.constexpr) -> tl.tuple:
    """A ring's next stage, and the parity of the lap that it is on."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.constexpr_function
def mma_layout(width: int, bits: int) -> gl.NVMMADistributedLayout:
    """That of a warp group's product of 64 rows and `width` columns, from operands of `bits`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def start_product(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Start `rows @ columns.T`, for 64 rows and a tile in shared memory.

    Rows that a loop keeps in registers are not safe: ptxas 12.8 and 12.9 may overwrite them with
    another product's operand of the same size.
    """
    WIDTH: tl.constexpr = columns.shape[0]
    unused = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH, columns.dtype.primitive_bitwidth))
    return hopper.warpgroup_mma(rows, columns.permute((1, 0)), unused, use_acc=False, is_async=True)
