"""High-precision parameters under FSDP2, sent in the format that the autocast asks for."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _torch_private as private
from ...engine.distributed import collectives
from ...engine.linear import writes
from ...engine.moe.experts import suits_grouped_kernels
from ...engine.quantization.autocast_state import AutocastState, current
from ...engine.quantization.gathered import GatheredBase, mark
from ...engine.quantization.policy import POLICIES
from ...engine.quantization.quantized import TRANSPOSABLE, QuantizedData, matrix_shape, own_amax
from ...engine.quantization.scaling import FORWARD_SLOTS
from ...engine.runtime import recompute
from ...kernels.cast.formats import Scheme
from ..tensor.quantized_tensor import QuantizedTensor, straight_through
from .pool import is_current
from .weight import Cast, Shard, Weight

aten = torch.ops.aten


class GatheredWeight(GatheredBase, QuantizedTensor):
    """The parameter that a module has while it runs. It shows whatever its shard last gathered."""

    _shard: Any

    def __new__(cls, shard: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor._shard = shard
        return tensor

    def __init__(self, *_: Any) -> None:
        """`__new__` does it all."""

    def values(self) -> Tensor:  # type: ignore[override]
        return self._shard.whole_values()

    def whole_data(self) -> QuantizedData | None:
        return self._shard.whole_data()

    def decode(self) -> Tensor:
        return self.values().flatten(0, -2)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values, as a plain tensor. Gradients pass straight through."""
        return straight_through(lambda x: x.values().to(dtype or x.dtype, copy=True), self)

    def _opened(self, whole: dict[int, Tensor]) -> Tensor:
        return self.values()

    def _close(self, whole: dict[int, Tensor]) -> None:
        """The operation wrote to the values themselves."""

    def __repr__(self) -> str:  # type: ignore[override]
        """Without the values, since one rank may print it alone."""
        return f"GatheredWeight({list(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().clone().__reduce_ex__(protocol)

    @classmethod
    @private.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = args[0]
        is_whole = func is aten.as_strided.default and not any(args[3:])
        is_whole = is_whole and (*map(tuple, args[1:3]),) == (self.shape, self.stride())
        if is_whole or func is aten.detach.default:
            return cls(self._shard, self.shape, self.dtype, self.device)
        return super().__torch_dispatch__(func, types, args, kwargs)

    # torch.compile's graphs hold the values, as their operators could not ask for them later.

    _values = property(lambda self: self.values())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_values"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, stride: Any) -> Any:
        values = inner["_values"]
        return GatheredWeight(_Held(values), shape, values.dtype, values.device)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.dtype, self.device, self.requires_grad))


