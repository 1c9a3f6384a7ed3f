"""Attention over sequences that are divided among ranks.

Each sequence is cut into 2n equal chunks, and rank r of n holds chunks r and 2n - 1 - r, so that
all ranks have the same causal work. "a2a" trades tokens for heads and attends as one device does.
"p2p" and "all_gather" keep the queries at home and meet the keys a chunk at a time; they differ
only in how the keys travel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch_private as private
from ...kernels.attention import attention as kernels
from ...kernels.attention.terms import NO_LOGIT, Extras, Rule, heads_first, heads_third, sizes
from ..distributed import collectives
from ..quantization.module_state import ModuleState
from ..quantization.policy import POLICIES, AttentionPolicy
from ..runtime import recompute
from . import attention, fp8

COMM_TYPES = "p2p", "all_gather", "a2a"


def _places(bounds: Tensor | None, tokens: Tensor, rule: Rule, size: int) -> tuple[Tensor, ...]:
    """For each token of a rank's first chunks: its index, and its chunk's start and size."""
    half = sizes(tokens, rule)[1] // 2
    at = torch.arange(half, device=tokens.device)
    if bounds is None:
        return at, torch.zeros_like(at), torch.full_like(at, half)
    edges = torch.cat(
        (at.new_zeros(1), (bounds // (2 * size)).clamp(0, half), at.new_full((1,), half))
    )
    sequence = torch.searchsorted(edges, at, right=True) - 1
    return at, edges[sequence], edges.diff()[sequence]


def _positions(places: tuple[Tensor, ...], chunks: list[int], parts: int) -> Tensor:
    """Where the tokens of those chunks lie, when each sequence is laid out as `parts` chunks."""
    at, start, length = places
    return torch.cat([at + (parts - 1) * start + chunk * length for chunk in chunks])


def _chunks_of(rank: int, size: int) -> list[int]:
    return [rank, 2 * size - 1 - rank]


class _Exchange(torch.autograd.Function):
    """Send slice r of the first dimension to rank r."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None


