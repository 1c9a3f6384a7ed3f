import copy
import dataclasses
import pickle

import pytest
import torch

from transformer_engine.common.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    QParams,
)

PREDICATES = {
    DelayedScaling: {"delayed", "float8_per_tensor_scaling"},
    Float8CurrentScaling: {"float8_current_scaling", "float8_per_tensor_scaling"},
    Float8BlockScaling: {"float8_block_scaling"},
    MXFP8BlockScaling: {"mxfp8"},
    NVFP4BlockScaling: {"nvfp4"},
}


@pytest.mark.parametrize("kind", PREDICATES)
def test_predicates_hold_for_subclasses(kind):
    recipe = type("Mine", (kind,), {})()
    names = {"custom"}.union(*PREDICATES.values())
    assert {name for name in names if getattr(recipe, name)()} == PREDICATES[kind]


@pytest.mark.parametrize("kind", PREDICATES)
def test_recipes_are_values(kind):
    recipe = kind()
    assert recipe == kind() == copy.deepcopy(recipe) == pickle.loads(pickle.dumps(recipe))
    assert recipe == dataclasses.replace(recipe)
    recipe.fp8_format = Format.E5M2
    assert recipe != kind()
    with pytest.raises(ValueError, match=r"fp8_format.*E5M2"):
        recipe.validate()


def test_positional_arguments():
    recipe = DelayedScaling(2, Format.E4M3, 16, "most_recent")
    assert (recipe.margin, recipe.amax_history_len, recipe.fp8_format.value.max_bwd) == (2, 16, 448)
    assert CustomRecipe(print).qfactory is print


def test_arguments_set_the_operands_options():
    assert Float8CurrentScaling(True).fp8_quant_bwd_grad == QParams(power_2_scale=True)
    assert Float8BlockScaling().fp8_quant_fwd_inp.power_2_scale
    assert not Float8BlockScaling(use_f32_scales=True).fp8_quant_fwd_weight.power_2_scale
    recipe = Float8CurrentScaling(fp8_gemm_wgrad=MMParams(False))
    assert recipe.fp8_gemm_fprop == recipe.fp8_gemm_wgrad == MMParams(False)
    assert recipe.fp8_gemm_dgrad == MMParams(True)
    recipe = NVFP4BlockScaling(disable_rht=True)
    assert recipe.fp4_quant_fwd_inp == QParams()
    assert recipe.fp4_quant_fwd_weight == QParams(fp4_2d_quantization=True)
    assert recipe.fp4_quant_bwd_grad == QParams(stochastic_rounding=True)


def test_operands_options_count_in_comparisons():
    recipe = Float8CurrentScaling()
    recipe.fp8_quant_fwd_inp = QParams(amax_epsilon=1e-3)
    recipe.validate()
    assert recipe != Float8CurrentScaling()
    recipe.fp8_quant_fwd_inp = QParams(stochastic_rounding=True)
    with pytest.raises(NotImplementedError, match="stochastic_rounding"):
        recipe.validate()


@pytest.mark.parametrize("kind", [DelayedScaling, MXFP8BlockScaling])
def test_clients_keywords(kind):
    old = dict(interval=1, override_linear_precision=[False] * 3)
    assert kind(**old, params_dtype=torch.bfloat16, device=0) == kind()
    with pytest.raises(TypeError, match="margn"):
        kind(margn=1)


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [
        (DelayedScaling, "interval", 2, NotImplementedError),
        (DelayedScaling, "override_linear_precision", (False, False, True), NotImplementedError),
        (DelayedScaling, "backward_override", "dequantized", NotImplementedError),
        (Float8BlockScaling, "backward_override", "bf16", ValueError),
        (MXFP8BlockScaling, "enable_2d_quantization", True, NotImplementedError),
        (MXFP8BlockScaling, "margin", 1, NotImplementedError),
        (NVFP4BlockScaling, "nvfp4_4over6", "all", NotImplementedError),
        (NVFP4BlockScaling, "row_scaled_activation", True, NotImplementedError),
        (DelayedScaling, "margin", float("nan"), ValueError),
        (DelayedScaling, "fp8_format", "HYBRID", ValueError),
        (DelayedScaling, "amax_history_len", 0, ValueError),
        (DelayedScaling, "amax_compute_algo", "mean", ValueError),
        (DelayedScaling, "scaling_factor_compute_algo", 3, ValueError),
        (Float8CurrentScaling, "fp8_gemm_fprop", True, ValueError),
        (Float8BlockScaling, "grad_block_scaling_dim", 2, ValueError),
        (Float8BlockScaling, "x_block_scaling_dim", 3, ValueError),
        (Float8BlockScaling, "fp8_gemm_wgrad", MMParams(False), ValueError),
        (NVFP4BlockScaling, "fp4_format", Format.E4M3, ValueError),
        (CustomRecipe, "qfactory", None, ValueError),
    ],
)
def test_refusals_name_the_argument_and_value(kind, name, value, error):
    with pytest.raises(error) as caught:
        kind(**{name: value})
    assert name in str(caught.value) and repr(value) in str(caught.value)


@pytest.mark.parametrize("kind", PREDICATES)
def test_built_inside_compiled_code(kind):
    def scale(x):
        return x * kind(fp8_format=Format.E4M3).fp8_format.value.max_bwd

    assert torch.compile(scale, fullgraph=True, backend="eager")(torch.ones(())) == 448
