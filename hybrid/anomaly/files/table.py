"""A file of any format as rows of untouched text, each with its line number."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files import decoding, delimited, influx, json_lines, limits
from hybrid.anomaly.files.arrays import as_numpy, blocks, chained, text_array
from hybrid.anomaly.files.cells import quoted, tidy_all
from hybrid.anomaly.files.header import find_header
from hybrid.anomaly.files.options import Reading
from hybrid.anomaly.files.parquet import read_parquet
from hybrid.anomaly.files.records import Records

LISTED = 5  # cells that a note names
_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x89PNG", b"%PDF", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", _GZIP, _PARQUET)


@dataclass
class Table:
    path: Path
    header: list[str] = field(default_factory=list)
    cells: pa.Array = field(default_factory=lambda: text_array([]))  # row after row, each as wide as the header
    lines: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    format: str = "csv"  # or json, parquet
    size: int = 0  # in bytes, unpacked
    delimiter: str = ","
    byte_order_mark: bool = False
    series_columns: tuple[str, ...] = ()  # if the file itself names them
    growing: bool = False  # more rows may follow
    unfinished: bool = False  # the last line was left for a later run
    piped: bool = False  # its rows are scored as they come
    continues: bool = False  # a pipe that is under way, which a bad line must not stop
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray, columns: np.ndarray | int) -> pa.Array:
        """The cells at these places, which broadcast."""
        return self.cells.take(np.ravel(np.asarray(rows, np.int64) * len(self.header) + columns))

    def column(self, index: int) -> pa.Array:
        return chained(tidy_all(self.take(np.arange(part.start, part.stop), index)) for part in blocks(len(self)))

    def row(self, row: int) -> list[str]:
        return self.cells.slice(row * len(self.header), len(self.header)).to_pylist()

    def place(self, row: int) -> str:
        return f"{'row' if self.format == 'parquet' else 'line'} {self.lines[row]}"

    def listing(self, rows: np.ndarray, texts: Sequence[str]) -> str:
        """Names the first of the `rows`, whose `texts` are given."""
        listed = ", ".join(f"{quoted(text)} on {self.place(row)}" for row, text in zip(rows, texts, strict=False))
        return listed + (f" and {len(rows) - len(texts):,} more" if len(rows) > len(texts) else "")

    def row_listing(self, rows: np.ndarray) -> str:
        return self.listing(rows, [self.delimiter.join(self.row(row)) for row in rows[:LISTED].tolist()])

    def spans(self, rows: np.ndarray) -> str:
        """Names ascending rows, as in "lines 4, 7 to 9"."""
        breaks = np.flatnonzero(np.diff(rows) > 1)
        ends = self.lines[rows[np.stack([np.append(0, breaks + 1), np.append(breaks, -1)])[:, :LISTED]]]
        listed = ", ".join(f"{first}" if first == last else f"{first} to {last}" for first, last in ends.T)
        word = ("row" if self.format == "parquet" else "line") + "s" * (len(rows) > 1)
        return f"{word} {listed}" + (f" and more, {len(rows):,} in all" if len(breaks) >= LISTED else "")

    def note(self, message: str) -> None:
        self.notes.append(f"{self.path}: {message}")

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}: {message}")

    def reject(self, message: str) -> None:
        if not self.piped:
            raise ValueError(message)
        self.note(f"left out: {message}")

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.error(str(error)) from None


def read_table(
    path: Path, reading: Reading, growing: bool = False, annotations: bool = True, keys: Sequence[str] = ()
) -> Table:
    """If the file is `growing`, a last line without a line end may be half-written, and is left out.

    Without `annotations`, InfluxDB's row of types is the header. `keys` are those of earlier JSON lines.
    """
    table = Table(path, growing=growing)
    with table.named_in_errors():
        data = _unpacked(path)
        if data.startswith(_PARQUET):
            table.format = "parquet"
            table.header, records, table.size = read_parquet(data)
            fill(table, records)
            return table
        text = _text(table, data, reading.encoding)
        del data
        if json_lines.is_json_lines(text):
            records = read_json_lines(table, text, keys)
        else:
            table.delimiter, declared = delimited.find_dialect(text, reading.delimiter)
            records, waiting = delimited.read_records(text, table.delimiter, table.reject, growing=growing)
            table.unfinished |= bool(waiting)
            records = take_header(table, records.after(declared), reading.header_line, annotations)
        del text
        if table.unfinished:
            table.note("the last line has no end and may be half-written; it is scored once a line end follows")
        fill(table, records)
    return table


def read_json_lines(table: Table, text: bytes, keys: Sequence[str], first_line: int = 1) -> Records:
    """Sets the table's header: the `keys`, and then any new ones."""
    places = {key: place for place, key in enumerate(keys)}
    records, comments = json_lines.read_objects(text, places, table.reject, first_line)
    if comments:
        table.note(f"comments are left out: {len(comments):,} of the lines, first line {comments[0]}")
    table.format, table.header = "json", list(places)
    return records


