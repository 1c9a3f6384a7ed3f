"""Small models of each family that `te.convert` fuses, with weights that make every part matter."""

import copy

import pytest
import torch

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate

VOCABULARY = 64
_DECODER = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
_SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
_ENCODER = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
CONFIGS = {
    "llama": _DECODER,
    "mistral": dict(_DECODER, sliding_window=5),
    "qwen2": dict(_DECODER, use_sliding_window=True, **_SLIDING),
    "qwen3": dict(_DECODER, head_dim=32),
    "gemma2": dict(
        _DECODER, head_dim=16, query_pre_attn_scalar=9, attn_logit_softcapping=2.0, **_SLIDING
    ),
    "gemma3_text": dict(_DECODER, head_dim=16, query_pre_attn_scalar=9, **_SLIDING),
    "phi3": dict(_DECODER, sliding_window=7, partial_rotary_factor=0.5),
    "olmo2": _DECODER,
    "gpt2": dict(
        vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=1, eos_token_id=2,
    ),
    "bert": dict(
        _ENCODER, vocab_size=VOCABULARY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    ),
    "vit": dict(_ENCODER, image_size=8, patch_size=2, num_labels=3),
}  # fmt: skip
_EXPERTS = dict(_DECODER, intermediate_size=24, num_experts_per_tok=2, output_router_logits=True)
MIXTURES = {
    "qwen3_moe": dict(_EXPERTS, num_experts=6, moe_intermediate_size=16, norm_topk_prob=True),
    "mixtral": dict(_EXPERTS, num_local_experts=4, sliding_window=5),
    "olmoe": dict(_EXPERTS, num_experts=5),
    "gpt_oss": dict(_EXPERTS, num_local_experts=4, head_dim=16, swiglu_limit=1.5, **_SLIDING),
    "deepseek_v3": dict(
        _EXPERTS, num_key_value_heads=4, n_routed_experts=8, n_group=2, topk_group=1,
        moe_intermediate_size=16, first_k_dense_replace=0, q_lora_rank=24, kv_lora_rank=16,
        qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16,
    ),
}  # fmt: skip
DECODERS = [name for name in CONFIGS if name not in ("bert", "vit")]
#: What transformers imports for its first model, for `run_ranks`.
SLOW_IMPORTS = [
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
]


def plain(family="llama", dtype=torch.float32, attention=None, **changes):
    transformers = pytest.importorskip("transformers")
    settings = copy.deepcopy({**{**CONFIGS, **MIXTURES}.get(family, _DECODER), **changes})
    config = transformers.AutoConfig.for_model(family, **settings)
    task = dict(bert="MaskedLM", vit="ImageClassification").get(family, "CausalLM")
    # sdpa has no soft cap, and no sinks.
    attention = attention or ("eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(
        config, attn_implementation=attention
    )
    with torch.no_grad():
        for parameter in model.parameters():
            spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.2
            parameter.add_(spread * torch.randn_like(parameter))
    return model.to(DEVICE, dtype).train()


def converted(model, **options):
    """A converted copy, all of whose blocks are fused."""
    reports = []
    twin = te.convert(copy.deepcopy(model), report=reports.append, **options)
    assert len(reports[0].fused) == 2, reports[0].unfused
    return twin


def batch(family="llama", kind="full", tokens=12, seed=0):
    """A call's arguments. Labels leave out any padding, and the token after it."""
    generator = torch.Generator().manual_seed(seed)
    if family == "vit":
        pixels = torch.randn(3, 3, 8, 8, generator=generator)
        return dict(pixel_values=pixels.to(DEVICE), labels=torch.arange(3, device=DEVICE))
    ids, steps = (
        torch.randint(3, VOCABULARY, (3, tokens), generator=generator),
        torch.arange(tokens),
    )
    call = dict(input_ids=ids, labels=ids)
    if kind == "padded":
        real = torch.stack((steps >= 4, steps < tokens - 3, steps >= 0))
        counted = real & torch.stack((steps >= 5, steps >= 0, steps >= 0))
        call |= dict(attention_mask=real.long(), labels=ids.where(counted, -100))
    elif kind == "packed":
        call["position_ids"] = torch.stack((steps % 7, steps, (steps + 3) % 8))
    call = {name: each.to(DEVICE) for name, each in call.items()}
    return call if family == "bert" or kind == "cached" else dict(call, use_cache=False)


def results(model, call):
    """The loss, the logits at real tokens, and each gradient, by name."""
    model.zero_grad()
    output = model(**call)
    real = call["attention_mask"].bool() if "attention_mask" in call else ...
    found = dict(loss=output.loss.detach(), logits=output.logits[real].detach())
    output.loss.backward()
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if not name.endswith(("key.bias", "k_proj.bias")):  # it may be zero but for rounding
            assert relative_error(actual[name], wanted) < tolerance, name


def assert_always_replays(run):
    """But for warm-ups, and for the trial that `convert` makes on the CPU."""
    usual = "replayed", "traced", "it is warming up", "on cpu"
    assert all(each.startswith(usual) for each in simulate.both_ways(run))


def blocks_of(model):
    """What `te.explain` says of each block."""
    lines = te.explain(model, report=None).modules
    return [each for name, each in lines.items() if name.endswith((".0", ".1"))]


def assert_one_chain(model):
    assert [each[0].split(", ")[1] for each in blocks_of(model)] == ["in one fused chain"] * 2
