"""Train one GPT in BF16 on three seeds and under each recipe, and compare the validation losses.

    python benchmarks/accuracy.py                       # nine runs at once, on one GPU
    python benchmarks/accuracy.py --plot accuracy.json  # only report and draw an earlier result

The text is the source of Python's standard library. Each recipe has the initial weights and the
batches of the first BF16 run. "+dpa" runs attention in FP8 too.
"""

import argparse
import dataclasses
import json
import multiprocessing
import platform
import random
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import gpt

SIZE = gpt.Size(layers=4, width=512, heads=8, context=256, batch=32, steps=1200, learning_rate=1e-3)
RECIPES = {**gpt.RECIPES, "delayed+dpa": recipes.DelayedScaling(fp8_dpa=True)}
RUNS = [("none", 1), ("none", 2), *((name, 0) for name in RECIPES)]
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "encodings", "pydoc_data"}
POINTS = 12


def library_source() -> str:
    """The modules in a fixed random order, so that the held-out end is like the rest."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name not in LEFT_OUT]
    files = [file for top in tops for file in (top, *top.rglob("*.py")) if file.suffix == ".py"]
    files = sorted(
        file for file in files if file.is_file() and LEFT_OUT.isdisjoint(file.parts[-3:])
    )
    random.Random(0).shuffle(files)
    return "\n".join(file.read_text("utf-8", errors="replace") for file in files)


@torch.no_grad()
def whole_loss(model: gpt.GPT, tokens: torch.Tensor) -> float:
    windows = tokens.unfold(0, model.size.context + 1, model.size.context)
    batches = windows.split(model.size.batch)[: len(windows) // model.size.batch]
    return torch.stack([model.loss(rows) for rows in batches]).mean().item()


def run(name: str, seed: int, size: gpt.Size, text: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    training, held_out = gpt.split(text, size.context)
    torch.manual_seed(seed)
    model, recipe, curve = gpt.GPT(size), RECIPES[name], []
    marks = {size.steps * (point + 1) // POINTS for point in range(POINTS)}
    for step, _ in enumerate(gpt.train(model, training, recipe, seed), 1):
        if step in marks:
            curve.append((step, gpt.evaluate(model, held_out)))
            print(f"{name}, seed {seed}, step {step}: {curve[-1][1]:.4f}", flush=True)
    loss = whole_loss(model, held_out)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        own_loss = whole_loss(model, held_out)
    print(f"{name}, seed {seed}, at the end: {loss:.5f}, quantized {own_loss:.5f}", flush=True)
    count = sum(parameter.numel() for parameter in model.parameters())
    return dict(recipe=name, seed=seed, loss=loss, own_loss=own_loss, curve=curve, parameters=count)


def measure(size: gpt.Size, text: str, jobs: int) -> dict[str, Any]:
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run, name, seed, size, text) for name, seed in RUNS]
    return dict(
        device=torch.cuda.get_device_name() if gpt.DEVICE == "cuda" else "CPU, in FP32",
        torch=torch.__version__,
        python=platform.python_version(),
        size=dataclasses.asdict(size),
        text_bytes=len(text.encode()),
        runs=[future.result() for future in futures],
    )


def baseline(result: dict[str, Any]) -> dict[str, Any]:
    return next(each for each in result["runs"] if (each["recipe"], each["seed"]) == ("none", 0))


def label(each: dict[str, Any]) -> str:
    return f"BF16, seed {each['seed']}" if each["recipe"] == "none" else each["recipe"]


def report(result: dict[str, Any]) -> None:
    base = baseline(result)["loss"]
    print(f"\n{result['device']}: validation loss in nats a byte, and its gap to BF16 on seed 0")
    print(
        "| Trained in | Evaluated in BF16 | Gap | Evaluated as trained | Gap |\n" + "|---" * 5 + "|"
    )
    for each in sorted(result["runs"], key=lambda each: (each["recipe"] != "none", each["seed"])):
        cells = (f"{each[key]:.4f} | {each[key] / base - 1:+.2%}" for key in ("loss", "own_loss"))
        print(f"| {label(each)} | {' | '.join(cells)} |")
    seeds = [each["loss"] for each in result["runs"] if each["recipe"] == "none"]
    print(f"The BF16 seeds span {(max(seeds) - min(seeds)) / base:.2%}.")


def plot(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps, base = zip(*baseline(result)["curve"])
    for each in result["runs"]:
        curve = [loss for _, loss in each["curve"]]
        style = dict(color="0.6" if each["seed"] else "black") if each["recipe"] == "none" else {}
        losses.plot(steps, curve, label=label(each), **style)
        gaps.plot(steps, [100 * (a / b - 1) for a, b in zip(curve, base)], **style)
    losses.set(xlabel="step", ylabel="validation loss, nats a byte")
    gaps.set(xlabel="step", ylabel="gap to BF16 on seed 0, %")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, value in dataclasses.asdict(SIZE).items():
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=type(value), default=value, help=f"default {value}")
    parser.add_argument("--text", type=Path, help="a text file to train on instead")
    parser.add_argument("--jobs", type=int, default=len(RUNS), help="how many runs at once")
    parser.add_argument("--out", type=Path, default=Path("accuracy.json"), help="and its .png")
    parser.add_argument("--plot", type=Path, metavar="JSON", help="an earlier --out")
    options = parser.parse_args()

    if options.plot:
        result = json.loads(options.plot.read_bytes())
    else:
        size = gpt.Size(**{name: getattr(options, name) for name in vars(SIZE)})
        text = gpt.read_text(options.text) if options.text else library_source()
        if len(text) < (least := 10 * (size.batch * size.context + 1)):
            parser.error(f"the text needs {least} characters, so that a tenth of it fills a batch")
        options.out.parent.mkdir(parents=True, exist_ok=True)
        result = measure(size, text, options.jobs)
        options.out.write_text(json.dumps(result) + "\n")
    report(result)
    plot(result, (options.plot or options.out).with_suffix(".png"))


if __name__ == "__main__":
    main()
