"""One call of a fused block: its family's row, as stages in a chain."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...engine.attention.attention import Attention, new_seed
from ...engine.attention.heads import Rotate, SplitHeads
from ...engine.runtime.chain import Chain
from ...engine.stages.basic import Activation, Add, Reshape, ToDtype
from ...engine.stages.pointwise import Dropout
from ...kernels.attention.terms import UNBOUNDED, Rule
from . import masks
from .families import ACTIVATION_MODULES, Family, Sublayer
from .generation import Record
from .masks import Mask
from .norms import add_norm
from .projections import project


def window_of(family: Family, core: Any) -> int | None:
    """How many keys a query sees, its own included, if there is a limit."""
    config = core.config
    if family.window == "by layer" and config.layer_types[core.layer_idx] == "sliding_attention":
        return config.sliding_window
    return config.sliding_window if family.window == "always" else None


def own_mask(family: Family, core: Any, mask: Mask, x: Tensor) -> Tensor | None:
    """The mask that transformers would have made for its own attention."""
    window, is_sdpa = window_of(family, core), core.config._attn_implementation == "sdpa"
    is_plain = (
        mask.padding is None and mask.offsets is None and (window or x.shape[1]) >= x.shape[1]
    )
    if is_plain and (is_sdpa or not core.is_causal):
        return None
    seen = mask.dense(x, core.is_causal, window)
    if is_sdpa:
        return seen
    return torch.zeros_like(seen, dtype=x.dtype).masked_fill(~seen, torch.finfo(x.dtype).min)


class BlockCall:
    """`parts` has the block's modules by their paths, with a `Projection` for each linear layer."""

    def __init__(
        self, block: Any, parts: dict[str, Any], arguments: dict[str, Any], mask: Mask | None,
        record: Record | None,
    ) -> None:  # fmt: skip
        self.record = record
        self.block, self.parts, self.arguments, self.mask = block, parts, arguments, mask
        self.family: Family = block._family
        self.core, self.cache = parts[self.family.core], masks.cache_in(arguments)
        self.x: Tensor = arguments["hidden_states"]
        self.chain = Chain(block._module_state, self.x)
        #: That of the GEMMs. The residual keeps the input's, as it does under torch.autocast.
        self.dtype = self.chain.autocast or self.x.dtype
        softcap = self.family.softcap and getattr(self.core, self.family.softcap)
        self.softcap = float(softcap or 0)
        self.to_cache: tuple[int, ...] = ()  # keys and values

    def run(self) -> Tensor:
        """The block's output."""
        chain, family, mask = self.chain, self.family, self.mask
        reason = self._why_own_attention()
        is_packed = reason is None and mask is not None and mask.offsets is not None
        x = chain.input(self.x.flatten(0, 1) if is_packed else self.x)

        qkv, heads = self._add(self._before_attention, x, reason is not None)
        y = self._attend(qkv, heads) if reason is None else self._attend_as_it_would(qkv, reason)
        results = self._finish(is_packed, *self._add(self._after_attention, y, x))
        if not family.called:
            return results[0]
        mixed = getattr(self.block, family.called)(results[1])
        return results[0] + (mixed[0] if isinstance(mixed, tuple) else mixed)

    def _add(self, piece: Callable[..., Any], *arguments: Any) -> Any:
        """Add a piece's stages, which in a generation are those of the last token."""
        if self.record is None:
            return piece(*arguments)
        table = self.arguments["position_embeddings"] if self.family.rope else ()
        return self.record.add(piece, arguments, self.chain, table)

    def _before_attention(self, x: int, copies: bool) -> tuple[Any, ...]:
        return self._heads(self._open(self.family.attention, x), copies)

    def _after_attention(self, y: int, x: int) -> tuple[int, ...]:
        """The output; or if the MLP is to be called, the residual and the MLP's input."""
        family = self.family
        x = self._close(family.attention, y, x)
        if family.called:
            return x, self._norm(family.mlp.norm, x)
        function = ACTIVATION_MODULES[type(self.parts[family.activation]).__name__]
        options = (function._replace(gated=family.gated),)
        y = self.chain.add(Activation, options, (self._open(family.mlp, x),))
        return (self._close(family.mlp, y, x),)

    def _finish(self, is_packed: bool, *values: int) -> list[Tensor]:
        """Run the chain and fill any cache. Gives these values, in the input's shape."""
        results = self.chain.finish(*values, *self.to_cache)
        if self.to_cache:
            *results, k, v = results
            self.cache.update(k.transpose(1, 2), v.transpose(1, 2), self.core.layer_idx)
        return [each.view(self.x.shape) for each in results] if is_packed else results

    # Sublayers

    def _open(self, sublayer: Sublayer, x: int) -> int:
        self.chain.kept.append(x)  # the residual
        y = self._to(self._norm(sublayer.norm, x), self.x.dtype, self.dtype)
        return self._project(sublayer.inputs, y)

    def _close(self, sublayer: Sublayer, y: int, residual: int) -> int:
        chain, y = self.chain, self._project((sublayer.output,), y)
        dropout = sublayer.dropout and self.parts[sublayer.dropout]
        if dropout and dropout.training and dropout.p:
            y = chain.add(Dropout, (float(dropout.p),), (y,))
        y = self._to(self._norm(sublayer.output_norm, y), self.dtype, self.x.dtype)
        chain.kept.remove(residual)
        return self._norm(sublayer.sum_norm, chain.add(Add, (True,), (y, residual)))

    def _project(self, paths: tuple[str, ...], x: int) -> int:
        parts = [self.parts[path] for path in paths]
        state = parts[0].layer._module_state if len(parts) == 1 else self.block._joints[paths[0]]
        return project(self.chain, x, parts, state)

    def _to(self, x: int, old: torch.dtype, new: torch.dtype) -> int:
        return x if old == new else self.chain.add(ToDtype, (old, new), (x,))

    def _norm(self, path: str | None, x: int) -> int:
        if path is None:
            return x
        return add_norm(self.chain, x, path, self.parts[path], self.family.zero_centered_gamma)

    # Attention

    def _heads(self, y: int, copies: bool) -> tuple[tuple[int, int, int], tuple[int, ...]]:
        """Queries, keys and values; and the numbers of heads and their sizes."""
        chain, family, parts = self.chain, self.family, self.parts
        size = getattr(self.core, family.head_size)
        heads = parts[family.attention.output].shape[1] // size
        groups = (
            sum(parts[path].shape[0] for path in family.attention.inputs) // size - heads
        ) // 2
        table = list(self.arguments["position_embeddings"]) if family.rope else []
        if family.half_table:
            table = [torch.cat((each, each), -1) for each in table]
        at_once = [] if family.qk_norms else table
        copies = copies or len(family.qk_norms) > 0 or self.cache is not None
        options = (heads, groups, size, False, False, 1), copies, len(at_once) > 0
        q = chain.add(SplitHeads, options, (y,), at_once, outputs=3)
        qk = [q, q + 1]
        for i, path in enumerate(family.qk_norms):
            if (width := parts[path].weight.shape[0]) == size:
                qk[i] = self._norm(path, qk[i])
            else:  # over all the heads at once
                each = (heads, groups)[i], size
                normed = self._norm(path, chain.add(Reshape, (each, (width,)), (qk[i],)))
                qk[i] = chain.add(Reshape, ((width,), each), (normed,))
            qk[i] = chain.add(Rotate, (False, 1, True), (qk[i],), table)
        return (qk[0], qk[1], q + 2), (heads, groups, size, size)

    def _why_own_attention(self) -> str | None:
        if self.mask is None:
            return "the model's own attention runs, for its mask, cache or implementation"
        if self.softcap and self.core.config._attn_implementation == "sdpa":
            return "the model's own attention runs, as its sdpa implementation has no soft cap"
        if self.x.is_cuda and self.dtype == torch.float32:
            return "the model's own attention runs, as our kernels do not take float32"
        return None

    def _dropout(self) -> float:
        rate = operator.attrgetter(self.family.attention_dropout)(self.core)
        return float(rate) if self.core.training else 0.0

    def _attend(self, qkv: tuple[int, int, int], heads: tuple[int, ...]) -> int:
        assert self.mask is not None
        core, (padding, offsets), window = self.core, self.mask, window_of(self.family, self.core)
        rule = Rule(
            float(core.scaling), window - 1 if window else UNBOUNDED,
            0 if core.is_causal else UNBOUNDED,
            softcap=self.softcap, dropout=self._dropout(), packed=offsets is not None,
        )  # fmt: skip
        seed = new_seed(self.x.device) if rule.dropout and self.chain.is_compiling else None
        sinks = getattr(core, self.family.sinks) if self.family.sinks else None
        given = dict(key_padding=padding, cu_seqlens_q=offsets, seed=seed, sinks=sinks)
        inputs = {name: each for name, each in given.items() if each is not None}
        if self.cache is not None:
            self.to_cache = qkv[1:]
            self.chain.kept += self.to_cache
        return self.chain.add(Attention, (rule, heads, tuple(inputs)), qkv, [*inputs.values()])

    def _attend_as_it_would(self, qkv: tuple[int, int, int], reason: str) -> int:
        """Call the attention function of transformers, between two chains."""
        core, family, others = self.core, self.family, dict(self.arguments)
        for name in self.block._names:
            if name != "position_ids":
                others.pop(name, None)
        others.pop("past_key_values", None)
        q, k, v = (each.transpose(1, 2) for each in self.chain.take(reason, *qkv))
        if self.cache is not None:
            k, v = self.cache.update(k, v, core.layer_idx)
        mask = self.arguments.get("attention_mask")
        mask = mask if self.mask is None else own_mask(family, core, self.mask, self.x)
        if family.window != "never":
            others["sliding_window"] = window_of(family, core)
        if family.softcap:
            others["softcap"] = self.softcap or None
        if family.sinks:
            others["s_aux"] = getattr(core, family.sinks)
        source = self.block._source
        attend = source.ALL_ATTENTION_FUNCTIONS.get_interface(
            core.config._attn_implementation, source.eager_attention_forward
        )
        y, _ = attend(core, q, k, v, mask, dropout=self._dropout(), scaling=core.scaling, **others)
        return self.chain.input(y.flatten(2).to(self.dtype))
