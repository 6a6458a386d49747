"""`linear_log_probs` with entropy, and `linear_kl_div`, with gradients, in bf16.

Each token has an incoming gradient of its own, for its log-probability and for its entropy. The divergence is the mean
over the tokens, and the teacher is as large as the student. Extra memory is the peak above the inputs, and includes the
gradients. "hybrid, all logits" passes a `max_logit_bytes` that holds them all. The contenders take turns, since the
GPU's clock falls as it warms up. The target is to be no slower than the best peer on the large head, in at most 2 GiB.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction
from liger_kernel.transformers.functional import liger_fused_linear_jsd
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as TRL_CHUNK

import hybrid
from bench.cuda_measures import release_memory
from bench.linear_loss import in_turns
from bench.report import Table, announced
from hybrid import ops
from hybrid.core.samples import Make
from hybrid.measure.inspection import relative_error

Loss = Callable[..., torch.Tensor]


class Head(NamedTuple):
    tokens: int
    hidden: int
    classes: int
    trained: bool  # else only the input gets a gradient, as under LoRA

    def tensors(self, make: Make) -> tuple[torch.Tensor, torch.Tensor]:
        return make(self.tokens, self.hidden) - 0.5, (make(self.classes, self.hidden) - 0.5) / self.hidden**0.5

    def __str__(self) -> str:
        return f"{self.tokens:,} x {self.hidden:,} x {self.classes:,}, {'trained' if self.trained else 'frozen'}"


HEADS = [Head(8192, 4096, 128256, True), Head(8192, 4096, 128256, False), Head(1024, 1024, 151936, False)]


def log_prob_losses(head: Head, make: Make) -> dict[str, Loss]:
    target, factors = make.integers(head.classes, head.tokens), make(2, head.tokens, dtype=torch.float32)

    def unfused(x: torch.Tensor, weight: torch.Tensor) -> Any:
        log_p = (x @ weight.t()).float().log_softmax(1)
        return log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)

    def trl(x: torch.Tensor, weight: torch.Tensor) -> Any:
        outputs = "log_probs", "entropy"
        return ChunkedLogProbFunction.apply(x, weight, None, target, 1.0, TRL_CHUNK, None, 1.0, outputs)[:2]

    def liger(x: torch.Tensor, weight: torch.Tensor) -> Any:
        surprise, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(x, weight, target, return_entropy=True)
        return -surprise, entropy

    ours = functools.partial(ops.linear_log_probs, target=target, entropy=True)
    contenders = {
        "hybrid": ours,
        "hybrid, all logits": functools.partial(ours, max_logit_bytes=2 * head.tokens * head.classes),
        "eager": unfused,
        "compile": torch.compile(unfused, dynamic=False),
        "trl": trl,
        "liger": liger,
    }
    return {name: lambda *layer, f=f: (torch.stack(f(*layer)) * factors).sum() for name, f in contenders.items()}


def divergence_losses(head: Head, make: Make, beta: float) -> dict[str, Loss]:
    teacher = head.tensors(make)

    def unfused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        log_p, log_q = ((a @ b.t()).float().log_softmax(1) for a, b in ((x, weight), teacher))
        if not beta:
            return (log_q.exp() * (log_q - log_p)).sum(1).mean()
        log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp()).log()
        return (beta * log_q.exp() * (log_q - log_m) + (1 - beta) * log_p.exp() * (log_p - log_m)).sum(1).mean()

    return {
        "hybrid": lambda *layer: ops.linear_kl_div(*layer, *teacher, beta=beta),
        "eager": unfused,
        "compile": torch.compile(unfused, dynamic=False),
        "trl": lambda *layer: ChunkedDivergenceFunction.apply(*layer, None, *teacher, None, beta)[0].mean(),
        "liger": lambda *layer: liger_fused_linear_jsd(*layer, *teacher, jsd_beta=beta),
    }


def compared(title: str, head: Head, losses: dict[str, Loss], make: Make) -> Table:
    x, weight = head.tensors(make)
    leaves = [x.requires_grad_(), weight.requires_grad_()] if head.trained else [x.requires_grad_()]

    def step(loss: Loss) -> tuple[torch.Tensor, ...]:
        with hybrid.use("triton"):
            value = loss(x, weight)
        return value.detach(), *torch.autograd.grad(value, leaves)

    steps, notes = {name: functools.partial(step, loss) for name, loss in losses.items()}, []
    for name in ("trl", "liger"):  # Liger's kernel for sm_90 needs packages that it does not require
        try:
            if (error := max(map(relative_error, steps[name](), steps["eager"]()))) >= 0.05:
                raise ArithmeticError(f"its results are off by {error:.2g}")
        except Exception as failure:
            notes.append(f"{name} is left out, for {type(failure).__name__}: {str(failure).partition(chr(10))[0]}")
            del steps[name]
    rows = in_turns(steps)
    best = min(row["ms"] for row in rows if not row["contender"].startswith("hybrid"))
    return announced(
        Table(f"{title}, {head}", [row | {"x best peer": row["ms"] / best} for row in rows], " ".join(notes))
    )


def run(device: str = "cuda") -> list[Table]:
    make, tables = Make(device, torch.bfloat16), []
    cases = {"Log-probabilities with entropy": log_prob_losses}
    cases |= {f"Divergence at beta {beta}": functools.partial(divergence_losses, beta=beta) for beta in (0.0, 0.5)}
    for head in HEADS:
        for title, losses in cases.items():
            torch.compiler.reset()  # each case compiles the same code again, and torch stops after a few
            tables.append(compared(title, head, losses(head, make), make))
            release_memory()
    return tables
