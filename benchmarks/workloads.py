"""The speed benchmark's workloads, each built from this library and from plain PyTorch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
VARIANTS = ["torch", "torch+compile", "torchao", "torchao+compile"]
VARIANTS += [recipe + mode for recipe in RECIPES for mode in ("", "+compile", "+graph")]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model and its input, in BF16."""

    kind: str  # linear, mlp, layer, attention or experts
    batch: int
    length: int
    hidden: int
    ffn: int = 0
    heads: int = 0
    kv_heads: int = 0
    llama: bool = True  # RMSNorm, SwiGLU, RoPE and no bias; otherwise LayerNorm, GELU and bias
    experts: int = 0

    def splits(self) -> list[int]:
        """Each expert's tokens: from half to one and a half times the mean."""
        mean = self.batch * self.length // self.experts
        return [mean * (2, 5, 6, 3)[i % 4] // 4 for i in range(self.experts)]

    def angles(self) -> Tensor:
        return te.RotaryPositionEmbedding(self.hidden // self.heads)(self.length)

    def inputs(self) -> list[Tensor]:
        shapes: list[tuple[int, ...]] = [(self.batch, self.length, self.hidden)]
        if self.kind == "attention":
            counts = self.heads, self.kv_heads, self.kv_heads
            shapes = [(self.batch, self.length, n, self.hidden // self.heads) for n in counts]
        elif self.kind == "experts":
            shapes = [(self.batch * self.length, self.hidden)]
        where: dict[str, Any] = dict(device=DEVICE, dtype=torch.bfloat16)
        return [torch.randn(shape, requires_grad=True, **where) for shape in shapes]

    def takes(self, variant: str) -> bool:
        """Attention has no linear layer to quantize, and graphs would fix the experts' splits."""
        base, _, mode = variant.partition("+")
        if self.kind == "attention":
            return base in ("torch", "bf16")
        return not (self.kind == "experts" and (base == "torchao" or mode == "graph"))


WORKLOADS = {
    "linear_large": Workload("linear", 4, 4096, 4096, 14336),
    "linear_mid": Workload("linear", 2, 4096, 2048, 2048),
    "linear_small": Workload("linear", 1, 512, 1024, 1024),
    "mlp_8b": Workload("mlp", 2, 4096, 4096, 14336),
    "attention_8b": Workload("attention", 2, 4096, 4096, heads=32, kv_heads=8),
    "layer_8b": Workload("layer", 2, 4096, 4096, 14336, 32, 8),
    "layer_1b": Workload("layer", 4, 2048, 2048, 8192, 32, 8),
    "layer_gpt2": Workload("layer", 8, 1024, 768, 3072, 12, 12, llama=False),
    "layer_tiny": Workload("layer", 2, 128, 256, 1024, 4, 4, llama=False),
    "experts_64": Workload("experts", 8, 4096, 2048, 1536, experts=64),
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
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)


class TorchLayer(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w, self.size = w, w.hidden // w.heads
        self.norm = (nn.RMSNorm if w.llama else nn.LayerNorm)(w.hidden, eps=1e-5)
        self.qkv = nn.Linear(w.hidden, (w.heads + 2 * w.kv_heads) * self.size, bias=not w.llama)
        self.attention = TorchAttention()
        self.proj = nn.Linear(w.hidden, w.hidden, bias=not w.llama)
        self.mlp = TorchMLP(w)
        self.cos = nn.Buffer(w.angles().cos().transpose(0, 1))
        self.sin = nn.Buffer(w.angles().sin().transpose(0, 1))

    def rotate(self, t: Tensor) -> Tensor:
        a, b = t.chunk(2, dim=-1)
        return t * self.cos + torch.cat((-b, a), dim=-1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        w = self.w
        qkv = self.qkv(self.norm(x)).unflatten(-1, (-1, self.size))
        q, k, v = qkv.split([w.heads, w.kv_heads, w.kv_heads], dim=2)
        if w.llama:
            q, k = self.rotate(q), self.rotate(k)
        x = x + self.proj(self.attention(q, k, v))
        return x + self.mlp(x)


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
        "attention": lambda w: TorchAttention(),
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
        return te.GroupedLinear(w.experts, w.hidden, w.ffn, **options), {"m_splits": w.splits()}
    if w.kind == "attention":
        size = w.hidden // w.heads
        return te.DotProductAttention(w.heads, size, w.kv_heads, qkv_format="bshd"), {}
    if w.llama:
        options.update(normalization="RMSNorm", activation="swiglu")
    if w.kind == "mlp":
        return te.LayerNormMLP(w.hidden, w.ffn, **options), {}
    model = te.TransformerLayer(
        w.hidden, w.ffn, w.heads, w.kv_heads, hidden_dropout=0.0, attention_dropout=0.0,
        fuse_qkv_params=True, attn_input_format="bshd", **options,
    )  # fmt: skip
    return model, {"rotary_pos_emb": w.angles()} if w.llama else {}


class Trainer:
    """One variant of a workload. Making it runs nothing."""

    def __init__(self, w: Workload, variant: str) -> None:
        base, _, self.mode = variant.partition("+")
        self.inputs, self.grad = w.inputs(), None
        self.precision: Callable[[], Any] = contextlib.nullcontext
        if base in RECIPES:
            self.model, self.kwargs = library_model(w)
            self.options = dict(enabled=base != "bf16", recipe=RECIPES[base])
            self.precision = functools.partial(te.autocast, **self.options)
        else:
            self.model, self.kwargs = torch_model(w), {}
        if base == "torchao":
            from torchao.float8 import convert_to_float8_training

            self.model = convert_to_float8_training(nn.Sequential(self.model))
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
