"""Random streams and collectives for model parallelism."""

from .collectives import gather_along_first_dim, reduce_scatter_along_first_dim
from .rng import CudaRNGStatesTracker, get_all_rng_states, set_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "gather_along_first_dim",
    "get_all_rng_states",
    "reduce_scatter_along_first_dim",
    "set_all_rng_states",
]
