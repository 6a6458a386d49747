"""What a single cell looks like, before anything is known about its column."""

import re
import unicodedata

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
_SHOWN = 40  # characters of a cell in a message


def tidy(cell: str) -> str:
    """Without padding, and with full-width digits, odd spaces and the typographic minus as ASCII."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    return cell.strip()


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def is_date(text: str) -> bool:
    return _DATE.match(text) is not None


def is_clock(text: str) -> bool:
    return _CLOCK.fullmatch(text) is not None


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_data(text: str) -> bool:
    return is_number(text) or is_date(text) or is_clock(text)


def printable(text: str) -> str:
    """For a terminal or a plot: one short line, with control characters spelled out."""
    text = text if len(text) <= 3 * _SHOWN else text[: 3 * _SHOWN] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= _SHOWN else text[:_SHOWN] + "...")
