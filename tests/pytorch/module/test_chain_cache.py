"""A layer's cached chain gives what a newly built one would, whatever has changed in between."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import transformer_engine.pytorch as te
from support import DEVICE
from support.configurations import Training
from support.modules import build, data, step
from support.steps import assert_same
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.module import chain_cache

ANGLES = te.RotaryPositionEmbedding(16)(32).to(DEVICE)
CACHED = (
    "layer", "llama", "dropout", "drop_path", "bert", "arbitrary_mask", "attention_bias", "packed",
    "packed_rope", "qk_norm", "qk_norm_first", "qk_l2_norm", "sinks", "post_norm", "output_norm",
    "parallel", "accumulate", "quantized", "checkpoint", "frozen_attention", "saved_tensor_hooks",
)  # fmt: skip


@pytest.fixture(autouse=True)
def _repeatable_attention(environment):
    environment(ALLOW_NONDETERMINISTIC_ALGO=0)


def uncached():
    def extend(self, layer, chain, settings, given, *args):
        return layer._extend(chain, 0, *args)

    return mock.patch.object(chain_cache.ChainCachingState, "extend", extend)


def warm(layer, run):
    """Run until a step builds no chain."""
    for _ in range(chain_cache.BUILDS_PER_TRY + 2):
        before = layer._module_state.builds
        run()
        if layer._module_state.builds == before:
            return
    raise AssertionError("the chain was not cached")


def assert_follows(layer, run, change):
    """`change` must alter the result, and to what a layer with no cache gives."""
    before = run()
    change()
    with uncached():
        expected = run()
    assert not torch.equal(before[0], expected[0])
    for _ in range(chain_cache.BUILDS_PER_TRY + 2):  # also once the new chain is cached
        assert_same(run(), expected)


@pytest.mark.parametrize("name", CACHED)
def test_one_chain_serves_every_length(name):
    cached, plain = Training(name, "delayed"), Training(name, "delayed")
    for length in (16, 8, 24):
        with uncached():
            expected = plain.step(length)
        assert_same(cached.step(length), expected)
    assert cached.model._module_state.builds == 1


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def _set_data(tensor, value):
    tensor.data = value


def _swap_in_place_of_key(layer):
    """The dict then has its parameters in another order, but the same shapes in each place."""
    known = layer.self_attention.layernorm_qkv._parameters
    key, value = known["key_weight"], known["value_weight"]
    names = {"key_weight": "value_weight", "value_weight": "key_weight"}
    items = [(names.get(name, name), each) for name, each in known.items()]
    known.clear()
    known.update(items)
    assert known["key_weight"] is value and known["value_weight"] is key


def _rebind_hooks(layer):
    layer.layernorm_mlp._forward_hooks = {}
    step(layer, None, *data())
    layer.layernorm_mlp._forward_hooks[0] = lambda _, x, y: (2 * y[0], *y[1:])


def _ones():
    return torch.ones(32, dtype=torch.bfloat16, device=DEVICE)


#: Each has the constructor's options, and then a change that goes around `__setattr__`.
CHANGES = {
    "an attribute in vars": ({}, lambda m: vars(m.layernorm_mlp).update(eps=0.5)),
    "the layer's own attribute": ({}, lambda m: vars(m).update(hidden_dropout=0.5)),
    "a number to a tensor": ({}, lambda m: vars(m.layernorm_mlp).update(eps=torch.tensor(0.5))),
    "a parameter": (
        {},
        lambda m: m.layernorm_mlp._parameters.update(fc2_bias=nn.Parameter(_ones())),
    ),
    "a parameter to None": ({}, lambda m: m.layernorm_mlp._parameters.update(fc2_bias=None)),
    "the parameters' order": ({}, _swap_in_place_of_key),
    "an empty bias": (dict(bias=False), lambda m: vars(m.layernorm_mlp).update(fc2_bias=_ones())),
    "an empty bias's data": (
        dict(bias=False),
        lambda m: _set_data(m.layernorm_mlp.fc2_bias, _ones()),
    ),
    "a child": (
        dict(qk_norm_type="RMSNorm"),
        lambda m: m.self_attention._modules.update(q_norm=nn.Identity()),
    ),
    "a child's class": (
        {},
        lambda m: parametrize.register_parametrization(m.self_attention.proj, "weight", Doubled()),
    ),
    "a hook": (
        {},
        lambda m: m.self_attention.core_attention.register_forward_hook(lambda _, x, y: 2 * y),
    ),
    "a new dict of hooks": ({}, _rebind_hooks),
    "a dict's item": (
        dict(activation="clamped_swiglu", activation_params=dict(limit=7.0)),
        lambda m: m.layernorm_mlp.activation_params.update(limit=0.01),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_modules_takes_effect(name):
    options, change = CHANGES[name]
    layer = build("layer", **options)

    def run():
        return step(layer, None, *data())

    warm(layer, run)
    assert_follows(layer, run, lambda: change(layer))


def test_a_global_hook_takes_effect():
    layer, seen = build("layer"), []
    warm(layer, lambda: step(layer, None, *data()))
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        step(layer, None, *data())
    assert set(seen) == set(layer.modules())


@pytest.mark.parametrize("name", ["window_size", "softcap"])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_setting_that_changes_in_place_takes_effect(name, is_argument):
    layer, value = build("layer"), [1, 0] if name == "window_size" else torch.tensor([0.1])
    if not is_argument:
        setattr(layer, name, value)

    def run():
        return step(layer, None, *data(scale=4.0), **{name: value} if is_argument else {})

    for _ in range(3):
        run()
    assert_follows(layer, run, lambda: value.__setitem__(0, 9))


def test_tied_parameters_may_come_apart():
    layer = build("layer")
    qkv = layer.self_attention.layernorm_qkv
    own, qkv.key_weight = qkv.key_weight, qkv.value_weight
    for _ in range(3):
        step(layer, None, *data())
    assert_follows(
        layer, lambda: step(layer, None, *data()), lambda: qkv._parameters.update(key_weight=own)
    )


def test_tensors_that_were_one_argument_may_differ():
    layer, angles = build("layer"), [ANGLES, ANGLES]

    def run():
        return step(layer, None, *data(), rotary_pos_emb=tuple(angles))

    warm(layer, run)
    assert_follows(layer, run, lambda: angles.__setitem__(1, 2 * ANGLES))


def test_angles_are_checked_in_each_call():
    layer, learned = build("layer"), ANGLES.clone().requires_grad_()
    warm(layer, lambda: step(layer, None, *data(), rotary_pos_emb=ANGLES))
    with pytest.raises(ValueError, match="40"):
        step(layer, None, *data(shape=(40, 2, 32)), rotary_pos_emb=ANGLES)
    step(layer, None, *data(), rotary_pos_emb=learned)
    assert learned.grad.any()


def test_inputs_and_parameters_are_checked_in_each_call():
    layer = build("layer")
    warm(layer, lambda: step(layer, None, *data()))
    x = data()[0]
    with pytest.raises(ValueError, match="last dimension is 32"):
        layer(x[..., :16])
    with pytest.raises(ValueError, match="3 dimensions"):
        layer(x[0])
    with pytest.raises(TypeError, match="dtype"):
        layer(x.float())
    layer.layernorm_mlp.fc2_weight.data = layer.layernorm_mlp.fc2_weight.data[:, :32].clone()
    with pytest.raises(ValueError, match="fc2_weight"):
        layer(x)


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel")
def test_a_recipe_with_fp8_attention_takes_effect():
    layer, recipes = build("layer"), [Float8CurrentScaling()]

    def run():
        with te.autocast(recipe=recipes[-1]):
            return [layer(data()[0]).detach()]

    warm(layer, run)
    recipes.append(Float8CurrentScaling(fp8_dpa=True))
    cached = run()
    assert layer.self_attention.core_attention.fp8
    with uncached():
        assert_same(cached, run())


def test_functional_call_reads_its_own_parameters_and_keeps_none():
    layer, x = build("layer"), data()[0]
    warm(layer, lambda: layer(x))
    others = {name: nn.Parameter(2 * each.detach()) for name, each in layer.named_parameters()}
    actual = torch.func.functional_call(layer, others, x).detach()
    with uncached():
        assert_same(actual, torch.func.functional_call(layer, others, x).detach())
    assert layer._module_state.builds == 1
    references = [*map(weakref.ref, others.values())]
    del others
    assert not any(each() is not None for each in references)


def test_a_warm_layer_keeps_no_argument_and_is_freed_without_the_collector():
    gc.disable()
    try:
        layer, angles, (x, _) = build("layer"), ANGLES.clone(), data()
        for _ in range(3):
            layer(x, rotary_pos_emb=angles)
        arguments, weight = [weakref.ref(x), weakref.ref(angles)], layer.layernorm_mlp.fc1_weight
        weight = weakref.ref(weight)
        del x, angles
        assert all(each() is None for each in arguments)
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_the_cache_is_bounded():
    layer, x = build("layer"), data()[0][:2]
    with torch.no_grad():
        for size in range(2 * chain_cache.MOST_CHAINS * chain_cache.BUILDS_PER_TRY):
            layer(x, window_size=(size, 0))
    assert 0 < len(layer._module_state.chain_cache.chains) <= chain_cache.MOST_CHAINS
