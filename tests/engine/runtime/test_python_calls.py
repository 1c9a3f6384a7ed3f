"""A warm step makes few Python calls, so a lost fast path shows with no timing.

A layer's step makes over a thousand when it is not replayed.
"""

import contextlib
import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import transformer_engine
from support import DEVICE, simulate
from support.configurations import CONFIGURATIONS, Training
from support.modules import build, data, emulation_is_expected, step
from support.ranks import run_ranks

pytest.importorskip("triton")
pytestmark = [
    emulation_is_expected,
    pytest.mark.skipif(DEVICE == "cuda", reason="it sends CPU tensors to a pretend GPU"),
]
PACKAGE = str(Path(transformer_engine.__file__).parent)
WIDTH, WARM_UP = 256, (64, 64, 64, 64, 80, 96)
#: The most calls in a step whose length has come before. A new length may add `NEW_LENGTH`.
CAPS = {
    **dict.fromkeys(CONFIGURATIONS, 65),
    **dict.fromkeys(("accumulate", "delayed_main_grad"), 80),
    "alibi": 95,
    **dict.fromkeys(("quantized", "hook_on_attention"), 110),
    **dict.fromkeys(("hook_on_core", "hook_on_projection", "hook_on_mlp"), 125),
    **dict.fromkeys(("operations", "operations_dropout", "decoder", "hook_on_qk_norm"), 130),
    **dict.fromkeys(("checkpoint", "reentrant_checkpoint"), 135),
    "checkpointed_attention": 160,
    **dict.fromkeys(("attention", "attention_dropout", "linear", "mlp", "experts"), 50),
}
NEW_LENGTH = 15


@contextlib.contextmanager
def counted(calls):
    """Note each call of a function of ours, but for the launcher's stand-ins for a GPU."""

    def note(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith((PACKAGE, "<launch trace>"))
        is_function = code.co_name != "<listcomp>"  # Python inlines these from 3.12 on
        if event == "call" and is_ours and is_function and "launcher" not in code.co_filename:
            calls.append(code.co_name)

    gc.disable()  # or other tests' modules may go now, and be counted
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


def measure(run):
    """The calls of `run(length, around)` at a length that is new, and then at the same again."""
    new, old = [], []
    gc.collect()
    with simulate.host_only():
        for length in WARM_UP:
            run(length, contextlib.nullcontext)
        run(112, lambda: counted(new))
        run(112, lambda: counted(old))
    return len(new), len(old)


def assert_within(cap, run):
    new, old = measure(run)
    assert old <= cap and new <= cap + NEW_LENGTH, (old, new)


@pytest.mark.parametrize("recipe", [None, "delayed"])
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_each_configuration(name, recipe):
    assert_within(CAPS[name], Training(name, recipe, WIDTH).step)


@pytest.mark.parametrize("recipe", ["current", "block", "mxfp8", "nvfp4"])
def test_other_recipes(recipe):
    assert_within(CAPS["layer"], Training("layer", recipe, WIDTH).step)


@pytest.mark.parametrize(("name", "cap"), [("layer", 140), ("accumulate", 270)])
def test_under_torch_compile(name, cap):
    torch.compiler.reset()
    training = Training(name, "delayed", WIDTH)
    training.called = torch.compile(training.model, backend="aot_eager", fullgraph=True)
    assert_within(cap, training.step)


def _tensor_parallel(sequence):
    options = dict(set_parallel_mode=True, tp_group=dist.group.WORLD, sequence_parallel=sequence)
    model = build("layer", WIDTH, **options)

    def run(length, around):
        inputs = data(shape=(length, 2, WIDTH))
        with around():
            step(model, "delayed", *inputs)

    assert_within(130, run)


@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallelism(sequence):
    run_ranks(2, _tensor_parallel, sequence)
