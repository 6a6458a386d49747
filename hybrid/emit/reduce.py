"""sum and amax over any dims. A long reduction is split over blocks, and the parts are reduced in the same way."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.emit import loading
from hybrid.emit.bindings import VECTOR_BYTES
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import THREADS, coordinates, is_aligned, offset
from hybrid.emit.teams import WARP, pairwise
from hybrid.emit.values import Value
from hybrid.runtime.strides import (
    Operand,
    accumulator,
    allocator,
    ceil_div,
    ceil_power_of_2,
    contiguous_strides,
    fastest_first,
    fits_32_bits,
    walk,
)

MOST_STEPS = 16  # of one thread: a longer chain of additions would lose accuracy

REDUCERS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "amax": (-math.inf, Value.maximum),
}


class _Form(NamedTuple):
    reducer: str
    source: torch.dtype
    target: torch.dtype
    kept_dims: int
    reduced_dims: int
    team: int  # threads that share an output
    team_is_adjacent: bool  # otherwise neighbouring threads take neighbouring outputs
    lanes: int  # elements in one load
    offsets: torch.dtype


def plan(reducer: str, x: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Callable[..., Tensor]:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    allocate, launch = allocator(x.device, shape, dtype), _plan_passes(reducer, Operand.of(x), x.shape, dims, dtype, x)

    def run(x: Tensor, *options: object) -> Tensor:
        launch(out := allocate(), x)
        return out

    return run


def _plan_passes(
    reducer: str, source: Operand, shape: Sequence[int], dims: Sequence[int], dtype: torch.dtype, like: Tensor
) -> Callable[[Tensor, Tensor], None]:
    others = [dim for dim in range(len(shape)) if dim not in dims]
    target_strides = contiguous_strides([1 if dim in dims else size for dim, size in enumerate(shape)])
    kept = walk(shape, [source.strides, target_strides], fastest_first(source.strides, others))
    reduced = walk(shape, [source.strides], fastest_first(source.strides, dims))
    (step, *slower), kept_steps = reduced.strides[0], kept.strides[0]

    lanes = VECTOR_BYTES // source.dtype.itemsize
    if step != 1 or not is_aligned(source) or any(each % lanes for each in (reduced.sizes[0], *slower, *kept_steps)):
        lanes = 1
    loads = reduced.length // lanes
    is_adjacent = kept.length == 1 or (step or math.inf) < (kept_steps[0] or math.inf)
    room = THREADS if is_adjacent else THREADS // min(WARP, ceil_power_of_2(kept.length))
    team = min(room, ceil_power_of_2(ceil_div(loads, 4)))
    parts, groups = max(1, ceil_div(loads, team * MOST_STEPS)), ceil_div(kept.length, THREADS // team)

    target = dtype if parts == 1 else accumulator(source.dtype, dtype)
    index = torch.uint32 if fits_32_bits([max(size, 1) for size in shape], [source.strides]) else torch.uint64
    form = _Form(reducer, source.dtype, target, len(kept.sizes), len(reduced.sizes), team, is_adjacent, lanes, index)
    sizes = [kept.length, loads, groups, *kept.sizes[:-1], *reduced.sizes[:-1]]
    sizes += [*kept_steps, *kept.strides[1], *reduced.strides[0]]
    launch = loading.prepare(_describe, form, like, parts * groups, "tt", sizes)
    if parts == 1:
        return launch
    partial_shape = parts, kept.length
    allocate = allocator(like.device, partial_shape, target)
    finish = _plan_passes(reducer, Operand.new(target, partial_shape), partial_shape, [0], dtype, like)

    def in_two_passes(out: Tensor, x: Tensor) -> None:
        launch(partials := allocate(), x)
        finish(out, partials)

    return in_two_passes


def _describe(form: _Form) -> Descriptor:
    kernel, wide = Descriptor(f"reduce_{form.reducer}"), accumulator(form.source, form.target)
    identity, combine = REDUCERS[form.reducer]
    out, x = kernel.binding("out", form.target), kernel.binding("x", form.source, read_only=True)
    outputs, loads, groups = (kernel.scalar(name, form.offsets) for name in ("outputs", "loads", "groups"))
    counts = {"kept_size": form.kept_dims - 1, "reduced_size": form.reduced_dims - 1}
    counts |= {"kept_stride": form.kept_dims, "out_stride": form.kept_dims, "reduced_stride": form.reduced_dims}
    kept_sizes, reduced_sizes, kept_strides, out_strides, reduced_strides = (
        [kernel.scalar(f"{name}{dim}", form.offsets) for dim in range(count)] for name, count in counts.items()
    )

    thread, teams = kernel.thread_index.to(form.offsets), THREADS // form.team
    group, part = coordinates(kernel.block_index.to(form.offsets), [groups])
    if form.team_is_adjacent:
        member, team, spacing = thread % form.team, thread // form.team, 1
    else:
        member, team, spacing = thread // teams, thread % teams, teams
    output = group.fma(teams, team)
    place, exists = coordinates(output, kept_sizes), output < outputs

    kernel.comment("each thread reduces its share of the part")
    totals, start = [kernel.variable(identity, wide) for _ in range(form.lanes)], offset(place, kept_strides)
    first = part * (form.team * MOST_STEPS)
    end = exists.select((first + form.team * MOST_STEPS).minimum(loads), 0)
    with kernel.loop(first + member, end, form.team) as load:
        at = start + offset(coordinates(load * form.lanes, reduced_sizes), reduced_strides)
        for total, value in zip(totals, x.load(at, form.lanes), strict=True):
            total.set(combine(total, value.to(wide)))
    result = pairwise(combine, totals)

    kernel.comment("the team's lanes of one warp meet by shuffles, and its warps in shared memory")
    distance = spacing
    while distance < min(WARP, spacing * form.team):
        result, distance = combine(result, kernel.shuffle(result, "xor", distance)), 2 * distance
    warps = spacing * form.team // distance
    if warps > 1:
        meeting = kernel.shared("meeting", wide, THREADS)
        meeting[thread] = result
        kernel.barrier()
    with kernel.when(exists & (member == 0)):
        if warps > 1:
            result = pairwise(combine, [meeting[thread + warp * distance] for warp in range(warps)])
        out[part.fma(outputs, offset(place, out_strides))] = result.for_storing(form.target)
    return kernel
