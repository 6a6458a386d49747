"""The processes that torchrun starts. Rank 0 runs the command; the others only answer its calls."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import distributed

from hybrid.runtime.messages import first_line, summary

_TIME_TO_JOIN = timedelta(minutes=5)
# Ranks wait while rank 0 reads and writes. One that dies closes its connections, which ends the wait at once.
_TIME_TO_ANSWER = timedelta(days=1)


class RankError(OSError):
    """A rank failed, or cannot be reached."""


class _Failure(NamedTuple):
    cause: str


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


class Ranks:
    """This process's place among them. Messages are host memory, so gloo carries them on any device."""

    def __init__(self) -> None:
        try:
            store, self.rank, self.size = next(distributed.rendezvous("env://", timeout=_TIME_TO_JOIN))
            # torchrun keeps its store when it restarts the ranks.
            store = distributed.PrefixStore(f"hybrid/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
            with _without_stdout():
                distributed.init_process_group(
                    "gloo", store=store, rank=self.rank, world_size=self.size, timeout=_TIME_TO_JOIN
                )
                self._group = distributed.new_group(timeout=_TIME_TO_ANSWER)
        except RuntimeError as error:
            raise RankError(f"torchrun's ranks could not all join: {first_line(error)}") from None
        self._kept = SimpleNamespace()
        self._others_listen = True

    def call(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """On rank 0: each rank's `function(kept, *its arguments)`, where `kept` holds what it keeps between calls."""
        each, others = iter(arguments), range(1, self.size)
        own, self._others_listen = next(each), False
        for rank in others:
            self._send((function, next(each)), rank)
        answers = [self._attempt(function, own), *map(self._receive, others)]
        self._others_listen = True
        for rank, answer in enumerate(answers):
            if isinstance(answer, _Failure):
                raise RankError(f"rank {rank}: {answer.cause}")
        return answers

    def serve(self) -> bool:
        """On the other ranks: answers until rank 0 has finished, and returns whether it succeeded."""
        try:
            while not isinstance(message := self._receive(0), bool):
                self._send(self._attempt(*message), 0)
            return message
        except (RankError, KeyboardInterrupt):  # rank 0 or torchrun says why
            return False
        finally:
            self._leave()

    def finish(self, succeeded: bool) -> None:
        """On rank 0, after its last word: torchrun kills all ranks as soon as one exits with a failure."""
        for rank in range(1, self.size) if self._others_listen else ():
            with contextlib.suppress(RankError):
                self._send(succeeded, rank)
        self._leave()

    def _leave(self) -> None:
        del self._group, self._kept
        distributed.destroy_process_group()

    def _attempt(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return function(self._kept, *arguments)
        except Exception as error:
            return _Failure(summary(error))

    def _send(self, message: Any, rank: int) -> None:
        with _reaching(rank):
            distributed.send_object_list([message], rank, self._group)

    def _receive(self, rank: int) -> Any:
        box = [None]
        with _reaching(rank):
            distributed.recv_object_list(box, rank, self._group)
        return box[0]


@contextlib.contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"lost rank {rank}, which may have been killed: {first_line(error)}") from None


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Some releases of gloo announce their connections there, ahead of our JSON."""
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
