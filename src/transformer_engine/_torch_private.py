"""The private PyTorch functions and classes that we use, so that a new PyTorch breaks one file.

Most are plain aliases, since a step calls them many times. Those for CUDA are None in a build
without it. Private attributes of modules, optimizers and tensors are read where they are needed.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.fx.traceback
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C
_aten: Any = torch.ops.aten

# Devices and streams
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
clear_cublas_workspaces: Any = getattr(_C, "_cuda_clearCublasWorkspaces", None)
end_allocating_to_pool: Any = getattr(_C, "_cuda_endAllocateToPool", None)

# Tensors. The first three are how compiled code gets round the dispatcher.
TensorGuards = _C._dynamo.guards.TensorGuards
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda
reinterpret_tensor = _C._dynamo.guards._reinterpret_tensor
is_alias_of = _C._is_alias_of
has_storage = _C._has_storage
unsafe_view = _aten._unsafe_view.default  # a view that autograd takes for a new tensor
lazy_clone = torch._lazy_clone  # makes a storage copy-on-write
is_copy_on_write = _C._is_cow_tensor
swap_tensor_impl = _C._swap_tensor_impl
storage_from_address = _C._construct_storage_from_data_pointer
storage_use_count = _C._storage_Use_Count  # takes its `_cdata`

# Operators
is_cudnn_attention_enabled = _C._get_cudnn_sdp_enabled
is_flash_attention_enabled = _C._get_flash_sdp_enabled
is_deterministic = _C._get_deterministic_algorithms
cudnn_attention = torch._scaled_dot_product_cudnn_attention
cudnn_attention_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
flash_attention = torch._scaled_dot_product_flash_attention
flash_attention_backward = _aten._scaled_dot_product_flash_attention_backward.default
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
dropout_backward = _aten.native_dropout_backward.default
assert_async = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
check_finite_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_
BACKEND_SELECT = _C.DispatchKey.BackendSelect  # every call on plain tensors passes it

# Modes, subclasses and the compiler
pytree = _pytree
DisableTorchFunction = _C.DisableTorchFunction
DisableAutocast = _C._DisableAutocast
is_any_autocast_enabled = _C._is_any_autocast_enabled
UntrackedViews = _C._AutoDispatchBelowADInplaceOrView
dispatch_mode_count = _C._len_torch_dispatch_stack
disabled_torch_function = _C._disabled_torch_function_impl
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
disable_dynamo = torch._disable_dynamo
without_dispatch_modes = _python_dispatch._disable_current_modes
is_jit_tracing = _C._is_tracing
are_func_transforms_active = _C._are_functorch_transforms_active
forward_ad = torch.autograd.forward_ad  # whose `_current_level` is -1 outside a dual level
tracing_context = torch._guards.TracingContext.try_get

# Autograd
queue_backward_callback = torch.autograd.Variable._execution_engine.queue_callback
graph_task_id = _C._current_graph_task_id
running_node = _C._current_autograd_node
next_node_number = _C._autograd._get_sequence_nr  # each thread counts its own
#: False in an autograd function's forward, and in inference mode.
is_forward_grad_enabled = _C._is_fwd_grad_enabled
top_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
#: The methods of a `ctx` through which autograd calls a function's backward.
BACKWARD_ENTRIES = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]


def is_compiler_tensor(tensor: torch.Tensor) -> bool:
    """Whether this is one of torch.compile's stand-ins, which kernels cannot read."""
    kind = type(tensor)
    return kind is not torch.Tensor and kind.__module__.startswith("torch._subclasses")


def is_pending_collective(tensor: torch.Tensor) -> bool:
    """Whether this is a functional collective's result, whose `trigger_wait()` gives its values."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def is_recording_or_faking() -> bool:
    """Whether `make_fx`, `FakeTensorMode` or functionalization is active."""
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))


def dispatch_modes() -> tuple[list[Any], list[Any]]:
    """The active modes, outermost first: those of `FlopCounterMode`, and the others."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    counter = getattr(sys.modules.get("torch.utils.flop_counter"), "_FlopCounterMode", ())
    counters = [mode for mode in modes if isinstance(mode, counter)]
    return counters, [mode for mode in modes if mode not in counters]


