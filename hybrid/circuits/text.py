"""A circuit file as numbered lines, and the error that points at one."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hybrid.weights.arguments import MAX_COUNT

MAX_BYTES = 2**28

_COMMENT = ord("c")
_DIRECTIVES = (b"p", b"t", b"ind", b"weights")

Line = tuple[int, list[bytes]]  # its number from 1, and its words


class CircuitError(ValueError):
    """A file is malformed, or a circuit is too large or would be miscounted."""


class Refusal(Exception):
    """The cause of a CircuitError, from code that does not know the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.cause = cause


def _read_bounded(path: Path, stream: IO[bytes] | gzip.GzipFile) -> bytes:
    data = bytearray()
    while piece := stream.read(2**20):
        data += piece
        if len(data) > MAX_BYTES:
            raise CircuitError(f"{path}: the text is over the limit of {MAX_BYTES} bytes")
    return bytes(data)


def read_text(path: Path) -> bytes:
    with path.open("rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            data = _read_bounded(path, gzip.GzipFile(fileobj=file) if zipped else file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise CircuitError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def content_lines(text: bytes, comments: list[Line] | None = None) -> Iterator[Line]:
    """The lines that are neither blank nor comments. Comments that may hold weights or a projection join `comments`."""
    for number, line in enumerate(io.BytesIO(text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")), 1):
        words = line.split()
        if not words:
            continue
        if words[0][0] != _COMMENT:
            if line.find(b"_") >= 0:  # int() would read 1_0 as 10
                raise unexpected(number, words, "plain integers")
            yield number, words
        elif comments is not None and words[0] == b"c" and len(words) > 2 and words[1] in _DIRECTIVES:
            comments.append((number, words))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns a Refusal into the CircuitError of this file."""
    try:
        yield
    except Refusal as refusal:
        raise CircuitError(f"{path}, {refusal}") from None


def unexpected(line: int, words: list[bytes], expected: str) -> Refusal:
    found = b" ".join(words[:40]).decode(errors="replace")
    return Refusal(line, f"expected {expected}, found {found if len(found) <= 60 else found[:60] + '...'!r}")


def integers(line: int, words: list[bytes], start: int = 1) -> list[int]:
    try:
        return list(map(int, words[start:]))
    except ValueError:
        raise unexpected(line, words, "integers") from None


def check_declared_variables(line: int, declared: int, num_vars: int | None) -> None:
    if not 0 <= declared <= MAX_COUNT:
        raise Refusal(line, f"the variable count must be from 0 to {MAX_COUNT}, not {declared}")
    if num_vars is not None and num_vars < declared:
        raise Refusal(line, f"the header declares {declared} variables, but num_vars is {num_vars}")
