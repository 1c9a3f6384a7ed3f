"""What Hopper's three FP8 attention kernels share: their tiles, masks and ring of operands.

In each, a program owns a block of one head's tokens. A producer warp copies the other side's tiles
into a ring in shared memory, and each group of four warps multiplies 64 of the tokens by them.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...cast.gpu import scales
from ...launch.gpu.warps import mma_layout
from ..fp8_codes import Codes
from ..terms import Rule
from .fp8_casts import span_arguments
from .tiles import LOG2_E

AVAILABLE = not triton.knobs.runtime.interpret  # Gluon has no interpreter
_CACHED_BYTES = 8 << 20


def problem(
    codes: Codes, spans: Tensor | None, hidden: Tensor | None, rule: Rule
) -> tuple[Any, ...]:
    """The arguments that all three kernels take after their tiles. `hidden` is packed."""
    batch, heads, queries, _ = codes.q.shape
    _, groups, keys, _ = codes.k.shape
    return (
        codes.scales, hidden, *span_arguments(spans), batch, heads, heads // groups, queries, keys,
        rule.left, rule.right, int(rule.bottom_right), rule.shift, rule.scale, rule.packed,
    )  # fmt: skip


def cached_heads(size: int) -> int:
    """How many key heads to work on at once, if `size` bytes of each are in use at a time.

    Few heads stay in the L2 cache, but more let the longest jobs start first.
    """
    return _CACHED_BYTES // size + 1


def matrix(codes: Tensor) -> Tensor:
    return codes.view(codes.shape[0] * codes.shape[1] * codes.shape[2], codes.shape[3])


@gluon.constexpr_function
def sums_layout(width: int) -> gl.NVMMADistributedLayout:
    """That of a warp group's product of 64 rows and `width` columns."""
    return mma_layout(width, 8)


@gluon.constexpr_function
def wide_layout(width: int) -> gl.BlockedLayout:
    """For rows of 16-bit results, in which a thread stores 16 bytes."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def job(slots: tl.tensor, count: tl.tensor, band: tl.tensor) -> tl.tuple:
    """A program's turn among a head's `slots`, and which of `count` heads in the batch it has.

    All turns of a `band` of heads come before the next band's.
    """
    band = gl.minimum(band, count)
    first, rest = gl.program_id(0) // (band * slots) * band, gl.program_id(0) % (band * slots)
    width = gl.minimum(band, count - first)
    return rest // width, first + rest % width


@gluon.jit
def head_scales(inverses: tl.tensor, kv_head: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """The inverse scales of a group's queries, keys and values."""
    at = inverses + kv_head
    return gl.load(at), gl.load(at + groups), gl.load(at + 2 * groups)


@gluon.jit
def logit_factor(q_scale: tl.tensor, k_scale: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Takes a product of codes to a logit in base 2. It is never 0, so -inf stays -inf."""
    return gl.maximum(q_scale * k_scale * (scale * LOG2_E), 1e-36)


@gluon.jit
def room_for(source: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Shared memory for so many of a descriptor's tiles."""
    SHAPE: tl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, SHAPE[0], SHAPE[1]], source.layout)


