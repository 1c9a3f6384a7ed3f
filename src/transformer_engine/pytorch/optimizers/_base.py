"""What the optimizers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Optimizer(torch.optim.Optimizer):
    """An optimizer with a default for `zero_grad`, whose gradients may live outside `.grad`."""

    use_decoupled_grad = False

    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool | None) -> None:
        for name in "lr", "eps", "momentum", "weight_decay":
            if isinstance(defaults.get(name), (int, float)) and not defaults[name] >= 0:
                raise ValueError(f"{name} must not be negative, but is {defaults[name]}")
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles keep the settings, which PyTorch's own method leaves out."""
        own = vars(self).items()
        return {k: v for k, v in own if not (k.startswith("_optimizer_") or callable(v))}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients, or zero them if `set_to_none` (by default `set_grad_none`) is off."""
        if set_to_none is None:
            set_to_none = self.set_grad_none is not False
        if not self.use_decoupled_grad:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param, grad in zip(*self._with_grads(group)):
                param.decoupled_grad = None if set_to_none else grad.zero_()  # type: ignore[attr-defined]

    def _with_grads(self, group: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The group's parameters that have gradients, and those, sharded as they are."""
        name = "decoupled_grad" if self.use_decoupled_grad else "grad"
        params, grads = [], []
        for param in group["params"]:
            if (grad := getattr(param, name, None)) is None:
                continue
            if type(grad) is not Tensor and hasattr(grad, "placements"):
                same = grad.placements == param.placements
                grad = grad if same else grad.redistribute(placements=param.placements)
            params.append(param)
            grads.append(grad)
        return params, grads

    @staticmethod
    def _evaluate(closure: Callable[[], Any] | None) -> Any:
        return None if closure is None else torch.enable_grad()(closure)()
