"""A CSV file with a row of evidence for each case, read as it comes."""

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

MOST_LINE_CHARACTERS = 2**24
DELIMITERS = ",;\t|"

_BRACKETS = re.compile(r"'[^']*'|[][()]")


class Case(NamedTuple):
    line: int
    cells: list[str]


def _depth(text: str) -> int:
    """How many brackets it leaves open."""
    return sum((token in "([") - (token in ")]") for token in _BRACKETS.findall(text))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    return _rejoined(text.split(separator), separator)


def _rejoined(pieces: list[str], separator: str) -> list[str]:
    """link(a,b) is one name, with or without quotes."""
    whole: list[list[str]] = []
    depth = 0
    for piece in pieces:
        whole[-1].append(piece) if depth > 0 else whole.append([piece])
        depth = max(depth, 0) + _depth(piece)
    return [separator.join(parts).strip() for parts in whole]


class Cases:
    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None) -> None:
        self.name, self._line = name, 0
        lines = self._lines(stream, encoding)
        first = next((line for line in lines if line.strip(DELIMITERS + " \r\n")), None)
        if first is None:
            raise ValueError(f"{name}: the file is empty, but its first line must name the evidence")
        if told := re.fullmatch(r"sep=(.)\s*", first):  # Excel's
            delimiter, first = told[1], next(lines, "\n")
        else:
            delimiter = max(
                DELIMITERS, key=lambda each: len(_rejoined(next(csv.reader([first], delimiter=each)), each))
            )
        self._rows = self._read(itertools.chain([first], lines), delimiter)
        self.header = _rejoined(next(self._rows), delimiter)
        while self.header and not self.header[-1]:
            self.header.pop()

    def __iter__(self) -> Iterator[Case]:
        """Blank lines are no cases. A row of empty cells is one, in which nothing is known."""
        blank_lines: list[int] = []
        for cells in self._rows:
            if cells and (len(cells) > 1 or cells[0].strip() or len(self.header) == 1):
                yield from (Case(line, [""]) for line in blank_lines)
                blank_lines.clear()
                yield Case(self._line, cells)
            elif len(self.header) == 1:  # but here it is an empty cell, unless it only ends the file
                blank_lines.append(self._line)

    def _lines(self, stream: io.BufferedReader, encoding: str | None) -> Iterator[str]:
        try:
            data = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
            is_wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(data, "utf-16" if is_wide else encoding or "utf-8-sig", newline="")
            while line := text.readline(MOST_LINE_CHARACTERS):
                self._line += 1
                if len(line) == MOST_LINE_CHARACTERS or "\0" in line:
                    raise ValueError(f"{self.name}, line {self._line}: this is not a line of CSV text")
                yield line
        except (UnicodeError, LookupError):
            raise ValueError(f"{self.name}: this is not {encoding or 'UTF-8'} text; give its --encoding") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name}: the gzip data is damaged or cut short ({error})") from None

    def _read(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        try:
            yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        except csv.Error as error:
            raise ValueError(f"{self.name}, line {self._line}: {error}") from None
