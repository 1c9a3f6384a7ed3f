"""A block repeats its last token's stages only while nothing about it has changed."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from support import families
from support.steps import RECIPES, assert_same
from transformer_engine.pytorch.convert import block_call, generation

transformers = pytest.importorskip("transformers")
TOKENS = families.batch()["input_ids"]


def converted(family="llama"):
    model = families.plain(family, torch.bfloat16, output_router_logits=False)
    return te.convert(model, recipe=RECIPES["current"](), report=None).eval()


@torch.no_grad()
def decode(model, change=lambda block, stack: None):
    """The logits of five tokens after a prompt. The first block is changed before the fourth."""
    cache, logits = model(TOKENS[:, :4], use_cache=True).past_key_values, []
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        for at in range(4, 9):
            if at == 7:
                change(model.model.layers[0], stack)
            logits.append(model(TOKENS[:, at : at + 1], past_key_values=cache).logits)
    return logits


def building_anew():
    return mock.patch.object(generation, "start", return_value=None)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "qwen3_moe"])
def test_a_block_is_read_for_the_prompt_and_the_first_token_only(family):
    model = converted(family)
    with mock.patch.object(block_call, "project", wraps=block_call.project) as project:
        with building_anew():
            expected = decode(model)
        calls = project.call_count
        assert_same(decode(model), expected)
    assert project.call_count - calls == calls // 3


def doubled(module, inputs, output):
    return 2 * output if type(module).__name__ == "LlamaMLP" else output


def _bias(block, _):
    layer = block.mlp.down_proj
    layer.bias = nn.Parameter(layer.weight.new_ones(len(layer.weight)))


CHANGES = {
    "hook": lambda block, _: block.mlp.register_forward_hook(doubled),
    "global_hook": lambda _, stack: stack.enter_context(
        nn.modules.module.register_module_forward_hook(doubled)
    ),
    "forward": lambda block, _: setattr(block.mlp, "forward", torch.neg),
    "class": lambda block, _: setattr(block.mlp.act_fn, "__class__", nn.Tanh),
    "child": lambda block, _: setattr(block.mlp, "act_fn", nn.Tanh()),
    "attribute": lambda block, _: setattr(block.input_layernorm, "variance_epsilon", 3.0),
    "parameter": lambda block, _: setattr(
        block.mlp.down_proj, "weight", nn.Parameter(-block.mlp.down_proj.weight)
    ),
    "data": lambda block, _: block.mlp.up_proj.weight.data.neg_(),
    "bias": _bias,
    "recipe": lambda _, stack: stack.enter_context(te.autocast(False)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_tokens_takes_effect(name):
    unchanged = decode(model := converted())
    with building_anew():
        expected = decode(copy.deepcopy(model), CHANGES[name])
    assert_same(decode(model, CHANGES[name]), expected)
    assert not torch.equal(expected[3], unchanged[3])


def test_nothing_outlasts_the_cache():
    decode(model := converted())
    assert not generation._records
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None
