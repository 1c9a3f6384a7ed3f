"""Every kernel on a tensor of more than 2^31 elements, where 32-bit offsets would wrap."""

import pytest
import torch

from support import DEVICE, relative_error
from support.tour import STOPS

BATCH, TOKENS, WIDTH = 2**12 + 2, 128, 2**12  # the last two items lie past element 2^31


@pytest.mark.gpu
@pytest.mark.parametrize("name", STOPS)
def test_the_last_of_equal_items_is_as_one_alone(name):
    if torch.cuda.get_device_properties(DEVICE).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    item = torch.randn(1, TOKENS, WIDTH, device=DEVICE, dtype=torch.bfloat16)
    local, totals = STOPS[name](item)
    many_local, many_totals = STOPS[name](item.repeat(BATCH, 1, 1))
    errors = [relative_error(many[-len(one) :], one) for many, one in zip(many_local, local)]
    errors += [relative_error(many, BATCH * one.float()) for many, one in zip(many_totals, totals)]
    del many_local
    torch.cuda.empty_cache()
    assert all(error < 1e-2 for error in errors), errors
