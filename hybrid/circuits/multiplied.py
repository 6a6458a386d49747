"""The circuit of a file from which a preprocessor has taken a factor of the count."""

import os
from decimal import Decimal

from torch import Tensor

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.formats import saved
from hybrid.circuits.formats.numbers import fits_float64, log_of
from hybrid.circuits.layout import Layout


class MultipliedCircuit(Circuit):
    """Its counts include the factor, under any weights. Answers about single models, and ratios, do not need it."""

    def __init__(self, layout: Layout, multiplier: Decimal) -> None:
        super().__init__(layout)
        self.multiplier = multiplier
        # As floats, since torch.compile cannot trace a Decimal.
        self._log = log_of(multiplier) if multiplier > 0 else None
        self._plain = float(multiplier) if fits_float64(multiplier) else None

    def log_wmc(self, log_true: Tensor, log_false: Tensor, *, validate: bool | None = None) -> Tensor:
        if self._log is None:
            raise ValueError(f"the file multiplies the count by {self.multiplier:.6g}, which has no log: use wmc")
        return super().log_wmc(log_true, log_false, validate=validate) + self._log

    def wmc(self, true: Tensor, false: Tensor, *, validate: bool | None = None) -> Tensor:
        if self._plain is None:
            raise ValueError(f"the file multiplies the count by {self.multiplier:.6g}, outside float64: use log_wmc")
        self._check_tables(true, false)
        return (super().wmc(true.double(), false.double(), validate=validate) * self._plain).to(true.dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        saved.write(path, self._layout, self.weights, self.names, self.root_names, multiplier=self.multiplier)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, multiplier={self.multiplier:.10g})"
