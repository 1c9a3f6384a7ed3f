"""FSDP2 that gathers FP8 gives the bits of FSDP2 that gathers BF16, and moves half the bytes."""

import contextlib
import functools
import os
import warnings
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import transformer_engine.pytorch as te
from support import simulate
from support.modules import build, under
from support.ranks import run_ranks
from support.sharding import BF16, TRIES_ALL, sharded, some, traffic
from support.steps import assert_same, state_of
from transformer_engine.common.recipe import Float8BlockScaling
from transformer_engine.pytorch.optimizers import FusedAdam

FP8 = "delayed", "current", "block"


def _linears(*widths):
    torch.manual_seed(0)
    model = nn.Sequential(*(te.Linear(*pair, bias=False) for pair in pairwise(widths)))
    for weight in model.parameters():  # so that every shard and every tile has another amax
        weight.detach().mul_(torch.logspace(-1, 1, len(weight))[:, None])
    return model


_even = functools.partial(_linears, 32, 64, 32)
#: Tiles lie across shards, rows are left over, and one of four ranks holds none of the 3.
_uneven = functools.partial(_linears, 32, 301, 3, 32)


def _layers():
    """q, k and v are three parameters of one GEMM."""
    return nn.Sequential(build("layer", params_dtype=torch.float32), _even())


def _input(seed):
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    return torch.randn(4, 2, 32, generator=generator).requires_grad_()


def _pass(model, recipe, seed=0):
    x = _input(seed)
    with contextlib.nullcontext() if recipe == "inside" else under(recipe):
        y = model(x)
    y.float().square().mean().backward()
    return y.detach(), x.grad


def _local(tensors):
    return [t.to_local().clone() if hasattr(t, "to_local") else t for t in tensors]


def _train(model, recipe, optimizer=FusedAdam, steps=2, microbatches=1):
    optimizer, results = optimizer(model.parameters(), lr=0.01), []
    for step in range(steps):
        for each in range(microbatches):
            model.set_requires_gradient_sync(each == microbatches - 1)
            results += _pass(model, recipe, step * microbatches + each)
        results += _local(state_of(model))
        optimizer.step()
        optimizer.zero_grad()
    return results


def _compare(make, run, gathers_again=False, **options):
    """Run both ways. Returns the traffic with FP8, and that without."""
    results, seen = [], []
    for is_fp8 in (True, False):
        model = sharded(make(), **dict(mp_policy=BF16) | options)
        if is_fp8:
            assert te.enable_fp8_all_gather(model) is model
        with traffic() as counts, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results.append(run(model))
        again = [each for each in caught if "gathered again" in str(each.message)]
        assert bool(again) == (gathers_again and is_fp8), [str(each.message) for each in again]
        seen.append(counts)
    assert_same(*results)
    return seen


def _halves(ours, theirs):
    assert ours["gathers"] and [2 * each for each in ours["gathers"]] == theirs["gathers"]


