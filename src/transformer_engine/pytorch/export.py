"""ONNX export, which is not built."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """A context that does nothing when disabled, and raises NotImplementedError otherwise."""
    if enabled:
        raise NotImplementedError("onnx_export(enabled=True) is not supported")
    yield
