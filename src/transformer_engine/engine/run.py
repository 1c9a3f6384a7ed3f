"""The way into a plan, for every module: eagerly, or as operators that torch.compile can trace."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compiled
from .context import current
from .plan import Run, plan_for, run_forward
from .site import Site, begin

_apply = super(torch.autograd.Function, Run).apply  # skips functorch's Python preamble


def run(
    name: str,
    site: Site,
    x: Tensor,
    tensors: list[Any],
    first: bool | None = None,
    sizes: Sequence[int] | None = None,
) -> Sequence[Tensor]:
    """The outputs of the blueprint `name`, under the current autocast."""
    if torch.compiler.is_dynamo_compiling():
        return compiled.run(name, current.policy, site.handle, x, tensors, first, sizes)
    region = current.region
    call = begin(site, region, x, first, sizes)
    if torch.is_grad_enabled():
        return _apply(functools.partial(plan_for, name, region.policy), call, x, *tensors)
    plan = plan_for(name, region.policy, (False,) * (1 + len(tensors)))
    return run_forward(plan, call, x, tensors)[0]
