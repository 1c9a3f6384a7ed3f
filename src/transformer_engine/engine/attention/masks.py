"""Turns masks, boundaries and biases, as users give them, into the kernels' terms."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.attention import spans
from ...kernels.attention.terms import Extras, Rule, sizes

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


class AttentionInputs(NamedTuple):
    """Attention's optional tensors, as users give them. `Extras` describes the rest."""

    bias: Tensor | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None
    hidden: Tensor | None = None  # an arbitrary mask
    query_padding: Tensor | None = None
    key_padding: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    spans: Tensor | None = None
    pages: Tensor | None = None
    seed: Tensor | None = None
    q_scale: Tensor | None = None  # the inverse scales of FP8 inputs: all three or none
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


NO_OFFSETS: dict[str, Any] = {n: None for n in AttentionInputs._fields if n.startswith("cu_")}
NO_SCALES: dict[str, Any] = {n: None for n in AttentionInputs._fields if n.endswith("_scale")}


def mask_type_of(name: str) -> str:
    """The usual spelling of a mask type: "causal,padding" is "padding_causal"."""
    if name in MASK_TYPES:
        return name
    usual = str(name).replace(",", "_").replace("causal_padding", "padding_causal")
    if usual not in MASK_TYPES:
        raise ValueError(f"attn_mask_type must be one of {MASK_TYPES}, got {name!r}")
    return usual


def window_of(mask_type: str, window_size: Sequence[int] | None) -> tuple[int, int]:
    """The window that a mask type allows, with a warning if it is not the one given."""
    causal = "causal" in mask_type
    if window_size is None:
        return -1, 0 if causal else -1
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2 or min(window_size) < -1:
        raise ValueError(f"window_size must be two integers of -1 or more, got {window_size!r}")
    left, given = window_size
    if type(left) is not int or type(given) is not int:  # 4.0 would find 4's plan, or make it
        if left % 1 or given % 1:
            raise TypeError(f"window_size takes only whole numbers, got {window_size!r}")
        left, given = int(left), int(given)
    right = 0 if causal else -1 if (left, given) == (-1, 0) else given
    if right != given and not torch.compiler.is_compiling():
        message = f"window_size {window_size} becomes {(left, right)} under a {mask_type} mask"
        warnings.warn(message, stacklevel=3)
    return left, right


def broadcastable(name: str, tensor: Tensor, shape: Sequence[int], q: Tensor) -> Tensor:
    """Check that an argument broadcasts to `shape`, and give it as many dimensions."""
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but query_layer is on {q.device}")
    missing = len(shape) - tensor.dim()
    if missing < 0 or any(n != full and n != 1 for n, full in zip(tensor.shape, shape[missing:])):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got {list(tensor.shape)}")
    return tensor[(None,) * missing] if missing else tensor


def boolean_mask(mask: Tensor, shape: Sequence[int], q: Tensor) -> Tensor:
    """As `broadcastable`, for `attention_mask`."""
    mask = broadcastable("attention_mask", mask, shape, q)
    if mask.dtype != torch.bool:
        raise TypeError(f"attention_mask must be boolean, True where hidden, got {mask.dtype}")
    return mask


