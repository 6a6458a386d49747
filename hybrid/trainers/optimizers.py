"""Our AdamW in place of the one of torch that a trainer has just made."""

from typing import Any

import torch

from hybrid.models.report import PatchReport
from hybrid.optim import AdamW

UNSHARDED = ("NO", "MULTI_GPU", "MULTI_CPU")  # accelerate's names
_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")


def checked(**precision: Any) -> dict[str, Any]:
    """Raises now what AdamW would raise only when training starts."""
    AdamW([torch.zeros(1)], **precision)
    return precision


def unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)


def expected_obstacle(trainer: Any) -> str | None:
    """Why the trainer's optimizer will not be ours, as far as its settings tell."""
    if trainer.optimizer is not None:
        made = unwrapped(trainer.optimizer)
        return None if isinstance(made, AdamW) else f"the trainer already has its {type(made).__name__}"
    if trainer.optimizer_cls_and_kwargs is not None:
        kind, options = trainer.optimizer_cls_and_kwargs
        return None if kind is AdamW else _obstacle(trainer, kind, options)
    if (name := trainer.args.optim) not in _TORCH_ADAMW:
        return f"{getattr(name, 'value', name)} is not torch's AdamW"
    return _obstacle(trainer, torch.optim.AdamW, {"fused": name == "adamw_torch_fused"})


def _obstacle(trainer: Any, kind: Any, options: dict[str, Any]) -> str | None:
    accelerator = trainer.accelerator
    if kind is not torch.optim.AdamW:
        return f"{getattr(kind, '__name__', kind)} is not torch's AdamW"
    if accelerator.distributed_type not in UNSHARDED and not accelerator.is_fsdp2:
        return f"the trainer runs under {accelerator.distributed_type.value}"
    if accelerator.scaler is not None and not options.get("fused"):
        # Ours never waits for the GPU to learn of an overflow, so the schedule would move on where this one's waits.
        return "its schedule waits after a float16 overflow; optim='adamw_torch_fused' has one that ours can follow"
    return "it is differentiable" if options.get("differentiable") else None


def replace(trainer: Any, precision: dict[str, Any]) -> str | None:
    """Returns the reason, if the trainer's own stays."""
    made = trainer.optimizer
    if isinstance(made, AdamW):
        return None
    if obstacle := _obstacle(trainer, type(made), getattr(made, "defaults", {})):
        return obstacle
    if getattr(trainer.lr_scheduler, "optimizer", None) is made or made.state:
        return "the trainer's own create_optimizer has already put it to use"
    defaults = {name: value for name, value in made.defaults.items() if name != "decoupled_weight_decay"}
    trainer.optimizer = AdamW(made.param_groups, **defaults, **precision)
    return None


def describe(trainer: Any, report: PatchReport, obstacle: str | None) -> None:
    entries, others = (report.left, report.replaced) if obstacle else (report.replaced, report.left)
    entries["optimizer"] = obstacle or "hybrid.optim.AdamW"
    others.pop("optimizer", None)
