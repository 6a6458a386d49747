"""How a formula on rows is laid over teams and blocks, and the launch of its kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.emit import loading, partials
from hybrid.emit.bindings import VECTOR_BYTES
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import is_aligned
from hybrid.emit.row_kernel import TILE, Array, Form, Formula, describe
from hybrid.emit.teams import WARP, Span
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
HELD = 16  # elements of a row that a thread holds, unless the row needs more
HELD_BY_A_WARP = 5  # vectors a thread, if a warp then takes the whole row and needs no barrier
FEW_ARRAYS = 7  # more would not fit that warp's registers
WIDEST = 32 * MOST_THREADS  # of a row that is reduced
AHEAD_BYTES = 4 << 20  # a team with one row asks for the row that far on to be brought into L2
MOST_ROWS = 256  # that a team adds up: a longer chain of additions would lose accuracy
SHORT_RUN = 8  # rows of a team that loops without adding up: longer runs leave the GPU unevenly loaded


class Field(NamedTuple):
    """An operand, with a stride for each of the kernel's dimensions. `shape` is its own, padded with ones."""

    operand: Operand
    shape: tuple[int, ...]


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
