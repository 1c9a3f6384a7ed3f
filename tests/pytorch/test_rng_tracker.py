"""`CudaRNGStatesTracker`, against generators with the same seeds."""

import pytest
import torch

import transformer_engine.pytorch as te
from support import DEVICE
from support.steps import assert_same


def draw(generator=None):
    return torch.rand(8, device=DEVICE, generator=generator)


@pytest.fixture
def tracker():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 1)
    tracker.add("other", 2)
    return tracker


def test_each_stream_carries_on_and_the_default_stands_still(tracker):
    default, first, other = (torch.Generator(DEVICE).manual_seed(seed) for seed in range(3))
    for _ in range(2):
        with tracker.fork():
            assert_same(draw(), draw(first))
            with tracker.fork("other"):
                assert_same(draw(), draw(other))
        assert_same(draw(), draw(default))


def test_saved_states_repeat_their_numbers(tracker):
    states, drawn = tracker.get_states(), []
    for _ in range(3):
        with tracker.fork("other"):
            drawn.append(draw())
        tracker.set_states(states)
    assert_same(drawn[1:], drawn[:-1])


def test_a_layer_draws_its_weight_from_the_named_stream(tracker):
    layer = te.Linear(
        8, 1, get_rng_state_tracker=lambda: tracker, rng_tracker_name="other",
        init_method=torch.nn.init.uniform_,
    )  # fmt: skip
    assert_same(layer.weight[0], draw(torch.Generator(DEVICE).manual_seed(2)))


def test_bad_input(tracker):
    with pytest.raises(ValueError, match="seed 1 already"):
        tracker.add("new", 1)
    with pytest.raises(ValueError, match="'other' already"):
        tracker.add("other", 3)
    with pytest.raises(KeyError, match="'new' was not added"), tracker.fork("new"):
        pass
