"""`Sequential`, which fuses each run of operations that one plan can hold."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ..module.fusible import Chain, FusibleOperation
from ..module.planned import is_unobserved


def _is_fusible(module: nn.Module) -> bool:
    """Whether it is an operation with no hooks, whose `forward` no subclass has replaced."""
    kind = type(module)
    return (
        isinstance(module, FusibleOperation)
        and kind.forward.__module__.startswith("transformer_engine.")
        and is_unobserved(module, kind)
    )


def _extra_inputs(module: nn.Module) -> int:
    return module.num_extra_inputs if isinstance(module, FusibleOperation) else 0


def apply(modules: Sequence[nn.Module], x: Any, extra_inputs: Sequence[Any] = ()) -> Any:
    """Apply `modules` in order. Each joins the chain before it, starts one, or is just called."""
    counts = [_extra_inputs(module) for module in modules]
    if len(extra_inputs) != sum(counts):
        raise ValueError(f"expected {sum(counts)} extra inputs, got {len(extra_inputs)}")
    chain, extra_outputs = None, []
    module: Any
    for module, count in zip(modules, counts):
        own, extra_inputs = extra_inputs[:count], extra_inputs[count:]
        fusible = _is_fusible(module)
        if chain is not None:
            if fusible and module._join(chain, *own):
                continue
            x, *extras = chain.run()
            extra_outputs.extend(extras)
        chain = Chain(x) if fusible and Chain.suits(x) else None
        if chain is None or not module._join(chain, *own):
            chain, x = None, module(x, *own)
            if isinstance(module, FusibleOperation) and module.num_extra_outputs:
                x, *extras = x
                extra_outputs.extend(extras)
    if chain is not None:
        x, *extras = chain.run()
        extra_outputs.extend(extras)
    return (x, *extra_outputs) if extra_outputs else x


class Composite(FusibleOperation):
    """An operation that is a list of others, which fuse with its neighbours."""

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        self.basic_ops = nn.ModuleList(basic_ops)

    def forward(self, input: Any) -> Any:
        return apply(list(self.basic_ops), input)


class Sequential(nn.Sequential):
    """A list of operations and other modules, or a dict of them by name.

    Neighbouring norms, linear layers, biases, activations and residuals run as one plan, with the
    fusions of `LayerNormMLP`. An operation that has hooks is called on its own, so that they run.
    """

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], dict):
            args = (OrderedDict(args[0]),)
        super().__init__(*args)

    def __add__(self, modules: Iterable[nn.Module]) -> "Sequential":
        return Sequential(*self, *modules)

    def __iadd__(self, modules: Iterable[nn.Module]) -> "Sequential":
        return self.extend(list(modules))

    def forward(self, input: Any, *extra_inputs: Any) -> Any:
        """Hand out `extra_inputs` in order, and return any extra outputs after the output."""
        modules: list[nn.Module] = []
        for module in self:
            if isinstance(module, Composite) and _is_fusible(module):
                modules.extend(module.basic_ops)
            else:
                modules.append(module)
        return apply(modules, input, extra_inputs)
