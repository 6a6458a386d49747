"""Training steps in FP8, beside our own in bf16, Liger's, and torchao's FP8 under torch.compile.

`dense` is the 1.2B Llama of `finetuning`, whose method this page shares. "8B's layers" are four layers of Llama-8B's
widths, with a vocabulary of 16, so that there is next to no head. Both take 4 x 2,048 tokens, with clipping and AdamW.
torchao scales by tensor, its default, and leaves the head in bf16. It takes minutes to compile.
"""

from bench import finetuning
from bench.report import Table

PLAN = {
    "dense": ["hybrid, FP8", "hybrid", "hybrid, FP8 with the head", "liger", "torchao"],
    "8B's layers": ["hybrid, FP8", "hybrid"],
}


def run() -> list[Table]:
    return finetuning.compare(PLAN)
