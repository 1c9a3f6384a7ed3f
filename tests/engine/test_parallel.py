"""Tensor and sequence parallelism on gloo ranks, against one process."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support import relative_error
from support.ranks import run_ranks
from transformer_engine.common import recipe
from transformer_engine.engine.distributed import collectives
from transformer_engine.engine.linear import linear
from transformer_engine.engine.linear import parallel as parallel_linear
from transformer_engine.engine.stages import lazy

#: Each recipe, and how far two encodings of one tensor under it may take a layer's results apart.
RECIPES = {
    "none": (None, 1e-5),
    "delayed": (recipe.DelayedScaling(amax_history_len=4), 0.1),
    # In these two each rank has scales of its own, so E5M2's 7% errors are independent.
    "unreduced": (recipe.DelayedScaling(amax_history_len=4, reduce_amax=False), 0.15),
    "current": (recipe.Float8CurrentScaling(), 0.15),
    "block": (recipe.Float8BlockScaling(), 0.1),
    "mxfp8": (recipe.MXFP8BlockScaling(), 0.1),
    "nvfp4": (recipe.NVFP4BlockScaling(disable_stochastic_rounding=True), 0.35),
}


def _share(whole, dim):
    return whole if dim is None else whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def _split_dim(parameter, whole):
    return None if parameter.shape == whole.shape else parameter.partition_dim


def _pair(build, sequence, **parallel):
    """A module in one piece, and this rank's share of it."""
    whole = build()
    part = build(tp_group=dist.group.WORLD, sequence_parallel=sequence, **parallel)
    with torch.no_grad():
        for ours, theirs in zip(part.parameters(), whole.parameters()):
            theirs.add_(torch.randn_like(theirs), alpha=0.05)
            ours.copy_(_share(theirs, _split_dim(ours, theirs)))
    return whole, part


def _step(module, x, dy, name):
    chosen, x = RECIPES[name][0], x.clone().requires_grad_()
    for _ in range(1 + isinstance(chosen, recipe.DelayedScaling)):
        module.zero_grad()
        x.grad = None
        with te.autocast(chosen is not None, recipe=chosen):
            y = module(x)
        y.backward(dy)
    return y, x.grad


def _errors(whole, part, shape, width, dims, name):
    """`dims` are those along which the ranks split the input and the output."""
    ramp = torch.linspace(0.5, 2, shape[0]).view(-1, 1, 1)  # so that the ranks' amaxes differ
    x, dy = torch.randn(shape) * ramp, torch.randn(*shape[:-1], width) * ramp
    y, dx = _step(whole, x, dy, name)
    own_y, own_dx = _step(part, _share(x, dims[0]), _share(dy, dims[1]), name)
    errors = {
        "y": relative_error(own_y, _share(y, dims[1])),
        "dx": relative_error(own_dx, _share(dx, dims[0])),
    }
    for (key, ours), theirs in zip(part.named_parameters(), whole.parameters()):
        if getattr(ours, "sequence_parallel", False):
            dist.all_reduce(ours.grad)
        if key.endswith("key_bias"):  # its true gradient is 0
            continue
        errors[key] = relative_error(ours.grad, _share(theirs.grad, _split_dim(ours, theirs)))
    return errors


def _linear(**options):
    return te.Linear(40, 48, **options)


def _norm_linear(**options):
    return te.LayerNormLinear(40, 48, **options)


def _mlp(**options):
    return te.LayerNormMLP(32, 64, **options)


def _layer(**options):
    return te.TransformerLayer(32, 64, 4, hidden_dropout=0, attention_dropout=0, **options)


def _ops_mlp(tp_group=None, sequence_parallel=False, last=te.ops.BasicLinear):
    column, row = (
        dict(tensor_parallel_mode=tp_group and mode, sequence_parallel=sequence_parallel)
        for mode in ("column", "row")
    )
    return te.ops.Sequential(te.ops.Linear(32, 64, **column), te.ops.GELU(), last(64, 32, **row))


def _ops_composites(**options):
    return _ops_mlp(**options, last=functools.partial(te.ops.Linear, bias=False))


class _Experts(te.GroupedLinear):
    """With the sums over ranks that a token dispatcher makes."""

    def __init__(self, **options):
        super().__init__(3, 40, 48, bias=False, **options)

    def forward(self, x):
        if self.parallel_mode == "column":
            x = x.clone()
            x.register_hook(lambda grad: collectives.all_reduce(grad, self.tp_group))
        y = super().forward(x, [25, 0, 35])
        return collectives.all_reduce(y, self.tp_group) if self.parallel_mode == "row" else y


