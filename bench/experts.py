"""`ops.experts` with its gradients, and a training step of a mixture of experts, in bf16.

The layer has 8,192 tokens, each with the top experts of a random router. "products alone" is torch's six grouped
products on rows that are already sorted. `transformers` is its `grouped_mm` function, and Liger's kernels are tuned.
Kept memory is what the forward pass holds for the backward pass, beside its output.

The step trains four layers of Qwen3-30B-A3B, with its embedding and head, on 4 x 2,048 tokens, as in `finetuning`.
"""

import functools
import statistics
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
from transformers.integrations.moe import grouped_mm_experts_forward

import hybrid
from bench import finetuning
from bench.contenders import profile_kernels
from bench.cuda_measures import peak_bytes
from bench.report import Table, announced
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error
from hybrid.measure.timing import device_ms

TOKENS, ROUNDS = 8192, 3


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    choices: int


SHAPES = {"Qwen3-30B-A3B": Shape(2048, 768, 128, 8), "Mixtral-8x7B": Shape(4096, 14336, 8, 2)}
TUNED = "Qwen3-30B-A3B"  # Liger's tuning takes minutes at larger widths


def by_transformers(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, *routing: torch.Tensor) -> Any:
    flags = dict.fromkeys(["has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"], False)
    module = types.SimpleNamespace(gate_up_proj=gate_up, down_proj=down, num_experts=len(down), has_gate=True, **flags)
    module._apply_gate = hybrid.ops.swiglu.reference
    return grouped_mm_experts_forward(module, x, *routing)


def products_alone(make: Make, gate_up: torch.Tensor, down: torch.Tensor, indices: torch.Tensor) -> Callable[[], Any]:
    product = functools.partial(F.grouped_mm, offs=indices.flatten().bincount(minlength=len(down)).cumsum(0).int())
    rows, joined, inner = (
        make(indices.numel(), size) - 0.5 for size in (down.shape[1], gate_up.shape[1], down.shape[2])
    )
    pairs = (rows, gate_up.mT), (inner, down.mT), (rows, down), (joined, gate_up), (joined.t(), rows), (rows.t(), inner)
    return lambda: [product(*pair).shape for pair in pairs]


def one_layer(name: str) -> list[Table]:
    (hidden, width, count, choices), make = SHAPES[name], Make("cuda", torch.bfloat16)
    stacks = (make(count, 2 * width, hidden) - 0.5) / hidden**0.5, (make(count, hidden, width) - 0.5) / width**0.5
    top, indices = make(TOKENS, count, dtype=torch.float32).topk(choices)
    leaves = [each.requires_grad_() for each in (make(TOKENS, hidden) - 0.5, *stacks, top.softmax(1).bfloat16())]
    incoming, contenders = make(TOKENS, hidden) - 0.5, {"hybrid": hybrid.ops.experts, "transformers": by_transformers}
    if name == TUNED:
        contenders["liger"] = lambda *args: LigerFusedMoEFunction.apply(*args[:3], args[3].int(), args[4])

    def forward(contender: str) -> torch.Tensor:
        with hybrid.use("triton"):
            return contenders[contender](*leaves[:3], indices, leaves[3])

    def step(contender: str) -> tuple[torch.Tensor, ...]:
        return (out := forward(contender)).detach(), *torch.autograd.grad(out, leaves, incoming)

    steps: dict[str, Any] = {contender: functools.partial(step, contender) for contender in contenders}
    expected, memory = steps["transformers"](), {}
    for contender, run in steps.items():
        assert max(map(relative_error, run(), expected)) < 0.05, contender
        before, out = torch.cuda.memory_allocated(), forward(contender)
        kept = torch.cuda.memory_allocated() - before - out.nbytes
        del out
        memory[contender] = {"kept GiB": kept / 2**30, "extra GiB": peak_bytes(run) / 2**30}
    steps["products alone"] = products_alone(make, *(each.detach() for each in stacks), indices)
    rounds = [{contender: device_ms(run) for contender, run in steps.items()} for _ in range(ROUNDS)]
    times = {contender: statistics.median(each[contender] for each in rounds) for contender in steps}
    rows = [
        {"contender": each, "ms": ms, "over the products": ms / times["products alone"], **memory.get(each, {})}
        for each, ms in times.items()
    ]
    title = f"One layer of {name}: {count} experts of {hidden:,} x {width:,}, top {choices}"
    return [
        announced(Table(title, rows)),
        announced(Table(f"Our kernels, {name}", profile_kernels(steps["hybrid"], 5))),
    ]


def run() -> list[Table]:
    layers = [table for name in SHAPES for table in one_layer(name)]
    torch.cuda.empty_cache()
    return layers + finetuning.compare({"MoE": ["hybrid", "eager", "liger"]})
