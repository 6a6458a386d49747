"""The methods that a patched trainer has in front of its own."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hybrid.models.report import PatchReport
from hybrid.trainers import models, optimizers, padding
from hybrid.trainers.clipping import FoldedClipping
from hybrid.trainers.origins import authors_of
from hybrid.trainers.walks import Walks

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


@dataclass
class TrainerPatch:
    options: dict[str, Any]  # for the models
    precision: dict[str, Any]  # for AdamW
    clipping: FoldedClipping
    report: PatchReport
    walks: Walks = field(default_factory=Walks)


class Patched(Trainer):
    _hybrid: TrainerPatch

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        vars(self._hybrid.report).update(vars(models.patch_all(self, model, **self._hybrid.options)))
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer
        super().create_optimizer(*args, **kwargs)
        if self.optimizer is not given:
            optimizers.describe(self, self._hybrid.report, optimizers.replace(self, self._hybrid.precision))
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Each `train` calls it, once the optimizer is final."""
        self._hybrid.walks = Walks()
        if reason := self._hybrid.clipping.begin(self):
            self._hybrid.report.notes[reason] = "the trainer clips by itself"
        return super().create_scheduler(*args, **kwargs)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._hybrid.walks.staying_in_training(model):
            return super().training_step(model, *args, **kwargs)

    def floating_point_ops(self, inputs: Any) -> int:
        count = super().floating_point_ops
        if authors_of(self, "floating_point_ops") != {"transformers"}:
            return count(inputs)
        return self._hybrid.walks.flops(count, inputs, getattr(self.model, "main_input_name", "input_ids"))

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with padding.reading_completions(self, inputs):
            return super().compute_loss(model, inputs, *args, **kwargs)

    # These two are private. A release that stops calling them clips by itself, and our step is then not told to.
    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        if self._hybrid.clipping.optimizer is None:
            return super()._clip_grad_norm(*args, **kwargs)
        return self._hybrid.clipping.promise_norm(self.args)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if self._hybrid.clipping.optimizer is not None and grad_norm is None and not self.args.max_grad_norm > 0:
            return self._hybrid.clipping.promise_norm(self.args)
        return super()._get_grad_norm(model, grad_norm=grad_norm)
