"""The `_extra_state` entry of a state dict: a module's recipe, and its delayed scales.

It is a pickle in a CPU uint8 tensor, in the layout of NVIDIA's 2.9, which Megatron parses. Zeros
pad it to a size that depends only on the number of GEMMs, as `torch.distributed.checkpoint`
loads in place into a module that has never run.

A state may take 16 MiB for each GEMM, which holds an amax history of 800,000 steps. Reading one
takes time and memory in proportion to its size, whatever sizes it claims to hold.
"""

import dataclasses
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..common.recipe import DelayedScaling, Format, MMParams, QParams, Recipe
from . import _pickling
from ._pickling import RECIPES, Record

MAX_BYTES_PER_GEMM = 16 * 2**20
_HISTORY_ROOM = 1024
_FRAMING_ROOM = 4096  # bytes for everything but the tensors' values
_SLOTS = {"fwd": 3, "bwd": 2}  # for each GEMM
_DATACLASSES: dict[str, Any] = {**RECIPES, "MMParams": MMParams, "QParams": QParams}
# A saved recipe never decides how a step runs, so options that we lack need not stop a load.
_UNBUILT = {
    "backward_override",
    "enable_2d_quantization",
    "row_scaled_activation",
    "nvfp4_4over6",
}


class Scales(NamedTuple):
    """Delayed scaling's state for n GEMMs, in fp32: [3n], [length, 3n], [2n] and [length, 2n]."""

    scale_fwd: torch.Tensor
    amax_history_fwd: torch.Tensor
    scale_bwd: torch.Tensor
    amax_history_bwd: torch.Tensor


def write(recipe: Recipe | None, scales: Scales | None, num_gemms: int) -> torch.Tensor:
    """Encode a module's state. Equal states give equal bytes.

    With neither recipe nor scales the pickle holds None, which every reader takes as "no FP8".
    Only delayed scaling keeps `scales`, and gets initial ones if there are none. A subclass is
    written as its base, a callable as that option's default, and a `CustomRecipe` as None.
    """
    state, length = None, 0
    if recipe is None and scales is not None:
        recipe = DelayedScaling()
    if recipe is not None:
        plain, limits = _plain(recipe), recipe.fp8_format.value
        variables: dict[str, Any] = dict(fp8_checkpoint=True, num_gemms=num_gemms)
        variables |= dict(fp8_max_fwd=limits.max_fwd, fp8_max_bwd=limits.max_bwd)
        state = {"recipe": plain, "extra_fp8_variables": variables}
        if isinstance(plain, DelayedScaling):
            scales = scales or _initial(plain.amax_history_len, num_gemms)
            length = plain.amax_history_len = len(scales.amax_history_fwd)
            state |= scales._asdict()
    size = _padded_size(length, num_gemms)
    return torch.frombuffer(bytearray(_pickling.dumps(state).ljust(size, b"\0")), dtype=torch.uint8)


def read(state: Any, key: str, num_gemms: int) -> tuple[Recipe | None, Scales | None]:
    """Decode what `write` or any release of NVIDIA's library wrote, and run none of it.

    The scales are on the CPU. Raises ValueError naming `key` if the state is damaged or too large,
    belongs to another number of GEMMs, or names anything but recipes and tensors.
    """
    try:
        return _interpret(_unpack(state, num_gemms), num_gemms)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"cannot load {key!r}: {type(error).__name__}: {error}") from error


def _check_size(what: str, size: int, num_gemms: int) -> None:
    if size > (limit := MAX_BYTES_PER_GEMM * max(num_gemms, 1)):
        raise ValueError(f"{what} takes {size} bytes, and an _extra_state's limit is {limit}")


def _padded_size(length: int, num_gemms: int) -> int:
    """The bytes of a state with this length of history. Raises ValueError beyond the limit."""
    size = _FRAMING_ROOM + 4 * sum(_SLOTS.values()) * num_gemms * (1 + max(length, _HISTORY_ROOM))
    _check_size(f"amax_history_len={length}", size, num_gemms)
    return size


def _initial(length: int, num_gemms: int) -> Scales:
    _padded_size(length, num_gemms)  # refuses before the allocation
    options: dict[str, Any] = dict(dtype=torch.float32, device="cpu")
    fwd, bwd = (torch.zeros(length, n * num_gemms, **options) for n in _SLOTS.values())
    return Scales(torch.ones_like(fwd[0]), fwd, torch.ones_like(bwd[0]), bwd)


def _plain(value: Any) -> Any:
    """A copy made of built-in types and our own classes, or None if there can be none."""
    kind: Any
    for kind in (bool, int, float, str, Format):
        if isinstance(value, kind):
            return kind(value)
    for kind in _DATACLASSES.values():
        if isinstance(value, kind):
            names = (field.name for field in dataclasses.fields(kind))
            return _build(kind, {name: _plain(getattr(value, name)) for name in names})
    return None


