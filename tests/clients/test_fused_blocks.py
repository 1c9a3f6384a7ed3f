"""A fused block through its life: changes to its parts, copies, moves, checkpoints and sharding."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.families import (
    SLOW_IMPORTS,
    assert_close,
    assert_one_chain,
    batch,
    blocks_of,
    converted,
    plain,
    results,
)
from support.modules import under
from support.ranks import run_ranks
from support.sharding import assert_converted_gathers_fp8, some
from support.steps import assert_same

transformers = pytest.importorskip("transformers")
BF16 = torch.bfloat16


def report_of(model, **options):
    reports = []
    te.convert(model, report=reports.append, **options)
    return reports[0]


def test_parameters_keep_their_names_identity_ties_and_flags():
    model = plain(tie_word_embeddings=True)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    twin = copy.deepcopy(model)

    def listed():
        named = model.named_parameters(remove_duplicate=False)
        return [(name, id(p), p.shape, p.requires_grad) for name, p in named]

    before = listed()
    te.convert(model, report=None)
    assert listed() == before
    assert_close(results(model, batch()), results(twin, batch()), 1e-4)


def test_the_report():
    report = report_of(plain())
    assert report.share == pytest.approx(2 * 30720 / (2 * 30720 + 64 * 64))
    lines = str(report).splitlines()
    assert " ".join(lines[0].split()) == "fused model.layers.* x 2 each block is one chain"
    assert lines[-1].startswith("94% of the GEMM work") and len(lines) <= 4


def _doubled(module, args, output):
    return 2 * output


def _hook(block):
    block.mlp.up_proj.register_forward_hook(_doubled)


def _norm_hook(block):
    block.input_layernorm.register_forward_pre_hook(lambda _, args: args[0].flip(-1))


def _backward_hook(block):
    block.mlp.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))


def _new_forward(block):
    block.mlp.forward = torch.tanh


def _other_activation(block):
    block.mlp.act_fn = nn.Tanh()


def _other_layer(block):
    torch.manual_seed(1)
    block.self_attn.k_proj = nn.Linear(64, 32).to(DEVICE)


def _parametrization(block):
    nn.utils.parametrize.register_parametrization(block.self_attn.v_proj, "weight", nn.Tanh())


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "change",
    [_hook, _norm_hook, _backward_hook, _new_forward, _other_activation, _other_layer,
     _parametrization],
)  # fmt: skip
def test_a_changed_part_takes_effect(change, when):
    model, twin = plain("mistral"), plain("mistral")
    if when == "after":
        results(te.convert(twin, report=None), batch())
    for each in (model, twin):
        change(each.model.layers[0])
    if when == "before":
        assert "model.layers.1" in report_of(twin).fused
    for kind in ("full", "padded", "packed"):
        call = batch(kind=kind)
        assert_close(results(twin, call), results(model, call), 1e-4)


def test_a_block_says_why_it_is_not_fused_until_the_hook_goes():
    model = plain(dtype=BF16)
    hook = model.model.layers[1].mlp.register_forward_hook(_doubled)
    assert report_of(model).unfused == {"model.layers.1": "mlp has a hook"}
    results(model, batch())
    assert blocks_of(model)[1] == ["LlamaDecoderLayer, not fused, because mlp has a hook"]
    hook.remove()
    results(model, batch())
    assert_one_chain(model)


def test_settings_that_change_take_effect():
    model = plain("mistral")
    twin = converted(model)
    results(twin, batch())
    for each in (model, twin):
        each.config.sliding_window = 3
        each.model.layers[0].self_attn.scaling = 0.7
        each.model.layers[1].input_layernorm.variance_epsilon = 0.5
        each.model.layers[1].self_attn.q_proj.weight.data = torch.eye(64, device=DEVICE)
    assert_close(results(twin, batch()), results(model, batch()), 1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_final_norm_is_ours_unless_the_dtypes_differ(family):
    model, x = plain(family), torch.randn(5, 64, device=DEVICE)
    twin = converted(model)
    for each in (x, x.bfloat16(), x.double()):
        found, expected = twin.model.norm(each), model.model.norm(each)
        assert found.dtype == expected.dtype and relative_error(found, expected) < 1e-6
    assert te.explain(twin, report=None).modules["model.norm"][1] == "RMSNorm"


def test_a_subclass_keeps_its_own_code():
    class Halved(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) / 2

    model = plain()
    model.model.layers[0].__class__ = Halved
    twin, call = copy.deepcopy(model), batch(kind="padded")
    assert "the subclass Halved" in report_of(twin).unfused["model.layers.0"]
    assert_close(results(twin, call), results(model, call), 1e-4)


def test_a_changed_transformers_is_noticed():
    model, call = plain(), batch()
    twin = copy.deepcopy(model)
    with mock.patch("transformers.models.llama.modeling_llama.rotate_half", torch.neg):
        report = report_of(twin)
        assert not report.fused and "gives another result" in report.unfused["model.layers.0"]
        assert_close(results(twin, call), results(model, call), 1e-4)


def test_a_filtered_layer_stays_in_high_precision():
    report = report_of(plain(), filter=lambda name, _: name != "model.layers.0.mlp.up_proj")
    assert report.unfused == {"model.layers.0": "mlp.up_proj is not converted"}


def test_a_mask_of_the_users_own():
    model = plain()
    seen = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    ids, mask = batch()["input_ids"], seen.to(DEVICE)
    found, expected = (each(ids, mask).logits for each in (converted(model), model))
    assert relative_error(found, expected) < 1e-4


def test_no_dense_mask_is_made():
    model, sizes = converted(plain("mistral", BF16)), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(kwargs["attention_mask"].numel()), with_kwargs=True
    )
    for kind in ("padded", "packed"):
        results(model, batch(kind=kind))
        assert_one_chain(model)
    assert sizes == [0, 0]


def trained(model, seeds):
    for seed in seeds:
        with under("delayed"):
            found = results(model, batch(seed=seed))
    return found


def reloaded(model):
    fresh, file = converted(plain(dtype=BF16)), io.BytesIO()
    trained(fresh, [7])
    torch.save(model.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), reloaded]
)
def test_a_copy_goes_on_with_the_same_scales(twin_of):
    model = converted(plain(dtype=BF16))
    trained(model, [0, 1])
    twin = twin_of(model)
    assert_same(trained(twin, [2, 3]), trained(model, [2, 3]))
    assert_one_chain(twin)


def test_scales_from_separate_layers_load_and_clip_nothing():
    """As in a checkpoint of a model whose blocks were not fused."""
    apart = plain(dtype=BF16)
    for block in apart.model.layers:
        block.self_attn.k_proj.weight.data *= 4
        block.mlp.register_forward_hook(lambda *_: None)
    trained(te.convert(apart, report=None), [0])
    fused = converted(plain(dtype=BF16))
    fused.load_state_dict(apart.state_dict())
    with under("delayed"):
        fused(**batch())
        own, joint = (
            [model.model.layers[0].get_submodule(f"self_attn.{n}_proj").fp8_meta for n in "qkv"]
            for model in (apart, fused)
        )
        own, joint = (torch.stack([m["scaling_fwd"].scale for m in each]) for each in (own, joint))
        assert own[1, 1] < own[0, 1] / 2 and (joint == own.amin(0)).all()
    assert_one_chain(fused)


def test_save_pretrained_writes_each_part_of_a_joint_weight(tmp_path):
    model = plain("qwen2")
    converted(model).save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).to(DEVICE).state_dict(), model.state_dict())


def test_a_move_keeps_the_blocks_fused_and_their_weights_together():
    model = converted(plain("qwen2").cpu()).to(DEVICE, BF16)
    assert_same(results(model, batch()), results(converted(plain("qwen2", BF16)), batch()))
    mlp = model.model.layers[0].mlp
    assert mlp.up_proj.weight.data_ptr() - mlp.gate_proj.weight.data_ptr() == 2 * 96 * 64


def test_a_model_on_the_meta_device_is_filled_later():
    model = plain()
    with torch.device("meta"):
        empty = type(model)(model.config)
    assert len(report_of(empty).fused) == 2
    empty.load_state_dict(copy.deepcopy(model.state_dict()), strict=False, assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    assert_close(results(empty, batch()), results(model, batch()), 1e-4)


def _data_parallel():
    calls = [batch(kind="packed", seed=rank) for rank in range(2)]
    for recipe in (None, "current"):
        with under(recipe):
            each = [results(converted(plain("qwen2")), call) for call in calls]
        for shards in (False, True):
            model = wrapped = converted(plain("qwen2"))
            if shards:
                for part in (*model.model.layers, model):
                    fully_shard(part)
            else:
                wrapped = DistributedDataParallel(model)
            for _ in range(2):
                model.zero_grad()
                with under(recipe):
                    loss = wrapped(**calls[dist.get_rank()]).loss
                loss.backward()
            assert_one_chain(model)
            for name, parameter in model.named_parameters():
                grad = parameter.grad.full_tensor() if shards else parameter.grad
                assert relative_error(grad, (each[0][name] + each[1][name]) / 2) < 1e-4, name
    for case in some([("delayed", False), ("block", False), ("delayed", True)], 0):
        assert_converted_gathers_fp8("llama", *case)


def test_ddp_and_fsdp2():
    run_ranks(2, _data_parallel, imports=SLOW_IMPORTS)
