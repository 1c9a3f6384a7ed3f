"""CUDA graphs of modules and functions, in any precision."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import pytree
from ..common.recipe import Recipe
from ..engine.graphs import capture, order
from ..engine.graphs.dry_run import Backup, scale_tensors
from ..engine.graphs.recorder import Recorder
from ..engine.graphs.replay import Graphed
from ..engine.quantization import autocast_state
from ..engine.quantization.autocast_state import current
from ..engine.quantization.module_state import ModuleState
from ._arguments import check_group, flag
from .distributed.rng import live_generators
from .quantization import get_default_recipe
from .utils import default_device

_FIRST = "is_first_microbatch"
_HOOK_KEYS = {*capture.HOOKS, "forward_pre_hooks_with_kwargs", "forward_hooks_with_kwargs"}


class _Capturing:
    """Stands in for a queued update of the backward scales, so that none is queued."""

    active: "_Capturing | None" = None


def set_capture_start() -> None:
    """Say that a capture begins. Until it ends, backward passes leave their scales alone."""
    _Capturing.active = _Capturing()
    current.updaters[1].queued = weakref.ref(_Capturing.active)


def set_capture_end() -> None:
    """Say that the capture is over."""
    _Capturing.active = None


def is_graph_capturing() -> bool:
    """Whether graphs are being warmed up or captured."""
    return _Capturing.active is not None


def _has_a_bound_recipe(owner: Any) -> bool:
    modules = owner.modules() if isinstance(owner, nn.Module) else ()
    return any(getattr(vars(each).get("_module_state"), "bound", None) for each in modules)


def save_fp8_tensors(
    modules: Iterable[nn.Module], recipe: Recipe | None = None, *, fp8_recipe: Recipe | None = None
) -> list[Backup]:
    """Copy the delayed scales that these modules and their children have under `recipe`."""
    recipe = _either("fp8_recipe", fp8_recipe, "recipe", recipe)
    schedule = (
        None
        if recipe is None
        else autocast_state.new_autocast_state(True, False, recipe, None).schedule
    )
    backups = []
    for root in modules:
        backups.append(backup := Backup())
        for module in root.modules():
            module_state, weight = (
                getattr(module, "_module_state", None),
                next(module.parameters(), None),
            )
            if not (isinstance(module_state, ModuleState) and module_state.needs_scales()):
                continue
            if schedule is not None and weight is not None:
                module_state.states(schedule.length, weight.device)
            for state in filter(None, (module_state.forward, module_state.backward)):
                backup.add(scale_tensors(state))
    return backups


def restore_fp8_tensors(modules: Iterable[nn.Module], fp8_tensors: Sequence[Backup]) -> None:
    """Put back, in place, what `save_fp8_tensors` copied from these modules."""
    if (count := len(list(modules))) != len(fp8_tensors):
        raise ValueError(f"fp8_tensors is from {len(fp8_tensors)} modules, not from {count}")
    for backup in fp8_tensors:
        backup.restore()


def _either(old_name: str, old: Any, new_name: str, new: Any) -> Any:
    if old is None:
        return new
    if new is not None:
        raise ValueError(f"{old_name} is the old name of {new_name}: give only one of them")
    warnings.warn(f"{old_name} is deprecated: use {new_name}", DeprecationWarning, stacklevel=3)
    return old


def _each(name: str, values: Any, count: int, what: str) -> list[Any]:
    if not isinstance(values, tuple | list) or len(values) != count:
        found = len(values) if isinstance(values, tuple | list) else type(values).__name__
        raise ValueError(f"{name} must have {count} entries, one for each {what}; got {found}")
    return list(values)


def _eager(owner: Any, in_place: bool) -> Callable[..., Any]:
    """What to capture, which is what the graph will stand in for.

    In place, that is the `forward` that a module had before any graph. Otherwise it is the
    module's call, in which Megatron's layers choose the part of themselves to capture.
    """
    if not isinstance(owner, nn.Module):
        if not callable(owner):
            raise TypeError(f"modules must be modules or functions, got {type(owner).__name__}")
        return owner
    hooks = owner._forward_pre_hooks, owner._forward_hooks
    if any((*hooks, owner._backward_pre_hooks, owner._backward_hooks)):
        raise ValueError(
            f"{type(owner).__name__} has hooks, which a graph would not run: register them after "
            "capture, or pass them as capture_time_hooks"
        )
    if any(isinstance(m.forward, Graphed) for m in owner.modules() if m is not owner):
        raise ValueError(f"{type(owner).__name__} holds a module that is graphed already")
    if isinstance(owner.forward, Graphed):
        return owner.forward.replaced or functools.partial(type(owner).forward, owner)
    if in_place or type(owner).__call__ is nn.Module.__call__:
        return owner.forward
    return functools.wraps(owner.forward)(functools.partial(owner))  # with `forward`'s defaults


def _device(subjects: Sequence[capture.Subject]) -> torch.device:
    """The one GPU that the samples and parameters are on."""
    tensors = pytree.tree_leaves([(tuple(each.args), each.kwargs) for each in subjects])
    for each in subjects:
        tensors += each.owner.parameters() if isinstance(each.owner, nn.Module) else ()
    devices = {tensor.device for tensor in tensors if isinstance(tensor, Tensor)}
    if len(devices) > 1:
        raise ValueError(
            "CUDA graphs need all samples and parameters on one CUDA device, but they are on "
            f"{sorted(map(str, devices))}"
        )
    return devices.pop() if devices else torch.empty(0, device=default_device()).device


@contextlib.contextmanager
def _capturing(caches: bool) -> Iterator[None]:
    """With `caches`, all linear modules use their cached weights, whatever their parents pass."""
    with contextlib.ExitStack() as exits:
        if not is_graph_capturing():
            set_capture_start()
            exits.callback(set_capture_end)
        exits.callback(setattr, current, "caches", current.caches)
        current.caches |= bool(caches)
        yield


class _Reset:
    """The `reset` of a graphed module: it frees the graphs, and makes the module eager again."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner: Callable[[], Any] = weakref.ref(owner)

    def __call__(self) -> None:
        attributes = vars(self.owner())
        if isinstance(graphed := attributes.get("forward"), Graphed):
            del attributes["forward"]
            if graphed.replaced is not None:
                attributes["forward"] = graphed.replaced
            if attributes.get("backward_dw") == graphed.backward_dw:
                del attributes["backward_dw"]
            graphed.reset()

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has no graphs


