"""The decoding benchmark gives each variant the same work, at tiny sizes."""

import dataclasses
import json

import decoding
import pytest
import torch

import speed

pytest.importorskip("transformers")

SIZES = dict(length=8, hidden=64, ffn=128, heads=2, kv_heads=1, layers=1, vocabulary=64)
TINY = {name: dataclasses.replace(w, **SIZES) for name, w in decoding.WORKLOADS.items()}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "WORKLOADS", TINY)
    monkeypatch.setattr(decoding, "NEW_TOKENS", 2)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(speed, "ROUND_SECONDS", 0)


def test_variants_generate_as_many_tokens_from_one_prompt():
    plain, ours = (decoding.generation(TINY["generate_1b"], v)() for v in ("torch", "current"))
    assert plain.shape == ours.shape == (1, 10) and torch.equal(plain[:, :8], ours[:, :8])


def test_each_row_is_timed_beside_pytorch(tmp_path, capsys):
    decoding.main(["--only=mlp_decode,generate_1b", "--variants=current"])
    results, printed = json.loads((tmp_path / "decoding.json").read_text()), capsys.readouterr().out
    assert list(results["results"]) == ["mlp_decode", "generate_1b"]
    for rows in results["results"].values():
        assert f"{rows['torch']['ms'] / rows['current']['ms']:.2f}x" in printed
