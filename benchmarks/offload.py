"""Measure what CPU offloading saves and costs on a stack of Transformer layers, on a GPU.

Times are medians. "copies" is the GPU's time in copies to and from the host during one profiled
step, and "overlapped" is the share of it during which a kernel was running too.
"""

import statistics
import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import transformer_engine.pytorch as te

LAYERS, HIDDEN, FFN, HEADS, TOKENS = 12, 4096, 14336, 32, 4096
OFFLOADED, STEPS = (0, 1, 2, 4), 3
Span = tuple[float, float]


def make_step(layers: torch.nn.ModuleList, offloaded: int) -> Callable[[], int]:
    """A step, which returns the bytes that its forward pass left on the GPU."""
    context, sync = te.get_cpu_offload_context(
        offloaded > 0, offloaded, LAYERS, retain_pinned_cpu_buffers=True
    )
    x = torch.randn(TOKENS, 1, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def step() -> int:
        y, before = x, torch.cuda.memory_allocated()
        for layer in layers:
            with context:
                y = layer(y)
            y = sync(y)
        kept = torch.cuda.memory_allocated() - before
        y.backward(x.detach())
        torch.cuda.synchronize()
        return kept

    return step


def shared_time(first: list[Span], second: list[Span]) -> float:
    """Each list is from one stream, so its own spans do not overlap."""
    return sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a in first for b in second)


def overlap(step: Callable[[], int]) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
    copies: list[Span] = []
    kernels: list[Span] = []
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            is_copy = "DtoH" in event.name or "HtoD" in event.name
            (copies if is_copy else kernels).append((event.time_range.start, event.time_range.end))
    if not copies:
        return "the profiler saw no copies"
    total = sum(stop - start for start, stop in copies)
    return f"copies {total / 1e3:6.1f} ms, {shared_time(copies, kernels) / total:4.0%} overlapped"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: {LAYERS} BF16 layers of {HIDDEN}, {TOKENS} tokens")
    options = dict(
        num_gqa_groups=8, normalization="RMSNorm", activation="swiglu", bias=False,
        hidden_dropout=0.0, attention_dropout=0.0, params_dtype=torch.bfloat16,
    )  # fmt: skip
    layers = torch.nn.ModuleList(
        te.TransformerLayer(HIDDEN, FFN, HEADS, **options) for _ in range(LAYERS)
    )
    baseline = None
    for offloaded in OFFLOADED:
        step = make_step(layers, offloaded)
        step()
        held, times = torch.cuda.memory_allocated(), []
        torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS):
            start = time.perf_counter()
            kept = step() / 2**20
            times.append(1e3 * (time.perf_counter() - start))
        peak, median = (torch.cuda.max_memory_allocated() - held) / 2**20, statistics.median(times)
        baseline = baseline or (kept, median)
        print(
            f"{offloaded} offloaded: kept {kept:5.0f} MiB ({kept - baseline[0]:+5.0f}), "
            f"peak {peak:5.0f} MiB, step {median:6.1f} ms ({median - baseline[1]:+5.1f})",
            overlap(step) if offloaded else "",
        )


if __name__ == "__main__":
    main()
