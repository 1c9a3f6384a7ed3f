"""The path at which NVIDIA's library has `RMSNorm`."""

from .norms import RMSNorm

__all__ = ["RMSNorm"]
