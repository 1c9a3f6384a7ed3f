import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support.ranks import run_ranks
from transformer_engine.common import recipe
from transformer_engine.pytorch.tensor.utils import cast_master_weights_to_fp8, replace_raw_data

RECIPES = recipe.DelayedScaling(), recipe.Float8BlockScaling(), recipe.MXFP8BlockScaling()


def _layers(used):
    with te.quantized_model_init(recipe=used):
        sizes = (16, 8), (150, 300), (32, 130)
        return [te.Linear(*each, params_dtype=torch.bfloat16, device="cpu") for each in sizes]


def _sharded_step():
    """As a distributed optimizer: one buffer, of which each rank updates a half."""
    for used in RECIPES:
        layers, twins = _layers(used), _layers(used)
        weights = [layer.weight for layer in layers]
        sizes = [weight.numel() for weight in weights]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8)
        before = [weight.dequantize() for weight in weights]
        for weight, room in zip(weights, buffer.split(sizes)):
            replace_raw_data(weight, room.view(weight.shape))
        assert all(map(torch.equal, weights, before))

        masters = torch.randn(len(buffer)) * torch.logspace(-2, 2, len(buffer))
        half = len(buffer) // 2
        low, start, shards, offsets = dist.get_rank() * half, 0, [], []
        for size in sizes:
            first, last = max(low, start), min(low + half, start + size)
            shards.append(masters[first:last] if first < last else None)
            offsets.append(first - start if first < last else None)
            start += size
        cast_master_weights_to_fp8(weights, shards, offsets, dist.group.WORLD)
        dist.all_gather_into_tensor(buffer, buffer[low : low + half].clone())

        for layer, twin, master in zip(layers, twins, masters.split(sizes)):
            twin.weight.data.copy_(master.view(twin.weight.shape))
            assert torch.equal(layer.weight.float(), twin.weight.float())
            x = torch.randn(5, layer.in_features, dtype=torch.bfloat16, requires_grad=True)
            with te.autocast(recipe=used):
                ys = layer(x), twin(x)
            assert torch.equal(*ys)
            assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))
        with pytest.raises(NotImplementedError, match="cast_master_weights_to_fp8"):
            weights[0].detach().view(-1)[:4].zero_()

    weight, target = _layers(RECIPES[0])[0].weight, torch.zeros(64, dtype=torch.uint8)
    master = torch.full((64,), 1.0 + dist.get_rank())
    cast_master_weights_to_fp8([weight], [master], [64 * dist.get_rank()], None, [target])
    return (target.view(torch.float8_e4m3fn).float() * weight._scale_inv).mean().item()


def _data_parallel_start():
    torch.manual_seed(dist.get_rank())
    with te.quantized_model_init():
        layer = te.Linear(16, 8, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.randn(4, 16)).sum().backward()
    return layer.weight.tolist(), layer.weight.grad.tolist()


def test_shards_give_the_bytes_of_the_whole():
    assert run_ranks(2, _sharded_step) == pytest.approx([1, 2])


def test_data_parallel_ranks_agree():
    first, second = run_ranks(2, _data_parallel_start)
    assert first == second


def test_bad_input():
    weight = _layers(RECIPES[0])[0].weight
    with pytest.raises(ValueError, match="128 contiguous"):
        replace_raw_data(weight, torch.empty(5, dtype=torch.uint8))
    with pytest.raises(ValueError, match="start_offset 100"):
        cast_master_weights_to_fp8([weight], [torch.ones(64)], [100], None)
    with pytest.raises(TypeError, match="model_weights"):
        cast_master_weights_to_fp8([torch.ones(4)], [None], [None], None)
