"""Names for element types, and their PyTorch equivalents."""

from enum import IntEnum

import torch


class DType(IntEnum):
    """An element type, as quantizers take it."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


TE_DType_To_Torch = {
    DType.kByte: torch.uint8,
    DType.kInt32: torch.int32,
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
    DType.kFloat4E2M1: torch.float4_e2m1fn_x2,
}
TE_DType = {dtype: name for name, dtype in TE_DType_To_Torch.items()}
