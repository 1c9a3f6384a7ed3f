"""Long runs, short-lived models, failed steps and threads."""

import copy
import ctypes
import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.modules import ERROR, build, data, flat, step, under
from support.steps import assert_same, batch, state_of
from transformer_engine.engine.quantization import amax_reduction
from transformer_engine.engine.quantization.autocast_state import current
from transformer_engine.kernels.launch.gpu import driver
from transformer_engine.kernels.optim import gpu as optimizer_kernels


def usage():
    """Python's objects, the GPU's bytes and the process's resident bytes."""
    for _ in range(3):  # each pass stops counting one more level of nested tuples
        gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count, by the heap's luck
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_gpu = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    return torch.tensor([len(gc.get_objects()), on_gpu, pages * os.sysconf("SC_PAGE_SIZE")])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("steps", "period"), [(100, 10), pytest.param(2000, 2000, marks=pytest.mark.gpu)]
)
def test_a_long_run_with_changing_lengths_stays_flat(steps, period):
    triton = pytest.importorskip("triton")
    layer, mlp = build("layer"), build("mlp")
    experts = te.GroupedLinear(3, 32, 32, params_dtype=torch.bfloat16)
    parameters = [p for module in (layer, mlp, experts) for p in module.parameters()]
    optimizer = te.optimizers.FusedAdam(parameters, lr=1e-4)

    def train(numbers):
        for number in numbers:
            random = Random(number % period)
            sizes = [random.randint(0, 200) for _ in range(3)]
            length = random.choice([2, 7, 16, 33, 64, 100])  # cuDNN keeps a plan for each
            with under("delayed"):
                outputs = layer(batch(length, 2, 32)), experts(mlp(batch(sum(sizes), 32)), sizes)
            loss = sum(y.float().square().mean() for y in outputs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()

    def settled_usage():
        """Without the caches of addresses, which fill at the allocator's pace, up to a bound."""
        for cache in (optimizer_kernels.adam._table, driver.tensor_map):
            assert cache.cache_info().maxsize
            cache.cache_clear()
        return usage()

    gc.collect()  # or other tests' modules go later, and the scale updater plans anew
    warm = steps * 3 // 5  # by then the bounded caches are full
    train(range(warm))
    with mock.patch.object(triton, "compile", side_effect=AssertionError("a late compile")):
        before = settled_usage()
        train(range(warm, steps))
        objects, on_gpu, resident = (settled_usage() - before).tolist()
    print(f"growth: {objects} objects, {on_gpu} GPU bytes, {resident} resident bytes")
    assert objects < (steps - warm) / 2  # one a step would show
    assert on_gpu < (steps - warm) * 512 / 2  # and so would the allocator's smallest block
    assert resident < 8 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["layer", "grouped", "ops"])
def test_dropped_models_leave_nothing(kind):
    def live(count):
        for _ in range(count):
            module = build(kind)
            step(module, "delayed", *data())
            step(copy.deepcopy(module), "current", *data())
        del module
        objects, on_gpu, _ = usage().tolist()
        registered = (
            len(amax_reduction.registry.module_states),
            *(len(each.states) for each in current.updaters),
        )
        return objects, on_gpu, registered

    before, after = live(6), live(12)  # the first few are traced
    assert after[0] - before[0] < 12
    assert after[1] <= before[1]
    assert after[2] == before[2]


class OutOfMemoryAt(TorchDispatchMode):
    """Fails one operator, by its number."""

    def __init__(self, number):
        super().__init__()
        self.number, self.count = number, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        if self.count == self.number:
            raise torch.OutOfMemoryError("planted")
        return function(*args, **(kwargs or {}))


def assert_recovered(module, recipe, expected, run=lambda module: module):
    """It goes on as a copy with fresh bookkeeping does, and as it did before."""
    assert not te.quantization.FP8GlobalStateManager.is_fp8_enabled()
    twin = copy.deepcopy(module)
    results = []
    for each in (module, twin):
        first = flat(step(run(each), recipe, *data()))
        results.append((first, step(run(each), recipe, *data(scale=0.5)), state_of(each)))
    assert_same(*results)
    assert max(map(relative_error, results[0][0], expected)) < ERROR[recipe]


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return te.checkpoint(self.inner, x)


@pytest.mark.parametrize(
    ("kind", "recipe", "run"),
    [
        ("layer", "delayed", torch.nn.Sequential),
        ("grouped", "current", torch.nn.Sequential),
        ("ops", "delayed", Checkpointed),
    ],
)
def test_the_step_after_one_that_failed_anywhere_is_right(kind, recipe, run):
    module = build(kind)
    for _ in range(3):
        expected = flat(step(run(module), recipe, *data()))
    inputs = data()
    gc.collect()
    for _ in range(2):  # the first makes the scales' table anew, now that older modules are gone
        with OutOfMemoryAt(None) as counter:
            step(run(module), recipe, *inputs)
    for number in torch.linspace(2, counter.count * 0.97, 10).int().tolist():
        with pytest.raises(torch.OutOfMemoryError), OutOfMemoryAt(number):
            step(run(module), recipe, *inputs)
        assert_recovered(module, recipe, expected, run)


@pytest.mark.gpu
def test_the_step_after_the_gpu_ran_out_of_memory_is_right():
    module, large = build("mlp"), data(shape=(2**19, 2, 32))
    for _ in range(3):
        expected = flat(step(module, "delayed", *data()))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * large[0].nbytes
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step(module, "delayed", *large)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_recovered(module, "delayed", expected)


@pytest.mark.parametrize("recipes", [("delayed", "delayed"), ("delayed", "current")])
def test_two_threads_get_what_each_would_alone(recipes):
    batches = [data(seed, scale=1 + seed) for seed in range(8)]

    def train(module, recipe, meet):
        results = []
        for x, dy in batches:
            module.zero_grad()
            with under(recipe):
                meet()
                y = module(x)
            meet()
            y.backward(dy)
            results.append((y.detach(), state_of(module)))
        return results

    kinds = "mlp", "ops"
    alone = list(map(train, map(build, kinds), recipes, itertools.repeat(lambda: None)))
    modules, meet = [*map(build, kinds)], threading.Barrier(2, timeout=100).wait
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(train, modules, recipes, [meet] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert_same(together, alone)
