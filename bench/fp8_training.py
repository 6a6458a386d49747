"""Whether FP8 learns as well as bf16: 1,000 steps from scratch on the files in DATA/text, with three seeds.

The model is a Llama of 6 layers and width 768, with a BPE vocabulary of 16,384 that is learned from the training text.
A step has 8 x 512 tokens. The weights are bf16, and AdamW rounds stochastically, clips at 1, and follows a cosine from
6e-4 after 100 steps of warm-up. Every twentieth file is held out, and its loss is always computed in bf16.
The results are from the reStructuredText sources of Python 3.11's documentation, by the Python Software Foundation.

![The held-out loss against the step](fp8_training.png)
"""

import copy
import math
import statistics
from pathlib import Path

import tokenizers
import torch
import transformers

import hybrid
from bench.report import Table, announced

STEPS, WARM_UP, RATE, ROWS, LENGTH, VOCABULARY = 1000, 100, 6e-4, 8, 512, 16384
EVERY, SEEDS = 100, (0, 1, 2)
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 12}
CONTENDERS = {"bf16": {}, "FP8": {"fp8": True}, "FP8 with the head": {"fp8": True, "fp8_head": True}}


def read_tokens(folder: Path, device: str) -> list[torch.Tensor]:
    """To train on, and held out."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.txt"))]
    parts = [text for index, text in enumerate(texts) if index % 20], texts[::20]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0], VOCABULARY, show_progress=False)
    return [
        torch.tensor([token for each in tokenizer.encode_batch(part) for token in each.ids], device=device)
        for part in parts
    ]


@torch.no_grad()
def held_out_loss(judge: torch.nn.Module, model: torch.nn.Module, tokens: torch.Tensor) -> float:
    judge.load_state_dict(model.state_dict())
    batches = tokens.unfold(0, ROWS * LENGTH, ROWS * LENGTH).unflatten(1, (ROWS, LENGTH))
    return torch.stack([judge(input_ids=ids, labels=ids).loss for ids in batches]).mean().item()


def curve(seed: int, options: dict[str, bool], training: torch.Tensor, held_out: torch.Tensor) -> list[float]:
    torch.manual_seed(seed)
    with training.device:
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    hybrid.patch(judge := copy.deepcopy(model), graphs=True)
    hybrid.patch(model, graphs=True, **options)
    optimizer = hybrid.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), max_grad_norm=1.0, rounding="stochastic")
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP, STEPS)
    samples, losses = training.unfold(0, LENGTH, 1), []
    with hybrid.record() as calls:
        for step, starts in enumerate(torch.randint(len(samples), (STEPS, ROWS)).to(training.device), 1):
            model(input_ids=(ids := samples[starts]), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses += [] if step % EVERY else [held_out_loss(judge, model, held_out)]
    assert bool(calls["fp8_product"]) == bool(options) and math.isfinite(losses[-1]), calls
    return announced(losses)


def plot(curves: dict[str, list[list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, steps = Figure((9, 3.4), layout="constrained"), range(EVERY, STEPS + 1, EVERY)
    losses, gaps = figure.subplots(1, 2)
    for index, (name, runs) in enumerate(curves.items()):
        for run, plain in zip(runs, curves["bf16"], strict=True):
            losses.plot(steps, run, f"C{index}", linewidth=1, label=name if run is runs[0] else None)
            gaps.plot(steps, [100 * (a / b - 1) for a, b in zip(run, plain, strict=True)], f"C{index}", linewidth=1)
    losses.set(xlabel="step", ylabel="held-out loss")
    gaps.set(xlabel="step", ylabel="% above bf16 with the same seed")
    losses.legend()
    figure.savefig(path, dpi=100)


def run(data: Path, out: Path, device: str = "cuda") -> list[Table]:
    tokens = read_tokens(data / "text", device)
    curves = {name: [curve(seed, options, *tokens) for seed in SEEDS] for name, options in CONTENDERS.items()}
    plot(curves, out / "fp8_training.png")
    means, rows = {name: statistics.mean(run[-1] for run in runs) for name, runs in curves.items()}, []
    for name, runs in curves.items():
        last = {f"seed {seed}": f"{run[-1]:.4f}" for seed, run in zip(SEEDS, runs, strict=True)}
        rows.append({"contender": name, **last, "mean above bf16's": f"{means[name] / means['bf16'] - 1:+.2%}"})
    note = f"{len(tokens[0]):,} tokens to train on, and {len(tokens[1]):,} held out."
    return [Table("The held-out loss after the last step", rows, note)]
