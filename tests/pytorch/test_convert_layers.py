"""Which linear layers `te.convert` takes: in blocks, in PyTorch's encoder, and of subclasses."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.steps import assert_same
from transformer_engine.common.recipe import Float8CurrentScaling


def convert(model):
    return te.convert(model.to(DEVICE), recipe=Float8CurrentScaling(), report=None)


@pytest.mark.parametrize(
    ("kind", "last", "width", "is_head"),
    [("MLP", "fc2", 8, False), ("Net", "down_proj", 8, False), ("MLP", "fc2", 3, True),
     ("Net", "fc2", 8, True)],
)  # fmt: skip
def test_the_last_layer_of_a_block_is_no_head(kind, last, width, is_head):
    model = type(kind, (nn.ModuleDict,), {})({"fc1": nn.Linear(8, 16), last: nn.Linear(16, width)})
    assert isinstance(convert(model)[last], te.Linear) != is_head


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_stacked", [False, True])
def test_pytorchs_encoder_calls_its_layers_in_inference(is_stacked):
    plain = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    plain = (nn.TransformerEncoder(plain, 2) if is_stacked else plain).to(DEVICE).eval()
    model = convert(copy.deepcopy(plain))
    x = torch.randn(2, 8, 32, device=DEVICE)
    padding = (torch.arange(8) >= torch.tensor([[8], [5]])).to(DEVICE)
    with torch.no_grad():
        actual, expected = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, plain))
    layers = [m for name, m in model.named_modules() if name.endswith(("linear1", "linear2"))]
    assert len(layers) == 2 + 2 * is_stacked and all(layer.fp8 for layer in layers)
    assert 1e-3 < relative_error(actual, expected) < 0.1


class OwnStart(nn.Linear):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.3)


class Matmul(nn.Linear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Super(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class Functional(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, bias=self.bias)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [OwnStart, Matmul, Super, Functional])
def test_a_subclass_that_is_a_linear_layer_is_converted(kind, bias):
    plain, x = kind(32, 16, bias).to(DEVICE), torch.rand(4, 32, device=DEVICE)
    layer = convert(copy.deepcopy(plain))  # with equal weights, inputs of both signs would cancel
    assert isinstance(layer, kind) and isinstance(layer, te.Linear)
    assert 1e-3 < relative_error(layer(x), plain(x)) < 0.1
    assert_same(copy.deepcopy(layer)(x), layer(x))
    for each in (plain, layer):
        torch.manual_seed(1)
        each.reset_parameters()
    assert_same(layer.weight, plain.weight)


def test_a_converted_subclass_pickles():
    with pytest.MonkeyPatch.context() as patch:  # pickle cannot import a test's file
        patch.setattr(Matmul, "__module__", "support")
        patch.setattr("support.Matmul", Matmul, raising=False)
        layer = te.convert(Matmul(8, 8), report=None)
        assert type(pickle.loads(pickle.dumps(layer))) is type(layer)


OTHERS = {
    "scaled": dict(forward=lambda self, x: 2 * nn.Linear.forward(self, x)),
    "clamped": dict(forward=lambda self, x: nn.Linear.forward(self, x).clamp(max=1e4)),
    "training": dict(forward=lambda self, x: nn.Linear.forward(self, -x if self.training else x)),
    "optional": dict(forward=lambda s, x: nn.Linear.forward(s, -x if hasattr(s, "flip") else x)),
    "unbiased": dict(forward=lambda self, x: x @ self.weight.T),
    "transposed": dict(forward=lambda self, x: x @ self.weight + self.bias),
    "residual": dict(forward=lambda self, x: nn.Linear.forward(self, x) + x),
    "pair": dict(forward=lambda self, x: (nn.Linear.forward(self, x), None)),
    "argument": dict(forward=lambda self, x, mask=None: nn.Linear.forward(self, x)),
    "stateful": dict(get_extra_state=lambda self: 1),
    "clashing": dict(return_bias=True),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_subclass_is_left(name):
    kind = type("Other", (nn.Linear,), OTHERS[name])
    with pytest.raises(ValueError, match="the subclass Other may work in another way"):
        te.convert(kind(8, 8).eval())
