"""One training step of a Llama with 1.2 billion parameters: forward, backward, gradient clipping and AdamW.

Hidden size 2048, 16 layers, 32 heads, 8 KV heads, a tied vocabulary of 128,256, all bf16, 4 x 2048 tokens. Each
contender has a process of its own with empty compiler caches, and runs while the others wait. Times are wall times.
HYBRID_BENCH_PEERS, a comma list of eager, compile and liger, restricts the peers.
"""

import contextlib
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import hybrid
from bench.contenders import chosen, is_installed, message, profile_kernels, send, start
from bench.report import Table

PEERS = ("eager", "compile", "liger")
CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
BATCH = (4, 2048)
RATE = 1e-4
WARM_UP_STEPS, TIMED_STEPS, KERNELS_SHOWN = 2, 5, 30

Step = Callable[[], torch.Tensor]


def build_step(contender: str, device: str) -> Step:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig.from_dict(CONFIG), dtype=torch.bfloat16).train()
        batch = torch.randint(CONFIG["vocab_size"], BATCH)
    parameters = list(model.parameters())
    optimizer: torch.optim.Optimizer
    if contender == "hybrid":
        report = hybrid.patch(model)
        assert not report.left, report
        optimizer = hybrid.optim.AdamW(parameters, lr=RATE, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=True)
    if contender == "liger":  # it rewrites transformers' globals, which only this process sees
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    forward = torch.compile(model) if contender == "compile" else model

    def step() -> torch.Tensor:
        loss = forward(input_ids=batch, labels=batch).loss
        loss.backward()
        if contender != "hybrid":
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(step: Step) -> dict[str, float]:
    began = time.perf_counter()
    first_loss = step().item()
    first_step = time.perf_counter() - began
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    # Events in place of waits: as in a training loop, the host may run ahead, and gaps on the GPU still count.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_STEPS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        loss = step()
        mark.record()
    torch.cuda.synchronize()
    return {
        "ms": statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])),
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "first step, s": first_step,
        "first loss": first_loss,
        "last loss": loss.item(),
    }


def serve(contender: str) -> None:
    """A contender's process: gets ready, waits for its turn, and reports."""
    step = build_step(contender, "cuda")
    torch.cuda.synchronize()
    send({})
    if sys.stdin.readline():
        result = {"row": measure(step), "kernels": profile_kernels(step) if contender == "hybrid" else []}
        send(result)


def _take_turns(contenders: list[str]) -> dict[str, dict[str, Any]]:
    results = {}
    with contextlib.ExitStack() as stack:
        processes = {name: start("bench.llama", name, stack) for name in contenders}
        ready = {name: process for name, process in processes.items() if message(process) is not None}
        for name, process in ready.items():
            print("go", file=process.stdin, flush=True)
            if result := message(process):
                results[name] = result
                print(name, result["row"], file=sys.stderr, flush=True)
            process.wait()
            if "hybrid" not in results:  # it goes first, and without it the peers' minutes are wasted
                break
    return results


def run() -> list[Table]:
    peers = chosen("HYBRID_BENCH_PEERS", PEERS)
    installed = list(filter(is_installed, peers))
    results = _take_turns(["hybrid", *installed])
    if "hybrid" not in results:
        raise RuntimeError("hybrid's step failed; its error is above")

    ours, rows = results["hybrid"]["row"], []
    for name, result in results.items():
        row = result["row"]
        # A peer may round its loss to bf16.
        assert abs(row["first loss"] / ours["first loss"] - 1) <= 2**-8, (name, row, ours)
        losses = {key: f"{row[key]:.4f}" for key in ("first loss", "last loss")}
        rows.append({"contender": name, **row, **losses, "hybrid's speed-up": row["ms"] / ours["ms"]})
    note = " ".join(
        f"{name} {'failed' if name in installed else 'is not installed'}." for name in peers if name not in results
    )
    kernels = results["hybrid"]["kernels"]
    total = f"All {sum(row['calls'] for row in kernels)} launches take {sum(row['ms'] for row in kernels):.1f} ms."
    return [
        Table("The step", rows, note),
        Table("The largest kernels of hybrid's step", kernels[:KERNELS_SHOWN], total),
    ]


if __name__ == "__main__":
    serve(sys.argv[1])
