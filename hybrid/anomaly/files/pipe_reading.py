"""A pipe's bytes as sheets, each with the rows that have arrived since the last."""

import codecs
from collections.abc import Callable, Iterable, Iterator

from hybrid.anomaly.files import decoding, delimited, json_lines
from hybrid.anomaly.files.columns import NoNumbers
from hybrid.anomaly.files.ledger import Source
from hybrid.anomaly.files.limits import MOST_LINE_BYTES
from hybrid.anomaly.files.options import Reading
from hybrid.anomaly.files.places import PIPE
from hybrid.anomaly.files.sheet import Sheet
from hybrid.anomaly.files.table import Table, check_is_text, decode, fill, read_json_lines, take_header

_MOST_HELD_LINES = 1000  # while no number has come


def _transcoded(chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """As UTF-8 if the encoding is known, since line ends cannot be told from the bytes of UTF-16."""
    start = b""
    while len(start) < 4 and not start.endswith(b"\n") and (chunk := next(chunks, None)):
        start += chunk
    check_is_text(start, encoding)
    codec = decoding.marked_encoding(start) or encoding
    decoder = codecs.getincrementaldecoder(codec)("replace") if codec else None
    for part in ([start], chunks):
        for chunk in part:
            yield decoder.decode(chunk).encode() if decoder else chunk


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Lines as soon as they have ended, and whether they are the last."""
    rest, after_return = bytearray(), False
    for chunk in filter(None, chunks):
        chunk, after_return = chunk.removeprefix(b"\n") if after_return else chunk, chunk.endswith(b"\r")
        if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            yield bytes(rest) + chunk[:end], False
            rest.clear()
        rest += chunk[end:]
        if len(rest) > MOST_LINE_BYTES:
            raise ValueError(f"a line is over the limit of {MOST_LINE_BYTES >> 20} MiB")
    yield bytes(rest), True


def read_sheets(
    chunks: Iterator[bytes], source: Source, reading: Reading, note: Callable[[str], None]
) -> Iterator[Sheet]:
    """The caller enters each sheet in `source`, which so carries its choices over to the next."""
    lines = _whole_lines(_transcoded(chunks, reading.encoding))
    held, line, ended = b"", 1, False  # the text that is not in a sheet yet, and its first line's number
    last: Sheet | None = None
    while not ended:
        table = Table(PIPE, growing=True, piped=True, continues=last is not None)
        with table.named_in_errors():
            data, ended = next(lines)
            held += decode(table, data, None) if data else b""
            waiting = _fill(table, held, line, last.table if last else None, source, reading, ended)
        if last and not len(table):
            for message in table.notes:
                note(message)
        else:
            try:
                last = source.interpret(table, reading, last.times.style if last else None)
            except NoNumbers:  # so far there may be only titles, a header, or rows without values
                if ended or delimited.count_lines(held) > _MOST_HELD_LINES:
                    raise
                continue
            yield last
        line += delimited.count_lines(held) - waiting
        held = b"".join(held.splitlines(keepends=True)[-waiting:]) if waiting else b""


def _fill(
    table: Table, text: bytes, line: int, last: Table | None, source: Source, reading: Reading, ended: bool
) -> int:
    """Gives the table the rows of `text`, and returns how many of its last lines wait for a quote to close."""
    if last.format == "json" if last else json_lines.is_json_lines(text):
        fill(table, read_json_lines(table, text, source.keys, line))
        return 0
    dialect = delimited.Dialect(last.delimiter) if last else delimited.find_dialect(text, reading.delimiter)
    table.delimiter = dialect.delimiter
    records, waiting = delimited.read_records(text, table.delimiter, table.reject, line, growing=not ended)
    records = records.after(dialect.declared)
    if last:
        table.header = last.header
    elif len(records.lines) and (ended or records.lines[-1] >= (reading.header_line or 0)):
        records = take_header(table, records, reading.header_line, source.annotations)
    elif ended:
        raise ValueError("the input is empty; it needs a column of numbers")
    else:
        return waiting
    fill(table, records)
    return waiting
