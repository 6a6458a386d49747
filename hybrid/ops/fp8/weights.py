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


def _empty(weights: Sequence[Tensor]) -> Rows:
    height, like = sum(map(len, weights)), weights[0]
    return Rows(like.new_empty(height, like.shape[1], dtype=FP8), like.new_empty(height, 1, dtype=torch.float32))


def _fill(out: Rows, weights: Sequence[Tensor]) -> Rows:
    heights = list(map(len, weights))
    for values, scales, weight in zip(*(each.split_with_sizes(heights) for each in out), weights, strict=True):
        fp8_rows_(values, scales, weight.detach().contiguous())
    return out


def quantized(weights: Sequence[Tensor]) -> Rows:
    """On top of each other."""
    return _fill(_empty(weights), weights)


class Copy:
    """Its memory never moves, so CUDA graphs can read it."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):
            self.rows = _empty(weights)
        self.source: Any = None

    def fits(self, weights: Sequence[Tensor]) -> bool:
        values = self.rows.values
        return values.device == weights[0].device and values.shape == (sum(map(len, weights)), weights[0].shape[1])

    def refresh(self, weights: Sequence[Tensor], step: int | None, accumulating: bool) -> None:
        """It stays only while gradients accumulate, with no optimizer step and no write that torch has counted."""
        source = step and (step, [(each.data_ptr(), private.version_of(each)) for each in weights])
        if not (accumulating and source and source == self.source):
            self.source = None
            _fill(self.rows, weights)
            self.source = source
