"""Tells the flat stack which positions TRL's losses read, so that it drops all other padding and no result changes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from hybrid.models import causal_lm
from hybrid.models.flat.backbone import READ
from hybrid.models.flat.tokens import OnHost
from hybrid.runtime import private
from hybrid.trainers.origins import authors_of, is_of_trl

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _flat_backbone(model: Any) -> nn.Module | None:
    """What TRL's losses call, if it is ours and nothing else sees its output."""
    if torch.compiler.is_compiling():
        return None
    if hasattr(type(model), "get_base_model"):
        if model.active_peft_config.is_prompt_learning:  # it adds positions
            return None
        model = model.get_base_model()
    backbone = getattr(model, "base_model", model)
    return backbone if causal_lm.only_we_read(backbone) else None


def watch_trl_head(model: nn.Module) -> None:
    """The hook is on the outermost model, since peft calls the forward of the one inside without its hooks."""
    if _pass_on_labelled not in private.hooks_of(model):
        model.register_forward_pre_hook(_pass_on_labelled, with_kwargs=True)


def _pass_on_labelled(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """With `fused_lm_head`, TRL scores the positions whose next token has a label, and hands other keywords on."""
    ids, labels = kwargs.get("input_ids"), kwargs.get("labels")
    if not kwargs.get("fused_lm_head") or ids is None or labels is None or labels.shape != ids.shape:
        return None
    if _flat_backbone(model) is None:
        return None
    targets = causal_lm.Targets(labels, {"shift_labels": kwargs.get("shift_labels")}, tuple(ids.shape))
    return args, {**kwargs, READ: targets.labelled}


@contextlib.contextmanager
def reading_completions(trainer: Any, inputs: Any) -> Iterator[None]:
    """TRL's distillation calls the backbones itself, and reads the positions before the tokens of a completion."""
    with contextlib.ExitStack() as hooks:
        if _is_stock_distillation(trainer) and "prompt_ids" in inputs:
            first = inputs["prompt_ids"].shape[1]

            def pass_on(backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
                if kwargs.get("attention_mask") is None:
                    return None
                mask = OnHost(kwargs["attention_mask"])
                return args, {**kwargs, READ: lambda: _before_tokens(mask.read(), first)}

            models = map(trainer.accelerator.unwrap_model, [trainer.model, *trainer.teacher_models.values()])
            for backbone in set(map(_flat_backbone, models)) - {None}:
                hooks.enter_context(backbone.register_forward_pre_hook(pass_on, with_kwargs=True))  # type: ignore[union-attr]
        yield


def _is_stock_distillation(trainer: Any) -> bool:
    if not is_of_trl(trainer, "DistillationTrainer") or not hasattr(trainer, "teacher_models"):
        return False
    return authors_of(trainer, "compute_loss", "_compute_loss", "_get_last_hidden_state") <= {"trl", "transformers"}


def _before_tokens(mask: np.ndarray, first: int) -> np.ndarray:
    tokens = (mask != 0) & (np.arange(mask.shape[1]) >= first)
    return np.pad(tokens[:, 1:], ((0, 0), (0, 1)))
