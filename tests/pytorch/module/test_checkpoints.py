import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.modules import build, data, emulation_is_expected, every_module, every_recipe, step
from support.reference import randn, randomized
from support.steps import assert_same, state_of

pytestmark = [emulation_is_expected, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def trained(kind, recipe):
    module = build(kind)
    for seed in range(3):
        step(module, recipe, *data(seed, scale=3.0 - seed))
    return module


def through_safetensors(module, fresh, _):
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    return fresh


def through_torch_load(module, fresh, _):
    torch.save(module.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    return fresh


def through_distributed_checkpoint(module, fresh, folder):
    dcp.save(module.state_dict(), checkpoint_id=folder)
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder)
    fresh.load_state_dict(state)
    return fresh


def through_deepcopy(module, *_):
    return copy.deepcopy(module)


def through_pickle(module, *_):
    return pickle.loads(pickle.dumps(module))


def assert_resumes(kind, recipe, way, folder):
    module = trained(kind, recipe)
    resumed = way(module, randomized(build(kind)), folder)
    for seed in (3, 4):
        assert_same(step(resumed, recipe, *data(seed)), step(module, recipe, *data(seed)))
    assert_same(state_of(resumed), state_of(module))


@every_recipe
@every_module
def test_resumes_under_every_recipe(kind, recipe):
    assert_resumes(kind, recipe, through_torch_load, None)


@pytest.mark.parametrize(
    "way", [through_safetensors, through_distributed_checkpoint, through_deepcopy, through_pickle]
)
@every_module
def test_resumes_by_every_way(kind, way, tmp_path):
    assert_resumes(kind, "delayed", way, tmp_path)


@every_module
def test_loading_takes_a_module_back(kind):
    for source in (build(kind), trained(kind, "delayed")):
        module = trained(kind, "delayed")
        step(module, "delayed", *data(scale=50.0))
        module.load_state_dict(source.state_dict())
        assert_same(step(module, "delayed", *data()), step(source, "delayed", *data()))


@pytest.mark.parametrize(
    ("ours", "theirs", "sizes"),
    [(te.Linear, nn.Linear, (32, 48)), (te.LayerNorm, nn.LayerNorm, (32,))],
)
def test_a_foreign_state_dict_loads_strictly(ours, theirs, sizes):
    module, source, x = ours(*sizes), randomized(theirs(*sizes).to(DEVICE)), randn(32, 32)
    module.load_state_dict(source.state_dict())
    assert relative_error(module(x), source(x)) < 1e-6
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        module.load_state_dict({"bias": source.bias})


@every_module
def test_a_state_dict_needs_no_extra_state(kind):
    module, source = randomized(build(kind)), build(kind)
    module.load_state_dict(dict(source.named_parameters()))
    assert_same(step(module, None, *data()), step(source, None, *data()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state[:200],
        lambda state: state.flip(0),
        lambda _: torch.tensor(list(pickle.dumps(print)), dtype=torch.uint8),
    ],
    ids=["cut", "reversed", "foreign"],
)
@every_module
def test_a_damaged_extra_state_is_refused_by_key(kind, damage):
    module, state = trained(kind, "delayed"), trained(kind, "delayed").state_dict()
    key = [key for key in state if key.endswith("_extra_state") and len(state[key])][-1]
    before = state_of(module)
    with pytest.raises(ValueError, match=key):
        module.load_state_dict({**state, key: damage(state[key])})
    assert_same(state_of(module), before)
