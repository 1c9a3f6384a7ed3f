"""One small instance of each module that has GEMMs, and a training step for any of them."""

import pytest
import torch

import transformer_engine.pytorch as te
from support.reference import randomized
from support.steps import RECIPES, batch
from transformer_engine.pytorch import ops


class Experts(te.GroupedLinear):
    """Four experts that share any input unevenly. Two are idle."""

    def forward(self, x, **options):
        rows = x.shape[:-1].numel()
        return super().forward(x, [rows // 3, 0, rows - rows // 3, 0], **options)


def _operations(width, params_dtype, **where):
    where["dtype"] = params_dtype
    first, second = ops.Linear(width, 2 * width, **where), ops.Linear(2 * width, width, **where)
    return ops.Sequential(ops.LayerNorm(width, **where), first, ops.GELU(), second)


_ATTENTION = dict(kv_channels=16, attention_dropout=0.0)
MODULES = {
    "linear": lambda width, **k: te.Linear(width, width, **k),
    "layernorm_linear": lambda width, **k: te.LayerNormLinear(width, width, **k),
    "mlp": lambda width, **k: te.LayerNormMLP(width, 2 * width, **k),
    "grouped": lambda width, **k: Experts(4, width, width, **k),
    "attention": lambda width, **k: te.MultiheadAttention(width, 2, **_ATTENTION, **k),
    "layer": lambda width, **k: te.TransformerLayer(
        width, 2 * width, 2, hidden_dropout=0.0, **_ATTENTION, **k
    ),
    "ops": _operations,
}
LINEAR = "linear", "layernorm_linear", "mlp", "grouped"
#: The relative error of a few GEMMs in a row, and of their gradients.
ERROR = {None: 0.03, "delayed": 0.2, "current": 0.2, "block": 0.15, "mxfp8": 0.15, "nvfp4": 0.5}

every_module = pytest.mark.parametrize("kind", MODULES)
every_linear = pytest.mark.parametrize("kind", LINEAR)
every_recipe = pytest.mark.parametrize("recipe", [None, *RECIPES])
emulation_is_expected = pytest.mark.filterwarnings("ignore:This recipe has no native GEMM")


def build(kind, width=32, params_dtype=torch.bfloat16, **options):
    """The same parameters each time."""
    torch.manual_seed(0)
    return randomized(MODULES[kind](width, params_dtype=params_dtype, **options))


def under(recipe):
    """The autocast for a recipe's name, or for None."""
    return te.autocast(recipe is not None, recipe=recipe and RECIPES[recipe]())


def data(seed=0, shape=(16, 2, 32), scale=1.0):
    """An input, and a gradient for the output."""
    torch.manual_seed(100 + seed)
    return batch(*shape, scale=scale).detach(), batch(*shape, scale=scale).detach()


def step(module, recipe, x, dy, **options):
    """The output and the gradients of the input and of all parameters, which it clears first."""
    torch.manual_seed(1)  # for stochastic rounding
    module.zero_grad()
    x = x.detach().requires_grad_()
    with under(recipe):
        y = module(x, **options)
    y.backward(dy)
    return [y.detach(), x.grad, *(p.grad for p in module.parameters())]


def flat(results):
    """`step`'s results as three tensors: the output, the input's gradient, and all the others."""
    return *results[:2], torch.cat([grad.flatten() for grad in results[2:] if grad is not None])
