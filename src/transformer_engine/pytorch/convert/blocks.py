"""A block of transformers that runs as one chain, on its own modules' parameters."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.quantization.joint_state import JointState
from ...engine.quantization.module_state import ModuleState
from ..module import split_state
from ..module.chained import DTYPES, ChainModule, autocast_dtype, why_call
from ..module.dtensor import is_dtensor
from ..tensor.coded import CodedTensor
from . import frozen, generation, masks
from .block_call import BlockCall, own_mask
from .families import FAMILIES, Family
from .linears import Converted
from .masks import Mask
from .projections import Projection, base_of, projection_of

#: Each module in a block, parents first: its path, its parent's, its name there, and its class.
Layout = tuple[tuple[str, str, str, type[nn.Module]], ...]
_CACHES = "DynamicCache", "StaticCache"


def layout_of(block: nn.Module, family: Family) -> Layout:
    """The modules that `block` has now, but for any that it calls."""
    _, *modules = block.named_modules(remove_duplicate=False)
    modules = [each for each in modules if each[0].partition(".")[0] != family.called]
    splits = [path.rpartition(".") for path, _ in modules]
    return tuple((path, s[0], s[2], type(module)) for (path, module), s in zip(modules, splits))


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those that a method takes by position."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)


class FusedBlock(ChainModule):
    """Comes first among the bases of a fused block. Its old class comes second.

    Each call checks that its modules are still the ones that the family's row describes. If not,
    the block's own code runs, on the converted linear layers.
    """

    _original: Any
    _family: Family
    _source: Any  # the Python module that defines the old class
    _names: tuple[str, ...]  # of the old `forward`'s parameters
    _layout: Layout
    _joints: dict[str, JointState]  # by the path of each joint GEMM's first layer
    _unfused_because: str | None = None  # of the last call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.pop(masks.KEYWORD, None)
        arguments = {**dict(zip(self._names, args)), **kwargs}
        x: Any = arguments.get("hidden_states")
        cache = masks.cache_in(arguments)
        if mask is not None and cache is not None:
            mask = Mask(mask.padding)  # with a cache, transformers sees no documents
        is_eager, reason = not torch.compiler.is_dynamo_compiling(), self._obstacle(arguments)
        decodes = is_eager and reason is None and mask is None and cache is not None
        setting = (x.dtype, autocast_dtype(x)) if decodes and not torch.is_grad_enabled() else None
        record = generation.recall(self, cache, setting) if setting else None
        parts = self._parts(mask is not None) if record is None else record.parts
        if record is None:
            reason = parts if isinstance(parts, str) else reason or _misfit(parts, x)
        if is_eager:
            self.__dict__["_unfused_because"] = reason
        if reason is None and not isinstance(parts, str):
            if setting and record is None:
                record = generation.start(self, cache, setting, parts)
            return BlockCall(self, parts, arguments, mask, record).run()
        if mask is not None:
            core = operator.attrgetter(self._family.core)(self)
            dense = own_mask(self._family, core, mask, arguments["hidden_states"])
            args, kwargs = masks.replaced(self._names, args, kwargs, dense)
        return super().forward(*args, **kwargs)

    def _parts(self, has_mask: bool) -> dict[str, Any] | str:
        """The modules by their paths, or why they must be called.

        With a `Mask`, nobody wants the outputs that the hooks of transformers would record.
        """
        parts: dict[str, Any] = {"": self}
        for path, parent, name, kind in self._layout:
            module = parts[parent]._modules.get(name)
            if module is None:
                return f"{path} is gone"
            if issubclass(kind, Converted):
                parts[path] = projection_of(path, module, kind)
            else:
                hooks = module._forward_hooks.values() if has_mask else ()
                idle = sum([_only_records(hook) for hook in hooks])
                parts[path] = why_call(path, module, kind, idle) or module
            if isinstance(parts[path], str):
                return parts[path]
        unless = self._family.unless
        if unless and getattr(parts[self._family.core].config, unless) is not None:
            return f"its config sets {unless}"
        for paths in self._joint_paths():
            for path, state in zip(paths, self._joints[paths[0]].parts):
                if parts[path].layer._module_state is not state:
                    return f"{path} has been replaced"
                if (parts[path].bias is None) != (parts[paths[0]].bias is None):
                    return f"only one of {path} and {paths[0]} has a bias"
        return parts

    def _obstacle(self, arguments: dict[str, Any]) -> str | None:
        """Why a chain cannot take this call's tensors, if it cannot."""
        x, cache = arguments.get("hidden_states"), masks.cache_in(arguments)
        if type(x) is not Tensor or x.dim() != 3 or x.dtype not in DTYPES or not x.numel():
            return "its input is no plain batch of sequences in float32, float16 or bfloat16"
        if arguments.get("encoder_hidden_states") is not None:
            return "it has cross-attention"
        if cache is not None and type(cache).__name__ not in _CACHES:
            return f"its cache is a {type(cache).__name__}"
        if self._family.rope and not _suits(arguments.get("position_embeddings"), x):
            return "its position_embeddings are learned, or not one row for each token"
        return None

    # The layers of a joint GEMM share their scales, and their weights share a buffer.

    def _joint_paths(self) -> list[tuple[str, ...]]:
        sublayers = self._family.attention, self._family.mlp
        return [each.inputs for each in sublayers if len(each.inputs) > 1]

    def joint_layers(self) -> Iterator[tuple[str, list[Any]]]:
        """The layers of each GEMM that serves several, after the first one's path."""
        modules = dict(self.named_modules(remove_duplicate=False))
        for paths in self._joint_paths():
            layers = [base_of(modules[path]) for path in paths if path in modules]
            if len(layers) == len(paths) and all(isinstance(each, Converted) for each in layers):
                yield paths[0], layers

    def _joint_parameters(self) -> Iterator[list[Any]]:
        for _, layers in self.joint_layers():
            for name in ("weight", "bias"):
                parts = [layer._parameters.get(name) for layer in layers]
                if all(type(part) is nn.Parameter and not part.is_meta for part in parts):
                    yield parts

    def _join(self) -> None:
        self._joints = {
            path: JointState([layer._module_state for layer in layers])
            for path, layers in self.joint_layers()
        }
        self._settle()

    def _settle(self) -> None:
        for parts in self._joint_parameters():
            split_state.join(parts)
        for _, layers in self.joint_layers():
            weights = [layer.weight for layer in layers]
            is_stored = all(isinstance(w, CodedTensor) and not w.requires_grad for w in weights)
            if is_stored and frozen.whole_of(weights) is None:  # a move gave each its own bytes
                frozen.store_quantized(layers, weights[0]._quantized.scheme)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = [part.data_ptr() for parts in self._joint_parameters() for part in parts]
        super()._apply(fn, recurse)
        after = [part.data_ptr() for parts in self._joint_parameters() for part in parts]
        if not after or before != after:
            self._settle()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As `torch.nn.Module`'s."""
        entries = super().state_dict(*args, **kwargs)
        paths = {id(part): path for path, part in self.named_parameters()}
        for parts in () if kwargs.get("keep_vars") else self._joint_parameters():
            own = [entries.get(kwargs.get("prefix", "") + paths[id(part)]) for part in parts]
            if all(type(entry) is Tensor for entry in own):
                split_state.separate(parts, own)
        return entries

    def _load_from_state_dict(self, *args: Any) -> None:
        for joint in self._joints.values():
            joint.release()
        super()._load_from_state_dict(*args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank_block, (self._original,), {**self.__getstate__(), "_joints": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join()


def _misfit(parts: dict[str, Any], x: Tensor) -> str | None:
    """Why a chain cannot take these weights with this input, if it cannot."""
    mixes = autocast_dtype(x) is not None
    for path, part in parts.items():
        is_linear = isinstance(part, Projection)
        if (weight := part.weight if is_linear else part._parameters.get("weight")) is None:
            continue
        if is_dtensor(weight):
            return f"{path} is sharded"
        if weight.dtype != x.dtype and not (mixes and weight.dtype in DTYPES):
            return f"{path} is in {weight.dtype}, and the block's input in {x.dtype}"
    return None


def _only_records(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _suits(table: Any, x: Tensor) -> bool:
    """Whether RoPE's cosines and sines are as the kernel takes them."""
    if not isinstance(table, tuple | list) or len(table) != 2:
        return False
    cos, sin = table
    if cos.requires_grad or sin.requires_grad or cos.dim() != 3 or cos.shape != sin.shape:
        return False
    fits = cos.shape[0] in (1, x.shape[0]) and cos.shape[1] == x.shape[1]
    return fits and cos.shape[2] % 2 == 0 and cos.device == sin.device == x.device


@functools.cache
def _class_for(original: Any) -> Any:
    """It keeps the old name, by which trainers find the blocks to shard."""
    members = dict(
        _original=original, _family=FAMILIES[original.__name__], __module__=__package__,
        _source=sys.modules[original.__module__], _names=parameter_names(original.forward),
    )  # fmt: skip
    return type(original.__name__, (FusedBlock, original), members)


def blank_block(original: type) -> Any:
    """What pickles call to make a fused block again."""
    return object.__new__(_class_for(original))


def adopt(block: Any, layout: Layout) -> None:
    """Change the block's class, so that whatever refers to the block stays valid."""
    if not isinstance(block, FusedBlock):
        block.__class__ = _class_for(block.__class__)
        block._module_state = ModuleState(block, 0)
    block._layout = layout
    block._join()


def send_mask(path: str, names: tuple[str, ...], model: Any, args: Any, kwargs: Any) -> Any:
    """A hook before the `forward` of a model whose blocks are at `path`. See `masks`."""
    blocks = operator.attrgetter(path)(model)
    if not len(blocks) or not all(isinstance(block, FusedBlock) for block in blocks):
        return None
    causal = operator.attrgetter(blocks[0]._family.core)(blocks[0]).is_causal
    mask = masks.describe(model.config, {**dict(zip(names, args)), **kwargs}, causal)
    if mask is None:
        return None
    empty = torch.empty((1, 1, 0, 0), dtype=torch.bool, device="cpu")
    return masks.replaced(names, args, {**kwargs, masks.KEYWORD: mask}, empty)


def send_masks(model: Any, family: Family) -> None:
    """Have `model` describe each call's mask to its blocks."""
    if not any(getattr(h, "func", None) is send_mask for h in model._forward_pre_hooks.values()):
        hook = functools.partial(send_mask, family.blocks, parameter_names(type(model).forward))
        model.register_forward_pre_hook(hook, with_kwargs=True)


blank_block.__module__ = send_mask.__module__ = __package__ or ""  # pickles name public paths
