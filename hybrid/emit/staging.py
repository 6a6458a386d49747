"""Rows on their way from global memory to a team that goes through many.

Each thread copies its own vectors to its own place in shared memory, so no barrier is needed, and the copies take no
registers while they are in flight.
"""

from collections.abc import Sequence

from hybrid.emit.bindings import Beyond, Binding
from hybrid.emit.teams import Row, Team
from hybrid.emit.values import Step, Value


class Stages:
    """A ring of `depth` rows of each source, which is given with its span."""

    def __init__(self, team: Team, threads: int, depth: int, sources: Sequence[tuple[Binding, int]]) -> None:
        self._team, self._threads, self._depth, self._sources = team, threads, depth, sources
        kernel = team.kernel
        self._rings = [
            kernel.shared(f"{source.name}_ring", source.dtype, depth * threads * team.count(span))
            for source, span in sources
        ]
        self._turn = kernel.variable(0, kernel.thread_index.dtype)

    def _places(self, span: int) -> list[Beyond]:
        team, chunks = self._team, len(self._team.chunks[span])
        first = self._turn.fma(chunks * self._threads, team.kernel.thread_index)
        return [Beyond(first * team.lanes, chunk * self._threads * team.lanes) for chunk in range(chunks)]

    def request(self, starts: Sequence[Value]) -> None:
        """Asks for a row of each source, in the place of the oldest."""
        team = self._team
        for ring, (source, span), start in zip(self._rings, self._sources, starts, strict=True):
            for place, column in zip(self._places(span), team.read_columns(span), strict=True):
                ring.copy_later(place, source, column.after(start), team.lanes)
        team.kernel.add(Step("close_copies", (), ()))
        self._turn.set((self._turn + 1) % self._depth)

    def oldest(self) -> list[Row]:
        """The ring must be full."""
        self._team.kernel.add(Step("await_copies", (), (), self._depth - 1))
        return [
            Row([value for place in self._places(span) for value in ring.load(place, self._team.lanes)], span)
            for ring, (_, span) in zip(self._rings, self._sources, strict=True)
        ]

    def drain(self) -> None:
        self._team.kernel.add(Step("await_copies", (), (), 0))
