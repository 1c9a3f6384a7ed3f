"""Which back end computes an attention call. Each answer is worked out once."""

import functools
import os
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import _torch_private as private
from ..launch import backend, trace
from . import gpu
from .terms import Extras, Rule, sizes

Library = Literal["cudnn", "flash", "cpu"]

#: Setting this flag makes the next call read the NVTE_* environment variables again.
selection = {"backend_selection_requires_update": False}

_HALF = (torch.float16, torch.bfloat16)
_WIDEST_TRITON_HEAD = 256
#: PyTorch admits every head up to 256 on Hopper, without asking if cuDNN has a backward plan.
_WIDE_CUDNN_HEADS = (192, 128), (256, 256)
_LARGEST_GRID = 65535  # the libraries put sequences and heads on a grid's short sides
_MOST_RAGGED = 16
#: Hopper's kernels have tiles of 128 queries and at least 64 channels, which less would waste.
_FEWEST_HOPPER_QUERIES, _FEWEST_HOPPER_CHANNELS = 64, 40
_ragged: set[tuple[int, int]] = set()  # the lengths that cuDNN has, of those that 128 leaves over


class _Allowed(NamedTuple):
    cudnn: bool
    flash: bool
    reference: bool
    unrepeatable: bool


@functools.cache
def _read_environment() -> _Allowed:
    names = "FUSED_ATTN", "FLASH_ATTN", "UNFUSED_ATTN", "ALLOW_NONDETERMINISTIC_ALGO"
    return _Allowed(*(os.environ.get(f"NVTE_{name}") != "0" for name in names))


def _settings() -> tuple[_Allowed, bool, tuple[bool, bool]]:
    """What the choice depends on besides a call's arguments."""
    if selection["backend_selection_requires_update"]:
        selection["backend_selection_requires_update"] = False
        _read_environment.cache_clear()
    enabled = private.is_cudnn_attention_enabled(), private.is_flash_attention_enabled()
    return _read_environment(), private.is_deterministic(), enabled


