"""What small updates do to bfloat16 values under each of AdamW's options, beside float32 ones.

`python -m bench.adamw_movement` needs no GPU: the torch reference draws the same bits as the kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hybrid.optim import AdamW

OPTIONS: dict[str, dict[str, Any]] = {
    "nearest": {},
    "stochastic": {"rounding": "stochastic"},
    "master weights": {"master_weights": True},
}


def _after(gradients: list[float], param: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
    param.grad, optimizer = torch.empty_like(param), AdamW([param], lr=2e-5, **options)
    for gradient in gradients:
        param.grad.fill_(gradient)
        optimizer.step()
    return optimizer.state[param]


def _movement(gradient: float, param: torch.Tensor, **options: Any) -> float:
    """Master weights count in their parameter's place."""
    before = param.double()
    return (before - _after([gradient] * 500, param, **options).get("master_weight", param)).mean().item()


def second_moment(param: torch.Tensor, **options: Any) -> float:
    return _after([10.0] + [0.0] * 3000, param, **options)["exp_avg_sq"].double().mean().item()


under_a_gradient, under_decay = partial(_movement, 1.0), partial(_movement, 0.0, weight_decay=0.1)
CASES: dict[str, Callable[..., float]] = {
    "how far 500 steps at 2e-5 move weights of 0.02": under_a_gradient,
    "the same under a weight decay of 0.1 alone": under_decay,
    "the second moment, 3,000 steps after a gradient of 10": second_moment,
}


def weights(count: int, device: torch.device) -> torch.Tensor:
    return torch.full((count,), 0.02, dtype=torch.bfloat16, device=device)


def rows(device: torch.device, count: int = 2**17) -> list[dict[str, Any]]:
    return [
        {"case": name, "float32": case(weights(1, device).float())}
        | {option: case(weights(count, device), **each) for option, each in OPTIONS.items()}
        for name, case in CASES.items()
    ]


if __name__ == "__main__":
    for row in rows(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        print(row)
