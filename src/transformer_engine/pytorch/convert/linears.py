"""Finds a model's linear layers, and makes them ours."""

import contextlib
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.quantization.module_state import ModuleState
from ..module import Linear
from ..module.base import TransformerEngineBaseModule
from ..module.chained import DTYPES
from ..module.scaled import ScaledModule
from . import peft_dispatch, subclasses

CONV1D = "transformers.pytorch_utils.Conv1D"  # GPT-2's linear layer, whose weight is [in, out]
_HEAD_NAMES = {"lm_head", "head", "classifier", "score", "qa_outputs"}
_BLOCK_NAME = re.compile("(MLP|Mlp|FFN|FeedForward|Attention|Layer|Block)$")


def _is_conv1d(kind: type) -> bool:
    return f"{kind.__module__}.{kind.__name__}" == CONV1D


def is_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer of PyTorch's, of transformers' or of ours."""
    return isinstance(module, (nn.Linear, Linear)) or any(map(_is_conv1d, type(module).__mro__))


def obstacle(layer: Any) -> str | None:
    """Why we cannot do this layer's work, if we cannot."""
    if isinstance(layer, Linear):
        return "converted already"
    is_known = type(layer) is nn.Linear or _is_conv1d(type(layer))
    if not (is_known or subclasses.works_as_linear(layer)):
        return f"the subclass {type(layer).__name__} may work in another way"
    if "forward" in vars(layer) and not saved_forwards(layer):
        return "its forward method has been replaced"
    if type(layer.weight.data) is not Tensor:
        return (
            f"its weight is a {type(layer.weight).__name__}; convert before you shard or quantize"
        )
    if layer.weight.dtype not in DTYPES or not layer.weight.numel():
        return f"its weight is {layer.weight.dtype} of shape {list(layer.weight.shape)}"
    return None


def saved_forwards(layer: nn.Module) -> list[str]:
    """Where a wrapper of `forward`, such as accelerate's for a device map, keeps the original."""
    own = types.MethodType(type(layer).forward, layer)
    return [k for k, v in vars(layer).items() if isinstance(v, types.MethodType) and v == own]


@contextlib.contextmanager
def keep_forward_wrappers(layer: nn.Module) -> Iterator[None]:
    """Around a change of class: such wrappers then call the new class's `forward`."""
    forwards = saved_forwards(layer)
    yield
    vars(layer).update(dict.fromkeys(forwards, types.MethodType(type(layer).forward, layer)))


def adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that PEFT has added."""
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()):
                yield from child.modules()


def features(layer: Any) -> tuple[int, int]:
    """How many a layer's input and its output have."""
    if isinstance(layer, nn.Linear | Linear):
        return layer.in_features, layer.out_features
    return layer.nx, layer.nf


def _is_block(model: nn.Module, layers: dict[str, Any]) -> bool:
    """Whether `model` is part of a larger one: it is named as one, and keeps its input's width."""
    first, *_, last = layers
    kinds = [kind.__name__ for kind in type(model).__mro__]
    is_named = last.endswith("proj") or any(map(_BLOCK_NAME.search, kinds))
    return is_named and features(layers[first])[0] == features(layers[last])[1]


def heads(model: nn.Module, layers: dict[str, Any]) -> Iterator[nn.Module]:
    """Those of the `layers` that look like an output head."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, layer in layers.items():
        if _HEAD_NAMES & set(name.split(".")) or id(layer._parameters.get("weight")) in tables:
            yield layer
    ends_the_model = len(layers) > 1 and "." not in (last := list(layers)[-1])
    if ends_the_model and (tables or not _is_block(model, layers)):
        yield layers[last]
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        yield from head.modules()


class Converted(Linear):
    """Comes first among the bases of a converted layer. Its old class comes second."""

    _original: Any
    _without_extra_state: Any  # the class that a layer gets along with a recipe
    __repr__ = nn.Module.__repr__

    def reset_parameters(self, defer_init: bool = False) -> None:
        if self._is_transposed or defer_init:
            return super().reset_parameters(defer_init)
        self._original.reset_parameters(self)
        self._settle()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT may be imported at any time, and lists a model's modules before it adapts any.
        if not torch.compiler.is_dynamo_compiling():
            peft_dispatch.exempt(Converted)
        return super().named_modules(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only two of the generated classes can be found by name. A pickle makes the others."""
        kind, has_extra_state = type(self), not isinstance(self, WithoutExtraState)
        is_named = has_extra_state and (self._original is nn.Linear or self._is_transposed)
        if is_named or kind not in (class_for(self._original), self._without_extra_state):
            return super().__reduce_ex__(protocol)
        return empty_layer, (self._original, has_extra_state), self.__getstate__()


