"""Train Megatron-Core's GPT from its Transformer Engine layer spec, then save and resume it.

    pip install megatron-core==0.16.1
    torchrun --standalone --nproc-per-node 1 examples/megatron_gpt.py --recipe blockwise --experts 4

Megatron-Core needs a GPU. The data is made up: each token follows from the one before it.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import get_batch_on_this_cp_rank

RECIPES = ("bf16", "delayed", "tensorwise", "blockwise")
VOCABULARY, LENGTH, BATCH = 64, 64, 2


def build(
    recipe: str, experts: int | None = None, local: bool = False, **settings: object
) -> Float16Module:
    """The model. With `local`, it has Megatron's own layers in place of Transformer Engine's."""
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    tensor_parallel = parallel_state.get_tensor_model_parallel_world_size()
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=2,
        ffn_hidden_size=256,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        tensor_model_parallel_size=tensor_parallel,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
        sequence_parallel=tensor_parallel > 1 and not local,
        fp8=None if recipe == "bf16" else "hybrid",
        fp8_recipe="delayed" if recipe == "bf16" else recipe,
        fp8_amax_history_len=16,
        fp8_amax_compute_algo="max",
        num_moe_experts=experts,
        moe_ffn_hidden_size=experts and 256,
        moe_token_dispatcher_type="alltoall",
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=0.01,
        moe_grouped_gemm=bool(experts) and not local,
        moe_permute_fusion=not local,
        **settings,
    )
    if local:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(experts)
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(experts, bool(experts))
    model = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope")
    return Float16Module(config, model.cuda())


def loss_at(model: torch.nn.Module, step: int) -> torch.Tensor:
    """The mean loss on this rank's batch for `step`."""
    seed = step * 1024 + parallel_state.get_data_parallel_rank()
    first = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(seed))
    tokens = ((first + 7 * torch.arange(LENGTH + 1)) % VOCABULARY).cuda()
    positions = torch.arange(LENGTH).expand(BATCH, -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    batch = dict(input_ids=tokens[:, :-1], position_ids=positions, labels=tokens[:, 1:].clone())
    return model(**get_batch_on_this_cp_rank(batch), attention_mask=future).mean()


class Trainer:
    """A model in Megatron's data-parallel wrapper, with its optimizer, sharded if `distributed`."""

    def __init__(
        self, recipe: str, experts: int | None = None, distributed: bool = False, **settings: object
    ) -> None:
        model = build(recipe, experts, **settings)
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed,
            fp8_param_gather=distributed and model.config.fp8_param,
        )
        self.model = DistributedDataParallel(model.config, reduction, model)
        adam = OptimizerConfig(
            lr=2e-3, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=distributed
        )
        self.optimizer = get_megatron_optimizer(adam, [self.model])

    def step(self, step: int) -> float:
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.model.module.set_is_first_microbatch()
        loss = loss_at(self.model, step)
        loss.backward()
        finalize_model_grads([self.model])
        self.optimizer.step()
        dist.all_reduce(total := loss.detach().clone())
        return total.item() / dist.get_world_size()

    def _weights(self) -> dict:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return self.model.module.sharded_state_dict(metadata={"dp_cp_group": group})

    def _state(self, is_loading: bool) -> dict:
        model = self._weights()
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model, is_loading)}

    def save(self, folder: str) -> None:
        dist_checkpointing.save(self._state(False), folder)

    def load(self, folder: str) -> None:
        state = dist_checkpointing.load(self._state(True), folder)
        self.model.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def load_model(self, folder: str) -> None:
        """Load the weights and scales alone, which suit any layout of the ranks."""
        state = dist_checkpointing.load({"model": self._weights()}, folder)
        self.model.module.load_state_dict(state["model"])
        self.optimizer.reload_model_params()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", choices=RECIPES, default="delayed")
    parser.add_argument("--experts", type=int, help="by default, the model is dense")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--context-parallel", type=int, default=1)
    parser.add_argument("--expert-parallel", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20, help="before the checkpoint, and after")
    parser.add_argument("--checkpoint", help="an empty folder that every rank can reach")
    options = parser.parse_args()

    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        parser.error("start it with torchrun, on a machine with a GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(
        options.tensor_parallel,
        context_parallel_size=options.context_parallel,
        expert_model_parallel_size=options.expert_parallel,
        expert_tensor_parallel_size=1,
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = [options.checkpoint or temporary]
        os.makedirs(folder[0], exist_ok=True)
        dist.broadcast_object_list(folder)
        trainer = Trainer(options.recipe, options.experts)
        for step in range(2 * options.steps):
            if step == options.steps:
                trainer.save(folder[0])
                trainer = Trainer(options.recipe, options.experts)
                trainer.load(folder[0])
            loss = trainer.step(step)
            if dist.get_rank() == 0:
                print(f"step {step:3d}  loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
