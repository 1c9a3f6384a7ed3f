"""Rotary embeddings in float64, written from their definition."""

import torch


def rotated(x, angles, interleaved):
    """`angles` broadcast against `x`, but for having only the rotated channels."""
    width = angles.shape[-1]
    x, angles = x.double(), angles.double()
    quarter_turn = torch.zeros(width, width, dtype=torch.float64)
    for i in range(width // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + width // 2)
        quarter_turn[a, b], quarter_turn[b, a] = 1, -1
    head = x[..., :width]
    head = head * angles.cos() + head @ quarter_turn.to(x.device) * angles.sin()
    return torch.cat([head, x[..., width:]], -1)
