"""Matrix products of encoded operands, on whichever of cuBLAS, Triton and the reference serves."""

from torch import Tensor

from ..cast import gpu as cast_gpu
from ..cast.formats import HIGH_PRECISION, MICROSCALED, Operand
from ..launch import trace
from ..launch.backend import Chip, chip_of, fp8_chip_of
from . import blackwell, choice, cublas, gpu
from .product import Product


def gemm(product: Product, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The product plus `addend`. It is rounded first, unless `addend` is `out` itself."""
    a, b, dtype, _, bias = product
    rows, depth = a.data.shape
    if a.scheme.scaling == b.scheme.scaling == "none":
        chip = chip_of(a.data)
        plain = chip and a.data.dtype == dtype and dtype in choice.HALVES and rows >= 128
        if chip and plain and depth and choice.is_short(product, chip):
            return gpu.gemm.gemm(product, addend, out, chip)
        return cublas.high_precision(a.data, b.data, dtype, bias, addend, out)
    chip = fp8_chip_of(a.data)
    if chip and depth:
        if not choice.is_native(a, b):
            if blackwell.takes(product, chip):
                y = trace.call_opaque(blackwell.multiply, product, shapes=[(rows, b.data.shape[0])])
                return cublas.deliver(y, dtype, addend, out)
            return _emulated(product, addend, out, chip)
        if choice.is_skinny(product, chip) and _are_dense(addend, out):
            out = a.data.new_empty((rows, b.data.shape[0]), dtype=dtype) if out is None else out
            gpu.skinny.gemm(product, addend, out, chip)
            return out
        hopper = choice.suits_hopper(product, addend, out, chip)
        ours = choice.is_short(product, chip) or (
            hopper and choice.hopper_beats_cublas(product, addend, chip)
        )
        if not ours and choice.suits_cublas(product, out, chip):
            return cublas.scaled(product, addend, out)
        return (_hopper if hopper else gpu.gemm.gemm)(product, addend, out, chip)
    if a.data.is_meta:
        return a.data.new_empty((rows, b.data.shape[0]), dtype=dtype) if out is None else out
    return cublas.dequantized(product, addend, out)


def _are_dense(addend: Tensor | None, out: Tensor | None) -> bool:
    """Whether any that are given are contiguous, and they are not the same."""
    if addend is not None and (addend is out or not addend.is_contiguous()):
        return False
    return out is None or out.is_contiguous()


def _hopper(product: Product, addend: Tensor | None, out: Tensor | None, chip: Chip) -> Tensor:
    if out is not None and addend is out:
        gpu.hopper.gemm(product, chip, out, kind="accumulate")
        return out
    if out is None:
        a, b = product.a.data, product.b.data
        out = a.new_empty((a.shape[0], b.shape[0]), dtype=product.dtype)
    gpu.hopper.gemm(product, chip, out, addend)
    return out


def _emulated(product: Product, addend: Tensor | None, out: Tensor | None, chip: Chip) -> Tensor:
    """A product of decoded operands. MXFP8 and NVFP4 are exact in bf16; others need float32."""
    a, b = product.a, product.b
    if a.scheme.scaling in MICROSCALED and a.scheme.scaling[:2] == b.scheme.scaling[:2]:
        product = product._replace(a=cast_gpu.decode.widened(a), b=cast_gpu.decode.widened(b))
        if choice.widened_suits_cublas(product, out, chip):
            return cublas.widened(product, addend, out)
        scales: tuple[Tensor | None, ...] = None, None
        if a.amax is not None and b.amax is not None:
            factors = cast_gpu.decode.factors(a.amax, b.amax, 1.0)
            scales = factors[:1], factors[1:]
        a, b = (Operand(HIGH_PRECISION, it.data, scale) for it, scale in zip(product[:2], scales))
    else:
        left, right = cublas.decoded_pair(a, b)
        a, b = Operand(HIGH_PRECISION, left), Operand(HIGH_PRECISION, right)
    return gpu.gemm.gemm(product._replace(a=a, b=b), addend, out, chip)
