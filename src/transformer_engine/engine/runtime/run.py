"""One run of a graph: the side effects around its two passes, and the one autograd function.

The passes themselves change nothing but tensors, so they can be replayed. Whatever else a call does
is here: reading modules' state, storing cached weights, and queueing work for later.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ...kernels.launch.trace.cache import Outcome, TraceCache
from ...kernels.launch.trace.program import PLAIN_TENSORS
from ...kernels.launch.trace.saved import Layout
from ...kernels.launch.trace.symbols import Numbers
from ..linear import kept
from ..linear.main_grad import add_to_grad, main_grad_of, mark_as_fused
from ..quantization.module_inputs import ModuleInputs
from ..quantization.module_state import ModuleCall
from ..quantization.policy import NO_POLICY
from ..quantization.quantized import QuantizedBase
from ..quantization.unwrapped import Unwrapped, unwrap
from .plan import Graph, Plan, WeightWriter

#: Orders modules' calls, so that `explain` knows which child ran inside which parent.
clock = itertools.count()
_READABLE = PLAIN_TENSORS | {type(None)}
_WATCHED = "a dispatch mode, such as selective checkpointing, has to see each operator"


class Report:
    """How a run went, for `explain`."""

    forward: Outcome = "it did not finish"
    backward: Outcome | None = None

    def __init__(self, graph: Graph, ends_because: str | None, is_compiled: bool = False) -> None:
        self.graph, self.ends_because, self.is_compiled = graph, ends_because, is_compiled


def readable(tensor: Any) -> Any:
    """What stages take for a tensor. Kernels read addresses, and most subclasses have no memory."""
    if type(tensor) in _READABLE:
        return tensor
    if isinstance(tensor, QuantizedBase):
        return unwrap(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.as_subclass(Tensor)
    if private.is_pending_collective(tensor):
        return tensor.trigger_wait()  # type: ignore[attr-defined]
    raise TypeError(
        f"Transformer Engine's kernels cannot read a {type(tensor).__name__} here: "
        "pass a plain tensor"
    )


def _wrapped(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(each.wrapped() if isinstance(each, Unwrapped) else each for each in values)


class Run:
    """A forward pass and its backward passes. Nothing large stays here between the two."""

    plan: Plan
    layout: Layout
    numbers = Numbers()
    infers = False  # it is no part of training, so the casts of its weights are kept
    weights: Sequence[Sequence[Any]] = ()  # each writer's parameters; None for a frozen one

    def __init__(
        self, graph: Graph, calls: Sequence[ModuleCall], report: Report, compiled: bool = False
    ) -> None:
        self.graph, self.calls, self.report, self.compiled = graph, calls, report, compiled
        self.policy = calls[0].region.policy if calls else NO_POLICY
        self.obstacle: str | None = None  # to replay
        for call in calls:
            self.obstacle = self.obstacle or call.obstacle

    def forward(self, needs: tuple[bool, ...], tensors: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """The outputs, and the tensors to save."""
        self.plan = plan = self.graph.plan(self.policy, needs, self.compiled)
        if plan.writers:
            self.weights = [[i and tensors[i] for i in each.positions] for each in plan.writers]
        if self.infers and plan.casts:
            kept.use(plan.casts, self.calls, tensors := list(tensors))
        elif kept.alive:
            kept.drop(plan.casts, tensors)
        is_plain = _READABLE.issuperset(map(type, tensors))
        arguments = list(tensors if is_plain else map(readable, tensors))
        modules = []
        for call in self.calls:
            modules.append(call.inputs)
            del call.inputs  # it may hold cached weights
        pools = not (self.compiled or private.top_saved_tensor_hooks(True))
        obstacle = _WATCHED if private.dispatch_mode_count() else self.obstacle
        done, self.report.forward = plan.traces[pools].run(arguments, modules, obstacle)
        (outputs, new_weights), saved, self.layout, self.numbers = done
        if type(self.report.forward) is str and not self.compiled:
            self.obstacle = self.report.forward
        for index, gemm, encoded in new_weights:
            self.calls[index].cache[gemm] = encoded
        return _wrapped(outputs) if self.graph.quantizes_results else outputs, saved

    def backward(self, tensors: list[Any]) -> Sequence[Any]:
        """The arguments' gradients. It empties `tensors`: outputs' gradients, then saved ones."""
        plan, layout, modules, main_grads = self.plan, self.layout, [], []
        updater = None
        for call in self.calls:
            modules.append(call.backward_inputs)
            seeds = call.backward_inputs.seed is not None and plan.reaches(len(modules) - 1)
            if seeds and call.state.backward is not None:
                call.state.backward.note_seeds()
            if call.updater is not None and call.updater is not updater:
                updater = call.updater
                updater.flush_after_backward()
        for writer, weights in zip(plan.writers, self.weights):
            main_grads.append(() if writer.stage.delay_wgrad else self._main_grads(writer, weights))
        if not _READABLE.issuperset(map(type, tensors)):
            tensors[:] = map(readable, tensors)
        if layout.traces is None:
            layout.traces = TraceCache(functools.partial(plan.backward, layout))
        obstacle = _WATCHED if private.dispatch_mode_count() else self.obstacle
        fixed = self.numbers, modules, main_grads
        done, self.report.backward = layout.traces.run(tensors, fixed, obstacle)
        grads, delayed = done[0]
        if self.graph.quantizes_results:
            grads = _wrapped(grads)
        return self._settle(list(grads), delayed) if plan.writers else grads

    def _main_grads(self, writer: WeightWriter, weights: Sequence[Any]) -> tuple[Any, ...]:
        if not writer.stage.fuse_wgrad:
            return ()
        first = self.calls[writer.module].is_first_microbatch
        return tuple([None if each is None else main_grad_of(each, first) for each in weights])

    def _settle(self, grads: list[Any], delayed: Sequence[Any]) -> list[Any]:
        """Mark the weights whose gradients went to `main_grad`, and queue the delayed ones."""
        queues: dict[int, list[Any]] = {}
        for writer, weights, work in zip(self.plan.writers, self.weights, delayed):
            if work is not None:
                later = functools.partial(self._delayed, writer, weights, work)
                queues.setdefault(writer.module, []).insert(0, later)
                continue
            for position, weight in zip(writer.positions, weights):
                if position is not None:
                    grads[position] = mark_as_fused(weight, not self.compiled)
        for index, queue in queues.items():
            self.calls[index].state.delayed_wgrads.append(queue)
        return grads

    def _delayed(self, writer: WeightWriter, weights: Sequence[Any], work: Any) -> None:
        module: ModuleInputs = self.calls[writer.module].backward_inputs
        module = module._replace(main_grads=self._main_grads(writer, weights))
        obstacle = _WATCHED if private.dispatch_mode_count() else self.obstacle
        (grads, *_), _ = writer.traces.run([work], module, obstacle)
        for weight, grad in zip(weights, grads):
            if weight is not None and writer.stage.fuse_wgrad:
                mark_as_fused(weight, False)
            elif weight is not None:
                add_to_grad(weight, grad)


class ChainFunction(torch.autograd.Function):
    """Takes a `Run`, or its stand-in under torch.compile, and then the graph's arguments."""

    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: Any) -> tuple[Tensor, ...]:
        outputs, saved = run.forward(ctx.needs_input_grad[1:], tensors)
        ctx.save_for_backward(*saved)
        ctx.run = run
        for position in run.graph.constant_outputs:
            ctx.mark_non_differentiable(outputs[position])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph=True: these layers have no second derivatives")
        tensors = [*grads, *ctx.saved_tensors]
        ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        return None, *ctx.run.backward(tensors)


apply = super(torch.autograd.Function, ChainFunction).apply  # skips the preamble for torch.func


def run_without_gradients(run: Run, tensors: Sequence[Any]) -> Sequence[Tensor]:
    for call in run.calls:
        call.state.unsaved = call.region
    # Weights that a checkpoint's first pass caches must also serve the repeat's backward pass.
    first = run.calls[0] if run.calls else None
    caches = first is not None and first.repeats and first.is_first_microbatch is not None
    run.infers = first is not None and not run.compiled and kept.is_inference(tensors[0].device)
    return run.forward((caches,) + (False,) * (len(tensors) - 1), tensors)[0]
