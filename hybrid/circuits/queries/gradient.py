"""From a circuit's flows to the gradients of its tables. One launch, since the host limits a small circuit."""

from collections.abc import Callable

import torch
from torch import Tensor

from hybrid.core.op import define_op
from hybrid.emit import pointwise
from hybrid.emit.values import Value
from hybrid.runtime.strides import Operand, allocator
from hybrid.weights.arguments import WEIGHTS


def _check(flows: Tensor, grad: Tensor) -> None:
    if flows.dim() < 2 or grad.shape != flows.shape[1:-1] or grad.dtype != flows.dtype:
        raise ValueError("grad must have the dtype of flows, and one value for each of its rows")


def _gradient(flows: Tensor, grad: Tensor) -> Tensor:
    """`flows`, [2, ..., variables], times `grad`, [...]. No flow gives 0, whatever a loss made of an impossible row."""
    _check(flows, grad)
    return torch.where(flows == 0, 0, grad[..., None] * flows)


def _formula(inputs: list[Value], scalars: list[Value]) -> list[Value]:
    flow, grad = inputs
    return [(flow == 0).select(0, grad * flow)]


circuit_gradient = define_op(
    "circuit_gradient",
    _gradient,
    module="circuits",
    check=_check,
    samples=lambda make: [(make(2, 5, 36).relu(), make(5)), (make(2, 7), make())],
)


@circuit_gradient.register("ptx", dtypes=WEIGHTS, entry="circuit_gradient", planned=True)
def _plan(flows: Tensor, grad: Tensor) -> Callable[..., Tensor]:
    outputs = {"out": Operand.new(flows.dtype, flows.shape)}
    inputs = {"flows": Operand.of(flows), "grad": Operand.of(grad[..., None], flows.shape)}
    launch = pointwise.arrange("circuit_gradient", _formula, flows.shape, outputs, inputs).prepare(flows)
    allocate = allocator(flows.device, flows.shape, flows.dtype)

    def run(flows: Tensor, grad: Tensor) -> Tensor:
        launch(out := allocate(), flows, grad)
        return out

    return run
