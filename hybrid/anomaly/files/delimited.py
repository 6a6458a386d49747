"""CSV text as records. Arrow parses it; this finds its dialect, and keeps the line numbers and uneven rows."""

import csv
import io
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from hybrid.anomaly.files.arrays import as_numpy
from hybrid.anomaly.files.cells import is_number, tidy
from hybrid.anomaly.files.limits import MOST_LINE_BYTES, check_width
from hybrid.anomaly.files.records import Records, Reject, chained_rows, rows_of

SAMPLE_ROWS = 400
_SAMPLE_BYTES = 1 << 21
_DELIMITERS = "\t;|,"  # a tie goes to the first: commas also turn up in numbers
_STAND_IN = "\x1f"  # for a delimiter of several bytes, which Arrow does not take
_OPEN_LINES = 10  # a quote that is open for longer at the end of growing text is a stray one
_QUOTED = rb'"(?:[^"]++|"")*+"'


class Dialect(NamedTuple):
    delimiter: str
    declared: bool = False  # by a first line such as sep=;


def find_dialect(text: bytes, delimiter: str | None) -> Dialect:
    sample = _sample(text)
    declared = re.match(r'"?sep=(.)"?[\r\n]', sample)
    return Dialect(delimiter or (declared[1] if declared else _find_delimiter(sample)), bool(declared))


def _sample(text: bytes) -> str:
    return text[:_SAMPLE_BYTES].decode(errors="ignore")


def _sample_rows(sample: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(itertools.islice((row for row in reader if "".join(row).strip()), SAMPLE_ROWS))
    except csv.Error:
        return []


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """How many of the rows have it, and the width."""
    return max(((count, width) for width, count in Counter(map(len, rows)).items()), default=(0, 1))


def _find_delimiter(sample: str) -> str:
    def regularity(delimiter: str) -> int:
        count, width = _usual_width(split[delimiter])
        return count if width > 1 else 0

    split = {delimiter: _sample_rows(sample, delimiter) for delimiter in _DELIMITERS}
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


def count_lines(text: bytes, start: int = 0, stop: int | None = None) -> int:
    return text.count(b"\n", start, stop) + text.count(b"\r", start, stop) - text.count(b"\r\n", start, stop)


def read_records(
    text: bytes, delimiter: str, reject: Reject, first_line: int = 1, growing: bool = False
) -> tuple[Records, int]:
    """The rows that are not blank, and how many last lines of `growing` text wait for a quote to close."""
    mark = delimiter if delimiter.isascii() else _STAND_IN
    text = text.replace(delimiter.encode(), mark.encode()) if mark != delimiter else text
    text, waiting = _without_stray_quotes(_without_padding(text, mark), mark, reject, first_line, growing)
    rows = _parse_uneven(text, mark)
    if mark != delimiter:
        rows = pa.ListArray.from_arrays(rows.offsets, pc.replace_substring(rows.values, mark, delimiter))
    lines = np.arange(len(rows), dtype=np.int32)
    if b'"' in text and count_lines(text) - text.endswith((b"\r", b"\n")) >= len(rows):  # some cells span lines
        spans = as_numpy(pc.count_substring_regex(pc.binary_join(rows, " "), r"\r\n?|\n"))
        lines += np.cumsum(spans, dtype=np.int32) - spans
    return Records(rows, lines + first_line).where(~_are_blank(rows, lines, text)), waiting


def _without_padding(text: bytes, delimiter: str) -> bytes:
    """Spaces before a cell belong to it, unless they would hide its opening quote."""
    mark = f"\\x{ord(delimiter):02x}"
    if delimiter != " " and not re.search(f'{mark} +"[^"{mark}\r\n]'.encode(), text[:_SAMPLE_BYTES]):
        return text
    cell_start = f'([{mark}\r\n]) *("(?:[^"]|"")*")?'
    return pc.replace_substring_regex(pa.scalar(b"\n" + text), cell_start, r"\1\2").as_py()[1:]


def _without_stray_quotes(
    text: bytes, delimiter: str, reject: Reject, first_line: int, growing: bool
) -> tuple[bytes, int]:
    """Arrow would let an open quote swallow the rows below it."""
    within = rb"[^\x%02x\r\n]" % ord(delimiter)
    sound = re.compile(rb'(?:[^"]++|(?<!%b)%b(?!%b)|(?<=%b)")*+' % (within, _QUOTED, within, within))
    parts, start, line = [], 0, first_line
    while b'"' in text and (found := sound.match(text, start)) and (stray := found.end()) < len(text):
        row = re.compile(rb'(?:(?:[^"\r\n]++|(?<!%b)%b|")*+[\r\n])*+' % (within, _QUOTED)).match(text, start, stray)
        row_start = row.end() if row else start
        parts.append(text[start:row_start])
        line += count_lines(text, start, row_start)
        unclosed = not re.compile(_QUOTED).match(text, stray)
        if growing and unclosed and (waiting := count_lines(text, row_start)) <= _OPEN_LINES:
            return b"".join(parts), waiting
        reject(f"line {line} has a stray quote; correct that line")
        line_end = re.compile(rb"[\r\n]|\Z").search(text, stray)
        start = line_end.start() if line_end else len(text)
        parts.append(b" " + b"\n " * (skipped := count_lines(text, row_start, start)))  # keeps the line numbers
        line += skipped
    return b"".join([*parts, text[start:]]), 0


def _options(delimiter: str, width: int, on_uneven: Callable[[Any], str] | None = None) -> tuple[Any, Any, Any]:
    names = [str(number) for number in range(width)]
    return (
        # With threads, it would not know the numbers of uneven rows.
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=MOST_LINE_BYTES),
        arrow_csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_uneven
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )


