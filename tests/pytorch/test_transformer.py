"""`MultiheadAttention` and `TransformerLayer` against float64 PyTorch."""

import collections
import itertools

import pytest
import torch
import torch.nn.functional as F

import transformer_engine.pytorch as te
from support import DEVICE, relative_error
from support.modules import build, data, emulation_is_expected, every_recipe, flat, step
from support.reference import ACTIVATIONS, assert_matches, norm, randn, randomized
from support.steps import assert_same

pytestmark = emulation_is_expected

HEADS, SIZE = 4, 16
ANGLES = torch.randn(48, 1, 1, 6, generator=torch.Generator().manual_seed(0))


def angles(options):
    if not options.get("rope"):
        return None
    interleaved = options.get("rotary_pos_interleaved")
    return ANGLES.repeat_interleave(2, -1) if interleaved else ANGLES.repeat(1, 1, 1, 2)


def within(p, prefix):
    return {k.removeprefix(prefix): v for k, v in p.items() if str(k).startswith(prefix)}


def normed(p, x, options):
    if "layer_norm_weight" not in p:
        return x
    settings = options.get("layernorm_epsilon", 1e-5), options.get("zero_centered_gamma", False)
    return norm(x, p["layer_norm_weight"], p.get("layer_norm_bias"), *settings)


def projected(p, x, groups, counts, options):
    """For each part, which has `counts` heads in a group: [sequence, batch, heads, size]."""
    if "weight" not in p:
        parts = [F.linear(x, p[f"{name}_weight"], p.get(f"{name}_bias")) for name in counts]
    elif options.get("qkv_weight_interleaved", True):
        y = F.linear(x, p["weight"], p.get("bias")).unflatten(-1, (groups, -1))
        parts = [t.flatten(2) for t in y.split([n * SIZE for n in counts.values()], -1)]
    else:
        y = F.linear(x, p["weight"], p.get("bias"))
        parts = y.split([groups * n * SIZE for n in counts.values()], -1)
    return [part.unflatten(-1, (-1, SIZE)) for part in parts]


def rotated(t, options):
    if not options.get("rope"):
        return t
    turn, head = torch.polar(torch.ones(()).double(), ANGLES[: len(t)].double()), t[..., :12]
    if options.get("rotary_pos_interleaved"):
        head = torch.view_as_real(torch.complex(head[..., ::2], head[..., 1::2]) * turn).flatten(-2)
    else:
        z = torch.complex(*head.chunk(2, -1)) * turn
        head = torch.cat((z.real, z.imag), -1)
    return torch.cat((head, t[..., 12:]), -1)


def head_normed(p, t, options):
    if options.get("qk_norm_type") == "L2Normalization":
        return t / (t.square().sum(-1, True) + 1e-6).sqrt()
    return norm(t, p["weight"], p.get("bias"), options.get("qk_norm_eps", 1e-6)) if p else t


