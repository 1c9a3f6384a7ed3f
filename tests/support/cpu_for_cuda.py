"""Lets Megatron-Core, which names CUDA wherever it makes a tensor, run on the CPU."""

import contextlib
import functools
from unittest import mock

import torch

_FACTORIES = "tensor", "zeros", "ones", "empty", "full", "arange", "zeros_like", "empty_like"


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        options.pop("pin_memory", None)
        return factory(*args, **options)

    return make


def _type(tensor, *args, original=torch.Tensor.type):
    return original(tensor, *args) if args else original(tensor).replace("torch.", "torch.cuda.")


@contextlib.contextmanager
def cpu_for_cuda():
    """Without a GPU, the CPU answers the calls that Megatron makes. With one, nothing changes."""
    replacements = {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.synchronize": lambda *_: None,
        "torch.cuda.Stream": mock.MagicMock(),
        "torch.cuda.current_stream": mock.MagicMock(),
        "torch.cuda.stream": lambda _: contextlib.nullcontext(),
        "torch.cuda.manual_seed": torch.manual_seed,
        "torch.cuda.get_rng_state": torch.get_rng_state,
        "torch.cuda.random.get_rng_state": lambda device: torch.get_rng_state(),
        "megatron.core.tensor_parallel.random._set_cuda_rng_state": (
            lambda state, **_: torch.set_rng_state(state)
        ),
        "megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu": (
            lambda x, as_numpy=False, **_: x.numpy() if as_numpy and torch.is_tensor(x) else x
        ),
        # Gloo garbles a coalesced gather of two dtypes, so each goes alone.
        "megatron.core.distributed.param_and_grad_buffer._coalescing_manager": (
            lambda *_, **__: contextlib.nullcontext()
        ),
        "torch.Tensor.cuda": lambda tensor, *_, **__: tensor,
        "torch.Tensor.record_stream": lambda *_: None,
        "torch.Tensor.type": _type,
        **{f"torch.{name}": _on_cpu(getattr(torch, name)) for name in _FACTORIES},
    }
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch(name, replacement))
        yield
