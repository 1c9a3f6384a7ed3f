"""The start of a trace: it unpacks the traced function's inputs, and checks that they suit."""

from typing import Any

import torch
from torch import Tensor, nn

from .... import _torch_private as private
from .program import PLAIN_TENSORS, Program
from .shapes import Form
from .symbols import Numbers, leaves

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


def declare(program: Program, varying: list[Any], fixed: Any) -> tuple[list[Any], Any]:
    """Name everything in the two inputs. Returns them, with symbols for any `Numbers`."""
    reader = _Reader(program)
    inputs = reader.read(varying, "varying", True), reader.read(fixed, "fixed", False)
    unpacking = "; ".join(reader.unpacking)
    program.entry += [f"try: {unpacking}", "except (TypeError, ValueError): return"]
    tensors, shapes, strides = zip(*reader.tensors)
    forms = private.TensorGuards(
        *tensors, dynamic_dims_sizes=list(shapes), dynamic_dims_strides=list(strides)
    )
    # Reading shapes in Python is slow, and most calls have the very ones that were traced.
    exact = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    as_traced = " and ".join([program.call(exact.check, *tensors), *reader.same_numbers])
    suits = f"((as_traced := {as_traced}) or {program.call(forms.check, *tensors)})"
    program.guards += [suits, *reader.alignments]
    if program.device.type == "cuda":
        program.guards.append(f"{program.call(private.current_device)} == {program.device.index}")
    program.reads = set()
    return inputs


class _Reader:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.unpacking: list[str] = []
        self.alignments: list[str] = []
        self.same_numbers: list[str] = []
        self.tensors: list[tuple[Tensor, list[int | None], list[int | None]]] = []

    def read(self, value: Any, name: str, varies: bool) -> Any:
        program, kind = self.program, type(value)
        if kind is Numbers:
            program.guards.append(f"len({name}) == {len(value)}")
            self.same_numbers.append(f"{name} == {program.constant(value)}")
            measure = self._measure(name, value)
            return Numbers(program.symbols.new(f"{measure}[{i}]", n) for i, n in enumerate(value))
        if value is None or kind is bool:
            program.guards.append(f"{name} is {value}")
        elif kind is not list and self._is_constant(value):
            program.guards.append(f"{name} == {program.constant(value)}")
        elif isinstance(value, tuple | list):
            names = [program.new_name() for _ in value]
            self.unpacking.append(f"[{', '.join(names)}] = {name}")
            at = len(self.unpacking)
            items = [self.read(item, each, varies) for item, each in zip(value, names)]
            if name not in ("varying", "fixed"):  # or it would keep its tensors alive
                self.unpacking.insert(at, f"del {name}")
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        elif id(value) in program.objects or (kind in PLAIN_TENSORS and program.find(value)):
            program.guards.append(f"{name} is {program.source(value)}")
            program.aliases.append(name)
        elif kind in PLAIN_TENSORS:
            self._tensor(value, name, varies and kind is not nn.Parameter)
        else:
            program.guards.append(f"type({name}) is {program.constant(kind)}")
            program.objects[id(value)] = value, name
        return value

    def _is_constant(self, value: Any) -> bool:
        if isinstance(value, tuple) and type(value) is not Numbers:
            return all(map(self._is_constant, value))
        return isinstance(value, _CONSTANTS)

    def _measure(self, expression: str, value: Any) -> str:
        self.program.measures[expression] = value
        return f"m{len(self.program.measures) - 1}"

    def _tensor(self, tensor: Tensor, name: str, varies: bool) -> None:
        form = Form(tuple(tensor.shape), tensor.stride())
        if varies and tensor.numel() > 1:
            form = self._symbolic(form, name)
        self.program.own(tensor, form, name)
        self.program.inputs.add(name)
        aligned = f"({name}_at := {name}.data_ptr()) & 15 == {tensor.data_ptr() & 15}"
        # A tensor whose storage has been freed, as FSDP does it, keeps its shape.
        self.alignments.append(aligned + f" < {name}_at" * bool(tensor.data_ptr()))
        shape, stride = ([n if type(n) is int else None for n in leaves(each)] for each in form[:2])
        self.tensors.append((tensor, shape, stride))

    def _symbolic(self, form: Form, name: str) -> Form:
        """Each size over 1 is a symbol. Strides keep their order, and follow the sizes if dense."""
        symbols = self.program.symbols
        sizes = self._measure(f"{name}.shape", form.shape)
        strides = self._measure(f"{name}.stride()", form.stride)
        shape: list[Any] = list(form.shape)
        for dim, size in enumerate(shape):
            if size > 1:
                shape[dim] = symbols.new(f"{sizes}[{dim}]", size)
                symbols.require(f"{sizes}[{dim}] > 1")
        stride: list[Any] = list(form.stride)
        inner: Any = 0  # the last dimension's stride
        span: Any = 1  # the stride that would follow it with no gap
        now = 1  # its present value
        for dim in sorted(range(len(shape)), key=lambda d: (form.stride[d], form.shape[d] > 1)):
            if form.stride[dim] == 0:
                continue
            given = symbols.new(f"{strides}[{dim}]", form.stride[dim])
            stride[dim] = span if form.stride[dim] == now and given == span else given
            if form.shape[dim] > 1:
                assert given >= inner  # always true now, and a condition of the trace
                inner, span = stride[dim], stride[dim] * shape[dim]
                now = form.stride[dim] * form.shape[dim]
        return Form(tuple(shape), tuple(stride))
