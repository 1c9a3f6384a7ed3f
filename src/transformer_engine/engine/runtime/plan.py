"""Graphs and plans: the stages of a chain, and both passes through them under one policy."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.cast.formats import Scheme
from ...kernels.launch import flops
from ...kernels.launch.trace.cache import TraceCache
from ...kernels.launch.trace.saved import Layout
from ..linear.kept import WeightCast
from ..linear.linear import Linear
from ..quantization.module_inputs import ModuleInputs
from ..quantization.policy import POLICIES
from ..quantization.unwrapped import Unwrapped
from ..stages import lazy
from ..stages.quantize import QuantizeResult
from ..stages.stage import Setup, Stage, WeightStage
from . import gemm_flops, inspection

#: A stage as a chain notes it: its class, its options, the values that it takes and those that it
#: gives, how many tensors it takes after the values, and its module's place in the chain or None.
Link = tuple[type[Stage], tuple[Any, ...], tuple[int, ...], tuple[int, ...], int, int | None]


class Step(NamedTuple):
    """A stage in a graph. Values and tensors are numbered together here, tensors from -1 down."""

    stage: Stage
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    module: int | None


class Graph:
    """Stages and how they connect. A run takes the values in `inputs`, then the stages' tensors."""

    def __init__(
        self, links: Sequence[Link], wanted: tuple[int, ...], is_last: bool, mixes_dtypes: bool
    ) -> None:
        """It gives any `wanted` values that it makes. Unless it `is_last` in its chain, it also
        gives those that no stage has taken yet."""
        made = [value for link in links for value in link[3]]
        taken = [value for link in links for value in link[2]]
        self.inputs = tuple(dict.fromkeys(value for value in taken if value not in made))
        self.outputs = tuple(v for v in made if v in wanted or not (is_last or v in taken))
        self.mixes_dtypes = mixes_dtypes  # under torch.autocast, parameters keep their own
        self.steps: list[Step] = []
        count = 0
        for kind, options, values, outputs, tensors, module in links:
            own = range(-1 - count, -1 - count - tensors, -1)
            self.steps.append(Step(kind(*options), (*values, *own), outputs, module))
            count += tensors
        self.arguments = (*self.inputs, *range(-1, -1 - count, -1))
        self.constant_outputs = [
            self.outputs.index(value)
            for step in self.steps
            for i, value in enumerate(step.outputs)
            if i in step.stage.constant_outputs and value in self.outputs
        ]
        self.quantizes_results = any(isinstance(s.stage, QuantizeResult) for s in self.steps)
        self.plan = functools.lru_cache(maxsize=32)(functools.partial(Plan, self))


graph_of = functools.lru_cache(maxsize=512)(Graph)


class WeightWriter(NamedTuple):
    """A step that gives its weights' gradients to `main_grad` or `backward_dw`, not to autograd."""

    at: int
    stage: WeightStage
    module: int
    positions: tuple[int | None, ...]  # of the weights among a run's arguments; None if frozen
    traces: TraceCache  # of its delayed work


