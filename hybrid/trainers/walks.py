"""Spares a trainer two walks over all modules in each step. With LoRA there are thousands, and the GPU would wait."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from torch import nn


class Walks:
    """What they found, for one call of `train`."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.flops_a_token = 0

    @contextlib.contextmanager
    def staying_in_training(self, model: nn.Module) -> Iterator[None]:
        """A step opens with `model.train()`. That one call is skipped if it would change nothing."""

        def skip(mode: bool = True) -> nn.Module:
            del vars(model)["train"]
            return model if mode is True else model.train(mode)

        if not (self.modules and self.modules[0] is model and all(map(attrgetter("training"), self.modules))):
            self.modules = []
            yield
            self.modules = list(model.modules())
            return
        vars(model).setdefault("train", skip)
        try:
            yield
        finally:
            if vars(model).get("train") is skip:
                del vars(model)["train"]

    def flops(self, count: Callable[[Any], int], inputs: Any, main_input: str) -> int:
        """transformers multiplies the tokens by the parameters, which it counts each time."""
        if not isinstance(inputs, Mapping) or main_input not in inputs or not (tokens := inputs[main_input].numel()):
            return count(inputs)
        self.flops_a_token = self.flops_a_token or count(inputs) // tokens
        return self.flops_a_token * tokens
