"""The FP8 copy of some weights, which serves all the batches of one optimizer step."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hybrid.ops.fp8.products import Rows
from hybrid.ops.fp8.steps import FP8, fp8_rows_
from hybrid.runtime import private
from hybrid.runtime.devices import is_capturing

# Optimizers may write through `.data`, which no version counts. The hook sets only flags, which torch.compile takes.
_optimizers = types.SimpleNamespace(steps=0, stepped=False, captured=False)


def _after_step(*args: Any) -> None:
    _optimizers.stepped = True
    if not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _optimizers.captured = True  # its replays call no hook


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def current_step(trained: Tensor) -> int | None:
    """A number for the optimizer step under way, or None where weights could have changed unseen."""
    _watch_optimizers()
    if _optimizers.stepped:
        _optimizers.steps, _optimizers.stepped = _optimizers.steps + 1, False
    unseen = not _optimizers.steps or _optimizers.captured or not private.version_of or is_capturing(trained.device)
    return None if unseen else _optimizers.steps


def _layout(weights: Sequence[Tensor]) -> tuple[int, int, torch.device]:
    return sum(map(len, weights)), weights[0].shape[1], weights[0].device


def _empty(height: int, width: int, device: torch.device) -> Rows:
    values = torch.empty(height, width, dtype=FP8, device=device)
    return Rows(values, values.new_empty(height, 1, dtype=torch.float32))


def _fill(out: Rows, weights: Sequence[Tensor]) -> Rows:
    heights = list(map(len, weights))
    for values, scales, weight in zip(*(each.split_with_sizes(heights) for each in out), weights, strict=True):
        fp8_rows_(values, scales, weight.detach().contiguous())
    return out


def quantized(weights: Sequence[Tensor]) -> Rows:
    """On top of each other."""
    return _fill(_empty(*_layout(weights)), weights)


class Copy:
    """Its memory is taken at the first use and never moves, so CUDA graphs can read it."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.layout = _layout(weights)
        self.source: Any = None

    @functools.cached_property
    def rows(self) -> Rows:
        with torch.inference_mode(False):
            return _empty(*self.layout)

    def fits(self, weights: Sequence[Tensor]) -> bool:
        return self.layout == _layout(weights)

    def refresh(self, weights: Sequence[Tensor], step: int | None, accumulating: bool) -> None:
        """It stays only while gradients accumulate, with no optimizer step and no write that torch has counted."""
        source = step and (step, [(each.data_ptr(), private.version_of(each)) for each in weights])
        if not (accumulating and source and source == self.source):
            self.source = None
            _fill(self.rows, weights)
            self.source = source
