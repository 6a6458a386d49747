"""The kernel around a formula on rows, which may reduce them: a team of threads holds a row in its registers.

An output with fewer rows than the kernel is their sum. A team then goes through many rows, adds up its share, and
leaves that as a partial sum for partials.py. Nothing is atomic, so the bits repeat.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.emit import loading, partials
from hybrid.emit.bindings import VECTOR_BYTES, Binding
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import coordinates, is_aligned, offset
from hybrid.emit.staging import Stages
from hybrid.emit.teams import WARP, Row, Span, Team
from hybrid.emit.values import Value, fused_sum
from hybrid.runtime.strides import (
    INT32_LIMIT,
    Operand,
    accumulator,
    allocator,
    ceil_div,
    ceil_power_of_2,
    contiguous_strides,
    extent,
    fastest_first,
    round_up,
    walk,
)

MOST_LANES = 8
MOST_THREADS = 512  # which leaves each 128 registers
SMALL_BLOCK = 128  # of teams that fit a warp
HELD = 16  # elements of a row that a thread holds, unless the row needs more
HELD_BY_A_WARP = 5  # vectors a thread, if a warp then takes the whole row and needs no barrier
FEW_ARRAYS = 7  # more would not fit that warp's registers
WIDEST = 32 * MOST_THREADS  # of a row that is reduced
TILE = 2048  # of a row that is not, and so can be cut
AHEAD_BYTES = 4 << 20  # a team with one row asks for the row that far on to be brought into L2
MOST_ROWS = 256  # that a team adds up: a longer chain of additions would lose accuracy
# Beyond this many elements of repeated rows in a thread, too few warps fit to hide their loads. Each then takes a
# short run of rows, and keeps two on their way.
MOST_REPEATED, SHORT_RUN = 64, 8
STAGED_BYTES = 32 << 10  # of a block's shared memory

# From the inputs' rows, the scalars and the team, to the outputs' rows.
Formula = Callable[[list[Row], list[Value], Team], Sequence[Row]]


class Field(NamedTuple):
    """An operand, with a stride for each of the kernel's dimensions. `shape` is its own, padded with ones."""

    operand: Operand
    shape: tuple[int, ...]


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


