"""Training steps on batches as people have them: forward, backward, gradient clipping and AdamW, with bf16 weights.

Lengths are log-normal with sigma 0.7, from 8 to 2,048, and the first 40% of a sample has no label.

| workload | model | batch |
|---|---|---|
| LoRA short | Qwen3-0.6B; float32 LoRA of rank 16 on all linears; autocast | 4 padded samples of median 200 |
| LoRA 1B | a Llama of 1.2B, with the same LoRA | 8 padded samples of median 400 |
| padded | that Llama | the same |
| packed | that Llama | 4 x 2,048, filled with samples of median 400 |
| dense | that Llama | 4 x 2,048, all labelled |
| small | Qwen3-0.6B | the same |
| Gemma | Gemma3-1B | the same |

All contenders are timed on the same 16 batches, by the wall clock. A peer has seen their shapes before. `hybrid` has
not: it has run 30 other steps, and "seen" is its second pass. The warm-up is what those 30 steps took beyond that
rate; the first workload of each model starts with empty caches. `compile` is torch.compile with flex attention.
The peak leaves out the graphs' pool, which the reserved memory includes.
HYBRID_BENCH_PEERS and HYBRID_BENCH_WORKLOADS, both comma lists, restrict the run.
"""

import contextlib
import gc
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import hybrid
from bench.contenders import COLD, chosen, is_installed, message, profile_kernels, send, start
from bench.report import Table, announced
from bench.workloads import OTHERS, WORKLOADS, Inputs, Workload, batches, build_model, with_lora

PEERS = ("eager", "liger", "compile")
FIRST_STEPS, TIMED_STEPS, KERNELS_SHOWN = 30, 16, 12
PROFILED_STEPS = 3
RATE = 1e-4

Plan = dict[str, Sequence[str]]  # the contenders on each workload; the first is ours, and is profiled
Step = Callable[[Inputs], torch.Tensor]


