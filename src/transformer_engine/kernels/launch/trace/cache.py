"""When to trace a function, and which of its traces to replay."""

import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .... import _torch_private as private
from ..backend import chip_of
from . import inputs
from .program import Program
from .saved import Layout, flatten
from .symbols import Numbers, Symbol, concrete, leaves, map_leaves
from .tracer import Tracer

MOST_TRACES = 32  # of one function. They differ in strides, alignment and choices of kernel.
WARMING_UP = "it is warming up, and will be traced when it runs again"


class Trace(NamedTuple):
    """A function that replays a trace, or returns None if its arguments do not suit."""

    replay: Callable[..., Any]
    launches: collections.Counter[str]  # of kernels and operators, by name
    notes: tuple[str, ...]


class NewTrace(NamedTuple):
    """Says that a call was traced, rather than replayed."""

    trace: Trace


#: How a call ran. A string says why it was not replayed.
Outcome = Trace | NewTrace | str


class TraceCache:
    """Runs `function(varying, fixed)`, which gives a result and records to save, or replays it.

    Both arguments are nested tuples of tensors, constants and other objects. The tensors in the
    list `varying`, other than parameters, may change shape from call to call.
    """

    def __init__(self, function: Callable[..., Any], pools: bool = False, wait: int = 0) -> None:
        """The first `wait` calls are not traced. With `pools`, small saved tensors share memory."""
        self.function, self.pools, self.wait = function, pools, wait
        self.traces: list[Trace] = []  # the last one used is first
        self.layouts: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()
        self.attempts = 0
        self.reason = WARMING_UP

    def run(
        self, varying: list[Any], fixed: Any, obstacle: str | None = None
    ) -> tuple[tuple[Any, list[Tensor], Layout, Numbers], Outcome]:
        """The result, the saved tensors with their layout and its numbers, and how the call ran.

        It empties `varying`, so that tensors are freed early. An `obstacle` rules out replay.
        """
        if private.is_any_autocast_enabled():  # asking is much quicker than disabling
            with private.DisableAutocast():
                return self.run(varying, fixed, obstacle)
        if obstacle is None:
            for trace in self.traces:
                if done := trace.replay(varying, fixed):
                    if trace is not self.traces[0]:
                        self.traces = [trace, *(t for t in self.traces if t is not trace)]
                    return done, trace
            first = next(leaf for leaf in leaves(varying) if isinstance(leaf, Tensor))
            device, obstacle = first.device, _obstacle(first)
            del first
            if obstacle is None and self.wait <= 0:
                return self._trace(Program(device), varying, fixed)
            self.wait -= obstacle is None
        with private.DisableAutocast():  # that question leaves out some devices, such as MPS
            return self._as_it_is(*self.function(varying, fixed)), obstacle or self.reason

    def _layout(self, records: Any) -> Layout:
        """One object for equal layouts, so that they share the traces of their backward passes."""
        return self.layouts.get(records) or self.layouts.setdefault(records, Layout(records))

    def _as_it_is(self, result: Any, saved: Any) -> tuple[Any, list[Tensor], Layout, Numbers]:
        tensors, records = flatten(saved)
        return result, tensors, Layout(records), Numbers()

    def _trace(self, program: Program, varying: list[Any], fixed: Any) -> tuple[Any, Outcome]:
        arguments = inputs.declare(program, varying, fixed)
        varying.clear()
        try:
            result, saved = Tracer(program).run(self.function, *arguments)
            saved = map_leaves(lambda leaf: int(leaf) if type(leaf) is Symbol else leaf, saved)
            if not program.symbols.failure:
                replay, *kept = program.finish(result, saved, self.pools, self._layout)
        finally:
            program.symbols.is_open = False
        # A trace costs as much as dozens of calls, so a function that keeps needing one waits.
        if failure := program.symbols.failure:
            self.attempts += 16
            self.wait, self.reason = self.attempts**2, failure
            return self._as_it_is(concrete(result), saved), failure
        self.attempts += 1
        self.wait = max(self.attempts - MOST_TRACES, 0) ** 2
        self.reason = "its inputs keep changing in ways that need a new trace"
        trace = Trace(replay, collections.Counter(program.launches), tuple(program.notes))
        self.traces = [trace, *self.traces[: MOST_TRACES - 1]]
        return (concrete(result), *kept), NewTrace(trace)


def _obstacle(first: Tensor) -> str | None:
    if chip_of(first) is None:
        return f"on {first.device} the PyTorch reference runs, and there are no kernels to launch"
    if first.is_cuda and first.get_device() != private.current_device():
        return f"{first.device} is not the current device: call torch.cuda.set_device"
    return None if first.numel() else "its input is empty"
