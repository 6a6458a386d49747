"""The input's cells and their scores, as CSV."""

import csv
import math
import re
import shutil
from pathlib import Path

import numpy as np

from hybrid.anomaly.files.sheet import Sheet
from hybrid.anomaly.files.table import Table

_SCORES = ("raw_score", "anomaly_score")
# A spreadsheet runs a cell that starts so, unless it is just a signed number or a dash.
_FORMULA = re.compile(
    r"\s*(?:[=@].|[-+](?!(?:[-\d\s.,'%$€£¥]*+(?:e[-+]?\d+)?|inf|infinity|nan)\s*$))", re.I | re.DOTALL
)


def has_scores(table: Table) -> bool:
    return all(any(name.endswith(score) for name in table.header) for score in _SCORES)


def output_header(sheet: Sheet) -> list[str]:
    prefixes = [f"{name}_" for name in sheet.values] if len(sheet.values) > 1 else [""]
    added = [prefix + score for prefix in prefixes for score in _SCORES]
    if clash := set(added) & set(sheet.table.header):
        raise sheet.table.error(f"it already has a column {min(clash)!r}; rename that, or score the original file")
    return sheet.table.header + added


def write_scores(sheet: Sheet, path: Path, earlier: Path | None) -> None:
    """Writes the new rows, after those in `earlier`."""
    table, guarded = sheet.table, 0
    mark = "," if sheet.reading.decimal == "comma" else "."
    rows = np.flatnonzero(sheet.new)
    scores = np.stack([of[name][rows] for name in sheet.values for of in (sheet.raw, sheet.scores)], axis=1)

    def as_text(cells: list[str]) -> list[str]:
        nonlocal guarded
        safe = ["'" + cell if _FORMULA.match(cell) else cell for cell in cells]
        guarded += safe != cells
        return safe

    if earlier:
        shutil.copyfile(earlier, path)
    encoding = "utf-8-sig" if table.byte_order_mark and not earlier else "utf-8"
    with path.open("a", encoding=encoding, newline="") as file:
        plain = csv.writer(file, delimiter=table.delimiter, lineterminator="\n")
        # Before Python 3.13, the writer leaves a lone carriage return unquoted.
        quoting = csv.writer(file, delimiter=table.delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)

        def write(cells: list[str]) -> None:
            (quoting if "\r" in "".join(cells) else plain).writerow(cells)

        if not earlier:
            write(as_text(output_header(sheet)))
        for row, numbers in zip(rows.tolist(), scores, strict=True):
            texts = ["" if math.isnan(number) else f"{number:.6f}".replace(".", mark) for number in numbers.tolist()]
            write(as_text(table.rows[row]) + texts)
    if guarded:
        table.note(f"a spreadsheet would run text in {guarded:,} of the rows as a formula; it is written after a '")
