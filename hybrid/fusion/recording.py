"""The nodes of a function while it is traced.

A kernel can take a view only of what it reads from memory. So a view of a result is recorded as the same ops on views
of their inputs, and ops on a concatenation are recorded for each piece.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.emit.types import STORABLE
from hybrid.emit.values import EmitError
from hybrid.fusion.nodes import SEED, Move, Node, Shape, View
from hybrid.runtime.strides import dtype_name

MOST_OPS = 2000
_WITHOUT_GRADIENT = ("detach", "full_like")


class Symbol(NamedTuple):
    """A traced tensor of this `shape`. Its nodes broadcast to `inner`, which differs if a reshape is still to come.

    A concatenation has a node for each of the `sizes` along `dim`, which is negative.
    """

    nodes: tuple[Node, ...]
    shape: Shape
    inner: Shape
    dim: int = 0
    sizes: tuple[int, ...] = ()


class _Stuck(Exception):
    """A view cannot be taken of the inputs."""


def broadcast(shapes: Sequence[Shape]) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    return tuple(torch.broadcast_tensors(*[_blank(shape) for shape in shapes])[0].shape)


def _blank(shape: Shape) -> Tensor:
    return torch.empty(shape, device="meta")


def moved_shape(shape: Shape, move: Move) -> Shape:
    """It raises what torch does if the move makes no sense."""
    return tuple(getattr(_blank(shape), move[0])(*move[1:]).shape)


class Recording:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.nodes: list[Node] = []
        self.inputs = [View(at, tuple(x.shape) if isinstance(x, Tensor) else ()) for at, x in enumerate(arguments)]
        self.widths: list[int] = []
        self.depends_on_shapes = self.reads_sizes = False
        self.draws = 0
        self._known_inputs: dict[Any, Node] = {}
        self._moved: dict[tuple[Node, Shape, str], Node] = {}

    def add(self, node: Node) -> Node:
        if node.dtype not in STORABLE or node.dtype in (torch.uint32, torch.uint64):
            raise EmitError(f"{node.op or 'an argument'} in {dtype_name(node.dtype)} cannot be fused")
        if len(self.nodes) == MOST_OPS:
            raise EmitError(f"a function of more than {MOST_OPS} ops cannot be fused")
        self.nodes.append(node)
        return node

    def argument(self, position: int, dtype: torch.dtype) -> Symbol:
        node = self.add(Node(None, {}, dtype, dtype, frozenset([position]), frozenset([position])))
        shape = self.inputs[position].whole
        return Symbol((node,), shape, shape)

    def counting(self, shape: Shape) -> Symbol:
        """int64 elements that count from 0."""
        self.depends_on_shapes = True
        return Symbol((self._input(View(None, shape), torch.int64),), shape, shape)

    def seed(self) -> Symbol:
        self.draws += 1
        return Symbol((self._input(View(SEED, ()), torch.int64),), (), ())

    def _input(self, view: View, dtype: torch.dtype) -> Node:
        """One node for each distinct part of a tensor, so that it is read once and has one gradient."""
        if not self._known_inputs:
            arguments = [node for node in self.nodes if node.op is None]
            self._known_inputs = {_identity(self.inputs[min(node.sources)]): node for node in arguments}
        if (key := _identity(view)) not in self._known_inputs:
            number = frozenset([len(self.inputs)])
            self.inputs.append(view)
            learners = number if dtype.is_floating_point else frozenset()
            self._known_inputs[key] = self.add(Node(None, {}, dtype, dtype, number, learners))
        return self._known_inputs[key]

    def _node(self, op: str, operands: dict[str, Any], dtype: torch.dtype, common: torch.dtype) -> Node:
        nodes = [each for each in operands.values() if type(each) is Node]
        has_gradient = dtype.is_floating_point and op not in _WITHOUT_GRADIENT
        learners = frozenset().union(*(each.learners for each in nodes if has_gradient))
        return self.add(
            Node(op, operands, dtype, common, frozenset().union(*(each.sources for each in nodes)), learners)
        )

    def pointwise(self, op: str, operands: dict[str, Any], dtype: torch.dtype, common: torch.dtype) -> Symbol:
        symbols = {name: each for name, each in operands.items() if type(each) is Symbol}
        shape = inner = broadcast([each.shape for each in symbols.values()])
        if waiting := next((each for each in symbols.values() if each.inner != each.shape), None):
            inner = (*shape, 1) if waiting.inner == (*waiting.shape, 1) else waiting.inner
            symbols = {name: self._in_shape(op, each, shape, inner) for name, each in symbols.items()}
        joined = next((each for each in symbols.values() if each.sizes), None)
        dim, sizes = (joined.dim, joined.sizes) if joined else (0, ())
        if joined and sum(sizes) != inner[dim]:
            raise EmitError(f"{op} cannot be fused: it broadcasts a concatenation")
        pieces = {name: self._pieces(op, each, inner, dim, sizes) for name, each in symbols.items()}
        nodes = [
            self._node(op, operands | {name: each[at] for name, each in pieces.items()}, dtype, common)
            for at in range(len(sizes) or 1)
        ]
        return Symbol(tuple(nodes), shape, inner, dim, sizes)

    def _in_shape(self, op: str, symbol: Symbol, shape: Shape, inner: Shape) -> Symbol:
        """The symbol, broadcast to `shape`, with its nodes in `inner`."""
        if symbol.inner == inner or (symbol.inner == (*symbol.shape, 1) and inner == (*shape, 1)):
            return symbol
        if symbol.inner == symbol.shape and not symbol.sizes and torch.Size(shape).numel() == torch.Size(inner).numel():
            try:
                return Symbol((self._move(symbol.nodes[0], shape, ("view", inner)),), shape, inner)
            except _Stuck:
                pass
        raise EmitError(f"{op} cannot be fused after this reshape, or this reduction without keepdim=True")

    def _pieces(self, op: str, symbol: Symbol, inner: Shape, dim: int, sizes: tuple[int, ...]) -> Sequence[Node]:
        if not sizes or (symbol.dim, symbol.sizes) == (dim, sizes):
            return symbol.nodes
        if symbol.sizes:
            raise EmitError(f"{op} cannot be fused on two concatenations whose pieces differ")
        starts = [sum(sizes[:at]) for at in range(len(sizes))]
        return [self._move(symbol.nodes[0], inner, ("narrow", dim, *each)) for each in zip(starts, sizes, strict=True)]

    def whole(self, op: str, symbol: Symbol) -> Node:
        if symbol.sizes:
            raise EmitError(f"{op} cannot be fused after cat or stack")
        if symbol.inner != symbol.shape:
            raise EmitError(f"{op} cannot be fused after this reshape, or this reduction without keepdim=True")
        return symbol.nodes[0]

    def reduce(self, op: str, dtype: torch.dtype, **symbols: Symbol) -> Symbol:
        """Over the last dimension, which stays."""
        self.depends_on_shapes = True
        *leading, width = symbols["input"].shape
        node = self._node(op, {name: self.whole(op, each) for name, each in symbols.items()}, dtype, dtype)
        node.reduction = len(self.widths)
        self.widths.append(width)
        return Symbol((node,), (*leading, 1), (*leading, 1))

    def concatenate(self, symbols: Sequence[Symbol], dim: int) -> Symbol:
        self.depends_on_shapes = True
        shape = list(symbols[0].shape)
        shape[dim] = sum(sizes := tuple(each.shape[dim] for each in symbols))
        return Symbol(tuple(self.whole("cat", each) for each in symbols), tuple(shape), tuple(shape), dim, sizes)

    def view(self, op: str, symbol: Symbol, move: Move) -> Symbol:
        """`move` is view, expand, narrow, permute, or `__getitem__` with slices."""
        self.depends_on_shapes = True
        shape = moved_shape(symbol.shape, move)
        if move[0] == "view" and shape == symbol.inner:
            return symbol._replace(shape=shape)
        if symbol.inner == (*symbol.shape, 1) and not symbol.sizes:  # as after a reduction without keepdim
            kept = self.view(op, symbol._replace(shape=symbol.inner), _before_last(move, len(symbol.shape), shape))
            return kept._replace(shape=shape)
        if move[0] == "view" and (symbol.sizes or symbol.inner != symbol.shape):
            return symbol._replace(shape=shape)
        node = self.whole(op, symbol)
        try:
            return Symbol((node if move[0] == "expand" else self._move(node, symbol.shape, move),), shape, shape)
        except _Stuck:
            if move[0] == "view":
                return symbol._replace(shape=shape)
            raise EmitError(f"{op} cannot be fused: it moves the last dimension of a reduction") from None

    def _move(self, root: Node, shape: Shape, move: Move) -> Node:
        """The same ops as those of `root`, broadcast to `shape`, on views of their inputs."""
        done, pending = self._moved, [(root, shape, move)]
        while pending:
            node, its_shape, its_move = pending[-1]
            key = node, its_shape, repr(its_move)  # slices have no hash before Python 3.12
            below = (its_shape, its_move) if node.reduction is None else self._for_rows(node, its_shape, its_move)
            if key in done:
                pending.pop()
            elif node.op is None:
                done[key] = self._moved_input(node, its_shape, its_move)
            elif below is None:
                done[key] = node
            elif missing := [each for each in node.inputs if (each, below[0], repr(below[1])) not in done]:
                pending += [(each, *below) for each in missing]
            else:
                moved = {id(each): done[each, below[0], repr(below[1])] for each in node.inputs}
                operands = {name: moved.get(id(each), each) for name, each in node.operands.items()}
                is_same = all(moved[id(each)] is each for each in node.inputs)
                done[key] = node if is_same else self._node(node.op, operands, node.dtype, node.common)
                done[key].reduction = node.reduction
        return done[root, shape, repr(move)]

    def _for_rows(self, node: Node, shape: Shape, move: Move) -> tuple[Shape, Move] | None:
        """The shape and the move for the rows that a node reduces. None if they stay as they are."""
        assert node.reduction is not None
        (method, *args), last = move, len(shape) - 1
        rows = (*shape[:-1], self.widths[node.reduction])
        if method == "narrow":
            return None if args[0] % len(shape) == last else (rows, move)
        if method == "__getitem__":
            return None if len(args[0]) > last else (rows, move)
        if method == "permute" and args[0][-1] == last:
            return rows, move
        if method == "view" and (new := moved_shape(shape, move))[-1:] == shape[-1:]:
            return rows, ("view", (*new[:-1], rows[-1]))
        raise _Stuck

    def _moved_input(self, node: Node, shape: Shape, move: Move) -> Node:
        view = self.inputs[min(node.sources)]
        spare = view.if_contiguous().dim() - len(shape)  # leading dimensions of size 1
        view = view._replace(moves=(*view.moves, *[("squeeze", 0)] * spare, ("expand", shape), move))
        try:
            found = view.if_contiguous()
        except RuntimeError:
            raise _Stuck from None
        repeated = [dim for dim, size in enumerate(found.shape) if size > 1 and not found.stride(dim)]
        return self._input(view._replace(moves=(*view.moves, *(("narrow", d, 0, 1) for d in repeated))), node.dtype)


def _before_last(move: Move, count: int, result: Shape) -> Move:
    """A move of `count` dimensions, for a tensor with one more of size 1 at its end."""
    method, *args = move
    if method in ("view", "expand"):
        return method, result if method == "view" and result[-1:] == (1,) else (*result, 1)
    if method == "narrow":
        return method, args[0] % count, *args[1:]
    return (method, (*args[0], count)) if method == "permute" else move


def _identity(view: View) -> tuple[Any, ...]:
    found = view.if_contiguous()
    steps = [(dim - found.dim(), size, found.stride(dim)) for dim, size in enumerate(found.shape) if size != 1]
    return view.position, found.storage_offset(), *steps
