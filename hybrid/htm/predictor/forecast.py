"""What a predictor returns: distributions, and the point forecasts that follow from them."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.htm.encoders import divide


class Forecast(NamedTuple):
    """Entry [stream, t, i] is about step t + horizons[i]. Where a step did not run, it is NaN.

    Point forecasts are float64 [streams, steps, horizons], and are computed when asked for.
    """

    probabilities: Tensor  # float32 [streams, steps, horizons, buckets or categories]
    ranges: Tensor | None  # float64 [streams, 2]: the values of the first and the last bucket. None for categories.

    @property
    def bucket_values(self) -> Tensor:
        """float64 [streams, buckets]."""
        buckets = torch.arange(self.probabilities.shape[-1], device=self.probabilities.device)
        return self._values_at(buckets[None, None])[:, 0]

    @property
    def most_likely(self) -> Tensor:
        """The value of the likeliest bucket; or the likeliest category, as int64 with -1 in place of NaN."""
        largest, buckets = self.probabilities.max(-1)
        if self.ranges is None:
            return buckets.masked_fill(largest.isnan(), -1)
        return self._values_at(buckets).masked_fill(largest.isnan(), torch.nan)

    @property
    def mean(self) -> Tensor:
        """The forecast with the least squared error."""
        masses = self._masses()
        moment = (masses * torch.arange(masses.shape[-1], device=masses.device)).sum(-1)
        return self._values_at(moment.double() / masses.sum(-1))

    @property
    def median(self) -> Tensor:
        """The forecast with the least absolute error."""
        return self.quantile(0.5)

    def quantile(self, q: float) -> Tensor:
        """The value with the probability `q` below it, when each bucket's is spread evenly around its value."""
        if isinstance(q, bool) or not isinstance(q, numbers.Real):
            raise TypeError(f"q must be a number, not {q!r}")
        if not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, not {q}")
        masses = self._masses()
        up_to = masses.cumsum(-1)
        wanted = up_to[..., -1:].double() * float(q)
        bucket = (up_to < wanted).sum(-1, keepdim=True)
        beyond = (up_to.gather(-1, bucket) - wanted) / masses.gather(-1, bucket)
        return self._values_at((bucket.double() + 0.5 - beyond)[..., 0].clamp(0, masses.shape[-1] - 1))

    def _masses(self) -> Tensor:
        """As integers, whose sums have the same bits for any shape and on any device. NaN becomes 0, and later 0/0."""
        return (self.probabilities.nan_to_num(0) * 2.0**40).long()

    def _values_at(self, positions: Tensor) -> Tensor:
        if self.ranges is None:
            raise TypeError("categories have no order or values: use probabilities or most_likely")
        low, high = self.ranges[:, None, None].unbind(-1)
        return low + positions * divide(high - low, self.probabilities.shape[-1] - 1)
