"""Time a training step of this library beside plain PyTorch's, Liger's and torchao's.

A step is one forward and one backward pass, by the wall clock, or four in layer_accumulate and
layer_packed, and two in megatron_*. Variants take turns, round by round, so that drift in the
clocks hits all alike, and each time is that of the median round. Speed is relative to `torch`,
which is eager BF16 PyTorch. "kept" is the memory that a forward pass leaves for the backward pass,
with its output, and "peak" is the most that a step adds.

The other variants are liger, torchao's tensorwise FP8, and this library under bf16, delayed,
current, block, mxfp8 or nvfp4. All but liger take +compile. This library's also take +graph (a CUDA
graph) or +recast (`te.recast_in_backward`), and the FP8 recipes take +dpa (`fp8_dpa`) where FP8
attention has a kernel. The attention_* workloads have no linear layer, so +dpa is their only FP8.

The hf_* workloads are whole models of transformers, from tokens to the loss, and this library's
variants call `te.convert` on them. They need transformers and PEFT, and only they have a liger
variant. The megatron_* workloads need Megatron-Core, and have no `torch` variant, so only times.
"""

import argparse
import dataclasses
import gc
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from workloads import DEVICE, VARIANTS, WORKLOADS, Trainer, Workload, make_trainer

ROUNDS, ROUND_SECONDS = 7, 0.15
PEER_GREYS = {
    "torch+compile": "0.85",
    "liger": "0.68",
    "torchao": "0.52",
    "torchao+compile": "0.35",
}
Rows = dict[str, dict[str, Any]]  # one workload's figures, by variant


def seconds(step: Callable[[], None], count: int) -> float:
    """The mean time of `count` calls, once the device has finished them."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def memory(trainer: Trainer) -> dict[str, float]:
    if DEVICE != "cuda" or trainer.mode == "graph":  # a graph holds its memory for good
        return {}
    gc.collect()
    before = torch.cuda.memory_allocated()
    output = trainer.forward()
    kept = torch.cuda.memory_allocated() - before
    del output
    torch.cuda.reset_peak_memory_stats()
    trainer.step()
    peak = torch.cuda.max_memory_allocated() - before
    return {"kept_mib": kept / 2**20, "peak_mib": peak / 2**20}


def measure(workload: Workload, variants: list[str], first_call: bool, bar: tqdm) -> Rows:
    torch.compiler.reset()
    gc.collect()  # the last workload's models
    rows: Rows = {}
    turns = {}
    for variant in variants:
        bar.set_postfix_str(variant)
        try:
            trainer = make_trainer(workload, variant)
            first = seconds(trainer.first_step, 1)
            seconds(trainer.step, 5)
            count = max(3, int(ROUND_SECONDS / seconds(trainer.step, 5)))
            rows[variant] = memory(trainer) | ({"first_call_s": first} if first_call else {})
            turns[variant] = trainer.step, count
        except Exception as error:  # such as too little memory: the other variants may still run
            rows[variant] = {"error": f"{type(error).__name__}: {error}"[:300]}
        bar.update()
    rounds = []
    bar.set_postfix_str("timing")
    for _ in range(ROUNDS):
        rounds.append({variant: seconds(*turn) for variant, turn in turns.items()})
        bar.update()
    for variant in turns:
        rows[variant]["ms"] = 1e3 * statistics.median(each[variant] for each in rounds)
    return rows


def summary(reports: list[dict[str, Any]]) -> dict[str, Rows]:
    """Each figure's median over the reports. A speed compares times from one report."""
    found: dict[str, dict[str, dict[str, list[Any]]]] = {}
    for name, rows in (item for report in reports for item in report["results"].items()):
        for variant, row in rows.items():
            if "ms" in row and "ms" in rows.get("torch", {}):
                row = row | {"speed": rows["torch"]["ms"] / row["ms"]}
            figures = found.setdefault(name, {}).setdefault(variant, {})
            for key, value in row.items():
                figures.setdefault(key, []).append(value)
    return {
        name: {
            variant: {k: v[0] if k == "error" else statistics.median(v) for k, v in row.items()}
            for variant, row in rows.items()
        }
        for name, rows in found.items()
    }


def selection(
    results: dict[str, Rows], names: list[str] | None, variants: list[str] | None
) -> dict[str, Rows]:
    """The named workloads in that order, or else all with whole models first, and their rows."""
    names = names or [*WORKLOADS, *results]
    variants = ["torch", *(variants or VARIANTS)]
    return {
        name: {v: results[name][v] for v in variants if v in results[name]}
        for name in names
        if name in results
    }


def table(results: dict[str, Rows]) -> str:
    forms = {
        "ms": "{:9.3f} ms",
        "speed": "{:5.2f}x",
        "kept_mib": "kept {:6.0f} MiB",
        "peak_mib": "peak {:6.0f} MiB",
        "first_call_s": "first call {:5.1f} s",
        "error": "FAILED: {}",
    }
    return "\n".join(
        f"{name:16} {variant:16} "
        + "  ".join(f.format(row[k]) for k, f in forms.items() if k in row)
        for name, rows in results.items()
        for variant, row in rows.items()
    )


