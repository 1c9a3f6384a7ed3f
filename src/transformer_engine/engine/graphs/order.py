"""The order in which passes are captured, which is the order in which they may share memory."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

FORWARD, BACKWARD, WGRAD = "forward", "backward", "weight-gradient"


class Order(NamedTuple):
    """One graph is captured for each layer and microbatch."""

    layers: list[int]  # of each graph
    passes: list[tuple[str, int]]  # each with its graph


def plain(count: int) -> Order:
    """All forward passes, then all backward passes in reverse."""
    graphs = list(range(count))
    return Order(graphs, [(FORWARD, i) for i in graphs] + [(BACKWARD, i) for i in graphs[::-1]])


def _entry(value: Any) -> tuple[str, int]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if value % 1 == 0 and value:
            return FORWARD if value > 0 else BACKWARD, abs(int(value))
        if value % 1 == 0.5 and value < -1:
            return WGRAD, int(-value)
    raise ValueError(f"_order takes c, -c or -c-0.5 for a chunk c from 1, got {value!r}")


def pipelined(order: Sequence[Any], count: int, per_chunk: Sequence[int] | None) -> Order:
    """The order of a pipeline of `count` layers, from the order of its chunks."""
    entries = [_entry(value) for value in order]
    chunks = max((chunk for _, chunk in entries), default=0)
    if not 1 <= chunks <= count:
        raise ValueError(f"_order {list(order)} has {chunks} chunks, for {count} modules")
    sizes = [count // chunks] * chunks if per_chunk is None else list(per_chunk)
    if len(sizes) != chunks or sum(sizes) != count or min(sizes) < 0:
        raise ValueError(
            f"the {chunks} chunks of _order cannot hold {count} modules with "
            f"_num_layers_per_chunk={per_chunk}"
        )
    totals = collections.Counter(entries)
    batches = totals[FORWARD, 1]
    for chunk, size in enumerate(sizes, 1):
        found = [totals[kind, chunk] for kind in (FORWARD, BACKWARD, WGRAD)]
        if not batches or found not in ([batches, batches, 0], [batches] * 3):
            raise ValueError(
                "_order must run each pass of each chunk once for each microbatch, but chunk "
                f"{chunk} has {found[0]} forward, {found[1]} backward and {found[2]} "
                "weight-gradient passes"
            )
        if found[2] and size != 1:
            raise ValueError(f"_order delays chunk {chunk}, which has {size} layers and not one")

    starts = [sum(sizes[:chunk]) for chunk in range(chunks)]
    done: collections.Counter[tuple[str, int]] = collections.Counter()
    passes = []
    for kind, chunk in entries:
        batch, size = done[kind, chunk], sizes[chunk - 1]
        before = {BACKWARD: FORWARD, WGRAD: BACKWARD}.get(kind)
        if before and done[before, chunk] <= batch:
            raise ValueError(f"_order has a {kind} pass of chunk {chunk} before its {before} pass")
        done[kind, chunk] += 1
        first = batches * starts[chunk - 1] + batch * size
        passes += [(kind, i) for i in range(first, first + size)[:: 1 if kind == FORWARD else -1]]
    layers = [start + i % size for start, size in zip(starts, sizes) for i in range(batches * size)]
    return Order(layers, passes)
