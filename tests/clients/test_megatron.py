"""Unmodified Megatron-Core, through examples/megatron_gpt.py. It runs on the CPU too."""

import contextlib
import os
import pathlib
import runpy
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.cpu_for_cuda import cpu_for_cuda
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:::megatron", "ignore:::torch.distributed", "ignore:.*(Apex|fork|absl)"
)


@contextlib.contextmanager
def _megatron(**sizes):
    core = pytest.importorskip("megatron.core")
    names = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/megatron_gpt.py"))
    # Megatron sets NVTE_* variables, and would compile a dozen small functions of its own.
    with mock.patch.dict(os.environ), torch.compiler.set_stance("force_eager"), cpu_for_cuda():
        core.parallel_state.initialize_model_parallel(**sizes)
        yield types.SimpleNamespace(**names)
        core.parallel_state.destroy_model_parallel()


@pytest.fixture(scope="module")
def example():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with _megatron() as names:
            yield names
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("experts", [None, 4])
@pytest.mark.parametrize("recipe", ["bf16", "delayed", "tensorwise", "blockwise"])
def test_trains_and_resumes(example, recipe, experts, tmp_path):
    trainer = example.Trainer(recipe, experts)
    losses = [trainer.step(step) for step in range(8)]
    assert losses[-1] < 0.75 * losses[0], losses
    kind = te.GroupedLinear if experts else te.LayerNormLinear
    layers = [module for module in trainer.model.modules() if isinstance(module, kind)]
    assert {layer.fp8 for layer in layers} == {recipe != "bf16"}

    trainer.save(str(tmp_path))
    resumed = example.Trainer(recipe, experts)
    resumed.load(str(tmp_path))
    if recipe == "delayed":
        others = [module for module in resumed.model.modules() if isinstance(module, kind)]
        for ours, theirs in zip(layers, others, strict=True):
            for key in ("scaling_fwd", "scaling_bwd"):
                saved, loaded = ours.fp8_meta[key], theirs.fp8_meta[key]
                assert torch.equal(saved.scale, loaded.scale)
                assert torch.equal(saved.amax_history, loaded.amax_history)
    expected = [trainer.step(step) for step in range(8, 11)]
    assert [resumed.step(step) for step in range(8, 11)] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("experts", [None, 4])
def test_bf16_loss_is_that_of_the_local_layers(example, experts):
    trainer = example.Trainer("bf16", experts)
    for step in range(4):  # until the loss depends on the weights
        trainer.step(step)
    ours, local = trainer.model.module, example.build("bf16", experts, local=True)
    weights = dict(ours.named_parameters())
    with torch.no_grad():
        for name, parameter in local.named_parameters():
            parameter.copy_(weights.pop(_fused_name(name, experts)))
        assert not weights
        expected = example.loss_at(local, 4).item()
        assert example.loss_at(ours, 4).item() == pytest.approx(expected, rel=5e-3)


def _fused_name(name, experts):
    name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    if not experts:
        return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    for i in range(experts):
        if f".local_experts.{i}." in name:
            return name.replace(f".local_experts.{i}.", ".") + str(i)
    return name


_FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
_PARTS = dict(recompute_granularity="selective", recompute_modules=["core_attn", "moe_act", "moe"])
_LOSS = dict(cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te")
#: Options that round differently run where that cannot flip an FP8 value or a token's expert.
OPTIONS = {
    "full_recompute": ("tensorwise", 4, _FULL),
    "selective_recompute": ("tensorwise", 4, _PARTS),
    "fp8_parameters": ("tensorwise", 4, dict(fp8_param=True)),
    "rope": ("bf16", None, dict(apply_rope_fusion=True)),
    "loss": ("bf16", None, _LOSS),
    "router": ("bf16", 4, dict(moe_router_fusion=True)),
}


@pytest.mark.parametrize(("recipe", "experts", "settings"), OPTIONS.values(), ids=OPTIONS)
def test_options_leave_the_loss_and_gradients_as_they_are(example, recipe, experts, settings):
    def results(**options):
        trainer = example.Trainer(recipe, experts, **options)
        (loss := example.loss_at(trainer.model, 0)).backward()
        return loss.item(), torch.cat([p.main_grad.flatten() for p in trainer.model.parameters()])

    (loss, gradients), expected = results(**settings), results()
    assert loss == pytest.approx(expected[0], rel=1e-3)
    assert relative_error(gradients, expected[1]) < 0.02


LAYOUTS = {
    "tensor": dict(tensor_model_parallel_size=2),
    "expert": dict(
        tensor_model_parallel_size=2, expert_model_parallel_size=2, expert_tensor_parallel_size=1
    ),
    "context": dict(context_parallel_size=2),
}


def _losses_from(example, folder, layout):
    # Megatron shares out experts' delayed scales in an order that survives only the same layout.
    trainer = example.Trainer("tensorwise" if layout == "expert" else "delayed", 4)
    trainer.load_model(folder)
    return [trainer.step(step) for step in range(3, 6)]


def _sharded_optimizer():
    """Each rank updates half of the master weights, and the ranks gather FP8 bytes."""
    with _megatron() as example:
        for recipe in ("delayed", "tensorwise", "blockwise"):
            trainers = example.Trainer(recipe, None, True, fp8_param=True), example.Trainer(recipe)
            assert any(isinstance(p, te.QuantizedTensor) for p in trainers[0].model.parameters())
            actual, expected = ([trainer.step(step) for step in range(3)] for trainer in trainers)
            assert actual == pytest.approx(expected, rel=0.02), recipe


def _losses_in_each_layout(folder):
    _sharded_optimizer()  # here, as each new rank takes seconds to import Megatron
    losses = {}
    for name, sizes in LAYOUTS.items():
        with _megatron(**sizes) as example:
            losses[name] = _losses_from(example, folder, name)
    return losses


@pytest.mark.skipif(DEVICE == "cuda", reason="the ranks run on the CPU")
def test_two_ranks_carry_on_from_one_in_each_layout(example, tmp_path):
    trainer = example.Trainer("delayed", 4)
    for step in range(3):
        trainer.step(step)
    trainer.save(str(tmp_path))
    actual = run_ranks(2, _losses_in_each_layout, str(tmp_path), timeout=240)[0]
    for name in LAYOUTS:
        expected = _losses_from(example, str(tmp_path), name)
        assert actual[name] == pytest.approx(expected, rel=0.01), name
