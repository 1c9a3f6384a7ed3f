"""Tensor and sequence parallelism."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .linear import Linear


@dataclass(frozen=True)
class ParallelLinear(Linear):
    """One rank's share of a linear layer. The group is the call's `site.group`."""

    mode: str = "column"  # or "row"
    size: int = 1
    sequence: bool = False  # activations outside the layer are split along their first dimension

    def prepare(self, *_: Any) -> Any:
        raise NotImplementedError("tp_size > 1 is not supported yet")


def gather_sequence(x: Tensor, group: Any) -> Tensor:
    """All ranks' `x` along the first dimension, with a gradient."""
    raise NotImplementedError("return_layernorm_output_gathered is not supported yet")
