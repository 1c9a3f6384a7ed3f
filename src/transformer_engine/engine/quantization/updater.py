"""Updates the delayed scales of many modules at once."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ...kernels.cast import history
from .policy import Schedule
from .scaling import ScaleState


class ScaleUpdater:
    """The states that one thread uses in one direction, in order of first use. It holds no module.

    `flush` updates them all, with one collective for each process group and one launch a device.
    Threads that inherit an autocast region share its updaters.
    """

    def __init__(self) -> None:
        self.states: dict[int, weakref.ref[ScaleState]] = {}
        self.reducers: dict[tuple[Any, torch.device], Any] = {}  # by process group and device
        self.rows: dict[Any, list[Tensor]] = {}  # what each reducer sends
        self.held: set[int] = set()
        self.work: dict[frozenset[int], tuple[list[history.Batch], list[int]]] = {}
        self.queued: weakref.ref[Any] | None = None
        #: On a backward updater, while an autocast is open: the forward one. A backward pass
        #: inside that autocast ends a step, so it flushes both.
        self.forward_updater: ScaleUpdater | None = None
        #: On a forward updater: such a pass has flushed it since the autocast opened.
        self.flushed_early = False
        self.has_seeds = False  # one of the states may have
        self._lock = threading.RLock()

    def enroll(self, state: ScaleState, schedule: Schedule, recipe: Any, group: Any) -> None:
        if (previous := state.updater) is not None:
            previous.remove(state)
        state.schedule, state.recipe, state.group, state.updater = schedule, recipe, group, self
        self.states[id(state)] = weakref.ref(state, functools.partial(self._forget, id(state)))
        self.hold(state, state.hold_weights)
        self.has_seeds |= state.has_seeds
        self.work, self.rows = {}, {}

    def remove(self, state: ScaleState) -> None:
        self._forget(id(state))
        state.updater = None

    def _forget(self, key: int, _: object = None) -> None:
        self.states.pop(key, None)
        self.held.discard(key)
        self.work, self.rows = {}, {}

    def live(self) -> list[ScaleState]:
        return [state for ref in list(self.states.values()) if (state := ref()) is not None]

    def clear(self) -> None:
        for state in self.live():
            self.remove(state)
        self.reducers.clear()

    def hold(self, state: ScaleState, held: bool) -> None:
        state.hold_weights = held
        (self.held.add if held else self.held.discard)(id(state))

    def flush_after_backward(self) -> None:
        """Flush once, when the backward pass that is running ends."""
        if self.queued is None or self.queued() is None:
            # It lives exactly as long as the backward pass that will call it, even one that fails.
            callback = functools.partial(self._end_backward)
            private.queue_backward_callback(callback)
            self.queued = weakref.ref(callback)

    def _end_backward(self) -> None:
        self.queued = None
        if (forward := self.forward_updater) is not None:
            forward.flush()
            forward.flushed_early = True
        self.flush()

    def flush(self, reduces: bool = True) -> None:
        """Unless it `reduces`, each rank goes by its own amaxes."""
        with self._lock:
            for reducer in list(self.reducers.values()) if reduces else ():
                reducer.reduce(self)
            if self.has_seeds:
                self.has_seeds = False
                for each in self.live():
                    if each.has_seeds:
                        each.check_seeds()
            held = frozenset(self.held)
            batches, unfused = self.work.get(held) or self._plan(held)
            for batch in batches:
                batch.update()
            for key in unfused:
                if (ref := self.states.get(key)) and (state := ref()) and self._is_due(state):
                    state.update(state.hold_weights)

    def _is_due(self, state: ScaleState) -> bool:
        """Whether to run a user's own algorithms, which roll a history even if it has no news.

        After an early flush only a new amax shows that another step has run. Reading it waits for
        the GPU, but a second roll, or call of the user's code, for one step would change results.
        """
        amax = state.amax_history[0]
        if not self.flushed_early or (amax.is_cuda and private.is_capturing()):
            return True
        return bool(amax.any())

    def _plan(self, held: frozenset[int]) -> tuple[list[history.Batch], list[int]]:
        if len(self.work) > 16:
            self.work = {}
        plans = self.work  # if another thread enrolls a state meanwhile, it drops this dict
        by_device: dict[torch.device, list[history.History]] = {}
        unfused = []
        for state in self.live():
            if state.is_fused():
                by_device.setdefault(state.scale.device, []).append(state.as_history())
            else:
                unfused.append(id(state))
        plans[held] = work = [history.Batch(each) for each in by_device.values()], unfused
        return work
