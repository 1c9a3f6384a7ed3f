"""Without gradients, an unchanged weight is not cast again, and a changed one always is."""

import contextlib
import copy
import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from support import DEVICE, families, simulate
from support.modules import build, data, emulation_is_expected, step, under
from support.steps import RECIPES, assert_same, state_of
from transformer_engine.engine.linear import kept, writes
from transformer_engine.kernels.cast import cast

pytestmark = emulation_is_expected
INPUT = data()[0]


def infer(module, recipe="current", mode=torch.no_grad):
    with mode(), under(recipe):
        return module(INPUT)


def casting_anew():
    return mock.patch.object(kept, "is_inference", return_value=False)


@contextlib.contextmanager
def casts(count):
    """Just this many weights are cast to be kept."""
    with mock.patch.object(cast, "lasting", wraps=cast.lasting) as spy:
        yield
    assert spy.call_count == count


def warm(kind="linear", recipe="current", **options):
    module = build(kind, **options)
    with casts(1):
        for _ in range(3):
            infer(module, recipe)
    return module


def assert_follows(module, write, recipe="current"):
    before = infer(module, recipe)
    with torch.no_grad():
        write()
    after = infer(module, recipe)
    with casting_anew():
        assert_same(after, infer(module, recipe))
    assert not torch.equal(after, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("recipe", RECIPES)
def test_results_and_scales_are_those_of_casting_anew(recipe, mode):
    def run():
        module = build("layer")
        return [infer(module, recipe, mode) for _ in range(4)], state_of(module)

    with casting_anew():
        expected = run()
    with casts(4):
        assert_same(run(), expected)


@pytest.mark.parametrize("recipe", ["delayed", "current", "mxfp8"])
def test_a_replay_reads_the_kept_cast(recipe, triton_path):
    def run():
        module = build("linear")
        results = [infer(module, recipe) for _ in range(4)]
        module.weight.data.mul_(3)
        return results + [infer(module, recipe) for _ in range(3)], state_of(module)

    with casting_anew():
        expected = run()
    with simulate.outcomes() as seen, casts(2):
        assert_same(run(), expected)
    assert seen[-3:] == ["replayed"] * 3


def stepping(kind, **options):
    def write(weight):
        weight.grad = torch.ones_like(weight)
        kind([weight], lr=0.5, **options).step()

    return write


def _eye(weight):
    return torch.eye(len(weight)).to(weight)


def _rows(weight):
    return torch.arange(4, device=weight.device)


WRITES = {
    "in_place": lambda w: w.neg_(),
    "data": lambda w: w.data.neg_(),
    "row": lambda w: w.data[3].zero_(),
    "copy_from_cpu": lambda w: w.data.copy_(torch.randn(w.shape).to(w.dtype)),
    "copy": lambda w: w.data.copy_(-w),
    "random": lambda w: w.data.normal_(),
    "index": lambda w: w.data.index_put_((_rows(w),), w.new_ones(())),
    "index_add": lambda w: w.data.index_add_(0, _rows(w), w[:4] + 1),
    "product": lambda w: w.data.addmm_(_eye(w), _eye(w)),
    "out": lambda w: torch.cat((w[16:] + 0, w[:16] + 0), out=w.data),
    "split_out": lambda w: torch.split_with_sizes_copy(-w, [len(w)], out=[w.data]),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "new_data": lambda w: setattr(w, "data", -w),
    "transposed": lambda w: setattr(w, "data", w.data.t()),
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(-w)),
    "foreach": lambda w: torch._foreach_mul_([w.data], -1.0),
    "foreach_copy": lambda w: torch._foreach_copy_([w.data], [-w]),
    "average": lambda w: torch._foreach_lerp_([w.data], [-w], 0.9),
    "sgd": stepping(torch.optim.SGD, foreach=True),
    "fused_adam": stepping(torch.optim.AdamW, fused=True),
    "our_adam": stepping(te.optimizers.FusedAdam),
}


@pytest.mark.parametrize("name", WRITES)
def test_any_write_is_seen(name):
    module = warm()
    assert_follows(module, lambda: WRITES[name](module.weight))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_write_to_one_part_is_seen(recipe):
    module = warm(recipe=recipe, parameters_split=("q", "k"))
    for _ in range(2):  # delayed scales settle
        infer(module, recipe)
    assert_follows(module, lambda: module.k_weight.data.neg_(), recipe)


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_is_seen(assign):
    module = warm()
    entries = module.state_dict()
    entries["weight"] = -entries["weight"]
    assert_follows(module, lambda: module.load_state_dict(entries, assign=assign))


