"""What the tests share."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()
