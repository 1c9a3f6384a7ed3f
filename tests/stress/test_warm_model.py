"""Whatever a model has been through, its next call gives what a newly built copy's does.

The warm model keeps its chains, plans and launch traces. The copy is built for each call from the
present settings, and has none. To run this for five minutes, on a GPU:

    WARM_MODEL_SECONDS=300 WARM_MODEL_SEED=1 pytest -s tests/stress/test_warm_model.py -k long

`WARM_MODEL_WIDTH` picks the one width. Large ones reach cuBLAS and the Hopper kernels.
"""

import collections
import copy
import functools
import itertools
import os
import time
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.modules import ERROR, emulation_is_expected, under
from support.reference import listed, randomized
from support.steps import state_of
from transformer_engine.engine.runtime import chain, plan
from transformer_engine.kernels.attention import choice
from transformer_engine.kernels.launch.trace.cache import Trace
from transformer_engine.pytorch import ops
from transformer_engine.pytorch.module import chain_cache

pytestmark = [emulation_is_expected, pytest.mark.filterwarnings("ignore:window_size")]
WIDTH = int(os.environ.get("WARM_MODEL_WIDTH", 32 if DEVICE == "cpu" else 128))
HEAD = min(WIDTH // 2, 64)
BOTH = False, True


def _operations(eps=1e-5, p=0.0, accumulate_into_main_grad=False):
    first = ops.Linear(WIDTH, 2 * WIDTH, accumulate_into_main_grad=accumulate_into_main_grad)
    rest = ops.SwiGLU(), ops.Linear(WIDTH, WIDTH), ops.Dropout(p)
    return ops.Sequential(ops.RMSNorm(WIDTH, eps), first, *rest)


_layer = functools.partial(
    te.TransformerLayer, WIDTH, 2 * WIDTH, 2, kv_channels=HEAD, hidden_dropout=0.0,
    attention_dropout=0.0,
)  # fmt: skip
_GEMM = dict(fuse_wgrad_accumulation=BOTH, delay_wgrad_compute=BOTH, return_bias=BOTH)
_NORM = dict(eps=(1e-5, 0.5), zero_centered_gamma=BOTH, return_layernorm_output=BOTH)
_LAYER = dict(
    window_size=(None, (3, 0), (40, 0)), self_attn_mask_type=("causal", "padding_causal"),
    attn_input_format=("sbhd", "bshd", "thd"), rotary_pos_interleaved=BOTH, softcap=(0.0, 2.0),
    hidden_dropout=(0.0, 0.25), attention_dropout=(0.0, 0.25), layernorm_epsilon=(1e-5, 0.5),
)  # fmt: skip
#: Each kind's constructor, and the values that its attributes take.
KINDS = {
    "linear": (
        functools.partial(te.Linear, WIDTH, WIDTH, parameters_split=("a", "b")),
        _GEMM | dict(save_original_input=BOTH),
    ),
    "mlp": (
        functools.partial(te.LayerNormMLP, WIDTH, 2 * WIDTH),
        _GEMM | _NORM | dict(activation=("gelu", "relu")),
    ),
    "experts": (functools.partial(te.GroupedLinear, 3, WIDTH, WIDTH), _GEMM),
    "ops": (_operations, dict(eps=(1e-5, 0.5), p=(0.0, 0.25), accumulate_into_main_grad=BOTH)),
    "layer": (_layer, _LAYER),
    "llama": (
        functools.partial(
            _layer, num_gqa_groups=1, bias=False, normalization="RMSNorm", activation="swiglu",
            qk_norm_type="RMSNorm", fuse_qkv_params=True,
        ),
        _LAYER | dict(qk_norm_before_rope=BOTH, fuse_wgrad_accumulation=BOTH),
    ),
}  # fmt: skip
_OPERATION_WITH = dict(eps=0, accumulate_into_main_grad=1, p=4)
LAYOUTS = {
    "dense": lambda t: t,
    "swapped": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "part of wider rows": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "expanded": lambda t: t[:1].expand(t.shape),
}
MODES = {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
PLACES = [(DEVICE, dtype) for dtype in (torch.bfloat16, torch.float32, torch.float16)]
PLACES += [("cpu", torch.float32)] * (DEVICE != "cpu")
picks = st.integers(0, 63)  # an index into what exists at that step


class Microbatch(NamedTuple):
    length: int
    batch: int
    input_layout: str
    grad_layout: str
    seed: int


def _doubled(module, inputs, result):
    return 2 * result if isinstance(result, torch.Tensor) else (2 * result[0], *result[1:])


HOOKS = {
    "register_forward_hook": _doubled,
    "register_forward_pre_hook": lambda module, inputs: (inputs[0] / 2, *inputs[1:]),
    "register_full_backward_hook": lambda module, dx, dy: (
        None if dx[0] is None else -dx[0],
        *dx[1:],
    ),
}


def _states(model):
    return {n: m._module_state for n, m in model.named_modules() if hasattr(m, "_module_state")}


def machine(kinds, recipes, lengths, counts, deadline=float("inf")):
    """`counts` gets the numbers of compared calls, and of the warm model's replayed passes."""
    layouts = st.sampled_from(["dense", "dense", *LAYOUTS])
    microbatches = st.builds(Microbatch, lengths, st.integers(1, 3), layouts, layouts, picks)

    class WarmModel(RuleBasedStateMachine):
        @initialize(kind=st.sampled_from(kinds), recipe=st.sampled_from(recipes))
        def build(self, kind, recipe):
            self.kind, self.recipe, self.options, self.place = kind, recipe, {}, PLACES[0]
            torch.manual_seed(0)
            self.warm = randomized(KINDS[kind][0]()).to(*self.place)
            self.checkpoint = copy.deepcopy(self.warm.state_dict())
            self.hooks = {}  # the warm model's handles, by module and kind of hook
            self.caches = {}  # the weights that the last copy cached, by module
            self.rotates, self.mixes, self.repeatable = True, False, False
            for length in (16, 8):
                self.call([[Microbatch(length, 2, "dense", "dense", 0)]], "train", None)

        def new_copy(self):
            fresh = KINDS[self.kind][0](**self.options).to(*self.place).train(self.warm.training)
            for new, old in zip(fresh.parameters(), self.warm.parameters(), strict=True):
                new.data.copy_(old.data)
                new.requires_grad = old.requires_grad
            for name, state in _states(self.warm).items():
                module = fresh.get_submodule(name)
                module._module_state = type(state).restored(module, state.saved())
                module._module_state.cache.update(self.caches.get(name, {}))
            for name, register in self.hooks:
                getattr(fresh.get_submodule(name), register)(HOOKS[register])
            return fresh

        def arguments(self, each, first):
            """A call's input and its keywords."""
            device, dtype = self.place
            length = each.length if device == DEVICE else min(each.length, 16)
            layout = self.options.get("attn_input_format", "sbhd")
            rows, named = length * each.batch, dict(is_first_microbatch=first)
            shape = dict(sbhd=(length, each.batch), bshd=(each.batch, length), thd=(rows,))[layout]
            x = LAYOUTS[each.input_layout](torch.randn(*shape, WIDTH, dtype=dtype, device=device))
            cut = each.seed * rows // 64
            if self.kind == "experts":
                named["m_splits"] = [cut // 2, rows - cut, cut - cut // 2]
            elif self.kind in ("layer", "llama"):
                if self.rotates:
                    named["rotary_pos_emb"] = te.RotaryPositionEmbedding(HEAD).to(device)(rows)
                if layout == "thd":
                    bounds = torch.tensor([0, cut, rows], dtype=torch.int32, device=device)
                    named |= dict(cu_seqlens_q=bounds, self_attn_mask_type="padding_causal")
                elif "padding" in self.options.get("self_attn_mask_type", ""):
                    ends = torch.randint(1, length + 1, (each.batch, 1, 1, 1), device=device)
                    named["attention_mask"] = torch.arange(length, device=device) >= ends
            return x, {} if self.kind == "ops" else named

        def step(self, model, batches, mode, first):
            """All forward passes and then all backward ones. Gives outputs, gradients and state."""
            for p in model.parameters():
                p.grad, p.main_grad = None, torch.ones_like(p, dtype=torch.float32)
            inputs, outputs, grads = [], [], []
            for each in batches:
                torch.manual_seed(each.seed)
                x, named = self.arguments(each, first)
                inputs.append(x.detach().requires_grad_(mode == "train"))
                amp = torch.autocast(self.place[0], torch.bfloat16, enabled=self.mixes)
                with MODES[mode](), amp, under(self.recipe):
                    outputs.append(listed(model(inputs[-1], **named)))
            for each, results in zip(batches, outputs) if mode == "train" else ():
                results = [y for y in results if y.dim() > 1]
                dy = [LAYOUTS[each.grad_layout](torch.randn_like(y)) for y in results]
                torch.autograd.backward(results, dy)
            while model._module_state.delayed_wgrads:
                model.backward_dw()
            for tensors in (inputs, list(model.parameters())):
                found = [getattr(t, n, None) for t in tensors for n in ("grad", "main_grad")]
                found = [t.float().flatten() for t in found if t is not None]
                grads += [torch.cat(found)] if found else []
            return outputs, grads, state_of(model) if self.recipe == "delayed" else []

        @rule(
            steps=st.lists(st.lists(microbatches, min_size=1, max_size=2), min_size=1, max_size=4),
            mode=st.sampled_from(["train", "train", *MODES]),
            first=st.sampled_from([None, None, True, False]),
        )
        def call(self, steps, mode, first):
            for batches in steps:
                if time.monotonic() > deadline:
                    return
                fresh = self.new_copy()
                actual = self.step(self.warm, batches, mode, first)
                with mock.patch.object(chain, "graph_of", plan.Graph):
                    expected = self.step(fresh, batches, mode, first)
                assert not _replays(fresh)
                self.compare(actual, expected)
                self.caches = {name: state.cache for name, state in _states(fresh).items()}
                counts.update(calls=1, replays=_replays(self.warm))

        def compare(self, actual, expected):
            has_attention = self.kind in ("layer", "llama")
            if has_attention and self.place[0] == "cuda" and not self.repeatable:
                # The libraries' backward passes add in no fixed order, and FP8 magnifies that.
                for pair in zip(actual[1], expected[1], strict=True):
                    assert relative_error(*pair) < ERROR[self.recipe] / 3
                actual, expected = actual[0], expected[0]
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

        @rule(each=st.lists(microbatches, min_size=3, max_size=3))
        def train(self, each):
            self.call([[one] for one in each], "train", None)

        @rule(recipe=st.sampled_from(recipes), mixes=st.booleans(), rotates=st.booleans())
        def change_context(self, recipe, mixes, rotates):
            self.recipe, self.rotates = recipe, rotates
            self.mixes = mixes and self.place[1] == torch.float32

        @precondition(lambda self: DEVICE == "cuda" and self.kind in ("layer", "llama"))
        @rule(repeatable=st.booleans())
        def choose_attentions_back_ends(self, repeatable):
            self.repeatable = repeatable
            _ask_for_repeatable_attention(repeatable)

        @rule(which=picks, value=picks)
        def set_attribute(self, which, value):
            name, values = _pick(KINDS[self.kind][1].items(), which)
            self.options[name] = _pick(values, value)
            owner = self.warm[_OPERATION_WITH[name]] if self.kind == "ops" else self.warm
            setattr(owner, name, self.options[name])

        @rule(place=st.sampled_from([PLACES[0], *PLACES]))
        def move(self, place):
            self.warm.to(*place)
            if place != self.place:
                self.place, self.caches, self.mixes = place, {}, False

        @rule(which=picks, register=st.sampled_from(list(HOOKS)))
        def toggle_hook(self, which, register):
            name, module = _pick(self.warm.named_modules(), which)
            if (name, register) in self.hooks:
                self.hooks.pop((name, register)).remove()
            else:
                self.hooks[name, register] = getattr(module, register)(HOOKS[register])

        @precondition(lambda self: self.hooks)
        @rule()
        def remove_hooks(self):
            while self.hooks:
                self.hooks.popitem()[1].remove()

        @rule(which=picks, how=st.sampled_from(["update", "new data", "freeze", "eval"]))
        def change_parameter(self, which, how):
            p = _pick(self.warm.parameters(), which)
            if how == "update":
                p.detach().mul_(-0.75)
            elif how == "new data":
                p.data = p.data * 1.25
            elif how == "freeze":
                p.requires_grad = not p.requires_grad
            else:
                self.warm.train(not self.warm.training)

        @rule(assign=st.booleans())
        def load_the_last_checkpoint_and_save_one(self, assign):
            loaded, self.checkpoint = self.checkpoint, copy.deepcopy(self.warm.state_dict())
            loaded = {
                name: t.to(*self.place) if t.is_floating_point() else t
                for name, t in loaded.items()
            }
            self.warm.load_state_dict(loaded, assign=assign)
            assert all(torch.equal(p, loaded[name]) for name, p in self.warm.named_parameters())
            self.caches = {}

        def teardown(self):
            _ask_for_repeatable_attention(False)

    return WarmModel


def _pick(items, index):
    items = list(items)
    return items[index % len(items)]


def _replays(model):
    reports = [report for state in _states(model).values() for report in state.last_call[1]]
    return sum(isinstance(how, Trace) for each in reports for how in (each.forward, each.backward))


def _ask_for_repeatable_attention(repeatable):
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = str(int(not repeatable))
    choice.selection["backend_selection_requires_update"] = True


def run(machine, number, examples, steps):
    """There is no shrinking, as an example also depends on the traces that earlier ones left."""
    options = dict(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    with mock.patch.dict(os.environ), mock.patch.object(chain_cache, "BUILDS_PER_TRY", 1):
        run_state_machine_as_test(
            seed(number)(machine), settings=settings(derandomize=False, **options)
        )


RECIPES = [None, "delayed", "current", "block"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_life(kind):
    counts = collections.Counter()
    run(machine([kind], RECIPES, st.integers(1, 20), counts), 0, examples=3, steps=16)
    assert counts["calls"] > 10


def test_a_short_life_with_launch_traces(triton_path):
    counts = collections.Counter()
    run(machine(["linear"], ["delayed"], st.integers(2, 6), counts), 0, examples=2, steps=8)
    assert counts["replays"] > 2


@pytest.mark.skipif("WARM_MODEL_SECONDS" not in os.environ, reason="set WARM_MODEL_SECONDS")
@pytest.mark.timeout(0)
def test_a_long_life(triton_path):
    deadline = time.monotonic() + float(os.environ["WARM_MODEL_SECONDS"])
    lengths = st.integers(1, 12)
    if DEVICE == "cuda":
        lengths = st.integers(1, 300) | st.sampled_from([16, 128, 192, 256, 1024])
    counts, first = collections.Counter(), 1000 * int(os.environ.get("WARM_MODEL_SEED", 0))
    for number in itertools.count(first):
        kind = _pick(KINDS, number + first // 1000)
        run(machine([kind], RECIPES, lengths, counts, deadline), number, examples=5, steps=40)
        if time.monotonic() > deadline:
            break
    print(f"compared {counts['calls']} steps, with {counts['replays']} replayed passes")
    assert counts["replays"]