def chart(results: dict[str, Rows], title: str) -> Figure:
    """A group of bars for each workload, and a line at eager PyTorch's speed."""
    groups = {
        name: {v: row["speed"] for v, row in rows.items() if v != "torch" and "speed" in row}
        for name, rows in results.items()
    }
    groups = {name: bars for name, bars in groups.items() if bars}
    variants = sorted({variant for bars in groups.values() for variant in bars}, key=VARIANTS.index)
    places: dict[str, dict[int, float]] = {variant: {} for variant in variants}
    middles, start = [], 0
    for bars in groups.values():
        for place, variant in enumerate(sorted(bars, key=VARIANTS.index), start):
            places[variant][place] = bars[variant]
        width = max(len(bars), 4)  # room for the name
        middles.append(start + (len(bars) - 1) / 2)
        start += width + 1

    figure = Figure(figsize=(max(7, 0.24 * start), 4.2), dpi=130, layout="constrained")
    axes, colours = figure.subplots(), (f"C{i}" for i in range(len(VARIANTS)))
    for variant, bars in places.items():
        colour = PEER_GREYS.get(variant) or next(colours)
        drawn = axes.bar(list(bars), list(bars.values()), 0.9, label=variant, color=colour)
        axes.bar_label(drawn, fmt="%.2f", fontsize=7, rotation=90, padding=2)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(middles, list(groups), fontsize=8)
    axes.set(title=title, ylabel="speed relative to eager BF16 PyTorch")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    if variants:
        figure.legend(loc="outside lower center", ncols=min(len(variants), 7), frameon=False)
    return figure


def usual_variants() -> list[str]:
    peers = {"liger": "liger_kernel", "torchao+compile": "torchao"}
    installed = [variant for variant, name in peers.items() if importlib.util.find_spec(name)]
    return [*installed, "bf16", "delayed", "current", "block", "delayed+dpa"]


def run(options: argparse.Namespace) -> dict[str, Any]:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    report = dict(device=device, torch=torch.__version__, tokens=options.tokens, results={})
    variants = list(dict.fromkeys(["torch", *(options.variants or usual_variants())]))
    names = options.only or [name for name, each in WORKLOADS.items() if each.is_installed()]
    chosen = {name: list(filter(WORKLOADS[name].takes, variants)) for name in names}
    with tqdm(total=sum(len(each) + ROUNDS for each in chosen.values())) as bar:
        for name, variants in chosen.items():
            bar.set_description(name)
            workload = WORKLOADS[name]
            workload = dataclasses.replace(workload, batch=workload.batch * options.tokens)
            report["results"][name] = measure(workload, variants, options.first_call, bar)
            options.json.write_text(json.dumps(report, indent=1))
    return report


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return names


def saved_report(name: str) -> dict[str, Any]:
    try:
        report = json.loads(Path(name).read_bytes())
        return {key: report[key] for key in ("device", "torch", "tokens", "results")}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{name} is not a saved report: {error!r}") from None


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=names_among(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    add("--variants", type=names_among(VARIANTS), help=f"by default {','.join(usual_variants())}")
    add("--tokens", type=int, default=1, metavar="N", help="run batches N times as large")
    add(
        "--first-call",
        action="store_true",
        help="start with empty compile caches, and report each first step. Rows share kernels, so "
        "only the first to need one pays for it",
    )
    add("--json", type=Path, default="speed.json", help="where to save the figures: %(default)s")
    add("--chart", type=Path, default="speed.png", help="where to save the chart: %(default)s")
    add(
        "--load",
        type=saved_report,
        nargs="+",
        metavar="JSON",
        help="run nothing, and show saved figures, or the medians of several runs'. Runs may hold "
        "different variants: each speed is relative to its own run's torch. --only and --variants "
        "choose what to show",
    )
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {options.tokens}")
    for path in (options.json, options.chart):
        if not path.parent.is_dir():
            parser.error(f"the folder of {path} does not exist")

    with tempfile.TemporaryDirectory() as cache:
        if options.first_call:
            os.environ.update(TRITON_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        if DEVICE == "cpu" and not options.load:
            print("There is no GPU. These sizes take hours on a CPU.", file=sys.stderr)
        reports = options.load or [run(options)]
    setups = {(each["device"], each["torch"], each["tokens"]) for each in reports}
    if len(setups) > 1:
        parser.error(f"the reports differ in device, PyTorch or tokens: {sorted(setups)}")
    device, version, tokens = setups.pop()
    title = f"Forward and backward pass on {device}, PyTorch {version.partition('+')[0]}"
    title += f", at {tokens} times the tokens" if tokens > 1 else ""
    results = selection(summary(reports), options.only, options.variants)
    if not results:
        parser.error("the reports hold none of the chosen workloads")
    print(title, table(results), sep="\n")
    chart(results, title).savefig(options.chart)
    return any("error" in row for rows in results.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
