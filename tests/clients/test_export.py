"""`te.save_quantized`, read back by transformers and compressed-tensors on the CPU."""

import copy
import json
import pathlib
from unittest import mock

import pytest
import torch

import transformer_engine.pytorch as te
from support import families, relative_error
from transformer_engine.common import recipe as recipes
from transformer_engine.kernels.cast import codec

transformers = pytest.importorskip("transformers")
compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
safetensors = pytest.importorskip("safetensors.torch")

#: The relative error of a weight in each scheme, from the bits that its elements have.
ERRORS = dict(fp8=0.03, fp8_block=0.03, mxfp8=0.03, nvfp4=0.11)
RECIPES = [
    ("fp8", recipes.DelayedScaling(margin=1)),
    ("fp8", recipes.Float8CurrentScaling()),
    ("fp8_block", recipes.Float8BlockScaling()),
    ("mxfp8", recipes.MXFP8BlockScaling()),
    ("nvfp4", recipes.NVFP4BlockScaling()),
]
each_recipe = pytest.mark.parametrize(
    ("scheme", "recipe"), RECIPES, ids=[type(recipe).__name__ for _, recipe in RECIPES]
)
TOKENS = torch.arange(3, 35).view(2, 16)
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"
#: Each part of a joint GEMM starts a tile.
ALIGNED = dict(head_dim=64, num_attention_heads=2, intermediate_size=128)


def tiny(family="llama", dtype=torch.float32, **changes):
    if family in ("qwen3_moe", "deepseek_v3"):
        changes["moe_intermediate_size"] = 32
    changes = {"intermediate_size": 32, **changes} if family == "mixtral" else changes
    layers = {} if family in ("gpt2", "gpt_oss") else dict(num_hidden_layers=1)
    return families.plain(family, dtype, **layers, **changes).cpu()


def save(model, folder, *args, **options):
    return te.save_quantized(model, folder, *args, **{"report": None, "progress": False, **options})


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: each for file in files for name, each in safetensors.load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def load(folder):
    """The reader's model, after a call, which makes it decode its weights."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    assert model(TOKENS).logits.isfinite().all()
    return model


def decoded(folder):
    """Each quantized layer's weight by its name in the file, from compressed-tensors alone."""
    found, groups, weights = tensors(folder), [*config_of(folder)["config_groups"].values()], {}
    for layer in (key.removesuffix(".weight_scale") for key in found if key.endswith("t_scale")):
        group = quantization.QuantizationScheme(**groups[-1 if ".experts." in layer else 0])
        own = {k.removeprefix(f"{layer}."): v for k, v in found.items() if f"{layer}.weight" in k}
        reader = compressors.BaseCompressor.get_value_from_registry(group.format)
        weights[layer] = reader.decompress(own, group)["weight"].float()
    return weights


def assert_same_weights(served, model, tolerance):
    """Quantized weights are near the model's, and all others equal them."""
    theirs = served.state_dict()
    for name, wanted in model.state_dict().items():
        assert relative_error(theirs[name].float(), wanted.float()) < tolerance, name
        if "proj" not in name:
            assert torch.equal(theirs[name], wanted.to(theirs[name].dtype)), name


def train(model, steps=2):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)
    for _ in range(steps):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def casts_of(work):
    """The values of each row that `work` encodes, by the row's bytes."""
    rows = {}

    def record(fill):
        return lambda out, *args: (fill(out, *args), operands.append(out))

    operands = []
    spies = {name: record(getattr(codec, name)) for name in ("fill_scaled", "fill_blocks")}
    with mock.patch.multiple(codec, **spies), torch.no_grad():
        work()
    for operand in operands:
        for row, values in zip(operand.data.view(torch.uint8).numpy(), codec.decode(operand)):
            rows[row.tobytes()] = values
    return rows


def assert_bytes_are_among(folder, seen):
    found, weights = tensors(folder), decoded(folder)
    assert len(weights) >= 7
    for layer, weight in weights.items():
        data = found.get(f"{layer}.weight_packed", found.get(f"{layer}.weight"))
        rows = [seen.get(row.tobytes()) for row in data.view(torch.uint8).numpy()]
        assert all(row is not None for row in rows), layer
        # The reader decodes NVFP4 in BF16.
        rtol = 2**-7 if data.dtype == torch.uint8 else 1e-6
        torch.testing.assert_close(weight, torch.stack(rows), rtol=rtol, atol=0)


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_reader_loads_each_scheme(family, scheme, tmp_path):
    dtype = torch.float32 if family == "llama" else torch.bfloat16
    # Each token visits all experts, so that no rounding changes the router's choice.
    model = tiny(family, dtype, hidden_size=128, intermediate_size=128, num_experts_per_tok=4)
    done = save(model, tmp_path, scheme)
    served = load(tmp_path)
    assert_same_weights(served, model, ERRORS[scheme])
    # The errors of some six GEMMs in a row add up, from weights and from activations.
    assert relative_error(served(TOKENS).logits.float(), model(TOKENS).logits.float()) < (
        4 * ERRORS[scheme]
    )
    assert done.quantized[Q] == scheme and done.weights_only == ["nvfp4"] * (scheme == "nvfp4")
    found = tensors(tmp_path)
    assert done.size == sum(each.nbytes for each in found.values())
    assert {
        each.itemsize for k, each in found.items() if k.endswith(("proj.weight", "w1.weight"))
    } <= {1}