@contextlib.contextmanager
def only_dispatch_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Suspend all active modes but these."""
    with without_dispatch_modes():
        for mode in modes:
            _python_dispatch._push_mode(mode)
        try:
            yield
        finally:
            for _ in modes:
                _python_dispatch._pop_mode()


def assume_constant_result(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True
    return function


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` made this one from, or else this one."""
    original = getattr(function, "_torchdynamo_orig_callable", function)
    # `functools.wraps` copies that attribute to a wrapper of the compiled function.
    return original if getattr(function, "__wrapped__", None) is original else function


def graph_break(reason: str) -> None:
    """End torch.compile's graph here. With `fullgraph=True`, its error gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def guard_scalar(value: Any) -> Any:
    """Under torch.compile, a number's value, which the compiled code then depends on."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value)


def is_live_group(group: Any) -> bool:
    """Whether a process group has not been destroyed."""
    return (group or dist.group.WORLD) in dist.distributed_c10d._world.pg_map


def open_hooks() -> list[tuple[Any, Any]]:
    """The pack and unpack hook of each open `saved_tensors_hooks`, innermost first."""
    stack = []
    while hooks := top_saved_tensor_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
    return stack


def open_checkpoints() -> list[Any]:
    """PyTorch's open checkpoints that have `use_reentrant=False`. Each has pushed hooks."""
    return [
        pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
        for pack, _ in open_hooks()
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint"
        and pack.__qualname__.startswith("_checkpoint_hook.")
    ]


def unpack_hooks_of(node: Any) -> list[Any]:
    """The hooks through which an autograd node gets its saved tensors back."""
    hooks = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):  # the node has freed them
                saved = getattr(node, name)
                hooks += [t.unpack_hook for t in _pytree.tree_leaves(saved) if t is not None]
    return hooks


def node_number(node: Any) -> int:
    """What `next_node_number` was when this autograd node was made."""
    return node._sequence_nr()


class PendingContext:
    """Stands for the `ctx` of a function with `setup_context`, whose forward is not given it."""

    def __init__(self, arguments: Any) -> None:
        #: As on a `ctx`, it is empty if no gradient can flow.
        self.next_functions = [
            None for t in arguments if isinstance(t, torch.Tensor) and t.requires_grad
        ]
        #: Each is called with the `ctx`, once the forward has returned.
        self.callbacks: list[Callable[[Any], Any]] = []


def _code_of_apply() -> Any:
    """That of `Function.apply`. From PyTorch 2.14 on it is C++, so it gets a Python frame here."""
    function: Any = torch.autograd.Function
    if inspect.isbuiltin(function.apply):
        native = vars(function)["apply"]

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            return native(cls, *args, **kwargs)

        function.apply = classmethod(apply)
    return inspect.unwrap(function.apply).__code__


_APPLY = _code_of_apply()
_PENDING = "transformer_engine_pending"  # among the locals of a call of `apply`


