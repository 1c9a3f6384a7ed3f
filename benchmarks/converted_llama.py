"""Train a Llama of transformers as it is and after `te.convert`, and compare time and loss.

The layers have the shapes of Llama 3 8B's, and the output head has about the same share of the
work. All models start from the same weights, see the same batches of the Python language reference,
byte by byte, and take turns. A step includes AdamW, and its time is the median of the steps after
the first four. The held-out loss is computed in BF16.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

RECIPES = {
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
}
WARM_UP = 4


class Run:
    """One model's training."""

    def __init__(self, model: torch.nn.Module, chosen: recipe.Recipe | None, steps: int) -> None:
        self.model = copy.deepcopy(model).train()
        if chosen is not None:
            te.convert(self.model, report=None)
        self.precision = te.autocast(chosen is not None, recipe=chosen)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(4 * (step + 1) / steps, 4 / 3 * (1 - step / steps))
        )
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def step(self, batch: torch.Tensor) -> None:
        start = time.perf_counter()
        with self.precision:
            loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # waits for the whole step
        self.seconds.append(time.perf_counter() - start)
        self.schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--heads", type=int, default=32, help="of 128 features; a multiple of 4")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    text, size = text.to(device, torch.long), options.batch * options.length
    held_out, windows = (
        text[-size:].view(options.batch, -1),
        text[:-size].unfold(0, options.length, 1),
    )
    config = LlamaConfig(
        hidden_size=128 * options.heads,
        intermediate_size=448 * options.heads,
        num_attention_heads=options.heads,
        num_key_value_heads=options.heads // 4,
        num_hidden_layers=options.layers,
        vocab_size=4096 * options.layers,
        max_position_embeddings=options.length,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    runs = {"unconverted": Run(model, None, options.steps)}
    runs |= {name: Run(model, RECIPES[name], options.steps) for name in options.recipes}
    for _ in range(options.steps):
        batch = windows[torch.randint(len(windows), (options.batch,))]
        for run in runs.values():
            run.step(batch)

    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}: {options.layers} layers "
        f"of width {config.hidden_size}, {options.steps} steps of {size} tokens"
    )
    print(
        f"{'':12} {'ms a step':>9} {'speed-up':>9} {'first loss':>11} {'last':>7} {'held-out':>9}"
    )
    times = {name: statistics.median(run.seconds[WARM_UP:]) for name, run in runs.items()}
    for name, run in runs.items():
        with torch.no_grad():
            final = run.loss(held_out).item()
        print(
            f"{name:12} {1e3 * times[name]:9.1f} {times['unconverted'] / times[name]:8.2f}x "
            f"{run.losses[0]:11.3f} {run.losses[-1]:7.3f} {final:9.3f}"
        )


if __name__ == "__main__":
    main()
