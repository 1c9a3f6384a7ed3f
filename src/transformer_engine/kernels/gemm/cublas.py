"""Products on cuBLAS, and the reference for a CPU."""

import torch
from torch import Tensor

from ... import _torch_private as private
from ..cast import gpu as cast_gpu
from ..cast.cast import decode
from ..cast.formats import Operand
from . import gpu
from .product import Product, aligned_rows, bias_dtype


def high_precision(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    addend: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """The product of two plain matrices."""
    if a.dtype != dtype:  # a weight's gradient, kept more exactly than its operands
        if not (a.is_cuda and dtype == torch.float32 and out is not None and a.shape[1]):
            return deliver(torch.mm(a.float(), b.float().t()), dtype, addend, out)
        return torch.addmm(out, a, b.t(), out_dtype=dtype, beta=int(addend is out), out=out)
    if out is not None and addend is out:
        return out.addmm_(a, b.t())
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    if out is None or results_may_be_kept():
        y = torch.nn.functional.linear(a, b, bias)
        return deliver(y, y.dtype, addend, out)
    y = torch.mm(a, b.t(), out=out) if bias is None else torch.addmm(bias, a, b.t(), out=out)
    return y if addend is None else y.add_(addend)


def scaled(product: Product, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """An FP8 product that `choice.suits_cublas`."""
    a, b, dtype, split, bias = product
    if bias is not None and (bias.dtype != dtype or bias.data_ptr() % 16):
        bias = bias.to(dtype, copy=True)
    a, b = (Operand(each.scheme, aligned_rows(each.data), _scales(each)) for each in (a, b))
    y = out
    if y is None or addend is out:
        y = a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    gpu.cublaslt.gemm(Product(a, b, dtype, split, bias), y)
    if out is not None and addend is out:
        return out.add_(y)
    return y if addend is None else y.add_(addend)


def widened(product: Product, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """A product that `choice.widened_suits_cublas`."""
    a, b, dtype, _, bias = product
    if bias is not None and (bias.dtype != dtype or bias.data_ptr() % 16):
        product = product._replace(bias=bias.to(dtype, copy=True))
    accumulates, factors = out is not None and addend is out, None
    if a.amax is not None and b.amax is not None:
        factors = cast_gpu.decode.factors(a.amax, b.amax, float(accumulates))
    if out is None:
        out = a.data.new_empty((a.data.shape[0], b.data.shape[0]), dtype=dtype)
    gpu.cublaslt.widened_gemm(product, out, accumulates, factors)
    return out if addend is None or accumulates else out.add_(addend)


def _scales(operand: Operand) -> Tensor:
    """Its scales as cuBLAS needs them: on 16 bytes, and laid out as `formats.allocate` does it.

    A saved-tensor hook, or the slice of one expert, may have left them otherwise.
    """
    scale = operand.scale
    assert scale is not None
    strides = scale.stride()
    if scale.dim() == 2:
        strides = (1, scale.shape[0]) if operand.scheme.scaling == "block" else (scale.shape[1], 1)
    if scale.stride() == strides and scale.data_ptr() % 16 == 0:
        return scale
    return scale.new_empty_strided(scale.shape, strides).copy_(scale)


def dequantized(product: Product, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """The reference for any quantized product: decode both operands, and multiply in float32."""
    a, b, dtype, _, bias = product
    if bias is not None:
        bias = bias.to(bias_dtype(dtype)).float()
    y = high_precision(*decoded_pair(a, b), torch.float32, bias, None, None)
    return deliver(y, dtype, addend, out)


def decoded_pair(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    left, right = decode(a, torch.float32), decode(b, torch.float32)
    depth = min(left.shape[1], right.shape[1])  # schemes pad differently
    return left[:, :depth], right[:, :depth]


def results_may_be_kept() -> bool:
    """Whether a user's dispatch mode is active. Selective checkpointing is one.

    It keeps a matmul's result and returns that when the call repeats, writing no `out`.
    """
    return private.dispatch_mode_count() > 0


def deliver(y: Tensor, dtype: torch.dtype, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """A library's new result, with `gemm`'s `addend` and `out` applied."""
    if out is not None and addend is out:
        return out.add_(y)
    if out is not None:
        y = out.copy_(y)
    elif y.dtype != dtype or (addend is not None and results_may_be_kept()):
        y = y.to(dtype, copy=True)
    return y if addend is None else y.add_(addend)