def _every_module(name):
    for sequence in (False, True):
        outer = 0 if sequence else None
        for build, parallel, features, dims in (
            (_linear, dict(parallel_mode="column"), (40, 48), (outer, -1)),
            (_linear, dict(parallel_mode="row"), (40, 48), (-1, outer)),
            (_norm_linear, dict(parallel_mode="column"), (40, 48), (outer, -1)),
            (_mlp, dict(set_parallel_mode=True), (32, 32), (outer, outer)),
            (_layer, dict(set_parallel_mode=True), (32, 32), (outer, outer)),
            (_ops_mlp, {}, (32, 32), (outer, outer)),
            (_ops_composites, {}, (32, 32), (outer, outer)),
            (_Experts, dict(parallel_mode="column"), (40, 48), (None, -1)),
            (_Experts, dict(parallel_mode="row"), (40, 48), (-1, None)),
        ):
            pair = _pair(build, sequence, **parallel)
            errors = _errors(*pair, (20, 3, features[0]), features[1], dims, name)
            limit = RECIPES[name][1] * (2 if build is _layer else 1)
            assert max(errors.values()) < limit, (build.__name__, parallel, sequence, errors)


def _every_recipe():
    for name in RECIPES:
        _every_module(name)
        pair = _pair(_mlp, True, set_parallel_mode=True, ub_overlap_ag=True, ub_overlap_rs=True)
        errors = _errors(*pair, (20, 3, 32), 32, (0, 0), name)
        assert max(errors.values()) < RECIPES[name][1], (name, errors)


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_module_matches_one_process(ranks):
    run_ranks(ranks, _every_recipe, timeout=240)


def _backward_events(sequence):
    layer = _linear(tp_group=dist.group.WORLD, parallel_mode="column", sequence_parallel=sequence)
    y, events = layer(torch.randn(8, 40, requires_grad=True)), []

    def watched(owner, name):
        def call(*args):
            result = original(*args)
            is_pending = name.startswith("start") and result[1] is not None
            events.append(name + " async" * is_pending)
            return result

        original = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    with contextlib.ExitStack() as stack:
        for name in ("start_gather", "start_scatter", "start_sum", "wait"):
            stack.enter_context(watched(collectives, name))
        for owner in (linear, parallel_linear, lazy):
            stack.enter_context(watched(owner, "gemm"))
        y.sum().backward()
    return events


def _overlaps():
    assert _backward_events(False) == ["gemm", "start_sum async", "gemm", "wait"]
    gathered = ["start_gather async", "gemm", "start_scatter async", "wait", "gemm", "wait"]
    assert _backward_events(True) == gathered


def test_backward_collectives_overlap_the_gemms():
    run_ranks(2, _overlaps)


@contextlib.contextmanager
def _gathers():
    """Yields a list that gets what each gather sends."""
    sent, start = [], collectives.start_gather
    with mock.patch.object(
        collectives, "start_gather", lambda x, *a: sent.append(x) or start(x, *a)
    ):
        yield sent


def _encoded_gathers():
    """The operands that involve the gathered matrix alone are those of one process."""
    size = dist.get_world_size()
    for name, rows, again in itertools.product(RECIPES, (128, 5), (False, True)):
        for mode, dims in (("column", (0, -1)), ("row", (-1, 0))):
            whole, part = _pair(_linear, True, parallel_mode=mode)
            part.save_original_input = again
            with torch.no_grad():  # every shard has the whole's amax, and no block mixes shards
                whole.weight.copy_(whole.weight.sign())
                part.weight.copy_(part.weight.sign())
            with _gathers() as sent:
                errors = _errors(whole, part, (rows * size, 1, 40), 48, dims, name)
            exact = "y" if mode == "column" else "dx"
            assert errors[exact] < 1e-5, (name, rows, mode, errors)
            assert max(errors.values()) < RECIPES[name][1], (name, rows, mode, errors)
            if name != "none" and rows == 128 and not again:
                assert all(t.itemsize == 1 or t.numel() <= 128 for t in sent), (name, mode)


@pytest.mark.parametrize("ranks", [2, 4])
def test_gathered_bytes_are_those_of_the_whole_matrix(ranks):
    run_ranks(ranks, _encoded_gathers)