def build_step(workload: Workload, contender: str, device: str) -> Step:
    model = build_model(workload, device, "flex_attention" if contender == "compile" else "sdpa")
    if contender == "liger":  # it rewrites transformers' globals, which only this process sees
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    if contender == "torchao":
        convert = importlib.import_module("torchao.float8").convert_to_float8_training
        convert(model, module_filter_fn=lambda module, name: name != "lm_head")
    model = with_lora(model) if workload.lora else model
    parameters, ours = [each for each in model.parameters() if each.requires_grad], contender.startswith("hybrid")
    optimizer: torch.optim.Optimizer
    if ours:
        options = {"graphs": "graphs" in contender, "fp8": "FP8" in contender, "fp8_head": "head" in contender}
        report = hybrid.patch(model, **options)
        assert not report.left, report
        optimizer = hybrid.optim.AdamW(parameters, lr=RATE, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=True)
    forward = torch.compile(model) if contender in ("compile", "torchao") else model

    def step(inputs: Inputs) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=workload.lora):
            loss = forward(**inputs).loss
        loss.backward()
        if not ours:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def timed(step: Step, data: Sequence[Inputs]) -> tuple[float, float]:
    """The mean ms of a step, and the first loss."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    losses = [step(inputs) for inputs in data]
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / len(data) * 1000, losses[0].item()


def memory() -> dict[str, float]:
    return {
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "reserved GiB": torch.cuda.max_memory_reserved() / 2**30,
    }


def ours_for(workload: Workload) -> list[str]:
    """Graphs help where padding leaves few tokens. The first is the one that the peers are compared with."""
    return ["hybrid, graphs"] * (workload.layout == "padded") + ["hybrid"]


def measure(workload: Workload, contender: str, profiled: bool) -> dict[str, Any]:
    step, data = build_step(workload, contender, "cuda"), batches(workload, FIRST_STEPS + TIMED_STEPS, "cuda")
    first, later = data[:FIRST_STEPS], data[FIRST_STEPS:]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if not contender.startswith("hybrid"):
        shapes = {inputs["input_ids"].shape: inputs for inputs in later}
        _, loss = timed(step, [first[0], later[0], *shapes.values()])
        torch.cuda.reset_peak_memory_stats()
        return {"ms": timed(step, later)[0], **memory(), "first loss": loss}
    early, loss = timed(step, first)
    torch.cuda.reset_peak_memory_stats()
    new, seen = timed(step, later)[0], timed(step, later)[0]
    row = {"ms": new, **memory(), "first loss": loss, "seen ms": seen, "warm-up s": (early - seen) * FIRST_STEPS / 1000}
    with hybrid.record() as calls:
        step(later[0])
    assert set(calls.backends["flat_attention_backward"]) == {"triton"}, calls
    assert bool(calls["flat_stack_graph"]) == contender.endswith("graphs"), calls
    assert set(calls.backends["fp8_product"]) == ({"scaled_mm"} if "FP8" in contender else set()), calls
    assert set(calls.backends["grouped_outer"]) == ({"triton"} if "num_experts" in workload.config else set()), calls
    if not profiled:
        return row
    return {**row, "kernels": profile_kernels(lambda: step(later[0]), PROFILED_STEPS)}


def serve() -> None:
    """A process: imports, then measures each contender and workload that it is sent."""
    for module in ("peft", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    torch.ones(1, device="cuda")
    send({})
    models, empties_caches = set(), sys.argv[1] == "hybrid" and COLD in os.environ
    for line in sys.stdin:
        contender, name, profiled = json.loads(line)
        workload = (WORKLOADS | OTHERS)[name]
        if empties_caches and (kind := workload.config["model_type"]) not in models:
            models.add(kind)
            os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=os.path.dirname(os.environ["TRITON_CACHE_DIR"]))
            hybrid.registry.clear_cache()
        result = measure(workload, contender, profiled)
        gc.collect()
        torch.cuda.empty_cache()
        send(result)


def _measure_all(plan: Plan, cold: bool) -> dict[str, dict[str, dict[str, Any]]]:
    results: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in plan}
    owners = dict.fromkeys(contender.partition(",")[0] for contenders in plan.values() for contender in contenders)
    with contextlib.ExitStack() as stack:
        processes = {name: start("bench.finetuning", name, stack, cold and name == "hybrid") for name in owners}
        processes = {name: process for name, process in processes.items() if message(process) is not None}
        for name, contenders in plan.items():
            for contender in contenders:
                if (owner := contender.partition(",")[0]) not in processes:
                    continue
                print(
                    json.dumps([contender, name, contender == contenders[0]]), file=processes[owner].stdin, flush=True
                )
                if (result := message(processes[owner])) is None:
                    if owner == "hybrid":
                        raise RuntimeError(f"hybrid failed on {name}; its error is above")
                    processes[owner] = start("bench.finetuning", owner, stack, cold=False)
                    message(processes[owner])
                    continue
                results[name][contender] = result
                announced((name, contender, {key: value for key, value in result.items() if key != "kernels"}))
    return results


def compare(plan: Plan, cold: bool = False) -> list[Table]:
    """Only `cold` starts with empty caches, and so gives the warm-up."""
    rows, profiles, hidden = [], [], {"kernels", "loss", *([] if cold else ["warm-up s"])}
    for name, results in _measure_all(plan, cold).items():
        best = plan[name][0]
        kernels = results[best]["kernels"]
        for contender, row in results.items():
            loss = row.pop("first loss")
            allowed = 2**-6 if "FP8" in best else 2**-8  # a peer may round its loss to bf16
            assert abs(loss / results[best].setdefault("loss", loss) - 1) <= allowed, (name, contender, loss)
            figures = {key: value for key, value in row.items() if key not in hidden}
            rows.append(
                {"workload": name, "contender": contender, "over ours": row["ms"] / results[best]["ms"], **figures}
            )
        total = f"All {sum(row['calls'] for row in kernels)} launches take {sum(row['ms'] for row in kernels):.1f} ms."
        profiles.append(
            Table(f"The largest kernels: {name} ({best}), first timed batch", kernels[:KERNELS_SHOWN], total)
        )
    return [Table("A step", rows), *profiles]


def run() -> list[Table]:
    peers, plan = list(filter(is_installed, chosen("HYBRID_BENCH_PEERS", PEERS))), {}
    for name in chosen("HYBRID_BENCH_WORKLOADS", list(WORKLOADS)):
        plan[name] = [*ours_for(WORKLOADS[name]), *(peer for peer in WORKLOADS[name].peers if peer in peers)]
    return compare(plan, cold=True)


if __name__ == "__main__":
    serve()
