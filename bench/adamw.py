"""An AdamW step, beside torch's fused AdamW with `clip_grad_norm_`.

The floor is 7 passes over the parameters' bytes at the copy rate, and 8 with clipping. Master weights move
30 bytes for each parameter, and 32 with clipping.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import hybrid
from bench import adamw_movement
from bench.report import Table
from hybrid.measure.timing import copy_rate, device_ms, wall_ms
from hybrid.optim import AdamW

_LLAMA_LAYER = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), *[(8192, 2048)] * 3, (2048,), (2048,)]
LLAMA = "1.2B bfloat16, as in a Llama"
MODELS = {
    "268M float32": (torch.float32, [(1024, 1024)] * 256),
    LLAMA: (torch.bfloat16, [(128256, 2048), *_LLAMA_LAYER * 16, (2048,)]),
    "300 small float32": (torch.float32, [(1024,)] * 300),
}
STEPS = 100
OPTIONS = {"lr": 0.1, "eps": 1e-5}  # the step is large, and changes with the clipping, so the check sees both


def check(ours: AdamW, params: list[torch.Tensor]) -> None:
    """The first step from zero moments has a closed form."""
    before = [param.clone() for param in params]
    ours.step()
    norm = sum(param.grad.float().square().sum().double() for param in params).sqrt().float()
    torch.testing.assert_close(ours.grad_norm, norm)
    for param, old in zip(params, before, strict=True):
        grad = param.grad.float() / norm
        wanted = old.float() * (1 - OPTIONS["lr"] * 0.01) - OPTIONS["lr"] * grad / (grad.abs() + OPTIONS["eps"])
        assert (param - wanted).abs().max() <= 2 * torch.finfo(param.dtype).eps * wanted.abs().max()


def with_gradients(model: str) -> list[torch.Tensor]:
    dtype, shapes = MODELS[model]
    params = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def measure(model: str, ceiling: float) -> Iterator[dict]:
    params = with_gradients(model)
    ours, theirs = AdamW(params, max_grad_norm=1.0, **OPTIONS), torch.optim.AdamW(params, fused=True, **OPTIONS)
    check(ours, params)

    def torch_step() -> None:
        if ours.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(params, ours.max_grad_norm)
        theirs.step()

    for limit, passes in ((None, 7), (1.0, 8)):
        ours.max_grad_norm = limit
        floor = passes * sum(param.nbytes for param in params) / ceiling / 1e6
        ms, torch_ms = device_ms(ours.step), device_ms(torch_step)
        yield {
            "parameters": model,
            "tensors": len(params),
            "clipping": "yes" if limit else "no",
            "GPU ms": ms,
            "over the floor": ms / floor,
            "torch GPU ms": torch_ms,
            "speed-up": torch_ms / ms,
            "wall ms": wall_ms(ours.step),
            "torch wall ms": wall_ms(torch_step),
        }


def measure_option(name: str, ceiling: float) -> dict:
    params = with_gradients(LLAMA)
    ours = AdamW(params, max_grad_norm=1.0, **OPTIONS, **adamw_movement.OPTIONS[name])
    check(ours, params)
    floor = (32 if ours.master_weights else 16) * sum(param.numel() for param in params) / ceiling / 1e6
    ms = device_ms(ours.step)
    return {"option": name, "GPU ms": ms, "over the floor": ms / floor, "wall ms": wall_ms(ours.step)}


Gradients = list[torch.Tensor | None]


def random_subsets() -> tuple[list[torch.Tensor], list[Gradients]]:
    params = [torch.randn(1024, device="cuda") for _ in range(1000)]
    grads, chance = [torch.randn_like(param) for param in params], random.Random(0)
    return params, [[grad if chance.random() < 0.7 else None for grad in grads] for _ in range(STEPS)]


def lora_views() -> tuple[list[torch.Tensor], list[Gradients]]:
    params = [torch.randn(shape, device="cuda") for shape in [(16, 1024), (1024, 16)] * 196]
    buffers = [torch.randn(len(params), 16 * 1024, device="cuda") for _ in range(2)] * (STEPS // 2)
    return params, [[row.view_as(param) for row, param in zip(each, params, strict=True)] for each in buffers]


CHANGING = {
    "1,000 float32, a random 70% with gradients": random_subsets,
    "392 float32 of LoRA, gradients in a buffer that moves": lora_views,
}


def step_ms(step: Callable[[], object], params: list[torch.Tensor], gradients: list[Gradients]) -> float:
    """The median wall time of a step, without that of setting its gradients."""
    times = []
    for grads in gradients:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def measure_changing(case: str, limit: float | None) -> dict:
    params, gradients = CHANGING[case]()
    twins = [param.clone() for param in params]
    ours, theirs = AdamW(params, max_grad_norm=limit), torch.optim.AdamW(twins, fused=True)

    def torch_step() -> None:
        if limit:
            torch.nn.utils.clip_grad_norm_(twins, limit)
        theirs.step()

    ms, torch_ms = step_ms(ours.step, params, gradients), step_ms(torch_step, twins, gradients)
    if not limit:  # torch's clipping rewrites the gradients, which later steps use again
        torch.testing.assert_close(params, twins, rtol=1e-4, atol=1e-4)
    clipping = "yes" if limit else "no"
    return {
        "parameters": case,
        "clipping": clipping,
        "wall ms": ms,
        "torch wall ms": torch_ms,
        "speed-up": torch_ms / ms,
    }


def run() -> list[Table]:
    ceiling = copy_rate()
    with hybrid.use("triton"):
        rows = [row for model in MODELS for row in measure(model, ceiling)]
        options = [measure_option(name, ceiling) for name in adamw_movement.OPTIONS]
        movements = adamw_movement.rows(torch.device("cuda"))
        changing = [measure_changing(case, limit) for case in CHANGING for limit in (None, 1.0)]
    note = f"The copy rate is {ceiling:,.0f} GB/s. The small model's wall time is the host's cost of a step."
    return [
        Table("AdamW, by the Triton kernels `adamw` and `sum_squares`", rows, note),
        Table("The options for 16-bit weights", options, f"{LLAMA}, with clipping."),
        Table("Small updates in bfloat16", movements, "Means over all elements."),
        Table("With other gradients at each step", changing, f"The median of {STEPS} steps, each waited for."),
    ]
