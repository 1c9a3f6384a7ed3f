"""The bases of the modules that run as chains: their state, parameters and input checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...engine.quantization.module_state import ModuleState
from ...engine.quantization.quantized import QuantizedBase, describe, described
from ...engine.runtime.chain import Chain
from ...kernels.cast.formats import CastSpec
from .. import _old_pickles
from ..fsdp import stored
from ..tensor import model_init
from ..tensor.coded import CodedTensor
from ..utils import default_device, one_of
from .dtensor import is_dtensor
from .pretrained import PretrainedInit
from .settings import Configurable

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_hooks = torch.nn.modules.module


class Start(NamedTuple):
    """How a parameter starts, the attributes that it carries, and whether it is quantized."""

    initialize: Callable[[Tensor], Any]
    tags: dict[str, Any]
    setting: model_init.Setting | None


def _setting(spec: tuple[Any, ...], preserve: bool) -> model_init.Setting:
    scheme = described(spec[0]) if isinstance(spec[0], str) else spec[0]
    return model_init.Setting(CastSpec(scheme, *spec[1:]), preserve)


def resolve_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The parameters' dtype, which by default is PyTorch's."""
    return one_of("params_dtype", torch.get_default_dtype() if dtype is None else dtype, DTYPES)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """That of `torch.autocast`, if it is on for `x`."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def required(module: nn.Module, name: str) -> Tensor:
    """A parameter that the module cannot run without, or whatever has been set in its place."""
    if (tensor := getattr(module, name)) is None:
        raise TypeError(f"the {name} of a {type(module).__name__} must be a tensor, got None")
    return tensor


def why_call(name: str, module: Any, kind: type[nn.Module], idle_hooks: int = 0) -> str | None:
    """Why a parent must call its child `name`. None if it is just a `kind`, which can be fused.

    `idle_hooks` of its forward hooks are known to do nothing in this call.
    """
    if type(module) is not kind:
        return f"{name} is a {type(module).__name__}, which may not work as a {kind.__name__} does"
    if (
        (module._forward_hooks and len(module._forward_hooks) > idle_hooks)
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return f"{name} has a hook"
    if (
        _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    return f"{name} has a forward method of its own" if "forward" in module.__dict__ else None


class ChainModule(Configurable):
    """A module whose `forward` opens a chain.

    Its `_extend` adds its stages to that chain, or to the chain of a parent that fuses with it.
    """

    _seeds = True  # under `convert`'s recipe, the first tensors set its delayed scales
    _state_class = ModuleState

    def __init__(self, gemms: int = 0) -> None:
        super().__init__()
        self._module_state = self._state_class(self, gemms)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data in place of internal classes, so that a pickle names only public ones."""
        return {**super().__getstate__(), "_module_state": self._module_state.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _old_pickles.upgraded(state)
        super().__setstate__(state)
        self._module_state = self._state_class.restored(self, state["_module_state"])

    def _enter(
        self, chain: Chain, x: int, width: int, like: Tensor | None, casts: bool = False
    ) -> int:
        """Check a value that the chain has as a tensor, and put it in torch.autocast's dtype.

        `like` is a parameter. Without autocast, x has its dtype, or if `casts`, is given it.
        """
        tensor, dtype = chain.values[x], chain.autocast
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{type(self).__name__} takes a tensor, got {type(tensor).__name__}")
        shape, own, device = tensor.shape, tensor.dtype, tensor.device
        if not shape or shape[-1] != width:
            named = [(n, p) for n, p in self._parameters.items() if p is like and p is not None]
            raise ValueError(
                f"{type(self).__name__} takes an input whose last dimension is {width}, "
                f"got {list(shape)}" + "".join(f": its {n} is {list(p.shape)}" for n, p in named)
            )
        if like is not None and like.device != device:
            raise ValueError(f"the input is on {device}, but a parameter is on {like.device}")
        if like is not None and dtype is None and like.dtype != own:
            if not casts:
                raise TypeError(
                    f"the input's dtype is {own}, but a parameter's is {like.dtype}: "
                    "set params_dtype to match, or use torch.autocast"
                )
            dtype = one_of("a parameter's dtype", like.dtype, DTYPES)
        if own not in DTYPES:
            raise TypeError(f"the input's dtype must be one of {DTYPES}, got {own}")
        chain.dtype, chain.shape, chain.device = dtype or own, shape, device
        return x if dtype is None or dtype == own else chain.input(tensor.to(dtype))

    def _enter_cast(self, chain: Chain, x: int, width: int, like: Tensor) -> int:
        """As `_enter` with `casts`, for a value that may not be computed yet."""
        if chain.values[x] is None:
            if like.device == chain.device and (chain.autocast or like.dtype) == chain.dtype:
                return x
            x = chain.input(*chain.take(f"{type(self).__name__} has another dtype", x))
        return self._enter(chain, x, width, like, casts=True)


class ParameterModule(ChainModule, PretrainedInit):
    """A chain module with parameters of its own, which it knows how to initialize."""

    _is_fsdp_managed_module = False  # FSDP sets it

    def __init__(self, gemms: int) -> None:
        super().__init__(gemms)
        self._starts: dict[str, Start] = {}

    def __getstate__(self) -> dict[str, Any]:
        starts = {
            name: (fill, tags, how and ((describe(how.spec.scheme), *how.spec[1:]), how.preserve))
            for name, (fill, tags, how) in self._starts.items()
        }
        return {**super().__getstate__(), "_starts": starts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._starts = {
            name: Start(fill, tags, how and _setting(*how))
            for name, (fill, tags, how) in state["_starts"].items()
        }

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` sets each shard, dequantized, and then marks the module as its own."""
        old = vars(self).get("_parameters", {}).get(name)
        super().__setattr__(name, value)
        if isinstance(old, CodedTensor) and is_dtensor(value) and not self._is_fsdp_managed_module:
            stored.note_replaced(self, name, old)
        elif name == "_is_fsdp_managed_module":
            stored.keep_quantized(self)

    def _add_parameter(
        self,
        name: str,
        data: Tensor,
        initialize: Callable[[Tensor], Any],
        setting: model_init.Setting | None = None,
        **tags: Any,
    ) -> None:
        self.register_parameter(name, nn.Parameter(data))
        self._starts[name] = Start(initialize, tags, setting)
        vars(self._parameters[name]).update(tags)

    def _finish(self, device: torch.device) -> None:
        """End a constructor."""
        if device.type == "meta":
            for name in self._starts:
                self._store(name)
        else:
            ParameterModule.reset_parameters(self)

    def _store(self, name: str) -> None:
        """Quantize a parameter, if it was added under `quantized_model_init`."""
        if (setting := self._starts[name].setting) is not None:
            self._parameters[name] = model_init.stored_as_asked(getattr(self, name), setting)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the parameters. Any on the meta device first move to the default device."""
        if defer_init:
            return
        for name, (_, tags, setting) in self._starts.items():
            parameter = getattr(self, name)
            if parameter.is_meta:
                data = torch.empty_like(parameter, device=default_device())
                tags = {**model_init.attributes(parameter), **tags}
                setattr(self, name, parameter := nn.Parameter(data, parameter.requires_grad))
            vars(parameter).update(tags)
            values = (
                torch.empty_like(parameter) if isinstance(parameter, QuantizedBase) else parameter
            )
            with torch.no_grad():
                self._initialize(name, values)
            if values is parameter:
                self._store(name)
            else:
                model_init.restart(parameter, values, setting)
        self._unwritten = frozenset()
        self._settle()

    def _initialize(self, name: str, parameter: Tensor) -> None:
        self._starts[name].initialize(parameter)

    def _restart(self, name: str) -> None:
        if name in self._starts:
            self._initialize(name, getattr(self, name))


class NoExtraState(nn.Module):
    """For modules that hold no scales, but whose state dicts have an `_extra_state`."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """There is nothing to restore, so `state` is not read."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict({f"{prefix}_extra_state": None, **state_dict}, prefix, *args)
