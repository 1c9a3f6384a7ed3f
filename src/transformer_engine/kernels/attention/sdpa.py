"""The kernels behind PyTorch's scaled_dot_product_attention, called with no dispatch between.

They read strided heads and grouped keys in place, and lay results out as their inputs are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ..launch import flops
from ..launch.trace import call_opaque
from . import counting
from .choice import Library
from .terms import Extras, Rule, heads_first, heads_third


def forward(
    name: Library, causal: bool, q: Tensor, k: Tensor, v: Tensor, rule: Rule
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The output, the log-sum-exp, and the random state that the backward pass takes."""
    if flops.tally.is_open:
        counting.note(q, k, v, Extras(), rule, backward=False)
    q, k, v = heads_first(q, rule), heads_first(k, rule), heads_first(v, rule)
    options = (None, True, rule.dropout, causal) if name == "cudnn" else (rule.dropout, causal)
    shapes = (*q.shape[:3], v.shape[3]), q.shape[:3]
    out, lse, *rest = call_opaque(
        _FORWARD[name], q, k, v, *options, scale=rule.scale, shapes=shapes
    )
    state = tuple(rest[4:6]) if rule.dropout or name == "flash" else ()
    return heads_third(out, rule).contiguous(), lse.reshape(q.shape[:3]), state


def readable(t: Tensor, dense: bool) -> Tensor:
    """The libraries check no alignment. A saved-tensor hook may have changed any layout."""
    *outer, last = t.stride()
    fits = t.is_contiguous() if dense else last == 1 and not any(n % 8 for n in outer)
    return t if fits and not t.data_ptr() & 15 else t.new_empty(t.shape).copy_(t)


def backward(
    name: Library, causal: bool, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
    lse: Tensor, rule: Rule, state: Sequence[Tensor] = (),
) -> list[Tensor]:  # fmt: skip
    """The gradients of q, k and v."""
    if flops.tally.is_open:
        counting.note(q, k, v, Extras(), rule, backward=True)
    # PyTorch caches cuDNN's backward plans by the strides of q, k and v. So the strides of the
    # output and its gradient must follow from those: they are dense, in q's order.
    q = readable(q, not q.stride(0) >= q.stride(1) >= q.stride(2))
    inputs = (
        readable(grad, True),
        q,
        readable(k, False),
        readable(v, False),
        readable(out, True),
    )
    tensors, lse = [heads_first(t, rule) for t in inputs], readable(lse, True)
    lengths, options = (tensors[1].shape[2], tensors[2].shape[2]), (rule.dropout, causal)
    if name == "cudnn":
        state = state or [q.new_empty((), dtype=torch.int64)] * 2
        arguments = lse.unsqueeze(-1), *state, None, None, None, *lengths, *options
    elif name == "flash":
        arguments = lse, None, None, *lengths, *options, *state
    else:
        arguments = lse, *options
    shapes = [t.shape for t in tensors[1:4]]
    grads = call_opaque(_BACKWARD[name], *tensors, *arguments, scale=rule.scale, shapes=shapes)
    return [heads_third(t, rule).contiguous() for t in grads]


_FORWARD: dict[str, Any] = dict(
    cudnn=private.cudnn_attention, flash=private.flash_attention, cpu=private.cpu_attention
)
_BACKWARD = dict(
    cudnn=private.cudnn_attention_backward,
    flash=private.flash_attention_backward,
    cpu=private.cpu_attention_backward,
)