class Plan:
    """A graph with everything decided that does not depend on a call's tensors."""

    def __init__(self, graph: Graph, policy: str, needs: tuple[bool, ...], compiled: bool) -> None:
        """`needs` says whether each of a run's arguments needs a gradient."""
        self.graph, self.policy, self.needs = graph, policy, needs
        self.flowing = {value for value, need in zip(graph.arguments, needs) if need}
        self.setups: list[Any] = []
        self.writers: list[WeightWriter] = []
        self.casts: list[WeightCast] = []
        for at, (stage, inputs, outputs, module) in enumerate(graph.steps):
            wanted = tuple(value in self.flowing for value in inputs)
            self.setups.append(stage.prepare(Setup(POLICIES[policy], wanted, compiled)))
            for i, value in enumerate(outputs):
                if wanted[0] if i in stage.handed_on else any(wanted):
                    self.flowing.add(value)
            if isinstance(stage, WeightStage) and (stage.fuse_wgrad or stage.delay_wgrad):
                self._add_writer(at, stage, module or 0, inputs[1 : 1 + len(stage.weight_names)])
            if isinstance(stage, Linear):
                self._add_cast(stage, self.setups[at].weight.scheme, module or 0, inputs[1])
        self.operator_results: dict[str, Any] = {}  # under torch.compile, by pass
        #: By whether saved tensors may share an allocation. A saved-tensor hook must see each one.
        self.traces = [TraceCache(self.forward, pools, wait=1) for pools in (False, True)]

    def reaches(self, module: int) -> bool:
        """Whether the backward pass goes through all stages of the module at this place."""
        return all(s.outputs[0] in self.flowing for s in self.graph.steps if s.module == module)

    def _add_cast(self, stage: Linear, scheme: Scheme, module: int, first: int) -> None:
        if scheme.scaling not in ("none", "custom") and not scheme.stochastic:
            start = self.graph.arguments.index(first)
            parts = slice(start, start + len(stage.shapes))
            self.casts.append(WeightCast(module, stage.gemm, parts, scheme))

    def _add_writer(self, at: int, stage: WeightStage, module: int, weights: Iterable[int]) -> None:
        arguments = self.graph.arguments
        positions = tuple(arguments.index(w) if w in self.flowing else None for w in weights)

        @flops.counted
        def delayed(varying: list[Any], module: ModuleInputs) -> tuple[Any, None]:
            return tuple(stage.weight_gradients(self.setups[at], module, varying.pop())), None

        if any(position is not None for position in positions):
            self.writers.append(WeightWriter(at, stage, module, positions, TraceCache(delayed)))

    @flops.counted
    def forward(self, arguments: list[Any], modules: Sequence[ModuleInputs]) -> tuple[Any, Any]:
        """The outputs and the weights that each module should cache; and what each step saves."""
        graph, like = self.graph, arguments[0]
        values = dict(zip(graph.arguments, map(_resolved, arguments)))
        device, dtype = like.device, None if graph.mixes_dtypes else like.dtype
        for stage, inputs, _, _ in graph.steps:
            stage.check([values[each] for each in inputs if each < 0], device, dtype)
        del like, arguments[:]
        uses = collections.Counter(each for step in graph.steps for each in step.inputs)
        uses.update(graph.outputs)
        saved, new_weights = [], []
        for (stage, inputs, outputs, index), setup in zip(graph.steps, self.setups):
            module, taken = None if index is None else modules[index], []
            for each in inputs:
                uses[each] -= 1
                if uses[each] and isinstance(values[each], lazy.Lazy):  # it is written only once
                    values[each] = lazy.tensor(values[each])
                taken.append(values[each] if uses[each] else values.pop(each))
            if flops.tally.is_open:
                gemm_flops.note_forward(stage, taken[0].shape)
            if module is not None and module.inspector is not None:
                result = inspection.forward(stage, setup, module, *taken)
            else:
                result = stage.forward(setup, module, *taken)
            values.update(zip(outputs, result.outputs))
            saved.append(result.saved if outputs[0] in self.flowing else None)
            new_weights += [(index, *each) for each in result.new_weights]
            del result, taken
        results = tuple(_written(values.pop(each)) for each in graph.outputs)
        return (results, tuple(new_weights)), tuple(saved)

    @flops.counted
    def backward(self, layout: Layout, varying: list[Any], fixed: Any) -> tuple[Any, None]:
        """The arguments' gradients, and each writer's delayed work.

        `varying` has the outputs' gradients, and then the saved tensors. `fixed` has the layout's
        numbers, the modules' inputs, and each writer's `main_grads`.
        """
        graph, (numbers, modules, main_grads) = self.graph, fixed
        varying[:] = map(_resolved, varying)
        grads = {each: grad for each, grad in zip(graph.outputs, varying) if each in self.flowing}
        saved = list(layout.restore(varying[len(graph.outputs) :], numbers))
        varying.clear()
        homes = {writer.at: each for writer, each in zip(self.writers, main_grads)}
        delayed = {}
        for at, (stage, inputs, outputs, index) in reversed(list(enumerate(graph.steps))):
            if outputs[0] not in self.flowing:
                continue
            module = None if index is None else modules[index]
            if at in homes:
                module = modules[index]._replace(main_grads=homes[at])
            taken: Any = [grads.pop(each) for each in outputs if each in self.flowing]
            taken = self.setups[at], module, saved[at], *taken
            saved[at] = None
            if flops.tally.is_open:
                gemm_flops.note_backward(stage, self.setups[at], taken[3])
            if module is not None and module.inspector is not None:
                results, delayed[at] = inspection.backward(stage, *taken)
            else:
                results, delayed[at] = stage.backward(*taken)
            del taken
            for each, grad in zip(inputs, results):
                if each not in self.flowing:
                    _written(grad)  # a norm's also writes the gradients of its parameters
                elif each in grads and grad is not None:
                    grads[each] = lazy.tensor(grad, lazy.tensor(grads[each]))
                elif grad is not None:
                    grads[each] = grad
            results, grad = (), None
        results = tuple(_written(grads.pop(each, None)) for each in graph.arguments)
        return (results, tuple(delayed[writer.at] for writer in self.writers)), None


def _resolved(value: Any) -> Any:
    """A tensor's memory may hold its values negated, as that of `z.conj().imag` does."""
    return value.clone() if isinstance(value, Tensor) and value.is_neg() else value


def _written(value: Any) -> Tensor | Unwrapped | None:
    return lazy.tensor(value) if isinstance(value, lazy.Lazy) else value
