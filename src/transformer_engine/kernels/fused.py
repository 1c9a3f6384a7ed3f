"""A GEMM and the activation and cast that follow it."""

from torch import Tensor

from .activation import Activation
from .cast import Prologue, cast
from .formats import Encoded, Slot, Want
from .gemm import Product, gemm


def gemm_activation(
    product: Product, z: Tensor, activation: Activation, want: Want, slot: Slot
) -> Encoded:
    """Write the product to `z`, and encode its activation."""
    return cast(gemm(product, out=z), want, slot, Prologue("activation", None, activation))


def gemm_activation_gradient(
    product: Product, z: Tensor, activation: Activation, want: Want, slot: Slot
) -> Encoded:
    """Encode the gradient of an activation at `z`. The product is that of its output."""
    return cast(z, want, slot, Prologue("gradient", None, activation, gemm(product)))
