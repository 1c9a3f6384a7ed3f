"""Fine-tune a pretrained language model in FP8, and save it for plain transformers.

    pip install ".[examples]" transformers peft
    python examples/finetune.py --text book.txt --output tuned

Without --text it learns from the Python language reference, which comes with Python. On a CPU,
FP8 is emulated and slow: try --steps 3 --batch 1 --length 64.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine.pytorch as te
from gpt import DEVICE, RECIPES, read_text


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def loss_on(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        return model(input_ids=batch, labels=batch, use_cache=False).loss


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or folder")
    parser.add_argument("--text", type=Path, help="a text file to learn from")
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    parser.add_argument("--recipe", choices=RECIPES, default="current")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train only adapters")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=256)
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args(arguments)
    if options.output and options.output.is_file():
        parser.error(f"--output must be a folder, but {options.output} is a file")
    try:
        text = read_text(options.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
    size = options.batch * options.length
    if len(tokens) < 2 * size:
        parser.error(f"the text has {len(tokens)} tokens, but two batches need {2 * size}")
    held_out, tokens = tokens[-size:].view(options.batch, -1), tokens[:-size]
    windows = tokens.unfold(0, options.length, 1)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE)
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=options.lora, target_modules="all-linear"))
    te.convert(model)  # the first of the two changes that FP8 needs
    chosen = RECIPES[options.recipe]
    fp8 = te.autocast(chosen is not None, recipe=chosen)

    with torch.no_grad():
        print(f"held-out loss before: {loss_on(model.eval(), held_out):.4f}")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.lr)
    for step in range(1, options.steps + 1):
        with fp8:  # the second
            loss = loss_on(model.train(), windows[torch.randint(len(windows), (options.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:4d}  loss {loss.item():.4f}")
    with torch.no_grad():
        print(f"held-out loss after: {loss_on(model.eval(), held_out):.4f}")

    with fp8:
        sample = model.generate(input_ids=held_out[:1, :16], max_new_tokens=16, do_sample=False)
    print(f"sample: {tokenizer.decode(sample[0])!r}")
    if options.output:
        (model.merge_and_unload() if options.lora else model).save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
