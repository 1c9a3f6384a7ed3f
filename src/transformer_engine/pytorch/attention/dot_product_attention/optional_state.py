"""An `_extra_state` that is empty without FP8, and that either kind of checkpoint loads into.

`torch.distributed.checkpoint` loads in place, into the state dict of a module that may never have
run. It refuses an entry whose `size()` is not the saved one. Then it asks the entry for its chunks,
and reads whatever the checkpoint has of those.
"""

from typing import Any

import torch
from torch import Tensor

from ....engine.quantization.attention_state import GEMMS
from ... import extra_state


def _blank() -> Tensor:
    """A state of the usual size that holds nothing."""
    return extra_state.write(None, None, GEMMS)


class _Length(int):
    """It also equals the other lengths that a saved state may have."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (int(self), 0) or other == len(_blank())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class OptionalState(Tensor):
    """Operators and pickles make plain tensors of it."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__

    def size(self, dim: Any = None) -> Any:
        return torch.Size([_Length(self.numel())]) if dim is None else super().size(dim)

    def __create_chunk_list__(self) -> list[Any]:
        """A load begins: make room for a full state, and be blank if none comes."""
        from torch.distributed.checkpoint import ChunkStorageMetadata

        blank = _blank()
        self.data = torch.nn.functional.pad(blank, (0, max(self.numel() - len(blank), 0)))
        return [ChunkStorageMetadata(torch.Size([0]), self.shape)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone().as_subclass(OptionalState)
