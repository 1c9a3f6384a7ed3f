"""The wheel is pure, and works away from the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

ROOT = pathlib.Path(__file__).parents[1]
TRAIN = """
import importlib.metadata, sys, torch
import transformer_engine, transformer_engine_torch, transformer_engine.pytorch as te

assert transformer_engine.__file__.startswith(sys.argv[1]), transformer_engine.__file__
assert importlib.metadata.version("transformer-engine") == transformer_engine.__version__
assert "triton" not in sys.modules
torch.manual_seed(0)
layer = te.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, device="cpu")
optimizer, x = torch.optim.Adam(layer.parameters(), 1e-2), torch.randn(16, 2, 32)
for _ in range(30):
    with te.autocast():
        loss = layer(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
"""


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


def test_an_installed_wheel_trains_a_layer(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.rmtree(source)

    (wheel,) = tmp_path.glob("transformer_engine-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/**/*.py")}
    assert packed == modules | {"transformer_engine/py.typed"}

    options = "--no-index", "--no-deps", "--no-compile", "--target", installed
    python("-m", "pip", "install", *options, wheel)
    env = os.environ | {"PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    losses = [*map(float, python("-c", TRAIN, installed, cwd=tmp_path, env=env).split())]
    assert losses[-1] < losses[0] / 4