def _unpacked(path: Path) -> bytes:
    if not (data := path.read_bytes()).startswith(_GZIP):
        return data
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while part := file.read(1 << 24):
                limits.check_size(unpacked.tell() + len(part))
                unpacked.write(part)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"this gzip file is damaged or incomplete ({error})") from None
    return unpacked.getvalue()


def _text(table: Table, data: bytes, encoding: str | None) -> bytes:
    table.size = len(data)
    check_is_text(data, encoding)
    if table.growing and (end := decoding.whole_lines(data)):
        data, table.unfinished = data[:end], bool(data[end:].strip(b" \t\0"))
    text = decode(table, data, encoding)
    if not text or text.isspace():
        raise ValueError("the file is empty; it needs a column of numbers")
    if table.growing and not text.endswith((b"\r", b"\n")):
        raise ValueError("the file has no complete row; it needs a column of numbers")
    return text


def check_is_text(data: bytes, encoding: str | None) -> None:
    start = data[:4096]
    zeros = not encoding and not decoding.marked_encoding(start) and start.count(0) > len(start) // 8
    if zeros or start.startswith(_NOT_TEXT):
        raise ValueError("this is not CSV text; unpack it, export it as CSV, or give --encoding")
    if re.match(rb'\s*(?:\[\s*\{\s*"|\{\s*[\r\n]\s*")', start):
        raise ValueError("this JSON does not have one object on each line; `jq -c '.[]'` writes an array so")


def decode(table: Table, data: bytes, encoding: str | None) -> bytes:
    text, legacy = decoding.to_utf8(data, encoding)
    table.byte_order_mark = bool(decoding.marked_encoding(data))
    if legacy:
        table.note("not UTF-8, so read as Windows-1252; if its text comes out wrong, give --encoding")
    return text


def take_header(table: Table, records: Records, header_line: int | None, annotations: bool = True) -> Records:
    """Sets the table's header, and returns the records below it."""
    if not len(records.lines):
        raise ValueError("the file has no complete row; it needs a column of numbers")
    # Enough rows to tell numbers from words, also of a very wide table.
    count = max(20, int(np.searchsorted(np.cumsum(records.widths[: delimited.SAMPLE_ROWS]), 100_000)))
    sample = records.rows[:count].to_pylist()
    header: int | None
    if header_line is None:
        is_header = influx.is_export if annotations else influx.is_datatypes
        annotated = [place for place, row in enumerate(sample) if is_header(row)]
        header, first = (annotated[0], annotated[0] + 1) if annotated else find_header(sample)
    elif header_line == 0:
        header, first = None, 0
    else:
        header = int(np.searchsorted(records.lines, header_line))
        if header_line not in records.lines[header : header + 1]:
            raise ValueError(f"no row starts on line {header_line}; correct --header-line")
        first = header + 1
    if header is None:
        width = records.widths[first : first + delimited.SAMPLE_ROWS].max()
        table.header = [f"column{number + 1}" for number in range(width)]
        table.note("found no header, so the columns are column1, column2, ...; if it has one, give --header-line")
    else:
        table.header = records.rows[header].as_py()
        table.series_columns = influx.series_columns(table.header, sample[:header])
    if top := first if header is None else header:
        advice = "; if not, give --header-line" if header_line is None else ""
        table.note(f"the table starts on line {records.lines[top]}{advice}")
    return records.after(first)


def fill(table: Table, records: Records) -> None:
    """Gives the table these rows, each as wide as its header."""
    width, widths = len(table.header), records.widths
    limits.check_width(width)
    if limits.is_too_sparse(int(np.maximum(0, width - widths).sum()), len(widths)):
        raise ValueError(f"most rows have far fewer cells than the header's {width}; give --header-line")
    if (long := widths > width).any():
        rest = pc.binary_join(pc.list_slice(records.rows.filter(long), width), "")
        long[long] = as_numpy(pc.not_equal(pc.utf8_trim_whitespace(rest), ""))
        for row in np.flatnonzero(long):
            table.reject(
                f"line {records.lines[row]} has {widths[row]} cells, but the header has {width}; quote cells that "
                f"contain {table.delimiter!r}, or give --delimiter or --header-line"
            )
        records = records.where(~long)
    table.cells, table.lines = records.cells(width), records.lines
