import pytest
import torch

import transformer_engine_torch as tex
from support import DEVICE
from transformer_engine.pytorch.constants import TE_DType


def test_dtype_is_the_packages():
    assert TE_DType[torch.float8_e4m3fn] is tex.DType.kFloat8E4M3


@pytest.mark.parametrize("rank", range(3))
def test_a_rank_holds_two_mirrored_chunks_of_each_sequence(rank):
    cu_seqlens = torch.tensor([0, 12, 12, 18, 42], dtype=torch.int32, device=DEVICE)
    chunks = [tokens.chunk(6) for tokens in torch.arange(42).split([12, 6, 24])]
    expected = torch.cat([part[i] for part in chunks for i in (rank, 5 - rank)])
    actual = tex.thd_get_partitioned_indices(cu_seqlens, 42, 3, rank)
    assert actual.dtype == torch.int32 and actual.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="total_tokens"):
        tex.thd_get_partitioned_indices(cu_seqlens, 40, 3, rank)
