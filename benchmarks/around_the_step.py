"""Time FusedAdam and parallel_cross_entropy beside PyTorch's own, on a GPU.

Rivals take turns, and each figure is the median of the rounds. "host" is the time to issue a call.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy
from transformer_engine.pytorch.optimizers import FusedAdam

ROUNDS, CALLS = 7, 5


def compare(title: str, rivals: dict[str, Callable[[], object]], memory: bool = False) -> None:
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in rivals}
    for _ in range(1 + ROUNDS):
        for name, call in rivals.items():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            held, start = torch.cuda.memory_allocated(), time.perf_counter()
            for _ in range(CALLS):
                call()
            host = time.perf_counter() - start
            torch.cuda.synchronize()
            total = time.perf_counter() - start
            peak = torch.cuda.max_memory_allocated() - held
            samples[name].append((1e3 * total / CALLS, 1e3 * host / CALLS, peak / 2**20))
    print(title)
    for name, rounds in samples.items():
        total, host, peak = map(statistics.median, zip(*rounds[1:]))
        extra = f"  peak {peak:5.0f} MiB beyond the logits" if memory else ""
        print(f"  {name:30} {total:7.3f} ms  host {host:6.3f} ms{extra}")


def adam(layers: int, width: int, dtype: torch.dtype) -> None:
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes += [(width,)] * 4
    params = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes * layers]
    for param in params:
        param.grad = torch.randn_like(param)
    rivals = {
        "AdamW(fused=True)": torch.optim.AdamW(params, weight_decay=0.1, fused=True),
        "FusedAdam": FusedAdam(params, weight_decay=0.1),
    }
    if dtype == torch.float32:
        rivals["FusedAdam, capturable"] = FusedAdam(params, weight_decay=0.1, capturable=True)
    else:
        moments = dict(exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
        rivals["FusedAdam, moments as AdamW's"] = FusedAdam(params, weight_decay=0.1, **moments)
    millions = sum(param.numel() for param in params) / 1e6
    title = f"Adam step: {len(params)} tensors, {millions:.1f}M values, {dtype}"
    compare(title, {name: optimizer.step for name, optimizer in rivals.items()})


def loss(tokens: int, vocabulary: int, dtype: torch.dtype) -> None:
    logits = torch.randn(tokens, vocabulary, dtype=dtype, device="cuda", requires_grad=True)
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    losses = {
        "F.cross_entropy in fp32": lambda: F.cross_entropy(logits.float(), target),
        "parallel_cross_entropy": lambda: parallel_cross_entropy(logits, target, 0.0, True),
    }

    def both_ways(forward: Callable[[], torch.Tensor]) -> None:
        torch.autograd.grad(forward(), logits)

    title = f"Loss and gradient: {tokens} x {vocabulary} logits, {dtype}"
    compare(title, {name: functools.partial(both_ways, f) for name, f in losses.items()}, True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    adam(24, 1024, torch.float32)
    adam(24, 1024, torch.bfloat16)
    adam(24, 64, torch.float32)
    adam(1, 64, torch.float32)
    loss(4096, 128256, torch.float32)
    loss(4096, 128256, torch.bfloat16)
