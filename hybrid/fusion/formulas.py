"""A trace as a formula for a kernel: some of its outputs, or their gradients."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hybrid.emit.functions import precision_for
from hybrid.emit.teams import Row, Team
from hybrid.emit.types import widened
from hybrid.emit.values import Builder, Value, fused_sum
from hybrid.fusion.nodes import Node, needed_for, structure_of
from hybrid.fusion.rules import COMPARING, INNER_RULES, LOGICAL, RULES, Slopes
from hybrid.fusion.scalars import Scalar, key_of

_RULES = RULES | INNER_RULES


@dataclass(frozen=True)
class Formula:
    """Takes the inputs in `sources`, and gives the outputs. Formulas that compute the same are equal.

    With `wanted`, it also takes a gradient for each output, and gives those of these inputs.
    """

    nodes: tuple[Node, ...] = field(compare=False)
    outputs: tuple[Node, ...] = field(compare=False)
    wanted: tuple[int, ...]
    structure: Hashable

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Node], wanted: Sequence[int] = ()) -> "Formula":
        needed = needed_for(nodes, outputs)
        return cls(tuple(needed), tuple(outputs), tuple(wanted), structure_of(needed, outputs))

    @functools.cached_property
    def sources(self) -> list[int]:
        return [min(node.sources) for node in self.nodes if node.op is None]

    @functools.cached_property
    def reductions(self) -> list[int]:
        return sorted({node.reduction for node in self.nodes if node.reduction is not None})

    @functools.cached_property
    def scalars(self) -> list[Scalar]:
        operands = (each for node in self.nodes for each in node.operands.values())
        return list({key_of(each): each for each in operands if type(each) is Scalar}.values())

    @property
    def scalar_parameters(self) -> list[tuple[str, torch.dtype]]:
        return [(each.name, torch.float64 if isinstance(each.example, float) else torch.int64) for each in self.scalars]

    def __call__(self, inputs: Any, scalars: list[Value], team: Team | None = None) -> list[Any]:
        """On one element's values, or with a team on its rows."""
        rows = inputs if team else [Row([value], None) for value in inputs]
        found = _Evaluation(self, rows, scalars, team).results()
        return found if team else [row.values[0] for row in found]


