"""Attention's kernels on the terms that only context parallelism sets, and on other GPUs."""

import pytest
import torch

from support import DEVICE, relative_error, simulate
from support.compiler import run_in_compiler
from transformer_engine.kernels.attention import attention
from transformer_engine.kernels.attention.terms import Extras, Rule


def both_passes(q, k, v, extras, rule):
    out, lse, _ = attention.forward(q, k, v, extras, rule)
    grads = attention.backward(out.cos(), q, k, v, out, lse + 1, extras, rule)
    return out, lse.exp(), *grads[:3]


@pytest.mark.parametrize("shift", [-30, 45])
@pytest.mark.parametrize("packed", [False, True])
def test_shifted_diagonals_under_a_larger_softmax(triton_path, packed, shift):
    q, k, v = torch.randn(3, 1, 150, 1, 16).to(DEVICE, torch.float16)
    spans = [[0, 70, 0, 90, shift], [70, -5, 90, 0, 0], [80, 70, 100, 50, -shift]]
    extras = Extras(spans=torch.tensor(spans).to(DEVICE, torch.int32) if packed else None)
    rule = Rule(0.25, left=50, right=0, shift=0 if packed else shift, packed=packed)
    actual = both_passes(q, k, v, extras, rule)
    with simulate.reference():
        assert max(map(relative_error, actual, both_passes(q, k, v, extras, rule))) < 3e-3


def compile_widest(arch):
    q = torch.zeros(1, 64, 1, 256, dtype=torch.bfloat16)
    table, seed = torch.zeros(1, 1, 64, 64), torch.zeros(2, dtype=torch.int32)
    bias = table if arch == 89 else None  # without one, Hopper takes its largest tiles
    extras = Extras(bias, torch.zeros(1), table.bool(), torch.zeros(1, 1), seed=seed)
    with simulate.compiled_only(arch) as built:
        both_passes(q, q, q, extras, Rule(0.1, softcap=5.0, dropout=0.1))
    assert len(built) == 4


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them for this GPU")
@pytest.mark.parametrize("arch", [89, 90])
def test_the_widest_kernels_fit_in_shared_memory(arch):
    run_in_compiler(compile_widest, arch)
