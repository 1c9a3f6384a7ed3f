"""Unmodified Megatron-Core on any device, with the names of examples/megatron_gpt.py."""

import contextlib
import functools
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support import DEVICE
from support.cpu_for_cuda import cpu_for_cuda
from support.graphs import TapeRecorder
from support.ranks import run_ranks
from transformer_engine.pytorch import graph
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

quiet = pytest.mark.filterwarnings(
    "ignore:::megatron", "ignore:::torch.distributed", "ignore:.*(Apex|fork|absl|global process)"
)

#: The example's elements: in a microbatch's hidden states, and in a layer's weights.
HIDDEN, ATTENTION, MLP = 64 * 2 * 128, 4 * 128 * 128, 2 * 128 * 256
LAYER_WEIGHTS = ATTENTION + MLP
run_on_ranks = functools.partial(run_ranks, timeout=240, imports=["megatron_gpt"])


def _forget_routers():
    """Megatron keeps their losses and scale in globals, shaped by the first model that ran."""
    moe = importlib.import_module("megatron.core.transformer.moe.moe_utils")
    moe.MoEAuxLossAutoScaler.main_loss_backward_scale = torch.ones(1, device=DEVICE)
    if hasattr(moe, "get_moe_metrics_tracker"):
        moe.get_moe_metrics_tracker().metrics.clear()
    else:
        moe.get_moe_layer_wise_logging_tracker().clear()


@contextlib.contextmanager
def megatron(**sizes):
    """Yields the example. Outside `run_ranks`, this process is the only rank."""
    core = pytest.importorskip("megatron.core")
    example = importlib.import_module("megatron_gpt")
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            backend = "nccl" if DEVICE == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        # Megatron sets NVTE_* variables, and would compile a dozen small functions of its own.
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(cpu_for_cuda())
        if DEVICE == "cpu":
            stack.enter_context(mock.patch.object(graph, "Recorder", TapeRecorder))
        core.parallel_state.initialize_model_parallel(**sizes)
        _forget_routers()
        yield example
        dist.barrier()  # a rank may still be using the groups
        FP8GlobalStateManager.reset()  # or old models' amaxes would be reduced over old groups
        core.parallel_state.destroy_model_parallel()


def is_at_least(*release):
    """Whether the installed Megatron is this release, or a later one."""
    version = importlib.import_module("megatron.core").__version__
    return tuple(map(int, version.split(".")[:2])) >= release


def fuse_wgrads(model):
    """The config's gradient_accumulation_fusion would reach the output layer, which needs Apex."""
    for layer in model.modules():
        if hasattr(layer, "fuse_wgrad_accumulation"):
            layer.fuse_wgrad_accumulation = True


def with_graphs(*scope):
    """Settings for CUDA graphs of these parts of a layer, or of all of it."""
    # Megatron warms its layers up ten times in all, less these.
    return dict(
        cuda_graph_impl="transformer_engine", cuda_graph_scope=[*scope], cuda_graph_warmup_steps=10
    )


def with_fsdp(example):
    """The example's trainer, under Megatron's own FSDP."""
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

    class Trainer(example.Trainer):
        def wrap(self, model, distributed):
            fuse_wgrads(model)
            sharding = example.DistributedDataParallelConfig(
                use_megatron_fsdp=True,
                data_parallel_sharding_strategy="optim_grads_params",
                use_distributed_optimizer=True,
                fp8_param_gather=True,
            )
            return FullyShardedDataParallel(model.config, sharding, model)

    return Trainer
