"""A tour of every Triton kernel, at any size, for the stress tests.

Each stop takes one [batch, tokens, width] tensor, whose width is even. It returns a list of results
that run along the batch or its rows, and a list of results that are sums over the batch.
"""

import functools
from unittest import mock

import torch

import transformer_engine.pytorch as te
from support.encodings import SCHEMES, slot_for
from transformer_engine.engine.moe.router import Routing, choose
from transformer_engine.engine.runtime.chain import Chain
from transformer_engine.kernels.cast import cast
from transformer_engine.kernels.cast.activation import ACTIVATIONS
from transformer_engine.kernels.cast.formats import HIGH_PRECISION, CastSpec
from transformer_engine.kernels.gemm import choice, fused
from transformer_engine.kernels.gemm.gemm import gemm
from transformer_engine.kernels.gemm.product import Product
from transformer_engine.kernels.moe.sort import sort_by_expert
from transformer_engine.kernels.pointwise import pointwise
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb


def _fixed(x, *shape):
    """The same numbers in each call."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (values / shape[-1] ** 0.5).to(x)


def _encoded(matrix, name, sums=False):
    scheme = SCHEMES.get(name, HIGH_PRECISION)
    return cast.cast(matrix, CastSpec(scheme, True, True, sums), slot_for(scheme))


def _decoded(encoded, dtype):
    row, col, sums = encoded
    return [cast.decode(row, dtype), cast.decode(col, dtype).t()], [] if sums is None else [sums]


def _both_passes(function, x, *parameters):
    x = x.detach().requires_grad_()
    y = function(x)
    # A norm's gradient would cancel to rounding noise if dy were the same along a row.
    dy = y.detach().tanh().add_(torch.linspace(0.25, 1, y.shape[-1]).to(y))
    dx, *grads = torch.autograd.grad(y, [x, *parameters], dy)
    return [y.detach(), dx], grads


def _heads(x):
    return x.unflatten(2, (-1, 128 if x.shape[2] % 128 == 0 else x.shape[2] // 2))


def encode(name, x):
    return _decoded(_encoded(x.flatten(0, 1), name, sums=True), x.dtype)


def transpose(x):
    matrix = x.flatten(0, 1)
    col = cast.transposed(_encoded(matrix, "given").row, matrix.shape[1])
    return [cast.decode(col, x.dtype).t()], []


def multiply(left, right, x):
    a, b = _encoded(x.flatten(0, 1), left), _encoded(_fixed(x, x.shape[2], x.shape[2]), right)
    y = gemm(Product(a.row, b.row, x.dtype), x.flatten(0, 1))
    totals = x.new_zeros((x.shape[2], x.shape[2]), dtype=torch.float32)
    return [y], [gemm(Product(a.col, a.col, torch.float32), totals, totals)]


def activate(x):
    z, width = x.flatten(0, 1), x.shape[2]
    a, b = _encoded(z, "given").row, _encoded(_fixed(x, width, width), "given").row
    product, spec = Product(a, b, x.dtype), CastSpec(a.scheme, col=True)
    z = x.new_empty(z.shape)
    y = fused.gemm_activation(product, z, ACTIVATIONS["swiglu"], spec, slot_for(a.scheme))
    return _decoded(y, x.dtype)


def activation_gradient(x):
    z, width = x.flatten(0, 1), x.shape[2]
    a, b = _encoded(z, "given").row, _encoded(_fixed(x, width // 2, width), "given").row
    product, spec = Product(a, b, x.dtype), CastSpec(a.scheme, True, True, True)
    dz = fused.gemm_activation_gradient(product, z, ACTIVATIONS["swiglu"], spec, slot_for(a.scheme))
    return _decoded(dz, x.dtype)


def few_tokens(x):
    """Some of the last item's, repeated to a depth that the GEMM's programs share."""
    tokens = x[-1, :5].repeat(1, 4112 // x.shape[2] + 1)[:, :4112]
    a = cast.cast(tokens, CastSpec(SCHEMES["tensor"])).row
    with mock.patch.object(choice, "LARGE_WEIGHT", 1):
        y = gemm(Product(a, _encoded(_fixed(x, 24, 4112), "given").row, x.dtype))
    kept = cast.lasting(x[-1], SCHEMES["given"])
    cast.follow_scale(x[-1], kept, slot_for(kept.row.scheme))
    return [y, cast.decode(kept.row, x.dtype)], []


def drop(x):
    kept = torch.arange(x.shape[2], device=x.device).repeat(*x.shape[:2], 1) % 3 > 0
    return [pointwise.add(pointwise.dropout_gradient(x, kept, 1.5), x)], []


def normalize(x):
    module = te.LayerNorm(x.shape[2], params_dtype=x.dtype)
    return _both_passes(module, x, *module.parameters())


def experts(x, quantized=True):
    batch, tokens, width = x.shape
    module = te.GroupedLinear(3, width, width, params_dtype=x.dtype, init_method=lambda w: w)
    for parameter in module.parameters():
        parameter.data.copy_(_fixed(x, *parameter.shape))
    forward = te.autocast(quantized)(lambda x: module(x, [(batch - 1) * tokens, 0, tokens]))
    local, grads = _both_passes(forward, x, *module.parameters())
    return local, [sum(grad.float() for grad in grads if grad.dim() == n) for n in (1, 2)]


def routed_experts(x):
    """Each item's tokens choose alike. Some choose nothing, and one expert is idle."""
    batch, tokens, width = x.shape
    module = te.MoE(width, 16, 3, 2, params_dtype=x.dtype, init_method=lambda w: w)
    stacks = module.fc1_weight, module.fc2_weight
    for parameter in stacks:
        parameter.data.copy_(_fixed(x, *parameter.shape))
    steps = torch.arange(tokens, device=x.device).repeat(batch)
    choices = torch.stack((steps % 2 * 2, torch.where(steps % 3 == 0, 0, -1)), 1)
    weights = (0.5 + (choices > 0)).requires_grad_()

    def forward(x):
        chain, order = Chain(module._module_state, x), sort_by_expert(choices, 3)
        y = module._extend_routed(chain, chain.input(x), weights, order, ACTIVATIONS["swiglu"])
        return chain.finish(y)[0]

    local, grads = _both_passes(forward, x.flatten(0, 1), weights, *stacks)
    return local + grads[:1], grads[1:]


