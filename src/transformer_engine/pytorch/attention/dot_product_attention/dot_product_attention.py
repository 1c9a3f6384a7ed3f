"""Core attention: softmax(Q K^T) V, with no projections."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ....engine.attention import attention, context_parallel, fp8, masks
from ....engine.attention.masks import AttentionInputs
from ....engine.quantization.attention_state import AttentionState
from ....engine.quantization.autocast_state import current
from ....engine.quantization.policy import POLICIES
from ....engine.quantization.quantized import QuantizedBase
from ....engine.runtime.chain import Chain
from ....kernels.attention import spans
from ....kernels.attention.choice import selection as _attention_backends
from ....kernels.attention.terms import UNBOUNDED, Extras, Rule
from ..._arguments import check_tensor
from ...module.pretrained import PretrainedInit
from ...module.scaled import FP8Meta, ScaledModule
from ...tensor.float8_tensor import Float8Tensor
from ...tensor.storage import fp8_element
from ...utils import default_device, one_of
from ..inference import QKV_FORMATS, InferenceParams
from .optional_state import OptionalState

_BIAS_TYPES = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
_SOFTMAX_TYPES = "vanilla", "off-by-one", "learnable"


def _softcap(value: float) -> float:
    if not value >= 0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {value}")
    return float(value)


class AttentionOptions(NamedTuple):
    """The arguments of `DotProductAttention.forward` that its parents pass on."""

    attention_mask: Any
    attn_mask_type: str | None
    window_size: tuple[int, int] | None
    bottom_right_diagonal: bool | None
    softcap: float | None
    checkpoint_core_attention: bool
    inference_params: InferenceParams | None
    core_attention_bias_type: str
    core_attention_bias: Tensor | None
    alibi_slopes: Tensor | None
    fast_zero_fill: bool
    pad_between_seqs: bool | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_q_padded: Tensor | None
    max_seqlen_q: int | None
    cu_seqlens_kv: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    max_seqlen_kv: int | None


class DotProductAttention(ScaledModule, PretrainedInit):
    """Scaled dot-product attention, whose memory grows linearly with the sequence.

    It runs in FP8 under a recipe with `fp8_dpa`.

    Args:
        num_attention_heads: Query heads, over all tensor-parallel ranks.
        kv_channels: The head size, or a (key, value) pair of them.
        num_gqa_groups: Key and value heads; by default one for each query head.
        attention_dropout: The probability of dropping a weight in training.
        qkv_format: "sbhd", "bshd", or "thd" for packed sequences.
        attn_mask_type: "no_mask", "padding", "causal", "padding_causal", either of the last two
            with "_bottom_right", or "arbitrary".
        window_size: How far a query sees to its (left, right); -1 is unbounded.
        sequence_parallel: The caller has already given each rank its own random state.
        tp_size, tp_group: The heads are divided over this many ranks, or over this group.
        get_rng_state_tracker: Returns a tracker, under whose `fork()` dropout draws.
        layer_number: The key of this layer's cache in `InferenceParams`.
        attention_type: "self" or "cross". In "self", one padding mask hides queries too.
        cp_group, cp_global_ranks, cp_stream, cp_comm_type: See `set_context_parallel_group`.
        softmax_scale: By default, one over the root of the key's head size.
        softmax_type: "off-by-one" adds a sink logit of 0, and "learnable" a trained one. Either
            way `softmax_offset` holds each head's, but only a trained one is in the state dict.
        return_max_logit: Also return each head's largest logit.
        bottom_right_diagonal: Whether the window and ALiBi align the last query with the last key,
            as they do by default. A causal mask type decides this itself.
        softcap: If not 0, a logit z becomes softcap * tanh(z / softcap).
        name: A label for the module.
    """

    _NOT_KEPT = ("kv_channels",)
    _seeds = False
    _state_class = AttentionState
    _module_state: AttentionState

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        heads = num_attention_heads
        groups = heads if num_gqa_groups is None else num_gqa_groups
        channels = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        if min(heads, groups, self.tp_size) < 1 or heads % groups or groups % self.tp_size:
            raise ValueError(
                f"num_attention_heads ({heads}) must be a positive multiple of num_gqa_groups "
                f"({groups}), and that of tp_size ({self.tp_size})"
            )
        if len(channels) != 2 or min(channels) < 1:
            raise ValueError(f"kv_channels must be a positive size or two, got {kv_channels}")
        if not 0 <= attention_dropout <= 1:
            raise ValueError(f"attention_dropout must be from 0 to 1, got {attention_dropout}")

        self.num_attention_heads, self.num_gqa_groups = heads, groups
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = channels
        self.attention_dropout = float(attention_dropout)
        self.qkv_format = one_of("qkv_format", qkv_format, QKV_FORMATS)
        self.attn_mask_type = masks.mask_type_of(attn_mask_type)
        self.window_size = masks.window_of(self.attn_mask_type, window_size)
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.tp_group = tp_group
        self.layer_number = 1 if layer_number is None else layer_number
        self.attention_type = attention_type
        self.softmax_scale = channels[0] ** -0.5 if softmax_scale is None else float(softmax_scale)
        self.softmax_offset: Tensor | None = None
        self.softmax_type = one_of("softmax_type", softmax_type, _SOFTMAX_TYPES)
        self.return_max_logit = bool(return_max_logit)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = _softcap(softcap)
        self.name = name
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        if softmax_type == "learnable":
            on_gpu = torch.get_default_device().type == "cpu" and torch.cuda.is_available()
            offset = torch.zeros(heads // self.tp_size, device="cuda" if on_gpu else None)
            self.softmax_offset = torch.nn.Parameter(offset)
        _attention_backends["backend_selection_requires_update"] = True

    def _before_setting(self, name: str, value: Any) -> None:
        if name == "attention_type":
            one_of(name, value, ("self", "cross"))
        elif name == "softmax_type":
            old = vars(self).get(name, value)
            if old != value and "learnable" in (old, value):
                raise AttributeError(
                    f"softmax_type cannot change from {old!r} to {value!r}, as only 'learnable' "
                    "has a parameter: build another module"
                )
            if value == "off-by-one" and self.softmax_offset is None:
                heads = self.num_attention_heads // self.tp_size
                zeros = torch.zeros(heads, dtype=torch.float32, device=default_device())
                self.softmax_offset = zeros
            elif value == "vanilla":
                self.softmax_offset = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move off-by-one's sinks with the module.

        They are no buffer and never on the meta device: after `to_empty`, no checkpoint would
        give them their values back.
        """
        sinks = vars(self).get("softmax_offset")
        if sinks is not None and (device := fn(sinks).device).type != "meta":
            self.softmax_offset = sinks.to(device)
        return super()._apply(fn, recurse)

    def reset_parameters(self) -> None:
        """Set the sinks, if there are any, to zero."""
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def _restart(self, name: str) -> None:
        self.reset_parameters()

    @property
    def fp8(self) -> bool:
        """Whether the last call was in FP8."""
        return POLICIES[self._module_state.region.policy].attention is not None

    @property
    def fp8_meta(self) -> FP8Meta:
        """As a linear layer's. It is absent until attention runs in FP8, or loads such a state."""
        if not self._has_state():
            raise AttributeError("fp8_meta")
        return super().fp8_meta

    def _has_state(self) -> bool:
        return self._module_state.recipe is not None or self._module_state.forward is not None

    def _device(self) -> torch.device:
        """It has no weights to go by. A call moves the scales to its input's device."""
        scales = self._module_state.forward
        return default_device() if scales is None else scales.scale.device

    def _group(self) -> None:
        """Its stages run no collectives."""

    def get_extra_state(self) -> Tensor:
        if not self._has_state():
            return torch.empty(0, dtype=torch.uint8, device="cpu").as_subclass(OptionalState)
        return super().get_extra_state().as_subclass(OptionalState)

    def _read_extra_state(self, state: Any, key: str) -> tuple[Any, Any]:
        """Only `fp8_dpa` needs this state, so one that cannot be read does not stop a load."""
        try:
            return super()._read_extra_state(state, key)
        except ValueError as error:
            warnings.warn(f"{error}. Attention's FP8 scales start again.", stacklevel=2)
            return None, None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Name the group of `tp_size` ranks that share the heads."""
        if tp_group is not None and (size := dist.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but tp_size is {self.tp_size}")
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Divide each sequence over the ranks of `cp_group`, or stop doing so if it is None.

        Of a sequence's 2n equal chunks, rank r of n holds chunks r and 2n - 1 - r. `cp_comm_type`
        is "p2p", "all_gather" or "a2a". The group knows its ranks and has its own stream, so
        `cp_global_ranks` and `cp_stream` are only recorded.
        """
        if cp_comm_type == "a2a+p2p":
            raise NotImplementedError(
                f"cp_comm_type='a2a+p2p'; use one of {context_parallel.COMM_TYPES}"
            )
        if cp_group is not None or cp_comm_type is not None:
            one_of("cp_comm_type", cp_comm_type, context_parallel.COMM_TYPES)
        if cp_group is not None and not isinstance(cp_group, dist.ProcessGroup):
            raise TypeError(f"cp_group must be a process group or None, got {cp_group!r}")
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type
        self.cp_global_ranks, self.cp_stream = cp_global_ranks, cp_stream

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Any:
        """Attend, and merge the heads. A padded query, or one that sees no key, gives zeros.

        Arguments that the constructor also takes override it for this call. `max_seqlen_q`,
        `max_seqlen_kv`, `fast_zero_fill`, `pad_between_seqs` and `num_splits` are hints that no
        kernel needs.

        Args:
            attention_mask: True where hidden. The padding types take [batch, 1, 1, tokens] or a
                (query, key) pair of those, and "arbitrary" what broadcasts to [batch, heads,
                queries, keys]. The other types do not read it.
            cu_seqlens_q, cu_seqlens_kv: Cumulative lengths, [batch + 1], for the padding types.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: Where packed sequences start, if gaps lie
                between them.
            checkpoint_core_attention: Keep only the inputs, and attend again in backward.
            core_attention_bias_type: "no_bias", "pre_scale_bias", "post_scale_bias" or "alibi".
            core_attention_bias: Broadcasts to [batch, heads, queries, keys].
            alibi_slopes: [heads] or [batch, heads], in place of the usual ones.
            inference_params: Add the keys and values to this cache, and attend to all it holds.
                The lengths are then those given to its `pre_step`, and causal means bottom-right.
            fp8_output: Return a quantized tensor. It needs `fp8_dpa`, and does nothing outside
                an autocast.
            bf16_backward: Under `fp8_dpa`, quantized inputs get quantized gradients, unless this
                is set.
            qkv_layer, kv_layer: Queries, keys and values, or only the last two, in one tensor.
                It takes their place, and is read without a copy.
            qkv_interleave_dim: Where that tensor has its 3 or 2: -3 is before the heads, and -2
                after them.
        """
        options = AttentionOptions(
            attention_mask, attn_mask_type, window_size, bottom_right_diagonal, softcap,
            checkpoint_core_attention, inference_params, core_attention_bias_type,
            core_attention_bias, alibi_slopes, fast_zero_fill, pad_between_seqs, cu_seqlens_q,
            cu_seqlens_q_padded, max_seqlen_q, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv,
        )  # fmt: skip
        q, k, v = query_layer, key_layer, value_layer
        if q is None or k is None or v is None or qkv_layer is not None or kv_layer is not None:
            q, k, v = _unpacked(q, k, v, qkv_layer, kv_layer, qkv_interleave_dim)
        chain = Chain(self._module_state, q)
        qkv = chain.input(q), chain.input(k), chain.input(v)
        if fp8_output or not type(q) is type(k) is type(v) is Tensor:
            results = self._extend_quantized(
                chain, qkv, (q, k, v), options, qkv_format, fp8_output, not bf16_backward
            )
        else:
            results = self._extend(chain, qkv, options, qkv_format)
        out, *largest = chain.finish(*results)
        return (out, largest[0].to(out.dtype)) if largest else out

    def _may_be_fp8(self) -> bool:
        """Whether stages need this module's state. Their policy then decides.

        A recompute may be outside the autocast of the call that it repeats.
        """
        state = self._module_state
        if POLICIES[current.policy].attention or state.has_run_in_fp8:
            return True
        return state.bound is not None and POLICIES[state.bound.policy].attention is not None

    def _place(self, chain: Chain) -> int:
        """This module's place among those whose state the chain's stages read."""
        if not chain.modules or chain.modules[-1][0] is not self._module_state:
            chain.modules.append((self._module_state, None))
        return len(chain.modules) - 1

    def _extend_quantized(
        self, chain: Chain, qkv: tuple[int, ...], tensors: Sequence[Any],
        options: AttentionOptions, layout: str | None, fp8_output: bool, fp8_grad: bool,
    ) -> Sequence[int]:  # fmt: skip
        """As `_extend`, where the inputs or the output may be quantized tensors."""
        policy = POLICIES[current.policy]
        if fp8_output and policy.attention is None and policy.weight.scaling != "none":
            raise ValueError("fp8_output=True needs a recipe with fp8_dpa=True")
        if not self._may_be_fp8():
            return self._extend(chain, qkv, options, layout)

        def quantize(value: int, gradient: bool) -> int:
            return chain.add(fp8.QuantizeHeads, (gradient,), (value,), (), self._place(chain))

        scales = {}
        if all(map(_is_e4m3, tensors)):
            scales = {name: each._scale_inv for name, each in zip(masks.NO_SCALES, tensors)}
        if fp8_grad and not chain.is_compiling:  # compiled code has only plain tensors
            qkv = tuple(
                quantize(value, True) if isinstance(t, QuantizedBase) and t.requires_grad else value
                for value, t in zip(qkv, tensors)
            )
        out, *largest = self._extend(chain, qkv, options, layout, scales)
        return quantize(out, False) if fp8_output else out, *largest

    def _extend(
        self, chain: Chain, qkv: tuple[int, ...], options: AttentionOptions,
        layout: str | None = None, scales: dict[str, Tensor] | None = None,
    ) -> Sequence[int]:  # fmt: skip
        """Add attention. Returns its output, and with `return_max_logit` the largest logits."""
        layout = layout or self.qkv_format
        mask_type = options.attn_mask_type or self.attn_mask_type
        if layout not in QKV_FORMATS or options.core_attention_bias_type not in _BIAS_TYPES:
            one_of("qkv_format", layout, QKV_FORMATS)
            one_of("core_attention_bias_type", options.core_attention_bias_type, _BIAS_TYPES)
        if mask_type not in masks.MASK_TYPES:
            mask_type = masks.mask_type_of(mask_type)
        if chain.autocast:
            ready = [(each, chain.values[each]) for each in qkv]
            qkv = tuple(v if t is None else chain.input(t.to(chain.autocast)) for v, t in ready)
        rule = self._rule(layout, mask_type, options)
        spread = self.cp_group is not None and self.cp_group.size() > 1
        inputs = self._inputs(chain.device, mask_type, rule, options, spread)
        if scales:
            inputs.update(scales)
        heads = (
            self.num_attention_heads // self.tp_size, self.num_gqa_groups // self.tp_size,
            self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v,
        )  # fmt: skip
        tracker = None if self.sequence_parallel or not rule.dropout else self.get_rng_state_tracker
        checkpoints = options.checkpoint_core_attention and torch.is_grad_enabled()
        if not (spread or tracker or checkpoints or options.inference_params is not None):
            return self._add(chain, qkv, inputs, rule, heads)

        reason = (
            "context parallelism exchanges keys and values" if spread
            else "attention's dropout draws from an RNG tracker" if tracker
            else "checkpoint_core_attention repeats attention by itself" if checkpoints
            else "inference_params stores the keys and values"
        )  # fmt: skip
        q, k, v = chain.take(reason, *qkv)
        masks.check_heads(q, k, v, heads, rule)
        if (cache := options.inference_params) is not None:
            batch = None if rule.packed else q.shape[layout.index("b")]
            inputs["spans"], inputs["pages"] = cache._tables(q.device, batch)
            if self._may_be_fp8():
                heads_in = tuple(map(chain.input, (q, k, v)))
                first = chain.add(fp8.RoundHeads, (rule,), heads_in, (), self._place(chain), 3)
                q, k, v = chain.take(reason, first, first + 1, first + 2)
            k, v = _batched(rule, k, v)
            k, v = cache._append(self.layer_number, k, v, layout)
        attend: Callable[..., Any] = self._across_ranks if spread else self._alone
        if checkpoints:
            attend = functools.partial(
                checkpoint, attend, use_reentrant=False, preserve_rng_state=rule.dropout > 0
            )
        with tracker().fork() if tracker else contextlib.nullcontext():
            return [chain.input(each) for each in attend(q, k, v, inputs, rule, heads)]

    def _add(
        self, chain: Chain, qkv: tuple[int, ...], inputs: dict[str, Any], rule: Rule, heads: Any
    ) -> Sequence[int]:
        if rule.dropout and chain.is_compiling:  # the compiler must see every random draw
            inputs = {**inputs, "seed": attention.new_seed(chain.device)}
        options, count = (
            (rule, heads, tuple(inputs), self.attention_type == "self"),
            1 + rule.max_logit,
        )
        place = self._place(chain) if self._may_be_fp8() else None
        first = chain.add(attention.Attention, options, qkv, [*inputs.values()], place, count)
        return (first, first + 1)[:count]

    def _alone(self, q: Tensor, k: Tensor, v: Tensor, *terms: Any) -> list[Tensor]:
        chain = Chain(self._module_state, q)
        return chain.finish(*self._add(chain, tuple(map(chain.input, (q, k, v))), *terms))

    def _across_ranks(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: dict[str, Any], rule: Rule, heads: Any
    ) -> list[Tensor]:
        given, bounds, shape = AttentionInputs(**inputs), None, q.shape[:-2]
        q, k, v = _batched(rule, q, k, v)
        if given.cu_seqlens_q is not None:
            cu_q, cu_kv, bounds = masks.offsets_of(given, q, k, rule)
            given = given._replace(spans=spans.unchecked(cu_q, cu_kv, bounds))
        extras, _ = masks.extras_of(given, q, k, rule, False)
        attend = context_parallel.attend
        state = self._module_state if self._may_be_fp8() else None
        if torch.compiler.is_compiling():  # compiled, its transfers deadlock on PyTorch 2.11
            attend = torch.compiler.disable(attend)
        out, largest = attend(
            q, k, v, extras, rule, group=self.cp_group, comm_type=self.cp_comm_type, bounds=bounds,
            local=self._on_whole_sequences, state=state,
        )  # fmt: skip
        out = out.reshape(*shape, out.shape[2] * out.shape[3])
        return [out] if largest is None else [out, largest]

    def _on_whole_sequences(
        self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule
    ) -> tuple[Tensor, Tensor | None]:
        inputs = {name: each for name, each in extras._asdict().items() if each is not None}
        heads = q.shape[2], k.shape[2], k.shape[3], v.shape[3]
        out, *largest = self._alone(
            *(t[0] if rule.packed else t for t in (q, k, v)), inputs, rule, heads
        )
        return out.view(*q.shape[:3], v.shape[3]), largest[0] if largest else None

    def _inputs(
        self, device: torch.device, mask_type: str, rule: Rule, options: AttentionOptions,
        spread: bool,
    ) -> dict[str, Any]:  # fmt: skip
        """The `AttentionInputs` that this call has, by name. The stage checks their shapes."""
        inputs: dict[str, Any] = {}
        bias_type, bias = options.core_attention_bias_type, options.core_attention_bias
        if options.inference_params is not None:
            gaps = rule.packed and options.cu_seqlens_q_padded is not None
            if mask_type == "arbitrary" or bias is not None or spread or gaps:
                raise NotImplementedError(
                    "inference_params does not go with an arbitrary mask, core_attention_bias, "
                    "cp_group or cu_seqlens_q_padded"
                )
        elif "padding" in mask_type:
            inputs = _padding(options, rule.packed or spread)
        elif rule.packed:
            raise ValueError(f"qkv_format='thd' needs a padding attn_mask_type, got {mask_type!r}")
        elif mask_type == "arbitrary":
            if spread:
                raise NotImplementedError("attn_mask_type='arbitrary' does not go with cp_group")
            inputs["hidden"] = _tensor("attention_mask", options.attention_mask)

        if bias_type in ("pre_scale_bias", "post_scale_bias"):
            if rule.packed or spread:
                raise NotImplementedError("core_attention_bias does not go with 'thd' or cp_group")
            inputs["bias"] = _tensor("core_attention_bias", bias)
        elif bias is not None:
            raise ValueError(
                "core_attention_bias needs core_attention_bias_type 'pre_scale_bias' or "
                f"'post_scale_bias', got {bias_type!r}"
            )
        if bias_type == "alibi" or options.alibi_slopes is not None:
            inputs["slopes"] = self._slopes(bias_type, options.alibi_slopes, device)
        if self.softmax_type != "vanilla":
            one_of("softmax_type", self.softmax_type, _SOFTMAX_TYPES)
            sinks, heads = self.softmax_offset, self.num_attention_heads // self.tp_size
            if sinks is None:  # as in an older pickle
                sinks = torch.zeros(heads, dtype=torch.float32, device=device)
            inputs["sinks"] = sinks if self.softmax_type == "learnable" else sinks.to(device)
        return inputs

    def _rule(self, layout: str, mask_type: str, options: AttentionOptions) -> Rule:
        window_size, bottom_right, softcap = options[2:5]
        if window_size is None and self.window_size not in ((-1, 0), (-1, -1)):
            window_size = self.window_size
        left, right = -1, 0 if "causal" in mask_type else -1
        if window_size is not None:
            left, right = masks.window_of(mask_type, window_size)
        if "causal" in mask_type:
            bottom_right = options.inference_params is not None or "bottom_right" in mask_type
        elif bottom_right is None:
            bottom_right = self.bottom_right_diagonal is None or self.bottom_right_diagonal
        softcap, dropout = self.softcap if softcap is None else softcap, self.attention_dropout
        if not 0 <= dropout <= 1:
            raise ValueError(f"attention_dropout must be from 0 to 1, got {dropout}")
        scale = self.softmax_scale
        return Rule(
            self.hidden_size_per_attention_head_k**-0.5 if scale is None else float(scale),
            UNBOUNDED if left < 0 else min(left, UNBOUNDED),
            UNBOUNDED if right < 0 else min(right, UNBOUNDED),
            bool(bottom_right),
            0,
            _softcap(softcap) if softcap else 0.0,
            float(dropout) if self.training else 0.0,
            options.core_attention_bias_type == "pre_scale_bias",
            layout == "sbhd",
            layout == "thd",
            bool(self.return_max_logit),
        )

    def _slopes(self, bias_type: str, given: Tensor | None, device: torch.device) -> Tensor:
        if bias_type != "alibi":
            raise ValueError(
                f"alibi_slopes needs core_attention_bias_type 'alibi', got {bias_type!r}"
            )
        if given is not None:
            return _tensor("alibi_slopes", given).detach()
        if self.tp_size > 1 and self.tp_group is None:
            raise ValueError(
                "ALiBi's slopes depend on the rank: call set_tensor_parallel_group first"
            )
        heads = self.num_attention_heads // self.tp_size
        first = 0 if self.tp_size == 1 else heads * dist.get_rank(self.tp_group)
        return masks.alibi_slopes(self.num_attention_heads, device)[None, first : first + heads]