class Job(NamedTuple):
    form: Form
    inner: int
    outer: int
    tiles: int
    row_bytes: int  # of the fresh inputs
    sums: dict[int, partials.Sum]  # by output: what to do with the partial sums of one slot
    sizes: list[int]  # the trailing parameters, after those that depend on the device

    @property
    def descriptors(self) -> list[Descriptor]:
        finishing = [partials.describe(partials.form_of(self.form.name, [*self.sums.values()]))] if self.sums else []
        return [describe(self.form), *finishing]

    def prepare(self, like: torch.Tensor) -> Callable[..., None]:
        """A launch that takes the outputs, the inputs and the scalars."""
        form, teams = self.form, self.form.threads // self.form.team
        each = teams  # rows for a block
        if form.loops and self.outer:
            parts = max(1, loading.resident_blocks(describe, form, like, form.threads) // (self.outer * self.tiles))
            each *= min(MOST_ROWS if form.accumulates else SHORT_RUN, max(1, ceil_div(self.inner, parts * teams)))
        parts, used = ceil_div(self.inner, each), min(teams, self.inner)
        kinds = "t" * (len(form.outputs) + len(form.inputs)) + "s" * len(form.scalars)
        ahead = teams if form.loops else min(self.inner, AHEAD_BYTES // max(1, self.row_bytes))
        sizes = [self.inner, each, parts, used, self.tiles, ahead, *self.sizes]
        launch = loading.prepare(describe, form, like, self.outer * parts * self.tiles, kinds, sizes, form.threads)
        if not self.sums:
            return launch

        def slots(array: Array) -> int:
            return (parts * used if array.role == "accumulated" else 1) * (self.tiles if array.span is None else 1)

        sums = {at: its._replace(count=its.count * slots(form.outputs[at])) for at, its in self.sums.items()}
        new = {at: allocator(like.device, [its.count * its.length], its.wide) for at, its in sums.items()}
        finish = partials.prepare(form.name, [*sums.values()], like)

        def run(*given: Any) -> None:
            args, targets = list(given), [given[at] for at in new]
            for at, allocate in new.items():
                args[at] = allocate()
            launch(*args)
            finish(*targets, *[args[at] for at in new])

        return run


def arrange(
    name: str,
    formula: Formula,
    leading: Sequence[int],
    outputs: Mapping[str, Field],
    inputs: Mapping[str, Field],
    scalars: Sequence[tuple[str, torch.dtype]],
    reduced: Sequence[int],
) -> Job:
    """`leading` is the shape without the rows' own dimension, and `reduced` the width of each reduction."""
    fields, dims = [*outputs.values(), *inputs.values()], range(len(leading))
    widths = sorted({*(field.shape[-1] for field in fields), *reduced} - {1})
    narrowest = min((field.operand.dtype.itemsize for field in fields if field.shape[-1] != 1), default=VECTOR_BYTES)
    lanes = math.gcd(MOST_LANES, VECTOR_BYTES // narrowest, *widths)
    widest = max(widths, default=1)
    tiles = 1 if reduced else ceil_div(widest, TILE)
    one_warp = bool(reduced) and len(fields) <= FEW_ARRAYS and widest <= WARP * lanes * HELD_BY_A_WARP
    team = _team_size(widest if tiles == 1 else TILE, lanes, one_warp)
    step = team * lanes
    spans = [
        Span(ceil_div(width, step), width // step)
        if tiles == 1
        else Span(ceil_div(TILE, step), 0 if width % TILE else ceil_div(TILE, step))
        for width in widths
    ]

    summed = [{dim for dim in dims if field.shape[dim] != leading[dim]} for field in outputs.values()]
    inner_dims = _inner_dims([its for its, field in zip(summed, fields, strict=False) if its], dims)
    sums, roles = {}, []
    for at, (field, over) in enumerate(zip(outputs.values(), summed, strict=True)):
        accumulated = bool(over) and over >= inner_dims
        is_partial = bool(over) or (field.shape[-1] == 1 and tiles > 1)
        roles.append("accumulated" if accumulated else "partial" if is_partial else "whole")
        if is_partial:
            fields[at], sums[at] = _in_parts(field, leading, over - inner_dims if accumulated else over)

    strides = [field.operand.strides for field in fields]
    order = fastest_first(max(strides, key=lambda its: sum(map(bool, its))), dims)
    inner, outer = (
        walk(leading, strides, [d for d in order if (d in inner_dims) == is_inner]) for is_inner in (True, False)
    )
    roles += ["fresh" if all(steps) else "repeated" for steps in inner.strides[len(outputs) :]]

    def array(name: str, field: Field, role: str) -> Array:
        operand, width = field.operand, field.shape[-1]
        *steps, along = operand.strides
        steps = [each for each, size in zip(steps, leading, strict=True) if size > 1]
        is_vector = along == 1 and is_aligned(operand, lanes) and not any(each % lanes for each in steps)
        access = "index" if operand.is_index else "vector" if is_vector else "strided"
        return Array(name, operand.dtype, None if width == 1 else widths.index(width), access, role)

    arrays = [array(*each) for each in zip([*outputs, *inputs], fields, roles, strict=True)]
    reach = max(f.operand.offset + extent([*leading, f.shape[-1]], f.operand.strides) for f in fields)
    most = max(reach, 2 * math.prod(leading) * (widest + tiles))  # partial sums never take more
    form = Form(
        *(name, formula, tuple(arrays[: len(outputs)]), tuple(arrays[len(outputs) :]), tuple(scalars), tuple(spans)),
        reduced=tuple(None if width == 1 else widths.index(width) for width in reduced),
        lanes=lanes,
        team=team,
        inner_dims=len(inner.sizes),
        outer_dims=len(outer.sizes),
        offsets=torch.uint32 if most < INT32_LIMIT else torch.uint64,
    )
    sizes = [*widths, *inner.sizes[:-1], *outer.sizes[:-1]]
    for at, field in enumerate(fields):
        start = sums[at].count * sums[at].length if at in sums else field.operand.offset
        sizes += [start, field.operand.strides[-1], *inner.strides[at], *outer.strides[at]]
    fresh = [field for field, role in zip(fields, roles, strict=True) if role == "fresh"]
    row_bytes = sum(field.shape[-1] * field.operand.dtype.itemsize for field in fresh)
    return Job(form, inner.length, outer.length, tiles, row_bytes, sums, sizes)


def _team_size(width: int, lanes: int, one_warp: bool) -> int:
    """Part of a warp for a short row. For a long one, the warps that leave the fewest lanes idle."""
    if width <= WARP * MOST_LANES:
        return ceil_power_of_2(ceil_div(width, MOST_LANES))
    if one_warp:
        return WARP
    fewest = min(MOST_THREADS, round_up(ceil_div(width, HELD), WARP))
    sizes = range(fewest, min(MOST_THREADS, 2 * fewest) + 1, WARP)
    return min(sizes, key=lambda size: round_up(width, size * lanes))


def _inner_dims(summed: list[set[int]], dims: range) -> set[int]:
    """Those that all sums go over, or else those of the first."""
    return (set.intersection(*summed) or summed[0]) if summed else set(dims)


def _in_parts(field: Field, leading: Sequence[int], spread: set[int]) -> tuple[Field, partials.Sum]:
    """One slot of an output's partial sums: a contiguous copy of it for each place in the `spread` dimensions."""
    counts = [size if dim in spread else 1 for dim, size in enumerate(leading)]
    length, own, apart = math.prod(field.shape), contiguous_strides(field.shape), contiguous_strides(counts)
    strides = [
        apart[dim] * length if dim in spread else own[dim] * (field.shape[dim] > 1) for dim in range(len(counts))
    ]
    wide = accumulator(field.operand.dtype)
    target = partials.Sum(field.operand, field.shape, math.prod(counts))
    return Field(Operand(wide, (*strides, 1)), field.shape), target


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
