"""Converted mixtures of experts, against their unconverted twins."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.experts import no_host_sync
from support.families import (
    MIXTURES,
    SLOW_IMPORTS,
    assert_always_replays,
    assert_close,
    batch,
    plain,
    results,
)
from support.modules import ERROR, emulation_is_expected, under
from support.ranks import run_ranks
from support.reference import randn
from support.sharding import assert_converted_gathers_fp8, some
from support.steps import assert_same
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

transformers = pytest.importorskip("transformers")
pytestmark = [emulation_is_expected, pytest.mark.filterwarnings("ignore:`gradient_checkpointing")]
BF16 = torch.bfloat16
NAMES = [f"model.layers.{i}.mlp.experts" for i in range(2)]


def convert(model, **options):
    """A converted copy, and the report."""
    reports = []
    return te.convert(copy.deepcopy(model), report=reports.append, **options), reports[0]


def own_loop(family, dtype=torch.float32, **changes):
    """A model whose experts are transformers' plain loop."""
    model = plain(family, dtype, **changes)
    model.config._experts_implementation = "eager"
    return model


def routed(experts, tokens=40, dtype=BF16):
    choices = torch.rand(tokens, experts.num_experts).topk(2).indices.to(DEVICE)
    return randn(tokens, 64, dtype=dtype), choices, randn(tokens, 2, scale=0.5)


def gradients(experts, x, choices, weights):
    y = experts(x, choices, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return [y, *torch.autograd.grad(y, [x, weights, *experts.parameters()], dy)]


@pytest.mark.parametrize("family", MIXTURES)
def test_the_loss_the_router_and_every_gradient(family):
    model = own_loop(family)
    twin, report = convert(model)
    assert report.experts == NAMES and list(report.left) == ["lm_head"]
    # 5.17's GPT-OSS lets packed documents see each other, so it differs from a fused block.
    differs = family == "gpt_oss" and transformers.__version__.startswith("5.17.")
    assert len(report.fused) == (0 if differs or family == "deepseek_v3" else 2), report.unfused
    assert "layers.*.mlp.experts x 2" in str(report) and 0.8 < report.share < 1
    for kind in ("full", "padded", "packed", "cached"):
        call = batch(family, kind)
        assert_close(results(twin, call), results(model, call), 1e-4)
    if family != "deepseek_v3":  # which has no auxiliary loss
        found, expected = twin(**call), model(**call)
        torch.testing.assert_close(found.aux_loss, expected.aux_loss)
        torch.testing.assert_close(
            found.router_logits, expected.router_logits, rtol=1e-3, atol=1e-4
        )
    lines = te.explain(twin, report=None).modules
    assert "in one fused chain" in lines[NAMES[0]][0] and "not fused, because" not in str(lines)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recipe", [None, "delayed", "current", "block", "mxfp8"])
def test_each_recipe_against_float64(family, recipe, request):
    """GPT-OSS has transposed weights, interleaved gates, biases and a clamp."""
    experts = own_loop(family, BF16).get_submodule(NAMES[0])
    experts.limit = 99.0  # or rounding would switch gradients on and off
    x, choices, weights = routed(experts)
    expected = gradients(copy.deepcopy(experts).double(), x.double(), choices, weights.double())
    if family == "gpt_oss" and recipe in (None, "block"):
        request.getfixturevalue("triton_path")
    with under(recipe):
        found = gradients(te.convert(experts, report=None), x, choices, weights)
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs) < ERROR[recipe]
    assert recipe is None or relative_error(found[0], expected[0]) > 0.02


def test_slots_that_choose_nothing_and_numbers_that_are_no_experts(either_path):
    """Transformers' expert parallelism marks other ranks' experts with the number of its own."""
    own = own_loop("mixtral").get_submodule(NAMES[0])
    experts, _ = convert(own)
    x, choices, weights = routed(own, 6, torch.float32)
    kept = torch.ones_like(weights)
    kept[0] = kept[1, 1] = 0
    expected = gradients(own, x, choices, weights * kept)
    expected[2] = expected[2] * kept
    choices[0], choices[1, 1] = 4, -1
    torch.testing.assert_close(
        gradients(experts, x, choices, weights), expected, rtol=1e-4, atol=1e-4
    )
    choices[3, 1] = 5
    assert experts(x, choices, weights).isnan().any(1).tolist() == [i == 3 for i in range(6)]
    with pytest.raises(ValueError, match=r"\[tokens, top-k\] indices"):
        experts(x, choices[:5], weights[:5])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_nothing_waits_for_the_device(family):
    pytest.importorskip("triton")
    experts, _ = convert(plain(family, BF16).get_submodule(NAMES[0]))
    x, choices, weights = routed(experts)
    with under("current"):
        experts(x, choices, weights).sum().backward()
        with no_host_sync():
            experts(x, choices, weights).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("recipe", [None, "delayed", "block"])
def test_replays_give_the_same_bits(family, recipe):
    def run():
        model, found = convert(plain(family, BF16))[0], []
        for seed, tokens in enumerate((32, 32, 32, 48, 19)):
            with under(recipe):
                found.append(results(model, batch(family, "full", tokens, seed)))
        return found

    assert_always_replays(run)


def test_a_bound_recipe_seeds_the_experts_scales():
    """Gradients this small would flush to zero under a scale of 1."""
    own = own_loop("qwen3_moe").get_submodule(NAMES[0])
    experts, _ = convert(own, recipe=DelayedScaling())
    assert list(experts.state_dict()) == list(own.state_dict())
    for _ in range(2):
        x, choices, weights = routed(own, dtype=torch.float32)
        found, expected = (
            torch.autograd.grad(
                1e-9 * each(x, choices, weights).square().sum(), [x, each.down_proj]
            )
            for each in (experts, own)
        )
        assert all(0.01 < relative_error(*pair) < ERROR["delayed"] for pair in zip(found, expected))
    assert experts._module_state.backward.is_seeded


