"""A trace as formulas for the pointwise kernel: some of its outputs, or their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hybrid.emit.functions import precision_for
from hybrid.emit.types import widened
from hybrid.emit.values import Builder, Value
from hybrid.fusion.rules import COMPARING, LOGICAL, RULES, Slopes
from hybrid.fusion.scalars import Scalar
from hybrid.fusion.tracing import Node


@dataclass(frozen=True)
class Formula:
    """Takes the tensor arguments at `sources`, and gives the outputs.

    With `wanted`, it also takes a gradient for each output, and gives those of the arguments at these positions.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]
    wanted: tuple[int, ...] = ()

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Node], wanted: Sequence[int] = ()) -> "Formula":
        needed = set(outputs)
        for node in reversed(nodes):
            if node in needed:
                needed.update(each for each in node.operands.values() if type(each) is Node)
        return cls(tuple(node for node in nodes if node in needed), tuple(outputs), tuple(wanted))

    @property
    def sources(self) -> list[int]:
        return [min(node.sources) for node in self.nodes if node.op is None]

    @property
    def scalars(self) -> list[Scalar]:
        operands = (each for node in self.nodes for each in node.operands.values())
        return list({id(each): each for each in operands if type(each) is Scalar}.values())

    @property
    def scalar_parameters(self) -> list[tuple[str, torch.dtype]]:
        return [(each.name, torch.float64 if isinstance(each.example, float) else torch.int64) for each in self.scalars]

    def __call__(self, inputs: list[Value], scalars: list[Value]) -> list[Value]:
        kernel, arguments = (inputs + scalars)[0].descriptor, [node for node in self.nodes if node.op is None]
        values = {id(key): value for key, value in zip(self.scalars, scalars, strict=True)}
        values |= {id(key): value.to(widened(key.dtype)) for key, value in zip(arguments, inputs, strict=False)}
        slopes: dict[Node, Slopes | None] = {}
        for node in self.nodes[len(arguments) :]:
            assert node.op
            operands = {name: _operand(kernel, node, name, values) for name in node.operands}
            with precision_for(node.dtype):
                result, slopes[node] = RULES[node.op](**operands)
            # A float keeps its extra digits from op to op. An integer wraps at once, as in torch.
            is_float = node.dtype.is_floating_point
            values[id(node)] = result.to(widened(node.dtype) if is_float else node.dtype)
        if not self.wanted:
            return [values[id(node)] for node in self.outputs]
        gradients = self._gradients(slopes, inputs[len(arguments) :])
        by_position = {min(node.sources): node for node in arguments}
        zero = kernel.constant(0, torch.float32)
        return [gradients.get(by_position[position], zero) for position in self.wanted]

    def _gradients(self, slopes: dict[Node, Slopes | None], incoming: Sequence[Value]) -> dict[Node, Value]:
        gradients: dict[Node, Value] = {}

        def add(node: Any, gradient: Value | None) -> None:
            if gradient is not None and type(node) is Node and node.dtype.is_floating_point:
                gradient = gradient.to(widened(node.dtype))
                gradients[node] = gradients[node] + gradient if node in gradients else gradient

        for output, gradient in zip(self.outputs, incoming, strict=True):
            add(output, gradient)
        for node in reversed(self.nodes):
            if node in gradients and (slope := slopes.get(node)) and not node.sources.isdisjoint(self.wanted):
                assert node.op
                parameters = RULES[node.op].__code__.co_varnames
                with precision_for(node.dtype):
                    parts = slope(gradients[node].to(widened(node.common)))
                for name, part in zip(parameters, parts, strict=False):
                    add(node.operands.get(name), part)
        return gradients


def _operand(kernel: Builder, node: Node, name: str, values: dict[int, Value]) -> Any:
    given = node.operands[name]
    if given is None or type(given) is str:
        return given
    if node.op in LOGICAL or name in ("condition", "mask"):
        dtype = computed = torch.bool
    else:
        dtype = node.common
        computed = torch.int32 if dtype == torch.bool else widened(dtype)
    if type(given) not in (Node, Scalar):
        if node.op in COMPARING or not dtype.is_floating_point:
            given = torch.tensor(given, dtype=torch.float64 if isinstance(given, float) else None, device="cpu")
            given = given.to(dtype).item()
        return kernel.constant(given, computed)
    value = values[id(given)]
    if name == "exponent" and type(given) is Scalar and (value.dtype, dtype) == (torch.float64, torch.float32):
        return value  # the power magnifies what rounding it would lose
    is_rounded = type(given) is Node and given.dtype == dtype
    return (value.to(dtype) if (node.op in COMPARING or dtype == torch.bool) and not is_rounded else value).to(computed)
