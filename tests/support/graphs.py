"""Stand-ins for CUDA graphs and streams, so that the code around them runs on a CPU."""

import contextlib
from unittest import mock

import torch
from torch.distributed import Work
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from transformer_engine.engine.runtime import offload


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _frozen(tree):
    with torch._C._AutoDispatchBelowAutograd():
        return pytree.tree_map_only(torch.Tensor, torch.ops.aten.alias.default, tree)


def _wait_unrecorded(*args, original=Work.wait, **kwargs):
    """Gloo's wait may copy the result from a buffer that serves only that one call."""
    with _disable_current_modes():
        return original(*args, **kwargs)


def _finish(collectives):
    """A wait is no operator, so the tape lacks it. Sends and receives start together."""
    while collectives:
        Work.unbox(collectives.pop(0)).wait()


class TapeGraph(TorchDispatchMode):
    """Records operators with the memory that they use. As in CUDA, recording has no effects."""

    def __init__(self):
        super().__init__()
        self.tape, self.before = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in _tensors((args, kwargs))):
            return NotImplemented
        for i, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in _tensors(args[i] if i < len(args) else kwargs[argument.name]):
                    memory = _bytes(tensor)
                    self.before.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = func(*args, **kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.tape.append((func, _frozen((args, kwargs)), _frozen(_tensors(result))))
        return result

    def undo(self):
        for memory, values in self.before.values():
            memory.copy_(values)

    def reset(self):
        self.tape = self.before = None

    def replay(self):
        with torch.no_grad(), torch._C._DisableAutocast():
            pending = []
            for func, (args, kwargs), results in self.tape:
                if getattr(func, "namespace", None) == "c10d":  # it writes in place
                    pending.append(pytree.tree_leaves(func(*args, **kwargs))[-1])
                    continue
                _finish(pending)
                for old, new in zip(results, _tensors(func(*args, **kwargs))):
                    if old.data_ptr() != new.data_ptr():
                        _bytes(old).copy_(_bytes(new))
            _finish(pending)


class TapeRecorder:
    def __init__(self, device, pool, generators):
        self.device, self.pool = device, pool or object()

    def aside(self):
        return torch.random.fork_rng([])

    def recording(self):
        return contextlib.nullcontext()

    def record(self, work):
        graph = TapeGraph()
        try:
            with graph, mock.patch.object(Work, "wait", _wait_unrecorded):
                return graph, work()
        finally:
            graph.undo()


class _Stream:
    def wait_event(self, copy):
        copy()


class LateLink(offload.Link):
    """Copies only when something waits for it, so that a missing wait gives wrong values."""

    device_type = "cpu"
    main = _Stream()

    def __init__(self, device, stream):
        self.device = device

    def current_stream(self):
        return self.main

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, target, source, after):
        target.fill_(255)
        return lambda: target.copy_(source)
