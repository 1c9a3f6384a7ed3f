"""DDP and FSDP2 on gloo ranks against one process, and their distributed checkpoints."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import transformer_engine.pytorch as te
from support import relative_error
from support.modules import ERROR, MODULES, build, under
from support.ranks import run_ranks
from support.steps import RECIPES, assert_same
from transformer_engine.pytorch.optimizers import FusedAdam


def _model(kind="layer"):
    if kind == "converted":
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, bias=False))
        return te.convert(layers, include_head=True, report=None)
    return nn.Sequential(*(build(kind, params_dtype=torch.float32) for _ in range(2)))


def _sharded(model, **options):
    for layer in model:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _backward(model, recipe, seed=0, parts=None):
    """On this rank's quarter or half of a batch, or on the whole of it in `parts` parts."""
    x, dy = torch.randn(2, 6, 4, 32, generator=torch.Generator().manual_seed(seed))
    shares = list(zip(*(t.chunk(parts or dist.get_world_size(), 1) for t in (x, dy))))
    shares = shares if parts else [shares[dist.get_rank()]]
    model.zero_grad()
    with under(recipe):
        loss = sum((model(x) * dy).mean() for x, dy in shares) / len(shares)
    loss.backward()
    return torch.cat([_whole(p.grad).flatten() for p in model.parameters()])


def _scales(model):
    metas = [module.fp8_meta for module in model.modules() if hasattr(module, "fp8_meta")]
    states = [meta[key] for meta in metas for key in ("scaling_fwd", "scaling_bwd")]
    return torch.cat([t.flatten() for state in states for t in (state.scale, state.amax_history)])


def _gradients(kinds):
    """One process that runs each rank's share in turn quantizes just as the ranks do."""
    size = dist.get_world_size()
    for kind in kinds:
        for recipe in (None, *RECIPES) if kind in ("layer", "grouped") else (None, "delayed"):
            models = [DistributedDataParallel(_model(kind)), _sharded(_model(kind))]
            if kind == "layer" and recipe in ("delayed", "current", "block"):
                models.append(te.enable_fp8_all_gather(_sharded(_model(kind))))
            one = _model(kind)
            for seed in range(1 + (recipe == "delayed")):
                actual = [_backward(model, recipe, seed) for model in models]
                expected = _backward(one, recipe, seed, size)
            limit = ERROR[recipe] if recipe in ("delayed", "nvfp4") else 1e-5
            errors = [relative_error(each, expected) for each in actual]
            assert max(errors) < limit, (kind, recipe, errors)
            if recipe == "delayed":
                for model, gradients in zip(models[1:], actual[1:]):
                    assert relative_error(actual[0], gradients) < 1e-5, kind
                    assert_same(_scales(models[0]), _scales(model))


@pytest.mark.parametrize(("ranks", "kinds"), [(2, [*MODULES, "converted"]), (4, ["layer"])])
def test_gradients_are_those_of_one_process(ranks, kinds):
    run_ranks(ranks, _gradients, kinds)


def _from_meta():
    for kind, make in MODULES.items():
        with torch.device("meta"):
            model = _sharded(nn.Sequential(make(32, params_dtype=torch.float32)))
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.detach().fill_(torch.nan)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        one = nn.Sequential(make(32, params_dtype=torch.float32))
        for (name, ours), theirs in zip(model.named_parameters(), one.parameters(), strict=True):
            values = ours.full_tensor()
            if values.dim() == 1:
                assert_same(values, theirs.detach())
            else:
                assert values.std().item() == pytest.approx(theirs.std().item(), rel=0.2), name
            theirs.detach().copy_(values)
        actual = _backward(model, "current")
        assert relative_error(actual, _backward(one, "current", parts=2)) < 1e-5, kind


def test_sharding_from_the_meta_device():
    run_ranks(2, _from_meta)


def _held_bytes(recipe, first):
    """What eight sharded layers hold between the passes, beyond their own shards."""
    model = _sharded(nn.Sequential(*(te.Linear(256, 256) for _ in range(8))))
    saved, x = [], torch.randn(4, 256, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    for layer in model:
        layer.forward = functools.partial(layer.forward, is_first_microbatch=first)
    with hooks, under(recipe):
        y = model(x)
    held = sum(t.untyped_storage().nbytes() for t in saved)
    y.sum().backward()
    assert not any(layer._module_state.cache for layer in model)
    return held


def _nothing_piles_up():
    for recipe in (None, *RECIPES):
        for first in (None, True):
            assert _held_bytes(recipe, first) < 8 * 256 * 256 // 2 + 1, (recipe, first)


def test_no_whole_weight_is_kept_for_backward():
    run_ranks(2, _nothing_piles_up)


def _mixed_precision_and_recompute():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    plain, recomputed = _model(), _model()
    for layer in recomputed:
        layer.forward = functools.partial(te.checkpoint, layer.forward, use_reentrant=False)
    models = [_sharded(model, mp_policy=policy) for model in (plain, recomputed)]
    for seed in range(2):
        grads = [_backward(model, "delayed", seed) for model in models]
    assert_same(*grads)
    assert relative_error(grads[0], _backward(_model(), None, 1, 2)) < 1.5 * ERROR["delayed"]


def test_mixed_precision_and_recompute():
    run_ranks(2, _mixed_precision_and_recompute)


def _train(folder, resume):
    """The state at the checkpoint, and the parameters one step later."""
    with torch.device("meta") if resume else contextlib.nullcontext():
        model = _sharded(nn.Sequential(*(te.convert(nn.Linear(32, 32), report=None), _layer())))
    if resume:
        model.to_empty(device="cpu")
    optimizer = FusedAdam(model.parameters(), lr=1e-2)
    for seed in range(0 if resume else 3):
        _backward(model, "delayed", seed)
        optimizer.step()
    model.zero_grad()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    if resume:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        dcp.save(state, checkpoint_id=folder)

    def values():
        return torch.cat([_whole(p.detach()).flatten() for p in model.parameters()])

    moments = [_whole(t) for p in model.parameters() for t in optimizer.state[p].values()]
    before = values(), _scales(model), [t.clone() for t in moments]
    _backward(model, "delayed", 3)
    optimizer.step()
    return before, values() - before[0]


def _layer():
    return MODULES["layer"](32)


def test_a_checkpoint_of_two_ranks_resumes_on_one_two_and_four(tmp_path):
    state, change = run_ranks(2, _train, str(tmp_path), False)[0]
    for ranks in (1, 2, 4):
        resumed, its_change = run_ranks(ranks, _train, str(tmp_path), True)[-1]
        assert_same(resumed, state)
        assert relative_error(its_change, change) <= (0 if ranks == 2 else ERROR["delayed"])
