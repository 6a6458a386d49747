"""Fine-tunes a pretrained language model with LoRA, on paragraphs of text in padded batches of changing length.

python -m examples.finetune_lora [--model NAME_OR_FOLDER] [--text FILE] [--compare] [--output FOLDER]
"""

import argparse
import contextlib
import copy
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hybrid

RATE, MAX_GRAD_NORM, ROWS = 2e-4, 1.0, 10
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def read_paragraphs(path: Path | None) -> list[str]:
    text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    paragraphs = [each.strip() for each in re.split(r"\n\s*\n", text) if each.strip()]
    if not paragraphs:
        raise ValueError("it has no text")
    return paragraphs


def make_batches(paragraphs: list[str], tokenizer, steps: int, size: int, max_length: int) -> list[dict]:
    """A paragraph is a sample. A long one is cut into several, which overlap by a token so that no label is lost."""
    rows = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(paragraphs, verbose=False).input_ids]
    samples = [row[at : at + max_length] for row in rows for at in range(0, len(row) - 1, max_length - 1)]
    print(f"{len(samples)} samples, {sum(map(len, samples))} tokens")
    batches = []
    for chosen in torch.tensor(list(torch.utils.data.RandomSampler(samples, num_samples=steps * size))).split(size):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(samples[at]) for at in chosen], True, -100).to(DEVICE)
        batches.append({"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels})
    return batches


def train(model, batches: list[dict], patched: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each step's loss and seconds."""
    adapters = [each for each in model.parameters() if each.requires_grad]
    if patched:
        report = hybrid.patch(model, graphs=True)
        optimizer = hybrid.optim.AdamW(adapters, lr=RATE, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(adapters, lr=RATE, fused=True)
    model.train()  # from_pretrained gives eval mode, in which the loss is not fused
    losses, times = [], [time.perf_counter()]
    for step, batch in enumerate(batches, 1):
        with hybrid.record() if patched and step == 1 else contextlib.nullcontext() as calls:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
        if not patched:
            torch.nn.utils.clip_grad_norm_(adapters, MAX_GRAD_NORM)
        optimizer.step()  # ours clips too
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter())
        if calls is not None:
            print(f"{calls}\nthe flat stack {'ran' if calls['flat_attention'] else 'did not run'}")
        if step % max(1, len(batches) // ROWS) == 0:
            print(f"{'patched' if patched else 'unpatched'}, step {step}: loss {losses[-1]:.4f}", flush=True)
    if patched:
        print(report)  # by now, its notes name whatever kept a call from the flat stack or its graphs
    return torch.tensor(losses), torch.tensor(times, dtype=torch.float64).diff()


def summarize(runs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    curves = torch.stack([losses for losses, _ in runs.values()], 1)
    print(f"{'steps':>9}", *(f"{name:>10}" for name in runs))
    for steps in torch.arange(len(curves)).chunk(ROWS):
        print(f"{f'{steps[0] + 1}-{steps[-1] + 1}':>9}", *(f"{mean:10.4f}" for mean in curves[steps].mean(0)))
    if len(runs) == 2:
        gap, at = (curves[:, 0] - curves[:, 1]).abs().max(0)
        print(f"largest gap between the losses: {gap:.2e}, at step {at + 1}")
    for name, (_, seconds) in runs.items():
        late = seconds[len(seconds) // 2 :].mean()
        print(f"{name}: {seconds.sum():.1f} s in all, and {1000 * late:.0f} ms a step in the second half")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8, with blank lines between samples; default: Python's manual")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-length", type=int, default=128, help="of a sample, in tokens")
    parser.add_argument("--compare", action="store_true", help="also train the unpatched model, with torch's AdamW")
    parser.add_argument("--output", type=Path, help="a folder for the trained adapters")
    options = parser.parse_args()
    for name, least in {"steps": 1, "batch_size": 1, "max_length": 2}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, not {getattr(options, name)}")
    try:
        paragraphs = read_paragraphs(options.text)
    except UnicodeError as error:
        sys.exit(f"cannot read {options.text}: save it as UTF-8 ({error})")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {options.text}: {error}")
    try:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE).to(DEVICE)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model}: {error}")
    if tokenizer.eos_token_id is None or not tokenizer.encode("text", add_special_tokens=False):
        sys.exit(f"cannot load {options.model}: it needs a tokenizer, with an end-of-text token")
    if options.output:
        try:
            options.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"cannot write to {options.output}: {error}")

    torch.manual_seed(0)
    batches = make_batches(paragraphs, tokenizer, options.steps, options.batch_size, options.max_length)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
    unpatched = copy.deepcopy(model) if options.compare else None
    runs = {"patched": train(model, batches, patched=True)}
    if options.output:
        model.save_pretrained(options.output)
    if unpatched is not None:
        runs["unpatched"] = train(unpatched, batches, patched=False)
    summarize(runs)


if __name__ == "__main__":
    main()
