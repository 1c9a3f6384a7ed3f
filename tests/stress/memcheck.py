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
from transformer_engine.kernels.launch import backend

#: No size fills a tile. The second has sizes that Hopper's fused GEMM and attention take.
SHAPES = (3, 43, 70), (3, 75, 160)
#: That GEMM takes products with no activation only if they are large.
LARGE = 3, 433, 1232
#: Attention's rings of tiles go round more than once, at each of its three tile widths.
LONG = (2, 650, 96), (2, 650, 160), (2, 330, 400)

if __name__ == "__main__":
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
        sys.exit("set PYTORCH_NO_CUDA_MEMORY_CACHING=1: the caching allocator hides stray accesses")
    # With few processors, a persistent program takes several blocks and reuses its buffers.
    chip = backend._describe(0)._replace(processors=5)
    backend._describe = lambda _: chip
    stops = STOPS | FP8_STOPS
    for name in sys.argv[1:] or stops:
        more = [LARGE] if name.startswith("multiply") else LONG if name.startswith("attend") else []
        for shape in (*SHAPES, *more):
            stops[name](torch.randn(shape, dtype=torch.bfloat16).cuda())
            torch.cuda.synchronize()
        print("ran", name, flush=True)
