"""Two ways to exercise the Triton kernels with no GPU: interpret them, or only compile them."""

import contextlib
from unittest import mock

import numpy as np
import torch

from transformer_engine.engine.runtime import compiled, plan
from transformer_engine.kernels.launch import backend
from transformer_engine.kernels.launch.trace import cache

#: Few processors, so that persistent kernels loop at small sizes.
CHIPS = {
    80: backend.Chip(80, 3, 166912),
    89: backend.Chip(89, 3, 101376),
    90: backend.Chip(90, 3, 232448),
    100: backend.Chip(100, 3, 232448),
    120: backend.Chip(120, 3, 101376),
}


@contextlib.contextmanager
def fresh_traces():
    """Forget all launch traces, before and after: those of one path must not serve another."""

    def forget():
        plan.graph_of.cache_clear()
        for graph in compiled._graphs.values():
            graph.plan.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


@contextlib.contextmanager
def untraced():
    """Run every pass stage by stage."""
    with fresh_traces(), mock.patch.object(cache, "_obstacle", lambda _: "a test rules it out"):
        yield


@contextlib.contextmanager
def outcomes():
    """Yields a list that gets, for each pass, "replayed", "traced", or why it was neither."""
    seen, run = [], cache.TraceCache.run

    def noted(*args):
        result, how = run(*args)
        seen.append({cache.Trace: "replayed", cache.NewTrace: "traced"}.get(type(how), how))
        return result, how

    with mock.patch.object(cache.TraceCache, "run", noted):
        yield seen


def both_ways(run):
    """Run a function without traces and with them. Some passes must be replayed, all faithfully."""
    with untraced():
        expected = run()
    with fresh_traces(), outcomes() as seen:
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert "replayed" in seen
    return seen


@contextlib.contextmanager
def interpreted():
    """Run the Triton kernels on CPU tensors. Needs TRITON_INTERPRET=1 before Triton's import."""
    from support import interpreter

    interpreter.prepare()
    with (
        mock.patch.object(backend, "simulated", CHIPS[90]),
        np.errstate(all="ignore"),
        fresh_traces(),
    ):
        yield


@contextlib.contextmanager
def host_only():
    """Take the host's path to every Triton kernel, and start none: results are unwritten memory."""
    from transformer_engine.kernels.launch.gpu.launcher import Kernel

    with (
        mock.patch.object(backend, "simulated", CHIPS[90]),
        mock.patch.object(Kernel, "interpret", lambda *_: None),
        fresh_traces(),
    ):
        yield


@contextlib.contextmanager
def compiled_only(arch):
    """Compile each kernel that CPU tensors reach, and run none. Needs TRITON_INTERPRET unset.

    Yields the list of what was compiled.
    """
    from transformer_engine.kernels.launch.gpu.launcher import Kernel

    built = []

    def build(kernel, grid, arguments):
        compiled = kernel.compile(arguments, arch)
        assert compiled.metadata.shared <= CHIPS[arch].shared_memory, compiled.name
        built.append(compiled)

    with (
        mock.patch.object(backend, "simulated", CHIPS[arch]),
        mock.patch.object(Kernel, "interpret", build),
        fresh_traces(),
    ):
        yield built


@contextlib.contextmanager
def reference():
    """Send every tensor through the PyTorch references, on a GPU too."""
    too_old = backend.Chip(0, 0, 0)
    with (
        mock.patch.object(backend, "simulated", None),
        mock.patch.object(backend, "_describe", lambda index: too_old),
        fresh_traces(),
    ):
        yield
