"""The base of `MoE` and of converted experts: an MLP for each expert, in two stacked weights."""

from typing import Any

from torch import Tensor

from ...engine.moe import parallel, routed
from ...engine.moe.experts import Experts
from ...engine.runtime.chain import Chain
from ...kernels.cast.activation import Activation
from ...kernels.moe.sort import Sorted
from .base import TransformerEngineBaseModule
from .chained import required


class RoutedExperts(TransformerEngineBaseModule):
    """Its first two GEMMs are the experts'. Each has one set of delayed scales, as a dense one has.

    An expert's own history would go stale while the router passes it over, and would then clip.
    """

    _module_type = "grouped_linear"
    _is_interleaved = False  # gates and linear units alternate in the first GEMM's output

    def _extend_experts(self, chain: Chain, x: int, gemm: int, counts: Tensor) -> int:
        (name,), bias_names = self._weight_names[gemm], self._bias_names[gemm]
        weight, transposed = required(self, name), self._is_transposed
        biases = [required(self, each) for each in bias_names]
        # No weight's copy is kept unless microbatches share it: the experts' weights are large.
        keeps = chain.is_first_microbatch is not None and not self._is_fsdp_managed_module
        options = (
            (name,), bias_names, weight.shape[1:][:: -1 if transposed else 1],
            bool(self.fuse_wgrad_accumulation), bool(self.delay_wgrad_compute), False,
            keeps and not transposed, False,
            int(counts.shape[0]), True, True, True, transposed, gemm,
        )  # fmt: skip
        return chain.add(Experts, options, (x,), [weight, *biases, counts], len(chain.modules) - 1)

    def _extend_routed(
        self, chain: Chain, x: int, weights: Tensor, order: Sorted, function: Activation
    ) -> int:
        """Add the stages from the tokens `x` to the weighted sum of their experts' outputs."""
        group: Any = self._group()
        counts, place = order.counts, len(chain.modules)
        chain.modules.append((self._module_state, group))
        x = chain.add(routed.Dispatch, (), (x,), [order.tokens, order.row_map])
        w = chain.add(routed.SortWeights, (), (chain.input(weights),), [order.slots, order.row_map])
        if group is not None:
            exchange, counts = parallel.plan_exchange(counts, order.tokens, group)
            x, w = (chain.add(parallel.Send, (), (each,), exchange, place) for each in (x, w))
        x = self._extend_experts(chain, x, 0, counts)
        if self._is_interleaved:
            x = chain.add(routed.Deinterleave, (1,), (x,))
        x = chain.add(routed.ScaledActivation, (function, True), (x, w))
        x = self._extend_experts(chain, x, 1, counts)
        if group is not None:
            x = chain.add(parallel.Return, (), (x,), exchange, place)
        return chain.add(routed.Combine, (), (x,), [order.tokens, order.row_map])
