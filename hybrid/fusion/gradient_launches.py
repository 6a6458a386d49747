"""The kernels of a trace's gradient, and where each writes.

The views of an argument that do not overlap are written straight into its gradient. Others are added up afterwards.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.fusion.formulas import Formula
from hybrid.fusion.launches import Args, Buffer, Call, Launch, Part, Piece, Schedule, launch_of, numbered
from hybrid.fusion.nodes import Shape
from hybrid.runtime.strides import accumulator, contiguous_strides

LEAST_SUMMED_WIDTH = 32  # with narrower rows, a pointwise kernel and torch's sum keep more threads busy


class _Kernel(NamedTuple):
    name: str
    pieces: list[Piece]
    formula: Formula
    in_rows: bool

    @property
    def shape(self) -> Shape:
        return self.pieces[0].shape


def no_gradient(like: Tensor) -> Tensor:
    """Zeros, since a traced op must return tensors, with a mark that an eager backward pass turns into None."""
    zeros = torch.zeros_like(like)
    zeros.is_no_gradient = True  # type: ignore[attr-defined]
    return zeros


def gradient_schedule(name: str, call: Call, incoming: Args, needed: Args) -> Schedule:
    """It returns a tuple of the needed gradients."""
    inputs, kernels = call.placement.inputs, []
    learning = {source for source, view in enumerate(inputs) if view.position is not None and needed[view.position]}
    given = [piece for piece in call.pieces if incoming[piece.output] is not None]
    for kernel_name, pieces in numbered(f"{name}_gradient", call.groups(given)):
        nodes = [piece.node for piece in pieces]
        if wanted := sorted({source for node in nodes for source in node.learners if source in learning}):
            formula = Formula.of(call.traced.nodes, nodes, wanted)
            kernels.append(_Kernel(kernel_name, pieces, formula, _suits_rows(call, formula, pieces[0].shape)))

    schedule = Schedule({}, [], [], "", {"no_gradient": no_gradient, "torch": torch})
    written: list[dict[int, Part]] = [{} for _ in kernels]
    returned = []
    for position in itertools.compress(range(len(needed)), needed):
        uses = [
            (at, s) for at, each in enumerate(kernels) for s in each.formula.wanted if inputs[s].position == position
        ]
        if not uses:
            returned.append(f"no_gradient(args[{position}])")
            continue
        parts, result = _place(schedule, call, position, [(kernels[at], source) for at, source in uses])
        for (at, source), part in zip(uses, parts, strict=True):
            written[at][source] = part
        returned.append(result)
    schedule.launches.extend(_launch(call, *each, incoming) for each in zip(kernels, written, strict=True))
    return schedule._replace(returned=f"({''.join(f'{each}, ' for each in returned)})")


def _is_summed(part: Part, shape: Shape) -> bool:
    return part.broadcast_to(len(shape)).shape != shape


def _suits_rows(call: Call, formula: Formula, shape: Shape) -> bool:
    """Without reductions, only to sum a gradient inside, and only if the rows lie along memory."""
    if formula.reductions:
        return True
    if not shape or shape[-1] < LEAST_SUMMED_WIDTH or not any(_is_summed(call.input(s), shape) for s in formula.wanted):
        return False
    return all(call.input(source).broadcast_to(1).operand.strides[0] <= 1 for source in formula.sources)


def _place(schedule: Schedule, call: Call, position: int, uses: list[tuple[_Kernel, int]]) -> tuple[list[Part], str]:
    """Where each use of an argument writes, and the expression of its whole gradient."""
    dtype, shape, name = call.args[position].dtype, call.placement.inputs[position].whole, f"grad{position}"
    views = [call.placement.inputs[source].if_contiguous() for _, source in uses]
    is_final = [kernel.in_rows or not _is_summed(call.input(source), kernel.shape) for kernel, source in uses]
    if all(is_final) and all(_are_apart(shape, *pair) for pair in itertools.combinations(views, 2)):
        kernel, source = uses[0]
        strides = (
            call.strides_like_inputs(shape, kernel.formula.sources)
            if source == position and not kernel.in_rows
            else None
        )
        views = [torch.empty_strided(shape, strides, device="meta")] if strides else views
        schedule.buffers[name] = Buffer(dtype, shape, strides, sum(map(Tensor.numel, views)) < math.prod(shape))
        return [Part.of(name, dtype, view) for view in views], name

    # A gradient that is yet to be summed keeps its digits.
    wide, parts, is_alone = accumulator(dtype), list[Part](), [source for _, source in uses] == [position]
    if not is_alone:
        schedule.buffers[name] = Buffer(wide, shape, is_zeroed=True)
    for (kernel, source), view, final in zip(uses, views, is_final, strict=True):
        own, its_shape = f"{name}_{len(parts)}", tuple(view.shape) if final else kernel.shape
        strides = (
            contiguous_strides(its_shape) if final else call.strides_like_inputs(its_shape, kernel.formula.sources)
        )
        schedule.buffers[own] = Buffer(wide, its_shape, strides)
        parts.append(Part.of(own, wide, torch.empty_strided(its_shape, strides, device="meta")))
        target = call.input(source).broadcast_to(len(its_shape)).shape
        summed = f"{own}.sum_to_size({target}).reshape({tuple(view.shape)})"
        place = f"{name}.as_strided({tuple(view.shape)}, {view.stride()}, {view.storage_offset()})"
        schedule.steps.append(f"{name} = {summed}" if is_alone else f"{place}.add_({summed})")
    return parts, f"{name}.to({dtype})"


def _are_apart(shape: Shape, first: Tensor, second: Tensor) -> bool:
    """Whether two views of a contiguous tensor surely share no element: modulo some stride, their offsets differ."""

    def reach(view: Tensor, modulus: int) -> range:
        pairs = zip(view.shape, view.stride(), strict=True)
        start, length = (
            int(view.storage_offset()) % modulus,
            sum((size - 1) * step for size, step in pairs if step % modulus),
        )
        return range(start, start + length + 1) if start + length < modulus else range(modulus)

    moduli = {math.prod(shape), *contiguous_strides(shape), *first.stride(), *second.stride()} - {0}
    reaches: Sequence[tuple[range, range]] = [(reach(first, each), reach(second, each)) for each in moduli]
    return not first.numel() or not second.numel() or any(a.stop <= b.start or b.stop <= a.start for a, b in reaches)


def _launch(call: Call, kernel: _Kernel, written: dict[int, Part], incoming: Args) -> Launch:
    grads = {}
    for number, piece in enumerate(kernel.pieces):
        gradient, expression = incoming[piece.output], f"incoming[{piece.output}]"
        if gradient.shape == piece.view.whole:
            part = Part.of(expression, gradient, piece.view.of(gradient.detach()))
        elif _can_view(gradient, piece.view.whole):
            part = Part.of(expression, gradient, piece.view.of(gradient.detach().view(piece.view.whole)))
        else:
            part = Part.of(f"{expression}.contiguous()", gradient.dtype, piece.view.if_contiguous())
        grads[f"out{piece.output}_{number}_grad" if piece.view.moves else f"out{piece.output}_grad"] = part
    outputs = {f"{call.name_of(source)}_grad": written[source] for source in kernel.formula.wanted}
    return launch_of(call, kernel.name, kernel.formula, kernel.shape, outputs, grads, kernel.in_rows)


def _can_view(tensor: Tensor, shape: Shape) -> bool:
    try:
        tensor.detach().view(shape)
    except RuntimeError:
        return False
    return True
