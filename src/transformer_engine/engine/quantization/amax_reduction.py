"""Which modules' amaxes a process group reduces, and in what order.

Ranks need not call the same modules: an expert may be idle on some. So when a module is first
used, the ranks compare what they have built since they last did, and reduce all of it in the order
of construction. Ranks that built different modules must use the same ones in the same order.
"""

import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch_private as private
from .scaling import BACKWARD_SLOTS, FORWARD_SLOTS
from .updater import ScaleUpdater

if TYPE_CHECKING:
    from .autocast_state import AutocastState
    from .module_state import ModuleState


class ModuleRegistry:
    """This process's live modules, numbered in the order of construction."""

    def __init__(self) -> None:
        self.module_states: weakref.WeakValueDictionary[int, ModuleState] = (
            weakref.WeakValueDictionary()
        )
        self.count = 0
        self._lock = threading.Lock()

    def add(self, module_state: "ModuleState") -> int:
        with self._lock:
            serial, self.count = self.count, self.count + 1
        self.module_states[serial] = module_state
        return serial


registry = ModuleRegistry()


class _Report(NamedTuple):
    """What changed on one rank since the last report. Modules are numbered from then on."""

    built: int
    alive: dict[int, int]  # the GEMMs of each of those
    used: dict[int, int]  # the GEMMs of each module that is not reduced yet, in order of first use
    vacant: set[int]  # the places in the order whose modules are gone


class AmaxReducer:
    """The order of modules in one group's amax all-reduce, which must match on every rank."""

    def __init__(self, region: "AutocastState", device: torch.device) -> None:
        self.region, self.device = region, device
        self.order: dict[int, int] = {}  # GEMMs, by this rank's serial number
        self.waiting: dict[int, int] = {}
        self.counted = 0

    def reduce(self, updater: ScaleUpdater) -> None:
        """Raise the amaxes being recorded in `updater`'s direction to the largest in the group."""
        group = self.region.group
        if not private.is_live_group(group):
            return
        if self.waiting:
            self._agree()
        rows = updater.rows.get(self)
        if rows is None:
            rows = updater.rows[self] = [self._row(updater, *entry) for entry in self.order.items()]
        joined = torch.cat(rows)
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        private.foreach_copy_(rows, joined.split([len(row) for row in rows]))

    def _row(self, updater: ScaleUpdater, serial: int, gemms: int) -> Tensor:
        forward, module_state = (
            updater is self.region.updaters[0],
            registry.module_states.get(serial),
        )
        state = module_state and (module_state.forward if forward else module_state.backward)
        is_ours = state and state.updater is updater and state.scale.device == self.device
        if state and is_ours and state.is_reduced() and state.group is self.region.group:
            return state.amax_history[0]
        slots = gemms * (FORWARD_SLOTS if forward else BACKWARD_SLOTS)
        with torch.inference_mode(False):
            return torch.zeros(slots, dtype=torch.float32, device=self.device)

    def _agree(self) -> None:
        module_states, start = dict(registry.module_states), self.counted
        own = _Report(
            registry.count - start,
            {
                i - start: module_state.gemms
                for i, module_state in module_states.items()
                if i >= start and module_state.needs_scales()
            },
            {i - start: gemms for i, gemms in self.waiting.items()},
            {place for place, serial in enumerate(self.order) if serial not in module_states},
        )
        reports: list[Any] = [None] * dist.get_world_size(self.region.group)
        dist.all_gather_object(reports, own, self.region.group)
        added = _in_order_of_construction(reports)
        if added is None and any([*r.used.values()] != [*own.used.values()] for r in reports):
            raise RuntimeError(
                "The ranks of amax_reduction_group neither built the same modules nor called the "
                "same ones. Give each set of like ranks its own group, or set reduce_amax=False."
            )
        vacant = set.intersection(*(report.vacant for report in reports))
        self.order = dict(s for place, s in enumerate(self.order.items()) if place not in vacant)
        self.order.update((start + i, gemms) for i, gemms in (added or own.used).items())
        for i in added or ():
            if module_state := module_states.get(start + i):
                self._follow(module_state, any(i in report.used for report in reports))
        self.waiting, self.counted = {}, start + own.built
        for updater in self.region.updaters:
            updater.rows.clear()

    def _follow(self, module_state: "ModuleState", is_used: bool) -> None:
        """Keep the scales of a module that is idle here in step with the other ranks'."""
        state, schedule = module_state.forward, self.region.schedule
        assert schedule is not None
        if state is None or (state.updater is None and len(state.amax_history) == schedule.length):
            module_state.enroll(self.region, self.device)
            if is_used:
                module_state.recipe = self.region.recipe


def _in_order_of_construction(reports: list[_Report]) -> dict[int, int] | None:
    """The new modules that any rank has, or None if the ranks did not build the same ones."""
    merged: dict[int, int] = {}
    for report in reports:
        if report.built != reports[0].built or min(report.used, default=0) < 0:
            return None
        for i, gemms in (report.alive | report.used).items():
            if merged.setdefault(i, gemms) != gemms:
                return None
    return dict(sorted(merged.items()))


def join(module_state: "ModuleState", region: "AutocastState", device: torch.device) -> None:
    """Have the group of `region` reduce this module's amaxes from its next flush on."""
    key = region.group, device
    reducer = region.updaters[0].reducers.get(key) or AmaxReducer(region, device)
    for updater in region.updaters:
        updater.reducers[key] = reducer
    if module_state.serial not in reducer.order:
        reducer.region, reducer.waiting[module_state.serial] = region, module_state.gemms
