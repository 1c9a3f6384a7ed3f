"""Parameters of `quantized_model_init` under FSDP2, against one process that has them whole."""

import functools
import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import transformer_engine.pytorch as te
from support.modules import under
from support.ranks import run_ranks
from support.sharding import sharded, some, traffic, whole
from support.steps import RECIPES, assert_same
from transformer_engine.pytorch.optimizers import FusedAdam

#: Tiles lie across shards, rows are left over, and one of four ranks holds none of the 3.
SHAPES = (301, 32), (3, 301), (32, 3)
_adam = functools.partial(FusedAdam, lr=0.01, master_weights=True)


def _model(recipe, **options):
    torch.manual_seed(0)

    def uneven(weight):
        return weight.copy_(torch.randn(weight.shape) * torch.logspace(-2, 0, len(weight))[:, None])

    options = dict(bias=False, params_dtype=torch.bfloat16, init_method=uneven) | options
    with te.quantized_model_init(recipe=RECIPES[recipe]()):
        return nn.Sequential(*(te.Linear(cols, rows, **options) for rows, cols in SHAPES))


def _step(model, optimizer, recipe, seed):
    """Every rank has the same batch, so the mean of their gradients is one process's."""
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(seed)).bfloat16()
    with under(recipe):
        y = model(x.requires_grad_())
    y.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return y.detach(), x.grad


def _held(model):
    """The bytes of this rank's shards, if they hold nothing else."""
    shards = [p._local_tensor for p in model.parameters()]
    assert all(isinstance(each, te.QuantizedTensor) for each in shards)
    assert all(each._rows.written is None for each in shards)
    return sum(each._rows.codes.nbytes for each in shards)


def _training():
    size, policy = dist.get_world_size(), torch.distributed.fsdp.MixedPrecisionPolicy
    padded = [-(-rows // size) * size * cols for rows, cols in SHAPES]
    cases = ("delayed", True), ("current", False), ("block", True)
    for recipe, reshards in cases:
        options = dict(reshard_after_forward=reshards, mp_policy=policy(None, torch.float32))
        model, one = sharded(_model(recipe), **options), _model(recipe)
        own = sum(p._local_tensor.numel() for p in model.parameters())
        assert _held(model) == own
        assert_same([*map(whole, model.parameters())], [p.dequantize() for p in one.parameters()])
        optimizers = _adam(model.parameters()), _adam(one.parameters())
        for seed, name in enumerate((recipe, recipe, None, recipe)):
            with traffic() as seen:
                actual = _step(model, optimizers[0], name, seed)
            assert_same(actual, _step(one, optimizers[1], name, seed))
            assert seen["gathers"] == padded + padded[::-1] * reshards
            assert len(seen["casts"]) == (3 if seed else 0)
            assert name or len(seen["reductions"]) == 1
        for casts in (3, 0):
            with torch.no_grad(), traffic() as seen:
                model(torch.ones(1, 32, dtype=torch.bfloat16))
            for unit in model:
                unit.reshard()
            assert len(seen["casts"]) == casts and _held(model) == own


def _other_optimizers():
    """With no master weights, a step's one write is encoded as one process encodes it."""
    for options in some((dict(foreach=False), dict(foreach=True)), 1):
        models = sharded(_model("block")), _model("block")
        results = []
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), 0.5, **options)
            results.append([_step(model, optimizer, "block", seed) for seed in range(2)])
        assert_same(*results)


def _resuming(folder, recipe, evaluates):
    def start(device):
        model = sharded(_model(recipe, device=device))
        if device == "meta":
            model.to_empty(device="cpu")
            for layer in model:
                layer.weight.detach().fill_(1)
        return model, _adam(model.parameters())

    model, optimizer = start("cpu")
    _step(model, optimizer, recipe, 0)
    if evaluates:  # the checkpoint then has FP8's values, and master weights that round to them
        with torch.no_grad():
            model(torch.ones(1, 32, dtype=torch.bfloat16))
    weights, moments = get_state_dict(model, optimizer)
    assert type(weights["0.weight"].to_local()) is torch.Tensor
    dcp.save(dict(weights=weights, moments=moments), checkpoint_id=folder)
    expected = [_step(model, optimizer, recipe, seed) for seed in (1, 2)]

    model, optimizer = start("meta")
    weights, moments = get_state_dict(model, optimizer)
    dcp.load(dict(weights=weights, moments=moments), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert_same([_step(model, optimizer, recipe, seed) for seed in (1, 2)], expected)

    zeros = {name: each * 0 if "weight" in name else each for name, each in weights.items()}
    model.load_state_dict(zeros)
    _step(model, optimizer, recipe, 3)
    assert whole(model[0].weight).abs().max() < 0.02  # the master weights have followed

    torch.save(local := model[0].weight._local_tensor, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), local.dequantize())


def _formats_with_two_copies():
    model = sharded(_model("mxfp8"))
    assert all(type(p._local_tensor) is torch.Tensor for p in model.parameters())


def _on_two(folder):
    _training()
    _other_optimizers()
    for recipe, evaluates in some((("block", False), ("current", True)), 1):
        _resuming(f"{folder}/{recipe}", recipe, evaluates)
    _formats_with_two_copies()


def test_on_two_ranks(tmp_path):
    run_ranks(2, _on_two, str(tmp_path))


def test_on_four_ranks():
    run_ranks(4, _training)