def library(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule
) -> tuple[Library, bool] | None:
    """The kernel of PyTorch's that serves this call, if any does, and its causal flag."""
    bias, sinks, hidden, slopes, spans, _, _ = extras
    if q.is_meta or not (bias is sinks is hidden is slopes is spans is None):
        return None
    if q.is_cuda and any(t.data_ptr() & 15 for t in (q, k, v)):
        return None
    return trace.guard(
        _library, (q.shape, k.shape, v.shape), (q.stride(), k.stride(), v.stride()), q.dtype,
        q.device, rule, backend.chip_of(q), *trace.guard(_settings),
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _library(
    shapes: tuple[torch.Size, ...], strides: tuple[tuple[int, ...], ...], dtype: torch.dtype,
    device: torch.device, rule: Rule, chip: backend.Chip | None, allowed: _Allowed,
    deterministic: bool, enabled_in_torch: tuple[bool, bool],
) -> tuple[Library, bool] | None:  # fmt: skip
    """`enabled_in_torch` is only in the cache's key: PyTorch's own answers below follow it."""
    tokens, batch = (0, 1) if rule.sequence_first else (1, 0)
    queries, keys = shapes[0][tokens], shapes[1][tokens]
    shift = rule.shift + rule.bottom_right * (keys - queries)
    causal = shift + rule.right < keys - 1
    if (causal and shift + rule.right != 0) or queries - 1 + shift - rule.left > 0:
        return None
    if rule.softcap or rule.max_logit or rule.dropout == 1 or rule.scale <= 0:
        return None
    if any(0 in shape for shape in shapes) or any(stride[3] != 1 for stride in strides):
        return None
    if device.type == "cpu":
        fits = chip is None and not rule.dropout and shapes[0][3] == shapes[2][3]
        return ("cpu", causal) if fits and allowed.flash else None
    if chip is None or dtype not in _HALF or deterministic or not allowed.unrepeatable:
        return None
    if max(shapes[0][batch], shapes[0][2]) > _LARGEST_GRID:
        return None
    if any(
        n == 0 or n % 8 for shape, stride in zip(shapes, strides) for n in (*stride[:3], shape[3])
    ):
        return None

    # Ask about tensors that need gradients: the backward kernels take fewer shapes.
    with torch.cuda.device(device), torch.inference_mode(False), torch.enable_grad():
        q, k, v = (
            torch.empty(shape[3], dtype=dtype, device=device, requires_grad=True).expand(
                shape[batch], shape[2], shape[tokens], shape[3]
            )
            for shape in shapes
        )
        asked = torch.backends.cuda.SDPAParams(q, k, v, None, rule.dropout, causal, True)
        head = shapes[0][3], shapes[2][3]
        usual = queries > 1 and (max(head) <= 128 or head in _WIDE_CUDNN_HEADS)
        can = allowed.cudnn and usual and torch.backends.cuda.can_use_cudnn_attention(asked)
        can = can and not (rule.dropout and overflows("cudnn", causal, queries, keys))
        if can and _has_room_for(queries, keys):
            return "cudnn", causal
        # Otherwise flash is no faster than our kernels.
        wins = rule.dropout or queries == 1
        if allowed.flash and wins and torch.backends.cuda.can_use_flash_attention(asked):
            return "flash", causal
    return None


def overflows(name: Library, causal: bool, queries: int, keys: int) -> bool:
    """Whether a backward pass could give NaN, as cuDNN's does where all logits are very negative.

    With 64 keys past a multiple of 128, it gives its last tile's missing keys a logit of 0.
    """
    return name == "cudnn" and keys % 128 == 64 and not (causal and queries <= keys)


def _has_room_for(queries: int, keys: int) -> bool:
    """cuDNN builds and keeps a plan for each shape, so lengths that keep changing stay away."""
    if queries % 128 == keys % 128 == 0:
        return True
    if len(_ragged) < _MOST_RAGGED:
        _ragged.add((queries, keys))
    return (queries, keys) in _ragged


def triton_chip(q: Tensor, v: Tensor) -> backend.Chip | None:
    """The GPU whose Triton kernels serve a call that no library does, or None for the reference."""
    allowed = trace.guard(_settings)[0]
    fits = q.dtype in _HALF and max(q.shape[3], v.shape[3]) <= _WIDEST_TRITON_HEAD
    chip = backend.chip_of(q) if fits and (allowed.cudnn or allowed.flash) else None
    if chip is None and not allowed.reference:
        raise ValueError(
            f"NVTE_UNFUSED_ATTN=0 rules out the only attention back end left for this call, in "
            f"{q.dtype} on {q.device} with head sizes {q.shape[3]} and {v.shape[3]}"
        )
    return chip


def suits_hopper(
    chip: backend.Chip | None, q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule
) -> bool:
    """Whether the warp-specialized kernels take a call that `triton_chip` gave to this GPU."""
    bias, _, hidden, slopes, _, _, pages = extras
    if chip is None or chip.arch != 90 or not (bias is slopes is pages is None):
        return False
    if rule.scale <= 0:
        return False
    # Of all masks, they take only those that hide the same keys from every head and query.
    if hidden is not None and (rule.packed or hidden.shape[1:] != (1, 1, sizes(k, rule)[1])):
        return False
    if q.shape[3] < _FEWEST_HOPPER_CHANNELS or q.shape[3] % 8 or v.shape[3] % 8:
        return False
    if sizes(q, rule)[1] < _FEWEST_HOPPER_QUERIES:
        return False
    return gpu.hopper.AVAILABLE and all(map(_can_be_mapped, (q, k, v)))


def _can_be_mapped(tensor: Tensor) -> bool:
    """Whether the copy engine can read a 16-bit tensor as it lies."""
    *outer, last = tensor.stride()
    if last != 1 or tensor.data_ptr() & 15:
        return False
    return all((stride > 0 and not stride % 8) or n == 1 for n, stride in zip(tensor.shape, outer))
