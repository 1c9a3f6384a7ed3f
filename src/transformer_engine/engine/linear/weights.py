"""A linear stage's weight: joining its parts, and encoding or reusing it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.cast import cast
from ...kernels.cast.formats import (
    E2M1,
    FIRST_MICROSCALING_ARCH,
    MICROSCALED,
    CastSpec,
    Encoded,
    Operand,
    ScaleRef,
    Scheme,
)
from ...kernels.launch import backend, trace
from ..quantization import gathered
from ..quantization.module_inputs import ModuleInputs
from ..quantization.quantized import own_amax
from ..quantization.unwrapped import Unwrapped
from ..stages import lazy

Parts = Sequence[Any]  # of Tensor or Unwrapped
_warned: set[tuple[str, torch.device]] = set()


def are_consecutive(*parts: Tensor) -> bool:
    """Whether the parts lie one after another in memory that the first one's storage covers."""
    end = parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous() or part.dtype != parts[0].dtype:
            return False
        end += part.nbytes
    storage = parts[0].untyped_storage()
    return end <= storage.data_ptr() + storage.nbytes()  # or they are neighbours only by chance


def joined(parts: Parts) -> Tensor:
    """The parts one below the other: with no copy if they are consecutive in one buffer."""
    first = parts[0]
    if len(parts) == 1:
        return first if isinstance(first, Tensor) else lazy.tensor(gathered.values(first))
    is_plain = all(isinstance(part, Tensor) for part in parts)
    if is_plain and not first.is_meta and trace.guard(are_consecutive, *parts):
        rows = sum(part.shape[0] for part in parts)
        return first.as_strided((rows, *first.shape[1:]), first.stride())
    trace.note("the parts of a split parameter lie apart, so each call copies them together")
    return torch.cat([lazy.tensor(gathered.values(part)) for part in parts])


def encode(parts: Parts, spec: CastSpec, scale_ref: ScaleRef, dtype: torch.dtype) -> Encoded:
    first = parts[0]
    if isinstance(first, Unwrapped):
        if gathered.is_gathered(first):
            if own := gathered.encoded(parts, spec, scale_ref):
                return own
        elif len(parts) == 1 and (own := first.encoded_as(spec)):
            return own
        else:
            spec = spec._replace(scheme=own_amax(spec.scheme))  # a quantized weight never clips
    weight = joined(parts)
    if spec.scheme.scaling == "none" and weight.dtype != dtype:
        weight = weight.to(dtype)
    return cast.cast(weight, spec, scale_ref)


def _stored_width(scheme: Scheme, cols: int) -> int:
    return backend.round_up(cols, 32 if scheme.scaling == "mx" else 16) // (
        1 + (scheme.dtype == E2M1)
    )


def cached(module: ModuleInputs, gemm: int, spec: CastSpec, parts: Parts) -> Encoded | None:
    """The weight that an earlier microbatch encoded, if it is what this one wants."""
    kept = dict(module.cached_weights).get(gemm)
    if kept is None or kept.row is None or (spec.col and kept.col is None):
        return None
    rows, (scheme, data, *_) = sum(part.shape[0] for part in parts), kept.row
    fits = data.shape == (rows, _stored_width(scheme, parts[0].shape[1]))
    return kept if fits and scheme == spec.scheme and data.device == parts[0].device else None


def to_save(parts: Parts) -> tuple[Tensor, ...]:
    """The parameters themselves, so that autograd notices a change to them."""
    sources = [part.source if isinstance(part, Unwrapped) else None for part in parts]
    return tuple(part if source is None else source for part, source in zip(parts, sources))


def keep_on_device(operand: Operand | None) -> Operand | None:
    """Mark an encoded weight, so that offloading leaves it alone."""
    for tensor in operand[1:] if operand else ():
        if tensor is not None:
            tensor.activation_offloading = False  # type: ignore[attr-defined]
    return operand


def warn_if_emulated(scheme: Scheme, like: Tensor) -> None:
    if not like.is_cuda or scheme.scaling == "none":
        return
    chip = backend.fp8_chip_of(like)
    if chip and (scheme.scaling not in MICROSCALED or chip.arch >= FIRST_MICROSCALING_ARCH):
        return
    trace.note("this recipe has no native GEMM on this GPU, so each GEMM dequantizes")
    if (kind := (scheme.scaling[:2], like.device)) not in _warned:
        _warned.add(kind)
        warnings.warn(
            f"This recipe has no native GEMM on {torch.cuda.get_device_name(like.device)}. Its "
            "bytes and scales are exact, but each GEMM dequantizes, so it is no faster than BF16.",
            stacklevel=2,
        )
