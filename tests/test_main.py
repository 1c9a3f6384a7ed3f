"""`python -m transformer_engine`."""

import os
import subprocess
import sys

import pytest
import torch

from support import DEVICE
from transformer_engine import __main__ as command
from transformer_engine import __version__


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["transformer_engine"])
    monkeypatch.setenv("NVTE_EMULATE", "1")
    return lambda: (command.main(), capsys.readouterr().out)


def test_runs_with_no_gpu_and_warns_of_nvidias_packages(tmp_path):
    (folder := tmp_path / "transformer_engine_cu12-2.9.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: transformer_engine_cu12\nVersion: 2.9.0\n")
    path = os.pathsep.join([*sys.path, str(tmp_path)])
    environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    arguments = [sys.executable, "-m", "transformer_engine"]
    out = subprocess.check_output(arguments, env=environment, text=True)
    for expected in (__version__, torch.__version__, "no CUDA GPU", "PyTorch's CPU kernel"):
        assert expected in out
    assert out.count("emulated") == 5 and out.count(" ok, ") == 7
    assert "pip uninstall transformer-engine-cu12`" in out


def test_says_what_is_native_whatever_the_environment_claims(report):
    status, out = report()
    has_fp8 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    assert (status, out.count("emulated")) == (0, 2 if has_fp8 else 5), out
    assert "WARNING" not in out


@pytest.mark.parametrize("fault", [lambda y: 2 * y, lambda y: y * torch.nan, lambda y: 1 / 0])
def test_a_fault_fails_the_check(report, monkeypatch, fault):
    forward = command.te.Linear.forward
    monkeypatch.setattr(command.te.Linear, "forward", lambda *args: fault(forward(*args)))
    status, out = report()
    assert (status, out.count("FAILED"), out.count(" ok, ")) == (1, 7, 1)
