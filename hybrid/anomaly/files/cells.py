"""What cells look like, before anything is known about their column."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files.arrays import as_numpy, matches, replaced, text_array

_MISSING = frozenset(
    ["", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"]
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:(?!\d\d?\.\d\d?\.\d\b)"  # 1.2.3 is a version
    rf"\d{{1,4}}([-/.]) ?\d\d?\1 ?\d{{1,4}}(?![\d.])"
    rf"|\d\d?(?:st|nd|rd|th|\.)?[- /]?{_MONTH}[- /,]*\d"
    rf"|{_MONTH}[- /]\d|\d{{4}}[- /]{_MONTH}|\d{{4}}[-/]\d\d$|\d{{8}}[T ]\d\d|\d{{4}}\u5e74\d)",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?-?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[%$€£¥]?[-)]?")
_UNIT_WORD = r"(?:[A-Za-z]|[^\x00-\x7f€£¥]){1,12}[23]?"
MEASURE = rf"^(?P<number>{_NUMBER.pattern})(?P<unit>(?:/?{_UNIT_WORD}(?:[ /]{_UNIT_WORD}){{0,2}})?)$"
_MEASURE = re.compile(MEASURE)
_SIGNS = {"\u2212": "-", "\u2019": "'"}
_SHOWN = 40  # characters of a cell in a message


def tidy(cell: str) -> str:
    """Without padding, and with full-width digits, odd spaces and the typographic minus as ASCII."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(str.maketrans(_SIGNS))
    return cell.strip()


def tidy_all(cells: pa.Array) -> pa.Array:
    """As `tidy`, and with the digits of all scripts as ASCII."""
    if (foreign := ~as_numpy(pc.string_is_ascii(cells))).any():
        texts = pc.utf8_normalize(cells.filter(foreign), "NFKC")
        for sign, plain in _SIGNS.items():
            texts = pc.replace_substring(texts, sign, plain)
        if (digits := matches(texts, r"[^\P{Nd}0-9]")).any():
            western = (re.sub(r"\d", lambda digit: str(int(digit[0])), text) for text in texts.filter(digits).tolist())
            texts = replaced(texts, digits, text_array(western))
        cells = replaced(cells, foreign, texts)
    return pc.utf8_trim_whitespace(cells)


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def are_missing(texts: pa.Array) -> np.ndarray:
    return as_numpy(pc.is_in(pc.ascii_lower(texts), text_array(_MISSING)))


def is_date(text: str) -> bool:
    return _DATE.match(text) is not None


def is_clock(text: str) -> bool:
    return _CLOCK.fullmatch(text) is not None


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_measure(text: str) -> bool:
    """A number with a unit, such as 450 ms."""
    return (found := _MEASURE.match(text)) is not None and bool(found["unit"])


def is_data(text: str) -> bool:
    return is_number(text) or is_date(text) or is_clock(text)


def printable(text: str) -> str:
    """For a terminal or a plot: one short line, with control characters spelled out."""
    text = text if len(text) <= 3 * _SHOWN else text[: 3 * _SHOWN] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= _SHOWN else text[:_SHOWN] + "...")