def _by_heads(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule, group: Any,
    local: Callable[..., Any], q_places: tuple[Tensor, ...], k_places: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    size, rank, dim = group.size(), group.rank(), int(not rule.sequence_first)

    def arrivals(places: tuple[Tensor, ...]) -> Tensor:
        """The true position of each token, in the order that they arrive in."""
        held = _positions(places, [0, 1], 2).argsort()
        return torch.cat(
            [_positions(places, _chunks_of(r, size), 2 * size)[held] for r in range(size)]
        )

    def whole(tensor: Tensor, order: Tensor) -> Tensor:
        received = _Exchange.apply(tensor.unflatten(2, (size, -1)).movedim(2, 0), group)
        return received.movedim(0, dim).flatten(dim, dim + 1).index_select(dim, order)

    q_arrivals, k_order = arrivals(q_places), arrivals(k_places).argsort()
    heads, share = q.shape[2], q.shape[2] // size
    ours = slice(rank * share, (rank + 1) * share)
    extras = extras._replace(
        sinks=None if extras.sinks is None else extras.sinks[ours],
        slopes=None if extras.slopes is None else extras.slopes[:, ours],
    )
    out, largest = local(
        whole(q, q_arrivals.argsort()), whole(k, k_order), whole(v, k_order), extras, rule
    )
    out = out.index_select(dim, q_arrivals).unflatten(dim, (size, q.shape[dim])).movedim(dim, 0)
    if largest is not None:
        largest = torch.nn.functional.pad(
            largest, (ours.start, heads - ours.stop), value=-torch.inf
        )
    return _Exchange.apply(out, group).movedim(0, 2).flatten(2, 3), largest


def _arrived(tensor: Tensor, transfers: list[Any]) -> Tensor:
    collectives.wait(*transfers)
    return tensor


class _Tour(NamedTuple):
    """How every rank's keys and values, joined by their channels, meet this rank's queries."""

    group: Any
    ring: bool
    rule: Rule
    policy: AttentionPolicy | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, terms: Extras, rule: Rule) -> Any:
        """One meeting. In FP8 its chunks are scaled by their own amaxes, so that ranks need agree
        on nothing, and the backward pass makes the same codes again."""
        if self.policy is None:
            return kernels.forward(q, k, v, terms, rule)
        codes = fp8.encode(self.policy, None, (q, k, v), terms.spans, rule)
        return fp8.forward(None, codes, q, terms, rule)

    def backward(
        self, grad: Tensor, qkv: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor,
        terms: Extras, rule: Rule,
    ) -> Any:  # fmt: skip
        if self.policy is None:
            return kernels.backward(grad, *qkv, out, lse, terms, rule)
        codes = fp8.encode(self.policy, None, qkv, terms.spans, rule)
        return fp8.backward(self.policy, None, grad, codes, out, lse, terms, rule)

    def visitors(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank and its tensor. The next one travels while the caller works on this one."""
        size, rank = self.group.size(), self.group.rank()
        if not self.ring:
            gathered = [torch.empty_like(own) for _ in range(size)]
            dist.all_gather(gathered, own, group=self.group)
            yield from enumerate(gathered)
            return
        for step in range(size):
            coming = collectives.start_shift(own, self.group) if step < size - 1 else (own, [])
            yield (rank - step) % size, own
            own = _arrived(*coming)

    def send_home(self, gradients: Iterator[Tensor]) -> Tensor:
        """Sum the gradients of `visitors`, in their order, on the ranks that they came from."""
        if not self.ring:
            parts = list(gradients)
            total = torch.empty_like(parts[0])
            dist.reduce_scatter(total, parts, group=self.group)
            return total
        coming = collectives.start_shift(next(gradients), self.group)
        for gradient in gradients:
            coming = collectives.start_shift(gradient.add_(_arrived(*coming)), self.group)
        return _arrived(*coming)

    def halves(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.tensor_split(2, int(not self.rule.sequence_first))

    def meetings(
        self, source: int, q: Tensor, k: Tensor, extras: Extras, rooms: Tensor | None
    ) -> Iterator[tuple[int, int, Extras, Rule]]:
        """The halves of our queries and of `source`'s keys that may meet, and on what terms."""
        rule, size, spans, seed = self.rule, self.group.size(), extras.spans, extras.seed
        queries, keys = sizes(q, rule)[1] // 2, sizes(k, rule)[1] // 2
        for ours, a in enumerate(_chunks_of(self.group.rank(), size)):
            for theirs, b in enumerate(_chunks_of(source, size)):
                shift, part = 0, None
                if spans is None:
                    shift = a * queries - b * keys + rule.bottom_right * 2 * size * (keys - queries)
                    if shift + rule.right <= -queries or shift - rule.left >= keys:
                        continue
                else:
                    q_first, q_count, k_first, k_count, _ = spans.unbind(1)
                    q_room, k_room = (queries, keys) if rooms is None else rooms
                    columns = (
                        q_first // (2 * size), (q_count - a * q_room).clamp(max=q_room),
                        k_first // (2 * size), (k_count - b * k_room).clamp(max=k_room),
                        a * q_room - b * k_room + rule.bottom_right * (k_count - q_count),
                    )  # fmt: skip
                    part = torch.stack(columns, 1)
                own_seed = (
                    None if seed is None else seed + (a * 2 * size + b) * 0x2F0B4C47 % (1 << 30)
                )
                terms = Extras(slopes=extras.slopes, spans=part, seed=own_seed)
                yield ours, theirs, terms, rule._replace(bottom_right=False, shift=shift)


class _ByChunks(torch.autograd.Function):
    """The tensors hold every sequence's first chunk, and then every second one."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, extras: Extras,
        rooms: Tensor | None, tour: _Tour,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        batch, queries, heads, key_size = sizes(q, tour.rule)
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
        lse, peaks = (out.new_full((batch, heads, queries), NO_LOGIT) for _ in range(2))
        if sinks is not None:
            lse.copy_(sinks[:, None])
        for source, kv in tour.visitors(torch.cat((k, v), 3)):
            for ours, theirs, terms, rule in tour.meetings(source, q, k, extras, rooms):
                keys, values = tour.halves(kv)[theirs].tensor_split([key_size], 3)
                part, part_lse, peak = tour.forward(tour.halves(q)[ours], keys, values, terms, rule)
                so_far = lse.tensor_split(2, 2)[ours]
                share = heads_third((part_lse - so_far).sigmoid()[..., None], rule)
                tour.halves(out)[ours].lerp_(part.to(wide), share)
                so_far.copy_(torch.logaddexp(so_far, part_lse))
                if peak is not None:
                    peaks.tensor_split(2, 2)[ours].clamp_(min=peak)
        out = out.to(q.dtype)
        ctx.tour = tour
        ctx.save_for_backward(q, k, v, out, lse, rooms, *extras)
        ctx.mark_non_differentiable(peaks)
        return out, peaks

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, rooms, *rest = ctx.saved_tensors
        tour, extras, key_size = ctx.tour, Extras(*rest), q.shape[3]
        dq = lse.new_zeros(q.shape)

        def gradient_of(source: int, kv: Tensor) -> Tensor:
            dkv = lse.new_zeros(kv.shape)
            for ours, theirs, terms, rule in tour.meetings(source, q, k, extras, rooms):
                grad_part, q_part, out_part, dq_part = (
                    tour.halves(t)[ours] for t in (grad, q, out, dq)
                )
                keys, values = tour.halves(kv)[theirs].tensor_split([key_size], 3)
                lse_part = lse.tensor_split(2, 2)[ours]
                grads = tour.backward(
                    grad_part, (q_part, keys, values), out_part, lse_part, terms, rule
                )
                totals = dq_part, *tour.halves(dkv)[theirs].tensor_split([key_size], 3)
                for total, part in zip(totals, grads):
                    total.add_(part)
            return dkv

        visitors = tour.visitors(torch.cat((k, v), 3))
        dk, dv = tour.send_home(gradient_of(*visitor) for visitor in visitors).tensor_split(
            [key_size], 3
        )
        dsinks = None
        if extras.sinks is not None:
            delta = heads_first(grad.to(lse.dtype) * out, tour.rule).sum(3)
            dsinks = kernels.sink_gradient(extras.sinks, lse, delta)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None, None


def _check(
    q: Tensor,
    k: Tensor,
    rule: Rule,
    size: int,
    comm_type: str,
    bounds: tuple[Tensor, Tensor] | None,
) -> None:
    queries, keys = sizes(q, rule)[1], sizes(k, rule)[1]
    if queries % 2 or keys % 2:
        raise ValueError(
            f"each rank of cp_group holds two equal chunks, got {queries} queries and {keys} keys"
        )
    if comm_type == "a2a" and k.shape[2] % size:
        raise ValueError(
            f"cp_comm_type='a2a' cannot divide {k.shape[2]} key heads among {size} ranks"
        )
    if bounds is not None:
        private.assert_async(
            (torch.cat(bounds) % (2 * size) == 0).all(),
            f"with cp_group, cu_seqlens (or cu_seqlens_*_padded) must be multiples of {2 * size}",
        )


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, rule: Rule, *, group: Any, comm_type: str,
    bounds: tuple[Tensor, Tensor] | None, local: Callable[..., Any], state: ModuleState | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The output for this rank's tokens, and each head's largest logit if the rule asks for it.

    `local` takes the first five arguments, and gives the same on one device. The spans describe
    whole sequences.

    `bounds` say where whole packed sequences of queries and of keys start, and the last ends.
    `state` is the module's, if this call may be in FP8.
    """
    size = group.size()
    _check(q, k, rule, size, comm_type, bounds)
    q_bounds, k_bounds = (None, None) if bounds is None else bounds
    if comm_type == "a2a":
        places = _places(q_bounds, q, rule, size), _places(k_bounds, k, rule, size)
        out, largest = _by_heads(q, k, v, extras, rule, group, local, *places)
    else:
        rooms = None
        if bounds is not None:
            rooms = (torch.stack(bounds).diff() // (2 * size)).int()
            q_order = _positions(_places(q_bounds, q, rule, size), [0, 1], 2)
            k_order = _positions(_places(k_bounds, k, rule, size), [0, 1], 2)
            q, k, v = (
                q.index_select(1, q_order),
                k.index_select(1, k_order),
                v.index_select(1, k_order),
            )
        extras = extras._replace(seed=attention.new_seed(q.device) if rule.dropout else None)
        policy = None
        if state is not None:  # a recompute gets the policy of the call that it repeats
            (call,) = recompute.begin([(state, None)], q.device, None, None)
            policy = POLICIES[call.region.policy].attention
        tour = _Tour(group, comm_type == "p2p", rule, policy)
        out, peaks = _ByChunks.apply(q, k, v, extras.sinks, extras, rooms, tour)
        if bounds is not None:
            out = out.index_select(1, q_order.argsort())
        largest = attention.largest_per_head(peaks) if rule.max_logit else None
    if largest is not None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    return out, largest
