"""A trace serves every size that its conditions admit, and refuses what it cannot see."""

import operator
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import DEVICE
from transformer_engine.kernels.launch import trace
from transformer_engine.kernels.launch.trace.cache import MOST_TRACES, Trace, TraceCache
from transformer_engine.kernels.launch.trace.symbols import Numbers, Symbol, Symbols

pytestmark = pytest.mark.usefixtures("triton_path")


class Traced:
    """A function of tensors, run through a cache of traces."""

    def __init__(self, function):
        self.cache = TraceCache(lambda varying, _: (function(*varying), None))

    def __call__(self, *tensors):
        (result, *_), self.how = self.cache.run(list(tensors), ())
        return result

    @property
    def was_replayed(self):
        return isinstance(self.how, Trace)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).float().view(shape)


_OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
expressions = st.recursive(
    st.sampled_from("ab") | st.integers(1, 17),
    lambda parts: st.tuples(st.sampled_from(_OPERATORS), parts, parts),
    max_leaves=8,
)
pairs = st.tuples(st.integers(1, 500), st.integers(1, 500))


def evaluate(expression, **sizes):
    if not isinstance(expression, tuple):
        return sizes.get(expression, expression)
    function, left, right = expression[0], *(evaluate(each, **sizes) for each in expression[1:])
    return function(left, right * right + 1 if function in _OPERATORS[3:] else right)


@settings(max_examples=300)
@given(expressions, pairs, pairs)
def test_symbols_compute_what_integers_do(expression, first, later):
    symbols = Symbols()
    result = evaluate(expression, a=symbols.new("a", first[0]), b=symbols.new("b", first[1]))
    name = symbols.define(result.text if isinstance(result, Symbol) else str(result))
    exec("\n ".join(["def sizes(a, b):", *symbols.lines([name])]), scope := {})
    assert scope["sizes"](*later) == (evaluate(expression, a=later[0], b=later[1]),)


VIEWS = [
    lambda x: x.reshape(-1, x.shape[2]),
    lambda x: x.flatten(1),
    lambda x: x.transpose(0, 2),
    lambda x: x[1:, :, ::2],
    lambda x: x[-1, None, :3],
    lambda x: x.unsqueeze(1).expand(-1, 2, -1, -1),
    lambda x: x.split([1, x.shape[1] - 1], 1)[1],
    lambda x: x.permute(1, 2, 0).contiguous(),
    lambda x: x.new_zeros(x.shape[0] * 2, x.shape[2]).add_(1),
    lambda x: torch.cat([x, x]).sum(1),
]
forms = st.tuples(st.tuples(*[st.integers(1, 5)] * 3), st.permutations(range(3)), st.integers(0, 2))


@pytest.mark.parametrize("view", VIEWS)
@given(st.lists(forms, min_size=6, max_size=6))
def test_any_shape_stride_and_offset_may_follow_any_other(view, forms):
    traced = Traced(lambda x: view(x) * 2)
    for (a, b, c), order, gap in forms + forms:
        x = ramp(a, b, c + gap)[..., gap:].permute(*order)
        assert torch.equal(traced(x), view(x) * 2)


def test_a_new_size_is_replayed_until_a_branch_goes_the_other_way():
    traced = Traced(lambda x: x * 2 if x.shape[0] < 10 else x * 3)
    for rows, factor, is_old in [(4, 2, False), (9, 2, True), (10, 3, False), (5, 2, True)]:
        assert torch.equal(traced(ramp(rows, 4)), factor * ramp(rows, 4))
        assert traced.was_replayed == is_old


def test_numbers_may_change_while_shapes_do_not():
    cache = TraceCache(lambda varying, fixed: (varying[0][: fixed[0][0]] * 2, None))
    for count in (3, 3, 5, 3):
        (result, *_), _ = cache.run([ramp(8)], [Numbers((count,))])
        assert torch.equal(result, 2 * ramp(count))
    assert len(cache.traces) == 1


@pytest.mark.parametrize(
    "view",
    [lambda y: y.view(2, -1), lambda y: y.t(), lambda y: y[1:], lambda y: y[:1].expand(y.shape)],
)
def test_a_returned_view_keeps_its_place_in_what_a_kernel_wrote(view):
    def function(x):
        y = x.new_empty(x.shape)
        trace.call_on_addresses(written.append, y)
        return view(y)

    def form(tensor):
        start, size = tensor.data_ptr() - written[-1], tensor.untyped_storage().nbytes()
        return tensor.shape, tensor.stride(), start, size

    traced, written = Traced(function), []
    for rows in (4, 4, 6):
        assert form(traced(ramp(rows, 8))) == form(function(ramp(rows, 8)))
    assert traced.was_replayed


def test_a_write_to_a_result_shows_in_a_saved_view_of_its_memory():
    cache = TraceCache(lambda varying, _: tuple((varying[0] * 2).unbind()), pools=True)
    for _ in range(2):
        (result, (saved,), *_), how = cache.run([ramp(2, 4)], ())
    version = saved._version
    result.add_(1)
    assert isinstance(how, Trace) and saved._version > version


def test_a_guard_follows_a_setting():
    setting = [2]
    traced = Traced(lambda x: x * trace.guard(lambda: setting[0]))
    for setting[0] in (2, 2, 3, 2):
        assert torch.equal(traced(ramp(4)), setting[0] * ramp(4))


def test_a_trace_keeps_no_tensor():
    traced, x = Traced(lambda x: x * 2), ramp(4)
    alive = [weakref.ref(x), weakref.ref(traced(x))]
    del x
    assert [ref() for ref in alive] == [None, None]
    assert traced(ramp(3)).tolist() == [0, 2, 4] and traced.was_replayed


def test_one_tensor_passed_twice_must_be_so_again():
    traced, x, y = Traced(operator.add), ramp(4), 10 * ramp(4)
    for pair in (x, x), (x, y), (y, y):
        assert torch.equal(traced(*pair), operator.add(*pair))


def test_one_tensor_passed_twice_is_freed_after_its_last_use():
    def function(varying, _):
        total = varying.pop() + varying.pop()
        trace.call_opaque(lambda: alive.append(reference() is not None))
        return total, None

    cache, alive = TraceCache(function), []
    for _ in range(2):
        varying = [ramp(4)] * 2
        reference = weakref.ref(varying[0])
        how = cache.run(varying, ())[1]
    assert isinstance(how, Trace) and not alive[-1]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, other: x + other, "not one of its inputs"),
        (lambda x, other: x + 1 if x.sum() > 0 else x - 1, "depends on a tensor's values"),
        (lambda x, other: x + 1 if x.data_ptr() > 0 else x, "depends on a tensor's address"),
    ],
)
def test_what_could_change_unseen_is_not_traced(function, reason):
    other = torch.ones(4, device=DEVICE)
    traced = Traced(lambda x: function(x, other))
    assert traced(ramp(4)).tolist() == [1, 2, 3, 4]
    assert reason in traced.how and not traced.cache.traces


def test_a_function_that_keeps_needing_traces_gets_few():
    traced = Traced(lambda x: x * int(x.shape[0]))
    for size in range(2, 300):
        assert torch.equal(traced(ramp(size)), size * ramp(size))
    assert len(traced.cache.traces) == MOST_TRACES and traced.cache.attempts < MOST_TRACES + 12


def test_a_call_that_fails_leaves_no_trace():
    traced = Traced(lambda x, y: x + y)
    with pytest.raises(RuntimeError):
        traced(ramp(3), ramp(4))
    assert not traced.cache.traces
    assert traced(ramp(2), ramp(2)).tolist() == [0, 2]
