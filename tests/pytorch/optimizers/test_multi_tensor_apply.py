import pytest
import torch
from torch.testing import assert_close

from support import DEVICE
from transformer_engine.pytorch import optimizers
from transformer_engine.pytorch.constants import DType
from transformer_engine.pytorch.optimizers import multi_tensor_applier as apply

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def tensors(dtype=torch.float32):
    sizes = (33,), (0,), (4, 6)
    return [
        *(torch.randn(s, device=DEVICE).to(dtype) for s in sizes),
        torch.randn(8, device=DEVICE).to(dtype)[::2],
    ]


def number(value, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


@pytest.fixture
def flag():
    return number(0, torch.int32)


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", [*DTYPES, None])
def test_scale(flag, source, target):
    sources = tensors(source)
    targets = tensors(target) if target else sources
    expected = [(t.float() * 0.3).to(target or source) for t in sources]
    apply(optimizers.multi_tensor_scale, flag, [sources, targets], 0.3)
    assert_close(targets, expected, atol=0, rtol=0)
    assert flag == 0
    sources[2][1, 1] = torch.inf
    expected = (sources[0].float() * 2).to(target or source)
    apply(optimizers.multi_tensor_scale_tensor, flag, [sources, targets], number(2))
    assert flag == 1
    assert torch.equal(targets[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms(flag, dtype):
    values = [1e4 * t for t in tensors(dtype)]
    each = torch.stack([t.double().norm() for t in values]).float()
    total, none = apply(optimizers.multi_tensor_l2norm, flag, [values], False)
    assert_close((total, none), (each.norm()[None], each[:0]))
    results = apply(optimizers.multi_tensor_unscale_l2norm, flag, [values], number(0.5), True)
    assert_close(results, (total / 2, each / 2))
    assert apply(optimizers.multi_tensor_l2norm, flag, [[]])[0] == flag == 0
    values[0][3] = torch.nan
    assert apply(optimizers.multi_tensor_l2norm, flag, [values])[0].isnan() and flag == 1


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("name", ["adam", "adam_capturable", "adam_capturable_master", "adam_fp8"])
def test_first_adam_step_follows_the_sign(either_path, flag, name, skip):
    grads, weights = [t.sign() * 3 for t in tensors()], tensors()
    means, squares = ([torch.zeros_like(t) for t in weights] for _ in "mv")
    expected = [w - (not skip) * 0.1 * (g / 3 + 0.5 * w) for w, g in zip(weights, grads)]
    columns, lr, step, last = [grads, weights, means, squares], 0.1, 1, []
    if "capturable" in name:
        columns[0], lr, step, last = (
            [4 * g for g in grads],
            number(0.1),
            number(1, torch.int32),
            [number(0.25)],
        )
    if "master" in name:
        columns[1:] = [w.half() for w in weights], means, squares, weights
    if "fp8" in name:
        scaling = [[number(value) for _ in weights] for value in (256, 0, 1)]
        data, last = [torch.zeros_like(w, dtype=torch.uint8) for w in weights], [DType.kFloat8E4M3]
        columns[1:] = data, means, squares, weights, *scaling
    function = getattr(optimizers, f"multi_tensor_{name}")
    apply(function, flag.fill_(skip), columns, lr, 0.9, 0.99, 1e-8, step, 1, 1, 0.5, *last)

    assert_close(weights, expected)
    assert_close(means[0], (not skip) * 0.1 * grads[0])
    if "master" in name:
        assert_close(columns[1], [w.half() for w in weights], atol=0, rtol=0)
    if "fp8" in name and skip:
        assert not data[0].any() and scaling[1][0] == 0 and scaling[2][0] == 1
    elif "fp8" in name:
        encoded = (256 * weights[0]).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        assert torch.equal(data[0], encoded)
        assert scaling[1][0] == weights[0].abs().max() and scaling[2][0] == 1 / 256


@pytest.mark.parametrize("skip", [0, 1])
def test_sgd(flag, skip):
    grads, weights, momenta, copies = (
        tensors(torch.float16),
        tensors(),
        tensors(),
        tensors(torch.float16),
    )
    velocity = [0.9 * m + 0.25 * g.float() for m, g in zip(momenta, grads)]
    expected = [w - (not skip) * 0.1 * (v + 0.5 * w) for w, v in zip(weights, velocity)]
    settings = 0.5, 0.9, 0.0, 0.1, False, False, True, 0.25
    apply(
        optimizers.multi_tensor_sgd, flag.fill_(skip), [grads, weights, momenta, copies], *settings
    )
    assert_close(weights, expected)
    assert_close(copies, [w.half() for w in weights])


def test_lists_that_do_not_match(flag):
    for columns in [tensors()], [tensors(), tensors()[1:]], [tensors(), tensors()[::-1]]:
        with pytest.raises(ValueError, match="lists"):
            apply(optimizers.multi_tensor_scale, flag, columns, 1.0)
