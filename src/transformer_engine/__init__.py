"""Transformer Engine on Triton: FP8 and FP4 Transformer training for PyTorch, in pure Python."""

from . import common, pytorch
from ._version import __version__

__all__ = ["__version__", "common", "pytorch"]
