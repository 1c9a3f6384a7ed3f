"""Plain tensors in, plain tensors out.

Each module here allocates its results and holds the PyTorch reference, which is also the CPU
path. Its namesake in `gpu` holds the Triton kernel that fills the same results.
"""
