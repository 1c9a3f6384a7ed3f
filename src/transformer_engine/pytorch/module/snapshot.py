"""A quick way to confirm that nothing about some modules has changed since an earlier call."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_flat = itertools.chain.from_iterable


class Snapshot:
    """The classes, attributes and submodules of a parent and of the children that it fuses with.

    It compares their dicts with copies, and so sees a change however that was made. It does not
    hold the parent or its state, which may therefore keep it.
    """

    def __init__(
        self, parent: nn.Module, children: Sequence[nn.Module], others: Iterable[Iterable[Any]]
    ) -> None:
        """It also watches which objects are in `others`: lists, dicts, or live views of dicts."""
        self.children = children
        self.hooks = [getattr(child, kind) for child in children for kind in _HOOKS]
        self.hooks += [getattr(nn.modules.module, "_global" + kind) for kind in _HOOKS]
        self.views = [*(m._modules.values() for m in (parent, *children) if m._modules), *others]
        self.objects = self._objects(parent)
        self.attributes = [*map(dict, self._attributes(parent))]

    def _objects(self, parent: nn.Module) -> list[Any]:
        return [type(parent), *map(type, self.children), *_flat(self.views)]

    def _attributes(self, parent: nn.Module) -> list[dict[str, Any]]:
        return [{**vars(parent), "_module_state": None}, *map(vars, self.children)]

    def holds(self, parent: nn.Module) -> bool:
        """Whether all is as it was, and no child has a hook."""
        objects = self._objects(parent)
        if len(objects) != len(self.objects) or not all(map(operator.is_, objects, self.objects)):
            return False
        try:
            return self._attributes(parent) == self.attributes and not any(self.hooks)
        except (RuntimeError, ValueError):  # a new tensor or array, whose `==` gives no bool
            return False
