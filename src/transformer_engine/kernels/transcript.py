"""Transcripts: the allocations and launches that a function makes, as straight-line Python.

Choosing formats, tiles and kernel variants takes most of a small layer's time, and the choices
follow from the tensors' shapes, strides, types and alignment. A transcript makes the same calls
with none of the choosing. It keeps no tensor and no address: each run allocates anew, and starts
each kernel on the current stream.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

#: Takes a list of tensors, which it empties. It returns None, untouched, if they do not suit it.
Transcript = Callable[[list[Any]], Any]

#: By thread, while one is being written.
writers: dict[int, "Writer"] = {}

_C: Any = torch._C
_aten = torch.ops.aten
_ALLOCATIONS = {
    _aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided,
}  # fmt: skip
#: Operators whose Python bindings take the same arguments, and are quicker to call.
_BINDINGS = {
    _aten.view.default: Tensor.view,
    _aten.t.default: Tensor.t,
    _aten.add_.Tensor: Tensor.add_,
    _aten.unbind.int: Tensor.unbind,
    _aten.mm: torch.mm,
    _aten.addmm: torch.addmm,
    _aten._scaled_mm: torch._scaled_mm,
}


class _Value(NamedTuple):
    """A tensor's variable, that of the tensor which it is a view of, and its bytes from there."""

    name: str
    root: str
    offset: int = 0


class _Line(NamedTuple):
    text: str
    reads: frozenset[str]
    writes: frozenset[str]
    optional: bool  # it has no effect but to define what it writes


class Writer(TorchDispatchMode):
    """Notes each operator and kernel launch of its thread."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.values: Any = WeakTensorKeyDictionary()
        self.scope: dict[str, Any] = {}
        self.guards: list[str] = []
        self.preamble: list[str] = []
        self.lines: list[_Line] = []
        self.reads: set[str] = set()  # by the line that is being written
        self.is_faithful = True
        self.inputs = [f"t{i}" for i in range(len(inputs))]
        self.numbers = itertools.count(len(inputs))
        for name, tensor in zip(self.inputs, inputs):
            if tensor is not None and tensor in self.values:
                self.guards.append(f"{name} is {self.values[tensor].name}")
            elif tensor is not None:
                self._own(tensor, name)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first transcript would import the compiler

    def _own(self, tensor: Tensor, name: str) -> None:
        self.values[tensor] = _Value(name, name)
        self.write(f"{name}_at = {name}.data_ptr()", [f"{name}_at"], {name}, optional=True)

    def _value(self, tensor: Tensor) -> _Value:
        self.is_faithful &= tensor in self.values  # what was not passed in may change unseen
        return self.values.get(tensor) or _Value("None", "None")

    def source(self, value: Any) -> str:
        """An expression for a tensor, a constant, or containers of them."""
        if isinstance(value, Tensor):
            self.reads.add(name := self._value(value).name)
            return name
        if value is None or type(value) in (bool, int):
            return repr(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self.source(v)}" for k, v in value.items()) + "}"
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def address(self, tensor: Tensor) -> str:
        _, root, offset = self._value(tensor)
        self.reads |= {root, f"{root}_at"}
        return f"{root}_at + {offset}" if offset else f"{root}_at"

    def call(self, function: Any, *args: Any, **kwargs: Any) -> str:
        arguments = [*map(self.source, args), *(f"{k}={self.source(v)}" for k, v in kwargs.items())]
        return f"{self.source(function)}({', '.join(arguments)})"

    def write(
        self, text: str, writes: Iterable[str] = (), reads: Any = None, optional: bool = False
    ) -> None:
        if reads is None:
            reads, self.reads = self.reads, set()
        self.lines.append(_Line(text, frozenset(reads), frozenset(writes), optional))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if op.overloadpacket in _ALLOCATIONS:
            self._allocation(result)
            return result
        results = [result] if isinstance(result, Tensor) else result
        if not (isinstance(results, list | tuple) and all(isinstance(t, Tensor) for t in results)):
            self.is_faithful = False  # Python may have branched on a tensor's value
            return result
        binding = _BINDINGS.get(op) or _BINDINGS.get(op.overloadpacket) or op._op
        text = self.call(binding, *args, **kwargs)
        if all(tensor in self.values for tensor in results):  # it works in place
            self.write(text)
            return result
        names = [f"t{next(self.numbers)}" for _ in results]
        base = args[0] if op.is_view else None
        is_view = base is not None and _C._is_alias_of(base, results[0])
        targets = names[0] if isinstance(result, Tensor) else ", ".join(names) + ","
        self.write(f"{targets} = {text}", names, optional=is_view)
        for name, tensor in zip(names, results):
            if base is not None and is_view:
                _, root, offset = self._value(base)
                offset += _start(tensor) - _start(base)
                self.values[tensor] = _Value(name, root, offset)
            else:
                self._own(tensor, name)
        return result

    def _allocation(self, tensor: Tensor) -> None:
        name, form = f"t{next(self.numbers)}", (tuple(tensor.shape), tensor.stride())
        if tensor.is_cuda:
            text = self.call(_C._dynamo.guards._empty_strided_cuda, *form, tensor.dtype)
        else:
            text = self.call(torch.empty_strided, *form, dtype=tensor.dtype, device=tensor.device)
        self.write(f"{name} = {text}", [name], optional=True)
        self._own(tensor, name)

    def finish(self, result: Any) -> Transcript | None:
        """The transcript of a function that returned `result`, unless it could differ from it."""
        for tensor in list(self.values):
            if self.values[tensor].name not in self.inputs:
                for attribute, value in vars(tensor).items():
                    self.write(f"{self.source(tensor)}.{attribute} = {self.source(value)}")
        body, needed = [f"return {self.source(result)}"], self.reads
        if not self.is_faithful:
            return None
        for text, reads, writes, optional in reversed(self.lines):
            if optional and not writes & needed:
                continue
            if done := [name for name in (reads | writes) - needed if not name.endswith("_at")]:
                body.append(f"del {', '.join(sorted(done))}")
            body.append(text)
            needed |= reads
        lines = [
            "def transcript(inputs):",
            f"{', '.join(self.inputs)}, = inputs",
            *(f"if not ({guard}): return None" for guard in self.guards),
            "inputs.clear()",
            *self.preamble,
            *reversed(body),
        ]
        exec(compile("\n    ".join(lines), "<transcript>", "exec"), self.scope)
        return self.scope["transcript"]


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def transcribe(function: Transcript, inputs: list[Any]) -> tuple[Any, Transcript | None]:
    """Call `function`. Its transcript serves inputs that `describe` does not tell from these."""
    thread = threading.get_ident()
    writers[thread] = writer = Writer(inputs)
    try:
        with writer:
            result = function(inputs)
    finally:
        del writers[thread]
    return result, writer.finish(result)


def describe(tensors: Sequence[Tensor | None]) -> list[Any]:
    """All that kernels are chosen by, but the device."""
    return [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors
    ]


def fact(test: Callable[..., bool], *tensors: Tensor) -> bool:
    """`test(*tensors)`, where `describe` does not decide it. A transcript tests it again."""
    answer = test(*tensors)
    if writers and (writer := writers.get(threading.get_ident())):
        writer.guards.append(f"{writer.call(test, *tensors)} is {answer}")
        writer.is_faithful &= writer.reads <= set(writer.inputs)
        writer.reads = set()
    return answer
