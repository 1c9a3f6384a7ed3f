"""Situations in which FP8 training has gone wrong for users, for every module and recipe."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate
from support.modules import (
    ERROR,
    MODULES,
    build,
    data,
    emulation_is_expected,
    every_module,
    every_recipe,
    flat,
    step,
    under,
)
from support.steps import assert_same, state_of

pytestmark = emulation_is_expected


def assert_accurate(actual, kind, recipe, x, dy):
    exact = build(kind, x.shape[-1]).float()
    with simulate.reference():
        expected = step(exact, None, x.float(), dy.float())
    assert [t.shape for t in actual] == [t.shape for t in expected]
    assert max(map(relative_error, flat(actual), flat(expected))) < ERROR[recipe]


@every_recipe
@every_module
def test_odd_shapes(kind, recipe):
    x, dy = data(shape=(11, 3, 13))
    assert_accurate(step(build(kind, 13), recipe, x, dy), kind, recipe, x, dy)


@every_recipe
@pytest.mark.parametrize(("rows", "depth", "cols"), [(1, 256, 80), (33, 72, 50), (7, 13, 3)])
def test_odd_linear_layers(rows, depth, cols, recipe):
    module = te.Linear(depth, cols, params_dtype=torch.bfloat16)
    x, dy = data(shape=(rows, depth))[0], data(shape=(rows, cols))[1]
    actual = step(module, recipe, x, dy)
    x, dy, weight = x.double(), dy.double(), module.weight.double()
    expected = x @ weight.T, dy @ weight, dy.T @ x, dy.sum(0)
    assert max(map(relative_error, actual, expected)) < ERROR[recipe]


@every_recipe
@every_module
def test_strides(kind, recipe):
    x, dy = data(shape=(16, 2, 64))
    x, dy = x[..., ::2], dy[..., :32]
    for grad in (dy.permute(2, 0, 1).contiguous().permute(1, 2, 0), dy[:1, :1].expand(16, 2, 32)):
        expected = step(build(kind), recipe, x.contiguous(), grad.contiguous())
        assert_same(step(build(kind), recipe, x, grad), expected)


@every_recipe
@every_module
def test_a_second_backward_pass_doubles_gradients(kind, recipe):
    module, (x, dy) = build(kind), data()
    step(module, recipe, x, dy)  # delayed scales settle
    module.zero_grad()
    with under(recipe):
        y = module(x.requires_grad_())
    grads = []
    for _ in range(2):
        torch.manual_seed(1)
        y.backward(dy, retain_graph=True)
        grads.append(torch.cat([t.grad.flatten() for t in (x, *module.parameters())]))
    # The first pass moves the delayed scales of gradients between GEMMs.
    assert relative_error(grads[1], 2 * grads[0]) <= (0.05 if recipe == "delayed" else 0)


@every_recipe
@pytest.mark.parametrize("splits", [[32, 0, 64, 0], [0, 0, 0, 0]], ids=str)
def test_idle_experts(splits, recipe):
    module = te.GroupedLinear(4, 32, 32, params_dtype=torch.bfloat16)
    for _ in range(2):
        y, dx, *_ = step(module, recipe, *data(shape=(sum(splits), 32)), m_splits=splits)
    assert y.shape == dx.shape == (sum(splits), 32)
    for name, p in module.named_parameters():
        assert p.grad.isfinite().all() and p.grad.any() == bool(splits[int(name[-1])]), name


@every_recipe
@every_module
def test_an_empty_batch(kind, recipe):
    module = build(kind)
    y, dx, grads = flat(step(module, recipe, *data(shape=(16, 0, 32))))
    assert y.shape == dx.shape == (16, 0, 32) and not grads.any()
    after = step(module, recipe, *data())
    if recipe == "delayed":  # the empty step has set the weights' scales
        assert_accurate(after, kind, recipe, *data())
    else:
        assert_same(after, step(build(kind), recipe, *data()))


@pytest.mark.parametrize("to_empty", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in MODULES if kind != "ops"])
def test_meta_device(kind, to_empty):
    options = dict(init_method=lambda w: nn.init.constant_(w, 0.25), params_dtype=torch.bfloat16)
    if kind in ("mlp", "attention", "layer"):
        options["output_layer_init_method"] = options["init_method"]
    with torch.device("meta"):
        module = MODULES[kind](32, **options)
    assert all(p.is_meta for p in module.parameters())
    if to_empty:
        module.to_empty(device=DEVICE)
    module.reset_parameters()
    for name, p in module.named_parameters():
        assert p.eq(0.25 if p.dim() == 2 else name.endswith("norm_weight")).all(), name
    direct = MODULES[kind](32, **options)
    assert_same(step(module, "delayed", *data()), step(direct, "delayed", *data()))


@every_recipe
@pytest.mark.parametrize("kind", [kind for kind in MODULES if kind != "ops"])
def test_a_cached_weight_keeps_its_own_scale(kind, recipe):
    module, (x, dy) = build(kind), data()
    step(module, recipe, x, dy, is_first_microbatch=True)
    if recipe is not None:
        for weight in (p for p in module.parameters() if p.dim() == 2):
            weight.data.zero_()
    for _ in range(3):
        cached = step(module, recipe, x, dy, is_first_microbatch=False)
        assert_accurate(cached, kind, recipe, x, dy)
    refreshed = step(module, recipe, x, dy, is_first_microbatch=True)
    assert torch.equal(refreshed[0], cached[0]) == (recipe is None)


@every_recipe
@every_module
@pytest.mark.parametrize("scale", [0.0, 1e-38])
def test_zero_and_tiny_tensors(scale, kind, recipe):
    module, (x, dy) = build(kind), data()
    ordinary = [p.detach().clone() for p in module.parameters()]
    results = step(module, recipe, x * scale, dy * scale)
    for p in module.parameters():
        p.data.mul_(scale)
    results += step(module, recipe, x, dy * scale)
    for p, value in zip(module.parameters(), ordinary):
        p.data.copy_(value)
    # A stale scale clips what the next GEMM sees, so each step mends one more GEMM's.
    gemms = {"mlp": 2, "attention": 2, "ops": 2, "layer": 4}.get(kind, 1)
    for _ in range(gemms if recipe == "delayed" and scale else 1):
        results += step(module, recipe, x, dy)
    assert all(t.isfinite().all() for t in results + state_of(module) if t is not None)
    assert_accurate(step(module, recipe, x, dy), kind, recipe, x, dy)


@every_recipe
@every_module
def test_frozen_layers(kind, recipe):
    def gradients(recipe, steps):
        model = nn.Sequential(build(kind).requires_grad_(False), build(kind), build("linear"))
        x, dy = data()
        for _ in range(steps):
            model.zero_grad()
            with under(recipe):
                y = model(x)
            y.backward(dy * 1e-7)
        assert all(p.grad is None for p in model[0].parameters())
        return torch.cat([p.grad.flatten() for p in model[1].parameters()])

    # Each step adapts the delayed scale of one more GEMM on the way back.
    actual = gradients(recipe, 6 if recipe == "delayed" else 1)
    assert relative_error(actual, gradients(None, 1)) < 1.5 * ERROR[recipe]


@every_recipe
@pytest.mark.parametrize("kind", ["linear", "layernorm_linear", "mlp", "grouped", "ops"])
def test_a_frozen_weight_costs_no_gemm(kind, recipe):
    counts = []
    for trained in (False, True):
        with simulate.reference(), FlopCounterMode(display=False) as counter:
            module, (x, dy) = build(kind).requires_grad_(trained), data()
            with under(recipe):
                y = module(x.requires_grad_())
            forward = counter.get_total_flops()
            y.backward(dy)
        counts.append(counter.get_total_flops() / forward)
    assert counts[0] <= 2 < counts[1]
