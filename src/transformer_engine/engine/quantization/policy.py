"""The one place that asks which recipe is active: a recipe lowers to a policy."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ...common import recipe as recipes
from ...kernels.cast.formats import E2M1, E4M3, E5M2, HIGH_PRECISION, Scheme
from .role import QuantizerRole


def in_layer(scheme: Scheme) -> Scheme:
    """The scheme as a layer uses it: an overflow must reach the loss and the gradient scaler."""
    return scheme if scheme.scaling in ("none", "custom") else scheme._replace(inf_to_nan=True)


class AttentionPolicy(NamedTuple):
    """What `fp8_dpa` comes to."""

    is_delayed: bool  # or else each group of heads is scaled by its own amax
    epsilon: float  # the least such amax
    backward: bool  # that pass is in FP8 too


class _PolicyFields(NamedTuple):
    input: Scheme = HIGH_PRECISION
    weight: Scheme = HIGH_PRECISION
    gradient: Scheme = HIGH_PRECISION
    split_forward: bool = False
    split_dgrad: bool = True
    split_wgrad: bool = True
    calibrating: bool = False  # in high precision, record amaxes for delayed scaling
    backward_override: str | None = None  # as a recipe's
    attention: AttentionPolicy | None = None  # None leaves it in high precision


class Policy(_PolicyFields):
    """How a linear layer encodes its operands, and which of its GEMMs split their sums.

    Its schemes pass through `in_layer`, whether they come from a recipe or from quantizers.
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Policy":
        fields = _PolicyFields(*args, **kwargs)
        if fields.backward_override is not None:
            fields = fields._replace(gradient=HIGH_PRECISION)
        is_random = fields.input.stochastic or fields.weight.stochastic
        if is_random and fields.backward_override == "dequantized":
            raise NotImplementedError(
                "backward_override='dequantized' cannot repeat stochastic_rounding of an input or "
                "a weight"
            )
        return cls._make((*map(in_layer, fields[:3]), *fields[3:]))


class Schedule(NamedTuple):
    """How delayed scaling updates its scales."""

    length: int
    margin: float
    amax_algorithm: str | Callable[..., Any]
    scale_algorithm: Callable[..., Any] | None
    reduce: bool
    largest: tuple[float, float]  # of the forward and backward formats


#: Policies by name. torch.compile guards on the name, so equal recipes share compiled code.
POLICIES: dict[str, Policy] = {}


def name_of(policy: Policy) -> str:
    POLICIES.setdefault(name := repr(policy), policy)
    return name


NO_POLICY = name_of(Policy())
CALIBRATING = name_of(Policy(calibrating=True))
#: As a policy's weight scheme: each GEMM takes its schemes from quantizers of its own.
CUSTOM = Scheme("custom")


def _elements(recipe: Any) -> tuple[Any, Any, Any]:
    return E4M3, E4M3, E5M2 if recipe.fp8_format == recipes.Format.HYBRID else E4M3


def _configured(recipe: Any, scalings: list[str]) -> Policy:
    options = recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad
    x, weight, gradient = (
        Scheme(scaling, dtype, bool(each.power_2_scale), float(each.amax_epsilon))
        for scaling, dtype, each in zip(scalings, _elements(recipe), options)
    )
    gemms = recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad
    return Policy(x, weight, gradient, *(bool(gemm.use_split_accumulator) for gemm in gemms))


def _uniform(recipe: Any, scaling: str) -> Policy:
    x, weight, gradient = (Scheme(scaling, dtype) for dtype in _elements(recipe))
    return Policy(x, weight, gradient)


def _blocks(recipe: Any) -> Policy:
    dims = recipe.x_block_scaling_dim, recipe.w_block_scaling_dim, recipe.grad_block_scaling_dim
    return _configured(recipe, ["block" if dim == 1 else "tile" for dim in dims])


def _nvfp4(recipe: Any) -> Policy:
    x, weight, gradient = (
        Scheme(
            "nv_tile" if each.fp4_2d_quantization else "nv",
            E2M1,
            hadamard=bool(each.random_hadamard_transform),
            stochastic=bool(each.stochastic_rounding),
        )
        for each in (
            recipe.fp4_quant_fwd_inp,
            recipe.fp4_quant_fwd_weight,
            recipe.fp4_quant_bwd_grad,
        )
    )
    return Policy(x, weight, gradient, split_forward=True)


