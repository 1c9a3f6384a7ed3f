"""Recipes: plain data that says how a layer's inputs, weights and gradients are quantized.

Checkpoints name these classes, so their module and their names are part of the file format.
"""

import math
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from enum import Enum
from typing import Any, NamedTuple


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """Element types, each with its largest magnitudes as `value.max_fwd` and `value.max_bwd`.

    HYBRID is E4M3 for inputs and weights, and E5M2 for gradients.
    """

    E2M1 = _FormatHelper(6, 6)
    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """Options of one GEMM. A split accumulator is slower, and sums in full fp32 precision."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """Options for quantizing one tensor. `amax_epsilon` is a floor under its measured amax."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


_FAST, _SPLIT = MMParams(False), MMParams(True)
_USUAL: Any = None  # torch.compile cannot trace a constructor with an MMParams for a default
_PLAIN, _POWER_OF_2 = QParams(), QParams(power_2_scale=True)
_GEMMS = ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad")
_FP8_OPERANDS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
_FP4_OPERANDS = ("fp4_quant_fwd_inp", "fp4_quant_fwd_weight", "fp4_quant_bwd_grad")
_FP4_ONLY = ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization")


def _is_set(variable: str) -> bool:
    return os.getenv(variable) == "1"


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass
class Recipe:
    """The base of all recipes. They are mutable, and compare by value.

    `fp8_dpa` runs attention's products in FP8, forward and backward. `fp8_mha` does the same.

    `backward_override` leaves the backward GEMMs and the gradients unquantized. They read the
    original inputs and weights with "high_precision", and the forward pass's rounded ones with
    "dequantized".

    The other keywords are those that clients pass to every recipe. `interval` and
    `override_linear_precision` work only at their defaults. `params_dtype` and `device`, which
    Megatron passes, say nothing about a recipe and are dropped.
    """

    _: KW_ONLY
    backward_override: str | None = os.getenv("NVTE_BACKWARD_OVERRIDE") or None
    interval: InitVar[int] = 1
    override_linear_precision: InitVar[tuple[bool, bool, bool] | None] = (False, False, False)
    params_dtype: InitVar[Any] = None
    device: InitVar[Any] = None

    # For the recipes that do not take these as arguments.
    fp8_format = Format.HYBRID
    fp8_dpa = False
    fp8_mha = False
    fp8_gemm_fprop = _FAST
    fp8_gemm_dgrad = _SPLIT
    fp8_gemm_wgrad = _SPLIT

    def __post_init__(self, interval: int, override: Any, *_: Any) -> None:
        if interval != 1:
            raise NotImplementedError(f"interval={interval!r}: scales are updated at every step")
        if override and (override is True or any(override)):
            raise NotImplementedError(f"override_linear_precision={override!r} is not supported")
        self._derive()
        self.validate()

    def _derive(self) -> None:
        """Fill in the attributes that follow from the arguments."""

    def validate(self) -> None:
        """Raise ValueError for an invalid attribute, or NotImplementedError for an unbuilt one."""
        if self.backward_override is not None:
            is_known = self.backward_override in ("high_precision", "dequantized")
            self._require("backward_override", is_known, "'high_precision' or 'dequantized'")
            if self.delayed():
                self._refuse("backward_override")
            if self.backward_override == "high_precision" and (self.fp8_dpa or self.fp8_mha):
                raise NotImplementedError(
                    "backward_override='high_precision' does not go with fp8_dpa or fp8_mha: "
                    "attention's backward pass must read the rounded operands. Use 'dequantized'"
                )
        is_usable = self.fp8_format is Format.E4M3 or self.fp8_format is Format.HYBRID
        self._require("fp8_format", is_usable, "Format.E4M3 or Format.HYBRID")
        for name in _GEMMS:
            self._require(name, isinstance(getattr(self, name), MMParams), "an MMParams")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            kind = type(self).__name__
            raise ValueError(f"{kind}: {name} must be {wanted}, got {getattr(self, name)!r}")

    def _refuse(self, *names: str) -> None:
        for name in names:
            if value := getattr(self, name):
                kind = type(self).__name__
                raise NotImplementedError(f"{kind}: {name}={value!r} is not supported")

    def _check_operands(self, names: tuple[str, ...], *unused: str) -> None:
        for name in names:
            options = getattr(self, name)
            self._require(name, isinstance(options, QParams), "a QParams")
            floor = options.amax_epsilon
            self._require(name, _is_finite(floor) and floor >= 0, "given an amax_epsilon >= 0")
            for option in unused:
                if getattr(options, option):
                    kind = type(self).__name__
                    raise NotImplementedError(f"{kind}: {name}.{option} is not supported")

    @classmethod
    def delayed(cls) -> bool:
        """Whether this is delayed scaling."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether this is per-tensor current scaling."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether each tensor has one FP8 scale, delayed or current."""
        return issubclass(cls, (DelayedScaling, Float8CurrentScaling))

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether this is FP8 in blocks of 128."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether this is MXFP8."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """Whether this is NVFP4."""
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        """Whether the quantizers come from a user's factory."""
        return issubclass(cls, CustomRecipe)


