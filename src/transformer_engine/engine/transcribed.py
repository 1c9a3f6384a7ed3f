"""Runs a plan eagerly: stage by stage, or from its transcript once its shapes keep coming back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import backend, transcript
from .plan import Plan, backward_pass, forward_pass, plan_for, saved_tensors
from .site import Call

REPEATS = 3  # a pass is transcribed when its shapes come this often
_CAPACITY = 1024
_ORDINARY = {Tensor, nn.Parameter, type(None)}

_seen: dict[Any, int] = {}
_transcripts: dict[Any, transcript.Transcript | None] = {}


def _remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= _CAPACITY:
        known.clear()
    known[key] = value


def _forward(plan: Plan, call: Call, inputs: list[Any]) -> Any:
    return forward_pass(plan, call, inputs[0], inputs[1:])


def _on_slots(work: Callable[..., Any], name: str, call: Call, inputs: list[Any]) -> Any:
    """Do `work` with slots that are cut from the last inputs, where the writer sees it."""
    slots = getattr(call, name)
    setattr(call, name, slots.fresh())
    del inputs[len(inputs) - len(slots.tensors) :]
    try:
        return work(inputs)
    finally:
        setattr(call, name, slots)


def _run(
    work: Callable[..., Any], slots: str, plan: Plan, call: Call, inputs: list[Any], *more: Any
) -> Any:
    """`work(plan, call, *more, inputs)`, which reads the scales in the call's attribute `slots`."""
    first = inputs[0]
    index = first.get_device()
    if not (
        plan.is_pure
        and call.first is None
        and (backend.simulated if index < 0 else index == torch._C._cuda_getDevice())
        and not torch._C._len_torch_dispatch_stack()
        and _ORDINARY.issuperset(map(type, inputs))
        and first.numel()
        and not first.is_meta
    ):
        return work(plan, call, *more, inputs)
    count = len(inputs)
    inputs += getattr(call, slots).tensors
    chip = backend.chip_of(first)
    del first
    key = (work, plan, index, chip, call.shape, call.dtype, *transcript.describe(inputs))
    known: Any = _transcripts.get(key, False)
    if known and (result := known(inputs)) is not None:
        return result
    if known is False and (seen := _seen.pop(key, 0) + 1) < REPEATS:
        _remember(_seen, key, seen)
    elif known is False:
        whole = functools.partial(
            _on_slots, functools.partial(work, plan, call, *more), slots, call
        )
        result, written = transcript.transcribe(whole, inputs)
        _remember(_transcripts, key, written)
        return result
    del inputs[count:]
    return work(plan, call, *more, inputs)


def forward(plan: Plan, call: Call, x: Tensor, tensors: Sequence[Any]) -> Any:
    """As `forward_pass`."""
    return _run(_forward, "forward_slots", plan, call, [x, *tensors])


class Run(torch.autograd.Function):
    """Takes a blueprint's name, the call, the input and the plan's tensors."""

    @staticmethod
    def forward(ctx: Any, name: str, call: Call, *inputs: Any) -> tuple[Tensor, ...]:
        plan = plan_for(name, call.region.policy, ctx.needs_input_grad[2:])
        outputs, saved, counts = _run(_forward, "forward_slots", plan, call, list(inputs))
        ctx.save_for_backward(*saved)
        ctx.run = plan, call, counts
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        plan, call, counts = ctx.run
        inputs = [*grads, *saved_tensors(ctx)]
        if call.ledger is not None:
            call.ledger.flush_after_backward()
        return _run(backward_pass, "backward_slots", plan, call, inputs, counts)
