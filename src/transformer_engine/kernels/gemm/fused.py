"""A GEMM and the activation and cast that follow it: one kernel on Hopper, or else two."""

import torch
from torch import Tensor

from ..cast.activation import Activation
from ..cast.cast import Prologue, cast, has_few_rows, per_tensor
from ..cast.formats import PER_TENSOR, CastSpec, Encoded, ScaleRef
from ..launch.backend import Chip, fp8_chip_of
from . import gpu
from .choice import hopper_for, is_native, is_short, is_skinny
from .gemm import gemm
from .product import Product

#: From this depth on, a tile's multiplications last long enough to hide a gated gradient.
GATED_DEPTH = 8192


def _fusing_chip(product: Product) -> Chip | None:
    return hopper_for(product) if product.a.scheme.scaling in PER_TENSOR else None


def _can_encode(spec: CastSpec, scale_ref: ScaleRef) -> bool:
    """Whether an epilogue can, which needs the scale before the first tile is done."""
    return spec.scheme.scaling == "given" and spec.row and scale_ref.seed is None


def gemm_activation(
    product: Product, z: Tensor, activation: Activation, spec: CastSpec, scale_ref: ScaleRef
) -> Encoded:
    """Write the product to `z`, and encode its activation."""
    scaling, prologue = spec.scheme.scaling, Prologue("activation", None, activation)
    rows, cols = z.shape[0], prologue.width(z)
    chip = fp8_chip_of(z)
    is_plain = product.a.scheme.scaling in PER_TENSOR and is_native(product.a, product.b)
    if chip is not None and is_plain and is_skinny(product, chip, activates=True):
        if not has_few_rows(z, cols, spec, scale_ref):  # the same kernel, so that z is the same
            gpu.skinny.gemm(product, None, z, chip)
            return cast(z, spec, scale_ref, prologue)
        out = per_tensor(spec, rows, cols, z)
        gpu.skinny.gemm(product, None, z, chip, activation, out.row, scale_ref)
        return out
    chip = _fusing_chip(product)
    if chip is None or cols % 16 or not (scaling == "tensor" or _can_encode(spec, scale_ref)):
        return cast(gemm(product, out=z), spec, scale_ref, prologue)
    if scaling == "tensor":  # its scale is not known until the last tile is done
        amax = z.new_zeros(1, dtype=torch.float32)
        gpu.hopper.gemm(
            product, chip, z, None, "activation", activation, scale_ref=ScaleRef(amax=amax)
        )
        return cast(z, spec, scale_ref, prologue, amax)
    out = per_tensor(spec, rows, cols, z)
    gpu.hopper.gemm(product, chip, z, None, "activation", activation, out, scale_ref)
    return out


def gemm_activation_gradient(
    product: Product, z: Tensor, activation: Activation, spec: CastSpec, scale_ref: ScaleRef
) -> Encoded:
    """Encode the gradient of an activation at `z`. The product is that of its output."""
    chip = _fusing_chip(product)
    fits = _can_encode(spec, scale_ref) and z.is_contiguous()
    shallow = activation.gated and product.a.data.shape[1] < GATED_DEPTH
    if chip is None or not fits or (shallow and not is_short(product, chip)):
        dy = gemm(product)
        del product  # a step's memory peaks in the cast
        return cast(z, spec, scale_ref, Prologue("gradient", None, activation, dy))
    out = per_tensor(spec, z.shape[0], z.shape[1], z)
    gpu.hopper.gemm(product, chip, None, z, "gradient", activation, out, scale_ref)
    return out
