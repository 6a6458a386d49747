"""A predictor's sizes and state, as the reference and the PTX both see them.

The state is int32 [streams, horizons, words]: a record for each pair, which one block of the kernel owns.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid.runtime.strides import round_up

LOGIT_ONE = 1 << 20  # the difference of logits that doubles a probability
FORMAT_VERSION = 1  # of the state, in state dicts and pickles
HORIZON, AGE, RANGE, LABEL = 0, 1, slice(4, 8), slice(8, 15)  # words of a record
HISTORY_AT = 32


class Spec(NamedTuple):
    columns: int
    active: int
    cells: int  # 0 if contexts is
    contexts: int  # a column has a row of weights for itself, and this many for its cells
    buckets: int
    categorical: bool
    longest: int  # the largest horizon
    rate: float

    @property
    def rows(self) -> int:
        return self.columns * (1 + self.contexts)

    @property
    def width(self) -> int:
        """The most rows that a step selects."""
        return self.active * (2 if self.contexts else 1)

    @property
    def step_size(self) -> np.float32:
        """A row's part of the rate."""
        return np.float32(self.rate / math.log(2) * LOGIT_ONE / self.width)

    @property
    def lowest_rate(self) -> float:
        """At this rate, a step from an even distribution moves each weight by 1."""
        return self.buckets * self.width * math.log(2) / LOGIT_ONE

    @property
    def label(self) -> dict[str, int]:
        """What each record says of itself, since a state dict has no other place for it."""
        return {
            "format version": FORMAT_VERSION,
            "columns": self.columns,
            "active_columns": self.active,
            "contexts": self.contexts,
            "cells_per_column": self.cells,
            "categories": self.buckets if self.categorical else 0,
            "buckets": self.buckets,
        }

    @property
    def weights_at(self) -> int:
        return round_up(HISTORY_AT + self.longest * self.width, 32)

    @property
    def words(self) -> int:
        return round_up(self.weights_at + self.rows * self.buckets, 32)


def fields(state: Tensor, spec: Spec) -> dict[str, Tensor]:
    """Views of the state, each [streams, horizons, ...]."""

    def table(start: int, rows: int, width: int) -> Tensor:
        return state[:, :, start : start + rows * width].unflatten(2, (rows, width))

    return {
        "horizon": state[:, :, HORIZON],
        "age": state[:, :, AGE],  # the steps of this sequence; from 2 * horizon it goes back to horizon
        "range": state[:, :, RANGE].view(torch.float64),  # the values of the first and the last bucket
        "history": table(HISTORY_AT, spec.longest, spec.width),  # a step's rows, at its age % horizon
        "weights": table(spec.weights_at, spec.rows, spec.buckets),
    }
