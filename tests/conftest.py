import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import DEVICE, simulate

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(50_000)  # compiling makes many objects, and no GPU memory waits on them
torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Each full collection of garbage would walk all that the tests import."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if DEVICE == "cpu" and item.get_closest_marker("gpu"):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_accelerator_is_left():
    """accelerate keeps the first one's settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)


@pytest.fixture
def environment(monkeypatch):
    """A function that sets attention's `NVTE_` variables for this test."""
    from transformer_engine.kernels.attention.choice import selection

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"NVTE_{name}", str(value))
        selection["backend_selection_requires_update"] = True

    yield set_variables
    selection["backend_selection_requires_update"] = True


@pytest.fixture
def triton_path():
    """Tensors on DEVICE take the Triton kernels: natively on a GPU, else in the interpreter."""
    if DEVICE == "cuda":
        yield
        return
    pytest.importorskip("triton")
    with simulate.interpreted():
        yield


@pytest.fixture(params=["reference", "triton"])
def either_path(request):
    """Run a test on the PyTorch references, and again on the Triton kernels."""
    if request.param == "triton":
        request.getfixturevalue("triton_path")
        yield
    else:
        with simulate.reference():
            yield