def attention(p, x, options, memory=None, causal=True):
    """The output without its bias, that bias, and the norm's output."""
    groups = options.get("num_gqa_groups", HEADS)
    prefixes = ("layernorm_qkv.", "qkv.", "layernorm_query.", "query_layer.")
    first = next(filter(None, (within(p, prefix) for prefix in prefixes)))
    x, counts = normed(first, x, options), dict(query=HEADS // groups, key=1, value=1)
    if memory is None:
        q, k, v = projected(first, x, groups, counts, options)
    else:
        (q,) = projected(first, x, groups, dict(query=counts.pop("query")), options)
        k, v = projected(within(p, "key_value."), memory, groups, counts, options)
    q, k = (
        rotated(head_normed(within(p, name), t, options), options)
        if options.get("qk_norm_before_rope")
        else head_normed(within(p, name), rotated(t, options), options)
        for name, t in (("q_norm.", q), ("k_norm.", k))
    )
    k, v = (t.repeat_interleave(HEADS // groups, 2) for t in (k, v))
    scores = torch.einsum("sbhd,tbhd->bhst", q, k) / SIZE**0.5
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if causal:
        back = torch.arange(len(q))[:, None] - torch.arange(len(k))
        window = options.get("window_size", (len(k), 0))[0]
        scores = scores.masked_fill((back < 0) | (back > window), -torch.inf)
    context = torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1), v).flatten(2)
    return F.linear(context, p["proj.weight"]), p.get("proj.bias", 0), x


def mlp(p, x, options):
    x = normed(p, x, options)
    z = F.linear(x, p["fc1_weight"], p.get("fc1_bias"))
    z = ACTIVATIONS[options.get("activation", "gelu")](z)
    return F.linear(z, p["fc2_weight"]), p.get("fc2_bias", 0), x


def layer(p, x, options, memory=None):
    def added(x, y, bias, after_norm):
        post = options.get("apply_residual_connection_post_layernorm")
        return (after_norm if post else x) + y + bias

    y = added(x, *attention(within(p, "self_attention."), x, options))
    if memory is not None:
        cross = {**options, "rope": False}
        y = added(y, *attention(within(p, "inter_attention."), y, cross, memory, causal=False))
    source = x if options.get("parallel_attention_mlp") else y
    y = added(y, *mlp(within(p, "layernorm_mlp."), source, options))
    if options.get("output_layernorm"):
        return norm(y, p["layernorm.weight"], p.get("layernorm.bias"))
    return y


def construct(kind, *sizes, rope=False, **options):
    return randomized(kind(*sizes, HEADS, kv_channels=SIZE, attention_dropout=0.0, **options))


def new_layer(**options):
    return construct(te.TransformerLayer, 32, 64, **{"hidden_dropout": 0.0, **options})


def hooked(module):
    """With hooks, each child is called, and none is fused with its parent."""
    for child in module.modules():
        child.register_forward_pre_hook(lambda *_: None)
    return module


def check(module, options, reference, crosses):
    """Both take sbhd inputs here."""
    bshd = "bshd" in options.values()

    def call(*inputs):
        x, *memory = (t.transpose(0, 1) if bshd else t for t in inputs)
        rope = None if angles(options) is None else angles(options).to(DEVICE)
        y = module(x, encoder_output=memory[0] if memory else None, rotary_pos_emb=rope)
        return y.transpose(0, 1) if bshd else y

    dtype = options.get("params_dtype", torch.float32)
    inputs = [randn(length, 2, 32, dtype=dtype) for length in (16, 8)[: 1 + crosses]]
    assert_matches(module, reference, *inputs, call=call)


FUSED = dict(fuse_qkv_params=True, num_gqa_groups=2)
SHARED_OPTIONS = [
    {},
    dict(params_dtype=torch.float16, rope=True),
    dict(params_dtype=torch.bfloat16, rope=True),
    dict(fuse_qkv_params=True),
    dict(FUSED, rope=True, bias=False),
    dict(FUSED, qkv_weight_interleaved=False, window_size=(3, 0)),
    dict(num_gqa_groups=1, rope=True, rotary_pos_interleaved=True, softcap=2.0),
    dict(qk_norm_type="L2Normalization"),
    dict(qk_norm_type="RMSNorm", qk_norm_eps=0.5, rope=True),
    dict(qk_norm_type="LayerNorm", qk_norm_before_rope=True, rope=True),
]
CROSS = dict(attention_type="cross", attn_mask_type="no_mask")
ATTENTION_OPTIONS = [
    *SHARED_OPTIONS,
    dict(qkv_format="bshd", rope=True),
    dict(attn_mask_type="no_mask", return_bias=True),
    dict(input_layernorm=True, return_layernorm_output=True, layernorm_epsilon=0.5),
    dict(input_layernorm=True, return_layernorm_output=True, return_bias=True),
    dict(CROSS, rope=True),
    dict(CROSS, **FUSED, input_layernorm=True, normalization="RMSNorm"),
    dict(CROSS, **FUSED, qkv_weight_interleaved=False, qkv_format="bshd"),
]
LAYER_OPTIONS = [
    *SHARED_OPTIONS,
    dict(attn_input_format="bshd", rope=True),
    dict(normalization="RMSNorm", activation="swiglu", bias=False, layernorm_epsilon=0.5),
    dict(zero_centered_gamma=True, apply_residual_connection_post_layernorm=True),
    dict(output_layernorm=True),
    dict(output_layernorm=True, apply_residual_connection_post_layernorm=True),
    dict(parallel_attention_mlp=True),
    dict(layer_type="decoder", rope=True),
    dict(FUSED, layer_type="decoder", apply_residual_connection_post_layernorm=True),
]
either_way = pytest.mark.parametrize(
    "way", [lambda module: module, hooked], ids=["fused", "hooked"]
)


@either_way
@pytest.mark.parametrize("options", ATTENTION_OPTIONS, ids=str)
def test_attention(options, way):
    def reference(p, x, memory=None):
        y, bias, after_norm = attention(p, x, options, memory, "attn_mask_type" not in options)
        outputs = [y, bias] if options.get("return_bias") else [y + bias]
        return [*outputs, after_norm] if options.get("return_layernorm_output") else outputs

    module = way(construct(te.MultiheadAttention, 32, **options))
    check(module, options, reference, "attention_type" in options)


@either_way
@pytest.mark.parametrize("options", LAYER_OPTIONS, ids=str)
def test_layer(options, way):
    def reference(p, x, memory=None):
        return layer(p, x, options, memory)

    check(way(new_layer(**options)), options, reference, "layer_type" in options)


@every_recipe
def test_hooks_run_and_change_only_rounding(recipe):
    module, called = hooked(build("layer")), set()
    for name, child in module.named_modules():
        child.register_forward_hook(lambda *_, name=name: called.add(name))
    actual, expected = step(module, recipe, *data()), step(build("layer"), recipe, *data())
    assert called == dict(module.named_modules()).keys()
    # One flipped rounding in bf16 is a whole step in a narrower format.
    limit = {None: 0.02, "nvfp4": 0.3}.get(recipe, 0.1)
    assert max(map(relative_error, flat(actual), flat(expected))) < limit


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("starts", [[0, 9, 17, 25], [0, 16, 32, 48]], ids=["packed", "gaps"])
@pytest.mark.parametrize("options", [{}, dict(FUSED, rope=True)], ids=str)
def test_packed_sequences(options, starts):
    module = new_layer(attn_input_format="thd", self_attn_mask_type="padding_causal", **options)
    spans = [slice(start, start + length) for start, length in zip(starts, (9, 8, 8))]
    x = randn(starts[-1], 32)

    def call(x):
        y = module(
            x, cu_seqlens_q=int32([0, 9, 17, 25]), cu_seqlens_q_padded=int32(starts),
            max_seqlen_q=16, rotary_pos_emb=angles(options).to(DEVICE) if options else None,
        )  # fmt: skip
        assert y.shape == x.shape and y.isfinite().all()
        return [y[span, None] for span in spans]

    assert_matches(
        module, lambda p, x: [layer(p, x[s, None], options) for s in spans], x, call=call
    )
    assert x.grad.any(1).sum() == 25


@every_recipe
def test_gaps_between_packed_sequences_get_no_gradient(recipe):
    module = build("attention", qkv_format="thd", attn_mask_type="padding_causal")
    bounds = dict(cu_seqlens_q=int32([0, 9, 17, 25]), cu_seqlens_q_padded=int32([0, 16, 32, 48]))
    bounds |= {name.replace("_q", "_kv"): value for name, value in bounds.items()}
    y, dx, *_ = step(module, recipe, *data(shape=(48, 32)), **bounds)
    gaps = [*range(9, 16), *range(24, 32), *range(40, 48)]
    assert (~dx.any(1)).nonzero().flatten().tolist() == gaps
    assert y.shape == (48, 32) and (y[gaps] == y[9]).all()


def test_a_padding_mask():
    module, lengths = new_layer(self_attn_mask_type="padding_causal"), (16, 5)
    mask = (torch.arange(16) >= torch.tensor(lengths)[:, None])[:, None, None].to(DEVICE)

    def call(x):
        y = module(x, mask)
        return [y[:n, [i]] for i, n in enumerate(lengths)]

    def reference(p, x):
        return [layer(p, x[:n, [i]], {}) for i, n in enumerate(lengths)]

    assert_matches(module, reference, randn(16, 2, 32), call=call)


@pytest.mark.parametrize("option", ["hidden_dropout", "drop_path_rate"])
def test_dropout(option):
    module = new_layer(attn_input_format="bshd", parallel_attention_mlp=True, **{option: 0.75})
    x = randn(32, 16, 32)
    whole, dropped = module.eval()(x) - x, module.train()(x) - x
    kept = dropped != 0
    assert relative_error(dropped, 4 * whole * kept) < 1e-5
    assert 0.05 < kept.float().mean() < 0.45
    assert torch.equal(kept.flatten(1).all(1), kept.flatten(1).any(1)) == (
        option != "hidden_dropout"
    )


def test_dropping_everything_leaves_the_input():
    module, x = new_layer(hidden_dropout=1.0, layer_type="decoder"), randn(16, 2, 32)
    assert_same(module(x, encoder_output=x), x)


def test_drop_path_skips_whole_layers():
    module, x = new_layer(attn_input_format="bshd", drop_path_rate=0.5), randn(64, 16, 32)
    assert 6 < (module(x) == x).flatten(1).all(1).sum() < 26  # both sublayers of a quarter


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@torch.no_grad()
def test_decoding_equals_one_pass(layout, paged):
    options = dict(FUSED, rope=True, attn_input_format=layout, self_attn_mask_type="padding_causal")
    layers = [new_layer(layer_number=number, **options).eval() for number in (1, 2)]
    x = expected = randn(8, 2, 32).cpu().double()
    for each in layers:
        p = {name: value.cpu().double() for name, value in each.named_parameters()}
        expected = layer(p, expected, options)

    def laid_out(t):
        t = t if layout == "sbhd" else t.transpose(0, 1)
        return t.flatten(0, 1) if layout == "thd" else t

    cache = te.InferenceParams(2, 16, is_paged=paged, page_size=4, qkv_format=layout)
    for start, stop in itertools.pairwise([0, 5, 6, 7, 8]):
        new, y = stop - start, laid_out(x[start:stop]).to(DEVICE, torch.float32)
        cache.pre_step(collections.OrderedDict(a=new, b=new))
        for each in layers:
            y = each(
                y, inference_params=cache, rotary_pos_emb=angles(options).to(DEVICE),
                cu_seqlens_q=int32([0, new, 2 * new]), max_seqlen_q=new,
            )  # fmt: skip
        assert relative_error(y, laid_out(expected[start:stop])) < 2e-5


BAD = [
    (lambda: te.TransformerLayer(30, 64, 4), r"hidden_size \(30\).*num_attention_heads \(4\)"),
    (lambda: new_layer(num_gqa_groups=3), "num_gqa_groups.*3"),
    (lambda: new_layer(layer_type="both"), "layer_type.*'both'"),
    (lambda: new_layer(self_attn_mask_type="casual"), "mask_type.*'casual'"),
    (lambda: new_layer(attn_input_format="bhsd"), "attn_input_format.*'bhsd'"),
    (lambda: new_layer(qk_norm_type="L1"), "qk_norm_type.*'L1'"),
    (lambda: new_layer(hidden_dropout=1.5), "hidden_dropout.*1.5"),
    (lambda: new_layer(drop_path_rate=1.0), "drop_path_rate.*1.0"),
    (lambda: new_layer(fuse_wgrad_accumulation=True), "fuse_qkv_params"),
    (lambda: new_layer(parallel_attention_mlp=True, output_layernorm=True), "parallel_attention"),
    (lambda: new_layer()(randn(16, 32)), r"hidden_states.*\[16, 32\]"),
    (lambda: new_layer(layer_type="decoder")(randn(16, 2, 32)), "encoder_output"),
]


@pytest.mark.parametrize(("action", "message"), BAD, ids=[row[1] for row in BAD])
def test_bad_arguments(action, message):
    with pytest.raises(ValueError, match=message):
        action()
