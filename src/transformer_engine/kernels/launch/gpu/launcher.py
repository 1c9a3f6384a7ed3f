"""The one launcher: compiles a kernel once for each variant, and starts it cheaply.

A kernel's annotations say how each argument is passed, and what picks a variant:

    @kernel
    @triton.jit
    def _double(x: Pointer, y: Pointer, n: Size, BLOCK: tl.constexpr) -> None: ...

    _double((blocks,), x, y, n, BLOCK=1024, num_warps=4)

It runs on the device and current stream of its first argument. An empty grid does nothing.
"""

from __future__ import annotations

import inspect
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction
from triton.experimental.gluon.nvidia import hopper
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from .... import _torch_private as private
from .. import backend
from ..trace.program import Program
from ..trace.symbols import Symbol, concrete
from ..trace.tracer import Tracer, active_tracer, tracers
from . import driver

Pointer: TypeAlias = tl.tensor  # a tensor or None; varies by dtype and 16-byte alignment
Scalars: TypeAlias = tl.tensor  # a tensor or None that is read singly; varies by dtype
Size: TypeAlias = tl.tensor  # int32; varies by whether 16 divides it
Stride: TypeAlias = tl.tensor  # int64; varies by whether 16 divides it, or it is 1
Count: TypeAlias = tl.tensor  # int32
Real: TypeAlias = tl.tensor  # float32
Tiles: TypeAlias = tl.tensor  # (matrix, tile rows, tile columns) or None, for the copy engine
#: As Tiles, for Gluon: ([batch, heads, tokens, channels], tile rows, tile columns) or None.
#: A kernel addresses it with `heads.corner`.
Heads: TypeAlias = tl.tensor

_OPTIONS = {"num_warps": 4, "num_stages": 3, "maxnreg": None, "enable_fp_fusion": True}
_ADDRESS = "{0}_at = 0 if {0} is None else {0}.data_ptr() or _null_address({0})"
_DTYPE = "None if {0} is None else {0}.dtype"
_SPARE_POINTERS = 4  # Triton appends addresses of scratch memory, which no kernel here uses


class _Kind(NamedTuple):
    """How the generated launch function treats one annotation; {0} is the argument's name."""

    key: str = ""
    value: str = "{0}"
    cells: tuple[str, ...] = ()  # as `struct` codes
    setup: str = ""


_KINDS = {
    "Pointer": _Kind(_DTYPE + ", not {0}_at & 15", "{0}_at", ("Q",), _ADDRESS),
    "Scalars": _Kind(_DTYPE, "{0}_at", ("Q",), _ADDRESS),
    "Size": _Kind("not {0} & 15", cells=("i",)),
    "Stride": _Kind("1 if {0} == 1 else 0 if {0} & 15 else 16", cells=("q",)),
    "Count": _Kind(cells=("i",)),
    "Real": _Kind(cells=("f",)),
    "Tiles": _Kind(
        "{0} and ({0}[0].dtype, {0}[1], {0}[2])",
        "*_describe({0}, _it.maps.get('{0}'), _index)",
        ("128s", "i", "i", "q", "q"),
    ),
    "Heads": _Kind(
        "{0} and ({0}[0].dtype, {0}[1], {0}[2])",
        "*_describe_heads({0}, _it.maps.get('{0}'), _index)",
        ("128s", *"iiiii", *"qqqqq"),
    ),
    "constexpr": _Kind("{0}", ""),
}
_MAPPED = "Tiles", "Heads"
_UNREAD = (0,) * 6  # of the ten sizes and strides that Triton passes beside a map, Heads use four
_SCALAR_TYPES = {"Size": "i32", "Stride": "i64", "Count": "i32", "Real": "fp32"}


class _Variant(NamedTuple):
    function: Any
    layout: struct.Struct
    passed: Callable[..., Any]  # drops the values that the compiler folded in
    threads: int
    shared_memory: int
    maps: dict[str, tuple[tuple[int, ...], int]]  # the copied block and swizzle of each tensor map


def _describe(tiles: Any, form: Any, index: int) -> tuple[Any, ...]:
    if tiles is None:
        return b"", 0, 0, 0, 0
    matrix = tiles[0]
    shape, stride = matrix.shape, matrix.stride(0)
    described = driver.tensor_map(index, matrix.data_ptr(), shape, stride, matrix.itemsize, *form)
    return described, shape[0], shape[1], stride, 1


def _describe_heads(heads: Any, form: Any, index: int) -> tuple[Any, ...]:
    if heads is None:
        return b"", 0, 0, 0, 0, *_UNREAD
    t = heads[0]
    address = t.data_ptr() or _null_address(t)
    return *driver.heads_map(index, address, t.shape, t.stride(), t.itemsize, *form), *_UNREAD


