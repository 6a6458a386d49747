"""A group of linear layers with its adapters, in both passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core.op import Op
from hybrid.models.flat.adapters import Pair
from hybrid.models.flat.layer import Group
from hybrid.ops.fp8.products import Rows
from hybrid.ops.glus.joined import glu
from hybrid.ops.low_rank.declarations import DTYPES, low_rank, low_rank_gradients_

Drop = Callable[[Tensor, slice, float], Tensor]  # dropout for the adapter of these ranks: the same mask at every call
Operand = Tensor | Rows


class Linears:
    def __init__(
        self, group: Group, tensors: Sequence[Tensor], adapters: Pair | None, drop: Drop, dtype: torch.dtype,
        few_launches: bool,
    ) -> None:  # fmt: skip
        self.group, self.tensors, self.adapters, self.drop = group, tensors, adapters, drop
        self.dtype, self.few_launches = dtype, few_launches

    @property
    def takes_rows(self) -> bool:
        """Whether the kernel before it may write its input in FP8."""
        return False

    @property
    def takes_gradient_rows(self) -> bool:
        return False

    def operand(self, x: Tensor) -> Operand:
        """An input, in the form that both passes read."""
        return x

    def glu(self, gate_up: Tensor, activation: str) -> Operand:
        """The same of a GLU."""
        gate, up = gate_up.chunk(2, 1)
        return glu(gate, up, activation)

    def gradient(self, grad: Operand) -> Any:
        """An incoming gradient, in the form that the methods of the backward pass take."""
        return grad

    def forward(self, x: Any) -> tuple[Tensor, Tensor | None]:
        """The outputs side by side, and the adapters' narrow product."""
        group, tensors, dtype = self.group, self.tensors, x.dtype
        weights = [cast(tensors[at], dtype) for at in group.weights]
        if self.adapters is None:
            out, narrow = x.new_empty(x.shape[0], sum(group.widths)), None
        else:  # it goes first, since a large product adds to its output almost for free
            out, narrow = self._adapted(x, self.adapters)
        if torch.is_grad_enabled():
            biases = [None if at is None else tensors[at].to(dtype) for at in group.biases]
            parts = [torch.nn.functional.linear(x, *pair) for pair in zip(weights, biases, strict=True)]
            return torch.cat(parts, 1) + (0 if narrow is None else out), narrow
        for part, weight, bias in zip(self.parts(out), weights, group.biases, strict=True):
            if narrow is not None:
                part.addmm_(x, weight.t())
                if bias is not None:
                    part.add_(tensors[bias])
            elif bias is not None:
                torch.addmm(cast(tensors[bias], dtype), x, weight.t(), out=part)
            else:
                torch.mm(x, weight.t(), out=part)
        return out, narrow

    def _adapted(self, x: Tensor, adapters: Pair) -> tuple[Tensor, Tensor]:
        if not adapters.dropouts:
            return self._step(low_rank, x)(x, adapters.a, adapters.b, False)
        return (narrow := self.narrowed(x, adapters)) @ adapters.b.t(), narrow

    def narrowed(self, x: Tensor, adapters: Pair) -> Tensor:
        if not adapters.dropouts:
            return x @ adapters.a.t()
        parts = [self.drop(x, ranks, p) @ adapters.a[ranks].t() for ranks, p in adapters.dropouts]
        return torch.cat([*parts, x.new_zeros(len(x), len(adapters.a) - adapters.dropouts[-1][0].stop)], 1)

    def _step(self, op: Op, x: Tensor) -> Callable[..., Any]:
        """Our kernels spare the host most of its time, but cuBLAS takes a third less of the GPU's."""
        return op if self.few_launches and x.dtype in DTYPES else op.reference

    def parts(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.group.widths, 1) if len(self.group.widths) > 1 else (joined,)

    def by_input(self, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """And the gradient by the adapters' narrow product."""
        total, by_narrow = (None, None) if self.adapters is None else self.through_adapters(grad, self.adapters)
        weights = [cast(self.tensors[at], grad.dtype) for at in self.group.weights]
        if len(weights) > 2 and grad.shape[0] >= 2 * self.group.inputs:  # copying them costs less than narrow products
            weights = [torch.cat(weights)]
        for part, weight in zip(self.parts(grad) if len(weights) > 1 else [grad], weights, strict=True):
            total = torch.mm(part, weight) if total is None else total.addmm_(part, weight)
        assert total is not None
        return total, by_narrow

    def through_adapters(self, grad: Tensor, adapters: Pair) -> tuple[Tensor, Tensor]:
        if not adapters.dropouts:
            return self._step(low_rank, grad)(grad, adapters.a, adapters.b, True)
        by_narrow = grad @ adapters.b
        terms = (self.drop(by_narrow[:, ranks] @ adapters.a[ranks], ranks, p) for ranks, p in adapters.dropouts)
        return functools.reduce(Tensor.add_, terms), by_narrow

    def by_weights(self, grad: Tensor, x: Any, needed: Sequence[bool], found: list[Tensor | None]) -> None:
        group = self.group
        if all([needed[at] for at in group.weights]):
            for at, rows in zip(group.weights, (grad.t() @ x).split_with_sizes(group.widths), strict=True):
                found[at] = rows
        elif any([needed[at] for at in group.weights]):
            for at, part in zip(group.weights, self.parts(grad), strict=True):
                found[at] = part.t() @ x if needed[at] else None
        self.by_biases(grad, needed, found)

    def by_biases(self, grad: Tensor, needed: Sequence[bool], found: list[Tensor | None]) -> None:
        for index, bias in enumerate(self.group.biases):
            if bias is not None and needed[bias]:
                found[bias] = self.parts(grad)[index].sum(0)

    def by_adapters(self, grad: Tensor, x: Tensor, narrow: Tensor, by_narrow: Tensor, into: Pair) -> None:
        if not into.dropouts:
            self._step(low_rank_gradients_, x)(x, grad, narrow, by_narrow, into.a, into.b)
            return
        torch.mm(grad.t(), narrow, out=into.b)
        for ranks, p in into.dropouts:
            torch.mm(by_narrow[:, ranks].t(), self.drop(x, ranks, p), out=into.a[ranks])


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` costs the host as much as a launch, even where it does nothing."""
    return x if x.dtype is dtype else x.to(dtype)
