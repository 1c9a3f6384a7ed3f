"""DotProductAttention among PyTorch's machinery, its choice of back end, and bad input."""

import contextlib
import io
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import DEVICE, relative_error, simulate
from support.attention import assert_same_function, leaves, offsets, one_sequence
from transformer_engine.pytorch.attention import DotProductAttention

BF16 = torch.bfloat16


def inputs(tokens=32, dtype=BF16, size=16):
    return leaves((tokens, 2, 4, size), (tokens, 2, 2, size), (tokens, 2, 2, size), dtype=dtype)


def results(function, tensors, *parameters, **options):
    torch.manual_seed(3)
    out = function(*tensors, **options)
    return out, *torch.autograd.grad(out, [*tensors, *parameters], out.detach().cos())


class Watch(TorchDispatchMode):
    """Records the operators that run, and the largest tensor that any makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = "", 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.names += f"{operator} "
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_plain_calls_use_a_fused_kernel_and_copy_nothing(environment):
    environment(FUSED_ATTN=1, FLASH_ATTN=1)
    (buffer,) = leaves((128, 2, 8, 64) if DEVICE == "cuda" else (2, 128, 8, 64), dtype=BF16)
    layout = "sbhd" if DEVICE == "cuda" else "bshd"  # the CPU's kernel writes the batch first
    attention = DotProductAttention(4, 64, 2, qkv_format=layout)
    with Watch() as watch:
        attention(*buffer.split((4, 2, 2), 2))
    assert "scaled_dot_product" in watch.names
    assert "clone" not in watch.names and "copy" not in watch.names


@pytest.mark.parametrize("ruled_out", [["FUSED"], ["FLASH"], ["FUSED", "FLASH"]])
def test_the_environment_rules_back_ends_out(environment, ruled_out):
    attention, tensors = DotProductAttention(4, 16, 2), inputs()
    expected = results(attention, tensors)
    environment(**{f"{name}_ATTN": 0 for name in ruled_out})
    with Watch() as watch:
        actual = results(attention, tensors)
    assert not any({"FUSED": "cudnn", "FLASH": "flash"}[name] in watch.names for name in ruled_out)
    assert max(map(relative_error, actual, expected)) < 2e-2
    environment(FUSED_ATTN=0, FLASH_ATTN=0, UNFUSED_ATTN=0)
    with pytest.raises(ValueError, match="NVTE_UNFUSED_ATTN=0"):
        attention(*tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_long_sequences_repeat_exactly_on_request(environment, size):
    tensors, attention = inputs(2100, size=size), DotProductAttention(4, size, 2)
    environment(ALLOW_NONDETERMINISTIC_ALGO=0)
    assert all(map(torch.equal, results(attention, tensors), results(attention, tensors)))
    rows = [one_sequence(*(t[:, n] for t in tensors), window=(-1, 0))[0] for n in range(2)]
    assert_same_function(attention(*tensors), torch.stack(rows, 1), tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_cuda_graph_follows_new_lengths(dtype):
    tensors, bounds = leaves(*[(64, 4, 16)] * 3, dtype=dtype), offsets((20, 44))
    attention = DotProductAttention(4, 16, qkv_format="thd", attn_mask_type="padding_causal")

    def step():
        out = attention(*tensors, cu_seqlens_q=bounds, core_attention_bias_type="alibi")
        return out.detach(), *torch.autograd.grad(out, tensors, out.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    bounds.copy_(offsets((50, 3)))
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_memory_is_linear(layout):
    tokens = 4096
    tensors = leaves(*[(tokens, 1, 16) if layout == "thd" else (1, tokens, 1, 16)] * 3, dtype=BF16)
    attention = DotProductAttention(1, 16, None, 0.1, layout, "padding_causal", (64, 0))
    with Watch() as watch:
        results(attention, tensors, cu_seqlens_q=offsets([tokens - 9]))
    assert watch.largest < tokens * tokens // 16


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointing_keeps_only_the_inputs(dropout):
    attention, tensors, saved = DotProductAttention(4, 16, 2, dropout), inputs(), []
    expected = results(attention, tensors)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = results(attention, tensors, checkpoint_core_attention=True)
    assert {t.data_ptr() for t in saved if t.numel()} == {t.data_ptr() for t in tensors}
    assert all(map(torch.equal, actual, expected))


def test_dropout_draws_under_the_tracker():
    @contextlib.contextmanager
    def fork():
        with torch.random.fork_rng(devices=[0] if DEVICE == "cuda" else []):
            torch.manual_seed(7)
            yield

    attention = DotProductAttention(
        4, 16, 2, 0.5, get_rng_state_tracker=lambda: mock.Mock(fork=fork)
    )
    tensors = inputs()
    assert torch.equal(attention(*tensors), attention(*tensors))
    assert relative_error(attention(*tensors), attention.eval()(*tensors)) > 0.3


@pytest.mark.parametrize("window", [None, (5, 0)])
def test_torch_autocast(window):
    attention, tensors = (
        DotProductAttention(4, 16, 2, window_size=window),
        inputs(dtype=torch.float32),
    )
    with torch.autocast(DEVICE, BF16):
        actual = results(attention, tensors)
    expected = results(lambda *ts: attention(*(t.to(BF16) for t in ts)), tensors)
    assert actual[0].dtype == BF16 and all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("kind", ["plain", "packed", "everything"])
def test_compiles_once_for_all_lengths_and_instances(kind):
    def case(tokens):
        if kind == "plain":
            return DotProductAttention(4, 16, 2), inputs(tokens), {}
        if kind == "packed":
            attention = DotProductAttention(4, 16, None, 0, "thd", "padding_causal", (7, 0))
            call = dict(cu_seqlens_q=offsets((5, tokens - 5)), core_attention_bias_type="alibi")
            return attention, leaves(*[(tokens, 4, 16)] * 3, dtype=BF16), call
        attention = DotProductAttention(
            4, 16, 2, 0.2, "sbhd", "padding", softmax_type="learnable", softcap=3
        )
        call = dict(
            attention_mask=torch.rand(2, 1, 1, tokens, device=DEVICE) < 0.2,
            core_attention_bias=leaves((4, tokens, tokens))[0],
            core_attention_bias_type="post_scale_bias",
        )
        return attention, inputs(tokens), call

    torch.compiler.reset()
    for step, tokens in enumerate((48, 80, 112)):
        attention, tensors, call = case(tokens)
        trained = (
            *attention.parameters(),
            *(t for t in call.values() if getattr(t, "requires_grad", False)),
        )
        compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = results(compiled, tensors, *trained, **call)
        assert all(map(torch.equal, actual, results(attention, tensors, *trained, **call)))


def test_one_tensor_as_query_key_and_value_compiles():
    attention, tensors = DotProductAttention(4, 16, return_max_logit=True), inputs()[:1]

    def function(x):
        out, largest = attention(x, x, x, checkpoint_core_attention=True)
        return out * largest.max()

    actual = results(torch.compile(function, fullgraph=True, backend="aot_eager"), tensors)
    assert max(map(relative_error, actual, results(function, tensors))) < 1e-2


def test_the_reference_and_triton_drop_the_same_weights(triton_path):
    attention, tensors = DotProductAttention(4, 16, 2, 0.5, window_size=(9, 0)), inputs()
    actual = results(attention, tensors)
    with simulate.reference():
        assert max(map(relative_error, actual, results(attention, tensors))) < 2e-2


def test_state_dict():
    attention = DotProductAttention(4, 16, tp_size=2, softmax_type="learnable")
    state = attention.state_dict()
    assert {name: t.shape for name, t in state.items()} == {
        "softmax_offset": (2,),
        "_extra_state": (0,),
    }
    for extra in ({}, {"_extra_state": None}, {"_extra_state": io.BytesIO(b"not a pickle")}):
        attention.load_state_dict({"softmax_offset": torch.ones(2), **extra})
    assert attention.softmax_offset.tolist() == [1, 1]
    attention.reset_parameters()
    assert attention.softmax_offset.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="softmax_offset"):
        attention.load_state_dict({})


def test_a_mask_type_corrects_the_window():
    with pytest.warns(UserWarning, match="window_size"):
        assert DotProductAttention(4, 16, window_size=(3, 5)).window_size == (3, 0)
    with pytest.warns(UserWarning, match="window_size"):
        assert DotProductAttention(
            4, 16, attn_mask_type="padding", window_size=(-1, 0)
        ).window_size == (-1, -1)
    tensors = inputs()
    overridden = DotProductAttention(4, 16, 2)(*tensors, attn_mask_type="no_mask")
    assert torch.equal(
        overridden, DotProductAttention(4, 16, 2, attn_mask_type="no_mask")(*tensors)
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_gqa_groups", 3), ("tp_size", 3), ("attention_dropout", 1.5), ("qkv_format", "bhsd"),
        ("attn_mask_type", "casual"), ("window_size", (-2, 0)), ("attention_type", "both"),
        ("softmax_type", "plain"), ("softcap", -1), ("cp_comm_type", "ring"), ("cp_group", 7),
        ("cp_comm_type", "a2a+p2p"),
    ],
)  # fmt: skip
def test_bad_options(name, value):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=name):
        DotProductAttention(4, 16, **{name: value})


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("key_layer", lambda new: dict(key_layer=new(32, 2, 2, 8))),
        ("batch size", lambda new: dict(query_layer=new(32, 3, 4, 16))),
        ("dtype", lambda new: dict(value_layer=new(32, 2, 2, 16).float())),
        ("device", lambda new: dict(value_layer=new(32, 2, 2, 16).to("meta"))),
        ("attention_mask", lambda new: dict(attn_mask_type="padding")),
        (
            "attention_mask",
            lambda new: dict(attn_mask_type="arbitrary", attention_mask=new(32, 32)),
        ),
        ("attention_mask", lambda new: dict(attn_mask_type="arbitrary", attention_mask=new(9) > 0)),
        ("cu_seqlens_q", lambda new: dict(attn_mask_type="padding", cu_seqlens_q=offsets([3]))),
        ("core_attention_bias", lambda new: dict(core_attention_bias_type="post_scale_bias")),
        ("core_attention_bias_type", lambda new: dict(core_attention_bias=new(32, 32))),
        ("alibi_slopes", lambda new: dict(core_attention_bias_type="alibi", alibi_slopes=new(3))),
    ],
)
def test_bad_calls(named, change):
    call = dict(zip(("query_layer", "key_layer", "value_layer"), inputs()))
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=named):
        DotProductAttention(4, 16, 2)(**call | change(call["key_layer"].new_zeros))