def _null_address(tensor: torch.Tensor) -> int:
    """Only an empty tensor may have no address. Reading any other would end the CUDA context."""
    if tensor.numel():
        raise ValueError(
            f"a kernel cannot read a {type(tensor).__name__} of shape {list(tensor.shape)} that "
            "has no memory: it wraps other tensors, or its storage has been freed"
        )
    return 0


def _tensor_at(address: int, dtype: torch.dtype, shape: Any, stride: Any) -> torch.Tensor:
    extent = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, stride))
    memory = private.storage_from_address(address, torch.device("cpu"), extent * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, shape, stride)


class Kernel:
    """A Triton or Gluon function, with its compiled variants."""

    def __init__(self, function: Any) -> None:
        self.function = function
        parameters = inspect.signature(function.fn).parameters.values()
        self.kinds = {p.name: p.annotation.rpartition(".")[2] for p in parameters}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.defaults |= _OPTIONS

    def launcher(self) -> Callable[..., None]:
        """Write the launch function out for this signature: a loop would take twice the time."""
        kinds = [(name, _KINDS[kind]) for name, kind in self.kinds.items()]
        names = [*self.kinds, *_OPTIONS]
        signature = ", ".join(f"{n}=_defaults['{n}']" if n in self.defaults else n for n in names)
        arguments = "{" + ", ".join(f"'{n}': {n}" for n in names) + "}"
        first = names[0] + ("[0]" if self.kinds[names[0]] in _MAPPED else "")
        key = ", ".join(["_index", *(k.key.format(n) for n, k in kinds if k.key), *_OPTIONS])
        values = "".join(k.value.format(n) + ", " for n, k in kinds if k.value)
        lines = [
            f"def start(_grid, {signature}):",
            "if 0 in _grid: return",
            "if _tracers and (_tracer := _active_tracer()):"
            f" return _kernel.trace(_tracer, start, _grid, {arguments})",
            f"_index = {first}.get_device()",
            *(k.setup.format(n) for n, k in kinds if k.setup),
            f"if _index < 0: return _kernel.interpret(_grid, {arguments})",
            f"_key = ({key})",
            "_it = _variants.get(_key)",
            f"if _it is None: _it = _variants[_key] = _kernel.load({arguments}, {first})",
            "_launch(_it.function, _it.layout, _index, *(*_grid, 1, 1)[:3], _it.threads, 1, 1,"
            f" _it.shared_memory, _private.current_stream(_index), *_it.passed(({values}0)))",
            "return _it",
        ]
        scope: dict[str, Any] = dict(_kernel=self, _defaults=self.defaults, _variants={})
        scope |= dict(_launch=driver.launch, _describe=_describe, _private=private)
        scope |= dict(_describe_heads=_describe_heads)
        scope |= dict(_tracers=tracers, _active_tracer=active_tracer, _null_address=_null_address)
        exec(compile("\n    ".join(lines), f"<{self.function.fn.__name__}>", "exec"), scope)
        return scope["start"]

    def compile(self, arguments: dict[str, Any], arch: int) -> Any:
        """Build the variant that `arguments` select. This needs no GPU."""
        signature, constants, attributes = {}, {}, {}
        for position, (name, kind) in enumerate(self.kinds.items()):
            value = arguments[name]
            if kind == "constexpr" or value is None or (kind == "Stride" and value == 1):
                signature[name], constants[name] = "constexpr", value
                continue
            if kind == "Tiles":
                value = self._descriptor(*value)
            elif kind == "Heads":  # only its type counts here
                tile = 1, 1, 1, *value[1:]
                like = torch.empty(tile, dtype=value[0].dtype, device="meta")
                value = self._descriptor(like, *tile)
            signature[name] = _SCALAR_TYPES.get(kind) or mangle_type(value)
            if kind in ("Pointer", "Size", "Stride"):
                number = value.data_ptr() if kind == "Pointer" else value
                attributes[position,] = [] if number % 16 else [["tt.divisibility", 16]]
        source = GluonASTSource if isinstance(self.function, GluonJITFunction) else ASTSource
        return triton.compile(
            source(self.function, signature, constants, attributes),
            target=GPUTarget("cuda", arch, 32),
            options={name: arguments[name] for name in _OPTIONS},
        )

    def load(self, arguments: dict[str, Any], first: torch.Tensor) -> _Variant:
        chip = backend.chip_of(first)
        assert chip is not None
        compiled = self.compile(arguments, chip.arch)
        facts = compiled.metadata
        assert not facts.global_scratch_size, "make tensor descriptors on the host, as Tiles"
        function = driver.load(compiled.kernel, facts.name, facts.shared, first.get_device())

        cells = [(name, code) for name, kind in self.kinds.items() for code in _KINDS[kind].cells]
        is_passed = {name: kind != "constexpr" for name, kind in compiled.src.signature.items()}
        passed = [i for i, (name, _) in enumerate(cells) if is_passed[name]]
        codes = [cells[i][1] for i in passed] + ["Q"] * _SPARE_POINTERS
        passed += [-1] * _SPARE_POINTERS  # the values end with a 0
        assert len(passed) <= driver.MAX_ARGUMENTS
        layout = "".join(f"{code}{driver.CELL - struct.calcsize(code)}x" for code in codes)
        is_early = "griddepcontrol.wait" in compiled.asm["ptx"]  # see `early`
        layout = (driver.EARLY_CONFIG_FORMAT if is_early else driver.CONFIG_FORMAT) + layout
        tiled = [name for name, kind in self.kinds.items() if kind in _MAPPED and is_passed[name]]
        maps = {
            name: (tuple(form["block_size"]), form["swizzle"])
            for name, form in zip(tiled, facts.tensordesc_meta or (), strict=True)
        }
        threads, pick = 32 * facts.num_warps, operator.itemgetter(*passed)
        given = (lambda values: (*driver.EARLY, *pick(values))) if is_early else pick
        return _Variant(function, struct.Struct(layout), given, threads, facts.shared, maps)

    def trace(
        self, tracer: Tracer, start: Any, grid: tuple[int, ...], arguments: dict[str, Any]
    ) -> None:
        """Launch, and add the launch to a trace. What picks the variant becomes a condition."""
        for name, value in arguments.items():
            kind = self.kinds.get(name, "constexpr")
            if kind == "Pointer" and value is not None:
                bool(value.data_ptr() & 15)
            elif kind == "Size" or (kind == "Stride" and value != 1):
                bool(value & 15)
            elif kind in ("constexpr", "Real") and isinstance(value, Symbol):
                arguments[name] = int(value)
        program = tracer.program
        with tracer.suspended():
            variant = start(concrete(grid), **concrete(arguments))
            if variant is None:
                self._write_interpreted(program, grid, arguments)
            else:
                self._write(program, variant, grid, arguments)
        program.launches.append(self.function.fn.__name__)

    def _write(
        self, program: Program, it: _Variant, grid: tuple[int, ...], arguments: dict[str, Any]
    ) -> None:
        values, source = [], program.source
        for name, kind in self.kinds.items():
            value = arguments[name]
            if value is None or kind == "constexpr":
                values += ["0"] * len(_KINDS[kind].cells)
            elif kind == "Tiles":
                shape, (stride, _), _ = program.variable(matrix := value[0]).form
                form = ", ".join(map(source, (shape, stride, matrix.itemsize, *it.maps[name])))
                place = f"{program.device.index}, {program.address(matrix)}"
                values.append(f"{source(driver.tensor_map)}({place}, {form})")
                values += map(source, (*shape, stride, 1))
            elif kind == "Heads":
                shape, strides, _ = program.variable(heads := value[0]).form
                form = ", ".join(map(source, (shape, strides, heads.itemsize, *it.maps[name])))
                place = f"{program.device.index}, {program.address(heads)}"
                values.append(f"(mapped := {source(driver.heads_map)}({place}, {form}))[0]")
                values += *(f"mapped[{i}]" for i in range(1, 5)), *map(source, _UNREAD)
            else:
                is_address = kind in ("Pointer", "Scalars")
                values.append(program.address(value) if is_address else source(value))
        config = map(source, (*(*grid, 1, 1)[:3], it.threads, 1, 1, it.shared_memory))
        passed = map(str, it.passed((*values, "0")))
        driver.write_launch(program, it.function, it.layout, [*config, "stream", *passed])

    def _write_interpreted(
        self, program: Program, grid: tuple[int, ...], arguments: dict[str, Any]
    ) -> None:
        """Pass addresses here too, so that tests on a CPU check a trace's arithmetic."""

        def at_address(tensor: torch.Tensor) -> str:
            form = program.source((tensor.dtype, *program.variable(tensor).form[:2]))
            return f"{program.source(_tensor_at)}({program.address(tensor)}, *{form})"

        values = program.source(arguments, at_address)
        program.write(f"{program.source(self)}.interpret({program.source(grid)}, {values})")

    def interpret(self, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        """Run on CPU tensors, as Triton can under TRITON_INTERPRET=1."""
        values = {name: arguments[name] for name in self.kinds}
        for name, kind in self.kinds.items():
            if kind == "Tiles" and values[name] is not None:
                values[name] = self._descriptor(*values[name])
        self.function[grid](**values)

    def _descriptor(self, matrix: torch.Tensor, *tile: int) -> Any:
        if not isinstance(self.function, GluonJITFunction):
            return TensorDescriptor.from_tensor(matrix, list(tile))
        element = tl.str_to_ty(mangle_type(matrix)[1:], None)
        layout = gl.NVMMASharedLayout.get_default_for(list(tile), element)
        return hopper.TensorDescriptor.from_tensor(matrix, list(tile), layout)


def kernel(function: Any) -> Callable[..., None]:
    """Turn a `triton.jit` function into one that takes its grid first, and launches it."""
    return Kernel(function).launcher()
