"""The stage for a linear layer's `fp8_output` and `fp8_grad`."""

from dataclasses import dataclass

from ...kernels.cast.formats import CastSpec
from ..quantization.module_inputs import ModuleInputs
from ..quantization.policy import CUSTOM, in_layer
from ..quantization.quantized import TRANSPOSABLE, QuantizedData
from ..quantization.unwrapped import Unwrapped
from . import lazy
from .lazy import Value
from .stage import Backward, Forward, Setup, Stage


@dataclass(frozen=True)
class QuantizeResult(Stage):
    """Makes the value, or else its gradient, a quantized tensor that the next GEMM can read."""

    gradient: bool

    def forward(self, setup: Setup, module: ModuleInputs, x: Value) -> Forward:
        return Forward((x if self.gradient else self.quantized(setup, module, "output", x),))

    def backward(self, setup: Setup, module: ModuleInputs, saved: None, dy: Value) -> Backward:
        return Backward((self.quantized(setup, module, "grad_input", dy) if self.gradient else dy,))

    def quantized(self, setup: Setup, module: ModuleInputs, role: str, value: Value) -> Value:
        return quantized(setup, module, role, value, (role, 0))


def quantized(
    setup: Setup, module: ModuleInputs, role: str, value: Value, slot: tuple[str, int]
) -> Value:
    """`role` picks the scheme, and `slot` any delayed scale."""
    scheme = setup.policy.input if role == "output" else setup.policy.gradient
    if scheme.scaling == "none" and setup.policy.weight is not CUSTOM:
        return value
    x, shape = lazy.matrix(value), tuple(value.shape)
    if module.quantizers is not None:
        quantizer = module.quantizers.of(0)[role]
        x, scheme = quantizer.rounded(x), in_layer(quantizer.scheme)
    if scheme.scaling == "none":
        return lazy.shaped(x, shape)
    spec = CastSpec(scheme, col=scheme.scaling not in TRANSPOSABLE)
    data = QuantizedData.of(x, spec, module.scale_ref(*slot))
    result = Unwrapped(shape, x.dtype, scheme, data.row, data.col)
    return lazy.tensor(result) if setup.compiled else result  # an operator gives plain tensors
