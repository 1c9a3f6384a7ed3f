"""CUDA graphs of callables: the order of capture, its undoing, the capture itself, and replays."""
