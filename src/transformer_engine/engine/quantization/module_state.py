"""What a module keeps between calls, and what one call reads of that."""

import collections
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ...common.recipe import Recipe
from ...kernels.cast.formats import Encoded
from ...kernels.launch.tables import groups_of
from . import amax_reduction
from .autocast_state import OUTSIDE, AutocastState, current
from .bound_recipe import BoundRecipe, bound_recipe
from .module_inputs import ModuleInputs
from .policy import CALIBRATING, CUSTOM, POLICIES, kind_of
from .quantized import QuantizedBase
from .quantizers import Quantizers
from .scaling import ScaleState, restored
from .updater import ScaleUpdater

_module_states = amax_reduction.registry.module_states


class ModuleState:
    """A module's scales, cached weights and delayed weight gradients."""

    def __init__(self, module: Any, gemms: int) -> None:
        #: Compiled code has only the module's `handle`, and reaches its parameters through this.
        self.module: Callable[[], Any] = weakref.ref(module)
        self.gemms = gemms
        self.forward: ScaleState | None = None
        self.backward: ScaleState | None = None
        self.recipe: Recipe | None = None  # the last that quantized or calibrated this module
        self.bound: BoundRecipe | None = None  # what it runs under outside any autocast
        self.region = OUTSIDE  # of the last call
        self.quantizers: Quantizers | None = None
        self.inspector: Any = None  # while `te.inspect` watches the module
        self.cache: dict[int, Encoded] = {}  # weights, by GEMM
        self.delayed_wgrads: collections.deque[list[Callable[[], None]]] = collections.deque()
        #: Calls in `activation_recompute_forward` that have yet to be repeated, oldest first.
        self.waiting: collections.deque[Callable[[], Any]] = collections.deque()
        #: The region of the last call that may have kept no activations, and so may be repeated.
        self.unsaved: AutocastState | None = None
        #: For `explain`: when the module last opened a chain, and a report of each run of it.
        self.last_call: tuple[int, list[Any]] = -1, []
        # Compiled code names a module by a tensor's value, so that equal modules share the code.
        self.serial = amax_reduction.registry.add(self)
        with torch.inference_mode(False), private.without_dispatch_modes():
            self.handle = torch.tensor([self.serial], device="cpu")

    def saved(self) -> dict[str, Any]:
        """What a copy or a pickle of the module keeps, as plain data."""
        if self.bound is not None:
            self.bound.catch_up()
        scales = [
            each and (each.scale.clone(), each.amax_history.clone())
            for each in (self.forward, self.backward)
        ]
        saved = dict(gemms=self.gemms, recipe=self.recipe, forward=scales[0], backward=scales[1])
        if self.bound is None:
            return saved
        seeded = [each is not None and each.is_seeded for each in (self.forward, self.backward)]
        return dict(saved, bound=self.bound.recipe, seeded=seeded)

    @classmethod
    def restored(cls, module: Any, saved: dict[str, Any]) -> "ModuleState":
        state = cls(module, saved["gemms"])
        state.recipe = saved["recipe"]
        if saved["forward"] is not None:
            state.forward = restored(True, *saved["forward"])
            state.backward = restored(False, *saved["backward"])
            for each, is_seeded in zip((state.forward, state.backward), saved.get("seeded", ())):
                each.is_seeded = is_seeded
        if "bound" in saved:
            state.bound = bound_recipe(saved["bound"])
        return state

    def needs_scales(self) -> bool:
        """Whether it has delayed scales, or will have when it first runs under such a recipe."""
        return self.gemms > 0

    def states(self, length: int, device: torch.device) -> tuple[ScaleState, ScaleState]:
        """Both scale states, made or remade to have this length and device."""
        forward, backward = self.forward, self.backward
        if forward is None or backward is None:
            forward, backward = (ScaleState(self.gemms, f, length, device) for f in (True, False))
        elif len(forward.amax_history) != length or forward.scale.device != device:
            for state in (forward, backward):
                if state.updater is not None:
                    state.updater.remove(state)
            forward, backward = forward.resized(length, device), backward.resized(length, device)
        self.forward, self.backward = forward, backward
        return forward, backward

    def enroll(self, region: AutocastState, device: torch.device) -> ScaleState:
        """Put both scale states in the updaters of `region`, and return the forward one."""
        assert region.schedule is not None
        states = self.states(region.schedule.length, device)
        for updater, state in zip(region.updaters, states):
            updater.enroll(state, region.schedule, region.recipe, region.group)
        return states[0]

    def enter(self, region: AutocastState, device: torch.device) -> None:
        """Have the scale states that `region` needs, and have its flushes cover them."""
        schedule, state = region.schedule, self.forward
        if schedule is not None and self.gemms:
            is_enrolled = (
                state is not None
                and state.updater is region.updaters[0]
                and state.schedule == schedule
                and state.scale.device == device
                and state.group is region.group
            )
            if (
                not (is_enrolled or device.type == "meta")
                and self.enroll(region, device).is_reduced()
            ):
                amax_reduction.join(self, region, device)
        if region.enabled or region.calibrating:
            if type(self.recipe) is not type(region.recipe):
                self._warn_of_change(region)
            self.recipe = region.recipe
        if factory := region.enabled and getattr(region.recipe, "qfactory", None):
            made, identity = self.quantizers, self.identity()
            if made is None or (made.factory, made.identity) != (factory, identity):
                self.quantizers = made = Quantizers(factory, device, identity)
            made.device = device
        self.region = region

    def identity(self) -> tuple[str, tuple[str, ...]]:
        """What a `QuantizerRole` says of the module: its type, and its name for each GEMM."""
        module = self.module()
        name, gemms = getattr(module, "name", None), getattr(module, "_gemm_names", ())
        names = tuple(f"{name}.{gemm}" for gemm in gemms) if name else ()
        return getattr(module, "_module_type", "linear"), names or (name or "",)

    def _warn_of_change(self, region: AutocastState) -> None:
        """Say so if a recipe is of another kind than the last one, or than the stored weights'."""
        new, scheme = type(region.recipe).__name__, POLICIES[region.policy].weight
        if self.gemms and kind_of(self.recipe) not in (None, kind_of(region.recipe)):
            old = type(self.recipe).__name__
            warnings.warn(f"A module's recipe type changed from {old} to {new}.", stacklevel=2)
        weights = self.module()._parameters.values() if self.module() is not None else ()
        stored = (each.whole_data() for each in weights if isinstance(each, QuantizedBase))
        is_fixed = region.enabled and scheme is not CUSTOM
        if is_fixed and any(data is not None and not data.suits(scheme) for data in stored):
            warnings.warn(
                f"A quantized parameter was made under another recipe type than {new}, so each "
                "call rounds it a second time. Give quantized_model_init the same recipe.",
                stacklevel=2,
            )


