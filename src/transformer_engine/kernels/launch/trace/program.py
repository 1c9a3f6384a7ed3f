"""The Python source of a trace: its variables and lines, and the function that they become.

The tensor in variable `t5` has its address in `t5_at`, and reading that keeps `t5` alive. Sizes are
in variables such as `n3`. One cached function computes them all, so they cost a call one lookup.
"""

import collections
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .... import _torch_private as private
from ..backend import round_up
from .saved import LARGEST_POOLED, POOL_ALIGNMENT, Index, Layout, Pooled, flatten
from .shapes import Form, is_contiguous
from .symbols import NAME, Numbers, Symbol, Symbols, concrete, leaves, map_leaves, value_of

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_SIZES_KEPT = 8  # sets of input shapes whose arithmetic a trace remembers


class Variable(NamedTuple):
    """A tensor in the trace. A view is `offset` bytes into its `root`, which holds the memory."""

    name: str
    form: Form
    root: str
    anchor: str  # the variable of the same dtype that a view is made from
    offset: int = 0
    shift: int = 0  # in elements, from the anchor
    is_tracked: bool = False  # autograd knows it as a view


class _Line(NamedTuple):
    text: str
    reads: frozenset[str]
    writes: frozenset[str]
    optional: bool  # it has no effect but to define what it writes


class _Pool:
    """Where each of its members lies in the allocation called `name`."""

    def __init__(self, name: str, program: "Program") -> None:
        self.name, self.program = name, program
        self.size: Any = 0
        self.offsets: dict[str, int] = {}

    def admits(self, root: str) -> bool:
        """Make room for an allocation, if it is small enough."""
        size = self.program.sizes.get(root)
        is_small = size is not None and value_of(size) <= LARGEST_POOLED
        # The second comparison is a condition of the trace. A large tensor may shrink freely.
        if root not in self.offsets and is_small and size is not None and size <= LARGEST_POOLED:
            self.offsets[root], end = self.size, self.size + round_up(size, POOL_ALIGNMENT)
            self.size = (
                self.program.symbols.new(end.text, end.value) if type(end) is Symbol else end
            )
        return root in self.offsets

    def lines(self) -> list[str]:
        program = self.program
        return [
            f"{self.name} = {program.allocation(Form((self.size,), (1,)), torch.uint8)}",
            f"at = {self.name}.data_ptr()",
            *(f"{root}_at = at + {program.source(at)}" for root, at in self.offsets.items()),
        ]


