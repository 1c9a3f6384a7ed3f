"""Casts of weights that are kept from one call without gradients to the next, as in decoding."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch_private as private
from ...kernels.cast import cast
from ...kernels.cast.formats import Scheme
from ..quantization.autocast_state import current
from ..quantization.module_inputs import ModuleInputs
from ..quantization.module_state import ModuleCall
from . import weights, writes

_SUBJECT = "kept"
_DTYPES = torch.float32, torch.float16, torch.bfloat16
#: Taking a weight's address while another thread makes it copy-on-write would move its memory.
_lock = threading.RLock()
#: Not empty while any cast is kept, so that training need not look for one.
alive: set[weakref.ref[Any]] = set()


class WeightCast(NamedTuple):
    """A weight that a plan casts to the same bytes in each call."""

    module: int
    gemm: int
    parts: slice  # of a run's arguments
    scheme: Scheme


class _Kept:
    """A weight's cast, and parameters over its memory whose use does not count as a write."""

    def __init__(self, parts: Sequence[Tensor], version: list[Any]) -> None:
        storage, self.version = parts[0].untyped_storage(), version
        memory = private.storage_from_address(storage.data_ptr(), storage.device, storage.nbytes())
        with torch.inference_mode(False), torch.no_grad(), private.DisableAutocast():
            views = (
                part.new_empty(0).set_(memory, part.storage_offset(), part.shape, part.stride())
                for part in parts
            )
            self.stand_ins = [nn.Parameter(view, requires_grad=False) for view in views]
            self.cast = cast.lasting(weights.joined(self.stand_ins), version[0])
        alive.add(weakref.ref(self, alive.discard))


def is_inference(device: torch.device) -> bool:
    """Whether a call without gradients is neither a checkpoint's first pass nor in a CUDA graph.

    A graph must hold its casts, as the weights may change between its replays.
    """
    if not (private.is_forward_grad_enabled() or torch.is_inference_mode_enabled()):
        return False  # inside an autograd function
    if device.type == "cuda" and (current.caches or private.is_capturing()):
        return False
    return device.type in ("cuda", "cpu") and not private.dispatch_mode_count()


def _is_parameter(tensor: Any) -> bool:
    """A view of one counts too."""
    return type(tensor) is nn.Parameter or (
        type(tensor) is Tensor and type(tensor._base) is nn.Parameter
    )


def _can_keep(parts: Sequence[Tensor], device: torch.device) -> bool:
    """Whether the parts are a valid weight that has its storage to itself.

    The stage's own check names an invalid one, and others write to a trainer's buffer.
    """
    first, storage = parts[0], parts[0].untyped_storage()
    forms = {(p.shape[1:], p.dtype, p.device, p.untyped_storage() is storage) for p in parts}
    if forms != {(first.shape[-1:], first.dtype, device, True)} or first.dtype not in _DTYPES:
        return False
    is_whole = 0 < sum(part.nbytes for part in parts) == storage.nbytes()
    return is_whole and not writes.has_aliases(parts)


def _find(parts: Sequence[Any], version: list[Any], device: torch.device) -> _Kept | None:
    """The weight's cast, which is made now if it is missing or stale. None if none can be kept.

    `version` is the scheme, and anything else but the parts that the cast depends on.
    """
    for part in parts:
        if type(part) is not nn.Parameter and not _is_parameter(part):
            return None
        count = 0 if part.is_inference() else part._version
        place = id(part.untyped_storage()), part.storage_offset(), part.shape, part.stride()
        version += count, place, part.dtype
    notes = writes.notes_on(parts[0], _SUBJECT)
    if (kept := notes.get(None)) is None or kept.version != version:
        kept = notes[None] = None  # so that the old cast and the new never coexist
        if _can_keep(parts, device):
            kept = notes[None] = writes.watched(parts[0], functools.partial(_Kept, parts, version))
    return kept


def use(casts: Sequence[WeightCast], calls: Sequence[ModuleCall], tensors: list[Any]) -> None:
    """Give the `calls` their weights' casts, and put the weights' stand-ins in `tensors`."""
    device = tensors[0].device
    stream = device.type == "cuda" and private.current_stream(device.index)
    with _lock:
        for index, gemm, parts, scheme in casts:
            call = calls[index]
            inputs, state = call.inputs, call.state
            if call.obstacle or call.repeats or call.is_first_microbatch is not None or inputs.seed:
                continue
            module = state.module()
            if getattr(module, "_recasts", 0) or getattr(module, "_is_fsdp_managed_module", 0):
                continue
            # Memory is reused in the order of one stream, and a delayed scale is one module's.
            version = [scheme, stream, scheme.scaling == "given" and state.serial]
            if kept := _find(tensors[parts], version, device):
                tensors[parts] = kept.stand_ins
                call.inputs = ModuleInputs(*inputs[:-2], (*inputs.kept_weights, (gemm, kept.cast)))


def drop(casts: Sequence[WeightCast], tensors: Sequence[Any]) -> None:
    """Free these weights' casts, as training is about to need the memory."""
    for each in casts:
        if _is_parameter(first := tensors[each.parts.start]):
            writes.forget(first, _SUBJECT)
