"""The speed benchmark's workloads, each built from this library and from plain PyTorch."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import flex_attention as flex

import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {
    "bf16": None,
    "delayed": recipes.DelayedScaling(),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
}
VARIANTS = ["torch", "torch+compile", "liger", "torchao", "torchao+compile"]
VARIANTS += [recipe + mode for recipe in RECIPES for mode in ("", "+compile", "+graph", "+recast")]
VARIANTS += [recipe + "+dpa" for recipe in ("delayed", "current", "block", "mxfp8")]
#: Megatron's names for the recipes that it offers on Hopper.
MEGATRON_RECIPES = dict(bf16=None, delayed="delayed", current="tensorwise", block="blockwise")


def recipe_of(variant: str) -> recipes.Recipe | None:
    base, _, mode = variant.partition("+")
    return dataclasses.replace(RECIPES[base], fp8_dpa=True) if mode == "dpa" else RECIPES[base]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its input, in BF16."""

    kind: str  # linear, mlp, layer, attention, experts, transformers or megatron
    batch: int
    length: int
    hidden: int
    ffn: int = 0
    heads: int = 0
    kv_heads: int = 0
    llama: bool = True  # RMSNorm, SwiGLU, RoPE and no bias; otherwise LayerNorm, GELU and bias
    experts: int = 0  # in a whole model, `ffn` is then the width of one
    top_k: int = 0
    stacked: bool = False  # experts have one 3-D weight, and their counts are on the device
    head_size: int = 0  # if it is not `hidden // heads`
    value_size: int = 0  # of a head, if it is not that of the keys
    window: int = 0  # in attention by itself, a query sees only so many keys before its own
    sinks: bool = False  # each head has a learned logit with no value. PyTorch does without.
    qk_norm: bool = False  # RMSNorm on each head's queries and keys, after RoPE
    dropout: float = 0.0  # of attention's weights, and of each sublayer's output
    padded: bool = False  # sequences are half to full length, and attention is not causal
    packed: bool = False  # documents lie end to end with no RoPE. In a layer their total varies.
    accumulates: bool = False  # a step's passes share their weights and sum their gradients
    passes: int = 1  # forward and backward, in one step
    layers: int = 1
    vocabulary: int = 0
    tied: bool = False  # the output head shares the embedding's weight
    lora: int = 0  # the rank of adapters on each linear layer but the head, which alone train

    def is_installed(self) -> bool:
        """Whether the optional packages that it needs are."""
        packages = [self.kind] if self.kind in ("transformers", "megatron") else []
        return all(map(importlib.util.find_spec, packages + ["peft"] * bool(self.lora)))

    def splits(self) -> list[int]:
        """Each expert's tokens: from half to one and a half times the mean."""
        mean = self.batch * self.length // self.experts
        return [mean * (2, 5, 6, 3)[i % 4] // 4 for i in range(self.experts)]

    def angles(self) -> Tensor:
        return te.RotaryPositionEmbedding(self.hidden // self.heads)(self.length)

    def head_sizes(self) -> tuple[int, int]:
        """That of the queries and keys, and that of the values."""
        size = self.head_size or self.hidden // self.heads
        return size, self.value_size or size

    def masking(self) -> dict[str, Any]:
        """The keyword arguments that mark a full batch's documents, or its padding on the right."""
        if self.packed:
            return self.documents(self.batch * self.length, random.Random(0))
        if not self.padded:
            return {}
        lengths = torch.linspace(self.length // 2, self.length, self.batch).int().view(-1, 1, 1, 1)
        return {"attention_mask": (torch.arange(self.length) >= lengths).to(DEVICE)}

    def documents(self, tokens: int, generator: random.Random) -> dict[str, Any]:
        """The keyword arguments that divide so many tokens into documents.

        A document's length is log-uniform, from 1/128 to 1/2 of `length`.
        """
        bounds, longest = [0], self.length // 2
        while bounds[-1] < tokens:
            bounds.append(bounds[-1] + int(longest / 64 * 64 ** generator.random()))
        offsets = torch.tensor([*bounds[:-1], tokens], dtype=torch.int32, device=DEVICE)
        kwargs = dict(cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        return kwargs | dict(max_seqlen_q=longest, max_seqlen_kv=longest)

    def packings(self) -> list[tuple[int, dict[str, Any]]]:
        """The tokens and documents of 256 batches: up to a quarter short, by a multiple of 16."""
        generator, full = random.Random(0), self.batch * self.length
        totals = [full - generator.randrange(0, full // 4, 16) for _ in range(256)]
        return [(tokens, self.documents(tokens, generator)) for tokens in totals]

    def inputs(self) -> list[Tensor]:
        shapes: list[tuple[int, ...]] = [(self.batch, self.length, self.hidden)]
        if self.kind == "attention":
            key, value = self.head_sizes()
            tokens = (self.batch * self.length,) if self.packed else (self.batch, self.length)
            heads = (self.heads, key), (self.kv_heads, key), (self.kv_heads, value)
            shapes = [(*tokens, *each) for each in heads]
        elif self.kind == "experts" or self.packed:
            shapes = [(self.batch * self.length, self.hidden)]
        where: dict[str, Any] = dict(device=DEVICE, dtype=torch.bfloat16)
        return [torch.randn(shape, requires_grad=True, **where) for shape in shapes]

    def takes(self, variant: str) -> bool:
        """Whether this workload has such a variant."""
        base, _, mode = variant.partition("+")
        if mode == "dpa":  # where FP8 attention has no kernel, it is emulated
            has_kernel = bool(self.heads) and not (self.dropout or self.value_size)
            return has_kernel and self.takes("bf16" if self.kind == "attention" else base)
        if self.kind == "transformers":  # a graph cannot hold the model's own Python
            return mode != "graph" and not (self.experts and base == "torchao")
        if base == "liger":  # it patches only the models of transformers
            return False
        if self.kind == "megatron":  # it has no twin in plain PyTorch
            return base in MEGATRON_RECIPES and mode != "compile"
        if self.kind == "attention" and base not in ("torch", "bf16"):  # it has no linear layer
            return False
        if self.packed:  # graphs and compiled code are made for one shape here
            return mode in ("", "recast")
        if self.accumulates:  # its passes differ, and the graph is captured from one
            return mode != "graph"
        if self.kind == "experts":  # a graph would fix splits that the host has
            return base != "torchao" and (self.stacked or mode != "graph")
        return True


#: An eighth of Llama 3 8B's layers and of its vocabulary, so the head keeps its share of the work.
LLAMA_8B = Workload("transformers", 2, 4096, 4096, 14336, 32, 8, layers=4, vocabulary=16032)
#: A twenty-fourth of Qwen3-30B-A3B, in the same way.
QWEN3_MOE = Workload(
    "transformers", 2, 4096, 2048, 768, 32, 4, experts=128, top_k=8, head_size=128, qk_norm=True,
    layers=2, vocabulary=6336,
)  # fmt: skip
#: Llama 3 8B's, without its projections.
ATTENTION = Workload("attention", 2, 4096, 4096, heads=32, kv_heads=8)
WORKLOADS = {
    "hf_llama_8b": LLAMA_8B,
    "hf_llama_1b": Workload(
        "transformers", 4, 2048, 2048, 8192, 32, 8, layers=16, vocabulary=128256, tied=True
    ),
    "hf_lora_8b": dataclasses.replace(LLAMA_8B, lora=16),
    "hf_qwen3_moe": QWEN3_MOE,
    "linear_large": Workload("linear", 4, 4096, 4096, 14336),
    "linear_mid": Workload("linear", 2, 4096, 2048, 2048),
    "linear_small": Workload("linear", 1, 512, 1024, 1024),
    "mlp_8b": Workload("mlp", 2, 4096, 4096, 14336),
    "attention_4k": ATTENTION,
    "attention_32k": dataclasses.replace(ATTENTION, batch=1, length=32768),
    "attention_mla": dataclasses.replace(ATTENTION, kv_heads=32, head_size=192, value_size=128),
    "attention_packed": dataclasses.replace(ATTENTION, length=8192, packed=True),
    "attention_window": dataclasses.replace(ATTENTION, batch=1, length=16384, window=1024),
    "attention_sinks": dataclasses.replace(ATTENTION, heads=64, window=128, sinks=True),
    "layer_8b": Workload("layer", 2, 4096, 4096, 14336, 32, 8),
    "layer_32k": Workload("layer", 1, 32768, 4096, 14336, 32, 8),
    "layer_1b": Workload("layer", 4, 2048, 2048, 8192, 32, 8),
    "layer_gpt2": Workload("layer", 8, 1024, 768, 3072, 12, 12, llama=False),
    "layer_tiny": Workload("layer", 2, 128, 256, 1024, 4, 4, llama=False),
    "experts_64": Workload("experts", 8, 4096, 2048, 1536, experts=64),
    "experts_64_stacked": Workload("experts", 8, 4096, 2048, 1536, experts=64, stacked=True),
    "experts_8_stacked": Workload("experts", 4, 4096, 4096, 14336, experts=8, stacked=True),
    "layer_accumulate": Workload("layer", 1, 4096, 2048, 8192, 32, 8, accumulates=True, passes=4),
    "layer_packed": Workload("layer", 1, 8192, 2048, 8192, 32, 8, packed=True, passes=4),
    "layer_bert": Workload(
        "layer", 16, 512, 1024, 4096, 16, 16, llama=False, dropout=0.1, padded=True
    ),
    "layer_qk_norm": Workload("layer", 2, 4096, 1024, 3072, 8, 4, qk_norm=True),
    "megatron_1b": Workload(
        "megatron", 1, 4096, 2048, 8192, 32, 8, passes=2, layers=16, vocabulary=128256
    ),
    "megatron_8b": Workload(
        "megatron", 1, 8192, 4096, 14336, 32, 8, passes=2, layers=4, vocabulary=16032
    ),
    "megatron_moe": dataclasses.replace(QWEN3_MOE, kind="megatron", passes=2),
}


class TorchMLP(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.llama = w.llama
        self.norm = (nn.RMSNorm if w.llama else nn.LayerNorm)(w.hidden, eps=1e-5)
        self.fc1 = nn.Linear(w.hidden, w.ffn * (2 if w.llama else 1), bias=not w.llama)
        self.fc2 = nn.Linear(w.ffn, w.hidden, bias=not w.llama)

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc1(self.norm(x))
        if not self.llama:
            return self.fc2(F.gelu(y, approximate="tanh"))
        gate, up = y.chunk(2, dim=-1)
        return self.fc2(F.silu(gate) * up)


class TorchAttention(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None
    ) -> Tensor:
        """Causal, unless a mask marks padding."""
        is_causal, is_grouped = attention_mask is None, q.shape[2] != k.shape[2]
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, None if is_causal else ~attention_mask, self.dropout * self.training,
            is_causal=is_causal, enable_gqa=is_grouped,
        )  # fmt: skip
        return out.transpose(1, 2).flatten(2)


class TorchPackedAttention(TorchAttention):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor,
        max_seqlen_q: int, max_seqlen_kv: int,
    ) -> Tensor:  # fmt: skip
        """Causal within each document: by FlashAttention, or on a CPU one document at a time."""
        if q.is_cuda:
            out, *_ = torch.ops.aten._flash_attention_forward(
                q, k, v, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv,
                dropout_p=0.0, is_causal=True, return_debug_mask=False,
            )  # fmt: skip
            return out.flatten(1)
        documents = (t[None].split(cu_seqlens_q.diff().tolist(), dim=1) for t in (q, k, v))
        return torch.cat([*map(super().forward, *documents)], dim=1)[0]


class TorchWindowAttention(nn.Module):
    """Causal in a window: by compiled FlexAttention, or on a CPU under a whole mask."""

    def __init__(self, w: Workload) -> None:
        super().__init__()

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key <= w.window)

        sizes = 1, 1, w.length, w.length
        if DEVICE == "cuda":
            compiled = torch.compile(flex.flex_attention, dynamic=False)
            mask = flex.create_block_mask(sees, *sizes, device=DEVICE)
            self.attend = functools.partial(compiled, block_mask=mask)
        else:  # there FlexAttention has no backward pass
            whole = flex.create_mask(sees, *sizes, device=DEVICE)
            self.attend = functools.partial(F.scaled_dot_product_attention, attn_mask=whole)

    def forward(self, *qkv: Tensor) -> Tensor:
        out = self.attend(*(t.transpose(1, 2) for t in qkv), enable_gqa=True)
        return out.transpose(1, 2).flatten(2)


def torch_attention(w: Workload) -> nn.Module:
    if w.window:
        return TorchWindowAttention(w)
    return TorchPackedAttention() if w.packed else TorchAttention(w.dropout)


class TorchLayer(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w, self.size = w, w.hidden // w.heads
        if w.qk_norm:
            self.q_norm = nn.RMSNorm(self.size, eps=1e-6)
            self.k_norm = nn.RMSNorm(self.size, eps=1e-6)
        self.norm = (nn.RMSNorm if w.llama else nn.LayerNorm)(w.hidden, eps=1e-5)
        self.qkv = nn.Linear(w.hidden, (w.heads + 2 * w.kv_heads) * self.size, bias=not w.llama)
        self.attention = torch_attention(w)
        self.proj = nn.Linear(w.hidden, w.hidden, bias=not w.llama)
        self.mlp = TorchMLP(w)
        self.cos = nn.Buffer(w.angles().cos().transpose(0, 1))
        self.sin = nn.Buffer(w.angles().sin().transpose(0, 1))

    def rotate(self, t: Tensor) -> Tensor:
        a, b = t.chunk(2, dim=-1)
        return t * self.cos + torch.cat((-b, a), dim=-1) * self.sin

    def drop(self, t: Tensor) -> Tensor:
        return F.dropout(t, self.w.dropout, self.training) if self.w.dropout else t

    def forward(self, x: Tensor, **masking: Any) -> Tensor:
        w = self.w
        qkv = self.qkv(self.norm(x)).unflatten(-1, (-1, self.size))
        q, k, v = qkv.split([w.heads, w.kv_heads, w.kv_heads], dim=-2)
        if w.llama and not w.packed:
            q, k = self.rotate(q), self.rotate(k)
        if w.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        x = x + self.drop(self.proj(self.attention(q, k, v, **masking)))
        return x + self.drop(self.mlp(x))


class TorchExperts(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(w.experts, w.ffn, w.hidden))
        self.ends = nn.Buffer(torch.tensor(w.splits()).cumsum(0).int())

    def forward(self, x: Tensor) -> Tensor:
        return torch._grouped_mm(x, self.weight.transpose(1, 2), offs=self.ends)


def torch_model(w: Workload) -> nn.Module:
    build = {
        "linear": lambda w: nn.Linear(w.hidden, w.ffn, bias=False),
        "mlp": TorchMLP,
        "attention": torch_attention,
        "layer": TorchLayer,
        "experts": TorchExperts,
    }
    with torch.device(DEVICE):
        return build[w.kind](w).bfloat16()


def library_model(w: Workload) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and the keyword arguments of its calls."""
    options: dict[str, Any] = dict(params_dtype=torch.bfloat16, bias=not w.llama)
    if w.kind == "linear":
        return te.Linear(w.hidden, w.ffn, **options), {}
    if w.kind == "experts":
        experts = te.GroupedLinear(
            w.experts, w.hidden, w.ffn, single_grouped_weight=w.stacked, **options
        )
        splits = torch.tensor(w.splits(), device=DEVICE) if w.stacked else w.splits()
        return experts, {"m_splits": splits}
    if w.kind == "attention":
        attention = te.DotProductAttention(
            w.heads, w.head_sizes(), w.kv_heads, qkv_format="thd" if w.packed else "bshd",
            attn_mask_type="padding_causal" if w.packed else "causal",
            window_size=(w.window or -1, 0), softmax_type="learnable" if w.sinks else "vanilla",
        )  # fmt: skip
        return attention, {}
    if w.llama:
        options.update(normalization="RMSNorm", activation="swiglu")
    if w.kind == "mlp":
        return te.LayerNormMLP(w.hidden, w.ffn, **options), {}
    if w.padded or w.packed:
        options.update(self_attn_mask_type="padding" if w.padded else "padding_causal")
    model = te.TransformerLayer(
        w.hidden, w.ffn, w.heads, w.kv_heads, hidden_dropout=w.dropout, attention_dropout=w.dropout,
        fuse_qkv_params=True, attn_input_format="thd" if w.packed else "bshd",
        qk_norm_type="RMSNorm" if w.qk_norm else None, fuse_wgrad_accumulation=w.accumulates,
        **options,
    )  # fmt: skip
    if w.accumulates:
        for weight in model.parameters():
            weight.main_grad = torch.zeros(weight.shape, device=DEVICE)
    return model, {"rotary_pos_emb": w.angles()} if w.llama and not w.packed else {}


class Trainer:
    """One variant of a workload. Making it runs nothing."""

    def __init__(self, w: Workload, variant: str) -> None:
        base, _, self.mode = variant.partition("+")
        self.inputs, self.grad = w.inputs(), None
        self.precision: Callable[[], Any] = contextlib.nullcontext
        if base in RECIPES:
            self.model, self.kwargs = library_model(w)
            self.options = dict(enabled=base != "bf16", recipe=recipe_of(variant))
            self.precision = functools.partial(te.autocast, **self.options)
        else:
            self.model, self.kwargs = torch_model(w), {}
        if base == "torchao":
            from torchao.float8 import convert_to_float8_training

            self.model = convert_to_float8_training(nn.Sequential(self.model))[0]
        self.kwargs |= w.masking()
        self.leaves = [*self.inputs, *self.model.parameters()]

    def first_step(self) -> None:
        """Capture or compile as the variant asks, and take a step."""
        if self.mode == "graph":
            samples = tuple(self.inputs)
            te.make_graphed_callables(
                self.model, samples, sample_kwargs=self.kwargs, **self.options
            )
        elif self.mode == "compile":
            self.model = torch.compile(self.model, dynamic=False)
        self.grad = torch.randn_like(self.forward())
        self.step()

    def forward(self) -> Tensor:
        with self.precision():
            return self.model(*self.inputs, **self.kwargs)

    def step(self) -> None:
        """A forward and a backward pass. Weights are quantized anew in each."""
        self.forward().backward(self.grad)
        for leaf in self.leaves:
            leaf.grad = None


class AccumulatingTrainer(Trainer):
    """Steps of several microbatches.

    This library casts its weights in the first, and sums their gradients in FP32, as it does under
    Megatron. PyTorch sums them in BF16.
    """

    def __init__(self, w: Workload, variant: str) -> None:
        super().__init__(w, variant)
        self.passes, self.is_ours = w.passes, isinstance(self.model, te.TransformerLayer)

    def step(self) -> None:
        for microbatch in range(self.passes):
            if self.is_ours:
                self.kwargs["is_first_microbatch"] = microbatch == 0
            self.forward().backward(self.grad)
            self.inputs[0].grad = None
        self.model.zero_grad()


class PackedTrainer(Trainer):
    """Steps of several packed batches. Each is the start of one input, cut up in its own way."""

    def __init__(self, w: Workload, variant: str) -> None:
        super().__init__(w, variant)
        self.passes, self.packings = w.passes, itertools.cycle(w.packings())
        self.x = self.inputs[0].detach()
        self.grad = torch.randn_like(self.x)

    def first_step(self) -> None:
        self.step()

    def forward(self) -> Tensor:
        tokens, kwargs = next(self.packings)
        with self.precision():
            return self.model(self.x[:tokens].requires_grad_(), **kwargs)

    def step(self) -> None:
        for _ in range(self.passes):
            y = self.forward()
            y.backward(self.grad[: len(y)])
            self.model.zero_grad()


def make_trainer(w: Workload, variant: str) -> Trainer:
    if w.kind == "megatron":  # Megatron-Core and transformers are optional
        from megatron_trainer import MegatronTrainer

        trainer: Trainer = MegatronTrainer(w, variant)
    elif w.kind == "transformers":
        from transformers_trainer import TransformersTrainer

        trainer = TransformersTrainer(w, variant)
    elif w.kind == "layer" and w.packed:
        trainer = PackedTrainer(w, variant)
    else:
        trainer = (AccumulatingTrainer if w.accumulates else Trainer)(w, variant)
    if variant.endswith("+recast"):
        te.recast_in_backward(trainer.model)
    return trainer
