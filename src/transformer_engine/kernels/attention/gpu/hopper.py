"""Hopper's warp-specialized attention: the tile sizes, and the launches of both passes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...launch.backend import Chip, next_power_of_2
from ...launch.trace import smaller
from ..terms import Extras, Rule, drop_threshold, heads_first, keep_scale, sizes
from .hopper_backward import hopper_key_value_gradients, hopper_query_gradient
from .hopper_forward import hopper_attend
from .hopper_pipeline import HALF
from .hopper_plan import Plan, plan

AVAILABLE = not triton.knobs.runtime.interpret  # Gluon has no interpreter
_REGISTERS = 168  # for each thread at the start: the MMA groups then take most of the others'


class Tiling(NamedTuple):
    step: int  # the columns in a tile
    buffers: int  # the blocks that a program holds
    stages: int  # the tiles in the ring


#: By the tiles' widths for keys and values: for the forward pass, the queries' gradient, and the
#: keys' and values'.
_TILINGS = {
    (64, 64): (Tiling(128, 2, 4), Tiling(64, 2, 6), Tiling(64, 2, 6)),
    (128, 128): (Tiling(128, 2, 2), Tiling(64, 2, 3), Tiling(64, 2, 3)),
    (256, 128): (Tiling(64, 1, 3), Tiling(64, 1, 2), Tiling(64, 1, 2)),
    (256, 256): (Tiling(64, 1, 2), Tiling(32, 1, 3), Tiling(32, 1, 3)),
}
#: For the forward pass with dropout or a soft cap, whose many instructions favor a shorter step.
_SHORT_STEPS = {(64, 64): Tiling(64, 2, 6), (128, 128): Tiling(64, 2, 5)}


def _widths(q: Tensor, v: Tensor) -> tuple[int, int]:
    """The copy engine fills the channels that a head lacks with zeros."""
    value = max(next_power_of_2(int(v.shape[3])), 64)
    key = max(next_power_of_2(int(q.shape[3])), value)
    return key, max(value, min(key, 128))


def _terms(q: Tensor, k: Tensor, extras: Extras, rule: Rule) -> tuple[Any, ...]:
    """The arguments that follow the plan in all three kernels."""
    _, queries, heads, _ = sizes(q, rule)
    to_cap = rule.scale / rule.softcap if rule.softcap else 0.0
    to_logit = (rule.softcap or rule.scale) * math.log2(math.e)
    mask: tuple[Tensor | None, int] = None, 0
    if (hidden := extras.hidden) is not None:
        mask = hidden.contiguous().view(torch.uint8), 0 if hidden.shape[0] == 1 else hidden.shape[3]
    return (
        heads // k.shape[2], heads, queries, rule.scale, to_cap, to_logit, *mask,
        extras.seed, drop_threshold(rule), keep_scale(rule), rule.softcap > 0,
    )  # fmt: skip


def _grid(work: Plan, heads: int, chip: Chip) -> tuple[int]:
    return (smaller(work.chunks * work.chunk * heads, chip.processors),)


def forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, peak: Tensor | None,
    extras: Extras, rule: Rule, chip: Chip,
) -> None:  # fmt: skip
    """Fill all of `out`, `lse` and `peak`."""
    key, value = widths = _widths(q, v)
    short = _SHORT_STEPS.get(widths) if rule.dropout or rule.softcap else None
    step, *tiling = short or _TILINGS[widths][0]
    (work,), terms = plan(q, k, extras.spans, rule, 1), _terms(q, k, extras, rule)
    sinks, half = None if extras.sinks is None else extras.sinks.contiguous(), HALF.value
    q, k, v, out = (heads_first(t, rule) for t in (q, k, v, out))
    hopper_attend(
        _grid(work, q.shape[1], chip), (q, half, key), (k, step, key), (v, step, value),
        (out, half, value), lse, peak, sinks, *work, *terms, *tiling, maxnreg=_REGISTERS,
    )  # fmt: skip


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor, delta: Tensor, extras: Extras, rule: Rule, chip: Chip,
) -> None:  # fmt: skip
    """Fill all of the gradients and `delta`."""
    key, value = widths = _widths(q, v)
    apart = key > 128  # the registers cannot hold the gradients of both keys and values
    by_queries, *by_keys = plan(q, k, extras.spans, rule, 2 + apart)
    terms, base_2, half = _terms(q, k, extras, rule), lse.new_empty(lse.shape), HALF.value
    grad, q, k, v, out, dq, dk, dv = (
        heads_first(t, rule) for t in (grad, q, k, v, out, dq, dk, dv)
    )
    step, *tiling = _TILINGS[widths][1]
    in_eights = [n // 8 for n in (*out.stride()[:3], out.shape[3])]
    hopper_query_gradient(
        _grid(by_queries, q.shape[1], chip), (q, half, key), (grad, half, value),
        (k, step, key), (v, step, value), (dq, half, key), out, *in_eights,
        lse, base_2, delta, *by_queries, *terms, *tiling, maxnreg=_REGISTERS,
    )  # fmt: skip
    step, *tiling = _TILINGS[widths][2]
    d_key, d_value = (dk, half, key), (dv, half, value)
    launches = [(d_key, None), (None, d_value)] if apart else [(d_key, d_value)]
    for work, results in zip(by_keys, launches):
        hopper_key_value_gradients(
            _grid(work, k.shape[1], chip), (k, half, key), (v, half, value),
            (q, step, key), (grad, step, value), *results, base_2, delta, *work, *terms, *tiling,
            maxnreg=_REGISTERS,
        )  # fmt: skip