_LOWERINGS: dict[type, Callable[[Any], Policy]] = {
    recipes.DelayedScaling: lambda recipe: _uniform(recipe, "given"),
    recipes.Float8CurrentScaling: lambda recipe: _configured(recipe, ["tensor"] * 3),
    recipes.Float8BlockScaling: _blocks,
    recipes.MXFP8BlockScaling: lambda recipe: _uniform(recipe, "mx"),
    recipes.NVFP4BlockScaling: _nvfp4,
    recipes.CustomRecipe: lambda recipe: Policy(weight=CUSTOM),
}


def kind_of(recipe: Any) -> type | None:
    """The built-in class of a recipe, which may be a client's subclass."""
    return next((kind for kind in _LOWERINGS if isinstance(recipe, kind)), None)


def _attention(
    recipe: Any, kind: type, scheme: Scheme, other: str, in_backward: bool
) -> AttentionPolicy | None:
    """Attention's policy, given the linear layers' input scheme and the environment's settings."""
    if other == "F16":
        return None
    if other and other != "Float8CurrentScaling" and other != kind.__name__:
        raise NotImplementedError(
            f"NVTE_DPA_FP8_RECIPE={other} does not go with {type(recipe).__name__}: "
            "use F16 or Float8CurrentScaling"
        )
    is_delayed = scheme.scaling == "given" and other != "Float8CurrentScaling"
    return AttentionPolicy(is_delayed, scheme.epsilon, in_backward and not recipe.backward_override)


class _ByValue(tuple[Any, ...]):
    """A recipe's type and settings, as a cache key that carries the recipe along."""

    recipe: Any


@functools.lru_cache(maxsize=64)
def _lower(key: _ByValue, *environment: Any) -> tuple[str, Schedule | None]:
    recipe = key.recipe
    recipe.validate()
    if (kind := kind_of(recipe)) is None:
        raise NotImplementedError(f"recipe {type(recipe).__name__} is not supported")
    schedule = None
    if kind is recipes.DelayedScaling:
        schedule = Schedule(
            recipe.amax_history_len,
            recipe.margin,
            recipe.amax_compute_algo,
            recipe.scaling_factor_compute_algo,
            recipe.reduce_amax,
            (recipe.fp8_format.value.max_fwd, recipe.fp8_format.value.max_bwd),
        )
    policy = _LOWERINGS[kind](recipe)._replace(backward_override=recipe.backward_override)
    if environment:
        policy = policy._replace(attention=_attention(recipe, kind, policy.input, *environment))
    return name_of(Policy(*policy)), schedule


def lower(recipe: recipes.Recipe) -> tuple[str, Schedule | None]:
    """The name of a recipe's policy, and its schedule if it has one."""
    if not isinstance(recipe, recipes.Recipe):
        raise TypeError(f"recipe must be a Recipe such as DelayedScaling(), got {recipe!r}")
    key = _ByValue((type(recipe), *[item for item in vars(recipe).items() if item[1].__hash__]))
    key.recipe = recipe
    if recipe.fp8_dpa or recipe.fp8_mha:
        other, backward = os.getenv("NVTE_DPA_FP8_RECIPE", ""), os.getenv("NVTE_FP8_DPA_BWD")
        return _lower(key, other, backward != "0")
    return _lower(key)


def check_environment(schedule: Schedule | None) -> None:
    """Refuse to run delayed scaling if the environment asks for an option that it lacks."""
    if schedule is not None and (asked := recipes.Recipe.backward_override):
        raise NotImplementedError(f"DelayedScaling does not go with NVTE_BACKWARD_OVERRIDE={asked}")


def is_native(quantizer: Any) -> bool:
    """Whether a quantizer's `scheme()` and `scale_ref(device)` can stand in for calling it."""
    return hasattr(quantizer, "is_native") and quantizer.is_native()


def weight_scheme(recipe: Any) -> Scheme:
    """How a recipe encodes weights."""
    scheme = POLICIES[lower(recipe)[0]].weight
    if scheme is not CUSTOM:
        return scheme
    if not is_native(quantizer := recipe.qfactory(QuantizerRole("linear", "weight"))):
        raise NotImplementedError(
            f"quantized parameters need a built-in quantizer, but qfactory gave {quantizer!r}"
        )
    return in_layer(quantizer.scheme())
