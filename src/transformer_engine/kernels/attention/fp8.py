"""FP8 attention's two passes, on encoded queries, keys and values.

Hopper's kernels run every product on the FP8 tensor cores. Any other call is emulated: the same
codes are decoded for the 16-bit back ends, whose softmax weights and logits' gradient stay in 16
bits. Either way the backward pass rebuilds the weights from the codes that the forward pass read.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..cast import cast, codec
from ..cast.formats import NO_SCALE, Operand, ScaleRef
from ..launch import flops, trace
from ..launch.backend import chip_of
from . import attention, counting, fp8_codes, gpu
from .fp8_codes import Codes
from .terms import NO_LOGIT, Extras, Rule, heads_third

_HEAD_SIZES = 64, 128
_MOST_ROWS = 2**29  # of all heads together: the copy engine counts tiles' rows in 32 bits


class Amaxes(NamedTuple):
    """Where one pass records its amaxes, under delayed scaling."""

    operands: Tensor | None = None  # of q, k and v, or of the output's gradient
    results: Tensor | None = None  # of the output, or of the gradients of q, k and v
    softmax: Tensor | None = None  # a bound on the weights, or on the logits' gradient


NO_AMAXES = Amaxes()


def _obstacle(codes: Codes, dtype: torch.dtype, extras: Extras, rule: Rule) -> str | None:
    """What keeps a call on a GPU from Hopper's kernels."""
    chip, (batch, heads, queries, width) = chip_of(codes.q), codes.q.shape
    if chip is None or chip.arch != 90 or not gpu.fp8_tiles.AVAILABLE:
        return "this GPU"
    if dtype not in (torch.float16, torch.bfloat16):
        return str(dtype)
    if width not in _HEAD_SIZES or codes.v.shape[3] != width:
        return "head sizes other than 64 and 128"
    sequences = 1 if extras.spans is None or not rule.packed else extras.spans.shape[0]
    if batch * heads * (queries + codes.k.shape[2] + 128 * sequences) > _MOST_ROWS:
        return "so many tokens"
    hidden = extras.hidden
    options = {
        "core_attention_bias": extras.bias is not None,
        "ALiBi": extras.slopes is not None,
        "an arbitrary attention_mask": hidden is not None and hidden.shape[1:3] != (1, 1),
        "attention_dropout": rule.dropout,
        "softcap": rule.softcap,
        "return_max_logit": rule.max_logit,
        "a softmax_scale that is not positive": rule.scale <= 0,
    }
    return next((name for name, is_used in options.items() if is_used), None)


@functools.cache
def _warn(obstacle: str) -> None:
    message = f"fp8_dpa has no FP8 kernel for {obstacle}. It is emulated, and slower than 16 bits."
    warnings.warn(message, stacklevel=2)


def note_emulation(like: Tensor, obstacle: str) -> None:
    """On a GPU, warn once of each cause, and tell `explain`."""
    if like.is_cuda:
        trace.note(f"FP8 attention is emulated: no kernel takes {obstacle}")
        _warn(obstacle)


def is_native(codes: Codes, dtype: torch.dtype, extras: Extras, rule: Rule) -> bool:
    """Whether Hopper's kernels take this call. If not, it warns."""
    if not (codes.q.numel() and codes.k.numel()):
        return False
    if obstacle := _obstacle(codes, dtype, extras, rule):
        note_emulation(codes.q, obstacle)
    return obstacle is None


def record(amax: Tensor | None, *tensors: Tensor) -> None:
    """Raise `amax`, if there is one, to the largest magnitude in these heads."""
    for each in tensors:
        if amax is not None and each.numel():
            cast.raise_amax(each.flatten(2).flatten(0, 1), amax)


def record_weights(amax: Tensor | None) -> None:
    """No softmax weight exceeds 1."""
    if amax is not None:
        trace.call_opaque(_raise_to_one, amax)


def _raise_to_one(amax: Tensor) -> None:
    amax.clamp_(min=1)


def _record_bound(amax: Tensor, grad: Tensor, v: Tensor, spans: Tensor | None, rule: Rule) -> None:
    """No gradient of a logit exceeds twice the longest row of `grad` times the longest value."""
    rows = (fp8_codes.real_tokens(t, spans, rule, t is v).norm(dim=3) for t in (grad, v))
    torch.maximum(amax, 2 * codec.amax_of(next(rows)) * codec.amax_of(next(rows)), out=amax)


