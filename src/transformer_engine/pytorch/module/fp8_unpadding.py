"""Removal of the rows that `Fp8Padding` adds."""

from collections.abc import Sequence

from torch import Tensor

from .fp8_padding import _Aligner

__all__ = ["Fp8Unpadding"]


class Fp8Unpadding(_Aligner):
    """Undoes an `Fp8Padding` that has the same arguments."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """Return the rows without their padding. `m_splits` are those from before it."""
        splits, padded = self._splits(m_splits)
        return self._resize(inp, padded, splits)
