"""The linear stage: one layer's three GEMMs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.cast import cast
from ...kernels.cast.formats import (
    HIGH_PRECISION,
    PER_TENSOR,
    CastSpec,
    Encoded,
    Operand,
    ScaleRef,
    Scheme,
)
from ...kernels.gemm.gemm import gemm
from ...kernels.gemm.product import Product
from ..quantization.module_inputs import MainGrad, ModuleInputs
from ..quantization.policy import CUSTOM, Policy
from ..quantization.quantized import own_amax
from ..quantization.unwrapped import Unwrapped
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, WeightStage, check_parameter, check_width
from . import custom, weights
from .weights import Parts


class LinearSetup(NamedTuple):
    """What a linear stage asks of each cast, and which gradients it owes."""

    policy: Policy
    needs: tuple[bool, ...]
    compiled: bool
    dgrad: bool
    wgrad: bool
    input: CastSpec
    weight: CastSpec
    gradient: CastSpec
    #: Whether the backward pass encodes these anew, rather than reading a saved column-wise copy.
    input_again: bool
    weight_again: bool


class SavedOperand(NamedTuple):
    """An operand of a backward GEMM: encoded already, or what it takes to encode it then."""

    columns: Operand | None = None
    originals: tuple[Any, ...] = ()
    scale: Tensor | None = None  # the delayed scale of the forward pass, which has moved on since
    rows: Operand | None = None  # under sequence parallelism: this rank's, to gather and transpose
    prologue: cast.Prologue | None = None  # computes the operand from its original


class Saved(NamedTuple):
    x: SavedOperand | None  # for the weight's gradient
    weight: SavedOperand | None  # for the input's


def frozen_scale(
    scheme: Scheme, scale_ref: ScaleRef, like: Tensor, count: int = 1
) -> Tensor | None:
    """A copy of a delayed scale. While shapes are inferred there is none to copy."""
    if scheme.scaling != "given":
        return None
    scale = scale_ref.scale
    return like.new_empty(count, dtype=torch.float32) if scale is None else scale.clone()


def columns_of(scheme: Scheme, at_once: bool = False) -> CastSpec:
    return CastSpec(scheme, row=False, col=True, at_once=(False, at_once))


def backward_operand(
    policy: Policy, scheme: Scheme, encode: Callable[[CastSpec], Encoded], width: int,
    dtype: torch.dtype, at_once: bool = False,
) -> Operand:  # fmt: skip
    """The columns of a matrix that the forward pass took in `scheme`, from its original."""
    if policy.backward_override is None:
        columns = encode(columns_of(scheme, at_once)).col
    elif policy.backward_override == "high_precision" or scheme.scaling == "none":
        columns = encode(columns_of(HIGH_PRECISION)).col
    else:
        row = encode(CastSpec(scheme)).row
        assert row is not None
        columns = Operand(HIGH_PRECISION, cast.decode(row, dtype)[:, :width].t())
    assert columns is not None
    return columns


def write_main_grads(grads: Sequence[Any], main_grads: Sequence[MainGrad | None]) -> None:
    for grad, home in zip(grads, main_grads):
        if home is not None:
            home.target.add_(grad) if home.accumulate else home.target.copy_(grad)


@dataclass(frozen=True)
class Linear(WeightStage):
    """x @ weight.T + bias. The weight and the bias may each be in parts, from the top down."""

    weight_names: tuple[str, ...]
    bias_names: tuple[str, ...]
    shapes: tuple[Sequence[int], ...]  # of the weight's parts
    gemm: int = 0  # which of its module's GEMMs it is
    fuse_wgrad: bool = False
    delay_wgrad: bool = False
    keep_input: bool = False  # save the input itself, not its encoding
    keep_weight: bool = True  # save the weight's encoding; sharded modules must not
    recast: bool = False  # save no input that a norm or an activation can compute again

    @property
    def in_features(self) -> int:
        return self.shapes[0][-1]

    def check(
        self, tensors: Sequence[Any], device: torch.device, dtype: torch.dtype | None
    ) -> None:
        if bad := [name for name, shape in zip(self.weight_names, self.shapes) if len(shape) != 2]:
            raise ValueError(f"{bad[0]} must be a matrix, got shapes {[*map(list, self.shapes)]}")
        shapes: list[Sequence[int]] = [(rows, self.in_features) for rows, _ in self.shapes]
        shapes += [shape[:1] for shape in self.shapes]
        names = self.weight_names + self.bias_names
        sources = self.weight_names[:1] * len(self.shapes) + self.weight_names
        for name, tensor, shape, source in zip(names, tensors, shapes, sources):
            check_parameter(name, tensor, shape, device, dtype, source)

    def prepare(self, setup: Setup) -> LinearSetup:
        (policy, needs, _), count = setup, len(self.shapes)
        dgrad, wgrad, bgrad = needs[0], any(needs[1 : 1 + count]), any(needs[1 + count :])
        overrides = policy.backward_override is not None
        input_again = overrides or self.keep_input or policy.input.scaling == "none"
        weight_again = overrides or not self.keep_weight or policy.weight.scaling == "none"
        return LinearSetup(
            *setup,
            dgrad,
            wgrad,
            CastSpec(policy.input, col=wgrad and not input_again, at_once=(True, False)),
            CastSpec(policy.weight, col=dgrad and not weight_again, at_once=(True, False)),
            CastSpec(policy.gradient, dgrad, wgrad, bgrad, (True, not self.delay_wgrad)),
            input_again,
            weight_again,
        )

    # The forward pass

    def forward(self, setup: LinearSetup, module: ModuleInputs, x: Any, *tensors: Any) -> Forward:
        if setup.policy.weight is CUSTOM:
            return custom.forward(self, setup, module, x, tensors)
        check_width(self.weight_names[0], self.in_features, x)
        parts, biases = tensors[: len(self.shapes)], tensors[len(self.shapes) :]
        a, saved_x = self.encode_input(setup, module, x)
        b, saved_weight, new_weights = self._encode_weight(setup, module, parts, x.dtype)
        product = Product(a, b, x.dtype, setup.policy.split_forward)
        shape = lazy.with_width(x.shape, sum(rows for rows, _ in self.shapes))
        y = self.output(module, product, weights.joined(biases) if biases else None, shape)
        return Forward((y,), Saved(saved_x, saved_weight), new_weights)

    def output(
        self, module: ModuleInputs, product: Product, bias: Tensor | None, shape: Sequence[int]
    ) -> Value:
        bias = None if bias is None else bias.contiguous()
        return lazy.LazyGemm(shape, product.dtype, product._replace(bias=bias))

    def encode_input(
        self, setup: LinearSetup, module: ModuleInputs, x: Value
    ) -> tuple[Operand, SavedOperand | None]:
        """The forward GEMM's left operand, and what to save for the weight's gradient."""
        scale_ref = module.scale_ref("input", self.gemm)
        if self.recast and setup.wgrad and (source := lazy.source_of(x)):
            row = lazy.encode(x, setup.input._replace(col=False), scale_ref).row
            assert row is not None
            if setup.policy.calibrating and scale_ref.amax is not None:
                cast.raise_amax(row.data, scale_ref.amax)
            scale = frozen_scale(row.scheme, scale_ref, row.data)
            return row, SavedOperand(None, (source.x,), scale, prologue=source.prologue)
        if not setup.input_again:
            row, col, _ = lazy.encode(x, setup.input, scale_ref)
            assert row is not None
            return row, col and SavedOperand(col)
        rows, kept = lazy.savable(x, setup.compiled)
        if setup.policy.calibrating and scale_ref.amax is not None:
            cast.raise_amax(rows, scale_ref.amax)
        row = cast.cast(rows, setup.input, scale_ref).row
        assert row is not None
        if not setup.wgrad:
            return row, None
        return row, SavedOperand(None, (kept,), frozen_scale(row.scheme, scale_ref, rows))

    def _encode_weight(
        self, setup: LinearSetup, module: ModuleInputs, parts: Parts, dtype: torch.dtype
    ) -> tuple[Operand, SavedOperand | None, Any]:
        """The right operand, what to save for the input's gradient, and any weight to cache."""
        scale_ref = module.scale_ref("weight", self.gemm)
        spec, again, new_weights = setup.weight, setup.weight_again, ()
        is_quantized = isinstance(parts[0], Unwrapped)
        if is_quantized and not setup.compiled:
            spec, again = CastSpec(spec.scheme), True
        if module.kept_weights and (kept := dict(module.kept_weights).get(self.gemm)):
            if kept.seen is not None:
                cast.follow_scale(weights.joined(parts), kept, scale_ref)
            encoded = Encoded(kept.row, None)
        elif module.is_first_microbatch is None or again or is_quantized:
            encoded = weights.encode(parts, spec, scale_ref, dtype)
        elif encoded := weights.cached(module, self.gemm, spec, parts):  # type: ignore[assignment]
            if module.skip is not None:
                cast.refresh(encoded, weights.joined(parts), spec.to_keep(), scale_ref, module.skip)
        else:
            encoded = cast.cast(weights.joined(parts), spec.to_keep(), scale_ref)
            new_weights = ((self.gemm, encoded),)  # type: ignore[assignment]
        row, saved = encoded.row, None
        assert row is not None
        if setup.policy.calibrating and scale_ref.amax is not None:
            cast.raise_amax(row.data, scale_ref.amax)
        weights.warn_if_emulated(spec.scheme, row.data)
        if setup.dgrad and again:
            scale = frozen_scale(spec.scheme, scale_ref, row.data)
            saved = SavedOperand(None, weights.to_save(parts), scale)
        elif setup.dgrad:
            saved = SavedOperand(weights.keep_on_device(encoded.col))
        return row, saved, new_weights

    # The backward pass

    def backward(self, setup: LinearSetup, module: ModuleInputs, saved: Any, dy: Value) -> Backward:
        if setup.policy.weight is CUSTOM:
            return custom.backward(self, setup, module, saved, dy)
        return self.gradients(setup, module, saved, dy)

    def gradients(
        self, setup: LinearSetup, module: ModuleInputs, saved: Saved, dy: Value
    ) -> Backward:
        spec, scale_ref = setup.gradient, module.scale_ref("grad_output", self.gemm)
        # Memory peaks in an activation's gradient, so its columns wait until its inputs are freed.
        is_peak = self.recast and isinstance(dy, lazy.ActivationGradient)
        waits = is_peak and spec.row and spec.col and spec.scheme.scaling in PER_TENSOR
        row, col, sums = lazy.encode(dy, spec._replace(col=False) if waits else spec, scale_ref)
        if waits and row is not None:
            col = cast.transposed(row, dy.shape[-1])
        grads, delayed = self.parameter_gradients(setup, module, saved.x, col, sums, dy.dtype)
        dx = self.input_gradient(setup, saved.weight, row, dy.shape, dy.dtype)
        return Backward((dx, *grads), delayed)

    def input_gradient(
        self, setup: LinearSetup, weight: SavedOperand | None, dy: Operand | None,
        shape: Sequence[int], dtype: torch.dtype,
    ) -> lazy.LazyGemm | None:  # fmt: skip
        if weight is None or dy is None:
            return None

        def encode(spec: CastSpec) -> Encoded:
            return weights.encode(weight.originals, spec, ScaleRef(weight.scale), dtype)

        columns = weight.columns or backward_operand(
            setup.policy, setup.weight.scheme, encode, self.in_features, dtype, at_once=True
        )
        product = Product(dy, columns, dtype, setup.policy.split_dgrad)
        return lazy.LazyGemm(lazy.with_width(shape, self.in_features), dtype, product)

    def parameter_gradients(
        self, setup: LinearSetup, module: ModuleInputs, x: SavedOperand | None,
        dy: Operand | None, sums: Tensor | None, dtype: torch.dtype,
    ) -> Backward:  # fmt: skip
        """The gradients of the weight's parts and the bias's, from dy's columns and their sums."""
        grads, delayed = self.split(None), None
        if x is not None and dy is not None:
            product = Product(dy, self.input_columns(setup, x), dtype, setup.policy.split_wgrad)
            if self.delay_wgrad:
                delayed = product
            else:
                grads = self.weight_gradients(setup, module, product)
        return Backward((*grads, *self.split(sums)), delayed)

    def input_columns(self, setup: LinearSetup, x: SavedOperand) -> Operand:
        def encode(spec: CastSpec) -> Encoded:
            if x.prologue is None:
                return lazy.encode(x.originals[0], spec, ScaleRef(x.scale))
            return cast.cast(lazy.matrix(x.originals[0]), spec, ScaleRef(x.scale), x.prologue)

        return x.columns or backward_operand(
            setup.policy, setup.input.scheme, encode, self.in_features, x.originals[0].dtype
        )

    def weight_gradients(
        self, setup: LinearSetup, module: ModuleInputs, product: Product
    ) -> Sequence[Tensor | None]:
        if not self.fuse_wgrad:
            return self.split(gemm(product))
        if len(module.main_grads) == 1 and (home := module.main_grads[0]):
            target = home.target
            gemm(product._replace(dtype=target.dtype), target if home.accumulate else None, target)
        elif module.main_grads:
            whole = gemm(product._replace(dtype=torch.float32))
            write_main_grads(self.split(whole), module.main_grads)
        return self.split(None)

    def split(self, whole: Tensor | None) -> Sequence[Tensor | None]:
        """A gradient, as those of the parts."""
        if whole is None or len(self.shapes) == 1:
            return [whole] * len(self.shapes)
        return whole.split([rows for rows, _ in self.shapes])


@dataclass(frozen=True)
class FrozenLinear(Linear):
    """Its weight is scaled by its own amax, so a copy that is cast once has the same bytes."""

    def prepare(self, setup: Setup) -> LinearSetup:
        policy = setup.policy._replace(weight=own_amax(setup.policy.weight))
        return super().prepare(setup._replace(policy=policy))
