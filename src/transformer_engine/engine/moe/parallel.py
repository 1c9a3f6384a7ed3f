"""Expert parallelism: rows go to the ranks that hold their experts, and come back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...kernels.cast import cast, codec, grouped
from ...kernels.cast.formats import PER_TENSOR, CastSpec, Encoded, Operand, ScaleRef, Scheme
from ...kernels.launch import trace
from ...kernels.launch.tables import Groups
from ...kernels.moe.sort import sort_by_expert
from ..distributed import collectives
from ..quantization.module_inputs import ModuleInputs
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, Stage


class Exchange(NamedTuple):
    """One call's all-to-all. Rows arrive rank by rank, and are then put in the experts' order."""

    sizes: Tensor  # on the host: the rows that go to each rank, and those that come from it
    arrivals: Tensor  # for each row in the experts' order, its place among those that arrive
    places: Tensor  # the inverse of that
    sent: Tensor  # any tensor with an element for each row that this rank sends


def plan_exchange(counts: Tensor, sent: Tensor, group: Any) -> tuple[Exchange, Tensor]:
    """The exchange for this rank's `counts` of all experts, and the counts of its own experts.

    This waits for the GPU, since an all-to-all takes its sizes from the host.
    """
    ranks, coming = dist.get_world_size(group), torch.empty_like(counts)
    dist.all_to_all_single(coming, counts, group=group)
    sizes, own = torch.stack((counts, coming)).view(2, ranks, -1).sum(2).cpu(), len(counts) // ranks
    experts = torch.arange(own, device=counts.device).repeat(ranks)
    experts = experts.repeat_interleave(coming, output_size=int(sizes[1].sum()))
    order = sort_by_expert(experts[:, None], own)
    return Exchange(sizes, order.tokens, order.row_map[:-1, 0], sent), order.counts


def _all_to_all(x: Tensor, going: Tensor, coming: Tensor, group: Any) -> Tensor:
    sent, sizes = collectives.as_sendable(x.contiguous()), coming.tolist()
    out = sent.new_empty((sum(sizes), x.shape[1]))
    dist.all_to_all_single(out, sent, sizes, going.tolist(), group)
    return out


def _send_rows(x: Tensor, exchange: Exchange, group: Any) -> Tensor:
    arrived = _all_to_all(x, exchange.sizes[0], exchange.sizes[1], group)
    return arrived.index_select(0, exchange.arrivals).view(x.dtype)


def _return_rows(x: Tensor, exchange: Exchange, group: Any) -> Tensor:
    rows = x.index_select(0, exchange.places)
    return _all_to_all(rows, exchange.sizes[1], exchange.sizes[0], group)


def _sent(x: Tensor, exchange: Exchange, group: Any) -> Tensor:
    shape = exchange.arrivals.shape[0], x.shape[1]
    return trace.call_opaque(_send_rows, x, exchange, group, shapes=[shape])


def _returned(x: Value, exchange: Exchange, group: Any) -> Tensor:
    shape = exchange.sent.shape[0], x.shape[1]
    return trace.call_opaque(_return_rows, lazy.tensor(x), exchange, group, shapes=[shape])


def _common_scale(x: Tensor, scheme: Scheme, group: Any) -> Tensor:
    """Current scaling's, from the tokens of all ranks."""
    amax = x.new_zeros(1, dtype=torch.float32)
    cast.raise_amax(x, amax)
    collectives.reduce(amax, dist.ReduceOp.MAX, group)
    return trace.call_opaque(codec.scale_from, amax, scheme)


class Arriving(lazy.Lazy):
    """Of the rows to send, an `Exchange`, the group, and whether its ranks share delayed scales.

    They travel in FP8 wherever the receiver can make all that it needs from those bytes.
    """

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        rows, exchange, group, _ = self.take()
        return lazy.tensor(_sent(lazy.tensor(rows), exchange, group), addend)

    def encode_groups(self, groups: Groups, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
        scheme, source = spec.scheme, lazy.source_of(self.inputs[0])
        # Blocks down a column need the values before they were rounded along the rows.
        suits = {"given": self.inputs[3], "tensor": True, "block": not spec.col}.get(scheme.scaling)
        if not suits or spec.sums or source is None:
            return super().encode_groups(groups, spec, scale_ref)
        rows, exchange, group, _ = self.take()
        given = scheme._replace(scaling="given") if scheme.scaling in PER_TENSOR else scheme
        if scheme.scaling == "tensor":
            scale_ref = ScaleRef(_common_scale(source.x, scheme, group))
        row = lazy.encode(rows, CastSpec(given), scale_ref).row
        assert row is not None and row.scale is not None
        data = _sent(row.data, exchange, group)
        if scale_ref.scale is None or scheme.scaling == "block":
            return Encoded(Operand(scheme, data, _sent(row.scale, exchange, group)), None)
        # Under a scale of 1, the cast only lays the same bytes out in both orientations.
        codes, one = data.bfloat16()[:, : self.shape[1]], torch.ones_like(scale_ref.scale)
        encoded = grouped.cast(codes, groups, spec._replace(scheme=given), ScaleRef(one))
        inverse = scale_ref.scale.reciprocal().repeat(groups.experts)
        row, col = (each and Operand(scheme, each.data, inverse) for each in encoded[:2])
        return Encoded(row, col)


def _arriving(x: Value, exchange: Exchange, module: ModuleInputs) -> Value:
    shape = exchange.arrivals.shape[0], x.shape[1]
    return Arriving(shape, x.dtype, x, exchange, module.group, module.shares_scales)


@dataclass(frozen=True)
class Send(Stage):
    """Takes rows in the order of all the experts, and an `Exchange`. Gives this rank's experts'."""

    def forward(self, setup: Setup, module: ModuleInputs, x: Value, *tensors: Tensor) -> Forward:
        exchange = Exchange(*tensors)
        return Forward((_arriving(x, exchange, module),), exchange)

    def backward(self, setup: Setup, module: ModuleInputs, saved: Exchange, dy: Value) -> Backward:
        return Backward((_returned(dy, saved, module.group),))


@dataclass(frozen=True)
class Return(Stage):
    """The inverse of `Send`."""

    def forward(self, setup: Setup, module: ModuleInputs, x: Value, *tensors: Tensor) -> Forward:
        exchange = Exchange(*tensors)
        return Forward((_returned(x, exchange, module.group),), exchange)

    def backward(self, setup: Setup, module: ModuleInputs, saved: Exchange, dy: Value) -> Backward:
        return Backward((_arriving(dy, saved, module),))