class WithoutExtraState(TransformerEngineBaseModule):
    """Has the state dict of its old class. PyTorch asks the class whether there is extra state."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """New weights get new scales, so any that a checkpoint has are passed over."""
        own = {key: value for key, value in state_dict.items() if key != f"{prefix}_extra_state"}
        super(ScaledModule, self)._load_from_state_dict(own, prefix, *args)
        TransformerEngineBaseModule.set_extra_state(self, (self._module_state.recipe, None))
        self._settle()


@functools.cache
def class_for(original: type) -> Any:
    """The class that a layer of the class `original` gets."""
    members = dict(_original=original, _is_transposed=_is_conv1d(original), __module__=__package__)
    kind: Any = type(f"Converted{original.__name__}", (Converted, original), members)
    kind._without_extra_state = type(kind.__name__, (WithoutExtraState, kind), members)
    return kind


def empty_layer(original: type, has_extra_state: bool) -> Any:
    """A converted layer that has yet to be given its state. Pickles name this function."""
    kind = class_for(original)
    return object.__new__(kind if has_extra_state else kind._without_extra_state)


empty_layer.__module__ = str(__package__)


def adopt(layer: Any, name: str) -> None:
    """Change the layer's class, so that whatever refers to the layer stays valid."""
    shape = layer.weight.shape
    inputs, outputs = shape if _is_conv1d(type(layer)) else reversed(shape)
    template = Linear(inputs, outputs, bias=layer.bias is not None, device="meta", name=name)
    state = {key: value for key, value in vars(template).items() if key != "bias"}
    vars(layer).update(state | vars(layer))
    with keep_forward_wrappers(layer):
        layer.__class__ = class_for(layer.__class__)
    layer._module_state = ModuleState(layer, 1)


def is_converted(module: nn.Module) -> bool:
    """Whether it is a linear layer or experts that `convert` has made ours."""
    return hasattr(type(module), "_without_extra_state")


def drop_extra_state(layer: Any) -> None:
    """Give a converted layer the state dict of its old class."""
    if "_without_extra_state" in vars(type(layer)):
        layer.__class__ = layer._without_extra_state
    elif not isinstance(layer, WithoutExtraState):  # FSDP or a parametrization has subclassed it
        layer.__class__ = type(type(layer).__name__, (type(layer), WithoutExtraState), {})


def _holds_converted(module: nn.Module) -> bool:
    return any(isinstance(each, Converted) for each in module.modules())


def avoid_fused_encoders(model: nn.Module) -> None:
    """Keep PyTorch's encoders off their path for inference, which never calls `linear1` or 2."""
    for module in model.modules():
        # Nothing but the choice of that path reads these two attributes.
        if isinstance(module, nn.TransformerEncoderLayer) and _holds_converted(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and _holds_converted(module):
            module.use_nested_tensor = False


def export_without_scales(model: nn.Module) -> None:
    """Have transformers' `save_pretrained` write just what it would have before."""
    for owner in model.modules():
        if hasattr(type(owner), "_keys_to_ignore_on_save"):
            names = [name for name, each in owner.named_modules() if is_converted(each)]
            merged = [name.removesuffix(".base_layer") for name in names]  # PEFT's, once unloaded
            keys = {f"{name}._extra_state" for name in names + merged}
            vars(owner)["_keys_to_ignore_on_save"] = keys.union(
                getattr(owner, "_keys_to_ignore_on_save", None) or ()
            )
