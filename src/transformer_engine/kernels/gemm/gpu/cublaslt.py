"""Quantized products on cuBLASLt, the library behind PyTorch's `scaled_mm`.

PyTorch describes the problem and asks for an algorithm anew in each call, which takes the host
longer than a mid-sized product takes the GPU. Here each problem is planned once, and a launch needs
only addresses. The library counts in columns, so its first operand is our second.
"""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int8, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _torch_private as private
from ...launch import trace
from ...launch.backend import round_up
from ..product import Product

#: The most workspace that an algorithm may ask for. It is PyTorch's limit, so both choose alike.
MOST_WORKSPACE = 1 << 20

# From cublasLt.h and library_types.h.
_TYPES = {
    torch.float32: 0, torch.float16: 2, torch.bfloat16: 14,
    torch.float8_e4m3fn: 28, torch.float8_e5m2: 29,
}  # fmt: skip
_SCALE_MODES = {"block": 4, "tile": 5}
_COMPUTE_32F, _WITH_BIAS, _MAX_WORKSPACE_BYTES = 68, 4, 1
_TRANSA, _EPILOGUE, _BIAS_POINTER, _A_SCALE_POINTER, _B_SCALE_POINTER = 3, 7, 8, 17, 18
_FAST_ACCUM, _BIAS_DATA_TYPE, _A_SCALE_MODE, _B_SCALE_MODE = 25, 26, 31, 32
_POINTER_MODE, _TRANSB, _ON_DEVICE, _REDUCTION_SCHEMES, _IN_COMPUTE_TYPE = 2, 4, 1, 3, 2
_Opaque = c_uint64 * 64  # room for any of the library's descriptions
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int32 * 6))


class _Matrix(NamedTuple):
    rows: int
    stride: int
    dtype: torch.dtype
    scaling: str
    by_columns: bool = False  # `stride` then leads from one column to the next


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cuBLASLt error {status} in {name}")


def _described(kind: str, *arguments: Any) -> Any:
    """A description in our own memory, which Python frees."""
    _call(f"{kind}Init_internal", room := _Opaque(), c_size_t(ctypes.sizeof(room)), *arguments)
    return room


def _set(kind: str, description: Any, attribute: int, value: Any) -> None:
    size = c_size_t(ctypes.sizeof(value))
    _call(f"{kind}SetAttribute", description, attribute, byref(value), size)


def _layout(dtype: torch.dtype, *sizes: int) -> Any:
    return _described("MatrixLayout", _TYPES[dtype], *map(c_uint64, sizes))


@functools.cache
def _handle(index: int) -> c_void_p:
    with torch.cuda.device(index):
        _call("Create", byref(handle := c_void_p()))
    return handle


