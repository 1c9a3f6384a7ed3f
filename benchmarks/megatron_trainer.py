"""The speed benchmark's Megatron-Core workloads: its whole GPT, on this library's layers."""

import atexit
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import num_microbatches_calculator, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from workloads import DEVICE, MEGATRON_RECIPES, Trainer, Workload


def join_a_group_of_one() -> None:
    if not dist.is_initialized():
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()


def config_of(w: Workload, recipe: str | None, mode: str) -> TransformerConfig:
    """With every fusion that needs no other package."""
    fp8 = dict(
        fp8="hybrid", fp8_recipe=recipe, fp8_amax_history_len=1024, fp8_amax_compute_algo="max"
    )
    mixture = dict(
        num_moe_experts=w.experts, moe_ffn_hidden_size=w.ffn, moe_router_topk=w.top_k,
        moe_token_dispatcher_type="alltoall", moe_grouped_gemm=True, moe_permute_fusion=True,
        moe_router_fusion=True, moe_router_dtype="fp32", moe_aux_loss_coeff=0.001,
    )  # fmt: skip
    # The experts' sizes go to the host, so no graph can hold a whole layer of them.
    scope = ["attn", "moe_router"] if w.experts else []
    graphs = dict(cuda_graph_impl="transformer_engine", cuda_graph_scope=scope)
    return TransformerConfig(
        num_layers=w.layers,
        hidden_size=w.hidden,
        ffn_hidden_size=w.ffn,
        num_attention_heads=w.heads,
        num_query_groups=w.kv_heads,
        kv_channels=w.head_size or None,
        qk_layernorm=w.qk_norm,
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        attention_dropout=w.dropout,
        hidden_dropout=w.dropout,
        params_dtype=torch.bfloat16,
        bf16=True,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        fp8_dot_product_attention=mode == "dpa",
        **(fp8 if recipe else {}),
        **(mixture if w.experts else {}),
        **(graphs if mode == "graph" else {}),
    )


class MegatronTrainer(Trainer):
    """Steps from tokens to the loss, whose microbatches sum their gradients in FP32."""

    def __init__(self, w: Workload, variant: str) -> None:
        join_a_group_of_one()
        model_parallel_cuda_manual_seed(0, te_rng_tracker=True)  # which CUDA graphs can draw from
        base, _, self.mode = variant.partition("+")
        config = config_of(w, MEGATRON_RECIPES[base], self.mode)
        spec = get_gpt_layer_with_transformer_engine_spec(
            w.experts or None, bool(w.experts), qk_layernorm=w.qk_norm
        )
        gpt = GPTModel(config, spec, w.vocabulary, w.length, position_embedding_type="rope")
        # The config's gradient_accumulation_fusion would reach the output layer, which needs Apex.
        for layer in gpt.decoder.modules():
            if hasattr(layer, "fuse_wgrad_accumulation"):
                layer.fuse_wgrad_accumulation = True
        self.passes = w.passes
        self.model = DistributedDataParallel(
            config,
            DistributedDataParallelConfig(grad_reduce_in_fp32=True),
            Float16Module(config, gpt.to(DEVICE)),
        )
        self.positions = torch.arange(w.length, device=DEVICE).expand(w.batch, w.length)
        tokens = torch.randint(w.vocabulary, (16, w.batch, w.length), device=DEVICE)
        self.batches = itertools.cycle(tokens)

    def first_step(self) -> None:
        self.step()
        if self.mode == "graph":
            batch, length = self.positions.shape
            num_microbatches_calculator.reconfigure_num_microbatches_calculator(
                rank=0, rampup_batch_size=None, global_batch_size=batch, micro_batch_size=batch,
                data_parallel_size=1,
            )  # fmt: skip
            TECudaGraphHelper([self.model], self.model.config, length, batch).create_cudagraphs()

    def forward(self) -> Tensor:
        tokens = next(self.batches)
        return self.model(tokens, self.positions, attention_mask=None, labels=tokens).mean()

    def step(self) -> None:
        self.model.zero_grad_buffer()
        self.model.module.set_is_first_microbatch()
        for _ in range(self.passes):
            self.forward().backward()
