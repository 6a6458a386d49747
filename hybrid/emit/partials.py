"""One kernel that adds up the partial sums of several outputs, in a fixed order."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hybrid.emit import loading
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.loading import coordinates, offset
from hybrid.emit.teams import pairwise
from hybrid.emit.values import Value
from hybrid.runtime.strides import INT32_LIMIT, Operand, Walk, accumulator, ceil_div, ceil_power_of_2, extent, walk

THREADS = 512
IN_FLIGHT = 4  # loads of one thread
LEAST_COLUMNS = 8  # a sector of float32
MANY_BLOCKS = 256


class Sum(NamedTuple):
    """`count` contiguous arrays of this shape, to be added up into `target`."""

    target: Operand
    shape: tuple[int, ...]
    count: int  # type: ignore[assignment]

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def wide(self) -> torch.dtype:
        return accumulator(self.target.dtype)

    @property
    def walk(self) -> Walk:
        return walk(self.shape, [self.target.strides], range(len(self.shape))[::-1])


class Form(NamedTuple):
    name: str
    targets: tuple[tuple[torch.dtype, int], ...]  # each one's dtype and dimensions
    offsets: torch.dtype


def form_of(name: str, sums: Sequence[Sum]) -> Form:
    reach = max(
        max(
            (each.count + IN_FLIGHT * THREADS) * each.length,
            each.target.offset + extent(each.shape, each.target.strides),
        )
        for each in sums
    )
    targets = tuple((each.target.dtype, len(each.walk.sizes)) for each in sums)
    return Form(f"{name}_sums", targets, torch.uint32 if reach < INT32_LIMIT else torch.uint64)


def _columns(each: Sum) -> int:
    """Of one block. Its other threads share the partial sums, as far as there are enough."""
    wanted = max(LEAST_COLUMNS, ceil_power_of_2(each.length // MANY_BLOCKS), THREADS // ceil_power_of_2(each.count))
    return min(THREADS, wanted, ceil_power_of_2(each.length))


def prepare(name: str, sums: Sequence[Sum], like: torch.Tensor) -> Callable[..., None]:
    """A launch that takes the targets, and then the partial sums."""
    firsts = [0, *itertools.accumulate(ceil_div(each.length, _columns(each)) for each in sums)]
    sizes: list[int] = []
    for each, (first, end) in zip(sums, itertools.pairwise(firsts), strict=True):
        sizes += [first, end, _columns(each), each.length, each.count, each.target.offset]
        sizes += [*each.walk.sizes[:-1], *each.walk.strides[0]]
    return loading.prepare(describe, form_of(name, sums), like, firsts[-1], "tt" * len(sums), sizes, THREADS)


def describe(form: Form) -> Descriptor:
    kernel = Descriptor(form.name)
    kernel.most_threads = THREADS
    targets = [kernel.binding(f"sum{at}", dtype) for at, (dtype, _) in enumerate(form.targets)]
    sources = [kernel.binding(f"{each.name}_parts", accumulator(each.dtype), read_only=True) for each in targets]
    meetings = {dtype: kernel.shared("meeting", dtype, THREADS) for dtype in dict.fromkeys(s.dtype for s in sources)}
    block, thread = kernel.block_index.to(form.offsets), kernel.thread_index.to(form.offsets)
    for target, source, (_, dims) in zip(targets, sources, form.targets, strict=True):
        names = ["first", "end", "columns", "length", "count", "start"]
        names += [*(f"size{dim}" for dim in range(dims - 1)), *(f"stride{dim}" for dim in range(dims))]
        first, end, columns, length, count, start, *walked = (
            kernel.scalar(f"{target.name}_{n}", form.offsets) for n in names
        )
        with kernel.when((block >= first) & (block < end)):
            column, member = coordinates(thread, [columns])
            index, members, meeting = (block - first).fma(columns, column), THREADS // columns, meetings[source.dtype]
            totals = [kernel.variable(0, source.dtype) for _ in range(IN_FLIGHT)]
            with kernel.loop(member, (index < length).select(count, 0), members * IN_FLIGHT) as part:
                for ahead, total in enumerate(totals):
                    at = members.fma(ahead, part)
                    total.set(total + (at < count).select(source[at.minimum(count - 1).fma(length, index)], 0))
            meeting[thread] = pairwise(Value.__add__, totals)
            half = kernel.variable(THREADS // 2, form.offsets)
            with kernel.loop(0, THREADS.bit_length() - 1), kernel.when(half >= columns):
                kernel.barrier()
                with kernel.when(thread < half):
                    meeting[thread] = meeting[thread] + meeting[thread + half]
                half.set(half >> 1)
            with kernel.when((member == 0) & (index < length)):
                place = coordinates(index, walked[: dims - 1])
                target[start + offset(place, walked[dims - 1 :])] = meeting[thread].for_storing(target.dtype)
    return kernel
