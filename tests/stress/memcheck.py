"""Run the kernels at ragged sizes, for compute-sanitizer to watch. Arguments pick tour stops.

PYTHONPATH=src:tests PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
    --padding 128 --report-api-errors no --target-processes application-only \
    python tests/stress/memcheck.py
"""

import os
import sys

import torch

from support.fp8_tour import FP8_STOPS
from support.tour import STOPS

#: No size fills a tile. The second has sizes that Hopper's fused GEMM and attention take.
SHAPES = (3, 43, 70), (3, 75, 160)
#: That GEMM takes products with no activation only if they are large.
LARGE = 3, 433, 1232

if __name__ == "__main__":
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
        sys.exit("set PYTORCH_NO_CUDA_MEMORY_CACHING=1: the caching allocator hides stray accesses")
    stops = STOPS | FP8_STOPS
    for name in sys.argv[1:] or stops:
        for shape in (*SHAPES, LARGE) if name.startswith("multiply") else SHAPES:
            stops[name](torch.randn(shape, dtype=torch.bfloat16).cuda())
            torch.cuda.synchronize()
        print("ran", name, flush=True)
