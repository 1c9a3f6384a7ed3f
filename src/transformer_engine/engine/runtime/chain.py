"""The chain: the one way in which modules join, so that their stages fuse and replay together.

A module's `forward` opens a chain, and has itself and its children add their stages. Nothing runs
until a real tensor is needed: at the end, or for a child that has to be called, as one with a hook
does. Each call's chain follows from the modules as they are then, so it is never stale.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ..quantization.autocast_state import current
from ..quantization.module_state import ModuleState
from ..quantization.quantized import QuantizedBase
from ..stages.stage import Stage
from . import compiled, recompute
from .plan import Link, graph_of
from .run import Report, Run, apply, clock, run_without_gradients


class Chain:
    """The stages that one call has yet to run. A value in it is known by its number."""

    sizes: Sequence[int] | None = None  # each expert's rows, if the host has them
    is_whole = True  # no value has been taken, so nothing has run yet

    def __init__(self, owner: ModuleState, x: Any, is_first_microbatch: Any = None) -> None:
        """`x` is the call's first input."""
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor, got {type(x).__name__}")
        kind = "cuda" if x.is_cuda else "cpu"
        self.owner = owner
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        #: Those of the last activation that came in, which the values after it share.
        self.device, self.dtype, self.shape = x.device, x.dtype, x.shape
        self.is_first_microbatch = (
            None if is_first_microbatch is None else bool(is_first_microbatch)
        )
        self.values: list[Any] = []  # tensors; None unless computed and still to be used
        self.kept: list[int] = []  # values that a later stage will take again, such as a residual
        self.links: list[Link] = []
        self.tensors: list[Any] = []  # the stages' own, such as parameters
        self.modules: list[tuple[ModuleState, Any]] = []  # each with its tensor-parallel group
        self.is_compiling = torch.compiler.is_dynamo_compiling()
        if not self.is_compiling:
            owner.last_call = next(clock), []

    def input(self, tensor: Tensor) -> int:
        """The number of a new value, which is this tensor."""
        if self.is_compiling and isinstance(tensor, QuantizedBase):
            tensor = tensor.dequantize()  # type: ignore[attr-defined]
        self.values.append(tensor)
        return len(self.values) - 1

    def add(
        self, kind: type[Stage], options: tuple[Any, ...], inputs: tuple[int, ...],
        tensors: Sequence[Any] = (), module: int | None = None, outputs: int = 1,
    ) -> int:  # fmt: skip
        """Add the stage `kind(*options)`. Returns its first output, after which any others follow.

        `module` is the place in `modules` of the one whose state it reads.
        """
        if self.is_compiling and kind.plain is not None:  # the compiler can fuse it
            return self.input(kind.plain(options, *self.take(None, *inputs), *tensors))
        first = len(self.values)
        made = (first,) if outputs == 1 else tuple(range(first, first + outputs))
        self.links.append((kind, options, inputs, made, len(tensors), module))
        self.values += [None] * outputs
        self.tensors += tensors
        return first

    def is_saved(self, value: int) -> bool:
        """Whether a stage of the chain makes this value, and saves it for its backward pass."""
        return any(link[0].saves_output and link[3][0] == value for link in self.links)

    def keeps_rows(self) -> bool:
        """Whether its values have the rows of `shape`, which sequence parallelism would change."""
        return all(group is None for _, group in self.modules)

    def take(self, reason: str | None, *values: int) -> list[Any]:
        """Run the stages so far, and return these values. `reason` says why that cannot wait."""
        self.is_whole = False
        tensors = self.finish(*values, *self.kept, reason=reason, is_last=False)[: len(values)]
        for each in values:
            if each not in self.kept:
                self.values[each] = None
        return tensors

    def finish(self, *wanted: int, reason: str | None = None, is_last: bool = True) -> list[Any]:
        """Run the remaining stages, and return these values."""
        values, first = self.values, self.is_first_microbatch
        if not self.links:
            return [values[each] for each in wanted]
        description: Any = tuple(self.links), wanted, is_last, self.autocast is not None
        if current.caches:  # a CUDA graph is being captured, and a flag on the device decides
            first = False
        if self.is_compiling:
            key, inputs, outputs = compiled.register(compiled.constant(description))
            tensors = [*(values[each] for each in inputs), *self.tensors]
            results = compiled.run(key, self.owner, self.modules, tensors, first, self.sizes)
        else:
            graph = graph_of(*description)
            inputs, outputs = graph.inputs, graph.outputs
            tensors = [values[each] for each in inputs] + self.tensors
            self.owner.last_call[1].append(report := Report(graph, reason))
            is_watched = private.dispatch_mode_count() or private.is_jit_tracing()
            if (is_watched or private.are_func_transforms_active()) and _needs_operators():
                report.forward = "PyTorch is tracing it"
                key = compiled.register(description)[0]
                results = compiled.run(key, self.owner, self.modules, tensors, first, self.sizes)
            else:
                calls = recompute.begin(self.modules, self.device, first, self.sizes)
                run = Run(graph, calls, report)
                # Dual tensors go to the autograd function too, which refuses them.
                if torch.is_grad_enabled() or private.forward_ad._current_level >= 0:
                    results = apply(run, *tensors)
                else:
                    results = run_without_gradients(run, tensors)
        for each in inputs:
            if each not in wanted:
                values[each] = None
        for each, result in zip(outputs, results):
            values[each] = result
        self.links, self.tensors, self.modules = [], [], []
        return [values[each] for each in wanted]


def _needs_operators() -> bool:
    """Whether PyTorch records or fakes operators, and so would miss a kernel that we launch."""
    if private.are_func_transforms_active():
        raise NotImplementedError(
            "torch.func's transforms, such as grad and vmap, do not go through Transformer "
            "Engine's layers: use torch.autograd"
        )
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record Transformer Engine's layers: use torch.compile"
        )
    if private.is_recording_or_faking() and private.dispatch_modes()[0]:
        raise NotImplementedError(
            "FlopCounterMode cannot count Transformer Engine's layers under FakeTensorMode or "
            "make_fx: count on the meta device"
        )
    return private.is_recording_or_faking()
