"""Frozen weights: cast once for all steps, or stored only in low precision."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch_private as private
from ...engine.linear import weights, writes
from ...engine.quantization.autocast_state import current
from ...engine.quantization.bound_recipe import BoundRecipe
from ...engine.quantization.policy import CUSTOM, POLICIES
from ...engine.quantization.quantized import TRANSPOSABLE, QuantizedData, own_amax
from ...kernels.cast.formats import CastSpec, Scheme
from ..tensor import model_init
from ..tensor.coded import CodedTensor

_SUBJECT = "frozen"


def _quantized(matrix: Tensor, scheme: Scheme) -> Tensor:
    spec = CastSpec(own_amax(scheme), col=scheme.scaling not in TRANSPOSABLE)
    return CodedTensor.over(QuantizedData.of(matrix, spec), matrix.shape, matrix.dtype)


def _cast(parts: Sequence[Tensor], is_transposed: bool, scheme: Scheme) -> Tensor:
    with torch.no_grad(), torch.inference_mode(False), private.DisableAutocast():
        whole = weights.joined([part.data for part in parts])
        return _quantized(whole.t() if is_transposed else whole, scheme)


def cast_once(
    parts: Sequence[Tensor], is_transposed: bool, bound: BoundRecipe | None
) -> Tensor | None:
    """The frozen `parts` as one matrix in this call's format. None if it cannot be kept."""
    policy = bound.policy if bound and current.region.recipe is None else current.policy
    scheme, first = POLICIES[policy].weight, parts[0]
    if scheme.scaling == "none" or scheme is CUSTOM or private.dispatch_mode_count():
        return None
    if POLICIES[policy].backward_override == "high_precision":  # backward reads the original
        return None
    if first.is_meta or (first.is_cuda and (current.caches or private.is_capturing())):
        return None
    storage = first.untyped_storage()
    for part in parts:
        if type(part) is not nn.Parameter or part.is_inference():
            return None
        if part.untyped_storage() is not storage:
            return None
    casts = writes.notes_on(first, _SUBJECT)
    place = tuple((part.storage_offset(), part.shape, part.stride(), part.dtype) for part in parts)
    version = scheme, is_transposed, [part._version for part in parts]
    if place not in casts or casts[place][0] != version:
        casts.pop(place, None)
        cast = writes.watched(first, functools.partial(_cast, parts, is_transposed, scheme))
        if cast is None:
            return None
        casts[place] = version, cast
    return casts[place][1]


def forget(weight: Tensor) -> None:
    """Free any cast that `cast_once` keeps of this weight."""
    if type(weight) is nn.Parameter:
        writes.forget(weight, _SUBJECT)


def store_quantized(layers: Sequence[Any], scheme: Scheme) -> None:
    """Replace the layers' weights with the rows of one quantized matrix."""
    with torch.no_grad():
        parts = [layer.weight for layer in layers]
        parts = [part.dequantize() if isinstance(part, CodedTensor) else part for part in parts]
        matrix = _quantized(torch.cat(parts), scheme)
        for layer, rows in zip(layers, matrix.split([len(layer.weight) for layer in layers])):
            tags = model_init.attributes(layer.weight)
            layer.weight = nn.Parameter(rows, requires_grad=False)
            vars(layer.weight).update(tags)


def store_all(layers: Sequence[Any], joints: Sequence[Sequence[Any]], scheme: Scheme) -> None:
    """Quantize the `layers` that are frozen. Those of one GEMM, in `joints`, share a matrix."""
    owners = collections.Counter(id(layer.weight) for layer in layers)  # a tie must stay one
    wanted = {
        each for each in layers if not each.weight.requires_grad and owners[id(each.weight)] == 1
    }
    for group in (*joints, *([layer] for layer in layers)):
        if wanted.issuperset(group):
            store_quantized(group, scheme)
            wanted.difference_update(group)


def whole_of(parts: Sequence[Any]) -> Tensor | None:
    """The quantized matrix whose rows the `parts` are, in order, if there is one."""
    quantized, end = getattr(parts[0], "_quantized", None), 0
    for part in parts:
        if not isinstance(part, CodedTensor) or part._quantized is not quantized:
            return None
        if part.storage_offset() != end or not part.is_contiguous():
            return None
        end += part.numel()
    if quantized is None or end != quantized.rows * quantized.cols:
        return None
    return CodedTensor.over(quantized, (quantized.rows, quantized.cols), parts[0].dtype)