@pytest.mark.parametrize(
    ("family", "ignored"),
    [
        ("mixtral", ["mlp.gate", "block_sparse_moe.gate"]),
        ("qwen3_moe", ["mlp.gate"]),
        ("qwen2_moe", ["mlp.gate", "mlp.shared_expert_gate"]),
        ("gpt_oss", ["mlp.router", "mlp.experts"]),
    ],
)
def test_the_config_lists_what_stays_in_high_precision(family, ignored, tmp_path):
    sizes = dict(num_experts=4, moe_intermediate_size=16, shared_expert_intermediate_size=16)
    model = tiny(family, **sizes if family == "qwen2_moe" else {})
    save(model, tmp_path, filter=lambda name, layer: not name.endswith("o_proj"))
    ignore = config_of(tmp_path)["ignore"]
    assert {"lm_head", *(f"model.layers.0.{n}" for n in ("self_attn.o_proj", *ignored))} <= {
        *ignore
    }
    for key, tensor in tensors(tmp_path).items():
        if key.endswith(".weight") and tensor.dim() == 2 and "embed" not in key:
            assert (tensor.itemsize > 1) == (key.removesuffix(".weight") in ignore), key
    assert_same_weights(load(tmp_path), model, ERRORS["fp8"])


def test_layers_that_were_not_converted_or_do_not_fit_are_left(tmp_path):
    model = tiny("mixtral", torch.bfloat16, head_dim=6)
    refused = lambda name, layer: "experts" not in name  # noqa: E731
    te.convert(model, refused, recipe=recipes.NVFP4BlockScaling(), report=None)
    left = save(model, tmp_path).left
    assert "not converted" in left["model.layers.0.mlp.experts"]
    assert "16 divides" in left["model.layers.0.self_attn.o_proj"]
    experts = load(tmp_path).model.layers[0].mlp.experts
    assert torch.equal(experts.down_proj, model.model.layers[0].mlp.experts.down_proj)


@each_recipe
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.filterwarnings("ignore:transformers misreads")
def test_the_default_is_the_bytes_that_the_model_computes_with(family, scheme, recipe, tmp_path):
    model = te.convert(tiny(family, **ALIGNED), recipe=recipe, report=None)
    train(model)
    assert set(save(model, tmp_path, expert_scheme=scheme).quantized.values()) == {scheme}
    assert_bytes_are_among(tmp_path, casts_of(lambda: model(TOKENS)))


def test_a_model_that_ran_under_autocast_has_that_recipe(tmp_path):
    model = te.convert(tiny(), report=None)
    region = lambda: te.autocast(recipe=recipes.DelayedScaling(margin=2))  # noqa: E731
    with region():
        model(TOKENS)
    save(model, tmp_path)
    with region():
        assert_bytes_are_among(tmp_path, casts_of(lambda: model(TOKENS)))


@each_recipe
@pytest.mark.parametrize("is_stored", [False, True])
def test_frozen_weights_keep_their_bytes(scheme, recipe, is_stored, tmp_path):
    model = tiny(**ALIGNED).requires_grad_(False)
    options = dict(recipe=recipe, quantize_frozen=is_stored, report=None)
    seen = casts_of(lambda: [te.convert(model, **options)(TOKENS), model(TOKENS)])
    assert save(model, tmp_path).quantized[Q] == scheme
    assert_bytes_are_among(tmp_path, seen)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_joint_gemm_whose_tiles_cross_layers_keeps_its_values(is_stored, tmp_path):
    plain = tiny().requires_grad_(False)
    recipe = recipes.Float8BlockScaling()
    model = te.convert(copy.deepcopy(plain), recipe=recipe, quantize_frozen=is_stored, report=None)
    save(model, tmp_path)
    mlp, quantizer = plain.model.layers[0].mlp, te.Float8BlockQuantizer
    quantizer = quantizer(te.DType.kFloat8E4M3, rowwise=True, columnwise=False)
    joint = quantizer(torch.cat((mlp.gate_proj.weight, mlp.up_proj.weight))).dequantize()
    assert relative_error(decoded(tmp_path)[UP], joint[96:]) < 1e-5