@gluon.jit
def as_operand(x: tl.tensor, dtype: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Round a product's result, to be the left operand of one that is `WIDTH` wide.

    Of each 16 columns, thread t of 4 has results 2t, 2t + 1, 2t + 8 and 2t + 9, but must supply
    operands 4t to 4t + 3. The columns are renamed to suit, and no thread exchanges any: the right
    operand's tokens were stored in that same order.
    """
    COUNT: tl.constexpr = x.shape[1]
    x = x.reshape(64, COUNT // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, COUNT)
    x = gl.convert_layout(x, gl.DotOperandLayout(0, sums_layout(WIDTH), 4), assert_trivial=True)
    return x.to(dtype)


@gluon.jit
def is_cut(first: tl.tensor, at: tl.tensor, band: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """Whether any of 64 tokens from `first` misses any of COUNT of the other side's from `at`.

    Token n meets those from n - behind to n + ahead, of the other side's `others`.
    """
    behind, ahead, others = band
    return (at < first + 63 - behind) | (at + COUNT > gl.minimum(first + ahead + 1, others))


@gluon.jit
def masked(
    x: tl.tensor, first: tl.tensor, at: tl.tensor, band: tl.tuple, OTHERWISE: tl.constexpr
) -> tl.tensor:
    """Fill in the pairs of such a tile that do not meet. They may hold NaN from padding."""
    if is_cut(first, at, band, x.shape[1]):
        behind, ahead, others = band
        own = first + gl.arange(0, 64, gl.SliceLayout(1, x.type.layout))
        j = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
        low, high = own - behind - at, gl.minimum(own + ahead, others - 1) - at
        # Bits 1 and 2 of a column are its thread's. The rest are constants, which need no register.
        low, high, j = low[:, None] - (j & 6), high[:, None] - (j & 6), j & ~6
        x = gl.where((j >= low) & (j <= high), x, OTHERWISE)
    return x


@gluon.jit
def hidden_bits(hidden: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The four words that say which of a tile's 128 keys a mask hides."""
    at = hidden + 4 * tile
    return gl.load(at), gl.load(at + 1), gl.load(at + 2), gl.load(at + 3)


@gluon.jit
def is_hidden(words: tl.tuple, j: tl.tensor) -> tl.tensor:
    word = gl.where(
        j < 64, gl.where(j < 32, words[0], words[1]), gl.where(j < 96, words[2], words[3])
    )
    return (word >> (j & 31)) & 1 != 0


@gluon.jit
def without_hidden(x: tl.tensor, words: tl.tuple, OTHERWISE: tl.constexpr) -> tl.tensor:
    """Fill in the columns of hidden keys."""
    if (words[0] | words[1] | words[2] | words[3]) != 0:
        j = gl.arange(0, 128, gl.SliceLayout(0, x.type.layout))
        own = (words[0] >> (j & 6), words[1] >> (j & 6), words[2] >> (j & 6), words[3] >> (j & 6))
        x = gl.where(is_hidden(own, j & ~6)[None, :], OTHERWISE, x)  # split as in `masked`
    return x


@gluon.jit
def store_rows(
    x: tl.tensor, target: tl.tuple, first: tl.tensor, amax: tl.tensor, cast: tl.tuple = None,
    cast_amax: tl.tensor = None,
) -> None:  # fmt: skip
    """Write 64 tokens' results from `first` on, and raise `amax` to their largest magnitude.

    `target` is the address of a sequence's first row, the rows' stride, the number of real tokens,
    and the number of rows to write: those of padding get zeros. A `cast` has them written in FP8
    too: it is that copy's first row, and the address of its scale.
    """
    start, stride, count, written = target
    own = first + gl.arange(0, 64, gl.SliceLayout(1, x.type.layout))
    x = gl.where((own < count)[:, None], x, 0.0)
    DTYPE: tl.constexpr = start.dtype.element_ty
    if amax is not None or cast_amax is not None:
        largest = gl.maximum(gl.max(gl.max(gl.abs(x), 1), 0), 0.0)
    if amax is not None:
        scales.record(amax, largest)
    if cast_amax is not None:
        scales.record(cast_amax, largest.to(DTYPE).to(gl.float32))
    WIDE: tl.constexpr = wide_layout(x.shape[1])
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, WIDE))[:, None]
    at = rows * stride + gl.arange(0, x.shape[1], gl.SliceLayout(0, WIDE))[None, :]
    y = gl.convert_layout(x.to(DTYPE), WIDE)
    gl.store(start + at, y, rows < written)
    if cast is not None:
        codes, scale = cast
        scaled = scales.scaled(y.to(gl.float32), gl.load(scale))
        gl.store(codes + at, scaled.to(codes.dtype.element_ty), rows < written)
