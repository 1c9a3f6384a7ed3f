"""The benchmarks of transformers' models give each variant the same work, at tiny sizes."""

import dataclasses
import json
from unittest import mock

import pytest
import torch

import speed
import transformer_engine.pytorch as te
import workloads

for package in "transformers", "accelerate", "peft":
    pytest.importorskip(package)
converted_llama = pytest.importorskip("converted_llama")
transformers_trainer = pytest.importorskip("transformers_trainer")

SIZES = dict(batch=2, length=16, hidden=64, ffn=128, heads=2, kv_heads=1, layers=1, vocabulary=256)
TINY = {name: dataclasses.replace(w, **SIZES) for name, w in converted_llama.MODELS.items()}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "WORKLOADS", TINY)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(speed, "ROUND_SECONDS", 0)
    monkeypatch.setattr(converted_llama, "MODELS", TINY)


def gradients(workload, variant):
    trainer = workloads.make_trainer(workload, variant)
    trainer.forward().backward()
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    return torch.cat([p.grad.flatten().float() for p in trained])


@pytest.mark.parametrize("workload", TINY.values(), ids=TINY)
def test_variants_have_the_same_weights_and_batches(workload):
    plain, ours, fp8 = (gradients(workload, each) for each in ("torch", "bf16", "current"))
    assert (ours - plain).norm() < 0.02 * plain.norm() < (fp8 - plain).norm() < 0.3 * plain.norm()


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel")
def test_dpa_reaches_a_converted_model():
    usual, ours = (gradients(TINY["hf_llama_8b"], each) for each in ("current", "current+dpa"))
    assert 0 < (ours - usual).norm() < 0.3 * usual.norm()


def test_variants_have_the_same_experts():
    sizes = dict(SIZES, experts=2, top_k=2, head_size=32)
    workload = dataclasses.replace(workloads.WORKLOADS["hf_qwen3_moe"], **sizes)
    test_variants_have_the_same_weights_and_batches(workload)


def test_the_models_have_their_real_sizes(monkeypatch):
    monkeypatch.setattr(transformers_trainer, "DEVICE", "meta")
    llama_1b = transformers_trainer.language_model(workloads.WORKLOADS["hf_llama_1b"])
    assert llama_1b.num_parameters() == 1_235_814_400  # Llama 3.2 1B's
    whole = dataclasses.replace(workloads.WORKLOADS["hf_qwen3_moe"], layers=48, vocabulary=151936)
    assert transformers_trainer.language_model(whole).num_parameters() == 30_532_122_624


def test_lora_trains_only_its_adapters():
    model = workloads.make_trainer(TINY["hf_lora_8b"], "bf16").model
    trained = {name: p.dtype for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 2 * 7 and all("lora_" in name for name in trained)
    assert set(trained.values()) == {torch.bfloat16}


def test_liger_leaves_the_other_variants_alone():
    pytest.importorskip("liger_kernel")
    names = vars(pytest.importorskip("transformers.models.llama.modeling_llama"))
    before = dict(names)
    trainer = workloads.make_trainer(TINY["hf_llama_8b"], "liger")
    with trainer.precision():
        assert names["apply_rotary_pos_emb"].__module__.startswith("liger_kernel")
    assert names == before


def test_whole_models_are_timed(tmp_path):
    assert not speed.main(["--only=hf_llama_1b,hf_lora_8b", "--variants=delayed,delayed+graph"])
    results = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert [list(rows) for rows in results.values()] == [["torch", "delayed"]] * 2


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the script wants one GPU")
@pytest.mark.parametrize("name", ["hf_llama_8b", "hf_lora_8b"])
def test_a_trainers_step(name, tmp_path, capsys):
    with mock.patch.object(te, "convert", wraps=te.convert) as convert:
        converted_llama.main([f"--only={name}", "--steps=5", "--json=figures.json"])
    assert [call.kwargs["recipe"] for call in convert.call_args_list] == [
        workloads.RECIPES["delayed"]
    ]
    plain, ours = json.loads((tmp_path / "figures.json").read_text())["results"][name].values()
    assert plain["loss"] != ours["loss"] == pytest.approx(plain["loss"], rel=0.01)
    assert f"{plain['ms'] / ours['ms']:.2f}x" in capsys.readouterr().out


def test_the_clock_leaves_out_the_warm_up():
    clock = converted_llama.Clock()
    clock.ends = [0, 10, 20, 30, 31, 34]
    assert clock.median_ms() == 2000


@pytest.mark.parametrize(
    ("option", "message"),
    [("--steps=4", "more than 4"), ("--only=gpt", "'gpt' is not"), ("--json=no/a", "not exist")],
)
def test_bad_input_is_named(option, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        converted_llama.main([option])
    assert message in capsys.readouterr().err
