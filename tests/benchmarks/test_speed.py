"""The speed benchmark compares like with like, and reports what it measured."""

import dataclasses
import json
import os
from unittest import mock

import pytest
import torch
from matplotlib.image import imread

import speed
import support.megatron
import transformer_engine.pytorch as te
import workloads
from support import DEVICE, relative_error
from workloads import Workload

ATTENTION = Workload("attention", 2, 128, 64, heads=4, kv_heads=2)
TINY = {
    "linear": Workload("linear", 2, 16, 32, 64),
    "mlp": Workload("mlp", 2, 16, 32, 64),
    "attention": Workload("attention", 2, 16, 64, heads=4, kv_heads=2),
    "mla": dataclasses.replace(ATTENTION, kv_heads=4, head_size=24, value_size=16),
    "documents": dataclasses.replace(ATTENTION, packed=True),
    "window": dataclasses.replace(ATTENTION, window=5),
    "sinks": dataclasses.replace(ATTENTION, window=5, sinks=True),
    "llama": Workload("layer", 2, 16, 64, 64, 4, 1),
    "gpt": Workload("layer", 2, 16, 64, 64, 1, 1, llama=False),
    "experts": Workload("experts", 8, 16, 32, 64, experts=4),
    "stacked": Workload("experts", 8, 16, 32, 64, experts=4, stacked=True),
    "accumulate": Workload("layer", 1, 16, 64, 64, 4, 1, accumulates=True, passes=2),
    "packed": Workload("layer", 1, 128, 64, 64, 4, 1, packed=True, passes=2),
    "bert": Workload("layer", 2, 16, 64, 64, 1, 1, llama=False, dropout=0.1, padded=True),
    "qk_norm": Workload("layer", 2, 16, 64, 64, 4, 1, qk_norm=True),
}
MEGATRON = Workload("megatron", 1, 32, 128, 128, 2, 1, passes=2, layers=2, vocabulary=64)


@pytest.fixture
def main(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "WORKLOADS", TINY | {"megatron": MEGATRON})
    monkeypatch.setattr(speed, "ROUNDS", 2)
    monkeypatch.setattr(speed, "ROUND_SECONDS", 0)
    with mock.patch.dict(os.environ):
        yield lambda *arguments: speed.main(list(arguments))


def copy_parameters(plain, ours):
    if parameters := list(plain.parameters()):
        for each in parameters:
            if each.dim() == 1:  # a norm of ones would commute with RoPE
                each.detach().add_(0.3 * torch.randn_like(each))
        values = torch.nn.utils.parameters_to_vector(parameters).detach()
        sizes = [p.numel() for p in ours.parameters()]
        for parameter, value in zip(ours.parameters(), values.split(sizes)):
            parameter.detach().copy_(value.view_as(parameter))


@pytest.mark.parametrize("workload", TINY.values(), ids=TINY)
def test_the_baseline_computes_the_same_function(workload):
    plain, (ours, kwargs) = workloads.torch_model(workload), workloads.library_model(workload)
    copy_parameters(plain, ours)
    if workload.dropout:
        plain.eval(), ours.eval()
    inputs, masking = workload.inputs(), workload.masking()
    if workload.sinks:  # only ours has them
        assert relative_error(ours(*inputs), plain(*inputs)) > 0.05
        ours.softmax_offset.detach().fill_(-100)
    if workload.packed and workload.kind == "layer":
        tokens, masking = min(workload.packings(), key=lambda each: each[0])
        inputs = [inputs[0][:tokens]]
    actual, expected = ours(*inputs, **kwargs, **masking), plain(*inputs, **masking)
    if workload.padded:  # only PyTorch lets padding attend
        real = ~masking["attention_mask"].flatten(1)
        assert real.sum(1).tolist() == [8, 16]
        actual, expected = actual[real], expected[real]
    assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("variant", ["torch", "bf16"])
def test_dropout_is_on_only_where_asked(variant):
    for name, repeats in (("bert", False), ("gpt", True)):
        trainer = workloads.make_trainer(TINY[name], variant)
        assert torch.equal(trainer.forward(), trainer.forward()) == repeats


def test_accumulation_sums_one_steps_gradients():
    workload = TINY["accumulate"]
    plain, ours = (workloads.make_trainer(workload, variant) for variant in ("torch", "bf16"))
    copy_parameters(plain.model, ours.model)
    ours.first_step()
    ours.step()
    plain.model(*ours.inputs).backward(ours.grad)
    expected = workload.passes * plain.model.mlp.fc1.weight.grad.float()
    assert relative_error(ours.model.layernorm_mlp.fc1_weight.main_grad, expected) < 0.03


def test_packed_batches_seldom_repeat_a_size():
    packings = workloads.WORKLOADS["layer_packed"].packings()
    sizes = {tokens for tokens, _ in packings}
    assert len(sizes) > 100 and sizes <= set(range(8192, 6144, -16))
    for tokens, kwargs in packings:
        lengths = kwargs["cu_seqlens_q"].diff()
        assert lengths.sum() == tokens and lengths[:-1].min() >= 64 and lengths.min() > 0
        assert lengths.max() <= kwargs["max_seqlen_q"] == 4096