@dataclass
class DelayedScaling(Recipe):
    """One FP8 scale for each tensor, from the largest magnitudes (amaxes) of earlier steps.

    The scale is `fp8_max / amax / 2**margin`, or the result of
    `scaling_factor_compute_algo(amax, scale, fp8_max, recipe)`. `amax_compute_algo` picks the amax
    from the last `amax_history_len`: "max", "most_recent", or a function of the history.
    `reduce_amax` takes each amax over all ranks of the autocast's group.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    # The environment's value is refused only in use, since every program builds this default.
    backward_override: str | None = field(default=None, kw_only=True)

    def validate(self) -> None:
        super().validate()
        is_sane = _is_finite(self.margin) and abs(self.margin) < 128
        self._require("margin", is_sane, "a number between -127 and 127")
        length, pick = self.amax_history_len, self.amax_compute_algo
        self._require("amax_history_len", isinstance(length, int) and length > 0, "a positive int")
        is_known = callable(pick) or pick in ("max", "most_recent")
        self._require("amax_compute_algo", is_known, "'max', 'most_recent' or a callable")
        rule = self.scaling_factor_compute_algo
        self._require("scaling_factor_compute_algo", rule is None or callable(rule), "a callable")


def _fill_in(recipe: Any, options: QParams, fprop: MMParams) -> None:
    recipe.fp8_quant_fwd_inp = recipe.fp8_quant_fwd_weight = recipe.fp8_quant_bwd_grad = options
    for name, usual in zip(_GEMMS, (fprop, _SPLIT, _SPLIT)):
        if getattr(recipe, name) is _USUAL:
            setattr(recipe, name, usual)


@dataclass
class Float8CurrentScaling(Recipe):
    """One FP8 scale for each tensor, from its own largest magnitude.

    `use_power_2_scales` sets the first value of the `fp8_quant_*` attributes. By default the
    accumulator is fast in the forward GEMM, and split in the others.
    """

    use_power_2_scales: bool = _is_set("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES")
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _USUAL
    fp8_gemm_dgrad: MMParams = _USUAL
    fp8_gemm_wgrad: MMParams = _USUAL
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_quant_fwd_inp: QParams = field(init=False)
    fp8_quant_fwd_weight: QParams = field(init=False)
    fp8_quant_bwd_grad: QParams = field(init=False)

    def _derive(self) -> None:
        _fill_in(self, _POWER_OF_2 if self.use_power_2_scales else _PLAIN, _FAST)

    def validate(self) -> None:
        super().validate()
        self._check_operands(_FP8_OPERANDS, *_FP4_ONLY)


@dataclass
class Float8BlockScaling(Recipe):
    """One FP8 scale for each block: 1x128 at a scaling dim of 1, and 128x128 at 2.

    Scales are powers of 2 unless `use_f32_scales`, which sets the first value of the
    `fp8_quant_*` attributes.
    """

    use_f32_scales: bool = _is_set("NVTE_FP8_BLOCK_SCALING_FP32_SCALES")
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _USUAL
    fp8_gemm_dgrad: MMParams = _USUAL
    fp8_gemm_wgrad: MMParams = _USUAL
    fp8_dpa: bool = False
    fp8_mha: bool = False
    fp8_quant_fwd_inp: QParams = field(init=False)
    fp8_quant_fwd_weight: QParams = field(init=False)
    fp8_quant_bwd_grad: QParams = field(init=False)

    def _derive(self) -> None:
        _fill_in(self, _PLAIN if self.use_f32_scales else _POWER_OF_2, _SPLIT)

    def validate(self) -> None:
        super().validate()
        self._check_operands(_FP8_OPERANDS, *_FP4_ONLY)
        square = None
        for name in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"):
            self._require(name, getattr(self, name) in (1, 2), "1 or 2")
            if getattr(self, name) == 2:
                self._require(name, square is None, f"1 when {square} is 2")
                square = name
        for name in _GEMMS:
            self._require(name, getattr(self, name).use_split_accumulator, "a split accumulator")


@dataclass
class MXFP8BlockScaling(Recipe):
    """One power-of-2 scale for each run of 32 FP8 values. It takes no margin."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    enable_2d_quantization: bool = field(default=False, kw_only=True)

    def validate(self) -> None:
        super().validate()
        self._refuse("margin", "enable_2d_quantization")


