"""What a trace gives: a program that holds no sizes, and where its inputs and outputs lie in one call's tensors."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.fusion.scalars import key_of

Shape = tuple[int, ...]
Move = tuple[Any, ...]  # a tensor's method that gives a view, and its arguments

SEED = -1  # the position of the random seed, which follows a call's arguments and numbers


@dataclass(eq=False)
class Node:
    """An op's result, or with no `op` the one input in `sources`. The first inputs are the arguments themselves."""

    op: str | None
    operands: dict[str, Any]  # by the rule's parameters: nodes, scalars, numbers and options
    dtype: torch.dtype
    common: torch.dtype  # that the operands are converted to
    sources: frozenset[int]  # the inputs that it depends on
    learners: frozenset[int]  # those of them that its gradient reaches
    reduction: int | None = None  # if it reduces rows, the place of their width in the placement

    @property
    def inputs(self) -> list["Node"]:
        return [each for each in self.operands.values() if type(each) is Node]


def needed_for(nodes: Sequence[Node], outputs: Iterable[Node]) -> list[Node]:
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed]


def structure_of(nodes: Sequence[Node], outputs: Sequence[Node]) -> Hashable:
    """Equal for nodes that compute the same."""
    places = {node: place for place, node in enumerate(nodes)}

    def describe(node: Node) -> Hashable:
        operands = ((name, places[its] if type(its) is Node else key_of(its)) for name, its in node.operands.items())
        return node.op, node.dtype, node.common, node.sources, node.reduction, *operands

    return tuple(map(describe, nodes)), tuple(places[node] for node in outputs)


class View(NamedTuple):
    """An input: part of an argument or, with no position, of an imagined tensor whose elements count from 0."""

    position: int | None
    whole: Shape
    moves: tuple[Move, ...] = ()

    def of(self, tensor: Tensor) -> Tensor:
        for method, *args in self.moves:
            tensor = getattr(tensor, method)(*args)
        return tensor

    def if_contiguous(self) -> Tensor:
        """Its shape, strides and offset in a contiguous tensor."""
        return self.of(torch.empty(self.whole, device="meta"))


class Output(NamedTuple):
    """A result. The kernels write it in the shape `inner`, in pieces of these sizes if it was concatenated."""

    shape: Shape
    inner: Shape
    dim: int = 0
    sizes: tuple[int, ...] = ()

    @property
    def pieces(self) -> list[View]:
        if not self.sizes:
            return [View(None, self.inner)]
        starts = [sum(self.sizes[:at]) for at in range(len(self.sizes))]
        return [View(None, self.inner, (("narrow", self.dim, *each),)) for each in zip(starts, self.sizes, strict=True)]


class Placement(NamedTuple):
    inputs: tuple[View, ...]
    widths: tuple[int, ...]  # of the rows that are reduced
    outputs: tuple[Output, ...]


@dataclass(eq=False)
class Trace:
    parameters: tuple[str, ...]
    nodes: list[Node]  # operands first
    outputs: tuple[Node, ...]  # a node for each piece of each result
    several: bool
    fixed: tuple[int, ...]  # positions of the numbers whose values it holds for
    placement: Placement | None  # None if the function is purely pointwise, and so the same for any shapes
    reads_sizes: bool
    draws: bool  # random numbers
