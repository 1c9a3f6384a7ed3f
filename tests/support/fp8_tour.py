"""Stops for FP8 attention's kernels, which round more than the reference that `tour` is held to."""

import functools

import torch

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling


def attend_in_fp8(layout, size, x):
    """Both passes over as many tokens as `x` has, in sequences that fill no tile."""
    batch, tokens, _ = x.shape
    q = x[:, :, :1, None].expand(-1, -1, 2, size).clone()
    mask, options = "causal" if layout == "dense" else "padding_causal", {}
    lengths = torch.arange(batch) * tokens // batch
    if layout == "padded":
        options["attention_mask"] = (torch.arange(tokens) >= lengths[:, None]).to(x.device)
    elif layout == "packed":
        options["cu_seqlens_q"] = torch.cat((lengths[:1], lengths.cumsum(0))).int().to(x.device)
    q = (q.flatten(0, 1) if layout == "packed" else q).requires_grad_()
    form = "thd" if layout == "packed" else "bshd"
    module = te.DotProductAttention(2, size, 1, qkv_format=form, attn_mask_type=mask)
    with te.autocast(recipe=DelayedScaling(fp8_dpa=True)):
        y = module(q, q[..., :1, :], q[..., 1:, :], **options)
    y.backward(y.detach())


def cast_around_attention(x):
    """RoPE and attention's forward kernel write their results in FP8."""
    batch, tokens, width = x.shape
    x = x.flatten(0, 1)[:, : width // 16 * 16].clone().requires_grad_()
    layer = te.MultiheadAttention(
        x.shape[1], 2, 64, 0.0, num_gqa_groups=1, bias=False, params_dtype=x.dtype, device=x.device,
        qkv_format="thd", attn_mask_type="padding_causal",
    )  # fmt: skip
    angles = te.RotaryPositionEmbedding(64)(tokens).to(x.device)
    ends = torch.arange(batch + 1, device=x.device, dtype=torch.int32) * (tokens - 1)
    with te.autocast(recipe=DelayedScaling(fp8_dpa=True)):
        y = layer(x, rotary_pos_emb=angles, cu_seqlens_q=ends)
    y.backward(y.detach())


FP8_STOPS = {"cast_around_attention": cast_around_attention} | {
    f"attend_in_fp8_{layout}": functools.partial(attend_in_fp8, layout, size)
    for layout, size in (("dense", 128), ("padded", 128), ("packed", 64))
}