@functools.lru_cache(maxsize=1024)
def _plan(
    thread: int, index: int, a: _Matrix, b: _Matrix, depth: int, dtype: torch.dtype,
    is_fast: bool, has_bias: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """The operation, three layouts and an algorithm. Each thread writes addresses to its own."""
    operation, somewhere = _described("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32]), 256
    preference = _described("MatmulPreference")
    settings: dict[int, Any] = {_TRANSA: c_int32(not b.by_columns), _TRANSB: c_int32(a.by_columns)}
    if a.dtype.itemsize == 1:
        settings[_FAST_ACCUM] = c_int8(is_fast)
        settings |= dict.fromkeys((_A_SCALE_POINTER, _B_SCALE_POINTER), c_void_p(somewhere))
    else:
        settings[_POINTER_MODE] = c_int32(_ON_DEVICE if a.scaling.startswith("nv") else 0)
        _set("MatmulPreference", preference, _REDUCTION_SCHEMES, c_int32(_IN_COMPUTE_TYPE))
    if a.scaling in _SCALE_MODES:
        settings[_A_SCALE_MODE] = c_int32(_SCALE_MODES[b.scaling])
        settings[_B_SCALE_MODE] = c_int32(_SCALE_MODES[a.scaling])
    if has_bias:
        settings[_EPILOGUE], settings[_BIAS_DATA_TYPE] = map(c_int32, (_WITH_BIAS, _TYPES[dtype]))
        settings[_BIAS_POINTER] = c_void_p(somewhere)
    for attribute, value in settings.items():
        _set("MatmulDesc", operation, attribute, value)
    first, second = (
        _layout(it.dtype, *((it.rows, depth) if it.by_columns else (depth, it.rows)), it.stride)
        for it in (b, a)
    )
    result = _layout(dtype, b.rows, a.rows, b.rows)
    _set("MatmulPreference", preference, _MAX_WORKSPACE_BYTES, c_size_t(MOST_WORKSPACE))
    choice, layouts = _Choice(), (first, second, result, result)
    with torch.cuda.device(index):
        _call(
            "MatmulAlgoGetHeuristic", _handle(index), operation, *layouts, preference, 1,
            byref(choice), byref(found := c_int32()),
        )  # fmt: skip
    if not found.value:
        raise RuntimeError(f"cuBLASLt has no algorithm for {a} times {b} in {dtype}")
    return _handle(index), operation, first, second, result, byref(choice), choice.workspace


def _workspace_for(problem: tuple[Any, ...]) -> int:
    """In bytes. It is rounded up, so that one trace serves the algorithms of many sizes."""
    return round_up(max(_plan(threading.get_ident(), *problem)[-1], 1), 1 << 16)


_POINTER_SIZE = c_size_t(8)


def _start(
    problem: tuple[Any, ...], a: int, b: int, a_scale: int, b_scale: int, bias: int | None,
    out: int, workspace: int,
) -> None:  # fmt: skip
    handle, operation, first, second, result, choice, size = _plan(threading.get_ident(), *problem)
    library = _library()
    point = library.cublasLtMatmulDescSetAttribute
    status = (
        point(operation, _A_SCALE_POINTER, byref(c_void_p(b_scale)), _POINTER_SIZE)
        or point(operation, _B_SCALE_POINTER, byref(c_void_p(a_scale)), _POINTER_SIZE)
        or (bias and point(operation, _BIAS_POINTER, byref(c_void_p(bias)), _POINTER_SIZE))
        or library.cublasLtMatmul(
            handle, operation, _ONE, c_void_p(b), first, c_void_p(a), second, _ZERO, None, result,
            c_void_p(out), result, choice, c_void_p(workspace), c_size_t(size),
            c_void_p(private.current_stream(problem[0])),
        )
    )  # fmt: skip
    if status:
        raise RuntimeError(f"cuBLASLt error {status} in Matmul")


def gemm(product: Product, out: Tensor) -> None:
    """Write a product whose operands, scales and bias are laid out as the library reads them."""
    a, b, dtype, split, bias = product
    left, right = (
        _Matrix(each.data.shape[0], each.data.stride(0), each.data.dtype, each.scheme.scaling)
        for each in (a, b)
    )
    is_fast, index = not split and left.scaling not in _SCALE_MODES, out.get_device()
    problem = index, left, right, a.data.shape[1], dtype, is_fast, bias is not None
    workspace = out.new_empty(trace.guard(_workspace_for, problem), dtype=torch.uint8)
    with torch.cuda.device(index):
        trace.call_on_addresses(
            _start, problem, a.data, b.data, a.scale, b.scale, bias, out, workspace
        )


def _start_widened(
    problem: tuple[Any, ...], a: int, b: int, bias: int | None, out: int, workspace: int,
    accumulates: bool, factors: int | None,
) -> None:  # fmt: skip
    handle, operation, first, second, result, choice, size = _plan(threading.get_ident(), *problem)
    alpha, beta = _ONE, _ONE if accumulates else _ZERO
    if bias:
        _set("MatmulDesc", operation, _BIAS_POINTER, c_void_p(bias))
    _call(
        "Matmul", handle, operation, c_void_p(factors) if factors else alpha, c_void_p(b), first,
        c_void_p(a), second, c_void_p(factors + 4) if factors else beta, c_void_p(out), result,
        c_void_p(out), result, choice, c_void_p(workspace), c_size_t(size),
        c_void_p(private.current_stream(problem[0])),
    )  # fmt: skip


def widened_gemm(product: Product, out: Tensor, accumulates: bool, factors: Tensor | None) -> None:
    """Write or add a product of widened operands. NVFP4 needs alpha and beta, as `factors`."""
    a, b, dtype, _, bias = product
    matrices = []
    for scheme, data, _, _ in (a, b):
        by_columns = data.stride(1) != 1
        stride = data.stride(1 if by_columns else 0)
        matrices.append(_Matrix(data.shape[0], stride, data.dtype, scheme.scaling, by_columns))
    index = out.get_device()
    problem = index, *matrices, a.data.shape[1], dtype, False, bias is not None
    workspace = out.new_empty(trace.guard(_workspace_for, problem), dtype=torch.uint8)
    with torch.cuda.device(index):
        trace.call_on_addresses(
            _start_widened, problem, a.data, b.data, bias, out, workspace, accumulates, factors
        )
