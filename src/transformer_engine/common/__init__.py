"""Framework-independent definitions."""

from . import recipe

__all__ = ["recipe"]
