"""The few CUDA driver calls that load and start a compiled kernel.

Triton's own launcher builds a C extension for each kernel signature. Calling the driver needs
no C compiler, and takes a fraction of the host time.
"""

import contextlib
import ctypes
import functools
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from .... import _torch_private as private
from ..trace.program import Program

CELL = 128  # bytes set aside for each argument: enough for a tensor map
MAX_ARGUMENTS = 112
#: The layout of CUlaunchConfig (grid, block, shared memory, stream, no attributes), as one cell.
CONFIG_FORMAT = "<7I4xQ88x"
#: The same with attributes, and those that let a kernel start early: their address and number.
EARLY_CONFIG_FORMAT = "<7I4xQQI76x"
_PROGRAMMATIC_STREAM_SERIALIZATION = (c_uint64 * 9)(6, 1)  # a CUlaunchAttribute
EARLY = ctypes.addressof(_PROGRAMMATIC_STREAM_SERIALIZATION), 1

_MAX_DYNAMIC_SHARED_SIZE = 8  # CUfunction_attribute
_MAP_ARGUMENTS = struct.Struct("<5Q5Q5I5I")  # a tensor map's sizes, strides, block and steps
_L2_PROMOTION_128B = 2  # CUtensorMapL2promotion
_UNSIGNED_OF_SIZE = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType: a copy only needs the width
_FAR = 1 << 30  # see `heads_map`


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        message = c_char_p()
        _cuda().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error {status} while {doing}: {(message.value or b'').decode()}")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _check(_cuda().cuDeviceGet(byref(device), index), f"opening GPU {index}")
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), device), f"opening GPU {index}")
    return context


@contextlib.contextmanager
def _under(index: int) -> Iterator[None]:
    _check(_cuda().cuCtxPushCurrent_v2(_primary_context(index)), f"switching to GPU {index}")
    try:
        yield
    finally:
        _cuda().cuCtxPopCurrent_v2(byref(c_void_p()))


def load(binary: bytes, name: str, shared_memory: int, index: int) -> c_void_p:
    """Load one kernel onto a GPU."""
    module, function, doing = c_void_p(), c_void_p(), f"loading {name}"
    with _under(index):
        _check(_cuda().cuModuleLoadData(byref(module), binary), doing)
        _check(_cuda().cuModuleGetFunction(byref(function), module, name.encode()), doing)
        _check(_cuda().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, shared_memory), doing)
    return function


@functools.lru_cache(maxsize=8192)
def tensor_map(
    index: int,
    address: int,
    shape: tuple[int, int],
    stride: int,
    itemsize: int,
    block: tuple[int, int],
    swizzle: int,
) -> bytes:
    """Describe a matrix to the copy engine. The allocator repeats addresses from step to step."""
    return _encode(index, address, shape, (stride,), itemsize, block, swizzle)


@functools.lru_cache(maxsize=8192)
def heads_map(
    index: int,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    itemsize: int,
    block: tuple[int, ...],
    swizzle: int,
) -> tuple[bytes, int, int, int, int]:
    """Describe [batch, heads, tokens, channels] so that a copy can stop at any token.

    The copy engine clips a tile only at the end of a dimension. So tokens get two: the token at
    which the copy stops, and 2^30 rows that end there. A copy of n tokens starts n rows before that
    end, and its other rows read as zeros, and are not written.

    Another dimension takes those 2^30 rows off the address again, by wrapping it around 2^64. The
    map cannot just start earlier: the engine reads its first address for a tile that is all zeros.
    That leaves one dimension for batch and heads. The numbers after the map are `heads.corner`'s.
    """
    batch, heads, tokens, channels = shape
    # The stride of a dimension of 1 can be anything, and the driver checks them all.
    item, head, token = (stride if n > 1 else 0 for n, stride in zip(shape[:3], strides))
    unit, token = math.gcd(item, head) or 16, token or 16
    places = ((batch - 1) * item + (heads - 1) * head) // unit + 1
    if places >= 1 << 31:
        raise ValueError(f"strides {strides} lead too far for the copy engine: copy the tensor")
    sizes = _FAR + 1, places, tokens + 1, _FAR, channels
    steps = (1 << 34) - token, unit, token, token
    described = _encode(index, address, sizes, steps, itemsize, block, swizzle)
    return described, item // unit, head // unit, _FAR, _FAR


