"""FP8 attention under a policy: where its scales come from, and where its amaxes go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...kernels.attention import fp8, fp8_codes
from ...kernels.attention.fp8_codes import Codes, Scaling
from ...kernels.attention.rope import Rotation
from ...kernels.attention.terms import Extras, Rule
from ...kernels.cast.formats import NO_SCALE, Operand, ScaleRef
from ..quantization import attention_state as slots
from ..quantization.module_inputs import ModuleInputs
from ..quantization.policy import AttentionPolicy
from ..stages import lazy
from ..stages.lazy import Value
from ..stages.quantize import QuantizeResult, quantized
from ..stages.stage import Backward, Forward, Setup, Stage


def _refs(module: ModuleInputs | None, *wanted: tuple[str, int]) -> list[ScaleRef]:
    """A converted block has no module for its attention, and so no delayed scales."""
    return [NO_SCALE if module is None else module.scale_ref(*slot) for slot in wanted]


def encode(
    policy: AttentionPolicy, module: ModuleInputs | None, heads: Sequence[Tensor],
    spans: Tensor | None, rule: Rule, own_scales: tuple[Tensor, ...] = (),
    rotations: Mapping[int, Rotation] = {},
) -> Codes:  # fmt: skip
    """`own_scales` are those of FP8 inputs, which are then not rounded a second time.

    A 16-bit backward pass needs powers of 2, or it would not read what the forward pass did.
    """
    (ref,) = _refs(module if policy.is_delayed else None, slots.QKV)
    scaling = Scaling(own_scales if policy.backward else (), ref.scale, policy.epsilon)
    return fp8_codes.encode(heads, spans, rule, scaling, ref.amax, rotations)


def _forward_amaxes(module: ModuleInputs | None) -> fp8.Amaxes:
    return fp8.Amaxes(None, *(ref.amax for ref in _refs(module, slots.OUTPUT, slots.WEIGHTS)))


def forward(
    module: ModuleInputs | None, codes: Codes, like: Tensor, extras: Extras, rule: Rule
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the kernels' `attention.forward`. The output has the dtype of `like`."""
    return fp8.forward(codes, like.dtype, extras, rule, _forward_amaxes(module))


class Attended(lazy.EncodesRows):
    """Of the output, which is yet to be written, its module, and what `fp8.fill_results` takes."""

    def tensor(self) -> Tensor:
        """The very tensor that attention saves, so that autograd sees any change to it."""
        y = self.like()
        self.encode_rows(None, NO_SCALE)
        return y

    def matrix(self, addend: Tensor | None = None) -> Tensor:
        return lazy.tensor(lazy.matrix(self.tensor()), addend)

    def like(self) -> Tensor:
        return self.inputs[0]

    def encode_rows(self, row: Operand | None, scale_ref: ScaleRef) -> None:
        _, module, (codes, out, lse, extras, rule) = self.take()
        fp8.fill_results(codes, out, lse, extras, rule, _forward_amaxes(module), row, scale_ref)


def backward(
    policy: AttentionPolicy, module: ModuleInputs | None, grad: Tensor, codes: Codes, out: Tensor,
    lse: Tensor, extras: Extras, rule: Rule, bias_grad: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """As the kernels' `attention.backward`, with the codes in place of q, k and v."""
    wanted = slots.OUTPUT_GRADIENT, slots.QKV_GRADIENT, slots.LOGITS_GRADIENT
    amaxes = fp8.Amaxes(*(ref.amax for ref in _refs(module, *wanted)))
    return fp8.backward(grad, codes, out, lse, extras, rule, bias_grad, amaxes, policy.backward)


@dataclass(frozen=True)
class RoundHeads(Stage):
    """Rounds queries, keys and values as FP8 attention does, for a KV cache to hold in 16 bits."""

    rule: Rule

    def forward(self, setup: Setup, module: ModuleInputs, *values: Value) -> Forward:
        heads = [lazy.tensor(each) for each in values]
        if (policy := setup.policy.attention) is None:
            return Forward(tuple(each.clone() for each in heads))
        fp8.note_emulation(heads[0], "inference_params")
        batched = [each[None] if self.rule.packed else each for each in heads]
        codes = encode(policy, module, batched, None, self.rule)
        rounded = fp8_codes.decode(codes, heads[0].dtype, self.rule)
        return Forward(tuple(lazy.shaped(new, old.shape) for new, old in zip(rounded, heads)))

    def backward(self, setup: Setup, module: ModuleInputs, saved: None, *grads: Value) -> Backward:
        raise RuntimeError("attention with inference_params has no backward pass")


@dataclass(frozen=True)
class QuantizeHeads(QuantizeResult):
    """Makes attention's output, or else the gradient of one of its inputs, a quantized tensor."""

    def quantized(self, setup: Setup, module: ModuleInputs, role: str, value: Value) -> Value:
        policy = setup.policy.attention
        if policy is None or (self.gradient and not policy.backward):
            return value
        slot = slots.QKV_GRADIENT if self.gradient else slots.OUTPUT
        return quantized(setup, module, role, value, slot)