def module_state_of(handle: Tensor) -> ModuleState:
    return _module_states[int(handle)]


class ModuleCall:
    """One module's part in one forward pass and its backward passes."""

    inputs: ModuleInputs  # of the forward pass, until it has run
    updater: ScaleUpdater | None = None  # to flush after the backward pass
    obstacle: str | None = None  # to replay
    repeats = False  # a checkpoint will make this call again

    def __init__(
        self, state: ModuleState, region: AutocastState, group: Any, device: torch.device,
        is_first_microbatch: bool | None, sizes: Sequence[int] | None,
    ) -> None:  # fmt: skip
        """Read the module's state as it is, for a call in `region`."""
        self.state, self.region, self.is_first_microbatch = state, region, is_first_microbatch
        self.cache = state.cache  # where newly encoded weights go
        forward, backward = state.forward, state.backward
        quantizers, inspector, tokens = None, state.inspector, None
        if POLICIES[region.policy].weight is CUSTOM:
            quantizers, self.obstacle = (
                state.quantizers,
                "a CustomRecipe's quantizers are Python code",
            )
        if inspector is not None:
            self.obstacle = "te.inspect is watching it"
        if sizes is not None:
            tokens = groups_of(sizes)
            tokens = tokens if device.type == "meta" else tokens.uploaded(device)
        is_bound = state.bound is not None  # inference then updates each rank's scales by itself
        shared = group is None or forward is None or (not is_bound and forward.is_shared_by(group))
        common = group, shared, tokens, quantizers, inspector
        if region.schedule is None or forward is None or backward is None:
            self.inputs = self.backward_inputs = ModuleInputs(None, None, *common)
        else:
            seed = backward_seed = None
            is_new = is_bound and not (forward.is_seeded and backward.is_seeded)
            # Casts of shards cannot seed, nor can experts with a scale each, as some may be idle.
            if is_new and group is None and state.module()._seeds and region.policy != CALIBRATING:
                seed, backward_seed = forward.seed(region.schedule), backward.seed(region.schedule)
                if seed is not None:
                    forward.note_seeds()
            self.inputs = ModuleInputs(forward.scale, forward.amax_history, *common, seed)
            self.backward_inputs = ModuleInputs(
                backward.scale, backward.amax_history, *common, backward_seed
            )
            self.updater = backward.updater
            if forward.hold_weights != (is_first_microbatch is False) and region.updaters:
                region.updaters[0].hold(forward, is_first_microbatch is False)
        if is_first_microbatch is not None:
            skip = current.skip
            cached = () if is_first_microbatch and skip is None else tuple(state.cache.items())
            self.inputs = ModuleInputs(*self.inputs[:8], is_first_microbatch, cached, skip)
