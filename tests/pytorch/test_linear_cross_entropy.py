import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine.pytorch as te
from support import DEVICE, relative_error, simulate
from support.allocations import Allocations
from support.compiler import run_in_compiler

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
REDUCTIONS = "mean", "sum", "none"


def problem(tokens=(2, 5), features=16, vocabulary=37, dtype=torch.float32):
    x = torch.randn(*tokens, features)
    weight, bias = 2 * torch.randn(vocabulary, features) / features**0.5, torch.randn(vocabulary)
    target = torch.randint(vocabulary, tokens)
    target.view(-1)[1::4] = -100
    x, weight, bias = (each.to(DEVICE, dtype).requires_grad_() for each in (x, weight, bias))
    return x, weight, target.to(DEVICE), bias


def reference(x, weight, target, bias=None, softcap=None, chunk_size=None, **options):
    logits = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(logits.view(-1, len(weight)), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def assert_matches(arguments, tolerance, function=te.linear_cross_entropy, **options):
    """Each token's loss gets a weight of its own, and the first one's is 0."""
    leaves = [each for each in arguments if each is not None and each.requires_grad]
    loss, expected = function(*arguments, **options), reference(*arguments, **options)
    assert loss.dtype == torch.promote_types(arguments[0].dtype, torch.float32)
    assert relative_error(loss, expected) < tolerance
    weights = torch.rand_like(loss) + 0.5
    if loss.numel() > 1:
        weights.view(-1)[0] = 0
    grads = [torch.autograd.grad(each, leaves, weights.to(each)) for each in (loss, expected)]
    assert max(map(relative_error, *grads)) < tolerance


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_matches_pytorch(either_path, dtype, reduction):
    options = dict(reduction=reduction, label_smoothing=0.1, softcap=3.0, chunk_size=4)
    assert_matches(problem((2, 3), dtype=dtype), TOLERANCES[dtype], **options)


@pytest.mark.parametrize("softcap", [None, 0.05, 30.0, 1e5])
def test_a_vocabulary_of_several_blocks(either_path, softcap):
    x, weight, target, _ = problem((3,), vocabulary=4099)
    assert_matches((x, weight, target, None), 1e-5, softcap=softcap)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 5), max_size=3), st.integers(1, 20), st.integers(2, 40),
    st.none() | st.integers(1, 9), st.sampled_from(REDUCTIONS), st.booleans(), st.booleans(),
)  # fmt: skip
def test_any_shape_and_strides(tokens, features, vocabulary, chunk, reduction, gaps, transposed):
    torch.manual_seed(0)
    x, weight, target, bias = problem(tokens, features, vocabulary)
    if gaps:
        x, target, bias = (torch.stack((t, t), -1)[..., 1] for t in (x, target, bias))
    weight = weight.t().contiguous().t() if transposed else weight
    options = dict(reduction=reduction, chunk_size=chunk, label_smoothing=0.1)  # no loss is near 0
    assert_matches((x, weight, target, bias), 1e-4, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_hundreds_of_chunks_are_summed_in_fp32(reduction):
    arguments = problem((600,), dtype=torch.bfloat16)
    assert_matches(arguments, 6e-3, reduction=reduction, chunk_size=2)


@pytest.mark.parametrize(
    ("trains_input", "trains_weight", "grad_mode", "gemms"),
    [(True, True, True, 3), (True, False, True, 2), (False, True, True, 2), (True, True, False, 1)],
)
def test_no_work_or_memory_for_unwanted_gradients(trains_input, trains_weight, grad_mode, gemms):
    x, weight, target, _ = problem((64,), 32, 48)
    x.requires_grad_(trains_input), weight.requires_grad_(trains_weight)
    with torch.set_grad_enabled(grad_mode), Allocations() as seen:
        loss = te.linear_cross_entropy(x, weight, target, chunk_size=8)
        if grad_mode:
            loss.backward()
    assert relative_error(loss, reference(x, weight, target)) < 1e-5
    assert seen.multiplications == gemms * 64 * 32 * 48
    assert (x.numel() in seen.sizes) == (trains_input and grad_mode)
    assert (weight.numel() in seen.sizes) == (trains_weight and grad_mode)
    assert max(seen.sizes) < 64 * 48


def test_the_flop_counter_sees_the_products():
    x, weight, target, _ = problem((64,), 32, 48, torch.bfloat16)
    with FlopCounterMode(display=False) as counter:
        te.linear_cross_entropy(x, weight, target, chunk_size=8).backward()
    assert counter.get_total_flops() == 6 * 64 * 32 * 48


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_gives_master_weights_unrounded_gradients(reduction):
    arguments = problem()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_matches(arguments, 2e-2, reduction=reduction)
        loss = te.linear_cross_entropy(*arguments, reduction=reduction)
    assert relative_error(loss, reference(*arguments, reduction=reduction)) > 1e-5
    (grad,) = torch.autograd.grad(loss.sum(), arguments[1])
    assert not torch.equal(grad, grad.bfloat16().float())


def test_fp16_keeps_small_probabilities_for_the_loss_scale():
    x, weight, target, bias = problem((64,), dtype=torch.float16)
    with torch.no_grad():
        weight *= 0.1
        bias[20:] = -14
    target = target.clamp(max=19)
    losses = [f(x, weight, target, bias) * 2**15 for f in (te.linear_cross_entropy, reference)]
    actual, expected = (torch.autograd.grad(loss, weight)[0] for loss in losses)
    assert relative_error(actual[20:], expected[20:]) < 1e-2


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_goes_backward_twice_but_has_no_second_derivative(reduction):
    x, weight, *_ = arguments = problem()
    loss = 3 * te.linear_cross_entropy(*arguments, reduction=reduction).sum()
    first, second = (torch.autograd.grad(loss, (x, weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_counted(either_path, tokens):
    x, weight, target, bias = problem((tokens,))
    arguments = x, weight, torch.full_like(target, 5), bias
    assert te.linear_cross_entropy(*arguments, ignore_index=5, reduction="sum") == 0
    loss = te.linear_cross_entropy(*arguments, ignore_index=5)
    assert loss.isnan()
    assert not any(grad.any() for grad in torch.autograd.grad(loss, (x, weight, bias)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_whole(reduction):
    torch.compiler.reset()
    compiled = torch.compile(te.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_matches(problem(), 1e-5, compiled, reduction=reduction, softcap=4.0)
    x, weight, target, _ = problem((3, 7))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_matches((x, weight.detach(), target, None), 2e-2, compiled, reduction=reduction)
        unknown = torch.full_like(target, 37)
        assert compiled(x, weight.detach(), unknown, None, reduction=reduction).isnan().all()


def test_bad_input():
    x, weight, target, bias = (each.cpu() for each in problem())
    good = dict(input=x, weight=weight, target=target, bias=bias)
    for message, change in {
        "target 37 is outside": dict(target=torch.full_like(target, 37)),
        r"each of \(2, 5\) tokens": dict(target=target.T),
        "target must hold integers": dict(target=target.float()),
        r"weight \[vocabulary, features\]": dict(weight=weight.T),
        r"bias must be \[37\]": dict(bias=bias[:1]),
        "weight is in torch.bfloat16": dict(weight=weight.bfloat16()),
        "bias is on meta": dict(bias=bias.to("meta")),
        "input must hold floats": dict(input=x.long()),
        "reduction": dict(reduction="average"),
        "label_smoothing": dict(label_smoothing=2),
        "softcap": dict(softcap=0),
        "chunk_size": dict(chunk_size=0),
    }.items():
        with pytest.raises(ValueError, match=message):
            te.linear_cross_entropy(**good | change)
    with pytest.raises(TypeError, match="weight must be a tensor"):
        te.linear_cross_entropy(x, torch.nn.Linear(16, 37), target)


@pytest.mark.gpu
def test_a_cuda_graph_captures_both_passes():
    x, weight, target, bias = problem((256,), 64, 1001, torch.bfloat16)

    def step(function):
        loss = function(x, weight, target, bias, chunk_size=128)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight, bias))

    step(te.linear_cross_entropy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(te.linear_cross_entropy)
    target.copy_(target.roll(1))
    graph.replay()
    assert max(map(relative_error, results, step(reference))) < 1e-2


@pytest.mark.gpu
def test_a_large_head_needs_one_chunk_and_one_fp32_gradient():
    x, weight, target, _ = problem((8192,), 512, 100_003, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    te.linear_cross_entropy(x, weight, target).backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * weight.numel() + (600 << 20)


def compile_capped():
    with simulate.compiled_only(90) as built:
        te.linear_cross_entropy(*problem(dtype=torch.bfloat16), softcap=30.0).backward()
    assert len(built) == 5


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them for this GPU")
def test_the_capped_kernels_compile_for_hopper():
    run_in_compiler(compile_capped)
