"""The path at which NVIDIA's library has `LayerNorm`."""

from .norms import LayerNorm

__all__ = ["LayerNorm"]
