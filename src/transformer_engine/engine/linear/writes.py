"""Notes on a weight's memory, such as its cast, that last only until that memory is written.

Version counters miss writes through `.data` and kernels that are given an address. So the storage
is made copy-on-write, with no other owner. Whatever asks for its address to write then ends that
state, and copies nothing. Three writers never ask, and are watched here: CUDA graphs, PyTorch's
CUDA kernels for lists of tensors, and optimizers that remember addresses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _torch_private as private
from ...kernels.launch.trace.program import PLAIN_TENSORS

T = TypeVar("T")
#: An attribute of a storage, so that its notes never outlast it.
_NOTES = "transformer_engine_notes"
_replays = 0  # of any CUDA graph


def notes_on(weight: Tensor, subject: str) -> dict[Any, Any]:
    """Those since the last write to its storage. A new one must come from `watched`."""
    attributes = vars(weight.untyped_storage())
    replays, notes = attributes.get(_NOTES, (None, None))
    if replays != _replays or not private.is_copy_on_write(weight):
        attributes[_NOTES] = _replays, (notes := {})
    return notes.setdefault(subject, {})


def forget(weight: Tensor, subject: str) -> None:
    if entry := vars(weight.untyped_storage()).get(_NOTES):
        entry[1].pop(subject, None)


def has_aliases(parts: Sequence[Tensor]) -> bool:
    """Whether anything but these parameters, or views of parameters, holds their one storage.

    It may have an address already, as a DLPack capsule or a window on the storage does.
    """
    owners = {id(each) for part in parts for each in (part, part._base) if each is not None}
    storage = parts[0].untyped_storage()  # which counts as one more
    return private.storage_use_count(storage._cdata) > len(owners) + 1


def watched(weight: Tensor, make: Callable[[], T]) -> T | None:
    """What `make` gives, as a note on `weight`. None if a write to it would go unnoticed."""
    if not _watch(weight):
        return None
    note = make()
    return note if _watch(weight) else None  # taking its address counted as a write


def _watch(weight: Tensor) -> bool:
    """Notice the next write to its storage. False if that cannot be done.

    So it is with memory that NumPy or another process shares, or that a file maps.
    """
    if not weight.untyped_storage().resizable():
        return False
    if weight.is_cuda:
        watch_lists()
        # Now, as the allocator ignores this call on a copy-on-write storage.
        weight.record_stream(torch.cuda.current_stream(weight.device))
    _watch_optimizers()
    try:
        private.lazy_clone(weight)
    except RuntimeError:
        return False
    return private.is_copy_on_write(weight)  # another thread may have ended that already


def _announce(written: Sequence[Tensor]) -> None:
    for tensor in written:
        if type(tensor) in PLAIN_TENSORS and private.is_copy_on_write(tensor):
            tensor.data_ptr()


@functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
            _announce([each for each in group["params"] if each.requires_grad])

    register_optimizer_step_post_hook(after_step)


@functools.cache
def watch_lists() -> torch.library.Library:
    """Have the operators that write lists of tensors say so, for as long as the result lasts."""
    library = torch.library.Library("aten", "IMPL")
    for operator in private.list_writers():
        library.impl(operator, _announcing(operator), "BackendSelect", with_keyset=True)
    return library


def _announcing(operator: Any) -> Callable[..., Any]:
    def call(keys: Any, written: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        _announce(written)
        return operator.redispatch(keys.remove(private.BACKEND_SELECT), written, *args, **kwargs)

    return call


def _counted(replay: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(replay)
    def counted(*args: Any, **kwargs: Any) -> None:
        global _replays
        _replays += 1
        return replay(*args, **kwargs)

    return counted


# On import, as a program may hold on to a graph's bound method. PyTorch has no hook for this.
torch.cuda.CUDAGraph.replay = _counted(torch.cuda.CUDAGraph.replay)  # type: ignore[method-assign]