def _pending_context(function: Any, variables: Any) -> PendingContext:
    """That of one call of `apply`. Only `setup_context` sees the real one, so that is wrapped."""
    if not hasattr(setup := function.setup_context, _PENDING):

        @functools.wraps(setup)
        def setup_context(ctx: Any, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            if caller.f_code is _APPLY and (pending := caller.f_locals.get(_PENDING)):
                for callback in pending.callbacks:
                    callback(ctx)
            return setup(ctx, *args, **kwargs)

        setattr(setup_context, _PENDING, True)
        function.setup_context = staticmethod(setup_context)
    if _PENDING not in variables:
        variables[_PENDING] = PendingContext(variables["args"])
    return variables[_PENDING]


def running_functions() -> list[Any]:
    """The `ctx` of each autograd function whose forward is running, as reentrant checkpoints'.

    A forward is whatever `Function.apply` has called, and its `ctx` is known by its type.
    """
    if is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    found: list[Any] = []
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if caller.f_code is _APPLY:
            function = (variables := caller.f_locals)["cls"]
            if torch.autograd.function._is_setup_context_defined(function.setup_context):
                found.append(_pending_context(function, variables))
            else:
                values = (v if type(v) is tuple else (v,) for v in frame.f_locals.values())
                kind = function._backward_cls
                found += [each for value in values for each in value if type(each) is kind][:1]
        frame = caller
    return found


def is_compiling_checkpoint() -> bool:
    """Whether the compiler is tracing a checkpoint, whose calls its backward graph repeats."""
    return "ac_graph_id" in torch.fx.traceback.get_current_meta() or bool(open_checkpoints())


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def fsdp_units() -> dict[Any, Any]:
    """Each module that `fully_shard` was given, oldest first, with FSDP2's state for it."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "__dict__", {})
    pairs = ((module, ref()) for module, ref in states.get("_module_state_mapping", {}).items())
    return {module: state for module, state in pairs if type(state).__name__ == "FSDPState"}


class FSDPParameter:
    """FSDP2's record of one parameter."""

    def __init__(self, unit: Any, record: Any) -> None:
        self.unit, self._record, info = unit, record, record._module_info
        self.module, self.name = info.module, info.param_name
        self.is_tied = bool(info.shared_modules)
        self.group = getattr(record.mesh_info, "shard_process_group", None)
        self.shape, self.padded_shape = record._orig_size, record.padded_sharded_param_size
        self.device = record.device
        #: Whether a whole plain tensor is split along its first dimension, and only ever so.
        self.is_simple = (
            self.group is not None
            and record.fsdp_placement.dim == 0
            and not (record.is_dtensor or record.offload_to_cpu)
            and record.post_forward_mesh_info in (None, record.mesh_info)
        )

    @classmethod
    def of(cls, unit: Any, state: Any) -> list["FSDPParameter"]:
        """Those that one of `fsdp_units` gathers."""
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return [cls(unit, record) for group in groups if group for record in group.fsdp_params]

    @property
    def sharded(self) -> Any:
        """The DTensor that the optimizer updates."""
        return self._record.sharded_param

    @property
    def gathered_dtype(self) -> torch.dtype:
        return self._record.mp_policy.param_dtype or self.sharded.dtype

    @property
    def extension(self) -> Any:
        """What `extend` was given, or None."""
        return vars(self._record).get("transformer_engine_extension")

    @property
    def has_run(self) -> bool:
        return hasattr(self._record, "_unsharded_param")

    @property
    def is_gathered(self) -> bool:
        return self._record.sharded_state.name == "UNSHARDED"

    def gather_into(self, buffer: torch.Tensor) -> None:
        """Have FSDP2 fill and free this flat tensor. It would keep its first one, and its dtype."""
        self._record.all_gather_outputs = [buffer]

    def drop_padded_shard(self) -> None:
        """Free the copy that FSDP2 would send, were there no extension."""
        self._record._sharded_param_data = torch.empty(0)

    def extend(self, extension: Any) -> None:
        """Have FSDP2 call this object's `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

        It looks for them on the local tensor. A subclass there would keep the optimizers off their
        fused kernels, and attributes would be lost each time that the tensor is replaced.
        """
        self._record.transformer_engine_extension = extension
        self._record.__class__ = _extended(self._record.__class__)
        self._record._init_extensions()


@functools.cache
def _extended(kind: Any) -> type:
    def reset_sharded_param(self: Any) -> None:
        info = self._module_info
        local = getattr(info.module, info.param_name)._local_tensor
        kind.reset_sharded_param(self)
        self.transformer_engine_extension.after_reset(local)

    extension = property(lambda self: self.transformer_engine_extension)
    members = dict(_sharded_local_tensor=extension, reset_sharded_param=reset_sharded_param)
    return type(kind.__name__, (kind,), members)


def list_writers() -> Iterator[Any]:
    """The operators that write the list of tensors that is their first argument."""
    for name in _C._dispatch_get_all_op_names():
        if name.startswith(("aten::_foreach_", "aten::_fused_")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(_aten, packet), overload or "default")
            first = operator._schema.arguments[0]
            if first.is_write and isinstance(first.type, _C.ListType):
                yield operator
