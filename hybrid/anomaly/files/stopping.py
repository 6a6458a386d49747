"""Lets Ctrl-C and SIGTERM stop a pipe only between its rows, where the state can be saved."""

import contextlib
import io
import signal
from collections.abc import Iterator
from typing import Any, Self

_CHUNK_BYTES = 1 << 18


class Stopped(BaseException):
    """A signal came."""


class StoppableInput(contextlib.ExitStack):
    def __init__(self, stream: io.BufferedIOBase) -> None:
        super().__init__()
        self._stream, self._waiting = stream, False
        self.signal: int | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return self

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.signal:
            raise KeyboardInterrupt  # the user will not wait
        self.signal = number
        if self._waiting:
            raise Stopped

    def chunks(self) -> Iterator[bytes]:
        """Whatever has arrived, without waiting for more."""
        while True:
            try:
                self._waiting = True
                if self.signal:
                    raise Stopped
                chunk = self._stream.read1(_CHUNK_BYTES)
            finally:
                self._waiting = False
            if not chunk:
                return
            yield chunk
