"""The options of the linear modules and the norms, against float64 PyTorch."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.modules import (
    ERROR,
    build,
    data,
    emulation_is_expected,
    every_linear,
    every_module,
    every_recipe,
    flat,
    step,
    under,
)
from support.reference import ACTIVATIONS, TOLERANCE, assert_matches, norm, randn, randomized
from support.steps import assert_same

pytestmark = emulation_is_expected

NORM_OPTIONS = [
    dict(normalization="RMSNorm", eps=0.5),
    dict(zero_centered_gamma=True, bias=False),
    dict(return_layernorm_output=True, return_bias=True),
    dict(return_layernorm_output=True, normalization="RMSNorm", zero_centered_gamma=True),
]
every_dtype = [dict(params_dtype=dtype) for dtype in TOLERANCE]


def each(options):
    return pytest.mark.parametrize("options", options, ids=str)


def check(module, options, body):
    """`body(p, x)` gives the output without the last bias, and that bias."""

    def reference(p, x):
        if "layer_norm_weight" in p:
            settings = {k: options[k] for k in ("eps", "zero_centered_gamma") if k in options}
            x = norm(x, p["layer_norm_weight"], p.get("layer_norm_bias"), **settings)
        y, bias = body(p, x)
        outputs = [y, bias] if options.get("return_bias") else [y + bias]
        return [*outputs, x] if options.get("return_layernorm_output") else outputs

    x = randn(16, 2, 32, dtype=options.get("params_dtype", torch.float32))
    assert assert_matches(randomized(module), reference, x)[0].dtype == x.dtype


def one_gemm(p, x):
    return F.linear(x, p["weight"]), p.get("bias", 0)


@each([*every_dtype, dict(bias=False), dict(return_bias=True), dict(parallel_mode="row")])
def test_linear(options):
    check(te.Linear(32, 48, **options), options, one_gemm)


@each(every_dtype + NORM_OPTIONS)
def test_layernorm_linear(options):
    check(te.LayerNormLinear(32, 48, **options), options, one_gemm)


@each(
    every_dtype
    + NORM_OPTIONS
    + [dict(activation=name) for name in ACTIVATIONS]
    + [
        dict(
            activation="clamped_swiglu",
            activation_params=dict(limit=0.5, alpha=1.2, glu_linear_offset=0.25),
        )
    ]
)
def test_layernorm_mlp(options):
    def body(p, x):
        z = F.linear(x, p["fc1_weight"], p.get("fc1_bias"))
        z = ACTIVATIONS[options.get("activation", "gelu")](
            z, **options.get("activation_params", {})
        )
        return F.linear(z, p["fc2_weight"]), p.get("fc2_bias", 0)

    check(te.LayerNormMLP(32, 64, **options), options, body)


@pytest.mark.parametrize("splits", [[5, 0, 27], [0, 32, 0], torch.tensor([16, 8, 8])], ids=str)
@each([*every_dtype, dict(bias=False), dict(return_bias=True)])
def test_grouped_linear(options, splits):
    def reference(p, x):
        biases = [p.get(f"bias{i}", 0) for i in range(3)]
        ys = [
            F.linear(rows, p[f"weight{i}"]) for i, rows in enumerate(x.split([*map(int, splits)]))
        ]
        if options.get("return_bias"):
            return torch.cat(ys), biases
        return torch.cat([y + bias for y, bias in zip(ys, biases)])

    module = randomized(te.GroupedLinear(3, 32, 48, **options))
    x = randn(32, 32, dtype=module.weight0.dtype)
    assert_matches(module, reference, x, call=lambda x: module(x, splits))


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@each([*every_dtype, dict(eps=0.5, zero_centered_gamma=True), dict(normalized_shape=(2, 32))])
def test_norms(kind, options):
    module = randomized(kind(**{"normalized_shape": 32, **options}))
    settings = options.get("eps", 1e-5), options.get("zero_centered_gamma", False)
    x = randn(16, 2, 32, dtype=module.weight.dtype)
    assert_matches(module, lambda p, x: norm(x, p["weight"], p.get("bias"), *settings), x)
    assert isinstance(module, getattr(te.ops, kind.__name__))


@pytest.mark.parametrize("kind", [te.Linear, te.LayerNormLinear])
@pytest.mark.parametrize("split", [("a", "b_"), {"a": 16, "b": 32}], ids=str)
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_parameters_split(kind, split, device):
    def body(p, x):
        weight, bias = (torch.cat([p[f"a_{n}"], p[f"b_{n}"]]) for n in ("weight", "bias"))
        return F.linear(x, weight), bias

    module = kind(32, 48, parameters_split=split, device=device)
    module.reset_parameters()
    for twin in (copy.deepcopy(module), module.double().float()):
        assert twin.b_weight.data_ptr() == twin.a_weight.data_ptr() + twin.a_weight.nbytes
    module.a_weight.requires_grad_(False)
    check(module, {}, body)


@pytest.mark.parametrize("shape", [(32,), (2, 2, 8, 32), (0, 32), (3, 0, 32)], ids=str)
@pytest.mark.parametrize("recipe", [None, "delayed"])
@every_linear
def test_any_number_of_dimensions(kind, recipe, shape):
    x, dy = data(shape=shape)
    y, dx, *grads = step(build(kind), recipe, x, dy)
    assert y.shape == dx.shape == shape
    expected = step(build(kind), recipe, x.view(-1, 32), dy.view(-1, 32))
    assert_same([y.view(-1, 32), dx.view(-1, 32), *grads], expected)


@every_module
def test_output_can_change_in_place(kind):
    module, (x, dy) = build(kind), data()
    expected = step(module, None, x, 2 * dy)[1]
    module(x.requires_grad_()).mul_(2).backward(dy)
    assert_same(x.grad, expected)


@pytest.mark.parametrize("recipe", [None, "delayed"])
@every_module
def test_torch_autocast(kind, recipe):
    module, (x, dy) = build(kind, params_dtype=torch.float32), data()
    expected = step(module, None, x.float(), dy.float())
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = step(module, recipe, x.float(), dy)
    assert [each.dtype for each in actual] == [torch.bfloat16] + [torch.float32] * len(actual[1:])
    assert max(map(relative_error, flat(actual), flat(expected))) < ERROR[recipe]


def weights_of(module):
    return [p for p in module.parameters() if p.dim() == 2]


@every_recipe
@pytest.mark.parametrize("kind", ["linear", "layernorm_linear", "mlp", "grouped", "layer"])
def test_fuse_wgrad_accumulation(kind, recipe):
    options = dict(fuse_qkv_params=True) if kind == "layer" else {}
    plain, fused = build(kind, **options), build(kind, fuse_wgrad_accumulation=True, **options)
    for weight in weights_of(fused):
        weight.main_grad = torch.full_like(weight, 9.0, dtype=torch.float32)
    totals = [0] * len(weights_of(plain))
    for seed, first in enumerate((True, False, None)):
        for module in (plain, fused):
            step(module, recipe, *data(seed), is_first_microbatch=first)
        totals = [total + w.grad.float() for total, w in zip(totals, weights_of(plain))]
    for weight, total in zip(weights_of(fused), totals):
        assert weight.grad is None
        assert relative_error(weight.main_grad, total) < 4e-3


@every_linear
def test_main_grad_flags(kind):
    plain, fused = build(kind), build(kind, fuse_wgrad_accumulation=True)
    with pytest.raises(RuntimeError, match="main_grad"):
        step(fused, None, *data())
    for weight in weights_of(fused):
        weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight), False
        weight.overwrite_main_grad = weight.zero_out_wgrad = True
    for module in (plain, fused):
        step(module, None, *data())
    for weight, twin in zip(weights_of(fused), weights_of(plain)):
        assert weight.grad_added_to_main_grad and not weight.grad.any()
        assert relative_error(weight.main_grad, twin.grad) < 4e-3


@every_recipe
@every_linear
def test_delay_wgrad_compute(kind, recipe):
    plain, delayed = build(kind), build(kind, delay_wgrad_compute=True)
    for seed in range(2):
        expected, actual = step(plain, recipe, *data(seed)), step(delayed, recipe, *data(seed))
        assert all(weight.grad is None for weight in weights_of(delayed))
        delayed.backward_dw()
        assert_same([*actual[:2], *(p.grad for p in delayed.parameters())], expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        delayed.backward_dw()


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


@pytest.mark.parametrize("recipe", ["delayed", "current", "block", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["linear", "grouped"])
def test_save_original_input(kind, recipe):
    modules = build(kind), build(kind, save_original_input=True)
    for seed in range(2):
        results, (x, dy) = [], data(seed, scale=1 + seed)
        for keeps, module in enumerate(modules):
            with saved_tensors() as saved:
                results.append(step(module, recipe, x, dy))
            assert any(t.data_ptr() == x.data_ptr() for t in saved) == keeps
        assert_same(*results)


@every_recipe
@every_module
def test_nothing_is_kept_under_no_grad(kind, recipe):
    module, (x, dy) = build(kind), data()
    for mode in (torch.inference_mode, torch.no_grad):
        with saved_tensors() as saved, mode(), under(recipe):
            y = module(x)
        assert not saved and y.grad_fn is None
    assert_same(y, step(module, recipe, x, dy)[0])


def test_settings_can_change_after_construction():
    module, x = randomized(te.LayerNormMLP(32, 64)), randn(32, 32)
    fresh = te.LayerNormMLP(32, 64, eps=0.5, activation="relu")
    fresh.load_state_dict(module.state_dict())
    module.eps, module.activation = 0.5, "relu"
    assert_same(module(x), fresh(x))


def test_without_a_bias_the_attribute_is_empty():
    module = te.Linear(32, 48, bias=False, return_bias=True)
    assert module.bias.numel() == module(randn(32, 32))[1].numel() == 0
    assert list(module.state_dict()) == ["weight", "_extra_state"]


def test_default_initialization():
    module = te.LayerNormMLP(128, 128, zero_centered_gamma=True)
    for name, p in module.named_parameters():
        assert abs(p.std() - 0.023) < 1e-3 if p.dim() == 2 else not p.any(), name


def grouped(splits):
    return te.GroupedLinear(2, 32, 32)(randn(8, 32), splits)


BAD = [
    (lambda: te.Linear(0, 8), ValueError, "in_features.*0"),
    (lambda: te.Linear(8, 2.5), ValueError, "out_features.*2.5"),
    (lambda: te.Linear(8, 8, params_dtype=torch.int8), ValueError, "params_dtype.*int8"),
    (lambda: te.Linear(8, 8, parallel_mode="rows"), ValueError, "parallel_mode.*'rows'"),
    (lambda: te.Linear(8, 8, parameters_split="qk"), ValueError, "parameters_split.*'qk'"),
    (lambda: te.Linear(8, 8, parameters_split=["q", "k", "v"]), ValueError, "parameters_split"),
    (lambda: te.Linear(8, 8, parameters_split={"q": 3}), ValueError, "parameters_split.*3"),
    (lambda: te.Linear(8, 8, symmetric_ar_type="a"), NotImplementedError, "symmetric_ar_type"),
    (lambda: te.Linear(8, 8)([1.0] * 8), TypeError, "tensor, got list"),
    (lambda: te.LayerNormLinear(8, 8, normalization="Batch"), ValueError, "normalization.*'Batch'"),
    (lambda: te.LayerNormMLP(8, 8, activation="tanh"), ValueError, "activation.*'tanh'"),
    (
        lambda: te.LayerNormMLP(8, 8, activation_params={"limit": 1}),
        ValueError,
        "activation_params",
    ),
    (lambda: te.LayerNorm(8)(randn(2, 4)), ValueError, r"8, got \[2, 4\]"),
    (lambda: te.RMSNorm((2, 4))(randn(4, 2)), ValueError, r"normalized_shape.*\[4, 2\]"),
    (lambda: te.RMSNorm(8)(randn(2, 8).long()), TypeError, "dtype.*int64"),
    (lambda: grouped([4, 5]), ValueError, r"m_splits.*8 rows, got \[4, 5\]"),
    (lambda: grouped([9, -1]), ValueError, r"m_splits.*\[9, -1\]"),
    (lambda: grouped([8]), ValueError, r"m_splits must be 2.*\[8\]"),
]


@pytest.mark.parametrize(("action", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_arguments(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize("kind", ["linear", "layernorm_linear", "mlp", "grouped", "layer"])
def test_a_bad_input_changes_nothing(kind):
    module, (x, dy) = build(kind), data()
    for bad, error, message in (
        (x[..., :31], ValueError, r"32, got \[16, 2, 31\]"),
        (x.float(), TypeError, "float32.*bfloat16"),
        (x.to("meta"), ValueError, f"meta.*{DEVICE}"),
    ):
        with pytest.raises(error, match=message), under("delayed"):
            module(bad)
    assert_same(step(module, "delayed", x, dy), step(build(kind), "delayed", x, dy))
