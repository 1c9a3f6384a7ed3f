"""How a Gluon kernel addresses a `Heads` argument. `driver.heads_map` has the host's half."""

from __future__ import annotations

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def corner(
    heads: tl.tensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor, count: tl.tensor,
    channel: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The coordinates of a tile that stops after `count` tokens, from none to all of its rows."""
    each_item, each_head, wrap, rows = (
        heads.shape[0],
        heads.shape[1],
        heads.shape[2],
        heads.shape[3],
    )
    stop = gl.maximum(token + count, 1)  # even an empty copy must point into the tensor
    return wrap, batch * each_item + head * each_head, stop, rows - count, channel
