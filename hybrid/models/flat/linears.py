"""A group of linear layers with its adapters, in both passes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.models.flat.adapters import Pair
from hybrid.models.flat.layer import Group

Drop = Callable[[Tensor, slice, float], Tensor]  # dropout for the adapter of these ranks: the same mask at every call


class Linears(NamedTuple):
    group: Group
    tensors: Sequence[Tensor]
    adapters: Pair | None
    drop: Drop

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs side by side, and the adapters' narrow product."""
        group, tensors, dtype = self.group, self.tensors, x.dtype
        weights = [tensors[at].t() for at in group.weights]
        if self.adapters is None:
            narrow, out = None, x.new_empty(x.shape[0], sum(group.widths))
        else:  # it goes first, since a large product adds to its output almost for free
            narrow = self._narrow(x, self.adapters)
            out = narrow @ self.adapters.b.t()
        if torch.is_grad_enabled():
            biases = [None if at is None else tensors[at].to(dtype) for at in group.biases]
            parts = [torch.nn.functional.linear(x, w.t().to(dtype), b) for w, b in zip(weights, biases, strict=True)]
            return torch.cat(parts, 1) + (0 if narrow is None else out), narrow
        for part, weight, bias in zip(self._parts(out), weights, group.biases, strict=True):
            if bias is not None and narrow is None:
                torch.addmm(tensors[bias].to(dtype), x, weight.to(dtype), out=part)
                continue
            part.addmm_(x, weight.to(dtype), beta=0 if narrow is None else 1)
            if bias is not None:
                part.add_(tensors[bias])
        return out, narrow

    def _narrow(self, x: Tensor, adapters: Pair) -> Tensor:
        if not adapters.dropouts:
            return x @ adapters.a.t()
        parts = [self.drop(x, ranks, p) @ adapters.a[ranks].t() for ranks, p in adapters.dropouts]
        return torch.cat([*parts, x.new_zeros(len(x), len(adapters.a) - adapters.dropouts[-1][0].stop)], 1)

    def _parts(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.group.widths, 1) if len(self.group.widths) > 1 else (joined,)

    def by_narrow(self, grad: Tensor) -> Tensor | None:
        return None if self.adapters is None else grad @ self.adapters.b

    def by_input(self, grad: Tensor, by_narrow: Tensor | None) -> Tensor:
        total = None
        if self.adapters is not None and by_narrow is not None:
            total = None if self.adapters.dropouts else by_narrow @ self.adapters.a
            for ranks, p in self.adapters.dropouts:
                term = self.drop(by_narrow[:, ranks] @ self.adapters.a[ranks], ranks, p)
                total = term if total is None else total.add_(term)
        weights, parts = [self.tensors[at].to(grad.dtype) for at in self.group.weights], self._parts(grad)
        if len(weights) > 2 and grad.shape[0] >= 2 * self.group.inputs:  # copying them costs less than narrow products
            weights, parts = [torch.cat(weights)], (grad,)
        for part, weight in zip(parts, weights, strict=True):
            total = part @ weight if total is None else total.addmm_(part, weight)
        assert total is not None
        return total

    def by_weights(self, grad: Tensor, x: Tensor, needed: Sequence[bool], found: list[Tensor | None]) -> None:
        group = self.group
        if all([needed[at] for at in group.weights]):
            for at, rows in zip(group.weights, (grad.t() @ x).split_with_sizes(group.widths), strict=True):
                found[at] = rows
        elif any([needed[at] for at in group.weights]):
            for at, part in zip(group.weights, self._parts(grad), strict=True):
                found[at] = part.t() @ x if needed[at] else None
        for index, bias in enumerate(group.biases):
            if bias is not None and needed[bias]:
                found[bias] = self._parts(grad)[index].sum(0)

    def by_adapters(self, grad: Tensor, x: Tensor, narrow: Tensor, by_narrow: Tensor, into: Pair) -> None:
        torch.mm(grad.t(), narrow, out=into.b)
        if not into.dropouts:
            torch.mm(by_narrow.t(), x, out=into.a)
        for ranks, p in into.dropouts:
            torch.mm(by_narrow[:, ranks].t(), self.drop(x, ranks, p), out=into.a[ranks])
