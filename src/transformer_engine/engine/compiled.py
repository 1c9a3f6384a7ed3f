"""Plans under torch.compile: each pass is one opaque operator that runs the eager code.

So compiled results are eager's bit for bit, and scale state stays out of the graph. Shapes come
from running the same stages on meta tensors.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .context import current
from .plan import Plan, Run, plan_for, run_forward
from .site import Call, Site, begin, site_of
from .stages import Tensors

_library = torch.library.Library("transformer_engine", "FRAGMENT")
_CALL = (
    "str name, str policy, Tensor handle, Tensor x, Tensor?[] tensors, bool? first, SymInt[]? sizes"
)
_library.define(f"run({_CALL}) -> Tensor[]")
for _pass in ("forward", "backward"):
    _library.define(
        f"{_pass}({_CALL}, SymInt[] shape, bool[] needs) -> Tensor[]",
        # Replaying the launches alone would skip the bookkeeping for delayed scaling.
        tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
    )
_operators = torch.ops.transformer_engine
run = _operators.run.default

#: An operator returns only new tensors. For each pass of each plan, this says where each result
#: is among the operator's inputs followed by its outputs, in the same nesting as the results.
_LAYOUTS: dict[tuple[Plan, str], list[list[int | None]]] = {}


def _pack(plan: Plan, direction: str, results: list[Any], inputs: list[Any]) -> list[Tensor]:
    known = list(inputs)
    places = {id(tensor): i for i, tensor in reversed(list(enumerate(known)))}
    for tensor in (tensor for group in results for tensor in group):
        if tensor is not None and id(tensor) not in places:
            places[id(tensor)] = len(known)
            known.append(tensor)
    layout = [[None if t is None else places[id(t)] for t in group] for group in results]
    _LAYOUTS.setdefault((plan, direction), layout)
    return known[len(inputs) :]


def _unpack(plan: Plan, direction: str, known: list[Any]) -> list[list[Any]]:
    return [[None if i is None else known[i] for i in group] for group in _LAYOUTS[plan, direction]]


def _aliases(tensors: Tensors) -> list[Any]:
    """Distinct objects, even for a tensor that is passed twice, so that layouts do not vary."""
    seen: set[int] = set()
    distinct = []
    for tensor in tensors:
        distinct.append(tensor.detach() if tensor is not None and id(tensor) in seen else tensor)
        seen.add(id(tensor))
    return distinct


def _forward(plan: Plan, call: Call, x: Tensor, tensors: Tensors) -> list[Tensor]:
    x, *tensors = _aliases([x, *tensors])
    outputs, saved = plan.forward(call, x, tensors)
    return _pack(plan, "forward", [outputs, *saved], [x, *tensors])


def _backward(plan: Plan, call: Call, dy: Tensor, tensors: Tensors) -> list[Tensor]:
    inputs = _aliases([dy, *tensors])
    outputs, *layout = _LAYOUTS[plan, "forward"]
    flat = iter(inputs[len(outputs) :])
    saved = [[next(flat) for _ in group] for group in layout]
    grads = plan.backward(call, inputs[0], inputs[1 : len(outputs)], saved)
    if all(grad is None for grad in grads):  # all went to `main_grad`: keep the operator alive
        grads[0] = dy.new_zeros(())
    return _pack(plan, "backward", [grads], inputs)


def _owned(results: list[Tensor], inputs: Tensors, site: Site) -> list[Tensor]:
    """The compiler reuses the memory of results, and expects them aligned."""
    others = [t for kept in site.cache.values() for each in kept[:2] if each for t in each[1:]]
    taken = {t.untyped_storage().data_ptr() for t in (*inputs, *others) if t is not None}
    return [
        t.clone() if t.data_ptr() % 16 or t.untyped_storage().data_ptr() in taken else t
        for t in results
    ]


def _real(direction: str, *arguments: Any) -> list[Tensor]:
    name, policy, handle, x, tensors, first, sizes, shape, needs = arguments
    plan, site = plan_for(name, policy, tuple(needs)), site_of(handle)
    if direction == "forward":
        # A compiled checkpoint repeats this operator outside the autocast.
        region = current.region if current.policy == policy else site.region
        call = begin(site, region, x, first, sizes)
    else:
        call = Call(site, x, first, sizes)
        call.use_scales()
        method = site.weights()
        call.weights = method() if method else {}
    call.shape, call.compiled = shape, True
    with torch.no_grad(), torch._C._DisableAutocast():
        results = (_forward if direction == "forward" else _backward)(plan, call, x, tensors)
        return _owned(results, [x, *tensors], site)


def _fake(direction: str, *arguments: Any) -> list[Tensor]:
    name, policy, _, x, tensors, _, sizes, shape, needs = arguments
    plan, device = plan_for(name, policy, tuple(needs)), x.device
    x, *tensors = (t if t is None else _like(t, "meta") for t in (x, *tensors))
    call = Call(_NOWHERE, x, None, sizes)
    call.shape, call.compiled = shape, True
    results = (_forward if direction == "forward" else _backward)(plan, call, x, tensors)
    return [_like(result, device) for result in results]


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


_NOWHERE = Site(0)


class _Traced:
    """Stands in for a plan inside the autograd function, and calls the operators."""

    def __init__(self, name: str, policy: str, handle: Tensor, needs: tuple[bool, ...]) -> None:
        self.plan = plan_for(name, policy, needs)
        self.residual, self.shapes_outputs = self.plan.residual, self.plan.shapes_outputs
        self.names, self.handle = (name, policy), handle

    def _call(self, direction: str, call: Call, handle: Tensor, x: Tensor, tensors: Tensors) -> Any:
        rest = call.first, call.sizes, call.shape, self.plan.needs
        operator = getattr(_operators, direction).default
        results = operator(*self.names, handle, x, list(tensors), *rest)
        return _unpack(self.plan, direction, [x, *tensors, *results])

    def forward(self, call: Call, x: Tensor, tensors: Tensors) -> tuple[list[Any], list[Any]]:
        outputs, *saved = self._call("forward", call, self.handle, x, tensors)
        return outputs, [*saved, [self.handle]]

    def backward(self, call: Call, dy: Tensor, extras: list[Tensor], saved: list[Any]) -> list[Any]:
        (handle,) = saved.pop()
        tensors = [*extras, *(tensor for kept in saved for tensor in kept)]
        return self._call("backward", call, handle, dy, tensors)[0]


def _run(*arguments: Any) -> list[Tensor]:
    name, policy, handle, x, tensors, first, sizes = arguments
    call, choose = Call(_NOWHERE, x, first, sizes), functools.partial(_Traced, name, policy, handle)
    outputs: Sequence[Tensor]
    if torch.is_grad_enabled():
        outputs = Run.apply(choose, call, x, *tensors)
    else:
        outputs = run_forward(choose((False,) * (1 + len(tensors))), call, x, tensors)[0]
    return list(outputs)


_library.impl("run", _run, "CompositeImplicitAutograd")
for _pass in ("forward", "backward"):
    _library.impl(_pass, functools.partial(_real, _pass), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"transformer_engine::{_pass}", functools.partial(_fake, _pass), lib=_library
    )
