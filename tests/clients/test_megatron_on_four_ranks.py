"""Megatron-Core on four gloo ranks against one process, with the bytes that the ranks exchange."""

import functools
import pathlib
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from support import DEVICE
from support.megatron import (
    ATTENTION,
    HIDDEN,
    LAYER_WEIGHTS,
    MLP,
    megatron,
    quiet,
    run_on_ranks,
    with_fsdp,
    with_graphs,
)
from support.ranks import Traffic

pytestmark = [quiet, pytest.mark.skipif(DEVICE == "cuda", reason="the ranks run on the CPU")]
BYTES, BF16, FP32 = torch.uint8, torch.bfloat16, torch.float32
MICROBATCHES = 4  # in a step, over all ranks
SHARDED = dict(distributed=True, fp8_param=True)


class Model(NamedTuple):
    recipe: str
    layers: int = 1
    experts: int | None = None


class Layout(NamedTuple):
    model: Model
    sizes: dict  # data parallelism takes the ranks that are left
    settings: dict  # those that one process does without
    traffic: dict  # the mean rank's bytes in a step, as microbatches x calls x elements x size
    resumes: bool = False


# In a microbatch, a tensor-parallel layer gathers the hidden states six times, each in FP8: twice
# forward, and backward twice for the input and twice for the gradient. It scatters four sums.
# Megatron's embedding and head add three gathers in BF16, and two scatters.
LAYOUTS = {
    "tensor and pipeline": Layout(
        Model("delayed", layers=2),
        dict(tensor_model_parallel_size=2, pipeline_model_parallel_size=2),
        with_graphs(),
        {
            ("gather", BYTES): 4 * 6 * HIDDEN,
            ("gather", BF16): 4 * 3 * HIDDEN * 2 // 2,
            ("scatter", BF16): 4 * (4 + 1) * HIDDEN // 2 * 2,
            ("send", BF16): 4 * HIDDEN // 2 * 2,
        },
        resumes=True,
    ),
    # Rings of three sends take the place of the forward pass's two gathers and two scatters.
    "tensor with overlap": Layout(
        Model("delayed"),
        dict(tensor_model_parallel_size=4),
        dict(tp_comm_overlap=True),
        {
            ("gather", BYTES): 4 * 4 * HIDDEN,
            ("gather", BF16): 4 * 3 * HIDDEN * 2,
            ("scatter", BF16): 4 * (2 + 2) * HIDDEN // 4 * 2,
            ("send", BYTES): 4 * 2 * 3 * HIDDEN // 4,
            ("send", BF16): 4 * 2 * 3 * HIDDEN // 4 * 2,
        },
    ),
    "tensor and data": Layout(
        Model("tensorwise"),
        dict(tensor_model_parallel_size=2),
        SHARDED,
        {
            ("gather", BYTES): 2 * 6 * HIDDEN + LAYER_WEIGHTS // 2,
            ("scatter", BF16): 2 * (4 + 2) * HIDDEN // 2 * 2,
        },
        resumes=True,
    ),
    # Half the keys and values go to the other rank in each pass, and their gradients go round.
    "context and data": Layout(
        Model("tensorwise"),
        dict(context_parallel_size=2),
        {},
        {("send", BF16): 2 * 2 * HIDDEN * 2, ("send", FP32): 2 * 2 * HIDDEN * 4},
    ),
    # Each token goes to two experts and back, in each pass. Megatron gathers all the weights
    # after each of its two optimizers, the experts' and the others'.
    "expert and data": Layout(
        Model("blockwise", experts=4),
        dict(expert_model_parallel_size=2),
        SHARDED,
        {("alltoall", BF16): 4 * 2 * HIDDEN * 2, ("gather", BYTES): 2 * (ATTENTION + 2 * MLP)},
    ),
}
if find_spec("einops"):  # each pass gathers the weights
    LAYOUTS["fsdp"] = Layout(
        Model("tensorwise"), {}, SHARDED, {("gather", BYTES): 2 * LAYER_WEIGHTS}
    )


def _trainer(example, model, kind=None, **settings):
    state = example.parallel_state
    rank, replicas = state.get_data_parallel_rank(), state.get_data_parallel_world_size()

    class Trainer(kind or example.Trainer):
        def forward(self, indices, module):
            """Replicas share out the microbatches that one process takes in turn."""
            with mock.patch.object(state, "get_data_parallel_rank", lambda: 0):
                batch = example.batch_at(next(indices) * replicas + rank)
            return module(**batch), example.loss_of

    settings.update(num_layers=model.layers, num_attention_heads=4)
    return Trainer(model.recipe, model.experts, microbatches=MICROBATCHES // replicas, **settings)


def _step(trainer, step):
    """The loss, and the norm of the gradient, whose scale Adam would hide."""
    results, original = [], trainer.optimizer.step
    with mock.patch.object(trainer.optimizer, "step", lambda: results.extend(original())):
        return [trainer.step(step), float(results[1])]


def _folder(root, name):
    (folder := pathlib.Path(root, name)).mkdir(exist_ok=True)
    return str(folder)


def _train(example, name, root):
    layout = LAYOUTS[name]
    kind = with_fsdp(example) if name == "fsdp" else None
    start = functools.partial(_trainer, example, layout.model, kind, **layout.settings)
    trainer = start()
    if layout.sizes:  # otherwise the seed gives it one process's weights
        trainer.load_model(_folder(root, repr(layout.model)))
    steps = _step(trainer, 0)
    if "cuda_graph_impl" in layout.settings:
        trainer.capture()
    with Traffic() as traffic:
        steps += _step(trainer, 1)
    if layout.resumes:
        trainer.save(folder := _folder(root, name))
        (resumed := start()).load(folder)
        assert _step(resumed, 2) == _step(trainer, 2), name
        for ours, theirs in zip(
            resumed.model.parameters(), trainer.model.parameters(), strict=True
        ):
            assert torch.equal(ours.float(), theirs.float()), name
    return steps, traffic.bytes


def _in_each_layout(root):
    results = {}
    for name, layout in LAYOUTS.items():
        with megatron(**layout.sizes) as example:
            results[name] = _train(example, name, root)
    return results


def test_each_layout_trains_as_one_process_does(tmp_path):
    expected = {}
    with megatron() as example:
        for model in dict.fromkeys(layout.model for layout in LAYOUTS.values()):
            trainer = _trainer(example, model)
            trainer.save(_folder(tmp_path, repr(model)))
            expected[model] = _step(trainer, 0) + _step(trainer, 1)
    ranks = run_on_ranks(4, _in_each_layout, tmp_path)
    for name, layout in LAYOUTS.items():
        steps, counts = zip(*(rank[name] for rank in ranks))
        assert [*steps] == [pytest.approx(expected[layout.model], rel=0.01)] * 4, name
        traffic = {key: sum(count[key] for count in counts) / 4 for key in layout.traffic}
        assert traffic == layout.traffic, name
