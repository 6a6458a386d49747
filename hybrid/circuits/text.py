"""A circuit file as numbered lines, and the error that points at one."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hybrid.weights.arguments import MAX_COUNT

MAX_BYTES = 2**28
MAX_LINE_BYTES = 2**25  # a line's words take up to 16 times its size
MAX_EXPANSION = 200  # of gzip data, beyond the size of one line; formulas shrink about 4 times

_COMMENT = ord("c")
_DIRECTIVES = (b"p", b"t", b"ind", b"weights", b"denom")
_MULTIPLIER = re.compile(rb"must\s+multiply\s+by", re.IGNORECASE)

Line = tuple[int, list[bytes]]  # its number from 1, and its words


class CircuitError(ValueError):
    """A file is malformed, or a circuit is too large or would be miscounted."""


class Refusal(Exception):
    """The cause of a CircuitError, from code that does not know the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.cause = cause


def _read_bounded(stream: IO[bytes] | gzip.GzipFile, limit: int, refusal: str) -> bytes:
    data = bytearray()
    while piece := stream.read(2**20):
        data += piece
        if len(data) > limit:
            raise CircuitError(refusal)
    return bytes(data)


def read_text(path: Path) -> bytes:
    with path.open("rb") as file:
        return text_of(file, path)


def text_of(file: IO[bytes], path: Path) -> bytes:
    refusal = f"{path}: the text is over the limit of {MAX_BYTES} bytes"
    data = _read_bounded(file, MAX_BYTES, refusal)
    if data.startswith(b"\x1f\x8b"):
        if (limit := max(MAX_LINE_BYTES, MAX_EXPANSION * len(data))) < MAX_BYTES:
            refusal = (
                f"{path}: the gzip data grows over {MAX_EXPANSION} times, which is the limit: unzip it if it is sound"
            )
        try:
            data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), min(limit, MAX_BYTES), refusal)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise CircuitError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def content_lines(text: bytes, comments: list[Line] | None = None) -> Iterator[Line]:
    """The lines that are neither blank nor comments. Comments that may change the count join `comments`."""
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace("\N{NO-BREAK SPACE}".encode(), b" ")
    for number, line in enumerate(io.BytesIO(text), 1):
        if len(line) > MAX_LINE_BYTES:
            raise Refusal(number, f"the line is over the limit of {MAX_LINE_BYTES} bytes")
        words = line.split()
        if not words:
            continue
        if words[0][0] != _COMMENT:
            if line.find(b"_") >= 0:  # int() would read 1_0 as 10
                raise unexpected(number, words, "plain integers")
            yield number, words
        elif comments is not None and (
            (words[0] == b"c" and len(words) > 2 and words[1] in _DIRECTIVES) or _MULTIPLIER.search(line)
        ):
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
