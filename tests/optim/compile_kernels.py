"""Compiles the optimizer's kernels without a GPU: python -m tests.optim.compile_kernels."""

import torch

import hybrid
from hybrid.optim import AdamW
from hybrid.optim.table_kernels import upload_by_arguments
from tests.kernels.compile_samples import compile_instead_of_running, describe


def take_a_step(dtype, every_option, **options):
    param = torch.zeros(9, dtype=dtype)
    param.grad = torch.zeros_like(param)
    lr = torch.tensor(0.1) if every_option else 0.1
    optimizer = AdamW([param], lr=lr, amsgrad=every_option, max_grad_norm=1, **options)
    if every_option:
        optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
    with hybrid.use("triton"):
        optimizer.step()


if __name__ == "__main__":
    compile_instead_of_running(90, describe)
    take_a_step(torch.bfloat16, every_option=False)
    take_a_step(torch.float32, every_option=True)
    take_a_step(torch.bfloat16, every_option=False, rounding="stochastic")
    take_a_step(torch.float16, every_option=True, rounding="stochastic")
    take_a_step(torch.bfloat16, every_option=True, master_weights=True)
    upload_by_arguments([0, 1, 2**47] * 50, torch.device("cpu"))
