"""The forward pass's rings give what the plain collectives do, and overlap the GEMMs."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from support import relative_error
from support.ranks import Traffic, run_ranks
from support.reference import randomized
from support.steps import RECIPES
from transformer_engine.common import recipe
from transformer_engine.engine.distributed import collectives
from transformer_engine.engine.linear import overlap

USED = {
    "none": lambda: None,
    **RECIPES,
    "tiles": lambda: recipe.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "override": lambda: recipe.Float8CurrentScaling(backward_override="dequantized"),
}


def _linear(mode, overlaps):
    torch.manual_seed(0)
    options = dict(tp_group=dist.group.WORLD, parallel_mode=mode, sequence_parallel=True)
    layer = te.Linear(160, 48, ub_overlap_ag=overlaps, ub_overlap_rs=overlaps, **options)
    torch.manual_seed(dist.get_rank())
    return randomized(layer)


def _input(layer, rows):
    rows *= layer.tp_size if layer.parallel_mode == "row" else 1
    return torch.randn(rows, 2, layer.in_features) * (1 + dist.get_rank())


def _step(module, x, used, call=None):
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    with te.autocast(used is not None, recipe=used):
        y = (module if call is None else call)(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], torch.randn(y.shape))


def _linears():
    for name, mode, rows in itertools.product(USED, ("column", "row"), (64, 3, 0)):
        plain, ring = _linear(mode, False), _linear(mode, True)
        x = _input(plain, rows)
        actual, expected = (_step(each, x, USED[name]()) for each in (ring, plain))
        torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=0)
        assert actual[0].shape == expected[0].shape
        assert not rows or relative_error(actual[0], expected[0]) < 1e-6, (name, mode, rows)


@pytest.mark.parametrize("ranks", [2, 4])
def test_only_the_order_of_the_sums_changes(ranks):
    run_ranks(ranks, _linears)


@contextlib.contextmanager
def _events():
    """Yields a list that gets "gemm", "wait", and the bytes of each send."""
    events, (shift, wait, gemm) = [], (collectives.start_shift, collectives.wait, overlap.gemm)
    with (
        mock.patch.object(
            collectives, "start_shift", lambda x, g: events.append(x.nbytes) or shift(x, g)
        ),
        mock.patch.object(collectives, "wait", lambda *w: (w and events.append("wait"), wait(*w))),
        mock.patch.object(overlap, "gemm", lambda *a: events.append("gemm") or gemm(*a)),
    ):
        yield events


def _order():
    steps = dist.get_world_size() - 1
    for mode, expected in (
        ("column", [16 * 160, "gemm", "wait"] * steps + ["gemm"]),  # a byte for each element
        ("row", ["gemm"] + [16 * 48 * 4, "gemm", "wait"] * steps),
    ):
        layer = _linear(mode, True)
        with _events() as events, te.autocast():
            layer(_input(layer, 8))
        assert events == expected


def _bytes_of_both_passes():
    """A ring moves what its collective would, less this rank's own part. Only sums are not FP8."""
    size, rows = dist.get_world_size(), 16
    x, y = rows * 160, rows * 48  # the elements of a rank's share
    gathers, scatters, sends = ("gather", torch.uint8), ("scatter", torch.float32), size - 1
    for mode, overlaps, expected in (
        ("column", False, {gathers: 2 * size * x, scatters: 4 * x}),
        ("column", True, {gathers: size * x, scatters: 4 * x, ("send", torch.uint8): sends * x}),
        ("row", False, {gathers: size * y, scatters: 4 * y}),
        ("row", True, {gathers: size * y, ("send", torch.float32): sends * 4 * y}),
    ):
        layer = _linear(mode, overlaps)
        for _ in range(2):  # in the first step, ranks also check that they have the same modules
            with Traffic() as traffic:
                _step(layer, _input(layer, rows // 2), recipe.DelayedScaling())
        del traffic.bytes["reduce", torch.float32]  # the amaxes
        assert traffic.bytes == expected, (mode, overlaps, traffic.bytes)


def _traffic():
    _order()
    _bytes_of_both_passes()


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_send_overlaps_a_gemm_and_adds_no_bytes(ranks):
    run_ranks(ranks, _traffic)


def _layers():
    layer = te.TransformerLayer(
        32, 64, 4, None, 1e-5, 0, 0, set_parallel_mode=True, tp_group=dist.group.WORLD,
        sequence_parallel=True, ub_tp_comm_overlap=True,
    )  # fmt: skip
    x = torch.randn(4, 2, 32) * (1 + dist.get_rank())
    with _events() as events:
        actual = _step(layer, x, None)
    assert events.count("gemm") == 4 * 2
    mlp, used = layer.layernorm_mlp, recipe.Float8BlockScaling()
    mlp.return_bias = False
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(_step(mlp, x, used, compiled), _step(mlp, x, used), rtol=0, atol=0)
    mlp.return_bias, layer.ub_tp_comm_overlap = True, False
    with _events() as events:
        torch.testing.assert_close(actual, _step(layer, x, None))
    assert "gemm" not in events


def test_a_layer_passes_the_options_on_and_compiles():
    run_ranks(2, _layers)
