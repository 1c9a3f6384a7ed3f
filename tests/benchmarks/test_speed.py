"""The speed benchmark compares like with like, and reports what it measured."""

import json
import os
from unittest import mock

import pytest
import torch
from matplotlib.image import imread

import speed
import workloads
from support import relative_error
from workloads import Workload

TINY = {
    "linear": Workload("linear", 2, 16, 32, 64),
    "mlp": Workload("mlp", 2, 16, 32, 64),
    "attention": Workload("attention", 2, 16, 64, heads=4, kv_heads=2),
    "llama": Workload("layer", 2, 16, 64, 64, 4, 1),
    "gpt": Workload("layer", 2, 16, 64, 64, 1, 1, llama=False),
    "experts": Workload("experts", 8, 16, 32, 64, experts=4),
}


@pytest.fixture
def main(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "WORKLOADS", TINY)
    monkeypatch.setattr(speed, "ROUND_SECONDS", 0)
    with mock.patch.dict(os.environ):
        yield lambda *arguments: speed.main(list(arguments))


@pytest.mark.parametrize("workload", TINY.values(), ids=TINY)
def test_the_baseline_computes_the_same_function(workload):
    plain, (ours, kwargs) = workloads.torch_model(workload), workloads.library_model(workload)
    if parameters := list(plain.parameters()):
        values = torch.nn.utils.parameters_to_vector(parameters).detach()
        sizes = [p.numel() for p in ours.parameters()]
        for parameter, value in zip(ours.parameters(), values.split(sizes)):
            parameter.detach().copy_(value.view_as(parameter))
    inputs = workload.inputs()
    assert relative_error(ours(*inputs, **kwargs), plain(*inputs)) < 0.01


def test_experts_share_all_the_tokens_unevenly():
    splits = workloads.WORKLOADS["experts_64"].splits()
    assert splits[:4] == [256, 640, 768, 384] and sum(splits) == 8 * 4096


def test_a_run_saves_its_figures_and_a_chart(main, capsys, tmp_path):
    assert not main("--only=linear,attention", "--variants=bf16,delayed", "--tokens=2")
    report = json.loads((tmp_path / "speed.json").read_text())
    linear, attention = report["results"].values()
    assert (list(linear), list(attention)) == (["torch", "bf16", "delayed"], ["torch", "bf16"])
    printed = capsys.readouterr().out
    assert f"{linear['torch']['ms'] / linear['delayed']['ms']:.2f}x" in printed
    assert "2 times the tokens" in printed and "first call" not in printed
    assert imread(tmp_path / "speed.png").std() > 0


def test_a_failed_variant_is_reported_and_spares_the_others(main, capsys):
    with mock.patch.object(workloads, "library_model", side_effect=MemoryError("too large")):
        assert main("--only=linear", "--variants=bf16", "--first-call")
    _, plain, ours = capsys.readouterr().out.splitlines()
    assert "1.00x" in plain and "first call" in plain and "FAILED: MemoryError: too large" in ours


def save(name, plain, ours, device="A GPU"):
    results = {"layer": {"torch": {"ms": plain}, "delayed": {"ms": ours}}}
    with open(name, "w") as file:
        json.dump(dict(device=device, torch="2.11.0", tokens=1, results=results), file)
    return name


def test_saved_runs_give_the_median_of_their_own_speeds(main, capsys):
    names = save("a", 6.0, 2.0), save("b", 4.0, 4.0), save("c", 20.0, 8.0)
    assert not main("--load", *names)
    assert capsys.readouterr().out.split()[-5:] == ["layer", "delayed", "4.000", "ms", "2.50x"]
    figure = speed.chart(speed.summary([*map(speed.saved_report, names)]), "")
    assert [bar.get_height() for bar in figure.axes[0].patches] == [2.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only=linear,conv"], "'conv' is not one of linear, mlp"),
        (["--variants=torch+graph"], "'torch+graph' is not one of"),
        (["--tokens=0"], "at least 1, got 0"),
        (["--chart=nowhere/speed.png"], "the folder of nowhere/speed.png does not exist"),
        (["--load", "missing"], "missing is not a saved report"),
        (["--load", "a", "b"], "the reports differ"),
    ],
)
def test_bad_input_is_named(main, capsys, arguments, message):
    save("a", 1.0, 1.0), save("b", 1.0, 1.0, "Another GPU")
    with pytest.raises(SystemExit, match="2"):
        main(*arguments)
    assert message in capsys.readouterr().err
