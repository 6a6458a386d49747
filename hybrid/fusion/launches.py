"""One kernel of a trace, for one layout of arguments."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.emit import pointwise, rows
from hybrid.fusion.formulas import Formula
from hybrid.fusion.nodes import SEED, Node, Output, Placement, Shape, Trace, View
from hybrid.fusion.recording import broadcast
from hybrid.ptx.driver import CannotLaunch
from hybrid.ptx.launcher import is_dense
from hybrid.runtime.generated import execute
from hybrid.runtime.strides import Operand, Strides, allocator, contiguous_strides

Args = Sequence[Any]


class Part(NamedTuple):
    """Where a kernel finds an array: in the tensor that the Python `expression` gives, with its own shape."""

    expression: str
    operand: Operand
    shape: Shape

    @classmethod
    def of(cls, expression: str, example: Tensor | torch.dtype, view: Tensor, is_index: bool = False) -> "Part":
        start = view.storage_offset() - (example.storage_offset() if isinstance(example, Tensor) else 0)
        return cls(expression, Operand(example, view.stride(), int(start), is_index), tuple(view.shape))

    def broadcast_to(self, count: int) -> "Part":
        """With this many dimensions, and a stride of 0 where its size is 1."""
        pairs = [(1, 0)] * count + [
            (size, step * (size != 1)) for size, step in zip(self.shape, self.operand.strides, strict=True)
        ]
        shape, strides = zip(*pairs[-count:], strict=True) if count else ((), ())
        return Part(self.expression, self.operand._replace(strides=strides), shape)


class Piece(NamedTuple):
    """What one node gives of a result."""

    node: Node
    output: int
    view: View
    shape: Shape


class Call:
    """A trace on one call's tensors."""

    def __init__(self, traced: Trace, placement: Placement | None, args: Args) -> None:
        self.traced, self.args = traced, args
        self.placement = placement or _pointwise_placement(traced, args)
        self.like = next(each for each in args if isinstance(each, Tensor))
        views = [(at, view) for at, output in enumerate(self.placement.outputs) for view in output.pieces]
        self.pieces = [
            Piece(node, at, view, tuple(view.if_contiguous().shape) if view.moves else view.whole)
            for node, (at, view) in zip(traced.outputs, views, strict=True)
        ]

    def name_of(self, source: int) -> str:
        position, parameters = self.placement.inputs[source].position, self.traced.parameters
        name = "index" if position is None else "seed" if position == SEED else parameters[position]
        return name if source < len(parameters) else f"{name}_{source}"

    def input(self, source: int) -> Part:
        view = self.placement.inputs[source]
        if view.position is None:
            first = next(at for at, each in enumerate(self.args) if each is self.like)
            return Part.of(f"args[{first}]", torch.int64, view.if_contiguous(), is_index=True)
        if view.position == SEED:
            return Part(f"args[{SEED}]", Operand(torch.int64, ()), ())
        tensor = self.args[view.position]
        return Part.of(f"args[{view.position}]", tensor, viewed(view, tensor, self.traced.parameters[view.position]))

    def groups(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        """The pieces that share a kernel: those of one shape, and with a reduction also those of other widths."""
        reducing = (
            {p.shape[:-1] for p in pieces if Formula.of(self.traced.nodes, [p.node]).reductions}
            if self.placement.widths
            else ()
        )
        groups: dict[Any, list[Piece]] = {}
        for piece in pieces:
            in_rows = piece.shape and piece.shape[:-1] in reducing and piece.shape[-1] <= rows.WIDEST
            groups.setdefault((piece.shape[:-1], None) if in_rows else piece.shape, []).append(piece)
        return list(groups.values())

    def strides_like_inputs(self, shape: Shape, sources: Sequence[int]) -> Strides:
        """Like torch, keep a permuted layout."""
        tensors = [self.args[source] for source in sorted(sources) if source < len(self.traced.parameters)]
        return next((x.stride() for x in tensors if x.shape == shape and is_dense(x)), contiguous_strides(shape))


def viewed(view: View, tensor: Tensor, name: str) -> Tensor:
    if not view.moves:
        return tensor
    try:
        return view.of(tensor.detach())
    except RuntimeError:
        raise CannotLaunch(f"the strides of {name} do not allow its reshape without a copy") from None


def _pointwise_placement(traced: Trace, args: Args) -> Placement:
    inputs = tuple(View(at, tuple(x.shape) if isinstance(x, Tensor) else ()) for at, x in enumerate(args))
    shapes = [broadcast([inputs[source].whole for source in sorted(node.sources)]) for node in traced.outputs]
    return Placement(inputs, (), tuple(Output(shape, shape) for shape in shapes))


class Launch(NamedTuple):
    job: pointwise.Job | rows.Job
    formula: Formula
    tensors: list[str]  # the expressions of the outputs and the inputs


def launch_of(
    call: Call,
    name: str,
    formula: Formula,
    shape: Shape,
    written: dict[str, Part],
    more: dict[str, Part],
    in_rows: bool,
) -> Launch:
    read = {f"in_{call.name_of(source)}": call.input(source) for source in formula.sources} | more
    outputs, inputs = ({its: part.broadcast_to(len(shape)) for its, part in each.items()} for each in (written, read))
    job: pointwise.Job | rows.Job
    if in_rows:
        reduced = [call.placement.widths[at] for at in formula.reductions]
        widths = [*reduced, *(part.shape[-1] for part in (outputs | inputs).values())]
        if reduced and max(widths) > rows.WIDEST:
            raise CannotLaunch(f"a row of {max(widths):,} is too wide to fuse: the limit is {rows.WIDEST:,}")
        if not min(widths):
            raise CannotLaunch("rows of no elements are not fused")
        fields = [
            {its: rows.Field(part.operand, part.shape) for its, part in each.items()} for each in (outputs, inputs)
        ]
        job = rows.arrange(name, formula, shape[:-1], fields[0], fields[1], formula.scalar_parameters, reduced)
    else:
        operands = [{its: part.operand for its, part in each.items()} for each in (outputs, inputs)]
        job = pointwise.arrange(name, formula, shape, operands[0], operands[1], formula.scalar_parameters)
    return Launch(job, formula, [part.expression for part in (*written.values(), *read.values())])


class Buffer(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Strides | None = None  # contiguous by default
    is_zeroed: bool = False


class Schedule(NamedTuple):
    """All that a call does: it allocates the buffers, launches, runs the `steps`, and returns an expression."""

    buffers: dict[str, Buffer]
    launches: list[Launch]
    steps: list[str]
    returned: str
    names: dict[str, Any]  # that the expressions use

    def prepare(self, like: Tensor) -> Callable[..., Any]:
        """A function of the arguments and the results' gradients. It is written out, since loops would cost a third."""
        names, lines = {**self.names, "struct": struct, "refuse_large_integers": self._refuse_large_integers}, []
        for name, buffer in self.buffers.items():
            names[f"new_{name}"] = allocator(like.device, buffer.shape, buffer.dtype, buffer.strides)
            lines.append(f"{name} = new_{name}(){'.zero_()' * buffer.is_zeroed}")
        for number, launch in enumerate(self.launches):
            readers = {f"read{number}_{at}": scalar.read for at, scalar in enumerate(launch.formula.scalars)}
            names |= {f"launch{number}": launch.job.prepare(like), **readers}
            lines.append(f"launch{number}({', '.join([*launch.tensors, *(f'{each}(args)' for each in readers)])})")
        body = "".join(f"        {line}\n" for line in (*lines, *self.steps, f"return {self.returned}"))
        source = f"def run(args, incoming=()):\n    try:\n{body}    except struct.error:\n"
        return execute(f"{source}        refuse_large_integers(args)\n        raise\n", "fused launch", names)["run"]

    def _refuse_large_integers(self, args: Args) -> None:
        for scalar in (scalar for launch in self.launches for scalar in launch.formula.scalars):
            if isinstance(number := scalar.read(args), int) and not -(2**63) <= number < 2**63:
                raise OverflowError(f"the integer from {scalar.name} does not fit int64: pass a float") from None


def numbered(name: str, groups: list[list[Piece]]) -> Iterator[tuple[str, list[Piece]]]:
    return ((name + "_" * number, group) for number, group in enumerate(groups))


def forward_schedule(name: str, call: Call) -> Schedule:
    buffers, launches = {}, []
    for kernel_name, group in numbered(name, call.groups(call.pieces)):
        formula, written = Formula.of(call.traced.nodes, [piece.node for piece in group]), dict[str, Part]()
        for piece in group:
            output, result = call.placement.outputs[piece.output], f"out{piece.output}"
            is_plain = output.shape == output.inner and not output.sizes and not formula.reductions
            strides = call.strides_like_inputs(output.shape, formula.sources) if is_plain else None
            buffers[result] = Buffer(piece.node.dtype, output.shape, strides)
            view = torch.empty_strided(output.shape, strides, device="meta") if strides else piece.view.if_contiguous()
            written[f"{result}_{len(written)}" if output.sizes else result] = Part.of(result, piece.node.dtype, view)
        launches.append(launch_of(call, kernel_name, formula, group[0].shape, written, {}, bool(formula.reductions)))
    return Schedule(
        buffers, launches, [], ", ".join(f"out{at}" for at in range(len(buffers))) + "," * call.traced.several, {}
    )
