"""Time decoding beside eager BF16 PyTorch's, as speed.py times training.

In mlp_decode, a step takes 16 tokens through each of eight MLPs of Llama 3 8B, in a CUDA graph.
This library's weights are stored quantized. That shows the GPU's time.

In generate_*, a step is transformers' greedy `generate` of 32 tokens after a prompt of 128, with
its default cache. This library's variants are converted with their recipe. That mostly shows the
host's time.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import speed
import transformer_engine.pytorch as te
import workloads
from workloads import DEVICE, RECIPES, Workload

NEW_TOKENS = 32
WORKLOADS = {
    "mlp_decode": Workload("mlp", 1, 16, 4096, 14336, layers=8),
    "generate_1b": dataclasses.replace(workloads.WORKLOADS["hf_llama_1b"], batch=1, length=128),
    #: A quarter of Llama 3 8B's layers and of its vocabulary.
    "generate_8b": dataclasses.replace(
        workloads.LLAMA_8B, batch=16, length=128, layers=8, vocabulary=32064
    ),
}
Step = Callable[[], Any]


def mlps(w: Workload, variant: str) -> Step:
    x, region = w.inputs()[0].detach(), contextlib.nullcontext
    if variant == "torch":
        layers = [workloads.torch_model(w) for _ in range(w.layers)]
    else:
        options = dict(enabled=variant != "bf16", recipe=RECIPES[variant])
        region = functools.partial(te.autocast, **options)
        with torch.no_grad(), te.quantized_model_init(**options):
            layers = [workloads.library_model(w)[0] for _ in range(w.layers)]

    def forward() -> list[torch.Tensor]:
        with torch.no_grad(), region():
            return [layer(x) for layer in layers]

    if DEVICE != "cuda":
        return forward
    for _ in range(3):
        forward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward()
    graph.reads = forward  # so that the weights stay alive
    return graph.replay


def generation(w: Workload, variant: str) -> Step:
    from transformers_trainer import language_model

    model = language_model(dataclasses.replace(w, length=w.length + NEW_TOKENS)).eval()
    if variant != "torch":
        te.convert(model, recipe=RECIPES[variant], report=None)
    prompt = torch.randint(w.vocabulary, (w.batch, w.length), device=DEVICE)
    return functools.partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False,
        min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0,
    )  # fmt: skip


def measure(w: Workload, variants: list[str]) -> speed.Rows:
    gc.collect()  # the last workload's models
    turns = {}
    for variant in variants:
        step = (mlps if w.kind == "mlp" else generation)(w, variant)
        speed.seconds(step, 2)
        turns[variant] = step, max(1, int(speed.ROUND_SECONDS / speed.seconds(step, 1)))
    rounds = [
        {variant: speed.seconds(*turn) for variant, turn in turns.items()}
        for _ in range(speed.ROUNDS)
    ]
    return {v: {"ms": 1e3 * statistics.median(each[v] for each in rounds)} for v in variants}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=speed.names_among(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    add("--variants", type=speed.names_among(RECIPES), default="delayed,current,block")
    add("--json", type=Path, default="decoding.json", help="where to save the figures: %(default)s")
    options = parser.parse_args(arguments)
    if not options.json.parent.is_dir():
        parser.error(f"the folder of {options.json} does not exist")
    if DEVICE == "cpu":
        print("There is no GPU. These sizes take hours on a CPU.", file=sys.stderr)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    report: dict[str, Any] = dict(device=device, torch=torch.__version__, results={})
    for name in tqdm(options.only or [name for name, w in WORKLOADS.items() if w.is_installed()]):
        report["results"][name] = measure(WORKLOADS[name], ["torch", *options.variants])
        options.json.write_text(json.dumps(report, indent=1))
    print(f"Decoding on {device}", speed.table(speed.summary([report])), sep="\n")


if __name__ == "__main__":
    main()