def test_experts_in_fp8_keep_the_values_of_mxfp8_training(tmp_path):
    model = te.convert(tiny("qwen3_moe"), recipe=recipes.MXFP8BlockScaling(), report=None)
    save(model, tmp_path / "fp8")
    with pytest.warns(UserWarning, match="misreads or refuses experts in mxfp8"):
        save(model, tmp_path / "mx", expert_scheme="mxfp8")
    own = decoded(tmp_path / "mx")
    for name, weight in decoded(tmp_path / "fp8").items():
        assert relative_error(weight, own[name]) < 1e-5, name


def test_layers_that_servers_join_share_their_nvfp4_scale(tmp_path):
    save(tiny(), tmp_path, "nvfp4")
    scales = {k.split(".")[-2]: v.item() for k, v in tensors(tmp_path).items() if "global" in k}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] != scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"]


@pytest.mark.parametrize("scheme", ERRORS)
def test_odd_tiles_zeros_and_outliers(scheme, tmp_path):
    model = tiny(hidden_size=320, intermediate_size=192, head_dim=16)
    with torch.no_grad():
        (weight := model.get_submodule(UP).weight)[:128, 128:256] = 0
        model.get_submodule(Q).weight[0, 0] = 449
        model.model.layers[0].mlp.down_proj.weight.zero_()
    save(model, tmp_path, scheme)
    found, served = tensors(tmp_path), load(tmp_path)
    shapes = dict(fp8=(192, 1), fp8_block=(2, 3), mxfp8=(192, 10), nvfp4=(192, 20))
    assert found[f"{UP}.weight_scale"].shape == shapes[scheme]
    assert all(each.float().isfinite().all() for each in found.values())
    theirs = served.get_submodule(UP).weight.float()
    assert not theirs[:128, 128:256].any() and relative_error(theirs, weight) < ERRORS[scheme]
    assert not served.model.layers[0].mlp.down_proj.weight.any()
    assert served.get_submodule(Q).weight[0, 0].item() == pytest.approx(449, rel=2**-4)


