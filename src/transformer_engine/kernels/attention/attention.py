"""Attention's two passes, on whichever back end serves.

All back ends agree on the log-sum-exp, so the backward pass chooses afresh, and can be given the
output and log-sum-exp of a softmax over more keys than it sees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from ... import _torch_private as private
from ..launch import backend, flops, trace
from . import choice, counting, gpu, reference, sdpa
from .terms import NO_LOGIT, Extras, Rule, sizes


def _terms(tensors: Sequence[Tensor | None], settings: Sequence[Any]) -> tuple[Extras, Rule]:
    return Extras(*tensors), Rule(*settings)


def _library(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule
) -> tuple[choice.Library, bool] | None:
    """Not for dropout, nor flash: those need the library's own state in the backward pass."""
    found = None if rule.dropout else choice.library(q, k, v, extras, rule)
    return None if found is None or found[0] == "flash" else found


def _in_full_precision(function: Any, *arguments: Any) -> None:
    trace.note("attention ran on the PyTorch reference: no kernel takes this dtype or head size")
    with private.DisableAutocast():
        trace.call_opaque(function, *arguments)


def _new_outputs(
    q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor | None], settings: Sequence[Any]
) -> list[Tensor]:
    rule = Rule(*settings)
    batch, queries, heads, _ = sizes(q, rule)
    wide = torch.promote_types(q.dtype, torch.float32)
    rows = [q.new_empty((batch, heads, queries), dtype=wide) for _ in range(1 + rule.max_logit)]
    return [q.new_empty((*q.shape[:3], v.shape[3])), *rows]


@backend.opaque(_new_outputs)
def _attention_forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor | None], settings: Sequence[Number]
) -> list[Tensor]:
    extras, rule = _terms(tensors, settings)
    if found := _library(q, k, v, extras, rule):
        return [t.contiguous() for t in sdpa.forward(*found, q, k, v, rule)[:2]]

    if flops.tally.is_open:
        counting.note(q, k, v, extras, rule, backward=False)
    out, lse, *peaks = results = _new_outputs(q, k, v, tensors, settings)
    if q.is_meta:
        return results
    peak = peaks[0] if peaks else None
    empty = not (q.numel() and k.numel())
    chip = None if empty else choice.triton_chip(q, v)
    if chip is not None and choice.suits_hopper(chip, q, k, v, extras, rule):
        gpu.hopper.forward(q, k, v, out, lse, peak, extras, rule, chip)
        return results
    if chip is None or rule.packed:
        out.zero_()
        for statistic in results[1:]:
            statistic.fill_(NO_LOGIT)
    if chip is not None:
        gpu.attention.forward(q, k, v, out, lse, peak, extras, rule, chip)
    elif not empty:
        _in_full_precision(reference.forward, q, k, v, out, lse, peak, extras, rule)
    return results


def _new_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    tensors: Sequence[Tensor | None], settings: Sequence[Any], bias_grad: bool,
) -> list[Tensor]:  # fmt: skip
    extras = Extras(*tensors)
    wanted = q, k, v, extras.bias if bias_grad else None, extras.sinks
    return [t.new_empty(t.shape) for t in wanted if t is not None]


@backend.opaque(_new_gradients)
def _attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    tensors: Sequence[Tensor | None], settings: Sequence[Number], bias_grad: bool,
) -> list[Tensor]:  # fmt: skip
    extras, rule = _terms(tensors, settings)
    if extras.pages is not None:
        raise RuntimeError("attention with inference_params has no backward pass")
    if q.is_meta:
        if flops.tally.is_open:
            counting.note(q, k, v, extras, rule, backward=True)
        return _new_gradients(grad, q, k, v, out, lse, tensors, settings, bias_grad)
    out, lse = out.contiguous(), lse.contiguous()
    found = _library(q, k, v, extras, rule)
    if found and not choice.overflows(*found, sizes(q, rule)[1], sizes(k, rule)[1]):
        return sdpa.backward(*found, grad, q, k, v, out, lse, rule)

    if flops.tally.is_open:
        counting.note(q, k, v, extras, rule, backward=True)
    empty = not (q.numel() and k.numel())
    chip = None if empty else choice.triton_chip(q, v)
    on_hopper = choice.suits_hopper(chip, q, k, v, extras, rule)
    fills_all = on_hopper or (chip is not None and not rule.packed)
    new = Tensor.new_empty if fills_all else Tensor.new_zeros
    dq, dk, dv, delta = (new(t, t.shape) for t in (q, k, v, lse))
    bias, dbias = extras.bias if bias_grad else None, None
    if bias is not None:  # the Triton kernel leaves the sum over broadcast dimensions to us
        dbias = lse.new_zeros(bias.shape if chip is None else (*lse.shape, sizes(k, rule)[1]))
    arguments = grad, q, k, v, out, lse, dq, dk, dv, delta, dbias, extras, rule
    if chip is not None and on_hopper:
        grad, out = sdpa.readable(grad, dense=True), sdpa.readable(out, dense=True)
        gpu.hopper.backward(grad, q, k, v, out, lse, dq, dk, dv, delta, extras, rule, chip)
    elif chip is not None:
        gpu.attention.backward(*arguments, chip)
    elif not empty:
        _in_full_precision(reference.backward, *arguments)

    grads = [dq, dk, dv]
    if bias is not None and dbias is not None:
        grads.append(dbias.sum_to_size(bias.shape).to(bias.dtype))
    if extras.sinks is not None:
        of_sinks = sink_gradient if chip is None else gpu.sinks.gradient
        grads.append(of_sinks(extras.sinks, lse, delta))
    return grads


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """`delta` is each row's output times its gradient, and zero in rows that see no key."""
    weights = (sinks[:, None] - lse).clamp_(max=0).exp_()
    return -(weights * delta).sum((0, 2)).to(sinks.dtype)


def forward(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exp, and each row's largest logit if the rule asks for it."""
    results = _attention_forward(q, k, v, list(extras), list(rule))
    return results[0], results[1], results[2] if rule.max_logit else None


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    extras: Extras, rule: Rule, bias_grad: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of q, k, v, the bias and the sinks."""
    grads = _attention_backward(grad, q, k, v, out, lse, list(extras), list(rule), bias_grad)
    dbias, dsinks = grads[3] if bias_grad else None, None if extras.sinks is None else grads[-1]
    return grads[0], grads[1], grads[2], dbias, dsinks
