"""The state of an attention module, which has delayed scales only under `fp8_dpa`."""

import torch

from .autocast_state import AutocastState
from .module_state import ModuleState
from .policy import POLICIES

#: NVIDIA lays attention's scales out as those of three GEMMs. Each tensor has a role in one.
GEMMS = 3
QKV, OUTPUT, WEIGHTS = ("output", 0), ("input", 1), ("output", 2)
QKV_GRADIENT, OUTPUT_GRADIENT, LOGITS_GRADIENT = (
    ("grad_output", 0),
    ("grad_input", 1),
    ("grad_input", 2),
)


class AttentionState(ModuleState):
    """A recipe that leaves attention in 16 bits leaves this as it is."""

    has_run_in_fp8 = False

    def __init__(self, module: torch.nn.Module, gemms: int) -> None:
        super().__init__(module, GEMMS)  # an older pickle says 0

    def needs_scales(self) -> bool:
        return self.forward is not None

    def enter(self, region: AutocastState, device: torch.device) -> None:
        if POLICIES[region.policy].attention is None:
            self.region = region
        else:
            self.has_run_in_fp8 = True
            super().enter(region, device)
