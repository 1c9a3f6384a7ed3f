"""All that a stage may read of its module. A replay sees the same record, so it misses nothing."""

from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.cast.formats import NO_SCALE, Encoded, Lasting, ScaleRef
from ...kernels.launch.tables import Groups
from .quantizers import Quantizers
from .scaling import BACKWARD_SLOTS, FORWARD_SLOTS

#: Each role's place among a GEMM's scales, and how many scales a GEMM has in that direction.
_SLOTS = {
    "input": (0, FORWARD_SLOTS),
    "weight": (1, FORWARD_SLOTS),
    "output": (2, FORWARD_SLOTS),
    "grad_output": (0, BACKWARD_SLOTS),
    "grad_input": (1, BACKWARD_SLOTS),
}


class MainGrad(NamedTuple):
    """Where `fuse_wgrad_accumulation` puts one weight's gradient."""

    target: Tensor
    accumulate: bool  # or else overwrite


class ModuleInputs(NamedTuple):
    """One module's state in one pass. Tensors are inputs of a replay, and flags are in its key."""

    scale: Tensor | None = None  # delayed scaling's, for this pass's direction
    amax_history: Tensor | None = None  # casts raise its first row; None in a repeated call
    group: Any = None  # for tensor parallelism
    shares_scales: bool = True  # whether every rank of `group` has the same delayed scales
    tokens: Groups | None = None  # each expert's rows
    quantizers: Quantizers | None = None  # under a `CustomRecipe`
    inspector: Any = None  # under `te.inspect`
    seed: float | None = None  # while the scales are being seeded: what each amax is scaled to
    # In the forward pass:
    is_first_microbatch: bool | None = None
    cached_weights: tuple[tuple[int, Encoded], ...] = ()  # by GEMM, from an earlier microbatch
    skip: Tensor | None = None  # for CUDA graphs: nonzero leaves cached weights as they are
    kept_weights: tuple[tuple[int, Lasting], ...] = ()  # by GEMM, in a call without gradients
    # In the backward pass, for each of the stage's weights that needs one:
    main_grads: tuple[MainGrad | None, ...] = ()

    def scale_ref(self, role: str, gemm: int | None) -> ScaleRef:
        """The scale and amax of one GEMM's tensor, or with None, of that tensor in every GEMM."""
        if self.quantizers is not None and gemm is not None:
            return self.quantizers.of(gemm)[role].scale_ref(self.quantizers.device)
        if self.scale is None:
            return NO_SCALE
        place, each = _SLOTS[role]
        start = place + each * (gemm or 0)
        pick = slice(start, None, each) if gemm is None else slice(start, start + 1)
        amax = None if self.amax_history is None else self.amax_history[0, pick]
        return ScaleRef(self.scale[pick], amax, seed=self.seed)
