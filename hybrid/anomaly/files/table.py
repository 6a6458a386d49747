"""A CSV file as rows of untouched text, each with its line number."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hybrid.anomaly.files.cells import is_number, tidy
from hybrid.anomaly.files.header import find_header
from hybrid.anomaly.files.options import Reading

MOST_COLUMNS = 16_384
_SAMPLE_ROWS = 400
_SAMPLE_CHARACTERS = 1 << 21
_DELIMITERS = "\t;|,"  # a tie goes to the first: commas also turn up in numbers
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"\x89PNG", b"%PDF")


@dataclass
class Table:
    path: Path
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)  # each as wide as the header
    lines: list[int] = field(default_factory=list)
    delimiter: str = ","
    byte_order_mark: bool = False
    unfinished: bool = False  # the last line was left for a later run
    notes: list[str] = field(default_factory=list)

    def column(self, index: int) -> list[str]:
        return [tidy(row[index]) for row in self.rows]

    def note(self, message: str) -> None:
        self.notes.append(f"{self.path}: {message}")

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}: {message}")


def read_table(path: Path, reading: Reading, growing: bool = False) -> Table:
    """If the file is `growing`, a last line without a line end may be half-written, and is left out."""
    table = Table(path)
    text = _decode(table, reading.encoding, growing)
    if not text.strip():
        raise table.error("the file is empty; it needs a column of numbers")
    if growing:
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        text, table.unfinished = text[:end], bool(text[end:].strip())
    declared = re.match(r'"?sep=(.)"?[\r\n]', text)
    table.delimiter = reading.delimiter or (declared[1] if declared else _find_delimiter(text[:_SAMPLE_CHARACTERS]))
    records = list(_records(table, text, growing))[bool(declared) :]
    if table.unfinished:
        table.note("the last line has no end and may be half-written; it is scored once a line end follows")
    if not records:
        raise table.error("the file has no complete row; it needs a column of numbers")
    _fill(table, records, reading.header_line)
    return table


def _decode(table: Table, encoding: str | None, growing: bool) -> str:
    data = table.path.read_bytes()
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    table.byte_order_mark = marked is not None
    if data.startswith(_NOT_TEXT) or (not marked and not encoding and data[:4096].count(0) > len(data[:4096]) // 8):
        raise table.error("this is not CSV text; unpack it, export it as CSV, or give --encoding")
    told = marked or encoding
    for name in [told] if told else ["utf-8", "cp1252"]:
        try:
            text = codecs.getincrementaldecoder(name)().decode(data, final=not growing)
        except UnicodeError:
            continue
        if name == "cp1252" and not told:
            table.note("not UTF-8, so read as Windows-1252; if its text comes out wrong, give --encoding")
        return text
    raise table.error(f"this is not {told or 'UTF-8'} text; save it as UTF-8, or give the right --encoding")


def _find_delimiter(sample: str) -> str:
    def rows_with(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            return list(itertools.islice((row for row in reader if "".join(row).strip()), _SAMPLE_ROWS))
        except csv.Error:
            return []

    def regularity(delimiter: str) -> int:
        widths = Counter(map(len, split[delimiter]))
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        return count if width > 1 else 0

    split = {delimiter: rows_with(delimiter) for delimiter in _DELIMITERS}
    best = max(_DELIMITERS, key=regularity)
    if regularity(best) and best != ",":
        return best
    # One name over rows such as 12,5 is one column with decimal commas.
    rows = split[","]
    names = list(itertools.takewhile(lambda row: not is_number(tidy(row[0])), rows))
    body = rows[len(names) :]
    fractions = [row[1:] for row in body if len(row) > 1]
    one_name = bool(names) and len(names[-1]) == 1
    return ";" if one_name and fractions and all(",".join(rest).isdigit() for rest in fractions) else ","


def _records(table: Table, text: str, growing: bool) -> Iterator[tuple[int, list[str]]]:
    # Spaces before a cell belong to it, unless they would hide its opening quote.
    spaced = re.search(
        f'{re.escape(table.delimiter)} +"[^"{re.escape(table.delimiter)}\r\n]', text[:_SAMPLE_CHARACTERS]
    )
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=table.delimiter,
        skipinitialspace=bool(spaced) or table.delimiter == " ",
        strict=True,
    )
    line = 1
    try:
        for row in reader:
            blank = not "".join(row).strip() and row != [""]  # "" alone is how one column spells a missing value
            if not blank and not (len(row) == 1 and row[0].startswith("```")):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if growing and "end of data" in str(error) and reader.line_num - line < 10:
            table.unfinished = True
            return
        raise table.error(f"line {line} has a stray quote or an overlong cell ({error}); correct that line") from None


def _fill(table: Table, records: list[tuple[int, list[str]]], header_line: int | None) -> None:
    if header_line is None:
        header, first = find_header([row for _, row in records[:_SAMPLE_ROWS]])
    elif header_line == 0:
        header, first = None, 0
    else:
        header = next((place for place, (line, _) in enumerate(records) if line == header_line), None)
        if header is None:
            raise table.error(f"no row starts on line {header_line}; correct --header-line")
        first = header + 1
    if header is None:
        width = max(len(row) for _, row in records[first : first + _SAMPLE_ROWS])
        table.header = [f"column{number + 1}" for number in range(width)]
        table.note("found no header, so the columns are column1, column2, ...; if it has one, give --header-line")
    else:
        table.header = records[header][1]
    if (top := first if header is None else header) and header_line is None:
        table.note(f"the table starts on line {records[top][0]}; if not, give --header-line")
    width = len(table.header)
    if width > MOST_COLUMNS:
        raise table.error(f"{width:,} columns are over the limit of {MOST_COLUMNS:,}; split the file")
    padding = 0
    for line, row in itertools.islice(records, first, None):
        if len(row) > width and "".join(row[width:]).strip():
            raise table.error(
                f"line {line} has {len(row)} cells, but the header has {width}; quote cells that contain "
                f"{table.delimiter!r}, or give --delimiter or --header-line"
            )
        padding += max(0, width - len(row))
        if padding > 16 * len(records) + 1_000_000:  # or memory would grow faster than the file
            raise table.error(f"most rows have far fewer cells than the header's {width}; give --header-line")
        table.rows.append(row if len(row) == width else (row + [""] * width)[:width])
        table.lines.append(line)
