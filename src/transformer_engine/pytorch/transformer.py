"""A whole Transformer block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.runtime.chain import Chain
from ..engine.stages.basic import Add
from ..engine.stages.pointwise import AddBias, Dropout, DropPath
from .attention.dot_product_attention import AttentionOptions
from .attention.multi_head_attention import MultiheadAttention
from .module.chain_cache import ChainCachingState
from .module.chained import ChainModule, why_call
from .module.layernorm_mlp import LayerNormMLP
from .module.linear import Projected, from_results, project
from .module.norms import LayerNorm, RMSNorm
from .module.settings import ChildSetting, call_on_children
from .utils import DEFAULT_DEVICE, one_of


def _of_attention(name: str, *others: str) -> ChildSetting:
    return ChildSetting(f"self_attention.{name}", f"inter_attention.{name}", *others)


class TransformerLayer(ChainModule):
    """`MultiheadAttention` and `LayerNormMLP`, whose arguments it shares, each with a residual.

    Args:
        hidden_dropout: Drops elements of each sublayer's output.
        drop_path_rate: Drops whole slices of it along the first dimension.
        layer_type: "decoder" adds cross-attention to `encoder_output`, with the `enc_dec_*` mask.
        apply_residual_connection_post_layernorm: Take each residual after its norm.
        output_layernorm: Normalize after the layer, in place of before self-attention.
        parallel_attention_mlp: Give both sublayers the same input, and add their outputs.
        attn_input_format: "sbhd", "bshd", or "thd" for packed sequences.
        ub_tp_comm_overlap: Turns on the other `ub_*` options, which are as `Linear`'s.
        seq_length, micro_batch_size: Tuning hints, which do nothing.
    """

    self_attn_mask_type = ChildSetting("self_attention.attn_mask_type")
    window_size = ChildSetting("self_attention.window_size")
    bottom_right_diagonal = ChildSetting("self_attention.bottom_right_diagonal")
    enc_dec_attn_mask_type = ChildSetting("inter_attention.attn_mask_type")
    enc_dec_window_size = ChildSetting("inter_attention.window_size")
    enc_dec_bottom_right_diagonal = ChildSetting("inter_attention.bottom_right_diagonal")
    attn_input_format = _of_attention("qkv_format")
    attention_dropout = _of_attention("attention_dropout")
    get_rng_state_tracker = _of_attention("get_rng_state_tracker")
    layer_number = _of_attention("layer_number")
    qk_norm_before_rope = _of_attention("qk_norm_before_rope")
    qk_norm_eps = _of_attention("qk_norm_eps")
    rotary_pos_interleaved = _of_attention("rotary_pos_interleaved")
    softcap = _of_attention("softcap")
    softmax_type = _of_attention("softmax_type")
    activation = ChildSetting("layernorm_mlp.activation")
    activation_params = ChildSetting("layernorm_mlp.activation_params")
    layernorm_epsilon = _of_attention("layernorm_epsilon", "layernorm_mlp.eps", "layernorm.eps")
    zero_centered_gamma = _of_attention(
        "zero_centered_gamma", "layernorm_mlp.zero_centered_gamma", "layernorm.zero_centered_gamma"
    )
    fuse_wgrad_accumulation = _of_attention(
        "fuse_wgrad_accumulation", "layernorm_mlp.fuse_wgrad_accumulation"
    )
    ub_overlap_ag = _of_attention("ub_overlap_ag", "layernorm_mlp.ub_overlap_ag")
    ub_overlap_rs = _of_attention("ub_overlap_rs", "layernorm_mlp.ub_overlap_rs")
    ub_tp_comm_overlap = ChildSetting(*map(".".join, ub_overlap_ag.paths + ub_overlap_rs.paths))
    _FIXED = (
        "layer_type", "output_layernorm", "parallel_attention_mlp",
        "apply_residual_connection_post_layernorm",
    )  # fmt: skip
    _NOT_KEPT = (
        "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_gqa_groups", "tp_size",
        "qkv_weight_interleaved", *MultiheadAttention._NOT_KEPT,
    )  # fmt: skip
    _state_class = ChainCachingState
    _module_state: ChainCachingState

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        device: Any = DEFAULT_DEVICE,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_bottom_right_diagonal: bool | None = None,
        activation_params: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        post_norm = apply_residual_connection_post_layernorm
        self.layer_type = one_of("layer_type", layer_type, ("encoder", "decoder"))
        one_of("attn_input_format", attn_input_format, ("sbhd", "bshd", "thd"))
        if parallel_attention_mlp and (post_norm or output_layernorm or layer_type == "decoder"):
            raise ValueError(
                "parallel_attention_mlp=True excludes apply_residual_connection_post_layernorm, "
                "output_layernorm and layer_type='decoder'"
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation=True needs fuse_qkv_params=True")
        self.name = name
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = post_norm
        self.output_layernorm, self.parallel_attention_mlp = (
            output_layernorm,
            parallel_attention_mlp,
        )

        shared: dict[str, Any] = dict(
            init_method=init_method, output_layer_init_method=output_layer_init_method, bias=bias,
            tp_group=tp_group, tp_size=tp_size, sequence_parallel=sequence_parallel,
            set_parallel_mode=set_parallel_mode, get_rng_state_tracker=get_rng_state_tracker,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation, params_dtype=params_dtype,
            normalization=normalization, zero_centered_gamma=zero_centered_gamma, device=device,
            return_bias=not parallel_attention_mlp, return_layernorm_output=post_norm,
            ub_overlap_ag=ub_tp_comm_overlap and ub_overlap_ag,
            ub_overlap_rs=ub_tp_comm_overlap and ub_overlap_rs,
        )  # fmt: skip
        sizes = hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon
        attention: dict[str, Any] = dict(
            shared, layer_number=layer_number, num_gqa_groups=num_gqa_groups, softcap=softcap,
            fuse_qkv_params=fuse_qkv_params, qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved, qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type, qk_norm_eps=qk_norm_eps, softmax_type=softmax_type,
            qk_norm_before_rope=qk_norm_before_rope,
        )  # fmt: skip
        self.self_attention = MultiheadAttention(
            *sizes, attn_mask_type=self_attn_mask_type, window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal, input_layernorm=not output_layernorm,
            name=name and f"{name}.self_attention", **attention,
        )  # fmt: skip
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                *sizes, attn_mask_type=enc_dec_attn_mask_type, window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal, input_layernorm=True,
                attention_type="cross", name=name and f"{name}.inter_attention", **attention,
            )  # fmt: skip
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation,
            activation_params=activation_params, name=name and f"{name}.layernorm_mlp", **shared,
        )  # fmt: skip
        if output_layernorm:
            self.layernorm = (LayerNorm if normalization == "LayerNorm" else RMSNorm)(
                hidden_size, layernorm_epsilon, self.layernorm_mlp.sequence_parallel, params_dtype,
                zero_centered_gamma, device=device,
            )  # fmt: skip

    def _before_setting(self, name: str, value: Any) -> None:
        if name == "hidden_dropout" and not 0 <= value <= 1:
            raise ValueError(f"hidden_dropout must be from 0 to 1, got {value}")
        if name == "drop_path_rate" and not 0 <= value < 1:
            raise ValueError(f"drop_path_rate must be at least 0 and under 1, got {value}")

    def reset_parameters(self) -> None:
        """Initialize all parameters. Any on the meta device first move to the default device."""
        call_on_children(self, "reset_parameters")

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Name the group of `tp_size` ranks that share this layer's weights."""
        call_on_children(self, "set_tensor_parallel_group", tp_group)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """As `DotProductAttention.set_context_parallel_group`."""
        arguments = cp_group, cp_global_ranks, cp_stream, cp_comm_type
        call_on_children(self, "set_context_parallel_group", *arguments)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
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
        enc_dec_bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Apply the block. The arguments are those of `MultiheadAttention.forward`.

        In a decoder, `cu_seqlens_kv` and its companions describe `encoder_output`.
        """
        chain = Chain(self._module_state, hidden_states, is_first_microbatch)
        x = chain.input(
            hidden_states if chain.autocast is None else hidden_states.to(chain.autocast)
        )
        for_queries = cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q
        for_keys = cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv
        is_decoder = self.layer_type == "decoder"
        options = AttentionOptions(
            attention_mask, self_attn_mask_type, window_size, bottom_right_diagonal, softcap,
            checkpoint_core_attention, inference_params, core_attention_bias_type,
            core_attention_bias, alibi_slopes, fast_zero_fill, pad_between_seqs, *for_queries,
            *(for_queries if is_decoder or cu_seqlens_kv is None else for_keys),
        )  # fmt: skip
        cross = None
        if is_decoder:
            cross = AttentionOptions(
                enc_dec_attn_mask, enc_dec_attn_mask_type, enc_dec_window_size,
                enc_dec_bottom_right_diagonal, softcap, checkpoint_core_attention, None,
                *options[7:15], *for_keys,
            )  # fmt: skip
        # A subclass may compute a setting in a property, which the cache would not see change.
        if chain.is_compiling or is_decoder or type(self) is not TransformerLayer:
            y = self._extend(chain, x, options, rotary_pos_emb, cross, encoder_output)
        else:
            settings = (
                self_attn_mask_type, window_size, bottom_right_diagonal, softcap,
                checkpoint_core_attention, inference_params, core_attention_bias_type,
            )  # fmt: skip
            given = (
                attention_mask, rotary_pos_emb, core_attention_bias, alibi_slopes, cu_seqlens_q,
                cu_seqlens_q_padded, cu_seqlens_kv, cu_seqlens_kv_padded,
            )  # fmt: skip
            y = self._module_state.extend(self, chain, settings, given, options, rotary_pos_emb)
        return chain.finish(y)[0]

    def _choices(self, chain: Chain, options: AttentionOptions, angles: Any) -> Any:
        """What a cached chain also depends on: see `ChainCachingState`."""
        attention: Any = self._modules["self_attention"]
        return attention._choices(chain, options, angles)

    def _extend(
        self, chain: Chain, x: int, options: AttentionOptions, angles: Any,
        cross: AttentionOptions | None = None, encoder_output: Tensor | None = None,
    ) -> int:  # fmt: skip
        """`cross` has the options of a decoder's attention to `encoder_output`."""
        modules: Any = self._modules
        mlp, rate = modules["layernorm_mlp"], self.drop_path_rate
        # With nothing to drop, the GEMMs add the biases and the residuals.
        drops = self.training and (self.hidden_dropout or rate)
        fuses = not (drops or self.apply_residual_connection_post_layernorm)

        chain.kept.append(residual := x)
        if self.output_layernorm and not (fuses and len(chain.shape) == 3):
            # Here the input's two gradients are added after the first GEMM's is rounded and stored.
            chain.kept.append(residual := chain.input(chain.values[x]))
        if self.parallel_attention_mlp:
            first = self._attention(chain, x, "self_attention", True, options, angles)
            second = project(chain, x, "layernorm_mlp", mlp, LayerNormMLP, True, True)
            both = chain.add(Add, (False,), (second[0], first[0]))
            for biases in (first[1], second[1]):  # a sublayer that was called may return its own
                if biases:
                    both = chain.add(AddBias, ("bias",), (both,), biases)
            return self._residual(chain, x, (both, [], None), False, rate)

        out = self._attention(chain, x, "self_attention", fuses, options, angles)
        x = self._residual(chain, residual, out, fuses, rate)
        if cross is not None:
            out = self._attention(chain, x, "inter_attention", False, cross, None, encoder_output)
            x = self._residual(chain, x, out, False, 0.0)
        out = project(chain, x, "layernorm_mlp", mlp, LayerNormMLP, True, fuses)
        x = self._residual(chain, x, out, fuses, rate)
        if self.output_layernorm:
            chain.kept.clear()
            norm = modules["layernorm"]
            if reason := why_call(
                "layernorm", norm, RMSNorm if type(norm) is RMSNorm else LayerNorm
            ):
                return chain.input(norm(*chain.take(reason, x)))
            x = norm._extend(chain, x)
        return x

    def _attention(
        self, chain: Chain, x: int, name: str, adds_bias: bool, options: AttentionOptions,
        angles: Any, encoder_output: Tensor | None = None,
    ) -> Projected:  # fmt: skip
        module: Any = self._modules[name]
        if (reason := why_call(name, module, MultiheadAttention)) is None:
            return module._extend(chain, x, adds_bias, options, angles, encoder_output)
        others = {} if encoder_output is None else {"encoder_output": encoder_output}
        results = module(
            *chain.take(reason, x), is_first_microbatch=chain.is_first_microbatch,
            rotary_pos_emb=angles, **others, **options._asdict(),
        )  # fmt: skip
        return from_results(chain, results)

    def _residual(self, chain: Chain, x: int, out: Projected, fuses: bool, path_rate: float) -> int:
        """A sublayer's output and bias, on its input, or on its norm's output if that came too.

        The sum is the next sublayer's input and residual, so the chain keeps it.
        """
        y, biases, normed = out
        if normed is not None:
            chain.kept = [normed]
        if biases:
            bias = biases[0] if len(biases) == 1 else torch.cat(list(biases))
            y = chain.add(AddBias, ("bias",), (y,), [bias])
        if self.training and self.hidden_dropout:
            y = chain.add(Dropout, (float(self.hidden_dropout),), (y,))
        if self.training and path_rate:
            y = chain.add(DropPath, (float(path_rate),), (y,))
        y = chain.add(Add, (fuses,), (y, x if normed is None else normed))
        chain.kept = [y]
        return y
