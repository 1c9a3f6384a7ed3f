"""The optimizers need only a quantized tensor's `dequantize` and `copy_`."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from support import DEVICE
from transformer_engine.pytorch.optimizers import FusedAdam, FusedSGD


class Sixteenths(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape):
        codes = torch.full(shape, 16, dtype=torch.int8, device=DEVICE)
        self = cls._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16, device=codes.device)
        self.codes = codes
        return self

    def dequantize(self, *, dtype=None):
        return (self.codes / 16).to(dtype or self.dtype)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].codes.copy_((16 * args[1]).round())
            return args[0]
        assert not function._schema.is_mutable
        return function(*tree_map_only(cls, cls.dequantize, args), **kwargs or {})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda p: FusedAdam(p, 0.02, master_weights=True, store_param_remainders=True), 15),
        (lambda p: FusedAdam(p, 0.02, master_weights=True, exp_avg_dtype=torch.uint8), 15),
        (lambda p: FusedAdam(p, 0.125), 10),
        (lambda p: FusedSGD(p, 0.25, momentum=0.5), -1),  # 16 - 4 - 6 - 7
    ],
)
def test_steps_are_encoded_in_place(either_path, build, expected):
    param, plain = Sixteenths((2, 3)), torch.ones(5, dtype=torch.bfloat16, device=DEVICE)
    optimizer = build([param, plain])
    for p in param, plain:
        p.grad = torch.ones(p.shape, dtype=p.dtype, device=DEVICE)
    for _ in range(3):
        optimizer.step()
    assert_close(param.codes, torch.full_like(param.codes, expected))
    assert_close(plain, torch.full_like(plain, expected / 16), atol=1 / 32, rtol=0)
