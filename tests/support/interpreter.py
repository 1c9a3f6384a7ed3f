"""Changes to Triton's interpreter, which make it right for our kernels, and quick."""

import dataclasses
import functools
import inspect

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def _mend():
    """The interpreter rounds FP8 and bf16 wrongly, and multiplies bf16 bits as integers.

    It also spreads a scalar comparison as integers, which Triton 3.9 then refuses as a mask.
    """
    dtypes = {
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e5: torch.float8_e5m2,
        tl.bfloat16: torch.bfloat16,
        tl.float16: torch.float16,
        tl.float32: torch.float32,
    }
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}

    def convert(data, source, target, rounding=None):
        source, target = dtypes[source], dtypes[target]
        values = torch.from_numpy(np.array(data)).view(source).float()
        if target.itemsize == 1:
            values = values.clamp(-torch.finfo(target).max, torch.finfo(target).max)
        return values.to(target).view(bits[target.itemsize]).numpy()

    def dot(self, a, b, d, *_):
        a, b = (convert(t.data, t.dtype.scalar, tl.float32).view(np.float32) for t in (a, b))
        return interpreter.TensorHandle(a @ b + d.data, d.dtype.scalar)

    def splat(self, kind, value, original=interpreter.InterpreterBuilder.create_splat):
        if value.data.dtype == bool:
            value = interpreter.TensorHandle(value.data, tl.int1)
        return original(self, kind, value)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_splat = splat
    interpreter.InterpreterBuilder.create_dot = dot


def _patch_the_language_less():
    """It searches the whole language for builtins in each launch, and in each call inside one."""
    functions, patched = interpreter.InterpretedFunction, set()

    def launch(self, *args, original=functions.run, **kwargs):
        patched.clear()
        return original(self, *args, **kwargs)

    def call(self, *args, original=functions.__call__, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return original(self, *args, **kwargs)

    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch_builtins(owner, *args):
        for name in builtins_of(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *args)

    functions.run, functions.__call__ = launch, call
    interpreter._patch_builtin = patch_builtins


def _remember_types():
    """It builds and checks the type and shape of each value anew, in half of its time."""
    blocks, tensors, numpy_types = {}, {}, {}

    def new_block(self, element_ty, shape, original=tl.block_type.__init__):
        if (key := (element_ty.name, repr([*shape]))) not in blocks:
            original(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def new_tensor(self, handle, type, original=tl.tensor.__init__):
        if type.name not in tensors:
            original(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(kind, original=interpreter._get_np_dtype):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = original(kind)
        return numpy_types[kind.name]

    def broadcast(self, a, b, original=TritonSemantic.broadcast_impl_value):
        if a.type.is_block() and b.type.is_block() and [*a.type.shape] == [*b.type.shape]:
            return a, b
        return original(self, a, b)

    tl.block_type.__init__, tl.tensor.__init__ = new_block, new_tensor
    interpreter._get_np_dtype = numpy_type
    TritonSemantic.broadcast_impl_value = broadcast


def _reduce(self, inputs, original=interpreter.ReduceOps.generic_reduce):
    """It would take the exclusive or, which `tl.sort` is made of, one element at a time."""
    if self.combine_fn is not tl.standard._xor_combine:
        return original(self, inputs)
    values = np.bitwise_xor.reduce(inputs[0].handle.data, self.axis, keepdims=self.keep_dims)
    return [self.to_tensor(values, inputs[0].dtype)]


@functools.cache
def prepare():
    _mend()
    _patch_the_language_less()
    _remember_types()
    interpreter.ReduceOps.generic_reduce = _reduce
    # It computes whether each integer overflows, but reads the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
