"""Casts: one pass computes a norm, an activation or its gradient, and encodes the result."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import trace
from ..launch.backend import chip_of, fp8_chip_of
from . import activation as activations
from . import codec, gpu, history
from . import norm as norms
from .activation import Activation
from .formats import (
    FEW_ROWS,
    FIRST_MICROSCALING_ARCH,
    HIGH_PRECISION,
    MICROSCALED,
    NO_SCALE,
    PER_TENSOR,
    CastSpec,
    Encoded,
    Lasting,
    Operand,
    ScaleRef,
    Scheme,
    allocate,
    allocate_widened,
)


class Prologue(NamedTuple):
    """What a cast computes from its input `x` before it encodes."""

    kind: str = "none"  # or "norm", "activation", "gradient"
    norm: norms.Norm | None = None  # its statistics must be written already
    activation: Activation | None = None
    dy: Tensor | None = None  # for "gradient": that of the activation's output
    # For experts:
    tokens: Tensor | None = None  # for "none": the row of `x` that each copies; zeros if negative
    weights: Tensor | None = None  # one for each row, which multiplies the activation
    dots: Tensor | None = None  # for "gradient": takes the gradient of `weights`

    def height(self, x: Tensor) -> int:
        return (x if self.tokens is None else self.tokens).shape[0]

    def width(self, x: Tensor) -> int:
        halves = self.kind == "activation" and self.activation and self.activation.gated
        return x.shape[1] // 2 if halves else x.shape[1]

    def doubles(self) -> bool:
        """Whether this is a gated activation's gradient, whose halves are made together."""
        return self.kind == "gradient" and self.activation is not None and self.activation.gated

    def rounds(self, scheme: Scheme) -> bool:
        """Whether the result is rounded to the input's dtype before it is encoded."""
        return self.kind != "none" and (scheme.scaling != "given" or self.doubles())

    def fits(self, x: Tensor, scaling: str) -> bool:
        """Whether one pass can compute and encode. A gated gradient's halves must start blocks."""
        block = 32 if scaling in PER_TENSOR else 256
        misfit = self.doubles() and not x.is_meta and x.shape[1] % block
        return not misfit and scaling not in MICROSCALED

    def part(self, x: Tensor, rows: slice) -> tuple[Tensor, "Prologue"]:
        """The input and the prologue that give only these rows."""
        if self.tokens is not None:
            return x, self._replace(tokens=self.tokens[rows])
        dy, weights, dots = (t if t is None else t[rows] for t in (self.dy, *self[-2:]))
        return x[rows], self._replace(dy=dy, weights=weights, dots=dots)

    def reference(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            return norms.apply(x, self.norm)
        if self.tokens is not None:
            return torch.cat((x, x.new_zeros((1, x.shape[1]))))[self.tokens.clamp(min=-1)]
        if self.activation is None:
            return x
        weights = None if self.weights is None else self.weights.float()[:, None]
        if self.dy is None:
            y = activations.activate(x, self.activation)
            return y if weights is None else y * weights
        if self.dots is not None:
            self.dots.copy_((activations.activate(x, self.activation) * self.dy).sum(1))
        dy = self.dy if weights is None else self.dy * weights
        return activations.gradient(x, dy, self.activation)


IDENTITY = Prologue()
PLAIN, _SUMMED = CastSpec(HIGH_PRECISION), CastSpec(HIGH_PRECISION, row=False, sums=True)


def compute(x: Tensor, prologue: Prologue) -> Tensor:
    """The prologue's result in the input's dtype."""
    row = cast(x, PLAIN, NO_SCALE, prologue).row
    assert row is not None
    return row.data


def column_sums(x: Tensor) -> Tensor:
    sums = cast(x, _SUMMED).sums
    assert sums is not None
    return sums


def raise_amax(x: Tensor, amax: Tensor, prologue: Prologue = IDENTITY) -> None:
    """Raise `amax` to the largest magnitude of the prologue's result."""
    if x.is_meta:
        return
    if chip_of(x):
        gpu.cast.raise_amax(x, amax, prologue)
        return
    values = prologue.reference(x)
    values = values if prologue.kind == "activation" else values.to(x.dtype)
    torch.maximum(amax, codec.amax_of(values), out=amax)


def seed_scale(scale: Tensor, amax: Tensor, ceiling: float) -> None:
    """Set a delayed scale that has no history yet."""
    scale.copy_(history.next_scale(amax, torch.ones_like(amax), ceiling))


def per_tensor(spec: CastSpec, rows: int, cols: int, like: Tensor, scales: int = 1) -> Encoded:
    """Room for a matrix with one scale, which its orientations share."""
    scheme, new = spec.scheme, like.new_empty
    dtype, scale = scheme.dtype, new(scales, dtype=torch.float32)
    row = col = None
    if spec.row:
        row = Operand(scheme, new((rows, (cols + 15) // 16 * 16), dtype=dtype), scale)
    if spec.col:
        col = Operand(scheme, new((cols, (rows + 15) // 16 * 16), dtype=dtype), scale)
    return Encoded(row, col, new(cols) if spec.sums else None)


def has_few_rows(like: Tensor, cols: int, spec: CastSpec, scale_ref: ScaleRef) -> bool:
    """Whether the kernels for decoding can make this cast, of as many rows as `like` has."""
    if spec.col or spec.sums or not spec.row or spec.scheme.scaling not in PER_TENSOR:
        return False
    chip = fp8_chip_of(like)
    if chip is None or chip.arch != 90 or scale_ref.reduce or scale_ref.seed is not None:
        return False
    return 0 < like.shape[0] <= FEW_ROWS and cols > 0 and cols % 16 == 0


def normalized(x: Tensor, norm: norms.Norm, spec: CastSpec, scale_ref: ScaleRef) -> Encoded:
    """Write a norm's statistics, and encode its result."""
    rows, cols = x.shape
    if has_few_rows(x, cols, spec, scale_ref) and cols <= norms.WIDEST:
        out = per_tensor(spec, rows, cols, x)
        gpu.norm.forward(x, norm, None, out.row, scale_ref)
        return out
    norms.measure(x, norm)
    return cast(x, spec, scale_ref, Prologue("norm", norm))


def cast(
    x: Tensor,
    spec: CastSpec,
    scale_ref: ScaleRef = NO_SCALE,
    prologue: Prologue = IDENTITY,
    amax: Tensor | None = None,
) -> Encoded:
    """Encode the prologue's result. `amax` spares "tensor" scaling its first pass."""
    scheme = spec.scheme
    scaling = scheme.scaling
    if scaling == "none":
        return _high_precision(x, spec, prologue)
    if scaling in MICROSCALED:
        return _microscale(x, spec, scale_ref, prologue)
    rows, cols = x.shape
    if prologue is not IDENTITY:
        if not prologue.fits(x, scaling):
            return cast(compute(x, prologue), spec, scale_ref)
        rows, cols = prologue.height(x), prologue.width(x)

    if scaling in PER_TENSOR:
        out = per_tensor(spec, rows, cols, x)
    else:
        out = Encoded(
            allocate(scheme, rows, cols, x) if spec.row else None,
            allocate(scheme, cols, rows, x) if spec.col else None,
            x.new_empty(cols) if spec.sums else None,
        )
    if x.is_meta:
        return out
    is_plain = scaling == "tensor" and prologue is IDENTITY and amax is None
    if is_plain and has_few_rows(x, cols, spec, scale_ref) and x.stride(1) == 1:
        gpu.few_rows.encode(x, None, out.row)
        return out
    seeds = scaling == "given" and scale_ref.seed is not None
    if scaling == "tensor" or seeds:
        if amax is None:
            amax = x.new_zeros(1, dtype=torch.float32)
            raise_amax(x, amax, prologue)
        if scale_ref.reduce:
            scale_ref.reduce(amax)
        if seeds:  # from this tensor alone, so that a repeat of the call needs no other's amax
            trace.call_opaque(seed_scale, scale_ref.scale, amax, scale_ref.seed)
        else:
            scale_ref = ScaleRef(amax=amax, reduce=scale_ref.reduce)
    if fp8_chip_of(x):
        gpu.cast.encode(x, scheme, out, scale_ref, prologue)
    else:
        fill_reference(x, scheme, out, scale_ref, prologue)
    return out


def refresh(kept: Encoded, x: Tensor, spec: CastSpec, scale_ref: ScaleRef, skip: Tensor) -> None:
    """Encode `x` over `kept`. If `skip` is nonzero, `kept` and the amax stay as they are."""
    scheme = spec.scheme
    if fp8_chip_of(x) and scheme.scaling not in MICROSCALED and scale_ref.seed is None:
        if scheme.scaling == "tensor":
            scale_ref = ScaleRef(amax=x.new_zeros(1, dtype=torch.float32))
            gpu.cast.encode(x, HIGH_PRECISION, Encoded(None, None), scale_ref._replace(skip=skip))
        gpu.cast.encode(x, scheme, kept, scale_ref._replace(skip=skip))
        return
    amax = None if scale_ref.amax is None else scale_ref.amax.clone()
    fresh = cast(x, spec._replace(col=kept.col is not None), scale_ref._replace(amax=amax))
    pairs = [(scale_ref.amax, amax)]
    for before, after in zip(kept[:2], fresh[:2]):
        pairs += zip(before[1:], after[1:]) if before and after else ()
    for old, new in pairs:
        if old is not None and new is not None:
            bits = torch.uint8 if old.itemsize == 1 else old.dtype
            old.data.view(bits).copy_(torch.where(skip != 0, old.view(bits), new.view(bits)))


def lasting(x: Tensor, scheme: Scheme) -> Lasting:
    """Encode the rows of a matrix to keep. With a "given" scale, `follow_scale` does that."""
    if scheme.scaling != "given":
        row, seen = cast(x, CastSpec(scheme)).row, None
    else:
        row, chip = per_tensor(CastSpec(scheme), x.shape[0], x.shape[1], x).row, fp8_chip_of(x)
        seen = x.new_full((2 * chip.processors if chip else 1, 2), torch.nan, dtype=torch.float32)
    assert row is not None
    return Lasting(row, seen)


def follow_scale(x: Tensor, kept: Lasting, scale_ref: ScaleRef) -> None:
    """Encode `x` over `kept` if the given scale has changed. Its amax is recorded either way."""
    (row, seen), (scale, amax, *_) = kept, scale_ref
    assert seen is not None and scale is not None
    if chip := fp8_chip_of(x):
        gpu.lasting.follow_scale(x, kept, scale_ref, chip)
        return
    if x.is_cuda or seen[0, 0] != scale:  # asking a GPU would wait for it
        seen.zero_()[0, :1] = scale
        fill_reference(x, row.scheme, Encoded(row, None), ScaleRef(scale, seen[0, 1:]))
    if amax is not None:
        torch.maximum(amax, seen[0, 1:], out=amax)


def _high_precision(x: Tensor, spec: CastSpec, prologue: Prologue) -> Encoded:
    sums = x.new_empty(prologue.width(x)) if spec.sums else None
    y = None if prologue is IDENTITY else x.new_empty((prologue.height(x), prologue.width(x)))
    if (y is not None or sums is not None) and not x.is_meta:
        if chip_of(x):
            row = None if y is None else Operand(HIGH_PRECISION, y)
            gpu.cast.encode(x, HIGH_PRECISION, Encoded(row, None, sums), NO_SCALE, prologue)
        else:
            values = x if y is None else y.copy_(prologue.reference(x))
            if sums is not None:
                sums.copy_(values.float().contiguous().sum(0))
    y = x if y is None else y
    col = Operand(HIGH_PRECISION, y.t()) if spec.col else None
    return Encoded(Operand(HIGH_PRECISION, y), col, sums)


def fill_reference(
    x: Tensor, scheme: Scheme, out: Encoded, scale_ref: ScaleRef, prologue: Prologue = IDENTITY
) -> None:
    """What the Triton cast does. For "tensor" scaling, `scale_ref.amax` is the tensor's."""
    values = prologue.reference(x)
    if prologue.rounds(scheme):
        values = values.to(x.dtype)
    if out.sums is not None:
        out.sums.copy_(values.float().contiguous().sum(0))
    if scheme.scaling in PER_TENSOR:
        _fill_per_tensor(values, scheme, out, scale_ref)
        return
    for operand, oriented in ((out.row, values), (out.col, values.t())):
        if operand is not None:
            codec.fill_blocks(operand, oriented)


def _fill_per_tensor(values: Tensor, scheme: Scheme, out: Encoded, scale_ref: ScaleRef) -> None:
    scale, amax = scale_ref.scale, codec.amax_of(values)
    if scale_ref.amax is not None and scheme.scaling == "given":
        torch.maximum(scale_ref.amax, amax, out=scale_ref.amax)
    elif scale_ref.amax is not None:
        scale = codec.scale_from(scale_ref.amax, scheme)
    assert scale is not None
    factor = codec.nan_where_inf(scale, amax) if scheme.inf_to_nan else scale
    for operand, oriented in ((out.row, values), (out.col, values.t())):
        if operand is not None:
            codec.fill_scaled(operand, oriented, factor)
            torch.reciprocal(scale, out=operand.scale)


def _microscale(x: Tensor, spec: CastSpec, scale_ref: ScaleRef, prologue: Prologue) -> Encoded:
    """MXFP8 and NVFP4, whose orientations each have blocks of their own."""
    scheme, chip = spec.scheme, fp8_chip_of(x)
    is_fused = chip and prologue.tokens is None and prologue.weights is None
    if prologue is not IDENTITY and not (is_fused and prologue.fits(x, "block")):
        x, prologue = compute(x, prologue), IDENTITY
    rows, cols = x.shape[0], prologue.width(x)

    def room(columns: bool) -> Operand:
        if chip and chip.arch < FIRST_MICROSCALING_ARCH and spec.at_once[columns]:
            return allocate_widened(scheme, rows, cols, x, columns)
        return allocate(scheme, *((cols, rows) if columns else (rows, cols)), x)

    sums = x.new_empty(cols) if spec.sums else None
    out = Encoded(room(False) if spec.row else None, room(True) if spec.col else None, sums)
    if x.is_meta:
        return out
    if not chip:
        _fill_microscaled(x, out, scale_ref)
        return out._replace(sums=column_sums(x)) if spec.sums else out
    if amaxes := [each.amax.zero_() for each in out[:2] if each and each.amax is not None]:
        gpu.microscale.encode(x, scheme, out, prologue, measures=True)
        if scale_ref.reduce:
            for amax in amaxes:
                scale_ref.reduce(amax)
    gpu.microscale.encode(x, scheme, out, prologue, measures=False)
    return out


def _fill_microscaled(x: Tensor, out: Encoded, scale_ref: ScaleRef) -> None:
    for operand, source in ((out.row, x), (out.col, x.t())):
        if operand is None:
            continue
        if operand.amax is not None:
            if operand is out.col and operand.scheme.hadamard:
                source = codec.hadamard(source.float()).bfloat16()
            raise_amax(source, operand.amax.zero_())
            if scale_ref.reduce:
                scale_ref.reduce(operand.amax)
        codec.fill_blocks(operand, source)


def decode(operand: Operand, dtype: torch.dtype) -> Tensor:
    """An operand's values, with its padding and any Hadamard transform."""
    if operand.scale is not None and fp8_chip_of(operand.data):
        return gpu.decode.decode(operand, dtype)
    return codec.decode(operand).to(dtype)


def transposed(operand: Operand, cols: int) -> Operand:
    """The other orientation of an operand of `cols` columns whose scales serve both."""
    scheme, data, scale, _ = operand
    assert scale is not None and scheme.scaling in (*PER_TENSOR, "tile")
    rows = data.shape[0]
    out = data.new_empty((cols, (rows + 15) // 16 * 16))
    if fp8_chip_of(data):
        gpu.cast.transpose(data, out)
    elif not data.is_meta:
        out.view(torch.uint8).zero_()[:, :rows] = data.view(torch.uint8)[:, :cols].t()
    return Operand(scheme, out, scale.t().contiguous() if scheme.scaling == "tile" else scale)
