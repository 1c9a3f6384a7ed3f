import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from support import DEVICE
from transformer_engine.common import recipe
from transformer_engine.pytorch.module.fp8_padding import Fp8Padding
from transformer_engine.pytorch.module.fp8_unpadding import Fp8Unpadding
from transformer_engine.pytorch.quantization import autocast


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 9))
@example([0, 0], 4)
def test_each_is_the_others_inverse_and_gradient(either_path, splits, multiple):
    pad, unpad = Fp8Padding(len(splits), multiple), Fp8Unpadding(len(splits), multiple)
    x = torch.randn(3, sum(splits), device=DEVICE).T.requires_grad_()
    chunks = [F.pad(chunk, (0, 0, 0, -len(chunk) % multiple)) for chunk in x.split(splits)]
    padded, sizes = pad(x, splits)
    assert sizes == [len(chunk) for chunk in chunks]
    assert torch.equal(padded, torch.cat(chunks))
    assert torch.equal(unpad(padded, torch.tensor(splits)), x)
    y = torch.randn_like(padded, requires_grad=True)
    assert torch.equal(torch.autograd.grad(padded, x, y)[0], unpad(y, splits))
    assert torch.equal(torch.autograd.grad(unpad(y, splits), y, x)[0], padded)


def test_the_active_recipe_sets_the_multiple():
    pad, x = Fp8Padding(1), torch.ones(3, 2, device=DEVICE)
    for name, rows in ("MXFP8BlockScaling", 32), ("DelayedScaling", 16), ("NVFP4BlockScaling", 32):
        with autocast(recipe=getattr(recipe, name)()):
            assert pad(x, [3])[1] == [rows]


def test_compiles_whole():
    pad, unpad = Fp8Padding(2), Fp8Unpadding(2)

    def double(x):
        return unpad(2 * pad(x, [3, 17])[0], [3, 17])

    x = torch.randn(20, 4, device=DEVICE, requires_grad=True)
    y = torch.compile(double, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, 2 * x)
    assert torch.equal(torch.autograd.grad(y, x, x)[0], y)


@pytest.mark.parametrize("splits", [[4], [5, -1], [2, 3]])
@pytest.mark.parametrize("kind", [Fp8Padding, Fp8Unpadding])
def test_bad_splits(kind, splits):
    with pytest.raises(ValueError, match="m_splits"):
        kind(2)(torch.ones(4, 2), splits)


def test_splits_must_be_whole_numbers():
    pad, x = Fp8Padding(2, 4), torch.ones(4, 2)
    y, splits = pad(x, torch.tensor([1.0, 3.0]))
    assert (len(y), splits, {type(n) for n in splits}) == (8, [4, 4], {int})
    for bad in [1.5, 2.5], torch.tensor([[1, 3]]), 4:
        with pytest.raises(TypeError, match="m_splits"):
            pad(x, bad)
    with pytest.raises(TypeError, match="align_size"):
        Fp8Padding(2, 2.5)