def _saved_bytes(name):
    layer = te.Linear(
        256, 32, tp_group=dist.group.WORLD, parallel_mode="column", sequence_parallel=True
    )
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, te.autocast(name != "none", recipe=RECIPES[name][0]):
        layer(torch.randn(128, 256))
    return max(t.untyped_storage().nbytes() for t in saved)


def _saved_shares():
    assert _saved_bytes("none") == 128 * 256 * 4
    assert {_saved_bytes(name) for name in ("delayed", "current", "block", "mxfp8")} == {128 * 256}


def test_only_the_local_share_is_saved():
    run_ranks(2, _saved_shares)


def _options():
    def build(**options):
        return te.LayerNormLinear(
            16, 32, return_layernorm_output=True, return_layernorm_output_gathered=True, **options
        )

    whole, part = _pair(build, True, parallel_mode="column")
    x = torch.randn(8, 2, 16)
    torch.testing.assert_close(part(_share(x, 0))[1], whole(x)[1])

    for mode, dims in (("column", (0, -1)), ("row", (-1, 0))):
        whole, part = _pair(_linear, True, parallel_mode=mode)
        part.fuse_wgrad_accumulation = part.delay_wgrad_compute = True
        part.weight.main_grad = torch.ones_like(part.weight)
        x, dy = torch.randn(8, 2, 40), torch.randn(8, 2, 48)
        whole(x).backward(dy)
        part(_share(x, dims[0])).backward(_share(dy, dims[1]))
        part.backward_dw()
        expected = 1 + _share(whole.weight.grad, part.weight.partition_dim)
        torch.testing.assert_close(part.weight.main_grad, expected)

        part.zero_grad()
        part.weight.requires_grad_(False)
        with te.autocast(recipe=RECIPES["current"][0]):
            part(_share(x, dims[0])).backward(_share(dy, dims[1]))
            empty = part(_share(x, dims[0])[:0].requires_grad_())
        assert part.bias.grad.shape == part.bias.shape
        assert len(empty) == 0
        empty.sum().backward()


def test_options_and_frozen_weights_and_no_rows():
    run_ranks(2, _options)


def _compiled():
    for name in ("none", "current", "block"):
        _, part = _pair(_mlp, True, set_parallel_mode=True)
        compiled = torch.compile(part, fullgraph=True, backend="aot_eager", dynamic=False)
        for rows in (128, 6):
            x, dy = torch.randn(2, rows, 32) * (1 + dist.get_rank())
            expected = *_step(part, x, dy, name), part.fc1_weight.grad
            actual = *_step(compiled, x, dy, name), part.fc1_weight.grad
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compiles_whole():
    run_ranks(2, _compiled)


def _compiled_collectives():
    x = (torch.randn(4, 3) * (1 + dist.get_rank())).requires_grad_()
    for collective in (collectives.all_gather, collectives.reduce_scatter, collectives.all_reduce):

        def function(x, collective=collective):
            return collective(x * 2, dist.group.WORLD).sin()

        ys = function(x), torch.compile(function, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in ys))


def test_compiled_collectives_keep_their_gradients():
    run_ranks(2, _compiled_collectives)


def _bad_input():
    world = dist.group.WORLD
    with pytest.raises(ValueError, match=r"out_features \(7\).*tp_size \(2\)"):
        te.Linear(8, 7, tp_group=world, parallel_mode="column")
    with pytest.raises(ValueError, match=r"in_features \(7\).*ranks \(2\)"):
        te.ops.Linear(7, 8, tensor_parallel_mode="row")
    with pytest.raises(ValueError, match="bias=False or return_bias=True"):
        te.GroupedLinear(2, 8, 8, tp_group=world, parallel_mode="row")
    with pytest.raises(ValueError, match=r"parallel_mode.*'rows'"):
        te.Linear(8, 8, tp_group=world, parallel_mode="rows")
    layer = te.Linear(8, 8, tp_size=2, parallel_mode="row", sequence_parallel=True)
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        layer(torch.ones(4, 4))
    layer.set_tensor_parallel_group(world)
    with pytest.raises(ValueError, match="first dimension, 3, must divide by the group's 2"):
        layer(torch.ones(3, 2, 4))
    with pytest.raises(ValueError, match="two or more dimensions"):
        layer(torch.ones(4))
    assert layer(torch.ones(4, 2, 4)).shape == (2, 2, 8)


def test_bad_input_fails_on_every_rank():
    run_ranks(2, _bad_input)
