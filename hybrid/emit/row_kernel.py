"""The kernel around a formula on rows, which may reduce them: a team of threads holds a row in its registers.

An output with fewer rows than the kernel is their sum. A team then goes through many rows, adds up its share, and
leaves that as a partial sum for partials.py. Nothing is atomic, so the bits repeat.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hybrid.emit.bindings import VECTOR_BYTES, Binding
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import coordinates, offset
from hybrid.emit.staging import Stages
from hybrid.emit.teams import WARP, Row, Span, Team
from hybrid.emit.values import Value, fused_sum

SMALL_BLOCK = 128  # of teams that fit a warp
TILE = 2048  # of a row that is not reduced, and so can be cut
# Beyond this many elements of repeated rows in a thread, too few warps fit to hide their loads. Each then takes
# several rows, and keeps two on their way.
MOST_REPEATED = 64
STAGED_BYTES = 32 << 10  # of a block's shared memory

# From the inputs' rows, the scalars and the team, to the outputs' rows.
Formula = Callable[[list[Row], list[Value], Team], Sequence[Row]]


class Array(NamedTuple):
    name: str
    dtype: torch.dtype
    span: int | None  # None for one value a row
    access: str  # along the row: "vector", "strided", or "index" for the offset itself
    role: str  # of an input "fresh" in each row or "repeated"; of an output "whole", "partial" or "accumulated"

    @property
    def is_streamed(self) -> bool:
        return self.role == "fresh" and self.access == "vector" and self.span is not None


class Form(NamedTuple):
    """All that the text depends on."""

    name: str
    formula: Formula
    outputs: tuple[Array, ...]
    inputs: tuple[Array, ...]
    scalars: tuple[tuple[str, torch.dtype], ...]
    spans: tuple[Span, ...]
    reduced: tuple[int | None, ...]  # the span of each of the formula's reductions
    lanes: int
    team: int
    inner_dims: int  # a block goes along these
    outer_dims: int
    offsets: torch.dtype

    @property
    def threads(self) -> int:
        return self.team if self.team > WARP else SMALL_BLOCK

    @property
    def accumulates(self) -> bool:
        return any(array.role == "accumulated" for array in self.outputs)

    @property
    def loops(self) -> bool:
        repeated = sum(self._held(array) for array in self.inputs if array.role == "repeated")
        return self.accumulates or (self.team == WARP and repeated > MOST_REPEATED)

    @property
    def stages(self) -> int:
        """How many rows are on their way to shared memory. With none, a later row is only brought into L2."""
        streamed = [array for array in self.inputs if array.is_streamed]
        if not self.loops or not streamed or any(self.lanes * each.dtype.itemsize % VECTOR_BYTES for each in streamed):
            return 0
        one_row = self.threads * sum(self._held(array) * array.dtype.itemsize for array in streamed)
        return min(1 if self.accumulates else 2, STAGED_BYTES // one_row)

    def _held(self, array: Array) -> int:
        return 0 if array.span is None else self.spans[array.span].chunks * self.lanes


class _Place(NamedTuple):
    """An array's parameters."""

    array: Array
    binding: Binding
    start: Value  # of an output with partial sums, the size of a slot
    along: Value
    inner: list[Value]
    outer: list[Value]