class Program:
    """A trace that is being written."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.symbols = Symbols()
        self.scope: dict[str, Any] = {}
        self.counter = itertools.count()
        self.variables: dict[int, tuple[weakref.ref[Tensor], Variable]] = {}
        self.objects: dict[int, tuple[Any, str]] = {}  # such as process groups, by identity
        self.inputs: set[str] = set()
        self.entry: list[str] = []  # unpacks the inputs, and returns None if they do not suit
        self.guards: list[str] = []
        self.late_guards: dict[Any, str] = {}  # those that the traced code asked for
        self.measures: dict[str, Any] = {}  # what the sizes follow from, with the traced values
        self.preamble: list[str] = []
        self.aliases: list[str] = []  # inputs' second names, which must not keep them alive
        self.lines: list[_Line] = []
        self.reads: set[str] = set()  # by the line that is being written
        self.sizes: dict[str, int] = {}  # of each allocation, in bytes
        self.misalignments: dict[str, int] = {}  # of each root's address, from a multiple of 16
        self.holds: dict[str, frozenset[str]] = {}  # what a table of addresses keeps alive
        self.launches: list[str] = []
        self.notes: dict[str, None] = {}

    # Variables

    def new_name(self) -> str:
        return f"t{next(self.counter)}"

    def find(self, tensor: Tensor) -> Variable | None:
        reference, variable = self.variables.get(id(tensor), (None, None))
        return variable if reference is not None and reference() is tensor else None

    def variable(self, tensor: Tensor) -> Variable:
        if (variable := self.find(tensor)) is None:
            self.symbols.fail("a step reads a tensor that is not one of its inputs")
            return self.own(tensor, Form(tuple(tensor.shape), tensor.stride()))
        return variable

    def add(self, tensor: Tensor, variable: Variable) -> Variable:
        self.variables[id(tensor)] = weakref.ref(tensor), variable
        return variable

    def own(self, tensor: Tensor, form: Form, name: str | None = None) -> Variable:
        """A variable for a tensor that is no view of another in the trace."""
        name = name or self.new_name()
        self.misalignments[name] = tensor.data_ptr() & 15
        return self.add(tensor, Variable(name, form, name, name))

    # Expressions

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def source(self, value: Any, of_tensor: Callable[[Tensor], str] | None = None) -> str:
        """An expression for a tensor, a size, a constant, or containers of them."""
        kind = type(value)
        if value is None or kind in (bool, int):
            return repr(value)
        if kind is Symbol:
            is_own = value.symbols is self.symbols
            return self.symbols.define(value.text) if is_own else repr(value.value)
        if id(value) in self.objects:
            self.reads.add(name := self.objects[id(value)][1])
            return name
        if isinstance(value, Tensor):
            if of_tensor is not None:
                return of_tensor(value)
            self.reads.add(name := self.variable(value).name)
            return name
        if kind is dict:
            items = "".join(f"{k!r}: {self.source(v, of_tensor)}, " for k, v in value.items())
            return f"{{{items}}}"
        if kind is slice:
            return self.call(slice, *leaves(value))
        if not isinstance(value, tuple | list) or (kind is not list and not value):
            return self.constant(value)
        items = "".join(f"{self.source(item, of_tensor)}, " for item in value)
        if kind is list:
            return f"[{items}]"
        text = f"({items})"
        if kind is not tuple and kind is not torch.Size:
            text = f"{self.constant(tuple.__new__)}({self.constant(kind)}, {text})"
        kinds = set(map(type, value))
        return self.symbols.define(text) if Symbol in kinds and kinds <= {int, Symbol} else text

    def call(self, function: Any, *args: Any, **kwargs: Any) -> str:
        arguments = [*map(self.source, args), *(f"{k}={self.source(v)}" for k, v in kwargs.items())]
        return f"{self.constant(function)}({', '.join(arguments)})"

    def address(self, tensor: Tensor) -> str:
        variable = self.variable(tensor)
        self.reads.update([at := f"{variable.root}_at"], self.holds.get(variable.root, ()))
        offset = self.source(variable.offset)
        return at if offset == "0" else f"{at} + {offset}"

    def allocation(self, form: Form, dtype: torch.dtype) -> str:
        if self.device.type == "cuda":
            return self.call(private.empty_strided_cuda, *form[:2], dtype)
        return self.call(torch.empty_strided, *form[:2], dtype=dtype, device=self.device)

    def write(self, text: str, writes: Iterable[str] = (), optional: bool = False) -> None:
        self.lines.append(_Line(text, frozenset(self.reads), frozenset(writes), optional))
        self.reads = set()

    # The function

    def _needed(self, needed: set[str]) -> set[str]:
        """The variables that the launches, the operators and `needed` depend on."""
        for line in reversed(self.lines):
            if not line.optional or line.writes & needed:
                needed = needed | line.reads
        return needed

    def _traced(self, tree: Any) -> list[Tensor]:
        return [leaf for leaf in leaves(tree) if type(leaf) in PLAIN_TENSORS]

    def _pool_saved(
        self, saved: Any, result: Any, pool: _Pool
    ) -> tuple[list[Tensor], Any, Numbers]:
        """Move to `pool` the saved tensors that only kernels touch. Returns the others, as
        `flatten` does, and the numbers that the placeholders refer to."""
        needed = self._needed({self.variable(each).name for each in self._traced(result)})
        numbers: dict[str, Symbol] = {}

        def numbered(number: Any) -> Any:
            if type(number) is not Symbol:
                return number
            numbers.setdefault(number.text, number)
            return Index(list(numbers).index(number.text))

        def placed(leaf: Any) -> Any:
            if type(leaf) not in PLAIN_TENSORS:
                return leaf
            _, form, root, _, offset, *_ = self.variable(leaf)
            if root in needed or not pool.admits(root):
                return leaf
            start = (pool.offsets[root] + offset) // leaf.itemsize
            return Pooled(leaf.dtype, map_leaves(numbered, (form.shape, form.stride, start)))

        return *flatten(map_leaves(placed, saved)), Numbers(numbers.values())

    def _escaping(self, shared: set[str], tensor: Tensor) -> str:
        """A result. A view of a `shared` root must have its version, so that writes are noticed."""
        name, form, root, anchor, _, shift, is_tracked = self.variable(tensor)
        if is_tracked and root in shared:
            name, step = self.new_name(), self.source(shift)
            start = "None" if step == "0" else f"{anchor}.storage_offset() + {step}"
            self.reads.add(anchor)
            view = f"as_strided({self.source(form.shape)}, {self.source(form.stride)}, {start})"
            self.write(f"{name} = {anchor}.{view}", [name])
        if root not in self.inputs:
            for attribute, value in vars(tensor).items():
                self.reads.add(name)
                self.write(f"{name}.{attribute} = {self.source(value)}")
        return name

    def _allocate_as_returned(self, tensor: Tensor, returned: set[str]) -> None:
        """Spare a replay this view, if it is all of an allocation that only kernels touch."""
        name, form, root, anchor, *_ = self.variable(tensor)
        if name == root or anchor != root or root not in self.sizes:
            return
        rest = self.sizes[root] - math.prod(form.shape) * tensor.itemsize
        if type(rest) is Symbol or rest or root in self._needed(returned - {name}):
            return
        if is_contiguous(form):
            texts = {root: self.allocation(form, tensor.dtype), name: root}
            for at, line in enumerate(self.lines):
                for each in line.writes & texts.keys():
                    self.lines[at] = line._replace(text=f"{each} = {texts[each]}")

    def _body(self, needed: set[str], pooled: set[str]) -> list[str]:
        """The lines that matter, freeing each tensor after its last use."""
        body: list[str] = []
        for text, reads, writes, optional in reversed(self.lines):
            if optional and (writes <= pooled or not writes & needed):
                continue
            alive = {name.removesuffix("_at") for name in reads} - pooled
            if done := (alive | writes) - needed:
                body.append(f"del {', '.join(sorted(done))}")
            body += [f"{n}_at = {n}.data_ptr()" for n in writes if f"{n}_at" in needed]
            body.append(text)
            needed |= alive | reads
        return body[::-1]

    def finish(
        self, result: Any, saved: Any, pools: bool, layout_of: Callable[[Any], Layout]
    ) -> tuple[Callable[..., Any], list[Tensor], Layout, Numbers]:
        """The function that replays the trace, and what it would have saved in this call.

        With `pools`, the small tensors among those are in one allocation.
        """
        lasting, passing = _Pool("lasting", self), _Pool("passing", self)
        tensors, records, numbers = (
            self._pool_saved(saved, result, lasting) if pools else (*flatten(saved), Numbers())
        )
        layout = layout_of(records)
        escaping = {id(each): each for each in self._traced((result, tensors))}
        roots = collections.Counter(self.variable(each).root for each in escaping.values())
        # With `pools` there is no hook, so nothing can write to memory that is only saved.
        exposed = {self.variable(each).root for each in self._traced(result)} if pools else roots
        shared = self.inputs | {root for root in exposed if roots[root] > 1}
        names = {key: self._escaping(shared, each) for key, each in escaping.items()}
        shown, kept = (self.source(each, lambda t: names[id(t)]) for each in (result, tensors))
        kept += " + [lasting]" * bool(lasting.offsets)
        returned = set(names.values()) | self.reads
        for each in escaping.values():
            self._allocate_as_returned(each, returned)

        needed = self._needed(returned)
        for name in self.sizes:
            if f"{name}_at" in needed and name not in needed and name not in lasting.offsets:
                passing.admits(name)
        body = [
            *self.preamble,
            *(line for pool in (lasting, passing) if pool.offsets for line in pool.lines()),
            *self._body(returned, {*lasting.offsets, *passing.offsets}),
            f"return {shown}, {kept}, {self.constant(layout)}, {self.source(numbers)}",
        ]
        numbers = concrete(numbers)
        if lasting.offsets:
            size = value_of(lasting.size)
            tensors.append(torch.empty(size, dtype=torch.uint8, device=self.device))
            for target, source in zip(leaves(layout.restore(tensors, numbers)), leaves(saved)):
                if isinstance(target, Tensor) and target is not source:
                    target.copy_(source)
        return self._compiled(body), tensors, layout, numbers

    def _compiled(self, body: list[str]) -> Callable[..., Any]:
        sizes = sorted(set(NAME.findall("\n".join(body))))
        parameters = ", ".join(f"m{i}" for i in range(len(self.measures)))
        measure = self._function("sizes", parameters, self.symbols.lines(sizes))
        cached = self.constant(functools.lru_cache(maxsize=_SIZES_KEPT)(measure))
        traced, given = self.constant(measure(*self.measures.values())), ", ".join(self.measures)
        start = [
            *self.entry,
            f"if not ({' and '.join([*self.guards, *self.late_guards.values()])}): return",
            f"if (sizes := {traced} if as_traced else {cached}({given})) is None: return",
            f"[{', '.join(sizes)}] = sizes",
            "varying.clear()",
            *(f"del {name}" for name in self.aliases),
        ]
        return self._function("replay", "varying, fixed", start + body)

    def _function(self, name: str, parameters: str, lines: list[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({parameters}):", *lines])
        exec(compile(text, "<launch trace>", "exec"), self.scope)
        return self.scope.pop(name)
