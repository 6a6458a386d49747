"""Patches all the models of a trainer, under one report."""

import functools
from typing import Any

from torch import nn

from hybrid.models.patching import patch
from hybrid.models.report import PatchReport
from hybrid.models.roles import has_head
from hybrid.trainers import padding
from hybrid.trainers.origins import authors_of

_MAY_READ_LOGITS = "the trainer's own compute_loss may read the logits; if it does not, pass fused_loss=True"


def patch_all(
    trainer: Any, model: nn.Module, fused_loss: bool | None, unpad: bool | None, graphs: bool, fp8: bool
) -> PatchReport:
    """The report names each module from the trainer, as in `ref_model.model.norm`."""
    authors, (together, models) = authors_of(trainer, "compute_loss"), _models_of(trainer, model)
    offloads = graphs is True and getattr(trainer.args, "activation_offloading", False)
    fused = authors == {"transformers"} if fused_loss is None else fused_loss
    report = patch(together, fused, unpad=unpad, graphs=False if offloads else graphs, fp8=fp8)
    if offloads:
        report.notes["the trainer offloads activations, which graphs would keep"] = "the stack runs without graphs"
    if "trl" in authors:
        _explain_heads(report, together, "TRL computes the loss")
        for each in models:
            padding.watch_trl_head(each)
    elif fused_loss is None and not fused:
        _explain_heads(report, together, _MAY_READ_LOGITS)
    return report


def _models_of(trainer: Any, model: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """As parts of one module, and as a list."""
    unwrap = functools.partial(trainer.accelerator.unwrap_model, keep_torch_compile=False)
    found = {"model": model, **{name: getattr(trainer, name, None) for name in ("ref_model", "teacher_model")}}
    named = {name: unwrap(each) for name, each in found.items() if isinstance(each, nn.Module)}
    teachers = nn.ModuleList(map(unwrap, getattr(trainer, "teacher_models", {}).values()))
    return nn.ModuleDict({**named, "teacher_models": teachers}), [*named.values(), *teachers]


def _explain_heads(report: PatchReport, models: nn.Module, reason: str) -> None:
    report.left.update(
        {name: reason for name, each in models.named_modules() if name in report.left and has_head(each)}
    )
