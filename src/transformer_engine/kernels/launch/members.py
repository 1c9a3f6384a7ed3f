"""A matrix for each group, as experts' weights and their gradients are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _torch_private as private
from . import tables, trace

Members = Tensor | Sequence[Tensor]  # stacked in one tensor, or apart


def addresses_of(members: Sequence[Tensor]) -> Tensor | None:
    """A table of where the members are, unless one is strided or unaligned."""
    if any(member.data_ptr() & 15 or not member.is_contiguous() for member in members):
        return None
    return trace.call_opaque(tables.addresses, members)


def packed(members: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    """The members, or aligned copies of them, and their addresses."""
    addresses = addresses_of(members)
    if addresses is None:
        return packed([m.clone(memory_format=torch.contiguous_format) for m in members])
    return members, addresses


def _unbind(stacked: Tensor) -> Sequence[Tensor]:
    with private.UntrackedViews():  # autograd need not know them as views
        return stacked.unbind()


def unstacked(stacked: Tensor) -> Sequence[Tensor]:
    """Each group's part of a gradient."""
    return trace.call_opaque(_unbind, stacked)
