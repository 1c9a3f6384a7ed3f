"""The base of the modules that have scales: how they show them, and keep them in checkpoints."""

from typing import Any

import torch
from torch import Tensor

from ...engine.quantization.autocast_state import current
from ...engine.quantization.module_state import ModuleState
from .. import extra_state
from .chained import ChainModule


class FP8Meta(dict[str, Any]):
    """A module's recipe and live scales, under NVIDIA's keys."""

    module_state: ModuleState

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "recipe":  # Megatron sets it, and reads it back, while it loads experts
            self.module_state.recipe = value
        super().__setitem__(key, value)


class ScaledModule(ChainModule):
    """A module whose `_extra_state` holds its recipe and delayed scales."""

    def _device(self) -> torch.device:
        """Where new scales go."""
        raise NotImplementedError

    @property
    def fp8(self) -> bool:
        """Whether the last call was quantized."""
        return self._module_state.region.enabled

    @property
    def fp8_calibration(self) -> bool:
        """Whether the last call was calibrating."""
        return self._module_state.region.calibrating

    @property
    def fp8_meta(self) -> FP8Meta:
        """The last recipe and, for delayed scaling, "scaling_fwd" and "scaling_bwd".

        Those two have live `scale`, `scale_inv` and `amax_history` tensors.
        """
        module_state = self._module_state
        meta = FP8Meta(num_gemms=module_state.gemms, fp8_checkpoint=module_state.recipe is not None)
        meta.module_state, meta["fp8_group"] = module_state, module_state.region.group
        if module_state.recipe is not None:
            limits = module_state.recipe.fp8_format.value
            meta.update(
                recipe=module_state.recipe, fp8_max_fwd=limits.max_fwd, fp8_max_bwd=limits.max_bwd
            )
        if module_state.forward is not None:
            meta.update(scaling_fwd=module_state.forward, scaling_bwd=module_state.backward)
        return meta

    def init_fp8_metadata(self, num_gemms: int | None = None) -> None:
        """Set up the state that the current autocast needs, as the first call would."""
        if num_gemms not in (None, self._module_state.gemms):
            raise ValueError(
                f"num_gemms is {num_gemms}, but this module has {self._module_state.gemms}"
            )
        self._module_state.enter(current.region, self._device())

    def get_extra_state(self) -> Tensor:
        module_state, scales = self._module_state, None
        if module_state.forward is not None and module_state.backward is not None:
            forward, backward = module_state.forward, module_state.backward
            scales = extra_state.Scales(
                forward.scale, forward.amax_history, backward.scale, backward.amax_history
            )
        return extra_state.write(module_state.recipe, scales, module_state.gemms)

    def _read_extra_state(self, state: Any, key: str) -> tuple[Any, extra_state.Scales | None]:
        return extra_state.read(state, key, self._module_state.gemms)

    def set_extra_state(self, state: Any) -> None:
        module_state = self._module_state
        if not isinstance(state, tuple):
            state = self._read_extra_state(state, "_extra_state")
        module_state.recipe, scales = state
        module_state.cache.clear()
        if scales is not None:
            forward, backward = module_state.states(len(scales.amax_history_fwd), self._device())
            forward.load(scales.scale_fwd, scales.amax_history_fwd)
            backward.load(scales.scale_bwd, scales.amax_history_bwd)
        elif module_state.forward is not None and module_state.backward is not None:
            for each in (module_state.forward, module_state.backward):
                each.load(torch.ones_like(each.scale), torch.zeros_like(each.amax_history))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Read it after other hooks, which may rewrite it, and before anything changes.
        def read(_: Any, states: dict[str, Any], *rest: Any) -> None:
            key = f"{prefix}_extra_state"  # other libraries' checkpoints have none
            states[key] = self._read_extra_state(states.get(key), key)

        with self.register_load_state_dict_pre_hook(read):
            super()._load_from_state_dict(dict(state_dict), prefix, *args)
