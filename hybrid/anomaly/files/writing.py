"""The input's cells and their scores, as CSV."""

import csv
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files.arrays import blocks, content, joined, matches, replaced, text_array
from hybrid.anomaly.files.limits import MOST_LINE_BYTES
from hybrid.anomaly.files.sheet import Sheet
from hybrid.anomaly.files.table import Table

_CELLS_AT_ONCE = 1 << 16
_SCORES = ("raw_score", "anomaly_score")
# A spreadsheet runs a cell that starts so, unless it is just a signed number or a dash.
_FORMULA = re.compile(
    r"\s*(?:[=@].|[-+](?!(?:[-\d\s.,'%$€£¥]*+(?:e[-+]?\d+)?|inf|infinity|nan)\s*$))", re.I | re.DOTALL
)
_MAY_BE_FORMULA = r"^[\pZ\pC]*(?:[=@]|[-+][\d.,]*[^\d.,])"  # spares Python a look at most cells


class EarlierOutput(NamedTuple):
    path: Path
    width: int  # its columns from the input
    values: list[str]  # those that it has scores for


def has_scores(table: Table) -> bool:
    return all(any(name.endswith(score) for name in table.header) for score in _SCORES)


def output_header(header: list[str], values: Sequence[str]) -> list[str]:
    prefixes = [f"{name}_" for name in values] if len(values) > 1 else [""]
    return header + [prefix + score for prefix in prefixes for score in _SCORES]


def check_header(table: Table, values: Sequence[str]) -> None:
    if clash := set(output_header([], values)) & set(table.header):
        raise table.error(f"it already has a column {min(clash)!r}; rename that, or score the original file")


def _as_text(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """With a ' before each formula, and where those are."""
    if (formulas := matches(cells, _MAY_BE_FORMULA).copy()).any():
        formulas[formulas] = [_FORMULA.match(cell) is not None for cell in cells.filter(formulas).tolist()]
        cells = replaced(cells, formulas, pc.binary_join_element_wise("'", cells.filter(formulas), ""))
    return cells, formulas


def _joined(cells: pa.Array, width: int, delimiter: str) -> pa.Array:
    """Arrow's own writer would quote every text, and so change the input's cells."""
    if (special := matches(cells, f'["\r\n\\x{{{ord(delimiter):x}}}]')).any():
        inner = pc.replace_substring(cells.filter(special), '"', '""')
        cells = replaced(cells, special, pc.binary_join_element_wise('"', inner, '"', ""))
    return joined(cells, width, delimiter)


def _as_bytes(lines: pa.Array) -> bytes:
    return content(pc.binary_join_element_wise(lines, "\n", ""))


def csv_line(cells: Iterable[str], delimiter: str = ",") -> bytes:
    texts, _ = _as_text(text_array(cells))
    return _as_bytes(_joined(texts, len(texts), delimiter))


def _six_places(scores: np.ndarray, mark: str) -> pa.Array:
    millionths = pa.array(np.rint(scores.astype(np.float64).ravel() * 1e6), from_pandas=True).cast(pa.int64())
    digits = pc.ascii_lpad(millionths.cast(pa.string()), 7, "0")
    return pc.binary_replace_slice(digits, -6, -6, mark).fill_null("")


def scored_lines(sheet: Sheet, values: Sequence[str], width: int) -> Iterator[bytes]:
    """The new rows, with their first `width` cells, and two scores for each of `values`."""
    table, new, guarded = sheet.table, np.flatnonzero(sheet.new), 0
    mark = "," if sheet.reading.decimal == "comma" else "."
    for part in blocks(len(new), width + 2 * len(values)):
        rows = new[part]
        none = np.full(len(rows), np.nan, np.float32)
        scores = [of[name][rows] if name in of else none for name in values for of in (sheet.raw, sheet.scores)]
        cells, formulas = _as_text(table.take(rows[:, None], np.arange(width)))
        guarded += formulas.reshape(-1, width).any(axis=1).sum()
        added = _joined(_six_places(np.stack(scores, axis=1), mark), len(scores), table.delimiter)
        yield _as_bytes(pc.binary_join_element_wise(_joined(cells, width, table.delimiter), added, table.delimiter))
    if guarded:
        table.note(f"a spreadsheet would run text in {guarded:,} of the rows as a formula; it is written after a '")


def write_scores(sheet: Sheet, path: Path, earlier: EarlierOutput | None) -> None:
    """Writes the new rows, after those in `earlier`."""
    table, values = sheet.table, list(sheet.values)
    with path.open("wb") as file:
        if earlier and (earlier.width, earlier.values) == (len(table.header), values):
            with earlier.path.open("rb") as source:
                shutil.copyfileobj(source, file)
        else:
            file.write("\ufeff".encode() * table.byte_order_mark)
            file.write(csv_line(output_header(table.header, values), table.delimiter))
            if earlier:
                _copy_widened(earlier, table, values, file)
        file.writelines(scored_lines(sheet, values, len(table.header)))


def _copy_widened(earlier: EarlierOutput, table: Table, values: list[str], file: BinaryIO) -> None:
    """Copies the earlier rows, with empty cells in the columns that are new."""
    was = {name: earlier.width + 2 * place for place, name in enumerate(earlier.values)}
    columns = [place if place < earlier.width else None for place in range(len(table.header))]
    columns += [was[name] + side if name in was else None for name in values for side in (0, 1)]
    csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
    with earlier.path.open(encoding="utf-8-sig", newline="") as source:  # row by row, as it may outgrow any input
        rows = itertools.islice(csv.reader(source, delimiter=table.delimiter), 1, None)
        while block := list(itertools.islice(rows, 1 + _CELLS_AT_ONCE // len(columns))):
            cells = text_array("" if column is None else row[column] for row in block for column in columns)
            file.write(_as_bytes(_joined(cells, len(columns), table.delimiter)))
