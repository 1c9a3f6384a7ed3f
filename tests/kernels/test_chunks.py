import pytest
import torch
import torch.nn.functional as F

from support import DEVICE
from transformer_engine.kernels.moe.permute import INVALID, map_from_chunks, resize_chunks


def on_device(*lists):
    return [torch.tensor(each, device=DEVICE) for each in lists]


@pytest.mark.parametrize("sizes", [[0], [5], [3, 0, 4500, 1], [0, 1, 2] * 44], ids=len)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_sorting_map_lists_each_chunks_rows(either_path, sizes, dtype):
    order, length = torch.randperm(len(sizes)).tolist(), sum(sizes)
    chunks = torch.arange(length).split(sizes)
    strided = torch.tensor(sizes, device=DEVICE, dtype=dtype).repeat_interleave(2)[::2]
    row_map = map_from_chunks(strided, *on_device(order), length)
    assert row_map.dtype == torch.int32
    assert row_map[:, 0].tolist() == [*torch.cat([chunks[i] for i in order]).tolist(), length]


@pytest.mark.parametrize(
    ("sizes", "order"),
    [
        ([2500, 2500, 1], [0, 1, 2]),
        ([2500, 2499, 0], [0, 1, 2]),
        ([5001, -1, 0], [0, 1, 2]),
        ([2500, 2500, 0], [1, 1, 2]),
        ([2500, 2500, 0], [0, 1, 3]),
        ([2500, 2500, 0], [-1, 1, 2]),
        ([2500, 2500, 0], [2**32, 1, 2]),
    ],
    ids=str,
)
def test_wrong_chunks_make_every_row_invalid(either_path, sizes, order):
    row_map = map_from_chunks(*on_device(sizes, order), 5000)
    assert row_map[:, 0].tolist() == [INVALID] * 5000 + [0]


@pytest.mark.parametrize(("old", "width"), [([0] * 130 + [1, 0, 3], 1), ([3, 0, 2], 2100)])
def test_chunks_grow_by_zeros_and_shrink_back(either_path, old, width):
    x, new = torch.randn(sum(old), width, device=DEVICE), [n + n % 2 for n in old]
    padded = resize_chunks(x, old, new)
    assert torch.equal(padded, torch.cat([F.pad(c, (0, 0, 0, len(c) % 2)) for c in x.split(old)]))
    assert torch.equal(resize_chunks(padded, new, old), x)
