"""On each GPU architecture, each kernel compiles and fits, or nothing is routed to it.

The test builds the first variant of each kernel. To build all that the tour reaches:
PYTHONPATH=src:tests python tests/stress/test_architectures.py 120 all
"""

import importlib
import pkgutil
import sys
from unittest import mock

import pytest
import torch

from support import DEVICE, simulate
from support.compiler import run_in_compiler
from support.fp8_tour import FP8_STOPS
from support.tour import STOPS
from transformer_engine import kernels
from transformer_engine.kernels.launch import gpu

FP8_ONLY = {"_transpose", "_microscale", "_decode", "_factors", "_follow_scale", "_encode_heads"}
FOR_DECODING = {"_skinny", "_add_parts", "_measure_rows", "_encode_rows"}  # on Hopper alone


def declared():
    """The kernels, known by the name that the launcher gives its functions."""
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    scopes = [getattr(v, "__globals__", {}) for m in modules for v in vars(m).values()]
    return {scope["_kernel"].function.fn.__name__ for scope in scopes if "_kernel" in scope}


def compile_tour(arch, every_variant):
    names, reached = declared(), set()
    with simulate.compiled_only(arch):
        build = gpu.launcher.Kernel.interpret

        def visit(kernel, grid, arguments):
            name = kernel.function.fn.__name__
            has_fp8 = any("float8" in str(getattr(v, "dtype", "")) for v in arguments.values())
            assert arch >= 89 or not has_fp8, name
            if every_variant or name not in reached:
                build(kernel, grid, arguments)
            reached.add(name)

        with mock.patch.object(gpu.launcher.Kernel, "interpret", visit):
            for stop in (STOPS | FP8_STOPS).values():  # large enough for the GEMM's largest tiles
                stop(torch.zeros(3, 130, 256, dtype=torch.bfloat16))

    left_out = set() if arch == 90 else {name for name in names if "hopper" in name} | FOR_DECODING
    if arch < 89:  # there the PyTorch references read and write FP8
        left_out |= FP8_ONLY
    assert reached == names - left_out, reached ^ (names - left_out)


@pytest.mark.skipif(DEVICE == "cuda", reason="it sends CPU tensors to pretend GPUs")
@pytest.mark.parametrize("arch", simulate.CHIPS)
def test_each_kernel_compiles_or_is_left_out(arch):
    run_in_compiler(compile_tour, arch, False)


if __name__ == "__main__":
    compile_tour(int(sys.argv[1]), sys.argv[2:] == ["all"])