@dataclass
class NVFP4BlockScaling(Recipe):
    """4-bit values, with an E4M3 scale for each run of 16 and an fp32 scale for the tensor.

    The weight gradient's operands take a random Hadamard transform, gradients round
    stochastically, and weights share a scale over 16x16 tiles. The `disable_*` arguments turn
    these off, by setting the first value of the `fp4_quant_*` attributes.
    """

    disable_rht: bool = _is_set("NVTE_NVFP4_DISABLE_RHT")
    disable_stochastic_rounding: bool = _is_set("NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING")
    disable_2d_quantization: bool = _is_set("NVTE_NVFP4_DISABLE_2D_QUANTIZATION")
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    row_scaled_activation: bool = _is_set("NVTE_NVFP4_ROW_SCALED_ACTIVATION")
    nvfp4_4over6: str = os.getenv("NVTE_NVFP4_4OVER6", "none")
    fp4_quant_fwd_inp: QParams = field(init=False)
    fp4_quant_fwd_weight: QParams = field(init=False)
    fp4_quant_bwd_grad: QParams = field(init=False)

    fp8_gemm_fprop = _SPLIT

    def _derive(self) -> None:
        rht, stochastic = not self.disable_rht, not self.disable_stochastic_rounding
        self.fp4_quant_fwd_inp = QParams(random_hadamard_transform=rht)
        self.fp4_quant_fwd_weight = QParams(fp4_2d_quantization=not self.disable_2d_quantization)
        self.fp4_quant_bwd_grad = QParams(
            random_hadamard_transform=rht, stochastic_rounding=stochastic
        )

    def validate(self) -> None:
        self._require("fp4_format", self.fp4_format is Format.E2M1, "Format.E2M1")
        self._require("fp8_format", self.fp8_format is Format.E4M3, "Format.E4M3")
        super().validate()
        self._refuse("row_scaled_activation")
        if self.nvfp4_4over6 != "none":
            self._refuse("nvfp4_4over6")
        self._check_operands(_FP4_OPERANDS, "power_2_scale", "amax_epsilon")
        # The transform cancels in the weight gradient only if both of its operands take it.
        on_input, on_weight, on_grad = (
            getattr(self, name).random_hadamard_transform for name in _FP4_OPERANDS
        )
        self._require("fp4_quant_fwd_weight", not on_weight, "without a Hadamard transform")
        self._require("fp4_quant_bwd_grad", on_grad == on_input, "transformed as the input is")


@dataclass
class CustomRecipe(Recipe):
    """Quantizers made by `qfactory(role)`.

    Each GEMM asks once for each of its five tensors, with a `QuantizerRole`. The factory returns a
    quantizer; None or an `IdentityQuantizer` keeps high precision. `Fp8Padding` pads to
    `quantization_alignment` rows.
    """

    qfactory: Callable[..., Any]
    fp8_dpa: bool = False
    fp8_mha: bool = False
    _: KW_ONLY
    fp8_format: Format = Format.HYBRID
    quantization_alignment: int = 128

    def validate(self) -> None:
        super().validate()
        self._refuse("fp8_dpa", "fp8_mha")
        self._require("qfactory", callable(self.qfactory), "a callable")
        rows = self.quantization_alignment
        self._require("quantization_alignment", isinstance(rows, int) and rows > 0, "an int > 0")