class _Evaluation:
    def __init__(self, formula: Formula, inputs: list[Row], scalars: list[Value], team: Any) -> None:
        self.formula, self.team, self.kernel = formula, team, inputs[0].values[0].descriptor
        self.scalars = {key_of(each): value for each, value in zip(formula.scalars, scalars, strict=True)}
        self.leaves = {min(node.sources): node for node in formula.nodes if node.op is None}
        given = zip(self.leaves.values(), inputs, strict=False)
        self.rows = {node: _as(row, widened(node.dtype)) for node, row in given}
        self.incoming = inputs[len(self.leaves) :]
        self.slopes: dict[Node, list[Slopes | None]] = {}
        self.gradients: dict[Node, list[Value]] = {}
        self.shares: dict[Node, Value] = {}  # of a row's one value: this thread's part of its gradient

    def results(self) -> list[Row]:
        formula = self.formula
        for node in formula.nodes:
            if node.op is not None:
                self.rows[node] = self._pointwise(node) if node.reduction is None else self._reduction(node)
        if not formula.wanted:
            return [self.rows[node] for node in formula.outputs]
        for output, gradient in zip(formula.outputs, self.incoming, strict=True):
            self._add(output, gradient)
        for node in reversed(formula.nodes):
            if node.op is not None and not node.learners.isdisjoint(formula.wanted) and (found := self._gradient(node)):
                (self._pointwise_back if node.reduction is None else self._reduction_back)(node, found)
        zero = Row([self.kernel.constant(0, torch.float32)], None)
        return [self._gradient(self.leaves[source]) or zero for source in formula.wanted]

    def _pointwise(self, node: Node) -> Row:
        assert node.op
        operands: dict[str, list[Any]] = {}
        for name, given in node.operands.items():
            held = self.rows[given].values if type(given) is Node else [self.scalars.get(key_of(given))]
            operands[name] = [_operand(self.kernel, node, name, value) for value in held]
        span = next((self.rows[each].span for each in node.inputs if self.rows[each].span is not None), None)
        with precision_for(node.dtype):
            outcomes = [
                _RULES[node.op](**{name: each[at % len(each)] for name, each in operands.items()})
                for at in range(max(map(len, operands.values())))
            ]
        self.slopes[node] = [slope for _, slope in outcomes]
        # A float keeps its extra digits from op to op. An integer wraps at once, as in torch.
        return _as(
            Row([value for value, _ in outcomes], span),
            widened(node.dtype) if node.dtype.is_floating_point else node.dtype,
        )

    def _pointwise_back(self, node: Node, gradient: Row) -> None:
        assert node.op
        pairs = zip(self.slopes[node], gradient.values, strict=True)
        with precision_for(node.dtype):
            parts = [slope(value.to(widened(node.common))) if slope else () for slope, value in pairs]
        for name, values in zip(_RULES[node.op].__code__.co_varnames, zip(*parts, strict=True), strict=False):
            if values[0] is not None:
                self._add(node.operands.get(name), Row(list(values), gradient.span))

    def _across_row(self, node: Node, row: Row) -> Row:
        """`row`, over the whole width that the node reduces."""
        span = self.team.reduced[self.formula.reductions.index(node.reduction or 0)]
        return Row(row.values * (self.team.count(span) // len(row.values)), span)

    def _reduction(self, node: Node) -> Row:
        if node.op == "at_index":
            return self.rows[node.operands["value"]]
        return Row([self.team.reduce(node.op, self._across_row(node, self.rows[node.operands["input"]]))], None)

    def _reduction_back(self, node: Node, gradient: Row) -> None:
        rows = {name: self._across_row(node, self.rows[each]) for name, each in node.operands.items()}
        (g,), span = gradient.values, rows["input"].span
        if node.op == "sum":
            parts = [g] * len(rows["input"].values)
        elif node.op == "at_index":
            pairs = zip(rows["columns"].values, rows["index"].values, strict=True)
            parts = [(column == index).select(g, 0) for column, index in pairs]
        else:  # ties share it
            ties = [(value == self.rows[node].values[0]).to(g.dtype) for value in rows["input"].values]
            share = g / self.team.reduce("sum", Row(ties, span))
            parts = [share * tie for tie in ties]
        self._add(node.operands["input"], Row(parts, span))

    def _add(self, node: Any, gradient: Row) -> None:
        if type(node) is not Node or node.learners.isdisjoint(self.formula.wanted):
            return
        gradient = _as(gradient, widened(node.dtype))
        if gradient.span is not None and self.rows[node].span is None:
            share = self.team.within_thread("sum", gradient)
            self.shares[node] = self.shares[node] + share if node in self.shares else share
        elif node in self.gradients:
            self.gradients[node] = [fused_sum(a, b) for a, b in zip(self.gradients[node], gradient.values, strict=True)]
        else:
            self.gradients[node] = gradient.values

    def _gradient(self, node: Node) -> Row | None:
        if node in self.shares:
            self._add(node, Row([self.team.across_threads("sum", self.shares.pop(node))], None))
        return Row(self.gradients[node], self.rows[node].span) if node in self.gradients else None


def _as(row: Row, dtype: torch.dtype) -> Row:
    return Row([value.to(dtype) for value in row.values], row.span)


def _operand(kernel: Builder, node: Node, name: str, value: Any) -> Any:
    """`value` is that of a node or a scalar."""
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
    if name == "exponent" and type(given) is Scalar and (value.dtype, dtype) == (torch.float64, torch.float32):
        return value  # the power magnifies what rounding it would lose
    is_rounded = type(given) is Node and given.dtype == dtype
    return (value.to(dtype) if (node.op in COMPARING or dtype == torch.bool) and not is_rounded else value).to(computed)
