"""Columns of text as numbers, with either decimal mark."""

import math
import re
from collections import Counter

import numpy as np

from hybrid.anomaly.files.cells import is_number, quoted
from hybrid.anomaly.files.table import Table


def _spelling(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"  # also lakhs
    return re.compile(rf"[-+]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_SPELLINGS = {"point": _spelling(".", ","), "comma": _spelling(",", ".")}
_TO_PLAIN = {"point": str.maketrans("", "", ",' "), "comma": str.maketrans(",", ".", ".' ")}
_ENOUGH_VOTES = 1000
_SYMBOLS = re.compile(r"[$€£¥] ?|%")


def _number(text: str, decimal: str) -> float:
    if not _SPELLINGS[decimal].fullmatch(text):
        if not is_number(text):
            return math.nan
        text = _SYMBOLS.sub("", text)
        if text.startswith("(") and text.endswith(")"):  # as accountants write negatives
            text = "-" + text[1:-1]
        elif text.endswith("-"):
            text = "-" + text[:-1]
        if not _SPELLINGS[decimal].fullmatch(text := text.strip()):
            return math.nan
    value = float(text.translate(_TO_PLAIN[decimal]))
    return value if math.isfinite(value) else math.nan


def reads_as_number(text: str) -> bool:
    """With either decimal mark."""
    return any(not math.isnan(_number(text, decimal)) for decimal in _SPELLINGS)


def parse_numbers(texts: list[str], decimal: str) -> np.ndarray:
    """NaN for whatever is not a finite number."""
    return np.fromiter((_number(text, decimal) for text in texts), np.float64, len(texts))


def find_decimal(table: Table, columns: list[list[str]]) -> str | None:
    """The mark that most numbers need, or None if none has one. 1,234 and 1.234 read both ways, and have no vote."""
    votes: Counter[str] = Counter()
    doubts: Counter[str] = Counter()  # by the mark that they have
    examples: dict[str, str] = {}
    for texts in columns:
        marked = (row for row, text in enumerate(texts) if "." in text or "," in text)
        for row in marked:
            fits = [decimal for decimal in _SPELLINGS if not math.isnan(_number(texts[row], decimal))]
            if len(fits) == 1:
                votes[fits[0]] += 1
                if votes[fits[0]] >= _ENOUGH_VOTES:
                    break
            elif fits:
                mark = "comma" if "," in texts[row] else "point"
                doubts[mark] += 1
                examples.setdefault(mark, f"{quoted(texts[row])} on line {table.lines[row]}")
    if not votes and not doubts:
        return None
    if not votes and table.delimiter == "," and not doubts["comma"]:
        return "point"  # commas between the cells suggest it
    decimal, other = sorted(_SPELLINGS, key=lambda mark: -votes[mark])
    # A few odd cells must not make all the others a thousand times larger.
    if doubts and (votes[decimal] == votes[other] or doubts[other] > 10 * votes[decimal]):
        example = examples[doubts.most_common(1)[0][0]]
        raise table.error(f"{example} may have a decimal or a thousands mark; give --decimal point or --decimal comma")
    return decimal
