"""The chains that a layer has built, to use again while nothing that they came from has changed.

A small layer's step waits on the host, and confirming that its modules are unchanged takes about
half as long as reading them into stages. A cached chain holds no tensor, only where to find each
one, so it serves any batch, and any parameters of the same shapes.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _torch_private as private
from ...engine.quantization.module_state import ModuleState
from ...engine.runtime.chain import Chain
from ...engine.runtime.plan import Link
from .snapshot import Snapshot

MOST_CHAINS = 8  # of one layer
#: Caching a chain costs more than building it, so a layer that keeps changing seldom tries.
BUILDS_PER_TRY = 8
_IMMUTABLE = type(None), int, float, str, torch.dtype, torch.device, dist.ProcessGroup
_flat = itertools.chain.from_iterable


class _CachedChain(NamedTuple):
    """A chain's contents. A place counts through a call's tensors, and then the modules' own."""

    links: list[Link]
    modules: list[Any]
    value_places: list[int | None]
    tensor_places: list[int]
    output: int
    kinds: list[type]  # of the modules' tensors. A parameter may be None.
    is_present: list[bool]
    guards: Any  # checks the shapes, dtypes and devices of those that are present
    choices: Any


class _Cache(NamedTuple):
    """The chains that were built from a layer's modules as they were at one time."""

    snapshot: Snapshot
    tensors: list[Any]  # live views of the modules' own
    chains: dict[Any, _CachedChain]

    def add(self, key: Any, chain: Chain, output: int, given: list[Any], choices: Any) -> None:
        own = [*_flat(self.tensors)]
        present = [each for each in own if each is not None]
        ids = [*map(id, given + own)]
        if any(ids.count(id(each)) > 1 for each in present):  # tied ones may come apart
            return
        places = {id(each): at for at, each in enumerate(given + own) if each is not None}
        used = [each for each in chain.values if each is not None] + chain.tensors
        if not all(id(each) in places for each in used):  # one was computed for this call
            return
        if len(self.chains) == MOST_CHAINS:
            self.chains.clear()
        self.chains[key] = _CachedChain(
            chain.links[:], chain.modules[:], [places.get(id(each)) for each in chain.values],
            [places[id(each)] for each in chain.tensors], output,
            [*map(type, own)], [each is not None for each in own],
            private.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None),
            choices,
        )  # fmt: skip


class ChainCachingState(ModuleState):
    """The state of a layer that caches its chains. One is used again if these are all the same:

    - the layer's modules, and the shapes, dtypes and devices of their parameters;
    - the call's settings, its input's width, dtype and device, and which other tensors it has;
    - the layer's `_choices`, which must cover all else that its `_extend` reads.
    """

    builds = 0
    chain_cache: _Cache | None = None

    def extend(
        self, layer: Any, chain: Chain, settings: tuple[Any, ...], given: Sequence[Any], *args: Any
    ) -> int:
        """As `layer._extend(chain, 0, *args)`, for a chain that has only its input.

        `settings` are the call's arguments whose values count. `given` are those that are only
        handed on to stages: each is None, a tensor or a pair of tensors.
        """
        (key, tensors), cache = _describe_call(chain, settings, given), self.chain_cache
        if cache is not None and not cache.snapshot.holds(layer):
            self.chain_cache = cache = None
        if cache is not None and (cached := cache.chains.get(key)) is not None:
            own = [*_flat(cache.tensors)]
            if (
                [*map(type, own)] == cached.kinds
                and cached.guards.check(*itertools.compress(own, cached.is_present))
                and layer._choices(chain, *args) == cached.choices
            ):
                tensors += own
                chain.values = [None if at is None else tensors[at] for at in cached.value_places]
                chain.tensors = [tensors[at] for at in cached.tensor_places]
                chain.links, chain.modules = cached.links[:], cached.modules[:]
                return cached.output

        output = layer._extend(chain, 0, *args)
        self.builds += 1
        # A reentrant checkpoint makes two kinds of call from the start.
        is_due = self.builds == 2 or (self.builds - 1) % BUILDS_PER_TRY == 0
        if is_due and chain.is_whole and key and _is_fixed(settings):
            self.chain_cache = cache = cache or _new_cache(layer)
            if cache is not None:
                cache.add(key, chain, output, tensors, layer._choices(chain, *args))
        return output


def _describe_call(
    chain: Chain, settings: tuple[Any, ...], arguments: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """A key for this kind of call, or None if it can have none; and the tensors that it has."""
    given, pattern = chain.values[:], []
    for at, argument in enumerate(arguments):
        if argument is not None:
            is_pair = type(argument) in (tuple, list)
            given += argument if is_pair else (argument,)
            pattern.append((at, is_pair, len(given)))
    try:
        hash(settings)
    except TypeError:  # such as a window that is a list
        return None, given
    ids = [*map(id, given)]
    key = (
        settings, *pattern, *map(type, given), *map(ids.index, ids),  # which tensors are the same
        len(chain.shape), chain.shape[-1:], chain.dtype, chain.device, chain.autocast,
        chain.is_first_microbatch is None, torch.is_grad_enabled(),
    )  # fmt: skip
    return key if type(given[0]) is Tensor else None, given


def _is_fixed(value: Any) -> bool:
    """Whether a setting cannot change in place, as a tensor that holds a dropout rate could."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return isinstance(value, _IMMUTABLE) or callable(value)


def _new_cache(layer: nn.Module) -> _Cache | None:
    """None if an attribute could change in a way that a snapshot would not see."""
    modules = list(layer.modules())
    registered = [each for m in modules for each in (m._parameters, m._buffers) if each]
    contents: list[Any] = []  # of the settings that are lists or dicts
    empties = []  # a layer that was built without biases has these in their place
    for name, value in _flat(vars(each).items() for each in modules):
        if isinstance(value, Tensor) and not value.numel():
            empties.append(value)
        elif name.startswith("_") and not isinstance(value, Tensor):
            continue
        elif isinstance(value, list | dict):
            contents += [value, value.values()] if isinstance(value, dict) else [value]
        elif not _is_fixed(value):
            return None
    if not _is_fixed(tuple(_flat(contents))):
        return None
    snapshot = Snapshot(layer, modules[1:], contents + registered)
    return _Cache(snapshot, [*(each.values() for each in registered), empties], {})
