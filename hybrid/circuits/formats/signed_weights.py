"""The weights of a file that has negative ones."""

from typing import NoReturn

import torch
from torch import Tensor

from hybrid.weights.arguments import Device
from hybrid.weights.table import WeightTable


class SignedWeights(WeightTable):
    """Plain weights, `true` and `false`, for `Circuit.wmc`.

    It stands where a table would, and refuses to give logs: with None there, a caller would count without weights.
    """

    def __init__(self, true: Tensor, false: Tensor) -> None:
        self.true, self.false = true, false

    def _no_logs(self) -> NoReturn:
        raise ValueError("some weights are negative, and have no log: use circuit.wmc(weights.true, weights.false)")

    log_true = log_false = property(_no_logs)  # type: ignore[assignment]

    @property
    def num_vars(self) -> int:
        return self.true.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.true.device

    def to(self, device: Device | torch.dtype = None, dtype: torch.dtype | None = None) -> "SignedWeights":
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return SignedWeights(self.true.to(device=device, dtype=dtype), self.false.to(device=device, dtype=dtype))

    def __repr__(self) -> str:
        return f"SignedWeights(num_vars={self.num_vars}, device='{self.device}')"