class _Held:
    """Stands for the shard in the compiler's copies of a `GatheredWeight`."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def whole_values(self) -> Tensor:
        return self.values

    def whole_data(self) -> None:
        return None


class MasterShard(Shard):
    """The optimizer's tensor stays plain, and its bytes are kept beside it."""

    weight: "MasterWeight"
    #: A CUDA graph's replay writes with no trace on the host.
    sees_writes = True

    def __init__(self, parameter: private.FSDPParameter) -> None:
        super().__init__(parameter)
        self.gathered: tuple[Tensor, Cast | None] | None = None  # the whole parameter, if FSDP2's
        self.sent_in: object | None = None  # the last forward pass that was given FP8
        self._owes_values = False  # autograd may have saved views of what a forward call got
        self._buffers: dict[torch.dtype, Tensor] = {}
        self._seen: tuple[int, int] | None = None

    @property
    def _local(self) -> Tensor:
        return self.parameter.sharded._local_tensor.detach()

    def values(self) -> Tensor:
        local = self._local
        return local if local.dim() == 3 else local[None]

    def _marks(self) -> tuple[int, int]:
        sharded = self.parameter.sharded
        return id(sharded), 0 if sharded.is_inference() else sharded._version

    def is_written(self) -> bool:
        """No version counter sees a fused optimizer or `.data`, but they end copy-on-write."""
        is_same = self.sees_writes and self._seen == self._marks()
        return not (is_same and private.is_copy_on_write(self._local))

    def keep(self, codes: Tensor) -> None:
        self.codes, self._seen = codes, self._marks()
        if self._local.is_cuda:  # there, fused optimizers do not end copy-on-write by themselves
            writes.watch_lists()
        try:
            private.lazy_clone(self._local)
        except RuntimeError:  # its memory is not PyTorch's own, as in a mapped file
            self._seen = None

    def after_reset(self, local: Tensor) -> None:
        self._seen = None

    def _use_buffer(self, dtype: torch.dtype) -> Tensor:
        """Have FSDP2 gather into this dtype's buffer, of which autograd may still hold views."""
        if dtype not in self._buffers:
            count = self.parameter.padded_shape.numel() * dist.get_world_size(self.weight.group)
            with torch.inference_mode(False):
                self._buffers[dtype] = torch.empty(count, dtype=dtype, device=self.parameter.device)
            self._buffers[dtype].untyped_storage().resize_(0)
        self.parameter.gather_into(self._buffers[dtype])
        return self._buffers[dtype]

    def _plain(self) -> Tensor:
        return self.padded(self._local.to(self.weight.dtype))

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: nn.Module, mp_policy: Any
    ) -> tuple[tuple[Tensor], Cast | None]:
        weight, pool = self.weight, self.weight.pool
        if recompute.in_backward():  # it gets FP8 if every forward call did
            self.sent_in = None if self._owes_values else self.sent_in
            pool.awaits_backward = self._owes_values = False
        else:
            pool.update(weight)
            self.sent_in = None if weight.cast is None else pool.call
            self._owes_values |= weight.cast is None and (pool.trains or pool.call is None)
        cast = None if self.sent_in is None else weight.cast
        if cast is None:
            sent = self._plain()
        else:
            assert self.codes is not None
            pool.wait()
            sent = self.padded(self.codes)
        self._use_buffer(sent.dtype)
        return (sent,), cast

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor],
        cast: Cast | None,
        param_dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> Any:
        shape = self.parameter.shape
        self.gathered = outputs[0][: shape[0]], cast
        if out is not None:
            return None
        return GatheredWeight(self, shape, param_dtype, outputs[0].device), []

    def whole_data(self) -> QuantizedData | None:
        """The gathered bytes, unless a delayed scale may have moved on since."""
        assert self.gathered is not None
        (codes, cast), weight = self.gathered, self.weight
        if is_backward := recompute.in_backward():
            weight.pool.awaits_backward = False
        if cast is None:
            return None
        if cast.scheme.scaling == "given" and not (is_backward or is_current(weight)):
            if weight.scheme() == cast.scheme:  # or else unwrapping asks for the values
                self._gather_values("its delayed scale may have been updated since")
            return None
        row = cast.operand(codes)._replace(amax=cast.amax.view(-1))
        mark(row.data, self, weight.shards)
        return QuantizedData(cast.scheme, *matrix_shape(codes.shape), row, None)

    def whole_values(self) -> Tensor:
        """The parameter in high precision. If a pass needs that, later ones send it."""
        assert self.gathered is not None
        if not self.parameter.is_gathered:
            raise RuntimeError(f"FSDP2 has freed this {self.parameter.name}: call unshard() first")
        if self.gathered[1] is not None:
            self.weight.needs_values |= self.weight.pool.call is not None
            self._gather_values("another recipe, torch.compile or other code reads it")
        return self.gathered[0]

    @torch.no_grad()
    def _gather_values(self, reason: str) -> None:
        parameter = self.parameter
        warnings.warn(
            f"The {parameter.name} of a {type(parameter.module).__name__} was gathered in FP8, but "
            f"{reason}. It is gathered again in high precision, which every rank must do.",
            stacklevel=1,
        )
        with private.without_dispatch_modes(), private.DisableTorchFunction():
            buffer = self._use_buffer(self.weight.dtype)
            buffer.untyped_storage().resize_(buffer.nbytes)
            own, group = self._plain().view(-1), self.weight.group
            # Through `.data`, as autograd may have saved a view of what this fills again.
            buffer.data.copy_(collectives.start_gather(own, group, dist.get_world_size(group))[0])
            whole = buffer.view(-1, *parameter.shape[1:])[: parameter.shape[0]]
        self.gathered, self.sent_in = (whole, None), None
        del self._buffers[torch.uint8]  # FSDP2 will no longer free it


