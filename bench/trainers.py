"""TRL's trainers with their defaults, stock and after `hybrid.patch_trainer`, in real tokens a second.

The model is Qwen3-0.6B with random bf16 weights, and float32 LoRA of rank 16 on all linears. A step has 4 samples, or
4 pairs, whose lengths are log-normal with median 200 and sigma 0.7; the first 40% of each is the prompt. The defaults
include autocast, gradient checkpointing, TRL's own head, and a cut at 1,024 tokens. DPO's reference is the model with
its adapters off.

Each contender takes 30 steps to warm up, then 16 on new batches, then the same 16 again, which are "seen". All are
timed by the wall clock, in the trainer's own loop. HYBRID_BENCH_TRAINERS, a comma list of SFT and DPO, restricts it.
"""

import contextlib
import gc
import tempfile
import time
from typing import Any
from unittest import mock

import datasets
import huggingface_hub
import numpy as np
import tokenizers
import torch
import transformers
import trl

import hybrid
from bench.contenders import chosen
from bench.cuda_measures import release_memory
from bench.report import Table, announced
from bench.workloads import PROMPT_SHARE, WORKLOADS, Workload, build_model, lengths_around, with_lora

FIRST_STEPS, TIMED_STEPS = 30, 16
CONTENDERS = ("stock", "hybrid")
TARGETS = {"SFT": 5, "DPO": 3}


class Clock(transformers.TrainerCallback):
    """Reads the time after the warm-up, and after each timed pass."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= FIRST_STEPS and (state.global_step - FIRST_STEPS) % TIMED_STEPS == 0:
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def tokenizer(size: int) -> Any:
    """A word for each number. A special token is split off inside words too, so it must not be a digit."""
    vocabulary = {"<pad>": 0, "<eos>": 1, **{str(token): token for token in range(2, size)}}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def samples(name: str, workload: Workload) -> list[dict[str, str]]:
    random, found = np.random.default_rng(0), []
    lengths = lengths_around(random, workload.median)

    def text(length: float) -> str:
        return "".join(f"{token} " for token in random.integers(2, workload.config["vocab_size"], round(length)))

    for _ in range((FIRST_STEPS + TIMED_STEPS) * workload.rows):
        length, other = next(lengths), next(lengths)
        first, second = text(length * (1 - PROMPT_SHARE)), text(other * (1 - PROMPT_SHARE))
        answers = {"completion": first} if name == "SFT" else {"chosen": first, "rejected": second}
        found.append({"prompt": text(length * PROMPT_SHARE), **answers})
    return found + found[FIRST_STEPS * workload.rows :]


def build_trainer(name: str, workload: Workload, device: str, folder: str) -> Any:
    arguments = getattr(trl, f"{name}Config")(
        folder,
        per_device_train_batch_size=workload.rows,
        max_steps=FIRST_STEPS + 2 * TIMED_STEPS,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=device == "cpu",
    )
    return getattr(trl, f"{name}Trainer")(
        with_lora(build_model(workload, device)),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(samples(name, workload)),
        processing_class=tokenizer(workload.config["vocab_size"]),
    )


def measure(name: str, contender: str, workload: Workload, device: str) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True))
        trainer = build_trainer(name, workload, device, stack.enter_context(tempfile.TemporaryDirectory()))
        trainer.add_callback(clock := Clock())
        report = None if contender == "stock" else hybrid.patch_trainer(trainer)
        loss = trainer.train().training_loss
    if report:
        assert "optimizer" in report.replaced and (device == "cpu" or not report.notes), report
    timed = trainer.train_dataset.to_list()[-TIMED_STEPS * workload.rows :]
    tokens, (new, seen) = int(trainer.data_collator(timed)["attention_mask"].sum()), np.diff(clock.times).tolist()
    speed = {"tokens/s": tokens / new, "seen tokens/s": tokens / seen, "ms": new / TIMED_STEPS * 1000}
    return {"tokens a step": round(tokens / TIMED_STEPS), **speed, "mean loss": loss}


def run() -> list[Table]:
    tables = []
    for name in chosen("HYBRID_BENCH_TRAINERS", list(TARGETS)):
        rows: list[dict[str, Any]] = []
        for contender in CONTENDERS:
            gc.collect()
            release_memory()
            torch.cuda.reset_peak_memory_stats()
            row = {"contender": contender, **measure(name, contender, WORKLOADS["LoRA short"], "cuda")}
            stock = rows[0] if rows else row
            row["over stock"] = row["tokens/s"] / stock["tokens/s"]
            row["seen over stock"] = row["seen tokens/s"] / stock["seen tokens/s"]
            rows.append(announced({**row, "reserved GiB": torch.cuda.max_memory_reserved() / 2**30}))
            assert abs(row["mean loss"] / stock["mean loss"] - 1) <= 2**-5, rows  # DPO's subtracts long bf16 sums
        tables.append(Table(f"{name}Trainer", rows, f"The target is {TARGETS[name]} times the stock trainer."))
    return tables