def _parse(text: bytes, delimiter: str, width: int, on_uneven: Callable[[Any], str] | None = None) -> pa.ListArray:
    check_width(width - 1)  # a delimiter may end each row
    try:
        table = arrow_csv.read_csv(pa.BufferReader(text), *_options(delimiter, width, on_uneven))
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot read it as CSV with rows of up to {MOST_LINE_BYTES >> 20} MiB: {error}") from None
    return chained_rows([rows_of(batch.columns, len(batch)) for batch in table.to_batches()])


def _parse_uneven(text: bytes, delimiter: str) -> pa.ListArray:
    """Arrow takes one width at a time, so rows of other widths are parsed apart and put back in their places."""
    if not text:
        return chained_rows([])
    places: dict[int, list[int]] = defaultdict(list)
    texts: dict[int, bytearray] = defaultdict(bytearray)

    def set_aside(row: Any) -> str:
        places[row.actual_columns].append(row.number - 1)
        texts[row.actual_columns] += row.text.encode() + b"\n"
        return "skip"

    usual = _parse(text, delimiter, _usual_width(_sample_rows(_sample(text), delimiter))[1], set_aside)
    if not places:
        return usual
    rows = chained_rows([usual, *(_parse(bytes(texts[width]), delimiter, width) for width in places)])
    order, aside = np.full(len(rows), -1, np.int32), np.concatenate(list(places.values()))
    order[aside] = np.arange(len(usual), len(rows))
    order[order < 0] = np.arange(len(usual))
    return rows.take(order)


def _are_blank(rows: pa.ListArray, lines: np.ndarray, text: bytes) -> np.ndarray:
    """Rows of spaces and delimiters, and the fences of Markdown. `lines` count from 0."""
    first = pc.list_element(rows, 0)
    blank = as_numpy(pc.equal(pc.utf8_trim_whitespace(first), "")).copy()
    if blank.any():
        blank[blank] = as_numpy(pc.equal(pc.utf8_trim_whitespace(pc.binary_join(rows.filter(blank), "")), ""))
    if blank.any() and b'""' in text:  # "" alone is how one column spells a missing value
        line = start = 0
        for found in re.finditer(rb'""(?<![^\r\n]"")(?![^\r\n])', text):
            line, start = line + count_lines(text, start, found.start()), found.start()
            blank[np.searchsorted(lines, line, side="right") - 1] = False
    return blank | (as_numpy(pc.starts_with(first, "```")) & (as_numpy(rows.value_lengths()) == 1))