def describe(form: Form) -> Descriptor:
    kernel, arrays = Descriptor(form.name), form.outputs + form.inputs
    kernel.most_threads = form.threads
    bindings = [kernel.binding(array.name, array.dtype, read_only=array in form.inputs) for array in arrays]
    scalars = [kernel.scalar(*scalar) for scalar in form.scalars]

    def sizes(name: str, count: int) -> list[Value]:
        return [kernel.scalar(f"{name}{at}", form.offsets) for at in range(count)]

    rows, each, parts, used, tiles, ahead = (
        kernel.scalar(n, form.offsets) for n in ("rows", "each", "parts", "used", "tiles", "ahead")
    )
    widths = sizes("width", len(form.spans))
    inner_sizes, outer_sizes = sizes("inner_size", form.inner_dims - 1), sizes("outer_size", form.outer_dims - 1)
    places = []
    for array, binding in zip(arrays, bindings, strict=True):
        start, along = (kernel.scalar(f"{array.name}_{name}", form.offsets) for name in ("start", "along"))
        steps = sizes(f"{array.name}_inner", form.inner_dims), sizes(f"{array.name}_outer", form.outer_dims)
        places.append(_Place(array, binding, start, along, *steps))
    outputs, inputs = places[: len(form.outputs)], places[len(form.outputs) :]

    block, zero = kernel.block_index.to(form.offsets), kernel.constant(0, form.offsets)
    has_sums = any(array.role != "whole" for array in form.outputs)
    if has_sums or not form.reduced:
        tile, part, *outer = coordinates(block, [tiles, parts, *outer_sizes])
    else:
        tile, part, outer = zero, block, [zero]
    team = Team(kernel, form.team, form.lanes, form.spans, widths, form.reduced, tile * TILE)
    first, teams = part * each, form.threads // form.team
    end = (first + each).minimum(rows)

    def starts(these: list[_Place], row: Value, end: Value = end) -> list[Value]:
        inner = coordinates(row.minimum(end - 1), inner_sizes)  # a spare team repeats the last row
        found = []
        for place in these:
            base = place.start
            if place.array.role in ("partial", "accumulated"):
                slot = part.fma(used, team.number) if place.array.role == "accumulated" else zero
                base *= slot.fma(tiles, tile) if place.array.span is None else slot
            found.append(base + offset(inner, place.inner) + offset(outer, place.outer))
        return found

    totals = {
        at: [kernel.variable(0, array.dtype) for _ in range(team.count(array.span))]
        for at, array in enumerate(form.outputs)
        if array.role == "accumulated"
    }
    streamed = [place for place in inputs if place.array.is_streamed]
    sources = [(place.binding, place.array.span or 0) for place in streamed]
    if stages := Stages(team, form.threads, form.stages, sources) if form.stages else None:
        for stage in range(form.stages):
            stages.request(starts(streamed, first + team.number + stage * teams))
    with kernel.loop(first, end, teams) if form.loops else contextlib.nullcontext(first) as base:
        row = base + team.number
        staged = iter(stages.oldest() if stages else ())
        given = [
            next(staged) if stages and place.array.is_streamed else _load(team, place, start)
            for place, start in zip(inputs, starts(inputs, row), strict=True)
        ]
        kernel.comment("a later row is on its way while this one is computed")
        if stages:
            stages.request(starts(streamed, row + form.stages * teams))
        else:
            later = starts(streamed, row + ahead, end if form.loops else rows)
            for (binding, span), start in zip(sources, later, strict=True):
                for column in team.read_columns(span):
                    binding.prefetch(column.after(start))
        results = form.formula(given, scalars, team)
        with kernel.when(row < end):
            for at, (place, result, start) in enumerate(zip(outputs, results, starts(outputs, row), strict=True)):
                values = [value.for_storing(place.array.dtype) for value in result.values]
                values *= team.count(place.array.span) // len(values)
                for total, value in zip(totals.get(at, ()), values, strict=False):
                    total.set(fused_sum(total, value))
                if at not in totals:
                    _store(team, place, start, values)
        if form.loops:
            team.end_row()
    if stages:
        stages.drain()
    with kernel.when(team.number < used):
        for at, values in totals.items():  # type: ignore[assignment]
            _store(team, outputs[at], starts([outputs[at]], first)[0], values)
    return kernel


def _load(team: Team, place: _Place, start: Value) -> Row:
    array, binding = place.array, place.binding
    read = functools.partial(Value.to, dtype=array.dtype) if array.access == "index" else binding.__getitem__
    if array.span is None:
        return Row([read(start)], None)
    values: list[Value] = []
    for column in team.read_columns(array.span):
        if array.access == "vector":
            values += binding.load(column.after(start), team.lanes)
        else:
            lanes = range(column.elements, column.elements + team.lanes)
            values += [read(place.along.fma(column.base + lane, start)) for lane in lanes]
    return Row(values, array.span)


def _store(team: Team, place: _Place, start: Value, values: Sequence[Value]) -> None:
    array, binding, kernel = place.array, place.binding, team.kernel
    if array.span is None:
        with kernel.when(team.member == 0):
            binding[start] = values[0]
        return
    for chunk, (column, exists) in enumerate(team.chunks[array.span]):
        part = values[chunk * team.lanes : (chunk + 1) * team.lanes]
        with contextlib.nullcontext() if exists is None else kernel.when(exists):
            if array.access == "vector":
                binding.store(team.column(array.span, chunk).after(start), part)
            else:
                for lane, value in enumerate(part):
                    binding[place.along.fma(column + lane, start)] = value