def forward(
    codes: Codes, dtype: torch.dtype, extras: Extras, rule: Rule, amaxes: Amaxes = NO_AMAXES
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `attention.forward`. The output is in `dtype`."""
    if not is_native(codes, dtype, extras, rule):
        q, k, v = fp8_codes.decode(codes, dtype, rule)
        results = attention.forward(q, k, v, extras, rule)
        record(amaxes.results, results[0])
        record_weights(amaxes.softmax)
        return results
    out, lse = new_results(codes, dtype, rule)
    fill_results(codes, out, lse, extras, rule, amaxes)
    return out, lse, None


def new_results(codes: Codes, dtype: torch.dtype, rule: Rule) -> tuple[Tensor, Tensor]:
    """Room for the output and the log-sum-exp, for a call that `is_native`."""
    q = heads_third(codes.q, rule)
    out = (q.new_zeros if rule.packed else q.new_empty)(q.shape, dtype=dtype)
    lse = q.new_empty(codes.q.shape[:3], dtype=torch.float32)
    return out, lse.fill_(NO_LOGIT) if rule.packed else lse


def fill_results(
    codes: Codes, out: Tensor, lse: Tensor, extras: Extras, rule: Rule, amaxes: Amaxes,
    row: Operand | None = None, scale_ref: ScaleRef = NO_SCALE,
) -> None:  # fmt: skip
    """Run Hopper's forward kernel. It also casts the output to any `row`, under a given scale."""
    if flops.tally.is_open:
        q, k, v = (heads_third(each, rule) for each in codes[:3])
        counting.note(q, k, v, extras, rule, backward=False)
    if row is not None and rule.packed:
        row.data.zero_()
    gpu.fp8_forward.forward(codes, out, lse, extras, rule, *amaxes[1:], row, scale_ref)


def backward(
    grad: Tensor, codes: Codes, out: Tensor, lse: Tensor, extras: Extras, rule: Rule,
    bias_grad: bool = False, amaxes: Amaxes = NO_AMAXES, in_fp8: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """As `attention.backward`. Unless it is `in_fp8`, nothing more is rounded."""
    spans = extras.spans
    if not (in_fp8 and is_native(codes, out.dtype, extras, rule)):
        q, k, v = fp8_codes.decode(codes, out.dtype, rule)
        if in_fp8:
            grad = fp8_codes.rounded_gradient(grad, spans, rule, amaxes.operands)
            if amaxes.softmax is not None:
                trace.call_opaque(_record_bound, amaxes.softmax, grad, v, spans, rule)
        grads = attention.backward(grad, q, k, v, out, lse, extras, rule, bias_grad)
        record(amaxes.results, *grads[:3])
        return grads

    q, k, v = (heads_third(each, rule) for each in codes[:3])
    if flops.tally.is_open:
        counting.note(q, k, v, extras, rule, backward=True)
    codes, lse = Codes(*map(_aligned, codes)), lse.contiguous()
    delta = (lse.new_empty if spans is None else lse.new_zeros)(lse.shape)
    encoded = gpu.fp8_casts.encode_gradient(grad, out, delta, codes, spans, rule, amaxes.operands)
    new = out.new_zeros if rule.packed else out.new_empty
    dq, dk, dv = new(q.shape), new(k.shape), new(v.shape)
    hidden = gpu.fp8_casts.packed_mask(extras.hidden, codes)
    statistics = gpu.fp8_query_gradient.query_gradient(
        codes, encoded, lse, delta, dq, spans, hidden, rule, amaxes.results
    )
    gpu.fp8_key_gradients.key_value_gradients(
        codes, encoded, statistics, dk, dv, spans, hidden, rule, amaxes.results, amaxes.softmax
    )
    sinks = extras.sinks
    return dq, dk, dv, None, None if sinks is None else attention.sink_gradient(sinks, lse, delta)


def _aligned(saved: Tensor) -> Tensor:
    """The copy engine needs dense, aligned rows. A saved-tensor hook may have changed a layout."""
    fits = saved.is_contiguous() and not saved.data_ptr() & 15
    return saved if fits else saved.new_empty(saved.shape).copy_(saved)