def check_heads(q: Tensor, k: Tensor, v: Tensor, heads: Sequence[int], rule: Rule) -> None:
    """`heads` are the numbers of query heads and key heads, and the sizes of keys and values."""
    if not q.device == k.device == v.device:
        raise ValueError(
            "query_layer, key_layer and value_layer must share a device, "
            f"got {q.device}, {k.device} and {v.device}"
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise TypeError(
            "query_layer, key_layer and value_layer must share a floating-point dtype, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    layout = "thd" if rule.packed else "sbhd" if rule.sequence_first else "bshd"
    for name, shape, count, size in (
        ("query_layer", q.shape, heads[0], heads[2]),
        ("key_layer", k.shape, heads[1], heads[2]),
        ("value_layer", v.shape, heads[1], heads[3]),
    ):
        if len(shape) != len(layout) or shape[-2] != count or shape[-1] != size:
            raise ValueError(
                f"{name} must be {layout} with {count} heads of size {size}, got {list(shape)}"
            )
    batch = layout.find("b")
    if k.shape[:2] != v.shape[:2] or (batch >= 0 and q.shape[batch] != k.shape[batch]):
        raise ValueError(
            f"query_layer {list(q.shape)}, key_layer {list(k.shape)} and value_layer "
            f"{list(v.shape)} disagree on the batch size or the number of keys in {layout}"
        )


def _padding_rows(mask: Tensor, batch: int, tokens: int, q: Tensor) -> Tensor:
    mask = mask[:, None, None] if mask.dim() == 2 else mask
    return boolean_mask(mask, (batch, 1, 1, tokens), q)[:, 0, 0].expand(batch, tokens)


def offsets_of(given: AttentionInputs, q: Tensor, k: Tensor, rule: Rule) -> tuple[Any, Any, Any]:
    """The cumulative lengths of queries and of keys, and if packed where their sequences start."""
    batch, queries, keys = *sizes(q, rule)[:2], sizes(k, rule)[1]
    cu_q, cu_kv, padded_q, padded_kv = (getattr(given, name) for name in NO_OFFSETS)
    if cu_kv is None:
        if queries != keys:
            raise ValueError(f"{queries} queries and {keys} keys need cu_seqlens_kv too")
        cu_kv, padded_kv = cu_q, padded_q if padded_kv is None else padded_kv
    count = max(cu_q.numel(), 2) if rule.packed else batch + 1
    for name, each in zip(NO_OFFSETS, (cu_q, cu_kv, padded_q, padded_kv)):
        if each is None:
            continue
        if each.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32, got {each.dtype}")
        if each.shape != (count,) or each.device != q.device:
            raise ValueError(
                f"{name} must hold {count} offsets on {q.device}, "
                f"got shape {list(each.shape)} on {each.device}"
            )
    starts = cu_q if padded_q is None else padded_q, cu_kv if padded_kv is None else padded_kv
    return cu_q, cu_kv, starts if rule.packed else None


def extras_of(
    given: AttentionInputs, q: Tensor, k: Tensor, rule: Rule, is_self: bool
) -> tuple[Extras, Tensor | None]:
    """Check the inputs. Returns the kernels' terms, and any padded queries as [batch, queries]."""
    (batch, queries, heads, _), keys = sizes(q, rule), sizes(k, rule)[1]
    bias, sinks, slopes, hidden, query_padding, key_padding = given[:6]
    where, hidden_queries = given.spans, None
    if key_padding is not None:  # a span ends at the last real token, and the mask hides the rest
        hidden_keys = _padding_rows(key_padding, batch, keys, q)
        if query_padding is not None:
            hidden_queries = _padding_rows(query_padding, batch, queries, q)
        elif is_self and queries == keys:
            hidden_queries = hidden_keys
        hidden = hidden_keys[:, None, None]
        where = spans.from_masks(hidden_queries, hidden_keys, queries) if where is None else where
    elif hidden is not None:
        hidden = boolean_mask(hidden, (batch, heads, queries, keys), q)
    elif where is None and given.cu_seqlens_q is not None:
        where = spans.from_offsets(*offsets_of(given, q, k, rule), queries, keys)
    if bias is not None:
        bias = broadcastable("core_attention_bias", bias, (batch, heads, queries, keys), q)
        if not bias.is_floating_point():
            raise TypeError(f"core_attention_bias must be floating-point, got {bias.dtype}")
    if slopes is not None:
        sequences = batch if where is None else where.shape[0]
        slopes = (
            broadcastable("alibi_slopes", slopes, (sequences, heads), q).float().expand(-1, heads)
        )
    if sinks is not None:
        sinks = broadcastable("softmax_offset", sinks, (heads,), q).float().expand(heads)
    return Extras(bias, sinks, hidden, slopes, where, given.seed, given.pages), hidden_queries


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's usual slopes: a geometric series, then the steps between for any further heads."""
    power = 1 << heads.bit_length() - 1
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < power, head + 1, head - power + 0.5) * (-8 / power))
