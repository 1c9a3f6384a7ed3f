"""The path at which NVIDIA's library has `LayerNormLinear`."""

from .linear import LayerNormLinear

__all__ = ["LayerNormLinear"]
