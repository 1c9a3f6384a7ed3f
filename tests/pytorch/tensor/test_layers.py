"""Quantizers and quantized tensors at the edges of layers."""

import collections

import pytest
import torch
from torch.testing import assert_close

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from transformer_engine.common import recipe

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
MODULES = {
    "linear": lambda: te.Linear(48, 40),
    "split": lambda: te.LayerNormLinear(48, 40, parameters_split=("a", "b")),
    "mlp": lambda: te.LayerNormMLP(48, 40),
    "experts": lambda: te.GroupedLinear(2, 48, 40),
}
pytestmark = pytest.mark.filterwarnings("ignore:This recipe has no native GEMM")


class Quarters(te.Quantizer):
    def __init__(self):
        super().__init__(rowwise=True, columnwise=True)

    def quantize_impl(self, tensor):
        return (tensor * 4).round() / 4


def current(role):
    return te.Float8CurrentScalingQuantizer(E5M2 if "grad" in role else E4M3, DEVICE)


def blocks(role):
    dim = 1 + (role == "linear_weight")
    return te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=dim)


def mixed(role):
    if role == "linear_input":
        return Quarters()
    return te.Float8Quantizer(*torch.tensor([[16.0], [0.0]], device=DEVICE), E4M3)


def build(kind):
    torch.manual_seed(0)
    return MODULES[kind]()


def operands():
    torch.manual_seed(1)
    return torch.randn(4, 6, 48, device=DEVICE, requires_grad=True)


def step(module, used, call=None, **options):
    x = operands()
    splits = [[7, 17]] if isinstance(module, te.GroupedLinear) else []
    with te.autocast(used is not None, recipe=used):
        y = (module if call is None else call)(x, *splits, **options)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], torch.randn_like(y))]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    ("factory", "same"),
    [(current, recipe.Float8CurrentScaling()), (blocks, recipe.Float8BlockScaling())],
)
def test_built_in_quantizers_give_the_built_in_recipe(kind, factory, same):
    for pair in zip(step(build(kind), recipe.CustomRecipe(factory)), step(build(kind), same)):
        assert relative_error(*pair) <= (1e-3 if DEVICE == "cuda" or kind == "experts" else 0)


def test_each_gemm_keeps_its_own_quantizers_and_their_state():
    made = collections.defaultdict(list)

    def factory(role):
        made[role].append(mixed(""))
        return made[role][-1]

    module = build("mlp")
    for _ in range(2):
        step(module, recipe.CustomRecipe(factory))
    assert [len(each) for each in made.values()] == [2] * 5
    for quantizer, weight in zip(made["linear_weight"], (module.fc1_weight, module.fc2_weight)):
        assert quantizer.amax == weight.abs().max()


def test_any_other_quantizer_is_called():
    module, q = build("linear"), Quarters()
    torch.nn.init.normal_(module.weight)
    actual = step(module, recipe.CustomRecipe(lambda role: q))
    x = q(operands().detach()).flatten(0, 1)
    dy, weight = torch.randn(24, 40, device=DEVICE), q(module.weight.detach())
    expected = x @ weight.T, q(dy) @ weight, q(dy).T @ x, dy.sum(0)
    for found, value in zip(actual, expected):
        assert_close(found.view_as(value), value)


def test_bad_factories():
    def transformed(role):
        return te.NVFP4Quantizer(with_rht=role == "linear_input", with_post_rht_amax=True)

    with pytest.raises(TypeError, match="linear_input"):
        step(build("linear"), recipe.CustomRecipe(lambda role: 3))
    with pytest.raises(ValueError, match="with_rht"):
        step(build("linear"), recipe.CustomRecipe(transformed))
    with pytest.raises(NotImplementedError, match="built-in"):
        te.quantized_model_init(recipe=recipe.CustomRecipe(lambda role: Quarters())).__enter__()


@pytest.mark.parametrize(("factory", "kind"), [(mixed, "mlp"), (blocks, "experts")])
def test_a_custom_recipe_compiles(factory, kind):
    torch.compiler.reset()
    module, used = build(kind), recipe.CustomRecipe(factory)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same(step(module, used, compiled), step(module, used))


@pytest.mark.parametrize("kind", ["linear", "split"])
@pytest.mark.parametrize(
    ("used", "factory"),
    [
        (recipe.Float8CurrentScaling(), current),
        (recipe.Float8BlockScaling(), blocks),
        (recipe.CustomRecipe(current), current),
    ],
)
def test_fp8_output_and_fp8_grad(kind, used, factory):
    y, dx, *rest = step(build(kind), used, fp8_output=True, fp8_grad=True)
    plain_y, plain_dx, *plain_rest = step(build(kind), used)
    assert isinstance(y, te.QuantizedTensor) and isinstance(dx, te.QuantizedTensor)
    assert_same(y.dequantize(), factory("linear_output")(plain_y).dequantize())
    assert_same(dx.dequantize(), factory("linear_grad_input")(plain_dx).dequantize())
    assert_same(rest, plain_rest)


def test_they_have_delayed_scales_of_their_own_and_need_autocast():
    module = build("linear")
    assert_same(step(module, None, fp8_output=True, fp8_grad=True), step(module, None))
    y, dx, *_ = step(build("linear"), recipe.DelayedScaling())
    step(module, recipe.DelayedScaling(), fp8_output=True, fp8_grad=True)
    assert_close(module.fp8_meta["scaling_fwd"].scale[2], 448 / y.abs().max())
    assert_close(module.fp8_meta["scaling_bwd"].scale[1], 57344 / dx.abs().max())


@pytest.mark.parametrize("used", [recipe.Float8CurrentScaling(), recipe.MXFP8BlockScaling()])
def test_the_next_layer_reads_the_bytes_that_it_would_have_made(used):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([te.Linear(48, 40, bias=False), te.Linear(40, 16)])

    def chain(x, on):
        return layers[1](layers[0](x, fp8_output=on), fp8_grad=on)

    assert_same(step(layers, used, chain, on=True), step(layers, used, chain, on=False))
    if not used.mxfp8():
        compiled = torch.compile(chain, fullgraph=True, backend="aot_eager")
        for pair in zip(step(layers, used, compiled, on=True), step(layers, used, chain, on=True)):
            assert relative_error(*pair) < 1e-3


@pytest.mark.parametrize("used", [None, recipe.Float8CurrentScaling(), recipe.NVFP4BlockScaling()])
def test_a_quantized_input_of_any_format(used):
    module, q = build("linear"), current("")
    for pair in zip(step(module, used, lambda x: module(q(x))), step(module, None)):
        assert relative_error(*pair) < (0.3 if used and used.nvfp4() else 0.1)
