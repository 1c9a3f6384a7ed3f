"""FSDP2's FP8 shards on this machine's own device: over NCCL, with CUDA's streams, on a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import transformer_engine.pytorch as te
from support import DEVICE
from support.modules import build, data, under
from support.sharding import BF16, sharded, traffic
from support.steps import RECIPES, assert_same

every_fp8_recipe = pytest.mark.parametrize("recipe", ["delayed", "current", "block"])


@pytest.fixture(autouse=True, scope="module")
def _one_rank():
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def _outputs(model, recipe, update):
    """Those of three steps, with the input's gradient."""
    results = []
    for seed in range(3):
        x, dy = data(seed, (48, 2, 32))
        with under(recipe):
            y = model(x.requires_grad_())
        y.backward(dy)
        update()
        model.zero_grad()
        results += y.detach(), x.grad
    return results


@every_fp8_recipe
def test_fp8_gathers_have_the_bits_of_bf16_ones_after_updates_of_lists(recipe):
    def run(is_fp8):
        kinds = "mlp", "grouped"
        model = nn.Sequential(*(build(kind, params_dtype=torch.float32) for kind in kinds))
        sharded(model, mp_policy=BF16)
        if is_fp8:
            te.enable_fp8_all_gather(model)

        def update():  # with no optimizer, and past the version counters
            weights = [*model.parameters()]
            steps = [weight.grad.to_local().sign() for weight in weights]
            torch._foreach_add_([each.to_local().data for each in weights], steps, alpha=-0.05)

        with traffic() as seen:
            results = _outputs(model, recipe, update)
        assert bool(seen["casts"]) == is_fp8
        return results

    assert_same(run(True), run(False))


@every_fp8_recipe
def test_quantized_parameters_train_as_unsharded_ones(recipe):
    def run(shard):
        torch.manual_seed(0)
        with te.quantized_model_init(recipe=RECIPES[recipe]()):
            model = shard(nn.Sequential(te.Linear(32, 32, bias=False, params_dtype=torch.bfloat16)))
        optimizer = te.optimizers.FusedAdam(model.parameters(), lr=0.01, master_weights=True)
        return _outputs(model, recipe, optimizer.step)

    assert_same(run(sharded), run(lambda model: model))
