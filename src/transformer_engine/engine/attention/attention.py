"""The attention stage, on one device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.attention import attention, choice, sdpa
from ...kernels.attention.fp8 import is_native, new_results
from ...kernels.attention.fp8_codes import Codes
from ...kernels.attention.terms import NO_LOGIT, Rule, heads_third
from ...kernels.launch import trace
from ...kernels.pointwise import pointwise
from ..quantization.module_inputs import ModuleInputs
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.stage import Backward, Forward, Setup, Stage
from . import fp8, masks
from .heads import for_casts
from .masks import AttentionInputs

_NOT_SAVED = masks.NO_OFFSETS | masks.NO_SCALES


def new_seed(device: torch.device) -> Tensor:
    """Draw dropout's seed on the device, so that a CUDA graph draws it anew at each replay."""
    return torch.randint(1 << 30, (2,), dtype=torch.int32, device=device)


def largest_per_head(peaks: Tensor) -> Tensor:
    """Reduce each row's largest logit to each head's: -inf if it saw no key."""
    largest = torch.nn.functional.pad(peaks, (0, 1, 0, 0, 0, 1), value=NO_LOGIT).amax((0, 2))
    return largest.masked_fill(largest < NO_LOGIT / 2, -torch.inf)


@dataclass(frozen=True)
class Attention(Stage):
    """Takes q, k, v, and the `AttentionInputs` that it names. Gives the heads' outputs side by
    side, and then each head's largest logit if the rule asks for it."""

    rule: Rule
    heads: tuple[int, int, int, int]  # query heads, key heads, and the sizes of keys and values
    names: tuple[str, ...]
    is_self: bool = False  # one padding mask hides queries too

    constant_outputs = (1,)
    saves_output = True

    class Saved(NamedTuple):
        qkv: Any  # the three tensors, or their `Codes`
        out: Tensor
        lse: Tensor
        inputs: AttentionInputs  # with the spans and the seed that the forward pass made
        library: tuple[choice.Library, bool] | None  # if only it can run the backward pass
        library_state: tuple[Tensor, ...]

    def _batched(self, *tensors: Tensor) -> list[Tensor]:
        return [t[None] if t.dim() == 3 else t for t in tensors]

    def forward(self, setup: Setup, module: ModuleInputs | None, *values: Any) -> Forward:
        policy = None if "pages" in self.names else setup.policy.attention  # a cache's are rounded
        tensors, rotations = ([], {}) if policy is None else for_casts(values[:3])
        tensors += [lazy.tensor(each) for each in values[len(tensors) :]]
        rule, is_lazy = self.rule, False
        given = AttentionInputs(**dict(zip(self.names, tensors[3:])))
        if given.pages is None:
            masks.check_heads(tensors[0], tensors[1], tensors[2], self.heads, rule)
        q, k, v = self._batched(*tensors[:3])
        extras, hidden_queries = masks.extras_of(given, q, k, rule, self.is_self)
        # A library's dropout and flash's backward pass need its own state, which only eager code
        # can save: the compiler has to know what is saved before the choice is made.
        library = None if setup.compiled or policy else choice.library(q, k, v, extras, rule)
        qkv: Any = tuple(tensors[:3])
        if library and (rule.dropout or library[0] != "cudnn"):
            (out, lse, state), peaks = sdpa.forward(*library, q, k, v, rule), None
        else:
            if rule.dropout and extras.seed is None:
                extras = extras._replace(seed=new_seed(q.device))
            library, state = None, ()
            if policy is None:
                out, lse, peaks = attention.forward(q, k, v, extras, rule)
            else:
                own_scales = tuple(getattr(given, n) for n in self.names if n in masks.NO_SCALES)
                qkv = fp8.encode(
                    policy, module, (q, k, v), extras.spans, rule, own_scales, rotations
                )
                # Only a delayed scale lets the kernel cast its output for the next GEMM.
                is_lazy = setup.policy.input.scaling == "given" and hidden_queries is None
                if is_lazy := is_lazy and is_native(qkv, q.dtype, extras, rule):
                    (out, lse), peaks = new_results(qkv, q.dtype, rule), None
                else:
                    out, lse, peaks = fp8.forward(module, qkv, q, extras, rule)
        y = lazy.shaped(out, (*tensors[0].shape[:-2], q.shape[2] * v.shape[3]))
        if hidden_queries is not None:
            pointwise.zero_rows(y, self._rows(hidden_queries), in_place=True)
        made = given._replace(spans=extras.spans, seed=extras.seed, **_NOT_SAVED)
        saved = self.Saved(qkv, y, lse, made, library, state)
        if is_lazy:
            work = qkv, out, lse, extras, rule
            return Forward((fp8.Attended(y.shape, y.dtype, y, module, work),), saved)
        if peaks is None:
            return Forward((y,), saved)
        return Forward(
            (y, trace.call_opaque(largest_per_head, peaks, shapes=[q.shape[2:3]])), saved
        )

    def _rows(self, hidden_queries: Tensor) -> Tensor:
        return hidden_queries.T if self.rule.sequence_first else hidden_queries

    def backward(
        self, setup: Setup, module: ModuleInputs | None, saved: Saved, dy: Value, *_: Any
    ) -> Backward:
        rule, given, needs = self.rule, saved.inputs, dict(zip(self.names, setup.needs[3:]))
        policy = setup.policy.attention if isinstance(saved.qkv, Codes) else None
        if policy is None:
            q, k, v = self._batched(*map(lazy.tensor, saved.qkv))
        else:
            q, k, v = (heads_third(each, rule) for each in saved.qkv[:3])
        extras, hidden_queries = masks.extras_of(given, q, k, rule, self.is_self)
        dy = lazy.tensor(dy)
        if hidden_queries is not None:
            dy = pointwise.zero_rows(dy, self._rows(hidden_queries), in_place=False)
        grad, out = (t.reshape(*q.shape[:3], v.shape[3]) for t in (dy, saved.out))
        grads: dict[str, Any] = {}
        if saved.library:
            state = saved.library_state
            qkv = sdpa.backward(*saved.library, grad, q, k, v, out, saved.lse, rule, state)
        else:
            rest = out, saved.lse, extras, rule, needs.get("bias", False)
            *qkv, dbias, grads["sinks"] = (
                attention.backward(grad, q, k, v, *rest)
                if policy is None
                else fp8.backward(policy, module, grad, saved.qkv, *rest)
            )
            if dbias is not None and given.bias is not None:
                grads["bias"] = lazy.shaped(dbias, given.bias.shape)
        qkv = [lazy.shaped(grad, grad.shape[rule.packed :]) for grad in qkv]
        return Backward((*qkv, *map(grads.get, self.names)))
