"""Compiled modules make one graph, and have eager mode's gradients and scales."""

import contextlib
import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as graphs_of

import transformer_engine.pytorch as te
from support import DEVICE
from support.modules import build
from support.steps import RECIPES, assert_same, batch, state_of
from transformer_engine.common.recipe import DelayedScaling

pytestmark = pytest.mark.filterwarnings("ignore:This recipe has no native GEMM")

BF16 = dict(params_dtype=torch.bfloat16)
MODULES = {
    "Linear": lambda **kw: te.Linear(64, 48, **BF16, **kw),
    "LayerNormLinear": lambda **kw: te.LayerNormLinear(
        64, 96, parameters_split=("q", "k"), return_layernorm_output=True, **BF16, **kw
    ),
    "LayerNormMLP": lambda **kw: te.LayerNormMLP(64, 128, activation="swiglu", **BF16, **kw),
    "GroupedLinear": lambda **kw: te.GroupedLinear(3, 64, 32, **BF16, **kw),
    "LayerNorm": lambda: te.LayerNorm(64, **BF16),
    "RMSNorm": lambda: te.RMSNorm(64, **BF16),
    "TransformerLayer": lambda **kw: te.TransformerLayer(
        64, 128, 2, hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True, **BF16, **kw
    ),
}
WITH_GEMMS = ["Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "TransformerLayer"]
REGIONS = {name: lambda r=recipe: te.autocast(recipe=r()) for name, recipe in RECIPES.items()}
REGIONS |= {"bf16": contextlib.nullcontext, "calibrating": lambda: te.autocast(False, True)}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def call(module, x, splits=(9, 0), **options):
    if isinstance(module, te.GroupedLinear):
        return module(x, [*splits, x.numel() // 64 - sum(splits)], **options)
    return module(x, **options)


def check(model, function=call, region=REGIONS["delayed"], steps=({}, {}), **compiling):
    """Run `function(model, x, **step)` both ways, and return how many graphs that took."""
    around = compiling.pop("around", lambda f: f)
    compiled = torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **compiling})
    results = []
    for each in (function, around(compiled)):
        twin, seen = copy.deepcopy(model), []
        for parameter in twin.parameters():
            parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
        torch.manual_seed(1)
        for i, step in enumerate(map(dict, steps)):
            x = batch(step.pop("length", 16), 2, 64, scale=1 + i)
            x.requires_grad_(step.pop("requires_grad", True))
            with region():
                outputs = each(twin, x, **step)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            if outputs[0].requires_grad:
                sum(y.float().square().sum() for y in outputs).backward()
            for module in twin.modules():
                if getattr(module, "delay_wgrad_compute", False):
                    module.backward_dw()
            seen += [*outputs, x.grad, *state_of(twin)]
            twin.zero_grad()
        results.append(seen)
    assert_same(*results)
    return len(graphs_of(function))


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("name", WITH_GEMMS)
def test_every_module_and_recipe(name, region):
    assert check(MODULES[name](), region=region) == 1


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_norms(name):
    assert check(MODULES[name]()) == 1


@pytest.mark.parametrize(
    ("name", "region", "dynamic"),
    [
        *[("LayerNormMLP", region, True) for region in ("delayed", "block", "mxfp8", "nvfp4")],
        *[("GroupedLinear", region, None) for region in ("block", "mxfp8")],
        ("TransformerLayer", "current", None),
        ("TransformerLayer", "bf16", True),
    ],
)
def test_a_changing_length(name, region, dynamic):
    steps = [dict(length=length) for length in (72, 80, 67, 128, 131)]
    graphs = check(MODULES[name](), region=REGIONS[region], steps=steps, dynamic=dynamic)
    assert graphs == (1 if dynamic else 2)


@pytest.mark.parametrize("region", ["delayed", "block", "nvfp4", "bf16"])
def test_changing_splits(region):
    steps = [dict(splits=splits) for splits in [(3, 5), (7, 9), (0, 32), (1, 0), (4, 4), (0, 0)]]
    assert check(MODULES["GroupedLinear"](), region=REGIONS[region], steps=steps) == 2


@pytest.mark.parametrize("option", ["fuse_wgrad_accumulation", "delay_wgrad_compute"])
@pytest.mark.parametrize("name", ["LayerNormLinear", "LayerNormMLP", "GroupedLinear"])
def test_microbatches(name, option):
    steps = [dict(is_first_microbatch=first) for first in (True, False, False, True)]
    assert check(MODULES[name](**{option: True}), steps=steps) == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_backward_pass_whose_only_result_is_main_grad(backend):
    module = MODULES["Linear"](bias=False, fuse_wgrad_accumulation=True)
    check(module, steps=[dict(requires_grad=False)] * 2, backend=backend)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("region", ["delayed", "calibrating"])
def test_without_gradients(mode, region):
    with mode():
        assert check(MODULES["TransformerLayer"](), region=REGIONS[region]) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_under_torch_autocast(inside):
    def function(module, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return module(x.float())

    @contextlib.contextmanager
    def region():
        with torch.autocast(DEVICE, torch.bfloat16), te.autocast():
            yield

    module = te.LayerNormMLP(64, 128)
    assert (check(module, function) if inside else check(module, region=region)) == 1


def test_equal_modules_share_their_code():
    layers = [MODULES["TransformerLayer"]() for _ in range(3)]
    twins, x = copy.deepcopy(layers), batch(16, 2, 64)
    for layer in layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for stack in (layers, twins):
        with te.autocast():
            y = torch.nn.Sequential(*stack)(x)
        y.sum().backward()
    assert len(graphs_of(te.TransformerLayer.forward)) == 1
    assert_same(*([state_of(layer) for layer in stack] for stack in (layers, twins)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("checkpoint", [te.checkpoint, torch.utils.checkpoint.checkpoint])
class TestCheckpoints:
    steps = tuple(dict(is_first_microbatch=first) for first in (True, False, False))

    def test_inside(self, checkpoint, reentrant):
        def function(module, x, **options):
            if not torch.compiler.is_compiling():
                return module(module(x, **options), **options)
            twice = lambda x: module(module(x, **options), **options)  # noqa: E731
            return checkpoint(twice, x, use_reentrant=reentrant)

        assert check(MODULES["LayerNormMLP"](), function, steps=self.steps) == 2
        check(build("ops", 64), function)

    def test_around(self, checkpoint, reentrant):
        def around(f):
            return lambda module, x, **options: checkpoint(
                functools.partial(f, module, **options), x, use_reentrant=reentrant
            )

        check(MODULES["LayerNormMLP"](), steps=self.steps, around=around)
        check(build("ops", 64), around=around)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_autocast_inside(recipe):
    def function(module, x):
        with te.autocast(recipe=recipe()):
            x = module(x)
            with te.autocast(enabled=False):
                x = module(x)
        with te.autocast(recipe=DelayedScaling(amax_history_len=1024)):
            return module(x)

    check(MODULES["LayerNormMLP"](), function, contextlib.nullcontext, [{}] * 3, fullgraph=False)


ON_INDUCTOR = [
    ("LayerNormLinear", "delayed"),
    ("GroupedLinear", "block"),
    ("LayerNormMLP", "nvfp4"),
]
if DEVICE == "cuda":
    ON_INDUCTOR += [("TransformerLayer", region) for region in ("delayed", "current", "bf16")]


@pytest.mark.parametrize(("name", "region"), ON_INDUCTOR)
def test_the_default_back_end(name, region):
    steps = [dict(length=length) for length in (24, 40, 131)]
    assert check(MODULES[name](), region=REGIONS[region], steps=steps, backend="inductor") == 2


CACHED = """
import torch, transformer_engine.pytorch as te
from torch._dynamo.utils import counters
torch.manual_seed(0)
module = te.LayerNormMLP(32, 64)
x = torch.randn(16, 32, device=module.fc1_weight.device, requires_grad=True)
with te.autocast():
    y = torch.compile(module, fullgraph=True)(x)
y.backward(y.detach())
print(counters["aot_autograd"]["autograd_cache_hit"], x.grad.double().square().sum().item())
"""


def test_a_warm_cache_in_a_new_process(tmp_path):
    env = os.environ | dict(TORCHINDUCTOR_CACHE_DIR=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", CACHED], env=env).split() for _ in range(2)
    )
    assert (cold[0], warm[0]) == (b"0", b"1")
    assert cold[1] == warm[1]