@pytest.mark.parametrize("recipe", [None, DelayedScaling()], ids=["autocast", "bound"])
def test_copies_and_checkpoints(recipe, tmp_path):
    own, call = plain("qwen3_moe", output_router_logits=False), batch("qwen3_moe")
    model, _ = convert(own, recipe=recipe)
    region = torch.enable_grad if recipe else lambda: under("delayed")
    with region():
        results(model, call)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    if recipe is None:
        others.append(convert(own)[0])
        others[-1].load_state_dict(model.state_dict())
    found = []
    for each in (model, *others):
        with region():
            found.append(results(each, call))
        assert_same(found[-1], found[0])
    model.load_state_dict(own.state_dict())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert_same(loaded.state_dict(), own.state_dict())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_gradient_checkpointing_and_torch_compile_change_no_bit(family):
    torch.compiler.reset()
    models = [convert(plain(family, BF16))[0] for _ in range(3)]
    models[1].gradient_checkpointing_enable({"use_reentrant": False})
    for name in NAMES:
        models[2].get_submodule(name).compile(backend="aot_eager", fullgraph=True)
    for seed in range(2):
        found = []
        for model in models:
            with under("delayed"):
                loss = model(**batch(family, seed=seed)).loss
            loss.backward()
            found.append([p.grad for p in model.parameters()])
            assert_same(found[-1], found[0])


def test_generate_and_the_models_own_attention():
    model, call = own_loop("gpt_oss").eval(), batch("gpt_oss", "padded")
    prompts = {name: call[name][::2] for name in ("input_ids", "attention_mask")}
    options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    model.config.output_router_logits = False
    found, expected = (
        torch.stack(each.generate(**prompts, **options, eos_token_id=None).logits)
        for each in (convert(model)[0], model)
    )
    assert relative_error(found, expected) < 1e-4


def test_a_filter_of_linear_layers_decides_on_experts_too():
    seen = {}

    def wide(name, layer):
        seen[name] = layer.in_features, layer.out_features
        return layer.in_features > 24

    report = convert(plain("gpt_oss"), filter=wide)[1]
    assert seen[f"{NAMES[0]}.gate_up_proj"] == (64, 48) and seen[f"{NAMES[0]}.down_proj"] == (
        24,
        64,
    )
    assert not report.experts and report.left[NAMES[0]] == "refused by the filter"


def test_what_has_no_kernel_keeps_its_own_code():
    report = convert(plain("mixtral", hidden_act="mish"))[1]
    assert "no kernel for the activation Mish" in report.left[NAMES[0]] and report.fused
    assert "clip_qkv" in convert(plain("olmoe", clip_qkv=50.0))[1].unfused["model.layers.0"]

    model, call = own_loop("olmoe"), batch("olmoe")
    twin = convert(model)[0]
    results(twin, call)
    for each in (model, twin):
        each.config.clip_qkv = 0.3
        each.get_submodule(NAMES[0]).act_fn = torch.nn.ReLU()
        each.get_submodule(NAMES[1]).act_fn.register_forward_hook(lambda *args: 2 * args[2])
    assert_close(results(twin, call), results(model, call), 1e-4)
    assert "act_fn has a hook" in te.explain(twin, report=None).modules[NAMES[1]][0]


def test_an_activation_that_is_a_function():
    """As LFM2-MoE's is."""
    own = own_loop("mixtral").get_submodule(NAMES[0])
    del own.act_fn
    own.act_fn, call = torch.nn.functional.silu, routed(own, dtype=torch.float32)
    found = gradients(convert(own)[0], *call)
    torch.testing.assert_close(found, gradients(own, *call), rtol=1e-4, atol=1e-4)
    own.act_fn = torch.tanh
    with pytest.raises(ValueError, match="no kernel for the activation tanh"):
        convert(own)


def test_lora_on_the_experts_parameters():
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    model, call = peft.get_peft_model(own_loop("qwen3_moe"), config), batch("qwen3_moe")
    twin, report = convert(model)
    assert len(report.experts) == 2
    assert_close(results(twin, call), results(model, call), 1e-4)


def _sharded():
    from torch.distributed.fsdp import fully_shard

    whole, model = (convert(plain("qwen3_moe"), recipe=Float8CurrentScaling())[0] for _ in range(2))
    for each in (*model.model.layers, model):
        fully_shard(each)
    found, expected = (results(each, batch("qwen3_moe")) for each in (model, whole))
    found = {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in found.items()}
    assert dist.get_world_size() > 1 and model.get_submodule(NAMES[0]).fp8
    assert_close(found, expected, 1e-5)
    for case in some([("gpt_oss", "block"), ("qwen3_moe", "delayed"), ("qwen3_moe", "current")], 0):
        assert_converted_gathers_fp8(*case)


@pytest.mark.parametrize("ranks", [2, 4])
def test_fsdp2(ranks):
    run_ranks(ranks, _sharded, imports=SLOW_IMPORTS)


def test_a_config_may_give_each_layer_its_top_k():
    model = own_loop("mixtral")
    share = convert(model)[1].share
    vars(model.config)["num_experts_per_tok"] = [model.config.num_experts_per_tok] * 2
    assert convert(model)[1].share == share
