"""Attention with its projections."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...engine.attention.heads import CrossHeads, Rotate, SplitHeads
from ...engine.runtime.chain import Chain
from ...kernels.launch.backend import is_readable
from ..module.base import returned_bias
from ..module.chained import ChainModule, why_call
from ..module.linear import LayerNormLinear, Linear, Projected, project
from ..module.norms import L2Normalization, LayerNorm, RMSNorm
from ..module.settings import ChildSetting, call_on_children, holder_of
from ..utils import DEFAULT_DEVICE, divide, one_of, positive, resolve_device
from .dot_product_attention import AttentionOptions, DotProductAttention
from .inference import QKV_FORMATS
from .rope import apply_rotary_pos_emb

_QK_NORMS = {"RMSNorm": RMSNorm, "LayerNorm": LayerNorm}
_PROJECTIONS = "qkv", "layernorm_qkv", "query_layer", "layernorm_query", "key_value", "proj"


def _of_input_norm(name: str) -> ChildSetting:
    return ChildSetting(f"layernorm_qkv.{name}", f"layernorm_query.{name}")


class MultiheadAttention(ChainModule):
    """QKV projections, `DotProductAttention` and an output projection, whose arguments it shares.

    Args:
        kv_channels: The head size; by default `hidden_size / num_attention_heads`.
        input_layernorm: Normalize the input first, as `LayerNormLinear` does.
        attention_type: "self", or "cross" to take keys and values from `encoder_output`.
        fuse_qkv_params: One `weight` and `bias` for queries, keys and values, not one each.
        qkv_weight_interleaved: With `fuse_qkv_params`, order its rows group by group (queries,
            key, value), rather than all queries, all keys and all values.
        rotary_pos_interleaved: RoPE pairs channel 2i with 2i + 1.
        qk_norm_type: "L2Normalization", "RMSNorm" or "LayerNorm", for each query and key head.
        qk_norm_before_rope: Apply that before RoPE, not after.
        set_parallel_mode: Split the heads over the tensor-parallel ranks.
        ub_*: As `Linear`'s.
        seq_length, micro_batch_size: Tuning hints, which do nothing.
    """

    attn_mask_type = ChildSetting("core_attention.attn_mask_type")
    window_size = ChildSetting("core_attention.window_size")
    bottom_right_diagonal = ChildSetting("core_attention.bottom_right_diagonal")
    softcap = ChildSetting("core_attention.softcap")
    softmax_type = ChildSetting("core_attention.softmax_type")
    attention_dropout = ChildSetting("core_attention.attention_dropout")
    layer_number = ChildSetting("core_attention.layer_number")
    get_rng_state_tracker = ChildSetting("core_attention.get_rng_state_tracker")
    layernorm_epsilon = _of_input_norm("eps")
    zero_centered_gamma = _of_input_norm("zero_centered_gamma")
    return_layernorm_output = _of_input_norm("return_layernorm_output")
    qk_norm_eps = ChildSetting("q_norm.eps", "k_norm.eps")
    fuse_wgrad_accumulation = ChildSetting(*(f"{c}.fuse_wgrad_accumulation" for c in _PROJECTIONS))
    ub_overlap_ag = ChildSetting(*(f"{c}.ub_overlap_ag" for c in _PROJECTIONS))
    ub_overlap_rs = ChildSetting(*(f"{c}.ub_overlap_rs" for c in _PROJECTIONS))
    _FIXED = (
        "hidden_size", "num_attention_heads", "num_gqa_groups", "tp_size", "attention_type",
        "input_layernorm", "qkv_weight_interleaved",
    )  # fmt: skip
    _NOT_KEPT = (
        "kv_channels", "bias", "fuse_qkv_params", "normalization", "qk_norm_type",
        "set_parallel_mode", "sequence_parallel",
    )  # fmt: skip

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Any = DEFAULT_DEVICE,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        heads = positive("num_attention_heads", num_attention_heads)
        groups = heads if num_gqa_groups is None else num_gqa_groups
        size = kv_channels or divide("hidden_size", hidden_size, "num_attention_heads", heads)
        if not set_parallel_mode:
            tp_group, tp_size, sequence_parallel = None, 1, False
        device = resolve_device(device)
        with device:
            core = DotProductAttention(
                heads, size, groups, attention_dropout, qkv_format, attn_mask_type, window_size,
                sequence_parallel, tp_size, get_rng_state_tracker, tp_group, layer_number,
                attention_type, softmax_type=softmax_type, softcap=softcap,
                bottom_right_diagonal=bottom_right_diagonal,
            ).to(device)  # fmt: skip
        self.name = name
        self.hidden_size, self.num_attention_heads, self.num_gqa_groups = hidden_size, heads, groups
        self.hidden_size_per_attention_head, self.tp_size = size, core.tp_size
        self.num_attention_heads_per_partition = heads // core.tp_size
        self.num_gqa_groups_per_partition = groups // core.tp_size
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope

        one_of("normalization", normalization, _QK_NORMS)
        one_of("qk_norm_type", qk_norm_type, (None, "L2Normalization", *_QK_NORMS))
        self.q_norm: nn.Module | None = None
        self.k_norm: nn.Module | None = None
        if qk_norm_type == "L2Normalization":
            self.q_norm = self.k_norm = L2Normalization(eps=qk_norm_eps)
        elif qk_norm_type is not None:
            self.q_norm, self.k_norm = (
                _QK_NORMS[qk_norm_type](size, qk_norm_eps, params_dtype=params_dtype, device=device)
                for _ in "qk"
            )

        shared: dict[str, Any] = dict(
            bias=bias, params_dtype=params_dtype, device=device, tp_group=tp_group, tp_size=tp_size,
            sequence_parallel=sequence_parallel, get_rng_state_tracker=get_rng_state_tracker,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation, ub_overlap_ag=ub_overlap_ag,
            ub_overlap_rs=ub_overlap_rs,
        )  # fmt: skip
        column: dict[str, Any] = dict(
            shared, init_method=init_method, parallel_mode="column" if set_parallel_mode else None
        )
        rows = {"query": heads * size, "key": groups * size, "value": groups * size}
        first = rows if attention_type == "self" else {"query": rows.pop("query")}
        names = (
            ("qkv", "layernorm_qkv")
            if attention_type == "self"
            else ("query_layer", "layernorm_query")
        )
        self._first = names[bool(input_layernorm)]
        split = None if fuse_qkv_params or self._first == "query_layer" else first
        projection: Linear | LayerNormLinear
        if input_layernorm:
            projection = LayerNormLinear(
                hidden_size, sum(first.values()), layernorm_epsilon, normalization=normalization,
                return_layernorm_output=return_layernorm_output, parameters_split=split,
                zero_centered_gamma=zero_centered_gamma, **column,
            )  # fmt: skip
        else:
            projection = Linear(hidden_size, sum(first.values()), parameters_split=split, **column)
        self.add_module(self._first, projection)
        if attention_type == "cross":
            split = None if fuse_qkv_params else rows
            self.key_value = Linear(
                hidden_size, 2 * groups * size, parameters_split=split, **column
            )
        self.core_attention = core
        self.proj = Linear(
            heads * size, hidden_size, init_method=output_layer_init_method, **shared,
            parallel_mode="row" if set_parallel_mode else None, return_bias=return_bias,
        )  # fmt: skip
        for child in (self._first, "key_value", "proj") if name else ():
            if child in self._modules:
                getattr(self, child).name = f"{name}.{child}"

    def _before_setting(self, name: str, value: Any) -> None:
        if name not in vars(self):
            return
        if name == "qkv_format":
            one_of(name, value, QKV_FORMATS)
        elif name == "return_bias" and value != self.return_bias:
            if (projection := holder_of(self.proj, name)) is None:
                raise AttributeError("cannot set return_bias: proj has been replaced")
            projection.return_bias = value

    def reset_parameters(self) -> None:
        """Initialize all parameters. Any on the meta device first move to the default device."""
        call_on_children(self, "reset_parameters")

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Name the group of `tp_size` ranks that share the heads."""
        call_on_children(self, "set_tensor_parallel_group", tp_group)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """As `DotProductAttention.set_context_parallel_group`. RoPE follows the same layout."""
        method = "set_context_parallel_group"
        core = holder_of(self.core_attention, method) or self.core_attention
        core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
    ) -> Any:
        """Return the output, then the bias and the norm's output if the constructor asked for them.

        `rotary_pos_emb` holds RoPE's angles, or a (query, key) pair of them. The other arguments
        are those of `Linear.forward` and `DotProductAttention.forward`.
        """
        options = AttentionOptions(
            attention_mask, attn_mask_type, window_size, bottom_right_diagonal, softcap,
            checkpoint_core_attention, inference_params, core_attention_bias_type,
            core_attention_bias, alibi_slopes, fast_zero_fill, pad_between_seqs, cu_seqlens_q,
            cu_seqlens_q_padded, max_seqlen_q, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv,
        )  # fmt: skip
        chain = Chain(self._module_state, hidden_states, is_first_microbatch)
        x = chain.input(hidden_states)
        y, biases, normed = self._extend(chain, x, False, options, rotary_pos_emb, encoder_output)
        out, *extras = chain.finish(y) if normed is None else chain.finish(y, normed)
        if self.return_bias:
            return out, returned_bias(biases, out), *extras
        out = out + returned_bias(biases, out) if biases else out
        return (out, *extras) if extras else out

    def _extend(
        self, chain: Chain, x: int, adds_bias: bool, options: AttentionOptions, angles: Any,
        encoder_output: Tensor | None = None,
    ) -> Projected:  # fmt: skip
        """With `adds_bias`, the last GEMM adds the bias whatever `return_bias` says."""
        modules: Any = self._modules
        if len(chain.shape) != len(self.qkv_format) - 1:
            raise ValueError(
                f"hidden_states must have {len(self.qkv_format) - 1} dimensions for "
                f"qkv_format={self.qkv_format!r}, got {list(chain.shape)}"
            )
        kind = LayerNormLinear if self.input_layernorm else Linear
        y, _, normed = project(chain, x, self._first, modules[self._first], kind, adds_bias=True)
        if normed is not None:
            chain.kept.append(normed)
        qkv = self._extend_heads(chain, y, options, angles, encoder_output)
        core = modules["core_attention"]
        if reason := why_call("core_attention", core, DotProductAttention):
            named = options._asdict()
            if self._core_setting("qkv_format", self.qkv_format) != self.qkv_format:
                named["qkv_format"] = self.qkv_format
            context = chain.input(core(*chain.take(reason, *qkv), **named))
        else:
            (context,) = core._extend(chain, qkv, options, self.qkv_format)
        y, biases, _ = project(chain, context, "proj", modules["proj"], Linear, True, adds_bias)
        return y, biases, normed

    def _choices(self, chain: Chain, options: AttentionOptions, angles: Any) -> tuple[int, bool]:
        """What `_extend` decides from the values and sizes of tensors, and from the recipe."""
        angles = angles if isinstance(angles, tuple | list) else (angles, angles)
        rope = 0 if angles[0] is None else len(self._fused_rope(chain, angles, options))
        core: Any = self._modules["core_attention"]
        return rope, core._may_be_fp8()

    def _extend_heads(
        self, chain: Chain, y: int, options: AttentionOptions, angles: Any,
        encoder_output: Tensor | None,
    ) -> tuple[int, int, int]:  # fmt: skip
        """From the first projection's output to attention's queries, keys and values."""
        heads, groups = self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition
        size, interleaved = self.hidden_size_per_attention_head, bool(self.qkv_weight_interleaved)
        rope = bool(self.rotary_pos_interleaved), int(self.qkv_format == "bshd")
        has_norms = self.q_norm is not None or self.k_norm is not None
        norms_first = has_norms and self.qk_norm_before_rope
        angles = angles if isinstance(angles, tuple | list) else (angles, angles)
        if self.attention_type == "self":
            tensors: list[Any] = []
            if angles[0] is not None and not norms_first:
                tensors = self._fused_rope(chain, angles, options)
                tensors = tensors if len(tensors) < 4 else []  # one kernel takes one `cu_seqlens`
            layout = heads, groups, size, interleaved, *rope
            q = chain.add(SplitHeads, (layout, has_norms), (y,), tensors, outputs=3)
            angles = (None, None) if tensors else angles
        elif encoder_output is None:
            raise ValueError("attention_type='cross' needs encoder_output, got None")
        else:
            shape, others = chain.shape, chain.input(encoder_output)
            others = project(chain, others, "key_value", self.key_value, Linear, adds_bias=True)[0]
            q = chain.add(CrossHeads, (heads, groups, size, interleaved), (y, others), outputs=3)
            chain.shape = shape
        q, k, v = q, q + 1, q + 2
        if norms_first:
            q, k = self._extend_norm(chain, q, "q_norm"), self._extend_norm(chain, k, "k_norm")
        if angles[0] is not None:
            tensors = self._fused_rope(chain, angles, options) if encoder_output is None else []
            if tensors:
                q = chain.add(Rotate, rope, (q,), [tensors[0], *tensors[2:3]])
                k = chain.add(Rotate, rope, (k,), [tensors[1], *tensors[2:][-1:]])
            else:
                reason = "RoPE has learned angles, or positions of a cache or of other ranks"
                q, k = (
                    chain.input(self._rotate(*each, options))
                    for each in zip(chain.take(reason, q, k), angles, ("q", "kv"))
                )
        if has_norms and not norms_first:
            q, k = self._extend_norm(chain, q, "q_norm"), self._extend_norm(chain, k, "k_norm")
        return q, k, v

    def _extend_norm(self, chain: Chain, x: int, name: str) -> int:
        if (norm := getattr(self, name)) is None:
            return x
        kind = type(norm) if type(norm) in (L2Normalization, LayerNorm) else RMSNorm
        reason = why_call(name, norm, kind)
        if reason is None and len(getattr(norm, "normalized_shape", "1")) == 1:
            shape, x = chain.shape, norm._extend(chain, x)
            chain.shape = shape
            return x
        return chain.input(norm(*chain.take(reason or f"{name} spans several heads", x)))

    def _fused_rope(self, chain: Chain, angles: Any, options: AttentionOptions) -> list[Tensor]:
        """The angles for queries and keys, and any offsets, if a stage can apply them as they are.

        Otherwise none, and `apply_rotary_pos_emb` does the work or says what is wrong.
        """
        core: Any = self._modules["core_attention"]
        is_plain = type(core) is DotProductAttention
        group = core.cp_group if is_plain else self._core_setting("cp_group")
        if options.inference_params is not None or group is not None:
            return []
        device, length, offsets = chain.device, chain.shape[self.qkv_format == "bshd"], []
        if self.qkv_format == "thd":
            lengths: Any = options.cu_seqlens_q
            starts = lengths if options.cu_seqlens_q_padded is None else options.cu_seqlens_q_padded
            for_keys = options.cu_seqlens_kv_padded
            for_keys = options.cu_seqlens_kv if for_keys is None else for_keys
            offsets = [starts] if for_keys is None or for_keys is starts else [starts, for_keys]
            if not all(_are_offsets(each, device) for each in (lengths, *offsets)):
                return []
            length = int(lengths.diff().max()) if is_readable(lengths) else 0
        elif self.qkv_format == "sbhd" and self._is_sequence_parallel():
            length *= self.tp_size
        for each in angles:
            if not (isinstance(each, Tensor) and each.dim() == 4 and each.device == device):
                return []
            rows, *ones, width = each.shape
            fits = rows >= length and 0 < width <= self.hidden_size_per_attention_head
            if not fits or ones != [1, 1] or width % 2 or each.requires_grad:
                return []
        return [*angles, *offsets]

    def _is_sequence_parallel(self) -> bool:
        return self.tp_size > 1 and self._core_setting("sequence_parallel", True)

    def _core_setting(self, name: str, default: Any = None) -> Any:
        """An attribute of `core_attention`, which may have been wrapped or replaced."""
        core: Any = self._modules["core_attention"]
        if type(core) is not DotProductAttention:
            core = next((m for m in core.modules() if isinstance(m, DotProductAttention)), core)
        return getattr(core, name, default)

    def _rotate(self, t: Tensor, angles: Tensor, side: str, options: AttentionOptions) -> Tensor:
        cache, group = options.inference_params, self._core_setting("cp_group")
        bounds = getattr(options, f"cu_seqlens_{side}_padded")
        return apply_rotary_pos_emb(
            t, angles, self.qkv_format, None if cache is None else cache.get_seqlens_pre_step(),
            self.rotary_pos_interleaved, True,
            getattr(options, f"cu_seqlens_{side}") if bounds is None else bounds,
            *((1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))),
        )  # fmt: skip


def _are_offsets(given: Any, device: torch.device) -> bool:
    is_integer = isinstance(given, Tensor) and given.dtype in (torch.int32, torch.int64)
    return is_integer and given.dim() == 1 and given.shape[0] > 1 and given.device == device