def _unpacked(q: Any, k: Any, v: Any, qkv: Any, kv: Any, dim: int) -> tuple[Tensor, ...]:
    """Queries, keys and values, as views of the tensor that holds several of them."""
    tensors = dict(query_layer=q, key_layer=k, value_layer=v, qkv_layer=qkv, kv_layer=kv)
    given = [name for name, tensor in tensors.items() if tensor is not None]
    if given not in (["qkv_layer"], ["query_layer", "kv_layer"]):
        raise ValueError(
            "attention takes query_layer, key_layer and value_layer; or query_layer and kv_layer; "
            f"or only qkv_layer. Got {given}"
        )
    one_of("qkv_interleave_dim", dim, (-3, -2))
    name, packed, count = ("qkv_layer", qkv, 3) if kv is None else ("kv_layer", kv, 2)
    check_tensor(name, packed)
    if packed.dim() < 4 or packed.shape[dim] != count:
        raise ValueError(
            f"{name} must have 4 or 5 dimensions, with {count} at qkv_interleave_dim={dim}, "
            f"got {list(packed.shape)}"
        )
    return packed.unbind(dim) if kv is None else (q, *packed.unbind(dim))


def _is_e4m3(tensor: Any) -> bool:
    return (
        isinstance(tensor, Float8Tensor) and fp8_element(tensor._fp8_dtype) == torch.float8_e4m3fn
    )


def _batched(rule: Rule, *tensors: Tensor) -> list[Tensor]:
    return [each[None] if rule.packed else each for each in tensors]


def _tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor here, got {type(value).__name__}")
    return value


def _padding(options: AttentionOptions, needs_offsets: bool) -> dict[str, Any]:
    """The inputs that say which tokens are padding: cumulative lengths, or else masks."""
    if needs_offsets or options.cu_seqlens_q is not None or options.cu_seqlens_kv is not None:
        if options.cu_seqlens_q is None:
            raise ValueError("padding needs cu_seqlens_q with 'thd', cu_seqlens_kv or cp_group")
        given = [(name, getattr(options, name)) for name in masks.NO_OFFSETS]
        return {name: _tensor(name, each) for name, each in given if each is not None}
    mask = options.attention_mask
    if mask is None:
        raise ValueError("a padding attn_mask_type needs attention_mask or cu_seqlens_q")
    if isinstance(mask, Tensor):
        return {"key_padding": mask}
    if len(mask) != 2:
        raise ValueError(f"attention_mask must be a (query, key) pair, got {len(mask)} masks")
    queries, keys = (_tensor("attention_mask", each) for each in mask)
    return {"query_padding": queries, "key_padding": keys}
