"""Moves a trainer's gradient clipping into the step of our AdamW."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hybrid.optim import AdamW
from hybrid.trainers.optimizers import UNSHARDED, unwrapped
from hybrid.trainers.origins import authors_of

_EVENTS_WITH_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def obstacle(trainer: Any, optimizer: AdamW) -> str | None:
    """Why the trainer must pass over the gradients itself."""
    if trainer.accelerator.distributed_type not in UNSHARDED:
        return "its gradients are sharded"
    if trainer.accelerator.scaler is not None:
        return "it also unscales the gradients there"
    if authors_of(trainer, "_clip_grad_norm", "_get_grad_norm") != {"transformers"}:
        return "it has a clipping of its own"
    for callback in trainer.callback_handler.callbacks:
        if not isinstance(callback, FoldedClipping) and any(_handles(callback, on) for on in _EVENTS_WITH_GRADIENTS):
            return f"{type(callback).__name__} may read the clipped gradients"
    updated = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
    if updated != {id(each) for each in trainer.model.parameters() if each.requires_grad}:
        return "the optimizer has other parameters than the model trains"
    return None


def _handles(callback: Any, event: str) -> bool:
    return getattr(getattr(callback, event, None), "__func__", callback) is not getattr(TrainerCallback, event)


class FoldedClipping(TrainerCallback):
    """The trainer asks for the norm before the step, and logs it after. So it gets a tensor that the step fills."""

    def __init__(self) -> None:
        self.optimizer: AdamW | None = None  # while it clips for the trainer
        self.pending: tuple[Tensor, float | None] | None = None  # the norm, and the optimizer's own limit

    def begin(self, trainer: Any) -> str | None:
        """Returns the reason, if our optimizer is there and the trainer still clips by itself."""
        self._end_step()
        optimizer = unwrapped(trainer.optimizer)
        ours = isinstance(optimizer, AdamW) and self in trainer.callback_handler.callbacks
        reason = obstacle(trainer, optimizer) if ours else None
        self.optimizer = optimizer if ours and not reason else None
        return reason

    def promise_norm(self, args: Any) -> Tensor:
        """Makes the coming step clip."""
        assert self.optimizer is not None
        self._end_step()
        own, limit = self.optimizer.max_grad_norm, args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        self.optimizer.max_grad_norm = min(limit, own or math.inf)
        self.pending = torch.full((), math.nan, dtype=torch.float64, device=args.device), own
        return self.pending[0]

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self.pending and self.optimizer and self.optimizer.grad_norm is not None:
            self.pending[0].copy_(self.optimizer.grad_norm)
        self._end_step()

    def _end_step(self) -> None:
        if self.pending and self.optimizer:
            self.optimizer.max_grad_norm = self.pending[1]
        self.pending = None
