"""The threads that share a row, and how they reduce it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hybrid.emit.bindings import Beyond
from hybrid.emit.descriptor import Descriptor
from hybrid.emit.values import Product, Value, fused_sum

WARP = 32

Combine = Callable[[Value, Value], Value]
COMBINE: dict[str, Combine] = {"sum": Value.__add__, "amax": Value.maximum, "amin": Value.minimum}


class Span(NamedTuple):
    """The rows of one width. A thread holds some neighbouring lanes of each chunk."""

    chunks: int
    whole_chunks: int  # in the others, some threads' lanes may lie past the end


class Row(NamedTuple):
    """A thread's part of a row. With no span, it is the row's one value, which all of the team hold."""

    values: list[Value]
    span: int | None


def pairwise(combine: Combine, values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:])) if half else values[0]


def _identity(how: str, dtype: torch.dtype) -> float:
    if how == "sum":
        return 0
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if how == "amax" else high


class Team:
    """Part of a warp, or a whole block."""

    def __init__(
        self,
        kernel: Descriptor,
        size: int,
        lanes: int,
        spans: Sequence[Span],
        widths: Sequence[Value],
        reduced: Sequence[int | None],
        first_column: Value,
    ) -> None:
        self.kernel, self.size, self.lanes, self.reduced = kernel, size, lanes, reduced
        thread = kernel.thread_index.to(first_column.dtype)
        self.member = thread if size > WARP else thread & size - 1
        self.number = kernel.constant(0, thread.dtype) if size > WARP else thread >> size.bit_length() - 1
        self.chunks: list[list[tuple[Value, Value | None]]] = []  # by span: each first column, and whether it exists
        for span, width in zip(spans, widths, strict=True):
            columns = [(self.member + chunk * size).fma(lanes, first_column) for chunk in range(span.chunks)]
            self.chunks.append(
                [(its, None if at < span.whole_chunks else its < width) for at, its in enumerate(columns)]
            )
        self._meetings = 0

    def count(self, span: int | None) -> int:
        return 1 if span is None else len(self.chunks[span]) * self.lanes

    def column(self, span: int, chunk: int) -> Beyond:
        return Beyond(self.chunks[span][0][0], chunk * self.size * self.lanes)

    def read_columns(self, span: int) -> list[Beyond]:
        """Past the end a thread reads the start again, so that no load needs a branch."""
        return [
            self.column(span, chunk) if exists is None else Beyond(exists.select(column, 0), 0)
            for chunk, (column, exists) in enumerate(self.chunks[span])
        ]

    def within_thread(self, how: str, row: Row) -> Value:
        if row.span is None:
            return row.values[0]
        parts = []
        for chunk, (_, exists) in enumerate(self.chunks[row.span]):
            values = row.values[chunk * self.lanes : (chunk + 1) * self.lanes]
            is_dot = how == "sum" and isinstance(values[0], Product)
            part = functools.reduce(fused_sum, values) if is_dot else pairwise(COMBINE[how], values)
            parts.append(part if exists is None else exists.select(part, _identity(how, part.dtype)))
        return pairwise(COMBINE[how], parts)

    def across_threads(self, how: str, value: Value) -> Value:
        """All get the same bits: a warp meets by shuffles, and the warps in shared memory."""
        kernel, warps = self.kernel, self.size // WARP
        for distance in (1, 2, 4, 8, 16)[: min(self.size, WARP).bit_length() - 1]:
            value = COMBINE[how](value, kernel.shuffle(value, "xor", distance))
        if warps < 2:
            return value
        self._meetings += 1
        meeting = kernel.shared("meeting", value.dtype, warps)
        with kernel.when(kernel.thread_index & WARP - 1 == 0):
            meeting[kernel.thread_index >> 5] = value
        kernel.barrier()
        return pairwise(COMBINE[how], [meeting[warp] for warp in range(warps)])

    def reduce(self, how: str, row: Row) -> Value:
        return row.values[0] if row.span is None else self.across_threads(how, self.within_thread(how, row))

    def end_row(self) -> None:
        """The next row must not overwrite a meeting that a thread is still reading. A second meeting sees to that."""
        if self._meetings == 1:
            self.kernel.barrier()
