"""The grouped linear stage: one linear layer for each expert, over consecutive groups of rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.cast import grouped as grouped_casts
from ...kernels.cast.cast import IDENTITY
from ...kernels.cast.formats import CastSpec, Encoded, Operand, ScaleRef
from ...kernels.gemm import grouped
from ...kernels.gemm.grouped import GroupedProduct
from ...kernels.gemm.product import Product
from ...kernels.launch import tables
from ...kernels.launch.members import Members, unstacked
from ...kernels.launch.tables import Groups
from ...kernels.moe.sort import groups_from_counts
from ..linear import weights
from ..linear.linear import (
    Linear,
    LinearSetup,
    Saved,
    SavedOperand,
    columns_of,
    frozen_scale,
    write_main_grads,
)
from ..quantization import gathered
from ..quantization.module_inputs import ModuleInputs
from ..quantization.policy import Policy
from ..quantization.unwrapped import Unwrapped, can_unbind
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, WeightStage, check_parameter, check_width
from . import apart


class ExpertsSetup(NamedTuple):
    whole: LinearSetup  # as for one linear layer with all the weights as its parts
    together: bool  # whether the grouped kernels take this policy and these weights


class WithOffsets(NamedTuple):
    """What is saved or delayed, and the table of the groups if only the device has their sizes."""

    work: Any
    offsets: Tensor | None


def suits_grouped_kernels(policy: Policy) -> bool:
    kinds = {"block" if s.scaling == "tile" else s.scaling for s in policy[:3]}
    suits = len(kinds) == 1 and kinds <= set(grouped_casts.SCALINGS) and not policy.calibrating
    # The grouped GEMM would look for a square tile's scale as if the groups had no borders.
    return suits and "tile" not in (policy.input.scaling, policy.gradient.scaling)


def _is_quantized(weight: Any) -> bool:
    return isinstance(weight, Unwrapped) and not gathered.is_gathered(weight)


@dataclass(frozen=True)
class Experts(WeightStage):
    """Takes x, the weights, any biases, and if it `takes_counts`, each expert's number of rows.

    Its first options are a linear stage's.
    """

    weight_names: tuple[str, ...]
    bias_names: tuple[str, ...]
    shape: tuple[int, int]  # an expert's output and input features
    fuse_wgrad: bool
    delay_wgrad: bool
    keep_input: bool
    keep_weight: bool
    quantized: bool  # the weights are, and the grouped kernels cannot read their scales
    count: int
    takes_counts: bool = False  # or else the host has them, in the module's `tokens`
    stacked: bool = False  # the weights are one 3-D tensor
    stacked_bias: bool = False
    transposed: bool = False  # each weight is [in, out]
    gemm: int | None = None  # whose delayed scales all experts share; or else each has its own

    @property
    def stored_shape(self) -> tuple[int, int]:
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape

    @functools.cached_property
    def whole(self) -> Linear:
        options = self.fuse_wgrad, self.delay_wgrad, self.keep_input, self.keep_weight
        shapes = (self.shape,) * len(self.weight_names)
        return Linear(self.weight_names, self.bias_names, shapes, self.gemm or 0, *options)

    def check(
        self, tensors: Sequence[Any], device: torch.device, dtype: torch.dtype | None
    ) -> None:
        first, stack = self.weight_names[0], (self.count,)
        if len(self.shape) != 2:
            raise ValueError(f"{first} must be a matrix for each expert, got {[*tensors[0].shape]}")
        if self.stacked and _is_quantized(stored := tensors[0]):
            splits = can_unbind(stored.scheme, stored.shape)
            if self.transposed or not splits:
                raise NotImplementedError(f"{first} holds all experts: it cannot be in this format")
        shape = stack * self.stacked + tuple(self.stored_shape)
        for name, weight in zip(self.weight_names, tensors):  # one kernel reads them all
            check_parameter(name, weight, shape, device, dtype or tensors[0].dtype, first)
        shape = stack * self.stacked_bias + (self.shape[0],)
        for name, bias in zip(self.bias_names, tensors[len(self.weight_names) :]):
            check_parameter(name, bias, shape, device, dtype, first)

    def prepare(self, setup: Setup) -> ExpertsSetup:
        suits = suits_grouped_kernels(setup.policy)
        return ExpertsSetup(self.whole.prepare(setup), suits and not self.quantized)

    def with_counts(self, module: ModuleInputs, x: Value, tensors: Sequence[Any]) -> ModuleInputs:
        """The module's inputs, with `tokens` for this forward pass."""
        if not self.takes_counts:
            return module
        tokens = groups_from_counts(tensors[-1], math.prod(x.shape[:-1]))
        # A cast of all experts cannot be skipped, so each replay of a CUDA graph makes its own.
        first = module.is_first_microbatch if module.skip is None else None
        return module._replace(tokens=tokens, is_first_microbatch=first, skip=None)

    def with_offsets(self, module: ModuleInputs, saved: WithOffsets, rows: int) -> ModuleInputs:
        """The same for a later pass."""
        if saved.offsets is None:
            return module
        return module._replace(tokens=tables.groups_in(saved.offsets, self.count, rows))

    # The forward pass

    def forward(self, setup: ExpertsSetup, module: ModuleInputs, x: Any, *tensors: Any) -> Forward:
        check_width(self.weight_names[0], self.shape[1], x)
        whole, module, shape = setup.whole, self.with_counts(module, x, tensors), x.shape
        members = tensors[: len(self.weight_names)]
        biases = tensors[len(members) : len(members) + len(self.bias_names)]
        quantized = any(map(_is_quantized, members))
        if not setup.together or quantized or (module.skip is not None and not whole.compiled):
            tensors = *map(gathered.values, members), *biases
            (y,), saved, new_weights = apart.forward(self, whole, module, x, tensors)
            y = lazy.shaped(y, lazy.with_width(shape, self.shape[0]))
        else:
            (y,), saved, new_weights = self._forward_together(whole, module, x, members, biases)
        assert module.tokens is not None
        saved = WithOffsets(saved, module.tokens.offsets if self.takes_counts else None)
        return Forward((y,), saved, new_weights)

    def _forward_together(
        self, setup: LinearSetup, module: ModuleInputs, x: Value,
        members: Sequence[Tensor], biases: Sequence[Any],
    ) -> Forward:  # fmt: skip
        assert module.tokens is not None
        scale_ref, dtype = module.scale_ref("input", self.gemm), x.dtype
        spec, saved_x, shape = setup.input, None, lazy.with_width(x.shape, self.shape[0])
        # Tokens are a top-kth of the size of their gathered copies, so backward gathers again.
        if setup.wgrad and isinstance(x, lazy.Computed) and (source := x.source()):
            spec = CastSpec(spec.scheme)
            saved_x = SavedOperand(None, (source.x,), prologue=source.prologue)
        elif setup.wgrad and setup.input_again:
            x, kept = lazy.savable(x, setup.compiled)
            saved_x = SavedOperand(None, (kept,))
        a, col, _ = lazy.encode_groups(x, module.tokens, spec, scale_ref)
        assert a is not None
        if saved_x is not None:
            saved_x = saved_x._replace(scale=self._frozen_scale(spec, scale_ref, a.data))
        elif setup.wgrad:
            saved_x = SavedOperand(col)
        b, saved_weight, new_weights = self._encode_weights(setup, module, members, dtype)
        bias = None
        if biases:
            each = [lazy.tensor(bias) for bias in biases]
            bias = each[0].contiguous() if self.stacked_bias else torch.stack(each)
        product = GroupedProduct(
            a, b, self.stored_shape, self.transposed, module.tokens, dtype,
            setup.policy.split_forward, bias,
        )  # fmt: skip
        y = lazy.LazyGroupedGemm(shape, dtype, product)
        return Forward((y,), Saved(saved_x, saved_weight), new_weights)

    def _frozen_scale(self, spec: CastSpec, scale_ref: ScaleRef, like: Tensor) -> Tensor | None:
        return frozen_scale(spec.scheme, scale_ref, like, self.count if self.gemm is None else 1)

    def _plain(self, members: Sequence[Tensor], dtype: torch.dtype) -> Members:
        members = [*map(gathered.values, members)]
        return members[0].to(dtype) if self.stacked else [each.to(dtype) for each in members]

    def _cast(self, members: Sequence[Tensor], spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        """`row` is for the forward pass, and `col` for the input's gradient."""
        spec = CastSpec(spec.scheme, spec.col, spec.row) if self.transposed else spec
        encoded = None
        if isinstance(members[0], Unwrapped):
            encoded = gathered.encoded_experts(members, spec, scale_ref)
        if encoded is None:
            plain = [*map(gathered.values, members)]
            encoded = grouped_casts.cast_members(
                plain[0] if self.stacked else plain, spec, scale_ref
            )
        return Encoded(encoded.col, encoded.row) if self.transposed else encoded

    def _encode_weights(
        self, setup: LinearSetup, module: ModuleInputs, members: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> tuple[Any, SavedOperand | None, Any]:  # fmt: skip
        spec, scale_ref, saved = setup.weight, module.scale_ref("weight", self.gemm), None
        if spec.scheme.scaling == "none":
            saved = SavedOperand(None, weights.to_save(members)) if setup.dgrad else None
            return self._plain(members, dtype), saved, ()
        caches = module.is_first_microbatch is not None and not setup.weight_again
        key, kept = self.count if self.gemm is None else self.gemm, None
        if caches:
            matrices = [members[0].flatten(0, 1)] if self.stacked else members
            kept = weights.cached(module, key, spec, matrices)
        if kept is not None and module.skip is not None:
            raise NotImplementedError("cache_quantized_params does not go with compiled experts")
        encoded = kept or self._cast(members, spec, scale_ref)
        assert encoded.row is not None
        weights.warn_if_emulated(spec.scheme, encoded.row.data)
        if setup.dgrad and setup.weight_again:
            scale = self._frozen_scale(spec, scale_ref, encoded.row.data)
            saved = SavedOperand(None, weights.to_save(members), scale)
        elif setup.dgrad:
            saved = SavedOperand(weights.keep_on_device(encoded.col))
        return encoded.row, saved, ((key, encoded),) if caches and not kept else ()

    # The backward pass

    def backward(
        self, setup: ExpertsSetup, module: ModuleInputs, saved: WithOffsets, dy: Value
    ) -> Backward:
        shape = lazy.with_width(dy.shape, self.shape[1])
        module = self.with_offsets(module, saved, math.prod(shape[:-1]))
        if isinstance(saved.work, Saved):
            (dx, *grads), delayed = self._backward_together(setup.whole, module, saved.work, dy)
        else:
            (dx, *grads), delayed = apart.backward(self, setup.whole, module, saved.work, dy)
        delayed = None if delayed is None else WithOffsets(delayed, saved.offsets)
        return Backward((None if dx is None else lazy.shaped(dx, shape), *grads), delayed)

    def _backward_together(
        self, setup: LinearSetup, module: ModuleInputs, saved: Saved, dy: Value
    ) -> Backward:
        policy, tokens, dtype = setup.policy, module.tokens, dy.dtype
        assert tokens is not None
        dy = lazy.matrix(dy).contiguous() if isinstance(dy, Tensor) else dy
        scale_ref = module.scale_ref("grad_output", self.gemm)
        row, col, sums = lazy.encode_groups(dy, tokens, setup.gradient, scale_ref)
        grads, delayed, dx = self.whole.split(None), None, None
        # A new copy of the weights had better be gone before their gradients take memory.
        is_cast = policy.weight.scaling != "none" and saved.weight and saved.weight.columns is None
        if row and saved.weight and is_cast and not self.fuse_wgrad:
            dx, row = self._input_gradient(policy, tokens, saved.weight, row, dtype), None
        if (x := saved.x) and col:
            columns = x.columns
            if columns is None:
                rows, spec = lazy.matrix(x.originals[0]), columns_of(policy.input)
                columns = grouped_casts.cast(
                    rows, tokens, spec, ScaleRef(x.scale), x.prologue or IDENTITY
                ).col
            assert columns is not None
            left, right = (columns, col) if self.transposed else (col, columns)
            delayed = Product(left, right, dtype, policy.split_wgrad)
            if not self.delay_wgrad:
                grads, delayed = self._weight_gradients(module, delayed), None
            del columns, col, left, right  # before the input's gradient takes as much again
        if row and saved.weight:
            dx = self._input_gradient(policy, tokens, saved.weight, row, dtype)
        biases = () if sums is None else (sums,) if self.stacked_bias else unstacked(sums)
        return Backward((dx, *grads, *biases), delayed)

    def _input_gradient(
        self, policy: Policy, tokens: Groups, weight: SavedOperand, dy: Operand, dtype: torch.dtype
    ) -> Tensor:
        b: Any = weight.columns
        if policy.weight.scaling == "none":
            b = self._plain(weight.originals, dtype)
        elif b is None:
            b = self._cast(weight.originals, columns_of(policy.weight), ScaleRef(weight.scale)).col
        shape, split = self.stored_shape, policy.split_dgrad
        return grouped.gemm_rows(
            GroupedProduct(dy, b, shape, not self.transposed, tokens, dtype, split)
        )

    def weight_gradients(
        self, setup: ExpertsSetup, module: ModuleInputs, delayed: WithOffsets
    ) -> Sequence[Tensor | None]:
        module = self.with_offsets(module, delayed, 0)  # these GEMMs have no tiles of rows
        if isinstance(delayed.work, Product):
            return self._weight_gradients(module, delayed.work)
        return apart.weight_gradients(self, setup.whole, module, delayed.work)

    def _weight_gradients(self, module: ModuleInputs, product: Product) -> Sequence[Tensor | None]:
        tokens, homes = module.tokens, module.main_grads
        assert tokens is not None
        if not self.fuse_wgrad:
            whole: Any = grouped.gemm_depth(product, tokens)
            return [whole] if self.stacked else unstacked(whole)
        kinds = {home and (home.target.dtype, home.accumulate) for home in homes}
        if len(kinds) == 1 and (first := homes[0]):
            targets = first.target if self.stacked else [home.target for home in homes if home]
            product = product._replace(dtype=first.target.dtype)
            grouped.gemm_depth(product, tokens, targets, first.accumulate)
        elif homes:
            whole = grouped.gemm_depth(product._replace(dtype=torch.float32), tokens)
            write_main_grads(unstacked(whole), homes)
        return self.whole.split(None)
