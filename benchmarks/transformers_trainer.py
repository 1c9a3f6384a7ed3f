"""The speed benchmark's whole models: transformers' Llama and Qwen3-MoE."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import transformer_engine.pytorch as te
from workloads import DEVICE, RECIPES, Trainer, Workload, recipe_of


def language_model(w: Workload) -> nn.Module:
    """A BF16 model with random weights, which are the same in each call."""
    mixture = dict(
        num_experts=w.experts, num_experts_per_tok=w.top_k, moe_intermediate_size=w.ffn,
        norm_topk_prob=True, head_dim=w.head_size,
    )  # fmt: skip
    config = AutoConfig.for_model(
        "qwen3_moe" if w.experts else "llama",
        hidden_size=w.hidden,
        intermediate_size=w.ffn,
        num_hidden_layers=w.layers,
        num_attention_heads=w.heads,
        num_key_value_heads=w.kv_heads,
        vocab_size=w.vocabulary,
        tie_word_embeddings=w.tied,
        max_position_embeddings=w.length,
        **(mixture if w.experts else {}),
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def with_adapters(model: nn.Module, w: Workload) -> nn.Module:
    """The model under the workload's LoRA adapters, if it has any. They are BF16 too."""
    if not w.lora:
        return model
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=w.lora, target_modules="all-linear")
    return get_peft_model(model, config, autocast_adapter_dtype=False)


def apply_liger(model: nn.Module) -> Callable[[], Any]:
    """Give Liger's kernels to this model alone. Returns the context to call the model in.

    Liger also replaces names in transformers' module, which the other variants share. So those are
    put back, and the one that a call reads, the rotation, is Liger's only inside the context.
    """
    from liger_kernel import transformers as liger

    source = sys.modules[type(model).__module__]
    original = dict(names := vars(source))
    try:
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        rotate = names["apply_rotary_pos_emb"]
    finally:
        names.update(original)
    return functools.partial(mock.patch.object, source, "apply_rotary_pos_emb", rotate)


def apply_torchao(model: nn.Module) -> None:
    """Tensorwise FP8 in the layers that `te.convert` takes: all but the head and the adapters."""
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(
        model, module_filter_fn=lambda _, name: name != "lm_head" and "lora_" not in name
    )


class TransformersTrainer(Trainer):
    """Steps from random tokens to the model's own loss."""

    def __init__(self, w: Workload, variant: str) -> None:
        base, _, self.mode = variant.partition("+")
        self.bare = language_model(w)  # without any adapters
        self.precision = apply_liger(self.bare) if base == "liger" else contextlib.nullcontext
        self.model = with_adapters(self.bare, w)
        if base == "torchao":
            apply_torchao(self.bare)
        elif base in RECIPES:
            te.convert(self.model, report=None)
            recipe = recipe_of(variant)
            self.precision = functools.partial(te.autocast, base != "bf16", recipe=recipe)
        tokens = torch.randint(w.vocabulary, (64, w.batch, w.length), device=DEVICE)
        self.batches = itertools.cycle(tokens)

    def first_step(self) -> None:
        if self.mode == "compile":  # layer by layer, so that all share one compilation
            # Variants add to one count of compilations, past which a layer would run eagerly.
            torch._dynamo.config.recompile_limit = 64
            for layer in self.bare.model.layers:
                layer.compile(dynamic=False)
            self.bare.loss_function = torch.compile(self.bare.loss_function, dynamic=False)
        self.step()

    def forward(self) -> Tensor:
        tokens = next(self.batches)
        with self.precision():
            return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def step(self) -> None:
        self.forward().backward()
        self.model.zero_grad()