class MasterWeight(Weight):
    """It is cast just as the GEMM at `gemm` of its shards' modules would cast it."""

    shards: list[MasterShard]
    needs_values = False  # something in the forward pass reads it in high precision

    def __init__(self, shards: list[MasterShard], gemm: int | None, kind: str) -> None:
        """With no `gemm`, each expert has a GEMM's scales.

        `kind` says what runs it: "linear", "experts", or a converted model's fused "block".
        """
        super().__init__(shards)
        self.gemm, self.kind = gemm, kind
        self.states = [shard.parameter.module._module_state for shard in shards]

    def _bound(self) -> Any:
        return self.states[0].bound if current.region.recipe is None else None

    def _region(self) -> AutocastState:
        return current.region if (bound := self._bound()) is None else bound.region

    def scheme(self) -> Scheme | None:
        region: Any = self._region()
        scheme, state = POLICIES[region.policy].weight, self.states[0]
        if self.needs_values or self.pool.call is None or state.inspector is not None:
            return None
        if (
            scheme.scaling not in TRANSPOSABLE
            or region.recipe.backward_override == "high_precision"
        ):
            return None
        if self.kind == "experts" and not suits_grouped_kernels(POLICIES[region.policy]):
            return None
        trains = any(each.parameter.sharded.requires_grad for each in self.shards)
        if self.kind == "block" and not trains:
            return own_amax(scheme)
        if scheme.scaling == "given" and state.bound is not None and state.module()._seeds:
            scales = [each.forward for each in self.states]
            if not all(each is not None and each.is_seeded for each in scales):
                return None  # the module's own cast sets its first scale
        return scheme

    def delayed_scale(self) -> Tensor:
        count, device = self.shape[0], self.shards[0].parameter.device
        start = 1 + FORWARD_SLOTS * (self.gemm or 0)
        pick = slice(start, None, FORWARD_SLOTS) if self.gemm is None else slice(start, start + 1)
        known = {id(each.forward): each.forward for each in self.states if each.forward is not None}
        scales = [each.scale[pick].to(device) for each in known.values()]
        if len(scales) != 1:  # modules that share a GEMM will share the least of their scales
            ones = torch.ones(1, dtype=torch.float32, device=device)
            scales = [torch.stack(scales).amin(0) if scales else ones]
        return scales[0].expand(count)

    def stamp_now(self) -> tuple[Any, ...]:
        """Delayed scales update when the outermost autocast ends, or as a bound recipe decides."""
        region, bound = self._region(), self._bound()
        if region.schedule is None:
            return self.pool.call, region.policy
        if bound is not None:
            return self.pool.call, region.policy, bound._forward.calls
        return self.pool.call, region.policy, (current.outer[1:2] or [region])[0]

    def may_change(self) -> bool:
        """Not while a backward pass may still need the old cast: high precision serves them all."""
        is_sent = any(shard.sent_in is self.pool.call for shard in self.shards)
        return not (self.pool.interleaves or is_sent)

    def before_pass(self) -> None:
        """Have FSDP2 gather again any bytes that it has kept, unless they suit this pass."""
        if (bound := self._bound()) is not None:
            bound.catch_up()
        for shard in self.shards:
            if shard.parameter.is_gathered and shard.gathered and (cast := shard.gathered[1]):
                self.pool.update(self)
                if cast is self.cast:
                    shard.sent_in = self.pool.call
                else:
                    shard.parameter.unit.reshard()
