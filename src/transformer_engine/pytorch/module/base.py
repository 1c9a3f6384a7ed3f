"""The base of the modules that have GEMMs: scales, checkpoints, weights and their sharding."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _torch_private as private
from ...engine.distributed import collectives
from ...engine.linear import linear, main_grad
from ...engine.linear.overlap import OverlappedLinear
from ...engine.linear.parallel import ParallelLinear
from ...engine.quantization.unwrapped import can_unbind
from ...engine.runtime.chain import Chain
from ...engine.stages.basic import Norm
from ..tensor import model_init
from ..tensor.coded import CodedTensor
from ..utils import default_device, divide, one_of, positive
from . import expert_shards, split_state
from .chained import ParameterModule, required
from .scaled import FP8Meta as FP8Meta
from .scaled import ScaledModule
from .userbuffers import UserBufferQuantizationMode as UserBufferQuantizationMode
from .userbuffers import destroy_ub as destroy_ub
from .userbuffers import initialize_ub as initialize_ub

default_init = functools.partial(nn.init.normal_, mean=0.0, std=0.023)


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """A gradient that only makes autograd's hooks run. All of one shape share their memory."""
    return main_grad.dummy_gradient(
        shape, dtype, torch.empty(0, device=default_device()).device, zero
    )


def _keeping_bytes(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """As `convert`, but a quantized tensor stays one, with the bytes that it has."""
    result = convert(tensor)
    if isinstance(tensor, CodedTensor) and not isinstance(result, CodedTensor):
        return tensor.moved(result.device, result.dtype)
    return result


def _split_along(dim: int) -> dict[str, Any]:
    """The attributes by which Megatron knows a parameter that tensor parallelism splits."""
    return dict(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


def returned_bias(parts: Sequence[Tensor], out: Tensor) -> Tensor:
    """What `return_bias` gives beside `out`: the bias in its dtype, or an empty tensor."""
    if not parts:
        return out.new_empty(0)
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).to(out.dtype)


class TransformerEngineBaseModule(ParameterModule, ScaledModule):
    """What `Linear`, `LayerNormLinear`, `LayerNormMLP` and `GroupedLinear` share."""

    _features: int  # of the input, on this rank
    _is_transposed = False  # its weight is [in, out]
    _is_fsdp_managed_module = False  # FSDP sets it: the weight's encoding must then not be saved
    _recasts = False  # see `recast_in_backward`
    ub_overlap_ag = ub_overlap_rs = False

    def __init__(
        self,
        gemms: int = 1,
        *,
        name: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        bias: bool = True,
        return_bias: bool = False,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        symmetric_ar_type: str | None = None,
        ub_name: str | None = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
    ) -> None:
        super().__init__(gemms)
        if symmetric_ar_type is not None:
            raise NotImplementedError(f"symmetric_ar_type={symmetric_ar_type!r} is not supported")
        self.name, self.ub_name = name, ub_name
        self.ub_overlap_ag, self.ub_overlap_rs = ub_overlap_ag, ub_overlap_rs
        self.tp_group = tp_group
        self.tp_size = (
            positive("tp_size", tp_size) if tp_group is None else dist.get_world_size(tp_group)
        )
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.use_bias, self.return_bias = bool(bias), return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.save_original_input = save_original_input
        self._weight_names: list[tuple[str, ...]] = []  # the parts of each GEMM's weight
        self._bias_names: list[tuple[str, ...]] = []
        self._wgrad_hooks: list[Callable[[], Any]] = []

    # Building

    def _before_setting(self, name: str, value: Any) -> None:
        if name == "normalization":
            one_of(name, value, ("LayerNorm", "RMSNorm"))

    def _add_norm(
        self, features: int, normalization: str, eps: float, zero_centered_gamma: bool, **where: Any
    ) -> None:
        features = positive("the number of input features", features)
        self.normalization = normalization
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        tags: dict[str, Any] = dict(sequence_parallel=self.sequence_parallel)
        start = nn.init.zeros_ if zero_centered_gamma else nn.init.ones_
        self._add_parameter("layer_norm_weight", torch.empty(features, **where), start, **tags)
        if normalization == "LayerNorm":
            self._add_parameter(
                "layer_norm_bias", torch.empty(features, **where), nn.init.zeros_, **tags
            )
        else:
            self.layer_norm_bias = None

    def _add_linear(
        self,
        parts: Sequence[tuple[str, str, int]],
        features: int,
        mode: str | None,
        init_method: Callable[[Tensor], Any] | None,
        **where: Any,
    ) -> None:
        """Add a GEMM. Each part has its weight's name, its bias's, and its rows on this rank."""
        self._add_weights({name: (n, features) for name, _, n in parts}, mode, init_method, **where)
        self._add_biases({name: (rows,) for _, name, rows in parts}, mode, **where)

    def _add_weights(
        self, shapes: dict[str, Sequence[int]], mode: str | None,
        init_method: Callable[[Tensor], Any] | None, **where: Any,
    ) -> None:  # fmt: skip
        """The parts of one weight. One with three dimensions holds a matrix for each expert."""
        self._weight_names.append(tuple(shapes))
        setting = model_init.current_setting()
        for name, shape in shapes.items():
            is_stack = setting is not None and len(shape) > 2
            if is_stack and not (name == "weight" and can_unbind(setting.spec.scheme, shape)):  # type: ignore[union-attr]
                raise NotImplementedError(
                    f"quantized_model_init cannot store {name}, which holds all the experts. Only "
                    "GroupedLinear's can be, in MXFP8 or NVFP4, if 32 divides out_features"
                )
            tags = _split_along(len(shape) - 2 + (mode == "row"))
            if self.delay_wgrad_compute:  # Megatron then waits for `backward_dw` to read `grad`
                tags["skip_backward_post_hook"] = True
            weight = torch.empty(shape, **where)
            self._add_parameter(name, weight, init_method or default_init, setting, **tags)

    def _add_biases(self, shapes: dict[str, Sequence[int]], mode: str | None, **where: Any) -> None:
        """The parts of one bias, or empty tensors if the module has none."""
        self._bias_names.append(tuple(shapes))
        for name, shape in shapes.items():
            tags = _split_along(len(shape) - 1) if mode == "column" else {}
            if mode == "row":
                tags = dict(sequence_parallel=self.sequence_parallel)
            if self.use_bias:
                self._add_parameter(name, torch.empty(shape, **where), nn.init.zeros_, **tags)
            else:
                setattr(self, name, torch.empty(0, **where))

    def _shard(self, name: str, size: int, is_split: bool) -> int:
        size = positive(name, size)
        return divide(name, size, "tp_size", self.tp_size) if is_split else size

    def _set_features(self, in_features: int, out_features: int, parallel_mode: str | None) -> None:
        self.parallel_mode = one_of("parallel_mode", parallel_mode, (None, "column", "row"))
        self.in_features = self._shard("in_features", in_features, parallel_mode == "row")
        self.out_features = self._shard("out_features", out_features, parallel_mode == "column")
        self._features = self.in_features

    # Adding stages

    def _group(self) -> Any:
        """The process group of the module's collectives, or None if it has none."""
        if self.tp_size == 1 or not self._communicates():
            return None
        if self.tp_group is None:
            raise RuntimeError(
                f"tp_size is {self.tp_size}, but there is no process group: "
                "pass tp_group, or call set_tensor_parallel_group"
            )
        return self.tp_group

    def _communicates(self) -> bool:
        return False

    def _extend_norm(self, chain: Chain, x: int) -> int:
        centered, known = self.normalization == "LayerNorm", self._parameters
        names, tensors = ("layer_norm_weight", "layer_norm_bias")[: 1 + centered], []
        for name in names:
            tensors.append(known[name] if name in known else getattr(self, name))
        if tensors[-1] is None:
            names, tensors = names[:1], tensors[:1]
        width = self._features
        if chain.values[x] is not None:
            x = self._enter(chain, x, width, tensors[0])
        options = names, (width,), centered, float(self.eps), bool(self.zero_centered_gamma)
        return chain.add(Norm, options, (x,), tensors)

    def _extend_linear(
        self, chain: Chain, x: int, gemm: int, mode: str | None, adds_bias: bool,
        bias: Tensor | None = None,
    ) -> tuple[int, Sequence[Tensor]]:  # fmt: skip
        """Add a GEMM. Returns its output, and the parts of its bias unless it `adds_bias`.

        `bias` is another module's, to add in place of this one's.
        """
        known: Any = self._parameters
        names, tensors = self._weight_names[gemm], []
        shapes: tuple[torch.Size, ...] = ()
        for name in names:  # loops, as each comprehension is a call before Python 3.12
            if (weight := known.get(name)) is None:
                weight = required(self, name)
            weight = weight.t() if self._is_transposed else weight
            tensors.append(weight)
            shapes += (weight.shape,)
        if chain.values[x] is not None:
            x = self._enter(chain, x, shapes[0][-1], tensors[0])
        recasts, keep_input = self._recasts, bool(self.save_original_input)
        keep_weight = not (self._is_fsdp_managed_module or isinstance(tensors[0], CodedTensor))
        if recasts:  # `is_first_microbatch` keeps the weight's copy in any case
            keep_weight = keep_weight and chain.is_first_microbatch is not None
            keep_input = keep_input or chain.is_saved(x)

        bias_names, biases = self._bias_names[gemm], [] if bias is None else [bias]
        if bias is None and (self.use_bias or bias_names[0] not in self._starts):
            # A module that was built without a bias has empty tensors there, until one is set.
            parts: list[Any] = []
            for name in bias_names:
                parts.append(part := known[name] if name in known else getattr(self, name))
                biases = parts if part is not None and part.numel() else biases
        if adds_bias and biases:
            tensors, biases = tensors + biases, []
        else:
            bias_names = ()

        options: tuple[Any, ...] = (
            names, bias_names, shapes, gemm, bool(self.fuse_wgrad_accumulation),
            bool(self.delay_wgrad_compute), keep_input, keep_weight, recasts,
        )  # fmt: skip
        kind, group = linear.Linear, None
        if mode is not None and self.tp_size > 1:
            kind, group = ParallelLinear, None if tensors[0].is_meta else self._group()
            options += mode, self.tp_size, bool(self.sequence_parallel)
            overlaps = self.ub_overlap_ag if mode == "column" else self.ub_overlap_rs
            kind = OverlappedLinear if overlaps and self.sequence_parallel else kind
        if gemm == 0:  # a module's later GEMMs share its first one's place
            chain.modules.append((self._module_state, group))
        return chain.add(kind, options, (x,), tensors, len(chain.modules) - 1), biases

    def _quantized_parameters(self) -> dict[str, Any]:
        return {name: p for name, p in self._parameters.items() if isinstance(p, CodedTensor)}

    # Parameters

    def _initialize(self, name: str, parameter: Tensor) -> None:
        tracker = self.get_rng_state_tracker if parameter.dim() > 1 else None
        named = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        with tracker().fork(*named) if tracker else contextlib.nullcontext():
            for matrix in self._matrices(parameter) if parameter.dim() == 3 else [parameter]:
                super()._initialize(name, matrix)

    def _matrices(self, stack: Tensor) -> Iterable[Tensor]:
        """The experts' weights, to initialize in turn."""
        return expert_shards.matrices(stack, 0, len(stack))

    def _split_parameters(self) -> Iterable[dict[str, Tensor]]:
        for names in self._weight_names + (self._bias_names if self.use_bias else []):
            parts = [self._parameters.get(name) for name in names]
            if len(parts) > 1 and all(type(p) is nn.Parameter and not p.is_meta for p in parts):
                yield dict(zip(names, parts))  # type: ignore[arg-type]

    def _settle(self) -> None:
        """Put the parts of a split parameter in one buffer, which the GEMM reads with no copy."""
        self._module_state.cache.clear()
        for named in self._split_parameters():
            split_state.join([*named.values()])

    def _addresses(self) -> list[Any]:
        """Where the parameters are."""
        return [
            (p.device, p.dtype, type(p) is nn.Parameter and p.data_ptr())
            for p in self._parameters.values()
            if p is not None
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self._addresses()
        # PyTorch swaps a quantized parameter for its conversion, attributes and all.
        tagged = [(p, model_init.attributes(p)) for p in self._quantized_parameters().values()]
        super()._apply(functools.partial(_keeping_bytes, fn) if tagged else fn, recurse)
        for parameter, tags in tagged:
            vars(parameter).update(tags)
        if before != self._addresses():
            self._settle()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Name the group of `tp_size` ranks that share this module's weights."""
        if tp_group is not None and (size := dist.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but tp_size is {self.tp_size}")
        self.tp_group = tp_group

    # Running

    def _results(self, chain: Chain, y: int, biases: Sequence[Tensor], normed: int | None) -> Any:
        """Run the chain. Gives the output, then the bias and the norm's output if asked for."""
        if normed is None:
            (out,), extras = chain.finish(y), []
        else:
            out, *extras = chain.finish(y, normed)
            if self.sequence_parallel and self.return_layernorm_output_gathered:
                extras = [collectives.all_gather(extras[0], self.tp_group)]
        if self.return_bias:
            return out, returned_bias(biases, out), *extras
        return (out, *extras) if extras else out

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, make the weight gradients of the oldest backward pass."""
        if not self.delay_wgrad_compute:
            return
        if not self._module_state.delayed_wgrads:
            raise RuntimeError("backward_dw() found no backward pass with weight gradients to make")
        with torch.no_grad(), private.DisableAutocast():
            for work in self._module_state.delayed_wgrads.popleft():
                work()
        self._trigger_wgrad_accumulation_and_reduce_hooks()

    def need_backward_dw(self) -> bool:
        """Whether weight gradients wait for `backward_dw`."""
        return bool(self.delay_wgrad_compute)

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        """Megatron also calls this, once an operation has made this layer's weight gradients."""
        for hook in self._wgrad_hooks:
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Call `hook` after each `backward_dw`."""
        self._wgrad_hooks.append(hook)

    # Scales

    @property
    def _fp8_workspaces(self) -> dict[int, Any]:
        """The weights that `is_first_microbatch` has cached. Clearing the dict frees them."""
        return self._module_state.cache

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether it stores its weights quantized, as under `quantized_model_init`."""
        return bool(self._quantized_parameters())

    def _device(self) -> torch.device:
        device = getattr(self, self._weight_names[0][0]).device
        return torch.device("cpu") if device.type == "meta" else device

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._quantized_parameters():
            destination[prefix + name].exported()
        for parts in () if keep_vars else self._split_parameters():
            split_state.separate([*parts.values()], [destination[prefix + name] for name in parts])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        before = self._addresses()
        super()._load_from_state_dict(state_dict, prefix, *args)
        if before != self._addresses():  # it was loaded with `assign=True`
            self._settle()