def test_attention_takes_a_full_batch_of_documents():
    lengths = workloads.WORKLOADS["attention_packed"].masking()["cu_seqlens_q"].diff()
    assert lengths.sum() == 16384 and lengths[:-1].min() >= 64 and lengths.max() <= 4096


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel")
def test_each_kind_of_attention_runs_and_in_fp8_where_it_has_a_kernel(main, tmp_path):
    names = "attention", "documents", "window", "sinks", "llama", "mla", "bert", "mlp"
    assert not main(f"--only={','.join(names)}", "--variants=bf16,delayed+dpa")
    results = json.loads((tmp_path / "speed.json").read_text())["results"]
    timed = [[variant for variant, row in results[name].items() if "ms" in row] for name in names]
    assert timed == [["torch", "bf16", "delayed+dpa"]] * 5 + [["torch", "bf16"]] * 3


def attends_in_fp8(trainer):
    trainer.first_step()
    (core,) = (m for m in trainer.model.modules() if isinstance(m, te.DotProductAttention))
    return core.fp8


@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel", "ignore:This recipe has no native")
@pytest.mark.parametrize("variant", [each for each in workloads.VARIANTS if "+dpa" in each])
def test_only_dpa_puts_attention_in_fp8(variant):
    assert attends_in_fp8(workloads.make_trainer(TINY["attention"], variant))
    assert attends_in_fp8(workloads.make_trainer(TINY["llama"], variant))
    assert not attends_in_fp8(workloads.make_trainer(TINY["llama"], variant.removesuffix("+dpa")))


def test_layers_off_the_plain_path_run(main, tmp_path):
    assert not main("--only=accumulate,packed,bert,qk_norm", "--variants=bf16,delayed")
    for rows in json.loads((tmp_path / "speed.json").read_text())["results"].values():
        assert [variant for variant in rows if "ms" in rows[variant]] == [
            "torch",
            "bf16",
            "delayed",
        ]


@pytest.fixture
def megatron():
    with support.megatron.megatron():
        yield


@support.megatron.quiet
@pytest.mark.filterwarnings("ignore:fp8_dpa has no FP8 kernel")
def test_megatron_is_timed_without_a_baseline(main, megatron, capsys):
    assert not main("--only=megatron", "--variants=bf16,nvfp4,delayed+compile,delayed+graph")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    rows = [row for row in rows if row[:1] == ["megatron"]]
    assert [(row[1], row[3]) for row in rows] == [("bf16", "ms"), ("delayed+graph", "ms")]

    dense = dataclasses.replace(MEGATRON, layers=1)
    assert attends_in_fp8(workloads.make_trainer(dense, "delayed+dpa"))
    mixture = dataclasses.replace(dense, experts=2, top_k=2, head_size=32, qk_norm=True)
    for workload, variant in [
        *((dense, v) for v in workloads.MEGATRON_RECIPES),
        (mixture, "block"),
    ]:
        trainer = workloads.make_trainer(workload, variant)
        trainer.first_step()
        layers = [m for m in trainer.model.modules() if isinstance(m, te.LayerNormLinear)]
        assert {(m.fp8, m.fuse_wgrad_accumulation) for m in layers} == {(variant != "bf16", True)}
        for parameter in trainer.model.parameters():
            assert parameter.main_grad.device.type == DEVICE
            assert 0 < parameter.main_grad.norm() < torch.inf
    assert sum(isinstance(m, te.GroupedLinear) and m.fp8 for m in trainer.model.modules()) == 2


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


def test_runs_of_different_variants_merge_with_whole_models_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = {
        "ours": {"layer_8b": dict(torch=3, delayed=2), "hf_llama_1b": dict(torch=8, delayed=4)},
        "peers": {"hf_llama_1b": {"torch": 12, "liger": 10, "torchao+compile": 8}},
    }
    for name, run in runs.items():
        results = {w: {v: {"ms": ms} for v, ms in times.items()} for w, times in run.items()}
        report = dict(device="A GPU", torch="2.11.0", tokens=1, results=results)
        (tmp_path / name).write_text(json.dumps(report))

    def bars(*arguments):
        with mock.patch.object(speed.Figure, "savefig", autospec=True) as save:
            assert not speed.main(["--load", *runs, *arguments])
        drawn = sorted(save.call_args.args[0].axes[0].patches, key=lambda bar: bar.get_x())
        return [bar.get_height() for bar in drawn]

    assert bars() == [1.2, 1.5, 2.0, 1.5]
    assert bars("--only=layer_8b,hf_llama_1b", "--variants=delayed,liger") == [1.5, 1.2, 2.0]
    with pytest.raises(SystemExit, match="2"):
        bars("--only=mlp_8b")
    assert "none of the chosen workloads" in capsys.readouterr().err


@pytest.mark.parametrize("name", TINY)
def test_recast_is_asked_of_each_kind_of_model(name):
    assert TINY[name].takes("bf16+recast") and not TINY[name].takes("liger")
    with mock.patch.object(te, "recast_in_backward", create=True) as recast:
        workloads.make_trainer(TINY[name], "bf16")
        trainer = workloads.make_trainer(TINY[name], "bf16+recast")
    recast.assert_called_once_with(trainer.model)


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