def _install(owner: Any, graphed: Graphed, in_place: bool) -> Any:
    if not (in_place and isinstance(owner, nn.Module)):
        graphed.held.append(owner)
        return graphed
    before = vars(owner).get("forward")
    graphed.replaced = before.replaced if isinstance(before, Graphed) else before
    owner.forward = graphed
    if graphed.late and not hasattr(type(owner), "backward_dw"):
        owner.backward_dw = graphed.backward_dw  # type: ignore[assignment]
    if getattr(owner, "reset", None) is None:
        owner.reset = _Reset(owner)  # type: ignore[assignment]
    return owner


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[float] | None = None,
    _num_layers_per_chunk: Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], Any] | None = None,
    post_warmup_hook: Callable[[], Any] | None = None,
    capture_time_hooks: Sequence[dict[str, Any] | None] | None = None,
) -> Any:
    """Capture the forward and backward passes of a module or function, or of a tuple of them.

    A module comes back with its `forward` replaced. Call the result under the same `autocast`,
    and a tuple's members in the tuple's order. The five `fp8_*` arguments are older names.

    Each result has `reset()`, which frees its graphs. A call may pass `cuda_graph_stream`, to
    replay on. `cuda_graph_event` is a hint that does nothing: the caller waits for the whole graph.

    Args:
        modules: What to capture.
        sample_args: Positional arguments like those of later calls; for a tuple, one set each.
        num_warmup_iters: How often to run each callable first. It is run at least once.
        allow_unused_input: Accept inputs and parameters that get no gradient.
        sample_kwargs: As `sample_args`, for keyword arguments.
        enabled: As for `autocast`; or a tuple, with a value for each callable.
        calibrating: As for `autocast`.
        recipe: As for `autocast`.
        amax_reduction_group: As for `autocast`.
        cache_quantized_params: Quantize weights only in calls with `is_first_microbatch=True`.
            Each call must then pass that keyword.
        _order: A pipeline's schedule: c for a forward pass of chunk c (from 1), -c for a backward
            pass, -c-0.5 for delayed weight gradients. Samples and results then have an entry for
            each chunk, microbatch and layer, nested in that order.
        _num_layers_per_chunk: How `_order`'s chunks divide `modules`; by default, evenly.
        pool: A `torch.cuda.graph_pool_handle()` to share with other graphs.
        retain_graph_in_backward: With `_order`, allow a second backward pass, as is usual without.
        _reuse_graph_input_output_buffers: With `_order`, share buffers between microbatches.
        clone_param_grads_on_return: False hands autograd's hooks the graph's own memory.
        pre_warmup_hook: Called with no arguments before the warm-up.
        post_warmup_hook: Called after it.
        capture_time_hooks: For each callable, module hooks to run around warm-up and capture only:
            a dict from "forward_pre_hooks", "forward_hooks", "backward_pre_hooks" and
            "backward_hooks" to hooks by id. "forward_pre_hooks_with_kwargs" and
            "forward_hooks_with_kwargs" hold the ids of those that take keyword arguments.
    """
    enabled = _either("fp8_enabled", fp8_enabled, "enabled", enabled)
    calibrating = _either("fp8_calibrating", fp8_calibrating, "calibrating", calibrating)
    calibrating = flag("calibrating", calibrating)
    recipe = _either("fp8_recipe", fp8_recipe, "recipe", recipe) or get_default_recipe()
    group = _either("fp8_group", fp8_group, "amax_reduction_group", amax_reduction_group)
    caches = _either(
        "fp8_weight_caching", fp8_weight_caching, "cache_quantized_params", cache_quantized_params
    )
    check_group("amax_reduction_group", group)
    if not isinstance(num_warmup_iters, int) or num_warmup_iters < 0:
        raise ValueError(f"num_warmup_iters must be 0 or more, got {num_warmup_iters!r}")
    if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
        raise RuntimeError("CUDA graphs need torch.autocast's cache_enabled=False")
    if _order is None and (_num_layers_per_chunk is not None or _reuse_graph_input_output_buffers):
        raise ValueError("_num_layers_per_chunk and _reuse_graph_input_output_buffers need _order")

    is_single = not isinstance(modules, tuple | list)
    owners = [modules] if is_single else list(modules)
    if is_single and _order is None:
        sample_args, sample_kwargs = [sample_args], [sample_kwargs]
    count = len(owners)
    if not count:
        raise ValueError("modules is empty")
    modes = {owner.training for owner in owners if isinstance(owner, nn.Module)}
    if len(modes) > 1:
        raise ValueError("modules must all be in train mode, or all in eval mode")
    if _order is not None:
        layers, passes = order.pipelined(_order, count, _num_layers_per_chunk)
    elif len({id(owner) for owner in owners}) < count and modes:
        raise ValueError("modules has one module twice, which needs _order")
    else:
        layers, passes = order.plain(count)

    what = "callable" if _order is None else "layer and microbatch of _order"
    all_args = _each("sample_args", sample_args, len(layers), what)
    all_kwargs = _each("sample_kwargs", sample_kwargs or [None] * len(layers), len(layers), what)
    flags = enabled if isinstance(enabled, tuple | list) else [enabled] * count
    regions = [
        autocast_state.new_autocast_state(flag("enabled", each, recipe), calibrating, recipe, group)
        for each in _each("enabled", flags, count, "callable")
    ]
    for owner, region in zip(owners, regions):
        if not region.enabled and _has_a_bound_recipe(owner):
            raise ValueError(
                "a module was converted with recipe=, which a graph does not follow: pass "
                "enabled=True and that recipe, and call the result under autocast"
            )
    hooks = _each("capture_time_hooks", capture_time_hooks or [None] * count, count, "callable")
    if unknown := {key for each in hooks for key in each or ()} - _HOOK_KEYS:
        raise ValueError(f"capture_time_hooks takes {sorted(_HOOK_KEYS)}, got {sorted(unknown)}")
    subjects = []
    for i, args, kwargs in zip(layers, all_args, all_kwargs):
        if not (isinstance(args, tuple | list) and isinstance(kwargs, dict | None)):
            raise TypeError(
                "each callable needs a tuple in sample_args and a dict in sample_kwargs, got "
                f"{type(args).__name__} and {type(kwargs).__name__}"
            )
        kwargs = dict(kwargs or {})
        caches = kwargs.pop(_FIRST, None) is not None or bool(caches)
        function = _eager(owners[i], _order is None)
        subjects.append(
            capture.Subject(owners[i], function, args, kwargs, regions[i], hooks[i] or {})
        )

    options = capture.Options(
        warmups=max(num_warmup_iters, 1),
        allows_unused=allow_unused_input,
        retains=retain_graph_in_backward or _order is None,
        reuses=_reuse_graph_input_output_buffers,
        clones=clone_param_grads_on_return,
        caches=caches,
        infers=modes == {False},
        accepted=tuple(region for region in regions if region.enabled)[:1],
    )
    device = _device(subjects)
    recorder = Recorder(device, pool, live_generators(device))
    with _capturing(caches):
        around = pre_warmup_hook, post_warmup_hook
        graphs = capture.capture(subjects, passes, options, recorder, around)
    results = [_install(s.owner, graph, _order is None) for s, graph in zip(subjects, graphs)]
    return results[0] if is_single and _order is None else tuple(results)
