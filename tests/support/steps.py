"""For tests in which two ways of running the same training steps must agree bit for bit."""

import torch

from support import DEVICE
from transformer_engine.common import recipe

RECIPES = {
    "delayed": recipe.DelayedScaling,
    "current": recipe.Float8CurrentScaling,
    "block": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
    "nvfp4": recipe.NVFP4BlockScaling,
}


def batch(*shape, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, torch.bfloat16).requires_grad_()


def state_of(model):
    """Copies of all gradients, scales and amax histories."""
    tensors = [t for p in model.parameters() for t in (p.grad, getattr(p, "main_grad", None))]
    for module in model.modules():
        meta = getattr(module, "fp8_meta", {})
        for state in (meta[key] for key in ("scaling_fwd", "scaling_bwd") if key in meta):
            tensors += state.scale, state.amax_history
    return [None if tensor is None else tensor.clone() for tensor in tensors]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
