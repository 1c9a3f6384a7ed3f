"""The stages that a block added for one token of a generation, to add again for the next.

Decoding waits on the host, and reading a block's modules into stages takes a third of its time.
Confirming that no attribute of theirs has changed is several times faster.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from ...engine.runtime.chain import Chain
from ..module.snapshot import Snapshot
from .projections import Projection

T = TypeVar("T")
_REQUIRES_GRAD, _INSPECTOR = map(operator.attrgetter, ("requires_grad", "inspector"))
#: By key-value cache, so that they end with the generation; and then by the block's id.
_records: weakref.WeakKeyDictionary[Any, dict[int, "Record"]] = weakref.WeakKeyDictionary()


class Record:
    """A block's `parts`, all that they held, and what each piece of a call added to its chain."""

    def __init__(self, parts: dict[str, Any], core: Any, setting: tuple[Any, ...]) -> None:
        self.parts, self.setting = parts, setting
        modules = [p.layer if isinstance(p, Projection) else p for p in parts.values()]
        self.states = [p.layer._module_state for p in parts.values() if isinstance(p, Projection)]
        self.parameters = [p for m in modules for p in m.parameters(recurse=False)]
        held = vars(core.config), *(m._parameters for m in modules)
        children = [module for module in modules if module is not parts[""]]
        self.snapshot = Snapshot(parts[""], children, [each.values() for each in held if each])
        self.flags = self._flags()
        self.pieces: dict[str, Any] = {}

    def _flags(self) -> list[Any]:
        return [*map(_REQUIRES_GRAD, self.parameters), *map(_INSPECTOR, self.states)]

    def holds(self, setting: tuple[Any, ...]) -> bool:
        is_same = setting == self.setting and self._flags() == self.flags
        return is_same and self.snapshot.holds(self.parts[""])

    def add(
        self,
        build: Callable[..., T],
        arguments: Sequence[Any],
        chain: Chain,
        table: Sequence[Tensor],
    ) -> T:
        """Call `build`, which adds stages to a chain that has none. `table` is the token's RoPE."""
        if (piece := self.pieces.get(name := build.__name__)) is None:
            result = build(*arguments)
            places = {id(tensor): place for place, tensor in enumerate(table)}
            tensors = [places.get(id(tensor), tensor) for tensor in chain.tensors]
            # Any other tensor, such as a frozen weight's cast, is made for one call.
            if {int, nn.Parameter}.issuperset(map(type, tensors)):
                lists: list[Any] = [chain.links[:], chain.modules[:], chain.kept[:]]
                self.pieces[name] = result, len(chain.values), tensors, *lists
            return result
        result, values, tensors, *lists = piece
        chain.values += [None] * (values - len(chain.values))
        chain.tensors = [table[each] if type(each) is int else each for each in tensors]
        chain.links, chain.modules, chain.kept = map(list, lists)
        return result


def recall(block: Any, cache: Any, setting: tuple[Any, ...]) -> Record | None:
    """The block's record in this generation, if it and the call's `setting` are as they were."""
    record = _records.get(cache, {}).get(id(block))
    return record if record is not None and record.holds(setting) else None


def start(block: Any, cache: Any, setting: tuple[Any, ...], parts: dict[str, Any]) -> Record | None:
    """A new record. None under PEFT, whose wrappers keep their settings in lists."""
    for path, parent, name, _ in block._layout:
        part = parts[path]
        if isinstance(part, Projection) and part.layer is not parts[parent]._modules[name]:
            return None
    record = Record(parts, parts[block._family.core], setting)
    _records.setdefault(cache, {})[id(block)] = record
    return record
