"""`hybrid.patch_trainer`."""

import functools
import sys
from typing import Any

from hybrid.models.report import PatchReport
from hybrid.trainers import models


def patch_trainer(
    trainer: Any,
    *,
    fused_loss: bool | None = None,
    unpad: bool | None = None,
    graphs: bool = True,
    rounding: str = "stochastic",
    master_weights: bool = False,
    fp8: bool = False,
) -> PatchReport:
    """Patches the model of a transformers or TRL trainer, and any reference or teacher model. Call it before `train`.

    Where the trainer would make torch's AdamW it makes ours, with `rounding` and `master_weights` for 16-bit weights,
    and the clipping moves into its step. `unpad`, `graphs` and `fp8` are `hybrid.patch`'s. So is `fused_loss`, which
    by default is on unless the trainer has a `compute_loss` of its own, since that may read the logits.
    """
    transformers = sys.modules.get("transformers.trainer")
    if transformers is None or not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"patch_trainer takes a Trainer of transformers or TRL, not {type(trainer).__name__}")
    if trainer.args.use_liger_kernel:
        raise ValueError("use_liger_kernel=True would replace the same modules when training starts: turn it off")
    from hybrid.trainers import clipping, optimizers
    from hybrid.trainers.overrides import Patched, TrainerPatch

    precision = optimizers.checked(rounding=rounding, master_weights=master_weights)
    options: dict[str, Any] = {"fused_loss": fused_loss, "unpad": unpad, "graphs": graphs, "fp8": fp8}
    report = models.patch_all(trainer, trainer.model, **options)
    optimizers.describe(trainer, report, optimizers.expected_obstacle(trainer))
    trainer.remove_callback(clipping.FoldedClipping)
    trainer.add_callback(folded := clipping.FoldedClipping())
    trainer._hybrid = TrainerPatch(options, precision, folded, report)
    if not isinstance(trainer, Patched):
        trainer.__class__ = _subclass(Patched, trainer.__class__)
    return report


@functools.cache
def _subclass(overrides: type, kind: type) -> type:
    """Functions set on the instance would make a cycle, which would keep the weights after `del trainer`."""
    return type(kind.__name__, (overrides, kind), {})