@pytest.mark.parametrize("growth", [1.05, 8])
def test_weights_that_outgrew_their_delayed_scale_are_clamped_or_rescaled(growth, tmp_path):
    model = te.convert(tiny(), recipe=recipes.DelayedScaling(), report=None)
    train(model, 1)
    weights = [model.get_submodule(each).weight for each in (UP, UP.replace("up", "gate"))]
    for weight in weights:
        weight.data.mul_(growth)
    save(model, tmp_path)
    assert relative_error(decoded(tmp_path)[UP], weights[0]) < ERRORS["fp8"]


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    options = dict(r=4, target_modules="all-linear", init_lora_weights=False) | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", dict(modules_to_save=["lm_head"])),
        ("llama", dict(target_modules=["embed_tokens", "q_proj"])),
        ("qwen3_moe", dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_is_merged_into_the_file_and_not_into_the_model(family, options, tmp_path):
    model = adapted(tiny(family, tie_word_embeddings=family == "llama"), **options)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(2)
    wanted = copy.deepcopy(model).eval()
    te.convert(model, recipe=recipes.Float8CurrentScaling(), report=None)
    before = copy.deepcopy(model.state_dict())
    save(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if type(head := wanted.lm_head) is torch.nn.Linear:  # or the merge would change it too
        head.weight = copy.deepcopy(head.weight)
    served = load(tmp_path)
    assert_same_weights(served, wanted.merge_and_unload(), ERRORS["fp8"])
    with pytest.raises(AssertionError):
        assert_same_weights(served, tiny(family), ERRORS["fp8"])


@pytest.mark.parametrize(("scheme", "recipe"), RECIPES[1:], ids=list(ERRORS))
def test_a_small_adapter_survives_a_merge_into_stored_weights(scheme, recipe, tmp_path):
    model = adapted(tiny(intermediate_size=512), lora_alpha=0.2, target_modules=["up_proj"])
    te.convert(model, recipe=recipe, quantize_frozen=True, report=None)
    state = torch.get_rng_state()
    save(model, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    layer = model.get_base_model().get_submodule(UP)
    delta, change = (
        layer.get_delta_weight("default"),
        decoded(tmp_path)[UP] - layer.weight.dequantize(),
    )
    assert abs((change * delta).sum() / delta.square().sum() - 1) < 0.15


@pytest.mark.parametrize(("option", "name"), [("use_dora", "Dora"), ("lora_bias", "lora_bias")])
def test_other_adapters_are_refused_by_name(option, name, tmp_path):
    model = adapted(tiny(attention_bias=True), target_modules=["q_proj"], **{option: True})
    with pytest.raises(NotImplementedError, match=f"q_proj.*{name}.*merge_and_unload"):
        save(model, tmp_path)


def test_shards_ties_wrappers_and_progress(tmp_path, capsys):
    model = te.convert(tiny(tie_word_embeddings=True), include_head=True, report=None)
    te.save_quantized(torch.nn.DataParallel(model).cpu(), tmp_path, max_shard_size=12_000)
    printed = capsys.readouterr()
    assert "Exporting: 100%" in printed.err and "the output head" in printed.out
    files = [safetensors.load_file(each) for each in tmp_path.glob("*.safetensors")]
    assert len(files) > 2 and "lm_head.weight" not in tensors(tmp_path)
    assert all(len(f) == 1 or sum(t.nbytes for t in f.values()) <= 12_000 for f in files)
    served = load(tmp_path)
    assert served.lm_head.weight is served.model.embed_tokens.weight
    assert served.config.architectures == ["LlamaForCausalLM"]
    assert not hasattr(model.config, "quantization_config")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_overwritten_unasked(tmp_path):
    model = tiny()
    save(model, tmp_path, max_shard_size=20_000)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(model, tmp_path, "nvfp4")
    with pytest.raises(NotADirectoryError):
        save(model, tmp_path / "notes.txt", overwrite=True)
    assert contents(tmp_path) == before
    save(model, tmp_path, "nvfp4", overwrite=True)
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert config_of(tmp_path)["format"] == "nvfp4-pack-quantized"
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="PEFT adapter"):
        save(model, tmp_path, overwrite=True)


def test_a_failure_leaves_the_folder_as_it_was(tmp_path):
    model, rename = tiny(), pathlib.Path.rename
    save(model, tmp_path / "old")
    before = contents(tmp_path)

    def interrupted(source, target):
        if source.parent.name == "new" and source.name == "config.json":  # the very last step
            assert not target.exists()
            raise KeyboardInterrupt
        return rename(source, target)

    for folder in (tmp_path / "old", tmp_path / "new" / "nested"):
        with (
            mock.patch.object(pathlib.Path, "rename", interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            save(model, folder, "mxfp8", overwrite=True, max_shard_size=20_000)
        broken = copy.deepcopy(model)
        broken.get_submodule(UP).weight.data[3, 3] = torch.inf
        with pytest.raises(ValueError, match=f"inf or a NaN in {UP}"):
            save(broken, folder, overwrite=True, max_shard_size=1)
        assert contents(tmp_path) == before


def _changed(**attributes):
    model = tiny()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (tiny, dict(scheme="int4"), ValueError, "scheme must be.*nvfp4.*int4"),
        (tiny, dict(expert_scheme=None), ValueError, "expert_scheme must be"),
        (tiny, dict(overwrite="no"), TypeError, "overwrite"),
        (tiny, dict(max_shard_size="2GB"), TypeError, "max_shard_size"),
        (lambda: torch.nn.Linear(4, 4), {}, TypeError, "a model of transformers, got Linear"),
        (lambda: tiny("gpt2"), {}, ValueError, "(?s)nothing to quantize.*Conv1D"),
        (lambda: tiny().to("meta"), {}, NotImplementedError, "meta device"),
        (lambda: _changed(value=torch.nn.Linear(64, 1)), {}, ValueError, "not describe value"),
        (lambda: _changed(lm_head=torch.nn.Linear(64, 3)), {}, ValueError, "config says"),
        (lambda: tiny("llama4_text", intermediate_size_mlp=8), {}, NotImplementedError, "Llama 4"),
        (
            lambda: te.convert(
                tiny(), recipe=recipes.Float8BlockScaling(w_block_scaling_dim=1), report=None
            ),
            {}, ValueError, "pass scheme=",
        ),
    ],
)  # fmt: skip
def test_bad_input(make, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        save(make(), tmp_path / "out", **options)
    assert not contents(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ERRORS)
def test_a_model_on_a_gpu_is_read_as_from_the_cpu(scheme, tmp_path):
    model = tiny(dtype=torch.bfloat16)
    save(model, tmp_path / "cpu", scheme=scheme)
    save(model.cuda(), tmp_path / "gpu", scheme=scheme)
    torch.testing.assert_close(decoded(tmp_path / "gpu"), decoded(tmp_path / "cpu"))
