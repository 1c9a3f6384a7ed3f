"""Named random streams, such as one that differs between tensor-parallel ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_all_states: dict[str, Any] = {}


def get_all_rng_states() -> dict[str, Any]:
    """The states of the tracker that was last changed. CUDA graphs register them."""
    return _all_states


def set_all_rng_states(states: dict[str, Any]) -> None:
    """Replace what `get_all_rng_states` returns."""
    global _all_states
    _all_states = states


def _default_generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    index = torch.cuda.current_device()  # this also makes the generators
    return torch.cuda.default_generators[index]


@contextlib.contextmanager
def _drawing_from(default: torch.Generator, stream: torch.Generator) -> Iterator[None]:
    if default.device.type == "cuda":  # these two share a state, as a graph's capture allows
        outer = default.graphsafe_get_state()
        default.graphsafe_set_state(stream)
        try:
            yield
        finally:
            default.graphsafe_set_state(outer)
        return
    before = default.get_state()
    default.set_state(stream.get_state())
    try:
        yield
    finally:
        stream.set_state(default.get_state())
        default.set_state(before)


class CudaRNGStatesTracker:
    """Named random streams of the current GPU, or of the CPU if there is none.

    Each state is a `torch.Generator`, which a CUDA graph can register and advance.
    """

    def __init__(self) -> None:
        self.states_: dict[str, Any] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forget every stream."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Any]:
        """The live generators by name. To keep a stream's position, `clone_state()` its own."""
        return dict(self.states_)

    def set_states(self, states: dict[str, Any]) -> None:
        """Take these streams: generators, or the tensors that their `get_state()` gave."""
        self.states_ = {
            name: state
            if isinstance(state, torch.Generator)
            else torch.Generator(_default_generator().device).set_state(state.cpu())
            for name, state in states.items()
        }
        set_all_rng_states(self.states_)

    def add(self, name: str, seed: int) -> None:
        """Start a stream. Its name and its seed must both be new."""
        if seed in self.seeds_:
            raise ValueError(f"seed {seed} already exists")
        if name in self.states_:
            raise ValueError(f"RNG state {name!r} already exists")
        self.states_[name] = torch.Generator(_default_generator().device).manual_seed(seed)
        self.seeds_.add(seed)
        set_all_rng_states(self.states_)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, random numbers come from this stream, and the default one stands still."""
        if name not in self.states_:
            raise KeyError(f"RNG state {name!r} was not added: there are {list(self.states_)}")
        with _drawing_from(_default_generator(), self.states_[name]):
            yield
