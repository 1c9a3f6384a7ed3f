"""What the MMA groups of Hopper's attention kernels share: products, layouts and the mask."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...launch.gpu.warps import mma_layout
from . import tiles
from .hopper_pipeline import HALF, Buffers, wait
from .hopper_plan import Block


class Terms(NamedTuple):
    """A call's scalars."""

    heads: tl.tensor
    queries: tl.tensor
    scale: tl.tensor
    to_cap: tl.tensor  # from a product to the argument of the soft cap's tanh
    to_logit: tl.tensor  # from a product, or that tanh, to a logit in base 2
    threshold: tl.tensor
    keep_scale: tl.tensor


@gluon.constexpr_function
def product_layout(width: int) -> gl.NVMMADistributedLayout:
    return mma_layout(width, 16)


@gluon.jit
def zeros(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.zeros([HALF, WIDTH], gl.float32, product_layout(WIDTH))


@gluon.jit
def row_numbers(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.arange(0, HALF, gl.SliceLayout(1, product_layout(WIDTH)))


@gluon.jit
def column_numbers(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, product_layout(WIDTH)))


@gluon.jit
def each_row(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A value for each row, to broadcast over a product of WIDTH. No data moves."""
    LAYOUT: tl.constexpr = gl.SliceLayout(1, product_layout(WIDTH))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)[:, None]


@gluon.jit
def operand(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Round a product, to multiply it from registers with the tile `like`."""
    LAYOUT: tl.constexpr = gl.DotOperandLayout(0, product_layout(like.shape[-1]), 2)
    return gl.convert_layout(x.to(like.dtype), LAYOUT, assert_trivial=True)


@gluon.jit
def paired(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Round a product into words of two, each of which takes the place of its first.

    A loop can carry these as they are. 16-bit values it would take apart and join in each step.
    """
    PAIR: tl.constexpr = "bf16x2" if like.dtype == gl.bfloat16 else "f16x2"
    ROUND: tl.constexpr = "cvt.rn." + PAIR + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ROUND, "=r,=r,f,f", [x], gl.int32, True, 2)


@gluon.jit
def paired_operand(words: tl.tensor, like: tl.tensor) -> tl.tensor:
    x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], like.dtype, True, 2)
    return operand(x, like)


@gluon.jit
def exp2_now(x: tl.tensor) -> tl.tensor:
    """`exp2`, which the compiler does not put off until its result is needed."""
    return gl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, False, 1
    )


@gluon.jit
def keep_order(buffers: Buffers, buffer: tl.tuple) -> None:
    """Keep ptxas from moving the next wait for a product ahead of the softmax that should hide it.

    This waits at a barrier that is already open. That is a loop, which ptxas moves nothing across.
    """
    wait(buffers.loaded, buffer)


@gluon.jit
def seen_columns(block: Block, top: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """The start and end of the whole steps in which a group's rows, from `top` on, see anything."""
    end = gl.where(top < block.rows, tiles.clamp(top + HALF + block.high, block.columns), 0)
    return tiles.clamp(top + block.low, end) // STEP * STEP, gl.cdiv(end, STEP) * STEP


@gluon.jit
def hide(z: tl.tensor, block: Block, top: tl.tensor, at: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Put -inf where a row does not see a column. Most steps cross neither edge of the band."""
    STEP: tl.constexpr = z.shape[1]
    low, high, last = block.low + top - at, block.high + top - at, block.columns - 1 - at
    r, c = row_numbers(STEP)[:, None], column_numbers(STEP)[None, :]
    # Two bits of a column's number depend on the thread. The rest then compile to constants.
    own, constant = c & 6, c & ~6
    if gl.minimum(high, last) < STEP - 1:
        z = gl.where(constant <= gl.minimum(r + high, last) - own, z, -float("inf"))
    if low + HALF > 1:
        z = gl.where(constant >= r + low - own, z, -float("inf"))
    if flags is not None:
        z = _hide_keys(z, flags)
    return z


@gluon.jit
def is_masked(mask: tl.tuple, block: Block, tokens: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Whether a padding mask hides these keys."""
    flags, item = mask
    return gl.load(flags + block.batch.to(gl.int64) * item + tokens, real, 0) != 0


@gluon.jit
def load_key_mask(mask: tl.tuple, block: Block, at: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Start to read which of a step's keys are hidden. Each warp reads all, 32 at a time."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([STEP // 32, 1], [1, 32], [4, 1], [1, 0])
    word = gl.arange(0, STEP // 32, gl.SliceLayout(1, LAYOUT))[:, None]
    c = at + 32 * word + gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :]
    return is_masked(mask, block, block.column + c, c < block.columns)


@gluon.jit
def _hide_keys(z: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Put -inf in the columns that `load_key_mask` found hidden. Most steps have none."""
    WORDS: tl.constexpr = flags.shape[0]
    bit = gl.arange(0, 32, gl.SliceLayout(0, flags.type.layout))[None, :]
    words = gl.sum(flags.to(gl.int32) << bit, 1)
    if gl.reduce_or(words, 0) != 0:
        c, index = column_numbers(z.shape[1]), gl.arange(0, WORDS, words.type.layout)
        bits = 0 * c
        for i in gl.static_range(WORDS):
            word = gl.sum(gl.where(index == i, words, 0), 0)
            bits = gl.where(c // 32 == i, word >> (c & 6), bits)
        z = gl.where(((bits >> (c & 25)) & 1)[None, :] != 0, -float("inf"), z)
    return z


@gluon.jit
def is_kept(
    seed: tl.tensor, terms: Terms, block: Block, head: tl.tensor, top: tl.tensor, at: tl.tensor,
    STEP: tl.constexpr, OF_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dropout's mask for a step."""
    i = (block.row + top + row_numbers(STEP))[:, None]
    j = (block.column + at + column_numbers(STEP))[None, :]
    batch_head = block.batch * terms.heads + head
    return tiles.is_kept(
        seed, batch_head, j if OF_KEYS else i, i if OF_KEYS else j, terms.threshold
    )


@gluon.jit
def statistics_at(block: Block, terms: Terms, rows: tl.tensor) -> tl.tensor:
    """Where these rows of a block of queries lie in the log-sum-exp."""
    return (block.batch * terms.heads + block.head).to(gl.int64) * terms.queries + block.row + rows
