"""`fp8_dpa` in modules: recipes, scale slots, checkpoints, and the other ways to run a step."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate
from support.attention import leaves, offsets, one_sequence
from support.graphs import TapeRecorder
from support.modules import emulation_is_expected
from support.steps import RECIPES, assert_same, state_of
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch import graph
from transformer_engine.pytorch.distributed import activation_recompute_forward

pytestmark = [
    emulation_is_expected,
    pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
BF16, SIZE = torch.bfloat16, 128
DELAYED = recipes.DelayedScaling(fp8_dpa=True, amax_history_len=4)
CURRENT = recipes.Float8CurrentScaling(fp8_dpa=True)


def core(**options):
    return te.DotProductAttention(2, SIZE, 1, **{"qkv_format": "bshd", **options})


def heads(seed=0, length=48):
    torch.manual_seed(seed)
    return leaves(*[(1, length, count, SIZE) for count in (2, 1, 1)], dtype=BF16)


def step(call, recipe, seed=0, length=48, **options):
    """The output, and the gradients of q, k and v."""
    qkv = heads(seed, length)
    with te.autocast(recipe is not None, recipe=recipe):
        out = call(*qkv, **options)
    out.backward(torch.randn(out.shape).to(DEVICE, BF16))
    return [out.detach(), *(each.grad for each in qkv)]


def errors_of(results, **options):
    """Against float64, for the first seed."""
    qkv = heads()
    out = one_sequence(*(each[0] for each in qkv), window=(-1, 0), **options)[0][None]
    grads = torch.autograd.grad(out, qkv, torch.randn(out.shape).to(DEVICE, BF16).double())
    return [*map(relative_error, results, (out, *grads))]


def is_fp8_error(errors):
    return all(0.02 < error < 0.11 for error in errors)


@pytest.mark.parametrize("flag", ["fp8_dpa", "fp8_mha"])
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe(name, flag):
    attention = core()
    assert is_fp8_error(errors_of(step(attention, RECIPES[name](**{flag: True}))))
    assert attention.fp8
    # Warm, it follows a recipe that leaves attention alone.
    assert_same(step(attention, RECIPES[name]()), step(core(), None))
    assert not attention.fp8


def test_options_that_only_the_16_bit_kernels_have():
    bias = torch.randn(2, 48, 48).to(DEVICE)
    options = dict(core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    results = step(core(softcap=4.0), CURRENT, **options)
    assert is_fp8_error(errors_of(results, post_bias=bias, softcap=4.0))


def test_gaps_in_a_packed_batch_affect_nothing():
    attention = te.DotProductAttention(
        2, 64, 1, qkv_format="thd", attn_mask_type="padding_causal", softmax_type="learnable"
    )
    options = dict(cu_seqlens_q=offsets([9, 8, 8]), cu_seqlens_q_padded=offsets([16] * 3))
    gaps, results = torch.arange(48) % 16 >= torch.tensor([9, 8, 8]).repeat_interleave(16), []
    for filler in (0, 1e4):
        torch.manual_seed(0)
        qkv = leaves((48, 2, 64), (48, 1, 64), (48, 1, 64), dtype=torch.float16)
        for each in qkv:
            each.data[gaps] = filler
        with te.autocast(recipe=CURRENT):
            out = attention(*qkv, **options)
        results.append([out, *torch.autograd.grad(out, qkv, torch.ones_like(out))])
    assert_same(*results)
    assert all(each[~gaps].any() and not each[gaps].any() for each in results[1])


def test_the_scale_slots():
    attention = core()
    out, *grads = step(attention, DELAYED)
    qkv, dy = heads(), torch.randn(out.shape).to(BF16)
    meta = attention.fp8_meta
    forward, backward = meta["scaling_fwd"], meta["scaling_bwd"]
    assert forward.amax_history.shape == (4, 9) and backward.amax_history.shape == (4, 6)

    def amax(*tensors):
        return pytest.approx(max(each.abs().max().item() for each in tensors), rel=2**-8)

    assert forward.amax_history[-1].tolist() == [0, 0, amax(*qkv), amax(out), 0, 0, 0, 0, 1]
    assert backward.amax_history[-1, :5].tolist() == [amax(*grads), 0, 0, amax(dy), 0]
    assert backward.amax_history[-1, 5] > 0
    assert 448 / forward.scale[2].item() == amax(*qkv)
    assert is_fp8_error(errors_of(step(attention, DELAYED)))
    forward.scale[2] = 2.0**-12  # which flushes most values
    assert errors_of(step(attention, DELAYED))[0] > 0.5


def test_no_scales_without_fp8_dpa():
    layer = te.MultiheadAttention(32, 2, attention_dropout=0.0)
    with te.autocast():
        layer(torch.randn(8, 2, 32, device=DEVICE))
    assert not hasattr(layer.core_attention, "fp8_meta")
    assert layer.state_dict()["core_attention._extra_state"].shape == (0,)


def test_the_environment_keeps_passes_in_16_bits(monkeypatch):
    attention = core()
    both = step(attention, CURRENT)
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    forward_only = step(attention, CURRENT)
    assert torch.equal(forward_only[0], both[0])
    assert errors_of(forward_only)[3] < 0.9 * errors_of(both)[3]
    monkeypatch.delenv("NVTE_FP8_DPA_BWD")
    decoded = recipes.Float8CurrentScaling(fp8_dpa=True, backward_override="dequantized")
    assert max(map(relative_error, step(attention, decoded), forward_only)) < 5e-3

    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "Float8CurrentScaling")
    assert_same(step(core(), DELAYED), both)
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "F16")
    assert torch.equal(step(attention, CURRENT)[0], step(attention, None)[0])
    monkeypatch.setenv("NVTE_DPA_FP8_RECIPE", "DelayedScaling")
    with pytest.raises(NotImplementedError, match="NVTE_DPA_FP8_RECIPE"):
        step(attention, CURRENT)


def test_refusals():
    with pytest.raises(NotImplementedError, match="fp8_dpa"):
        recipes.CustomRecipe(lambda role: None, fp8_dpa=True)
    with pytest.raises(NotImplementedError, match="high_precision"):
        recipes.Float8CurrentScaling(fp8_mha=True, backward_override="high_precision")
    with pytest.raises(ValueError, match="fp8_output"):
        step(core(), recipes.DelayedScaling(), fp8_output=True)


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT])
def test_fp8_output(recipe):
    attention, plain = core(), core()
    for _ in range(2):
        out, *grads = step(attention, recipe, fp8_output=True)
        expected, *expected_grads = step(plain, recipe)
    assert isinstance(out, te.Float8Tensor)
    assert 0.01 < relative_error(out.dequantize(), expected) < 0.04
    assert 448 * out._scale_inv.item() == pytest.approx(expected.abs().max().item(), rel=2**-8)
    assert_same(grads, expected_grads)
    assert type(step(attention, None, fp8_output=True)[0]) is torch.Tensor


@pytest.mark.parametrize("bf16_backward", [False, True])
def test_fp8_inputs_are_not_rounded_again(bf16_backward):
    quantizer = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device=DEVICE)
    qkv = [quantizer(each.detach()).requires_grad_() for each in heads()]
    plain = [each.dequantize().detach().requires_grad_() for each in qkv]
    with te.autocast(recipe=CURRENT):
        out = core()(*qkv, bf16_backward=bf16_backward)
    expected, dy = one_sequence(*(t[0] for t in plain), window=(-1, 0))[0][None], out.detach().cos()
    assert relative_error(out, expected) < 0.025
    grads = torch.autograd.grad(out, qkv, dy)
    assert {type(each) for each in grads} == {torch.Tensor if bf16_backward else te.Float8Tensor}
    assert max(map(relative_error, grads, torch.autograd.grad(expected, plain, dy.double()))) < 0.11


def test_a_kv_cache_holds_rounded_keys_and_values():
    attention, (q, k, v) = core(attn_mask_type="padding_causal").eval(), heads()
    cache = te.InferenceParams(1, 48, 1, SIZE, BF16, qkv_format="bshd")
    cache.allocate_memory(1)
    parts = []
    with torch.no_grad(), te.autocast(recipe=CURRENT):
        for tokens in (slice(0, 47), slice(47, 48)):
            cache.pre_step({0: tokens.stop - tokens.start})
            parts.append(attention(*(t[:, tokens] for t in (q, k, v)), inference_params=cache))
        whole = core()(q, k, v)
    assert relative_error(torch.cat(parts, 1), whole) < 0.025
    assert is_fp8_error(errors_of([torch.cat(parts, 1)]))


# Checkpoints


def trained():
    attention = core()
    for seed in range(2):
        step(attention, DELAYED, seed)
    return attention


def through_torch(state, _):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def through_safetensors(state, _):
    return safetensors.torch.load(safetensors.torch.save(dict(state)))


def through_dcp(state, folder, into=None):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(loaded := (into or core()).state_dict(), checkpoint_id=folder)
    return loaded


@pytest.mark.parametrize("way", [through_torch, through_safetensors, through_dcp, None])
def test_resuming(way, tmp_path):
    attention, resumed = trained(), core()
    if way is None:
        resumed = pickle.loads(pickle.dumps(attention))
    else:
        resumed.load_state_dict(way(attention.state_dict(), tmp_path))
    assert_same(*([*step(m, DELAYED, 2), *state_of(m)] for m in (resumed, attention)))


def test_the_state_has_nvidias_layout():
    state = pickle.loads(trained().state_dict()["_extra_state"].numpy().tobytes())
    shapes = {name: list(each.shape) for name, each in state.items() if torch.is_tensor(each)}
    assert shapes == dict(
        scale_fwd=[9], amax_history_fwd=[4, 9], scale_bwd=[6], amax_history_bwd=[4, 6]
    )
    assert state["recipe"] == DELAYED


@pytest.mark.parametrize("build", [core, trained])
def test_an_empty_or_missing_state_loads(build, tmp_path):
    empty, attention = {"_extra_state": torch.empty(0, dtype=torch.uint8)}, build()
    attention.load_state_dict(through_dcp(empty, tmp_path, attention))
    for state in (empty, {}, through_dcp(core().state_dict(), tmp_path / "new")):
        build().load_state_dict(state)
    assert_same(step(attention, DELAYED), step(core(), DELAYED))


def test_an_unreadable_state_warns():
    attention = trained()
    with pytest.warns(UserWarning, match="cannot load '_extra_state'.*start again"):
        attention.load_state_dict({"_extra_state": torch.ones(9, dtype=torch.uint8)})
    assert_same(step(attention, DELAYED), step(core(), DELAYED))


# A layer, run in other ways


def layer():
    torch.manual_seed(0)
    return te.TransformerLayer(
        2 * SIZE, 64, 2, 1, hidden_dropout=0.0, attention_dropout=0.0, params_dtype=BF16,
        fuse_qkv_params=True,
    )  # fmt: skip


def train(model, call, recipe=DELAYED, lengths=(32, 32, 32)):
    results = []
    for seed, length in enumerate(lengths):
        torch.manual_seed(seed)
        x, dy = leaves(*[(length, 1, 2 * SIZE)] * 2, dtype=BF16)
        model.zero_grad()
        with te.autocast(recipe=recipe):
            y = call(x)
        y.backward(dy.detach())
        results += [y.detach().clone(), x.grad, *state_of(model)]
    return results


def test_a_layer_is_one_chain_and_its_attention_is_in_fp8():
    model, plain = layer(), layer()
    actual, expected = train(model, model), train(plain, plain, recipes.DelayedScaling())
    assert 1e-3 < relative_error(actual[0], expected[0]) < 0.05
    assert len(model._module_state.last_call[1]) == 1
    assert model.self_attention.core_attention.fp8_meta["scaling_fwd"].scale[2] > 1


class Repeated(torch.autograd.Function):
    """Megatron's recompute, which repeats the call outside its autocast."""

    @staticmethod
    def forward(ctx, model, x):
        ctx.model, ctx.x = model, x.detach().requires_grad_()
        with activation_recompute_forward(True, False):
            return model(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad(), activation_recompute_forward(True, True):
            ctx.model(ctx.x).backward(dy)
        return None, ctx.x.grad


def hooked(model):
    model.self_attention.core_attention.register_forward_hook(lambda *_: None)
    return model


def graphed(model):
    sample = leaves((32, 1, 2 * SIZE), dtype=BF16)
    return te.make_graphed_callables(model, tuple(sample), enabled=True, recipe=DELAYED)


WAYS = {
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model: lambda x: te.checkpoint(model, x, use_reentrant=True),
    "megatron": lambda model: lambda x: Repeated.apply(model, x),
    "core_only": lambda model: lambda x: model(x, checkpoint_core_attention=True),
    "hooked": hooked,
    "graphed": graphed,
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_give_the_same_bits(way, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graph, "Recorder", TapeRecorder)
    plain = layer()
    model = copy.deepcopy(plain)
    assert_same(train(model, WAYS[way](model)), train(plain, plain))


def test_replays_serve_other_lengths(triton_path):
    def run():
        attention = core()
        results = [step(attention, DELAYED, 0, length) for length in (20, 20, 20, 70)]
        return results, state_of(attention)

    simulate.both_ways(run)


def test_a_bound_recipe():
    model, plain = layer(), layer()
    parent = torch.nn.Sequential(model, torch.nn.Linear(16, 16))
    te.convert(parent, recipe=CURRENT, include_head=True, report=None)
    x, _ = leaves(*[(32, 1, 2 * SIZE)] * 2, dtype=BF16)
    with te.autocast(recipe=CURRENT):
        expected = plain(x)
    assert torch.equal(model(x), expected)
    assert model.self_attention.core_attention.fp8


def test_a_converted_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=2 * SIZE, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1,
    )  # fmt: skip
    model = te.convert(transformers.LlamaModel(config).to(DEVICE, BF16), report=None)
    tokens, results = torch.randint(32, (1, 48), device=DEVICE), []
    for recipe in (CURRENT, recipes.Float8CurrentScaling()):
        with te.autocast(recipe=recipe):
            out = model(tokens, use_cache=False).last_hidden_state
        weight = model.layers[0].self_attn.q_proj.weight
        results.append([out, *torch.autograd.grad(out, weight, out.detach().cos())])
    assert 0.01 < relative_error(*(each[0] for each in results)) < 0.2
    assert results[0][1].isfinite().all() and results[0][1].any()
