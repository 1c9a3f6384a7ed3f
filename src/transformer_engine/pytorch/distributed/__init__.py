"""Activation recompute, and the random streams and collectives of model parallelism."""

from .collectives import gather_along_first_dim, reduce_scatter_along_first_dim
from .recompute import activation_recompute_forward, checkpoint, is_fp8_activation_recompute_enabled
from .rng import CudaRNGStatesTracker, get_all_rng_states, set_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "gather_along_first_dim",
    "get_all_rng_states",
    "is_fp8_activation_recompute_enabled",
    "reduce_scatter_along_first_dim",
    "set_all_rng_states",
]
