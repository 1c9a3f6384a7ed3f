"""The launcher against a stand-in for the CUDA driver, with two pretend GPUs."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from transformer_engine import _torch_private as private  # noqa: E402
from transformer_engine.kernels.launch import backend  # noqa: E402
from transformer_engine.kernels.launch.gpu import (  # noqa: E402
    driver,
    launcher,
)


class Driver:
    """Keeps a stack of contexts, and records what is loaded and started under which."""

    def __init__(self):
        self.contexts, self.loads, self.launches = [None], [], []

    def __getattr__(self, name):
        return lambda *_: 0

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, _):
        self.contexts.pop()

    def cuModuleLoadData(self, *_):
        self.loads.append(self.contexts[-1])

    def cuLaunchKernelEx(self, config, function, addresses, extra):
        cells = [ctypes.string_at(address, 8) for address in addresses[:4]]
        self.launches.append((self.contexts[-1], struct.unpack_from("<7I4xQ", config), cells))


class OnGpu(torch.Tensor):
    def get_device(self):
        return self.index


def example(x: "Pointer", absent: "Pointer", n: "Size", step: "Stride", f: "Real", B: "constexpr"):  # noqa: F821
    pass


def compile_example(kernel, arguments, arch):
    signature = dict.fromkeys(kernel.kinds, "i32") | dict(absent="constexpr", B="constexpr")
    if arguments["step"] == 1:
        signature["step"] = "constexpr"
    facts = dict(global_scratch_size=0, name="example", shared=64, tensordesc_meta=[], num_warps=4)
    return SimpleNamespace(
        kernel=b"", metadata=SimpleNamespace(**facts), src=SimpleNamespace(signature=signature),
        asm=dict(ptx=""),
    )  # fmt: skip


def test_each_launch_runs_under_its_tensors_device(monkeypatch):
    cuda = Driver()
    monkeypatch.setattr(driver, "_cuda", lambda: cuda)
    monkeypatch.setattr(driver, "_primary_context", lambda index: f"gpu {index}")
    monkeypatch.setattr(driver, "_scratch", driver._Scratch())
    monkeypatch.setattr(backend, "simulated", backend.Chip(90, 1, 1))
    monkeypatch.setattr(launcher.Kernel, "compile", compile_example)
    monkeypatch.setattr(private, "current_device", lambda: 0)
    monkeypatch.setattr(private, "current_stream", lambda i: 70 + i)
    start = launcher.kernel(SimpleNamespace(fn=example))
    x = torch.zeros(4).as_subclass(OnGpu)

    for x.index, step in [(0, 5), (1, 5), (0, 7), (1, 1)]:
        start((3, 2), x, None, 9, step, 0.5, B=8)
        context, config, cells = cuda.launches[-1]
        assert context == f"gpu {x.index}"
        assert cuda.contexts == ["gpu 0"]
        assert config == (3, 2, 1, 128, 1, 1, 64, 70 + x.index)
        strides = [] if step == 1 else [struct.pack("q", step)]
        packed = [struct.pack("Q", x.data_ptr()), struct.pack("i4x", 9), *strides]
        assert cells == [*packed, struct.pack("f4x", 0.5), bytes(8)][:4]
    assert cuda.loads == ["gpu 0", "gpu 1", "gpu 1"]  # each variant once on each device
    start((0,), x, None, 9, 1, 0.5, B=8)
    assert len(cuda.launches) == 4