def attend(x):
    q = _heads(x)
    module = te.DotProductAttention(*q.shape[2:], qkv_format="bshd", window_size=(20, 0))
    return _both_passes(lambda q: module(q, q, q), q)


def attend_with_slopes_and_sinks(x):
    q = _heads(x)
    module = te.DotProductAttention(*q.shape[2:], qkv_format="bshd", softmax_type="off-by-one")
    return _both_passes(lambda q: module(q, q, q, core_attention_bias_type="alibi"), q)


def attend_padded(x):
    q = _heads(x)
    module = te.DotProductAttention(*q.shape[2:], qkv_format="bshd", attn_mask_type="padding")
    hidden = torch.arange(x.shape[1], device=x.device).expand(len(x), 1, 1, -1) % 5 == 4
    return _both_passes(lambda q: module(q, q, q, hidden), q)


def attend_packed(x):
    q = _heads(x).flatten(0, 1)
    module = te.DotProductAttention(*q.shape[1:], qkv_format="thd", attn_mask_type="padding")
    ends = torch.arange(len(x) + 1, device=x.device, dtype=torch.int32) * x.shape[1]
    return _both_passes(lambda q: module(q, q, q, cu_seqlens_q=ends), q)


@torch.no_grad()
def decode_from_cache(x):
    batch, tokens, heads, size = (q := _heads(x)).shape
    pages = -(-tokens // 16)
    paging = dict(is_paged=True, page_size=16, total_num_pages=batch * pages)
    cache = te.InferenceParams(batch, 16 * pages, **paging)
    cache.pre_step(dict.fromkeys(range(batch), tokens))
    module = te.DotProductAttention(heads, size, qkv_format="bshd", attn_mask_type="padding_causal")
    return [module(q, q, q, inference_params=cache)], []


def rotate(x):
    q = _heads(x)
    angles = 9 * _fixed(x, q.shape[1], 1, 1, q.shape[3] // 2 * 2).float()
    return _both_passes(lambda q: apply_rotary_pos_emb(q, angles, "bshd", fused=True), q)


def cross_entropy(x):
    target = (torch.arange(x.shape[1], device=x.device) % x.shape[2]).repeat(len(x), 1)
    return _both_passes(lambda x: te.parallel_cross_entropy(x, target, 0.1), x)


def head_and_loss(x):
    target = (torch.arange(x.shape[1], device=x.device) % 24).repeat(len(x), 1)
    x, weight = x.detach().requires_grad_(), _fixed(x, 24, x.shape[2]).requires_grad_()
    loss = te.linear_cross_entropy(x, weight, target, reduction="sum", label_smoothing=0.1)
    dx, dweight = torch.autograd.grad(0.75 * loss, [x, weight])
    return [dx], [loss.detach(), dweight]


def route(x):
    tokens = x.flatten(0, 1)
    chosen = (torch.arange(x.shape[1], device=x.device) % 4).repeat(len(x))
    mask = chosen[:, None] == torch.arange(4, device=x.device)
    probs = (0.75 * mask).requires_grad_()

    def there_and_back(tokens):
        moved, row_map = te.moe_permute(tokens, mask, len(tokens))
        return te.moe_unpermute(moved, row_map, probs, tokens.shape)

    local, grads = _both_passes(there_and_back, tokens, probs)
    return local + grads, []


def move_chunks(x):
    """Each item's first token goes to its end, and then it is padded."""
    batch, tokens, _ = x.shape
    sizes = torch.tensor([1, tokens - 1], device=x.device).repeat(batch)
    order, pad = torch.arange(2 * batch, device=x.device) ^ 1, te.Fp8Padding(batch, tokens + 3)

    def move(rows):
        return pad(te.moe_sort_chunks_by_index(rows, sizes, order), [tokens] * batch)[0]

    return _both_passes(move, x.flatten(0, 1))


def choose_experts(x):
    logits = x[:, -1].detach().requires_grad_()  # few tokens, as the interpreter is slow at them
    # At huge logits, the gradient of normalized weights would be rounding noise.
    weights, chosen, sums = choose(logits, Routing(2, "sqrtsoftplus", normalize=False), None)
    counts = torch.arange(x.shape[2], device=x.device) % 7
    loss = te.router.fused_moe_aux_loss(logits.abs(), counts, 256, 1, 1, 1.0)
    (dx,) = torch.autograd.grad(weights.sum() + (sums * counts).sum() + loss, logits)
    return [weights.detach(), chosen, dx], [sums.detach(), loss.detach()]


def adam(x):
    parameter = torch.nn.Parameter(torch.zeros_like(x, memory_format=torch.contiguous_format))
    parameter.grad = x.contiguous()
    optimizer = te.optimizers.FusedAdam([parameter], lr=0.5)
    optimizer.step()
    return [parameter.detach(), optimizer.state[parameter]["exp_avg"]], []


_PAIRS = [("given", "given"), ("block", "tile"), ("mx", "mx"), ("nv", "nv_tile")]
_OTHERS = (
    transpose, activate, activation_gradient, drop, normalize, experts, routed_experts,
    attend, attend_with_slopes_and_sinks, attend_padded,
    attend_packed, decode_from_cache, rotate, cross_entropy, head_and_loss, route,
    move_chunks, choose_experts, adam, few_tokens,
)  # fmt: skip
STOPS = {
    **{f"multiply_{pair[0]}": functools.partial(multiply, *pair) for pair in _PAIRS},
    **{f"encode_{name}": functools.partial(encode, name) for name in SCHEMES},
    **{stop.__name__: stop for stop in _OTHERS},
    "plain_experts": functools.partial(experts, quantized=False),
}
