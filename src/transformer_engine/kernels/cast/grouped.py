"""Casts for many experts, in a fixed number of launches.

Encoded groups lie one below the other, and side by side in the column-wise copy, as
`tables.Groups` describes. Per-tensor schemes store an inverse scale for each group, though the
groups may share the scale that it comes from. No cast reads a spare row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..launch import tables, trace
from ..launch.backend import ceil_div, chip_of, fp8_chip_of
from ..launch.members import Members, packed
from ..launch.tables import GROUP_TILE, Groups
from . import cast as casts
from . import gpu
from .cast import IDENTITY, Prologue
from .formats import (
    HIGH_PRECISION,
    NO_SCALE,
    PER_TENSOR,
    CastSpec,
    Encoded,
    Operand,
    ScaleRef,
    allocate,
)

SCALINGS = ("none", *PER_TENSOR, "block", "tile")  # what these casts and the grouped GEMMs take


def allocate_groups(spec: CastSpec, rows: int, cols: int, count: int, like: Tensor) -> Encoded:
    scheme = spec.scheme
    tiles = rows // GROUP_TILE + count  # enough for any sizes, so that shapes do not follow them
    sums = like.new_empty((count, cols)) if spec.sums else None
    if scheme.scaling in PER_TENSOR:
        scale = like.new_empty(count, dtype=torch.float32)
        shapes = (rows, ceil_div(cols, 16) * 16), (cols, tiles * GROUP_TILE)
        row, col = (
            Operand(scheme, like.new_empty(shape, dtype=scheme.dtype), scale) if wanted else None
            for shape, wanted in zip(shapes, (spec.row, spec.col))
        )
        return Encoded(row, col, sums)
    row = allocate(scheme, rows, cols, like) if spec.row else None
    if row is not None and scheme.scaling == "tile":
        row = row._replace(scale=like.new_empty((tiles, ceil_div(cols, 128)), dtype=torch.float32))
    col = allocate(scheme, cols, tiles * GROUP_TILE, like) if spec.col else None
    return Encoded(row, col, sums)


def row_part(operand: Operand, group: int, rows: slice, tiles: slice) -> Operand:
    scheme, data, scale, _ = operand
    if scale is not None:
        scale = scale[{"block": rows, "tile": tiles}.get(scheme.scaling, slice(group, group + 1))]
    return Operand(scheme, data[rows], scale)


def col_part(operand: Operand, group: int, rows: slice, tiles: slice) -> Operand:
    scheme, data, scale, _ = operand
    if scale is None:
        return Operand(scheme, data[:, rows])
    start, width = tiles.start * GROUP_TILE, ceil_div(rows.stop - rows.start, 16) * 16
    scale = scale[group : group + 1] if scheme.scaling in PER_TENSOR else scale[:, tiles]
    return Operand(scheme, data[:, start : start + width], scale)


def cast(
    x: Tensor, sizes: Sequence[int] | Groups, spec: CastSpec, scale_ref: ScaleRef = NO_SCALE,
    prologue: Prologue = IDENTITY,
) -> Encoded:  # fmt: skip
    """Encode each group of the prologue's rows by itself.

    The groups share a `scale_ref` of one element. Under "tensor" scaling, gathered rows share the
    amax of `x`, which is top-k times as quick to read.
    """
    groups, scaling = tables.groups_of(sizes), spec.scheme.scaling
    if prologue is not IDENTITY and (scaling == "none" or not prologue.fits(x, scaling)):
        x, prologue = casts.compute(x, prologue), IDENTITY
    if scaling != "none":
        out = allocate_groups(spec, prologue.height(x), prologue.width(x), groups.experts, x)
        if not x.is_meta:
            _fill(out, x, None, groups, spec, scale_ref, prologue)
        return out
    sums = x.new_empty((groups.experts, x.shape[1])) if spec.sums else None
    if sums is not None and chip_of(x):
        gpu.cast.encode(x, HIGH_PRECISION, Encoded(None, None, sums), NO_SCALE, IDENTITY, groups)
    elif sums is not None and not x.is_meta:
        torch.stack([casts.column_sums(part) for part in groups.split(x)], out=sums)
    return Encoded(Operand(HIGH_PRECISION, x), Operand(HIGH_PRECISION, x.t()), sums)


def cast_members(members: Members, spec: CastSpec, scale_ref: ScaleRef = NO_SCALE) -> Encoded:
    """Encode matrices of one shape, as if they were the groups of one."""
    if isinstance(members, Tensor):
        count, rows, cols = members.shape
        return cast(members.reshape(count * rows, cols), (rows,) * int(count), spec, scale_ref)
    first, count = members[0], len(members)
    rows, cols = first.shape
    out = allocate_groups(spec, rows * count, cols, count, first)
    if not first.is_meta:
        _fill(out, first, members, tables.groups_of((rows,) * count), spec, scale_ref, IDENTITY)
    return out


def _fill(
    out: Encoded, x: Tensor, members: Sequence[Tensor] | None, groups: Groups, spec: CastSpec,
    scale_ref: ScaleRef, prologue: Prologue,
) -> None:  # fmt: skip
    scheme, count, sources, parts = spec.scheme, groups.experts, None, None
    if not fp8_chip_of(x):
        parts = [
            prologue.part(x, rows) if members is None else (members[group], prologue)
            for group, (rows, _) in enumerate(groups.spans())
        ]
    elif members is not None:
        members, sources = packed(members)
        x = members[0]

    def amaxes(size: int) -> Tensor:
        """One for each group, or one for all."""
        amax = x.new_zeros(size, dtype=torch.float32)
        each = amax if size == count else amax.expand(count)
        if prologue.tokens is not None:
            casts.raise_amax(x, amax)
        elif parts is None:
            gpu.cast.raise_amax(x, each, prologue, groups, sources)
        else:
            for group, (source, own) in enumerate(parts):
                casts.raise_amax(source, each[group : group + 1], own)
        return amax

    if scheme.scaling == "tensor":
        scale_ref = ScaleRef(amax=amaxes(count if prologue.tokens is None else 1))
    elif scheme.scaling == "given" and scale_ref.seed is not None:
        trace.call_opaque(casts.seed_scale, scale_ref.scale, amaxes(1), scale_ref.seed)
    scale, amax = (t if t is None or t.shape[0] > 1 else t.expand(count) for t in scale_ref[:2])
    if parts is None:
        gpu.cast.encode(x, scheme, out, ScaleRef(scale, amax), prologue, groups, sources)
        return
    if prologue.dots is not None:
        prologue.dots.zero_()  # for the spare rows
    for group, ((rows, tiles), (source, own)) in enumerate(zip(groups.spans(), parts)):
        part = Encoded(
            out.row and row_part(out.row, group, rows, tiles),
            out.col and col_part(out.col, group, rows, tiles),
            None if out.sums is None else out.sums[group],
        )
        given, largest = (None if t is None else t[group : group + 1] for t in (scale, amax))
        casts.fill_reference(source, scheme, part, ScaleRef(given, largest), own)
