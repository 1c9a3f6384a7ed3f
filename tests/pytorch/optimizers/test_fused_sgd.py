import pytest
import torch
from torch.testing import assert_close

from support import DEVICE
from transformer_engine.pytorch.optimizers import FusedSGD


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, dict(momentum=0.9, dampening=0.3), dict(momentum=0.9, nesterov=True)]
)
def test_matches_pytorch(options, dtype):
    start = [torch.randn(shape, device=DEVICE).to(dtype) for shape in [(7, 3), (40,), (0,)]]
    params, expected = [start[0].T.clone(), *start[1:]], [start[0].T.double()]
    expected += [p.double() for p in start[1:]]
    settings = dict(lr=0.1, weight_decay=0.1, **options)
    optimizers = FusedSGD(params, **settings), torch.optim.SGD(expected, **settings)
    for step in range(3):
        for param, twin in list(zip(params, expected))[: step + 1]:  # they join one by one
            param.grad = torch.randn_like(param)
            twin.grad = param.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    tolerance = 4 * torch.finfo(dtype).eps
    assert_close(params, expected, check_dtype=False, atol=tolerance, rtol=tolerance)


def test_decay_after_momentum():
    param = torch.full((2,), 2.0, device=DEVICE)
    param.grad = torch.ones_like(param)
    optimizer = FusedSGD([param], 0.1, momentum=0.9, weight_decay=0.5, wd_after_momentum=True)
    optimizer.step()
    assert_close(param, torch.full_like(param, 1.8))
    assert_close(optimizer.state[param]["momentum_buffer"], param.grad)


@pytest.mark.parametrize(
    ("options", "name"),
    [({}, "lr"), (dict(lr=1, nesterov=True), "nesterov"), (dict(lr=1, momentum=-1), "momentum")],
)
def test_bad_options(options, name):
    with pytest.raises(ValueError, match=name):
        FusedSGD([torch.ones(1)], **options)
