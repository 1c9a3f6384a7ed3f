"""`autocast`, and questions about which recipes run natively and which one is active."""

import contextlib
import os
from typing import Any

import torch

from .. import _torch_private as private
from ..common.recipe import DelayedScaling, Recipe
from ..engine.quantization import autocast_state
from ..engine.quantization.autocast_state import current
from ..engine.quantization.role import QuantizerRole as QuantizerRole
from ..engine.runtime import recompute
from ..kernels.cast.formats import E2M1, FIRST_MICROSCALING_ARCH, Scheme
from ..kernels.gemm import blackwell
from ._arguments import check_group, check_recipe, flag
from .tensor.model_init import fp8_model_init as fp8_model_init
from .tensor.model_init import quantized_model_init as quantized_model_init
from .utils import default_device, get_device_compute_capability

_DEFAULT_RECIPE = DelayedScaling()


def get_default_recipe() -> Recipe:
    """Delayed scaling, on every device."""
    return DelayedScaling()


get_default_fp8_recipe = get_default_recipe


class autocast(contextlib.ContextDecorator):
    """Run the linear layers inside in low precision. `backward` may be inside or outside.

    Delayed scaling's forward scales update when the outermost autocast ends, and when a backward
    pass inside it does. A thread that is started inside runs under this autocast while it is open.

    Args:
        enabled: False gives high precision, also inside another autocast.
        calibrating: With `enabled=False`, record amaxes, so that delayed scaling has its scales.
        recipe: How to quantize; by default `DelayedScaling()`.
        amax_reduction_group: The ranks that share delayed scaling's amaxes; by default all.
        _graph: Leave the scales alone at the end, as the capture of a CUDA graph needs.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
    ) -> None:
        if not type(enabled) is type(calibrating) is type(_graph) is bool:
            enabled, calibrating = (
                flag("enabled", enabled, recipe),
                flag("calibrating", calibrating),
            )
            _graph = flag("_graph", _graph)
        if amax_reduction_group is not None:
            check_group("amax_reduction_group", amax_reduction_group)
        if not isinstance(recipe, Recipe):
            check_recipe(recipe)
            recipe = _DEFAULT_RECIPE
        self._arguments, self._graph = (enabled, calibrating, recipe, amax_reduction_group), _graph

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__enter__)()
        region = autocast_state.new_autocast_state(*self._arguments)
        current.outer.append(autocast_state.switch(region))
        if region.schedule is not None and not (self._graph or private.graph_task_id() != -1):
            forward, backward = region.updaters
            backward.forward_updater = forward

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__exit__)(error)
        region = autocast_state.switch(current.outer.pop())
        if current.outer or (current.inheritance and autocast_state.is_inside()):
            return
        try:
            if not error and self._ends_a_step(region):
                region.updaters[0].flush()
        finally:
            forward, backward = current.updaters
            forward.flushed_early, backward.forward_updater = False, None

    def _ends_a_step(self, region: autocast_state.AutocastState) -> bool:
        if self._graph or current.phase or private.graph_task_id() != -1:
            return False
        return region.calibrating or (
            region.enabled and (torch.is_grad_enabled() or recompute.will_be_repeated())
        )


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """`autocast`, under its older names."""
    check_group("fp8_group", fp8_group)
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def _support(what: str, microscaled: Scheme | None = None) -> tuple[bool, str]:
    if os.environ.get("NVTE_EMULATE") == "1":
        return True, ""
    least = divmod(FIRST_MICROSCALING_ARCH, 10) if microscaled else (8, 9)
    why = f"needs a GPU of compute capability {least[0]}.{least[1]} or more"
    if get_device_compute_capability() >= least:
        if microscaled is None:
            return True, ""
        device, why = torch.empty(0, device=default_device()).device, "fails its check on this GPU"
        scaling, element = microscaled[:2]
        if blackwell.is_right(device, scaling, (element, element), torch.bfloat16):
            return True, ""
    return False, f"A native {what} GEMM {why}. The recipe still runs, by dequantizing."


def check_fp8_support() -> tuple[bool, str]:
    """Whether per-tensor FP8 is native here, and if not, why."""
    return _support("FP8")


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    """Whether FP8 in blocks of 128 is native here, and if not, why."""
    return _support("block-scaled FP8")


def check_mxfp8_support() -> tuple[bool, str]:
    """Whether MXFP8 is native here, and if not, why."""
    return _support("MXFP8", Scheme("mx"))


def check_nvfp4_support() -> tuple[bool, str]:
    """Whether NVFP4 is native here, and if not, why."""
    return _support("NVFP4", Scheme("nv", E2M1))


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether per-tensor FP8 runs on this device's tensor cores, or `NVTE_EMULATE=1` is set."""
    return check_fp8_support() if return_reason else check_fp8_support()[0]


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """As `is_fp8_available`, for `Float8BlockScaling`."""
    support = check_fp8_block_scaling_support()
    return support if return_reason else support[0]


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """As `is_fp8_available`, for `MXFP8BlockScaling`."""
    return check_mxfp8_support() if return_reason else check_mxfp8_support()[0]


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """As `is_fp8_available`, for `NVFP4BlockScaling`."""
    return check_nvfp4_support() if return_reason else check_nvfp4_support()[0]


def amax_and_scale_update(
    fp8_meta: dict[str, Any], fwd_update: bool, update_weight_scale_inv: bool = True
) -> None:
    """Update one module's delayed scales in one direction, now."""
    state = fp8_meta[FP8GlobalStateManager.get_meta_tensor_key(fwd_update)]
    state.update(hold_weights=fwd_update and not update_weight_scale_inv)


class _AutocastDepth:
    """A class attribute that counts the autocasts that this thread has opened and not closed."""

    def __get__(self, *_: object) -> int:
        return len(current.outer)


class FP8GlobalStateManager:
    """This thread's autocast, and the modules whose delayed scales it updates."""

    AUTOCAST_DEPTH = _AutocastDepth()
    is_fp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def reset() -> None:
        """Forget every module. Each keeps its scales, and is known again from its next call."""
        for updater in current.updaters:
            updater.clear()

    @staticmethod
    def is_fp8_enabled() -> bool:
        return current.region.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        return current.region.calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        return current.region.recipe or get_default_recipe()

    @staticmethod
    def get_fp8_group() -> Any:
        return current.region.group

    @staticmethod
    def get_meta_tensor_key(forward: bool = True) -> str:
        """The key of a direction's scales in a module's `fp8_meta`."""
        return "scaling_fwd" if forward else "scaling_bwd"

    @staticmethod
    def add_fp8_tensors_to_global_buffer(fp8_meta: Any) -> None:
        """Have this autocast's updates cover a module, as calling it would."""
        module_state = fp8_meta.module_state
        if module_state.forward is not None:
            module_state.enter(current.region, module_state.forward.scale.device)

    @staticmethod
    def reduce_and_update_fp8_tensors(forward: bool = True) -> None:
        """Update all modules' delayed scales in one direction, now."""
        current.updaters[not forward].flush()

    @staticmethod
    def set_skip_fp8_weight_update_tensor(skip: bool) -> None:
        """Say whether CUDA graphs captured from now on keep their cached weights when replayed."""
        if current.skip is None:
            current.skip = torch.empty(1, dtype=torch.float32, device=default_device())
        current.skip.fill_(skip)
