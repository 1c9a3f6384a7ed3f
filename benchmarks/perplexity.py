"""A pretrained model's perplexity before `te.convert`, and after it under each recipe.

    python benchmarks/perplexity.py [--model NAME_OR_FOLDER] [--text FILE] [--windows 16]

It needs transformers. The model runs in FP32, and its output head is not converted. The text is by
default the prose of Python's language reference. Its first batch only calibrates delayed scaling.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import gpt

CONTEXT, BATCH = 512, 4
RECIPES = {
    **gpt.RECIPES,
    "block, use_f32_scales": recipes.Float8BlockScaling(use_f32_scales=True),
    "nvfp4, disable_2d_quantization": recipes.NVFP4BlockScaling(disable_2d_quantization=True),
}


def losses(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """The mean loss of each window."""
    pairs = (pair for rows in windows.split(BATCH) for pair in zip(model(rows).logits, rows))
    return torch.stack([torch.nn.functional.cross_entropy(y[:-1], x[1:]) for y, x in pairs])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {CONTEXT} tokens each")
    options = parser.parse_args()
    if options.windows < 2:
        parser.error("--windows must be at least 2")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(gpt.read_text(options.text), verbose=False).input_ids
    if len(tokens) < (needed := (BATCH + options.windows) * CONTEXT):
        parser.error(f"the text has {len(tokens)} tokens, and needs {needed}")
    windows = torch.tensor(tokens[:needed], device=gpt.DEVICE).view(-1, CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(gpt.DEVICE)
    before = losses(model, windows[BATCH:])
    te.convert(model)
    with te.autocast(enabled=False, calibrating=True):
        model(windows[:BATCH])

    print("| Recipe | Perplexity | Change, and its standard error |\n|---|---|---|")
    print(f"| not converted | {before.mean().exp():.3f} | |", flush=True)
    for name, recipe in RECIPES.items():
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            after = losses(model, windows[BATCH:])
        gaps = after - before
        change = f"{gaps.mean().expm1():+.2%} ± {gaps.std() / math.sqrt(len(gaps)):.2%}"
        print(f"| {name} | {after.mean().exp():.3f} | {change} |", flush=True)


if __name__ == "__main__":
    main()
