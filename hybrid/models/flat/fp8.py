"""A group of linear layers whose products run in FP8. Its adapters and biases stay as they are."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hybrid.models.flat.linears import Linears, Operand, cast
from hybrid.ops.fp8 import products, weights
from hybrid.ops.fp8.products import Rows
from hybrid.ops.fp8.steps import fp8_rows


def _rows(x: Operand) -> Rows:
    return x if isinstance(x, Rows) else products.rows_of(x)


class Fp8Linears(Linears):
    """Without adapters, it needs its input only as Rows. Without biases too, the same holds for its gradient."""

    @property
    def takes_rows(self) -> bool:
        return self.adapters is None

    @property
    def takes_gradient_rows(self) -> bool:
        return self.adapters is None and all([at is None for at in self.group.biases])

    def _weight(self) -> Rows:
        copy = self.group.copy
        return copy.rows if copy else weights.quantized([self.tensors[at] for at in self.group.weights])

    def operand(self, x: Tensor) -> Operand:
        return products.rows_of(x) if self.takes_rows else x

    def glu(self, gate_up: Tensor, activation: str) -> Operand:
        return Rows(*fp8_rows(gate_up, None, activation)) if self.takes_rows else super().glu(gate_up, activation)

    def forward(self, x: Any) -> tuple[Tensor, Tensor | None]:
        out, narrow = products.forward(_rows(x), self._weight(), self.dtype), None
        if self.adapters is not None:
            narrow = self.narrowed(x, self.adapters)
            out.addmm_(narrow, self.adapters.b.t())
        if any([at is not None for at in self.group.biases]):
            for part, at in zip(self.parts(out), self.group.biases, strict=True):
                if at is not None:
                    part.add_(self.tensors[at])
        return out, narrow

    def gradient(self, grad: Operand) -> Any:
        """Both products read its Rows, and the rest its plain values, if it has any."""
        return _rows(grad), grad

    def by_input(self, grad: Any) -> tuple[Tensor, Tensor | None]:
        total, adapters = products.forward(grad[0], products.transposed(self._weight()), self.dtype), self.adapters
        if adapters is None:
            return total, None
        if adapters.dropouts:
            terms, by_narrow = self.through_adapters(grad[1], adapters)
            return total.add_(terms), by_narrow
        by_narrow = grad[1] @ adapters.b
        return total.addmm_(by_narrow, adapters.a), by_narrow

    def by_weights(self, grad: Any, x: Any, needed: Sequence[bool], found: list[Tensor | None]) -> None:
        places = self.group.weights
        if any([needed[at] for at in places]):
            joined = products.by_weight(grad[0], _rows(x), self.tensors[places[0]].dtype)
            for at, rows in zip(places, joined.split_with_sizes(self.group.widths), strict=True):
                found[at] = cast(rows, self.tensors[at].dtype)
        self.by_biases(grad[1], needed, found)

    def by_adapters(self, grad: Any, *others: Any) -> None:
        super().by_adapters(grad[1], *others)