def _revive(record: Any) -> Any:
    """The recipe that a pickle's record describes, or None for None."""
    if record is None:
        return None
    if not (isinstance(record, Record) and record.name in RECIPES):
        raise TypeError(f"expected a recipe, got {getattr(record, 'name', type(record).__name__)}")
    return _from_fields(record, _option)


def _from_fields(record: Record, convert: Callable[[str, Any], Any]) -> Any:
    kind = _DATACLASSES[record.name]
    names = (field.name for field in dataclasses.fields(kind) if field.name not in _UNBUILT)
    return _build(kind, {name: convert(name, record.state.get(name)) for name in names})


def _option(name: str, value: Any) -> Any:
    """A recipe's attribute. Nothing nests deeper than this, so no pickle can make it recurse."""
    match value:
        case Record("MMParams" | "QParams"):
            return _from_fields(value, _scalar)
        case Record("Format", (Record("_FormatHelper", limits) | (tuple() as limits),)):
            return Format(tuple(_scalar(name, limit) for limit in limits[:3]))
    return _scalar(name, value)


def _scalar(name: str, value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    raise TypeError(f"the recipe's {name} cannot be a {type(value).__name__}")


def _build(kind: Any, values: dict[str, Any]) -> Any:
    """An instance of a dataclass, with defaults in place of None and of unbuilt options."""
    dropped = _UNBUILT | ({"margin"} if kind is not DelayedScaling else set())
    values = {k: v for k, v in values.items() if v is not None and k not in dropped}
    derived = {f.name for f in dataclasses.fields(kind) if not f.init} & values.keys()
    built = kind(**{name: value for name, value in values.items() if name not in derived})
    vars(built).update({name: values[name] for name in derived})
    return built


def _unpack(state: Any, num_gemms: int) -> Any:
    if state is None:
        return None
    if isinstance(state, io.BytesIO):  # NVIDIA's 1.x
        _check_size("it", len(data := state.getvalue()), num_gemms)
        return _pickling.loads_archive(data)
    if not isinstance(state, torch.Tensor):
        raise TypeError(f"expected a tensor, a BytesIO or None, got {type(state).__name__}")
    if state.numel() == 0:
        return None
    _check_size("it", state.numel(), num_gemms)
    if state.dtype != torch.uint8 and not torch.equal(state.to(torch.uint8).to(state.dtype), state):
        raise ValueError(f"its {state.dtype} values are not bytes")
    return _pickling.loads(_pickling.bytes_of(state, torch.uint8))


def _interpret(state: Any, num_gemms: int) -> tuple[Recipe | None, Scales | None]:
    if state is None:
        return None, None
    if not isinstance(state, dict):
        raise TypeError(f"expected a dict, got {type(state).__name__}")
    is_op = state.keys() <= {"forward", "backward"}
    if is_op:
        state = {**(state.get("backward") or {}), **(state.get("forward") or {})}
        if not state:
            return None, None

    if "recipe" in state:
        recipe = _revive(state["recipe"])
    else:  # NVIDIA's 1.x had only delayed scaling
        is_e4m3 = state.get("extra_fp8_variables", {}).get("fp8_max_bwd") == 448
        history = _pickling.tensor_of(state["amax_history_fwd"], "amax_history_fwd")
        recipe = DelayedScaling(0, Format.E4M3 if is_e4m3 else Format.HYBRID, len(history))
    if recipe is None:
        return None, None
    recipe.validate()
    if not isinstance(recipe, DelayedScaling):
        return recipe, None
    return recipe, _scales(state, recipe.amax_history_len, num_gemms, is_op)


def _scales(state: dict[str, Any], length: int, num_gemms: int, is_op: bool) -> Scales:
    """An op saves only the directions and the leading slots that it uses."""
    saved = {}
    sides = [side for side in _SLOTS if f"scale_{side}" in state] if is_op else []
    for side in sides or _SLOTS:
        names = f"scale_{side}", f"amax_history_{side}"
        scale, history = (_pickling.tensor_of(state[name], name) for name in names)
        slots = _SLOTS[side] * num_gemms
        slots = min(slots, scale.numel()) if is_op else slots
        for name, tensor, shape in zip(names, (scale, history), ([slots], [length, slots])):
            if list(tensor.shape) != shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {shape}")
            saved[name] = tensor
        if not (scale.isfinite() & (scale > 0)).all():
            raise ValueError(f"{names[0]} must be finite and positive, got {scale}")
        if (history < 0).any():  # an overflow rightly leaves inf or NaN
            raise ValueError(f"{names[1]} has negative values")
    scales = _initial(length, num_gemms)
    for name, tensor in saved.items():
        getattr(scales, name)[..., : tensor.shape[-1]] = tensor
    return scales
