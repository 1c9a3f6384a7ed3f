"""Unmodified Megatron-Core, through examples/megatron_gpt.py. It runs on the CPU too."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.megatron import (
    HIDDEN,
    LAYER_WEIGHTS,
    fuse_wgrads,
    is_at_least,
    megatron,
    quiet,
    run_on_ranks,
    with_fsdp,
    with_graphs,
)
from support.ranks import Traffic

pytestmark = quiet
SWIGLU = dict(gated_linear_unit=True, activation_func=F.silu)
#: Megatron's log of auxiliary losses would keep this length, and be too short for other models.
SMALL = dict(num_layers=1, moe_aux_loss_coeff=0.0)
NVFP4 = dict(fp4="e2m1", fp4_recipe="nvfp4")


@pytest.fixture(scope="module")
def example():
    with megatron() as names:
        yield names


@pytest.fixture
def newest(example):
    if not is_at_least(0, 21):
        pytest.skip("older releases of Megatron lack it")
    return example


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


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel")
@pytest.mark.parametrize("option", ["fp8_dot_product_attention", "fp8_multi_head_attention"])
def test_fp8_attention(example, option, tmp_path):
    trainer, resumed = (example.Trainer("delayed", None, **{option: True}) for _ in range(2))
    losses = [trainer.step(step) for step in range(8)]
    assert losses[-1] < 0.75 * losses[0], losses
    cores = [each for each in trainer.model.modules() if isinstance(each, te.DotProductAttention)]
    assert {each.fp8 for each in cores} == {True}
    trainer.save(str(tmp_path))
    resumed.load(str(tmp_path))
    assert resumed.step(8) == pytest.approx(trainer.step(8), rel=0.01)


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
        expected = local(**example.batch_at(4)).mean().item()
        assert ours(**example.batch_at(4)).mean().item() == pytest.approx(expected, rel=5e-3)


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
    "delayed_recompute": ("delayed", None, _FULL),
    "fp8_parameters": ("tensorwise", 4, dict(fp8_param=True)),
    "rope": ("bf16", None, dict(apply_rope_fusion=True)),
    "loss": ("bf16", None, _LOSS),
    "router": ("bf16", 4, dict(moe_router_fusion=True)),
}


@pytest.mark.parametrize(("recipe", "experts", "settings"), OPTIONS.values(), ids=OPTIONS)
def test_options_leave_the_loss_and_gradients_as_they_are(example, recipe, experts, settings):
    def results(**options):
        trainer = example.Trainer(recipe, experts, **options)
        (loss := trainer.model(**example.batch_at(0)).mean()).backward()
        return loss.item(), torch.cat([p.main_grad.flatten() for p in trainer.model.parameters()])

    (loss, gradients), expected = results(**settings), results()
    assert loss == pytest.approx(expected[0], rel=1e-3)
    assert relative_error(gradients, expected[1]) < 0.02


@pytest.mark.parametrize(
    ("recipe", "experts", "scope"),
    [("delayed", None, ()), ("blockwise", 4, ("attn", "moe_router"))],
)
def test_its_cuda_graphs_train_as_eager_layers_do(example, recipe, experts, scope):
    eager = example.Trainer(recipe, experts, microbatches=2, **SMALL)
    graphed = example.Trainer(recipe, experts, microbatches=2, **SMALL, **with_graphs(*scope))
    for trainer in (eager, graphed):
        fuse_wgrads(trainer.model)
        trainer.step(0)
    graphs, calls = graphed.capture(), []
    attention = graphed.model.module.module.decoder.layers[0].self_attention
    attention.register_forward_hook(lambda *_: calls.append(None))
    assert [graphed.step(step) for step in (1, 2)] == [eager.step(step) for step in (1, 2)]
    assert not calls
    graphs.delete_cuda_graphs()
    assert graphed.step(3) == eager.step(3)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("blockwise", dict(use_transformer_engine_op_fuser=True)),
        ("bf16", dict(moe_single_grouped_weight=True)),
        ("mxfp8", dict(moe_single_grouped_weight=True, fp8_param=True)),
    ],
)
def test_experts_with_counts_on_the_device(newest, recipe, settings):
    def results(**options):
        trainer = newest.Trainer(recipe, 2, **SMALL, **SWIGLU, **options)
        (loss := trainer.model(**newest.batch_at(0)).mean()).backward()
        return loss.item(), torch.cat([p.main_grad.flatten() for p in trainer.model.parameters()])

    (loss, gradients), expected = results(moe_use_grouped_tensor=True, **settings), results()
    assert loss == pytest.approx(expected[0], rel=1e-3)
    assert relative_error(gradients, expected[1]) < 0.05


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("tensorwise", dict(fp8_param=True)),
        ("mxfp8", dict(fp8_param=True)),
        ("bf16", dict(NVFP4, fp4_param=True)),
    ],
)
def test_quantized_parameters_load_one_by_one(newest, recipe, settings, tmp_path):
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    saved, loaded = (newest.Trainer(recipe, num_layers=1, **SWIGLU, **settings) for _ in range(2))
    saved.step(0)
    newest.dist_checkpointing.save(saved._weights(), str(tmp_path))
    streaming = TorchDistLoadShardedStrategy(stream_ckpt_dequant=True)
    state = newest.dist_checkpointing.load(loaded._weights(), str(tmp_path), streaming)
    loaded.model.module.load_state_dict(state)
    assert any(isinstance(p, te.QuantizedTensor) for p in loaded.model.parameters())
    for ours, theirs in zip(loaded.model.parameters(), saved.model.parameters(), strict=True):
        assert torch.equal(ours.float(), theirs.float())


def test_delayed_weight_gradients_reach_main_grad(newest):
    def gradients(delays):
        model = newest.build(
            "tensorwise", 2, **SMALL, overlap_dispatch_backward_with_experts_wgrad=delays
        )
        reduction = newest.DistributedDataParallelConfig(delay_wgrad_compute=delays)
        model = newest.DistributedDataParallel(model.config, reduction, model)
        model(**newest.batch_at(0)).mean().backward()
        return [p.main_grad for p in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False), atol=0, rtol=0)


def test_shared_experts_run_as_operations(newest):
    def loss(**options):
        shared = dict(moe_shared_expert_intermediate_size=128, **SMALL, **SWIGLU)
        model = newest.build("mxfp8", 2, **shared, **options)
        return model(**newest.batch_at(0)).mean().item()

    fused = dict(use_transformer_engine_op_fuser=True, moe_use_grouped_tensor=True)
    # Blocks as wide as the layer leave the gates where they are.
    fused.update(use_grouped_gemm_for_shared_expert=True, moe_shared_expert_glu_interleave_size=128)
    with mock.patch.object(newest, "BATCH", 4):  # it wants a multiple of 256 tokens
        assert loss(**fused) == pytest.approx(loss(), rel=1e-3)


LAYOUTS = {
    "tensor": dict(tensor_model_parallel_size=2),
    "expert": dict(
        tensor_model_parallel_size=2, expert_model_parallel_size=2, expert_tensor_parallel_size=1
    ),
    "context": dict(context_parallel_size=2),
    "pipeline": dict(pipeline_model_parallel_size=2),
}


def _losses_from(example, folder, layout):
    # Megatron shares out experts' delayed scales in an order that survives only the same layout.
    recipe = "tensorwise" if layout == "expert" else "delayed"
    graphs = example.parallel_state.get_pipeline_model_parallel_world_size() > 1
    settings = with_graphs("attn") if graphs else {}
    trainer = example.Trainer(recipe, 4, microbatches=1 + (layout == "pipeline"), **settings)
    trainer.load_model(folder)
    losses = [trainer.step(3)]
    if graphs:
        trainer.capture()
    return [*losses, trainer.step(4), trainer.step(5)]


def _sharded_parameters(example):
    """Each rank updates half of the master weights, and the ranks gather quantized bytes."""

    def losses(kind, recipe, **settings):
        trainer = kind(recipe, num_layers=1, **settings)
        is_quantized = any(isinstance(p, te.QuantizedTensor) for p in trainer.model.parameters())
        assert kind is not plain or is_quantized == ("distributed" in settings)
        trainer.model.ddp_config.fp4_param_gather = "fp4_param" in settings
        losses = [trainer.step(step) for step in range(2)]
        with Traffic() as traffic:
            losses.append(trainer.step(2))
        if recipe in ("delayed", "tensorwise", "blockwise") and dist.get_world_size() > 1:
            gathers = 0 if "distributed" not in settings else 1 if kind is plain else 2
            assert traffic.bytes["gather", torch.uint8] == gathers * LAYER_WEIGHTS, recipe
        return losses

    plain, fsdp = example.Trainer, [with_fsdp(example)] if find_spec("einops") else []
    kinds = dict(delayed=[plain], tensorwise=[plain, *fsdp], blockwise=[plain], mxfp8=fsdp)
    for recipe in filter(kinds.get, kinds):
        expected = pytest.approx(losses(plain, recipe), rel=0.02 if recipe == "delayed" else 2e-3)
        for kind in kinds[recipe]:
            assert losses(kind, recipe, distributed=True, fp8_param=True) == expected, recipe
    if is_at_least(0, 21):
        actual = losses(plain, "bf16", distributed=True, fp4_param=True, **NVFP4)
        assert actual == pytest.approx(losses(plain, "bf16", **NVFP4), rel=2e-3), actual


@pytest.mark.gpu
def test_sharded_parameters_on_one_rank_over_nccl(example):
    _sharded_parameters(example)


def _overlapped_collectives(example):
    """The option behind --tp-comm-overlap. Two ranks sum in the same order with a ring."""
    for recipe, experts, linears in [("delayed", None, 4), ("bf16", 4, 2)]:
        plain, ring = (
            example.Trainer(recipe, experts, tp_comm_overlap=overlaps, **SMALL)
            for overlaps in (False, True)
        )
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as sends:
            expected = [plain.step(step) for step in range(2)]
            assert not sends.called
            with Traffic() as traffic:
                assert [ring.step(step) for step in range(2)] == pytest.approx(expected, rel=1e-4)
        assert sends.call_count == 2 * linears
        # Half the sends are inputs, in the recipe's precision, and half are sums, in BF16.
        sent = sum(size for (kind, _), size in traffic.bytes.items() if kind == "send")
        assert sent == linears * HIDDEN // 2 * ((1 if recipe == "delayed" else 2) + 2)


def _losses_in_each_layout(folder):
    with megatron() as example:
        _sharded_parameters(example)
    losses = {}
    for name, sizes in LAYOUTS.items():
        with megatron(**sizes) as example:
            losses[name] = _losses_from(example, folder, name)
            if name == "tensor":
                _overlapped_collectives(example)
    return losses


@pytest.mark.filterwarnings("ignore:A module's recipe type changed")
@pytest.mark.skipif(DEVICE == "cuda", reason="the ranks run on the CPU")
def test_two_ranks_carry_on_from_one_in_each_layout(example, tmp_path):
    trainer = example.Trainer("delayed", 4)
    for step in range(3):
        trainer.step(step)
    trainer.save(str(tmp_path))
    actual = run_on_ranks(2, _losses_in_each_layout, str(tmp_path))[0]
    for name in LAYOUTS:
        expected = _losses_from(example, str(tmp_path), name)
        assert actual[name] == pytest.approx(expected, rel=0.01), name
