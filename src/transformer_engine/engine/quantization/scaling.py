"""Delayed scaling's scales and histories: the only numerical state that outlives a step."""

import functools
import math
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch_private as private
from ...kernels.cast import history
from ..distributed.collectives import group_size
from .policy import Schedule

if TYPE_CHECKING:
    from .updater import ScaleUpdater

FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2  # for each GEMM: input, weight, output; and their gradients


class ScaleState:
    """One module's scales in one direction. Its tensors are only ever changed in place."""

    def __init__(self, gemms: int, forward: bool, length: int, device: torch.device) -> None:
        self.forward = forward
        self.each = FORWARD_SLOTS if forward else BACKWARD_SLOTS
        with torch.inference_mode(False):
            self.scale = torch.ones(gemms * self.each, dtype=torch.float32, device=device)
            self.scale_inv = torch.ones_like(self.scale)
            self.amax_history = self.scale.new_zeros((length, len(self.scale)))
        self.hold_weights = False  # the last call used cached weights
        # For modules with a bound recipe, whose casts set their own scales until it `is_seeded`:
        self.has_seeds = False  # such a cast may have recorded an amax since the last update
        self.is_seeded = False  # an update has found one for each GEMM
        self.schedule: Schedule | None = None
        self.recipe: Any = None
        self.group: Any = None
        self.updater: ScaleUpdater | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.forward, self.scale.clone(), self.amax_history.clone())

    def load(self, scale: Tensor, amax_history: Tensor) -> None:
        """Take these values. A history of another length keeps row 0 and its newest rows."""
        self.has_seeds = self.is_seeded = False
        self.scale.copy_(scale)
        torch.reciprocal(self.scale, out=self.scale_inv)
        self.amax_history.zero_()
        self.amax_history[0] = amax_history[0]
        if older := min(len(amax_history), len(self.amax_history)) - 1:
            self.amax_history[-older:] = amax_history[-older:]

    def resized(self, length: int, device: torch.device) -> "ScaleState":
        state = ScaleState(len(self.scale) // self.each, self.forward, length, device)
        state.load(self.scale, self.amax_history)
        state.has_seeds, state.is_seeded = self.has_seeds, self.is_seeded
        return state

    def seed(self, schedule: Schedule) -> float | None:
        """`ModuleInputs.seed`, for a module with a bound recipe."""
        if self.is_seeded:
            return None
        return schedule.largest[not self.forward] * 2.0**-schedule.margin

    def note_seeds(self) -> None:
        """Have the next update look for seeds."""
        self.has_seeds = True
        if self.updater is not None:
            self.updater.has_seeds = True

    def check_seeds(self) -> None:
        """End the seeding if each GEMM has met an input, or a gradient, that tells its size.

        Zeros and overflows tell nothing, and would leave a scale of 1. This waits for the GPU.
        """
        if not (self.scale.is_cuda and private.is_capturing()):
            amaxes = self.amax_history[0, :: self.each].tolist()
            self.is_seeded = self.is_seeded or all(0 < amax < math.inf for amax in amaxes)
        self.has_seeds = False

    def as_history(self) -> history.History:
        schedule = self.schedule
        assert schedule is not None
        return history.History(
            self.amax_history,
            self.scale,
            self.scale_inv,
            schedule.largest[not self.forward] * 2.0**-schedule.margin,
            schedule.amax_algorithm == "most_recent",
            self.hold_weights,
        )

    @torch.no_grad()
    def update(self, hold_weights: bool) -> None:
        """Update this state alone. The user's own algorithms roll unused slots too."""
        schedule, record = self.schedule, self.as_history()._replace(hold_weights=hold_weights)
        if self.is_fused():
            history.Batch([record]).update()
            return
        assert schedule is not None
        if callable(schedule.amax_algorithm):
            amax = schedule.amax_algorithm(self.amax_history)
        else:
            amax = self.amax_history[0] if record.most_recent else self.amax_history.amax(0)
        if schedule.scale_algorithm is None:
            scale = history.next_scale(amax, self.scale, record.ceiling)
        else:
            largest = schedule.largest[not self.forward]
            scale = schedule.scale_algorithm(amax, self.scale, largest, self.recipe)
        history.set_scale(record, scale, torch.ones_like(self.scale, dtype=torch.bool))
        self.amax_history.copy_(history.roll(self.amax_history))

    def is_reduced(self) -> bool:
        return self.schedule is not None and self.schedule.reduce and group_size(self.group) > 1

    def is_shared_by(self, group: Any) -> bool:
        """Whether every rank of `group` has these same scales, as amax reduction sees to."""
        if group_size(group) == 1:
            return True
        return self.is_reduced() and (self.group is None or _includes(self.group, group))

    def is_fused(self) -> bool:
        assert self.schedule is not None
        custom = callable(self.schedule.amax_algorithm) or self.schedule.scale_algorithm
        return not custom and os.environ.get("NVTE_UNFUSED_FP8_UPDATE", "0") != "1"


@functools.lru_cache(maxsize=16)
def _includes(outer: Any, inner: Any) -> bool:
    return set(dist.get_process_group_ranks(inner)) <= set(dist.get_process_group_ranks(outer))


def restored(forward: bool, scale: Tensor, amax_history: Tensor) -> ScaleState:
    gemms = len(scale) // (FORWARD_SLOTS if forward else BACKWARD_SLOTS)
    state = ScaleState(gemms, forward, len(amax_history), scale.device)
    state.load(scale, amax_history)
    return state
