"""Columns of text as numbers, with either decimal mark and in one unit."""

from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files import units
from hybrid.anomaly.files.arrays import as_numpy, blocks, content, distinct, matches
from hybrid.anomaly.files.cells import MEASURE, are_missing, quoted, tidy, tidy_all
from hybrid.anomaly.files.table import Table


class Kind(IntEnum):
    """Of a cell."""

    MISSING = 0
    WORD = 1
    WHOLE = 2  # a number without a mark
    POINT = 3  # one that needs this decimal mark
    COMMA = 4
    DOUBTFUL_POINT = 5  # 1.234 and 1,234 read both ways
    DOUBTFUL_COMMA = 6


def _spelling(mark: str, group: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"  # also lakhs
    return rf"^[-+]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


_SPELLINGS = {"point": _spelling(".", ","), "comma": _spelling(",", ".")}
_TO_PLAIN = {"point": {",": "", "'": "", " ": ""}, "comma": {".": "", "'": "", " ": "", ",": "."}}
# Symbols go, and negatives as accountants write them get a sign.
_UNDRESSING = {r"[$€£¥] ?|%": "", r"^\((.*)\)$": r"-\1", r"^(.*)-$": r"-\1"}


def _convert(texts: pa.Array, decimal: str) -> np.ndarray:
    present = content(texts)
    for old, new in _TO_PLAIN[decimal].items():
        if old.encode() in present:
            texts = pc.replace_substring(texts, old, new)
    return as_numpy(texts.cast(pa.float64()))


def _read_bare(texts: pa.Array, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Values and kinds. A cell is read with the mark that it needs, and with `decimal` if either will do."""
    point, comma = matches(texts, _SPELLINGS["point"]), matches(texts, _SPELLINGS["comma"])
    kinds = np.select([point & comma, point, comma], [Kind.WHOLE, Kind.POINT, Kind.COMMA], Kind.WORD)
    if len(both := np.flatnonzero(point & comma)):
        either = texts.take(both)
        for mark, kind in ((".", Kind.DOUBTFUL_POINT), (",", Kind.DOUBTFUL_COMMA)):
            kinds[both[as_numpy(pc.match_substring(either, mark))]] = kind
    values = np.full(len(texts), np.nan)
    fits = (
        {"point": point, "comma": comma & ~point} if decimal == "point" else {"comma": comma, "point": point & ~comma}
    )
    for mark, where in fits.items():
        if where.any():
            values[where] = _convert(texts.filter(where), mark)
    kinds[overflows := np.isinf(values)] = Kind.WORD
    values[overflows] = np.nan
    return values, kinds


def _read(texts: pa.Array, decimal: str, known_units: dict[str, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `_read_bare`, also with symbols and units; and each cell's number in `known_units`, which grows."""
    values, kinds = _read_bare(texts, decimal)
    unit_codes = np.zeros(len(texts), np.int32)
    if not len(rest := np.flatnonzero(kinds == Kind.WORD)):
        return values, kinds, unit_codes
    left = texts.take(rest)
    kinds[rest[are_missing(left)]] = Kind.MISSING
    if len(rest := rest[matches(left, MEASURE)]):
        measures, at = distinct(texts.take(rest))
        bare, written = pc.extract_regex(measures, MEASURE).flatten()
        names, name_at = distinct(written)
        fit = np.array([[units.is_unit(name, spaced) for spaced in (False, True)] for name in names.tolist()])
        fit = fit[name_at, as_numpy(pc.ends_with(bare, " ")).astype(int)]
        for pattern, replacement in _UNDRESSING.items():
            if matches(bare, pattern).any():
                bare = pc.replace_substring_regex(bare, pattern, replacement)
        found, found_kinds = _read_bare(pc.ascii_trim_whitespace(bare), decimal)
        fit &= found_kinds != Kind.WORD
        codes = np.array([known_units.setdefault(name, len(known_units)) for name in names.tolist()])
        rest, at = rest[fit[at]], at[fit[at]]
        values[rest], kinds[rest], unit_codes[rest] = found[at], found_kinds[at], codes[name_at[at]]
    return values, kinds, unit_codes


def parse_plain(texts: pa.Array) -> np.ndarray:
    """Numbers without thousands marks, so a comma is a decimal mark too. NaN for all else."""
    parts = (_read(pc.replace_substring(texts[part], ",", "."), "point", {"": 0}) for part in blocks(len(texts)))
    return np.concatenate([np.where(unit_codes > 0, np.nan, values) for values, _, unit_codes in parts])


class Numbers:
    """Some columns of a table, read in blocks of cells, so that its shape does not matter to the speed."""

    def __init__(self, table: Table, columns: dict[str, int]) -> None:
        self._table, self._columns = table, columns
        self._units = {"": 0}
        self._factors: dict[str, np.ndarray] = {}
        shape, indices = (len(columns), len(table)), np.array(list(columns.values()))
        values, kinds, codes = np.empty(shape), np.empty(shape, np.uint8), np.zeros(shape, np.int32)
        for part in blocks(values.size):
            column, row = np.divmod(np.arange(part.start, part.stop), len(table))
            texts, at = distinct(table.take(row, indices[column]))  # measurements repeat a lot
            found, found_kinds, found_codes = _read(tidy_all(texts), "point", self._units)
            values.ravel()[part], kinds.ravel()[part] = found[at], found_kinds[at]
            if found_codes.any():  # untouched zeros take no memory
                codes.ravel()[part] = found_codes[at]
        self._values: dict[str, np.ndarray] = dict(zip(columns, values, strict=True))
        self._codes: dict[str, np.ndarray] = dict(zip(columns, codes, strict=True))
        self.kinds: dict[str, np.ndarray] = dict(zip(columns, kinds, strict=True))

    def count(self, name: str) -> tuple[int, int]:
        """The column's numbers, and its cells that are not missing."""
        return int(np.count_nonzero(self.kinds[name] > Kind.WORD)), int(np.count_nonzero(self.kinds[name]))

    def texts(self, name: str, rows: np.ndarray) -> list[str]:
        return [tidy(cell) for cell in self._table.take(rows, self._columns[name]).tolist()]

    def unify(self, name: str, settled: str | None) -> tuple[str | None, str | None]:
        """Finds the column's unit, and a remark on it. Cells that do not convert to it become words."""
        codes, kinds = self._codes[name], self.kinds[name]
        telling = (kinds > Kind.WORD) & ((codes > 0) | (self._values[name] != 0))  # 0 is often written bare
        if not codes.any():
            return "" if settled is None and telling.any() else settled, None
        names = list(self._units)
        used, first, cells = np.unique(codes[telling], return_index=True, return_counts=True)
        counts = {names[used[at]]: int(cells[at]) for at in np.argsort(first)}
        scale = units.find_scale(name, counts, settled)
        self._factors[name] = factors = np.full(used.max() + 1, np.nan)
        factors[[0, *used]] = [scale.factors.get(names[code], np.nan) for code in [0, *used]]
        kinds[np.isnan(factors[codes])] = Kind.WORD
        return scale.unit, units.describe(scale, counts)

    def find_decimal(self, names: list[str]) -> str | None:
        """The mark that most numbers need, or None if none has one. Those that read both ways have no vote."""
        counts = np.array([sum(np.count_nonzero(self.kinds[name] == kind) for name in names) for kind in Kind])
        votes = {"point": counts[Kind.POINT], "comma": counts[Kind.COMMA]}
        doubts = {"point": counts[Kind.DOUBTFUL_POINT], "comma": counts[Kind.DOUBTFUL_COMMA]}
        if not counts[Kind.POINT :].any():
            return None
        if not any(votes.values()) and self._table.delimiter == "," and not doubts["comma"]:
            return "point"  # commas between the cells suggest it
        decimal, other = sorted(votes, key=lambda mark: -votes[mark])
        # A few odd cells must not make all the others a thousand times larger.
        if any(doubts.values()) and (votes[decimal] == votes[other] or doubts[other] > 10 * votes[decimal]):
            kind = Kind.DOUBTFUL_POINT if doubts["point"] >= doubts["comma"] else Kind.DOUBTFUL_COMMA
            name = next(name for name in names if (self.kinds[name] == kind).any())
            row = np.flatnonzero(self.kinds[name] == kind)[:1]
            raise self._table.error(
                f"{quoted(self.texts(name, row)[0])} on {self._table.place(row[0])} may have a decimal or a "
                "thousands mark; give --decimal point or --decimal comma"
            )
        return decimal

    def finish(self, name: str, decimal: str) -> np.ndarray:
        """The column's values, with NaN for whatever is not a finite number with this mark."""
        values, kinds = self._values[name], self.kinds[name]
        if decimal == "comma":
            doubtful = np.flatnonzero(kinds >= Kind.DOUBTFUL_POINT)
            for part in blocks(len(doubtful)):
                texts = tidy_all(self._table.take(doubtful[part], self._columns[name]))
                values[doubtful[part]] = _read(texts, decimal, self._units)[0]
        if name in self._factors:
            with np.errstate(over="ignore"):
                values *= self._factors[name][self._codes[name]]
        kinds[(kinds == (Kind.POINT if decimal == "comma" else Kind.COMMA)) | np.isinf(values)] = Kind.WORD
        values[kinds == Kind.WORD] = np.nan
        return values