def _encode(
    index: int, address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int,
    block: Sequence[int], swizzle: int,
) -> bytes:  # fmt: skip
    """`strides` leaves out the last dimension's. The driver lists dimensions from the last."""
    room, at, unused = _scratch.room, _scratch.parts, (0,) * (5 - len(shape))
    _MAP_ARGUMENTS.pack_into(
        room, 0, *shape[::-1], *unused, *[n * itemsize for n in strides[::-1]], 0, *unused,
        *block[::-1], *unused, 1, 1, 1, 1, 1,
    )  # fmt: skip
    is_bound = _scratch.has_context and index == private.current_device()
    with contextlib.nullcontext() if is_bound else _under(index):
        status = _cuda().cuTensorMapEncodeTiled(
            at[0], _UNSIGNED_OF_SIZE[itemsize], len(shape), c_void_p(address), *at[1:],
            0, swizzle, _L2_PROMOTION_128B, 0,
        )  # fmt: skip
    if status:
        _check(status, f"describing a tensor of {list(shape)}")
    return ctypes.string_at(at[0], CELL)


class _Scratch(threading.local):
    """A thread's launch configuration and argument cells, with the addresses of the cells."""

    def __init__(self) -> None:
        self.cells = (c_uint64 * (CELL // 8 * (MAX_ARGUMENTS + 1)))()
        first = ctypes.addressof(self.cells) + CELL
        self.addresses = (c_void_p * MAX_ARGUMENTS)(
            *range(first, first + CELL * MAX_ARGUMENTS, CELL)
        )
        self.has_context = False
        # For `tensor_map`: the driver's four arrays, and after them its aligned result.
        self.room = (c_uint64 * (3 * CELL // 8))()
        start = ctypes.addressof(self.room)
        result = (start + 2 * CELL - 1) // CELL * CELL
        self.parts = [c_void_p(at) for at in (result, start, start + 40, start + 80, start + 100)]


_scratch = _Scratch()


def scratch_for(index: int) -> tuple[Any, Any]:
    """This thread's cells and their addresses, for launches on its current GPU, `index`."""
    scratch = _scratch
    if not scratch.has_context:  # PyTorch binds a new thread to its GPU only when it must
        _check(_cuda().cuCtxSetCurrent(_primary_context(index)), f"switching to GPU {index}")
        scratch.has_context = True
    return scratch.cells, scratch.addresses


def launch(function: c_void_p, layout: struct.Struct, index: int, *values: object) -> None:
    """Start `function` on GPU `index`. `values` are the configuration and then the arguments."""
    layout.pack_into(_scratch.cells, 0, *values)
    if index != private.current_device():
        with _under(index):
            status = _cuda().cuLaunchKernelEx(_scratch.cells, function, _scratch.addresses, None)
    else:
        cells, addresses = scratch_for(index)
        status = _cuda().cuLaunchKernelEx(cells, function, addresses, None)
    if status:
        _check(status, "starting a kernel")


def write_launch(
    program: Program, function: c_void_p, layout: struct.Struct, values: Sequence[str]
) -> None:
    """Add a `launch` on the current GPU to a trace. `values` may name its stream as `stream`."""
    if not program.preamble:
        index = program.device.index
        program.preamble.append(f"cells, addresses = {program.call(scratch_for, index)}")
        program.preamble.append(f"stream = {program.call(private.current_stream, index)}")
    start, check = program.source(_cuda().cuLaunchKernelEx), program.source(_check)
    pack = f"{program.source(layout.pack_into)}(cells, 0, {', '.join(values)})"
    started = f"{start}(cells, {program.source(function)}, addresses, None)"
    program.write(f"{pack}; (status := {started}) and {check}(status, 'starting a kernel')")
