"""The names that clients take from the extension module of NVIDIA's library."""

import torch

from transformer_engine.pytorch.constants import DType

__all__ = ["DType", "thd_get_partitioned_indices"]


def thd_get_partitioned_indices(
    cu_seqlens: torch.Tensor, total_tokens: int, world_size: int, rank: int
) -> torch.Tensor:
    """The int32 indices of the packed tokens that one context-parallel rank holds.

    Each sequence is cut into `2 * world_size` equal chunks, so its length must be a multiple of
    that. A rank takes the chunks that are `rank` from its start and `rank` from its end.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, world_size={world_size}), got {rank}")
    if total_tokens < 0 or total_tokens % (2 * world_size):
        raise ValueError(f"total_tokens must be a multiple of {2 * world_size}, got {total_tokens}")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise ValueError(f"cu_seqlens must have shape [batch + 1], got {list(cu_seqlens.shape)}")
    bounds = cu_seqlens.long() // world_size
    token = torch.arange(total_tokens // world_size, device=cu_seqlens.device)
    sequence = torch.searchsorted(bounds[1:-1], token, right=True)
    start, chunk = bounds[sequence], bounds.diff()[sequence] // 2
    place = token - start
    skipped = torch.where(place < chunk, rank, 2 * world_size - 2 - rank)
    return (start * world_size + place + skipped * chunk).int()
