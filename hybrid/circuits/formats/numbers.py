"""Weights as files write them, at any magnitude."""

import decimal
import math
import re
import sys
from decimal import Decimal

from hybrid.circuits.text import unexpected

WIDE = decimal.Context(prec=34, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)  # a float would read 1e-400 as 0
ONE = Decimal(1)

_DECIMAL = rb"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,6})?"
_NUMBER = re.compile(rb"([+-]?%s)(?:/(%s))?" % (_DECIMAL, _DECIMAL))


def number(line: int, word: bytes) -> Decimal:
    if match := _NUMBER.fullmatch(word):
        above, below = (Decimal(part.decode()) for part in match.groups(b"1"))
        if below:
            return WIDE.divide(above, below)
    raise unexpected(line, [word], "a finite weight such as 0.25, 1e-3 or 1/3")


def log_of(weight: Decimal) -> float:
    return math.log(weight) if weight and abs(weight.adjusted()) < 300 else float(weight.ln(WIDE))


def fits_float64(weight: Decimal) -> bool:
    """Whether a float holds it with all its digits."""
    return not weight or sys.float_info.min <= abs(float(weight)) < math.inf
