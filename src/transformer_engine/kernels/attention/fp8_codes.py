"""FP8 attention's casts: of queries, keys and values, and of the output's gradient.

Scales are powers of 2, unless a quantized tensor brings its own. So a code's value is exact in
16 bits, and a larger amax changes no value but those that it makes subnormal.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cast import codec
from ..cast.formats import E4M3, Scheme
from ..launch import trace
from ..launch.backend import fp8_chip_of
from . import gpu
from .rope import Rotation
from .terms import Rule, heads_first, heads_third, sizes

#: The least amax of a head, and of a row of the gradient. Products of their scales stay normal.
LEAST_AMAX, LEAST_GRADIENT = 2.0**-40, 2.0**-80


class Codes(NamedTuple):
    """Queries, keys and values in E4M3, as [batch, heads, tokens, channels].

    What lies outside the spans is unwritten.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scales: Tensor  # [3, key heads], inverse. The query heads of a group share one.


class Scaling(NamedTuple):
    """Where the scales come from: the first of these that is present."""

    own: tuple[Tensor, ...] = ()  # the inverse scales that q, k and v were last encoded with
    given: Tensor | None = None  # one for all three, which is rounded down to a power of 2
    epsilon: float = 0.0  # each group of heads is measured, and its amax raised to this


def real_tokens(x: Tensor, spans: Tensor | None, rule: Rule, of_keys: bool) -> Tensor:
    """`x` as [batch, heads, tokens, channels] in float32, with zeros outside the spans."""
    x = heads_first(x, rule).float()
    if spans is None:
        return x
    tokens = x.shape[2]
    first = spans[:, 2 * of_keys].clamp(0, tokens).long()
    end = (first + spans[:, 2 * of_keys + 1].clamp(min=0)).clamp(max=tokens)
    at = torch.arange(tokens, device=x.device)[None]
    if rule.packed:
        owner = (torch.searchsorted(first, at, right=True) - 1).clamp(min=0)
        real = (at >= first[owner]) & (at < end[owner])
    else:
        real = (at >= first[:, None]) & (at < end[:, None])
    return x.where(real[:, None, :, None], 0)


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    """An inf becomes NaN, where a conversion would saturate and hide the overflow."""
    return codec.saturate(x * scale + x * 0, E4M3)


def _encode_reference(
    heads: Sequence[Tensor], codes: Codes, spans: Tensor | None, rule: Rule, scaling: Scaling,
    amax: Tensor | None,
) -> None:  # fmt: skip
    groups = codes.scales.shape[1]
    for i, (tensor, out) in enumerate(zip(heads, codes)):
        x = real_tokens(tensor, spans, rule, i > 0).unflatten(1, (groups, -1))
        amaxes = codec.amax_of(x, (0, 2, 3, 4)).flatten() if x.numel() else x.new_zeros(groups)
        if amax is not None:
            torch.maximum(amax, amaxes.max(), out=amax)
        if scaling.own:
            codes.scales[i] = scaling.own[i].reshape(())
        elif scaling.given is not None:
            codes.scales[i] = 1 / (scaling.given.view(torch.int32) & 0x7F800000).view(torch.float32)
        else:
            scheme = Scheme("tensor", E4M3, True, scaling.epsilon)
            codes.scales[i] = 1 / codec.scale_from(amaxes, scheme)
        out.copy_(_rounded(x, 1 / codes.scales[i, :, None, None, None]).flatten(1, 2))


def _encode_on_gpu(
    heads: Sequence[Tensor], codes: Codes, spans: Tensor | None, rule: Rule, scaling: Scaling,
    amax: Tensor | None, rotations: Mapping[int, Rotation],
) -> None:  # fmt: skip
    measures = not scaling.own and scaling.given is None
    measured = codes.scales.new_zeros(codes.scales.shape) if measures else None
    is_joint = 0 in rotations and rotations[0].layout.groups > 0
    for which in range(1 if is_joint else 3):
        encode = gpu.rope.encode if which in rotations else gpu.fp8_casts.encode
        source = rotations.get(which, heads[which])
        for writes in (False, True) if measures else (True,):
            encode(source, codes, which, spans, rule, scaling, measured, amax, writes)


def encode(
    heads: Sequence[Tensor], spans: Tensor | None, rule: Rule, scaling: Scaling,
    amax: Tensor | None = None, rotations: Mapping[int, Rotation] = {},
) -> Codes:  # fmt: skip
    """Encode q, k and v. `amax` is raised to the largest magnitude among them.

    On a GPU, one of `rotations` makes the tensor at its place, or all three if it has groups.
    Those of `heads` then give only their shapes.
    """
    shapes = [sizes(each, rule) for each in heads]
    q, k, v = (heads[0].new_empty((b, h, n, d), dtype=E4M3) for b, n, h, d in shapes)
    codes = Codes(q, k, v, q.new_empty((3, k.shape[1]), dtype=torch.float32))
    scaling = scaling._replace(epsilon=max(scaling.epsilon, LEAST_AMAX))
    if q.is_meta:
        return codes
    if fp8_chip_of(q) and q.numel() and k.numel():
        _encode_on_gpu(heads, codes, spans, rule, scaling, amax, rotations)
    else:
        assert not rotations
        trace.call_opaque(_encode_reference, tuple(heads), codes, spans, rule, scaling, amax)
    return codes


def _decode_reference(codes: Codes, heads: Sequence[Tensor], rule: Rule) -> None:
    for data, scales, out in zip(codes[:3], codes.scales, heads):
        each_head = scales.repeat_interleave(out.shape[2] // len(scales))[:, None]
        torch.mul(heads_third(data, rule).to(out.dtype), each_head, out=out)


def decode(codes: Codes, dtype: torch.dtype, rule: Rule) -> list[Tensor]:
    """The values of q, k and v, in the rule's layout."""
    heads = [each.new_empty(heads_third(each, rule).shape, dtype=dtype) for each in codes[:3]]
    if not codes.q.is_meta:
        trace.call_opaque(_decode_reference, codes, tuple(heads), rule)
    return heads


def _round_reference(
    grad: Tensor, out: Tensor, spans: Tensor | None, rule: Rule, amax: Tensor | None
) -> None:
    x = real_tokens(grad, spans, rule, False)
    amaxes = codec.amax_of(x, (3,))
    if amax is not None:
        torch.maximum(amax, amaxes.max(), out=amax)
    scale = codec.scale_from(amaxes, Scheme("tensor", E4M3, True, LEAST_GRADIENT))
    heads_first(out, rule).copy_(_rounded(x, scale).float() / scale)


def rounded_gradient(
    grad: Tensor, spans: Tensor | None, rule: Rule, amax: Tensor | None = None
) -> Tensor:
    """The output's gradient, rounded to E4M3 with a scale for each head of each token."""
    out = grad.new_empty(grad.shape)
    if grad.numel() and not grad.is_meta:
        trace.call_opaque(_round_reference, grad, out, spans, rule, amax)
    return out