def _training():
    size = dist.get_world_size()
    for recipe in FP8:
        for reshards in some((True, False), recipe == "current"):
            train = functools.partial(_train, recipe=recipe)
            ours, theirs = _compare(_uneven, train, reshard_after_forward=reshards)
            _halves(ours, theirs)
            padded = [
                -(-rows // size) * size * cols for rows, cols in ((301, 32), (3, 301), (32, 3))
            ]
            assert ours["gathers"] == (padded + padded[::-1] * reshards) * 2
            assert len(ours["casts"]) == 3 * 2
            # Each weight has four floats for its amaxes, a flag, and any delayed scale.
            assert len(ours["reductions"]) == len(theirs["reductions"]) + 2
            assert ours["reductions"][0] == 3 * 4 * (5 + (recipe == "delayed"))


def _hybrid():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    _halves(*_compare(_uneven, functools.partial(_train, recipe="block"), mesh=mesh))


def _joined_parts():
    for recipe in some(FP8, 2):
        ours, theirs = _compare(_layers, functools.partial(_train, recipe=recipe))
        weights = sum(p.numel() for p in _layers().parameters() if p.dim() == 2)
        assert sum(theirs["gathers"]) - sum(ours["gathers"]) == 2 * 2 * weights


class _Mixture(te.MoE):
    def forward(self, x):
        return super().forward(x).output


def _mixture():
    """Three experts, so one rank holds fewer, or none."""
    torch.manual_seed(0)
    return nn.Sequential(_Mixture(32, 72, 3, 2, shared_ffn_hidden_size=16))


def _grouped(**options):
    return nn.Sequential(build("grouped", params_dtype=torch.float32, **options))


def _experts():
    stacked = functools.partial(_grouped, single_grouped_weight=True)
    cases = (_mixture, (4 * 72 + 16) * 3 * 32), (_grouped, 4096), (stacked, 4096)
    for place, (make, weights) in enumerate(cases):
        for recipe in some(FP8, (place + 1) % 3):
            ours, theirs = _compare(make, functools.partial(_train, recipe=recipe))
            assert sum(theirs["gathers"]) - sum(ours["gathers"]) == 2 * 2 * weights

    def in_high_precision(model):
        with te.inspect(model, report=None):
            results = _pass(model, "current")
        return [*results, *_pass(model, None), *_pass(model, "mxfp8"), *_local(state_of(model))]

    ours, theirs = _compare(_mixture, in_high_precision)
    assert ours == theirs


def _accumulation():
    for recipe in some(FP8, 0, 1):
        train = functools.partial(_train, recipe=recipe, microbatches=3)
        ours, theirs = _compare(_even, train)
        _halves(ours, theirs)
        # A delayed scale meets the new weights in a step's first microbatch, and may then move.
        assert len(ours["casts"]) in (range(6, 9) if recipe == "delayed" else [2 * 2])

        def keeping(model, train=train):
            model.set_reshard_after_backward(False)
            return train(model, steps=1)

        ours, _ = _compare(_even, keeping, reshard_after_forward=False)
        assert len(ours["gathers"]) == (4 if recipe == "delayed" else 2)


def _optimizers():
    def by_hand(model):
        results = [*_pass(model, "current")]
        for weight in model.parameters():
            weight.data -= 10 * weight.grad
        results += _pass(model, "current")
        if dist.get_rank() == 1:  # no version counter sees this, and no other rank
            model[0].weight.to_local().data.mul_(3)
        return [*results, *_pass(model, "current")]

    _halves(*_compare(_even, by_hand))
    for option in some(("fused", "foreach"), 0):
        optimizer = functools.partial(torch.optim.AdamW, **{option: True})
        _halves(*_compare(_even, functools.partial(_train, recipe="block", optimizer=optimizer)))


def _changing_recipes():
    def run(model):
        results = []
        for recipe in some(("delayed", None, "block", "mxfp8", "current", "nvfp4"), 0, 1, 2):
            results += _train(model, recipe, steps=1)
            for mode, own in ((torch.no_grad, recipe), (torch.no_grad, None)):
                with mode(), under(own):
                    results.append(model(_input(5)))
        return results

    for reshards in some((True, False), 1):
        _compare(_even, run, reshard_after_forward=reshards)
    by_rows = Float8BlockScaling(w_block_scaling_dim=1, x_block_scaling_dim=2)

    def in_high_precision(model):
        with te.autocast(recipe=by_rows):
            results = [model(_input(0))]
        results[0].sum().backward()
        return [*results, *_pass(model, None), *_pass(model, "mxfp8")]

    ours, theirs = _compare(_even, in_high_precision)
    assert ours == theirs


def _two_forward_passes():
    def run(model, recipes):
        results = [*_train(model, recipes[0], steps=1)]
        xs, ys = [_input(seed) for seed in range(2)], []
        for x, recipe in zip(xs, recipes):
            with under(recipe):
                ys.append(model(x))
        for y in ys:
            y.float().square().sum().backward()
        return [*results, *ys, *(x.grad for x in xs), *_train(model, recipes[0])]

    for recipes in some((("delayed",) * 2, ("current", None), (None, "block")), 0):
        ours, theirs = _compare(_even, functools.partial(run, recipes=recipes))
        assert (ours["gathers"][-1] < theirs["gathers"][-1]) == (recipes[0] is not None)


class _Meddler(nn.Module):
    """One layer runs outside the autocast, and one has its weight read."""

    def __init__(self):
        super().__init__()
        self.plain, self.read, self.usual = _linears(32, 32, 32, 32)

    def forward(self, x):
        with te.autocast(enabled=False):
            x = self.plain(x)
        return self.usual(self.read(x) + x @ self.read.weight.t())


class _Twice(nn.Sequential):
    def forward(self, x):
        for _ in range(2):
            with under("delayed"):
                x = super().forward(x)
        return x


def _other_readers():
    train = functools.partial(_train, recipe="delayed")
    ours, _ = _compare(lambda: nn.Sequential(_Meddler()), train, gathers_again=True)
    assert ours["gathers"][-2:] == [32 * 32 * (2 + 2 + 1)] * 2
    for reshards in some((True, False), 1):
        run = functools.partial(_train, recipe="inside")
        _compare(lambda: _Twice(*_even()), run, not reshards, reshard_after_forward=reshards)


def _recompute():
    def make(reentrant):
        model = _even()
        for layer in model:
            layer.forward = functools.partial(te.checkpoint, layer.forward, use_reentrant=reentrant)
        return model

    for reentrant in some((True, False), 1):
        train = functools.partial(_train, recipe="delayed")
        _halves(*_compare(functools.partial(make, reentrant), train))


def _overflow():
    def run(model):
        if dist.get_rank() == 0:
            model[1].weight.to_local().detach()[0, 0] = torch.inf
        with torch.no_grad():
            for recipe in FP8:
                with under(recipe):
                    assert not model(_input(0)).isfinite().all()
        return []

    _halves(*_compare(_even, run))


def _state_dicts():
    def run(model):
        model.to_empty(device="cpu")
        for layer in model:
            layer.reset_parameters()
        results, saved = _train(model, "block"), model.state_dict()
        tensors = [saved["1.weight"].to_local(), model[1].weight.to_local()]
        assert all(type(each) is torch.Tensor for each in tensors)
        results += _pass(model, "block")
        saved["1.weight"].to_local().mul_(2)  # as a distributed checkpoint loads
        results += _pass(model, "block")
        model.load_state_dict(
            {k: v * 2 if "weight" in k else v for k, v in saved.items()}, assign=True
        )
        return [*results, *_pass(model, "block")]

    _halves(*_compare(lambda: _uneven().to("meta"), run))


def _left_alone():
    def tied():
        model = nn.Sequential(_linears(32, 32, 32))
        model[0][1].weight = model[0][0].weight
        return model

    train = functools.partial(_train, recipe="current", steps=1)
    for make, options in (
        (tied, {}),
        (_even, dict(shard_placement_fn=lambda _: Shard(1))),
        (_even, dict(reshard_after_forward=2)),
    ):
        ours, theirs = _compare(make, train, **options)
        assert ours == theirs


def _misuse():
    with pytest.raises(ValueError, match="call fully_shard first"):
        te.enable_fp8_all_gather(_even())
    model = fully_shard(_even())
    _pass(model, "current")
    with pytest.raises(RuntimeError, match="before the model's first forward"):
        te.enable_fp8_all_gather(model)


def _replayed():
    """With the Triton kernels, in the interpreter, and from launch traces."""
    os.environ["TRITON_INTERPRET"] = "1"

    def make():
        torch.manual_seed(0)
        return nn.Sequential(te.Linear(32, 32, bias=False, parameters_split=("a", "b")))

    def run(model):
        with simulate.interpreted(), simulate.outcomes() as seen:
            results = _train(model, "delayed", torch.optim.SGD, steps=3)
        assert seen[-2:] == ["replayed"] * 2, seen
        return results

    _halves(*_compare(make, run))


def _compiled():
    def make():
        model = _even()
        model[0].compile(backend="aot_eager")
        return model

    ours, _ = _compare(make, functools.partial(_train, recipe="delayed"), gathers_again=True)
    assert ours["gathers"][-2:] == [64 * 32, 2 * 64 * 32]


def _on_two():
    _training()
    _joined_parts()
    _experts()
    _accumulation()
    _optimizers()
    _changing_recipes()
    _two_forward_passes()
    _other_readers()
    _recompute()
    _state_dicts()
    _misuse()
    _overflow()


def _on_four():
    _training()
    _hybrid()
    _experts()
    _left_alone()


def test_on_two_ranks():
    run_ranks(2, _on_two)


def test_on_four_ranks():
    run_ranks(4, _on_four)


@pytest.mark.skipif(not TRIES_ALL, reason="needs FSDP_TESTS=all")
def test_a_compiled_layer_gets_high_precision():
    run_ranks(2, _compiled)


@pytest.mark.skipif(not TRIES_ALL, reason="needs FSDP_TESTS=all")
def test_with_the_triton_kernels_and_launch_traces():
    pytest.importorskip("triton")
    run_ranks(2, _replayed)