def test_a_write_between_two_moves_is_seen():
    module = warm()

    def write():
        module.to("cpu", torch.float32).weight.data.neg_()
        module.to(DEVICE, torch.bfloat16)

    assert_follows(module, write)


@pytest.mark.filterwarnings("ignore:A module's recipe type changed")
def test_another_recipe_gets_its_own_cast():
    module = warm()
    with casting_anew():
        expected = infer(module, "block")
    assert_same(infer(module, "block"), expected)


@pytest.mark.parametrize("through", ["dlpack", "state_dict", "numpy"])
def test_a_write_through_an_older_alias_is_seen(through):
    if through == "numpy" and DEVICE != "cpu":
        pytest.skip("NumPy has no arrays on a GPU")
    module = warm(parameters_split=("q", "k"))
    alias = {
        "dlpack": lambda: torch.from_dlpack(module.k_weight.detach()),
        "state_dict": lambda: module.state_dict()["k_weight"],
        "numpy": lambda: torch.from_numpy(module.k_weight.detach().view(torch.int16).numpy()),
    }[through]()
    assert_follows(module, lambda: alias.data.zero_())


def test_an_optimizer_that_remembers_addresses_is_seen():
    module = build("linear")
    address, size = module.weight.data_ptr(), module.weight.nbytes

    class Eraser(torch.optim.Optimizer):
        def step(self):
            if DEVICE == "cpu":
                ctypes.memset(address, 0, size)
            else:
                device = torch.device(DEVICE, 0)
                torch._C._construct_storage_from_data_pointer(address, device, size).fill_(0)

    assert_follows(module, Eraser([module.weight], {}).step)


def test_a_weight_in_a_trainers_buffer_is_not_kept():
    module = build("linear")
    module.weight.data = torch.cat((module.weight.data, module.weight.data))[:32]
    with casts(0):
        infer(module)


def test_watched_lists_compute_as_before():
    def run():
        module = build("linear")
        for options in (dict(foreach=True), dict(fused=True)):
            step(module, None, *data())
            nn.utils.clip_grad_norm_(module.parameters(), 0.1, foreach=True)
            torch.optim.AdamW(module.parameters(), lr=0.1, **options).step()
        return [*module.parameters()]

    expected = run()
    library = writes.watch_lists() if DEVICE == "cuda" else writes.watch_lists.__wrapped__()
    assert_same(run(), expected)
    if DEVICE == "cpu":
        library._destroy()


@pytest.mark.gpu
def test_a_write_by_a_cuda_graph_is_seen():
    module, graph = build("linear"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module.weight.data.neg_()
    assert_follows(module, graph.replay)


@pytest.mark.gpu
def test_a_cuda_graph_casts_in_each_replay():
    module, graph, x = warm(), torch.cuda.CUDAGraph(), data()[0]
    with torch.cuda.graph(graph), torch.no_grad(), under("current"):
        y = module(x)
    module.weight.data.neg_()
    graph.replay()
    with casting_anew():
        assert_same(y, infer(module))


@pytest.mark.parametrize("end", ["training", "deletion"])
def test_the_cast_is_freed(end):
    gc.collect()
    module = warm()
    count = len(kept.alive)
    if end == "training":
        step(module, "current", *data())
    else:
        del module
        gc.collect()
    assert len(kept.alive) == count - 1


def test_nothing_is_kept_where_memory_comes_first():
    with casts(0):
        infer(te.recast_in_backward(build("mlp")))


def test_a_checkpoints_first_pass_keeps_nothing():
    with casts(0), under("current"):
        te.checkpoint(build("mlp"), data()[0].requires_grad_(), use_reentrant=True)


def test_copies_have_casts_of_their_own():
    module = warm()
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_follows(twin, twin.weight.data.neg_)
        assert not torch.equal(infer(twin), infer(module))


def test_a_bad_weight_is_still_named():
    module = warm(parameters_split=("q", "k"))
    module.k_weight.data = module.k_weight.data.view(32, 16)
    with pytest.raises(ValueError, match="k_weight must have shape"):
        infer(module)


def test_threads_share_one_cast():
    module = build("linear")
    with casting_anew():
        expected = infer(module)
    with casts(1), ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(infer, [module] * 4)), [expected] * 4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generate_casts_each_weight_once_and_follows_a_write(family):
    model = families.converted(families.plain(family, torch.bfloat16), recipe=RECIPES["current"]())
    prompt, weights = families.batch(family)["input_ids"], [*model.eval().parameters()]

    def logits():
        options = dict(max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return model.generate(prompt, min_new_tokens=3, do_sample=False, **options).logits

    with casts(8):
        logits()
    with casts(1):
        next(each for each in weights[2:] if each.dim() == 2).data.neg_()
        actual = logits()
    with casting_anew():
        assert_same(actual, logits())
