"""A linear layer and cross entropy with gradients: 8,192 tokens, hidden 4,096, vocabulary 128,256, bf16.

Extra memory is the peak above the inputs, and includes the 1.04 GiB of gradients. The contenders take turns, since
the GPU's clock falls as it warms up.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

import hybrid
from bench.cuda_measures import peak_bytes
from bench.report import Table
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error

ROUNDS, CALLS = 5, 3

Step = Callable[[], Sequence[torch.Tensor]]


def unfused(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _milliseconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / CALLS


def in_turns(steps: dict[str, Step]) -> list[dict[str, Any]]:
    """Each contender's time and memory, once its results agree with those of "eager"."""
    expected, memory = steps["eager"](), {}
    for name, step in steps.items():
        assert max(map(relative_error, step(), expected)) < 0.05, name
        memory[name] = peak_bytes(step) / 2**30
    rounds = [{name: _milliseconds(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    return [
        {"contender": name, "ms": statistics.median(each[name] for each in rounds), "extra GiB": memory[name]}
        for name in steps
    ]


def run() -> list[Table]:
    make = Make("cuda", torch.bfloat16)
    x, weight = (make(8192, 4096) - 0.5).requires_grad_(), ((make(128256, 4096) - 0.5) / 64).requires_grad_()
    target = make.integers(128256, 8192)
    contenders = {
        "hybrid": functools.partial(ops.linear_cross_entropy, dtype=torch.float32),
        "eager": unfused,
        "compile": torch.compile(unfused),
        "liger": liger_fused_linear_cross_entropy,
    }

    def step(name: str) -> tuple[torch.Tensor, ...]:
        with hybrid.use("triton"):
            return torch.autograd.grad(contenders[name](x, weight, target), (x, weight))

    return [Table("Wall time and memory", in_turns({name: functools.partial(step, name) for name in contenders}))]
