"""Reads the comments that change a count: weights, multipliers and projections."""

import re
import warnings
from decimal import Decimal
from pathlib import Path

from hybrid.circuits.formats.numbers import ONE, WIDE, number
from hybrid.circuits.formats.weight_lines import WeightLines
from hybrid.circuits.text import Line, Refusal, integers, unexpected

_PROJECTED_TASKS = (b"pmc", b"pwmc", b"wpmc")
_MULTIPLY = [b"c", b"MUST", b"MULTIPLY", b"BY"]
_POWER_OF_TWO = re.compile(rb"2(?:\*\*|\^)(\d{1,9})")
_HINTS = (b"no-touch", b"cnf", b"wcnf")  # after `c p`; the last two are headers put out of use


def read_comments(comments: list[Line], weights: WeightLines, num_vars: int) -> None:
    """Takes their weights, and refuses a projection, unless it keeps every variable."""
    projection, shown, unweighted = 0, set(), 0
    defined: set[int] = set()  # by the shown variables, so that counting over them too changes no plain count
    for line, words in comments:
        if words[1:3] == [b"p", b"show"] or (words[1] == b"ind" and words[2].isdigit()):
            projection = projection or line
            shown.update(integers(line, words, 2 if words[1] == b"ind" else 3))
        elif words[1:3] == [b"p", b"optshow"]:
            defined.update(integers(line, words, 3))
        elif words[1] == b"t" and words[2] in _PROJECTED_TASKS:
            projection = projection or line
        elif words[1:] == [b"t", b"mc"]:
            unweighted = line
        elif not weights.read(line, words) and words[1] == b"p" and words[2] not in _HINTS and words[-1] == b"0":
            _warn_ignored(weights.path, line, words)
    kept = sum(1 <= variable <= num_vars for variable in (shown if weights.given else shown | defined))
    if projection and kept < num_vars:
        cause = f"projected counting (on {kept} of {num_vars} variables) is not supported"
        raise Refusal(projection, f"{cause}: to count over all, remove the 'c p show', 'c ind' and 'c t' lines")
    if unweighted and weights.given:
        doubt = "'c t mc' asks for a count without weights, but the file has some, and they are used"
        warnings.warn(f"{weights.path}, line {unweighted}: {doubt}", stacklevel=4)


def read_multiplier(comments: list[Line], path: Path) -> Decimal | None:
    """The factor that a preprocessor took out of the count: Arjun's and GPMC's multiplier, over DeWeight's divisor."""
    found: dict[bytes, tuple[int, Decimal]] = {}
    for line, words in comments:
        if words[:4] == _MULTIPLY:
            factor = _multiplier(line, words)
        elif words[1] == b"denom" and len(words) == 3 and words[2].isdigit():
            factor = number(line, b"1/" + words[2])
        else:
            if b"must multiply by" in b" ".join(words).lower():
                _warn_ignored(path, line, words)
            continue
        if words[1] in found:  # some tools take the last, and others the product
            raise Refusal(line, f"line {found[words[1]][0]} already gave a factor of the count: merge the two lines")
        found[words[1]] = line, factor
    product = ONE
    for _, factor in found.values():
        product = WIDE.multiply(product, factor)
    return product if found else None


def warn_of_unread(comments: list[Line], path: Path) -> None:
    """For a compiled file, whose comments give no weights and no projection."""
    for line, words in comments:
        if words[1:3] in ([b"p", b"weight"], [b"p", b"show"]) or (
            words[1] in (b"weights", b"ind") and words[2][:1].isdigit()
        ):
            return _warn_ignored(path, line, words)


def _multiplier(line: int, words: list[bytes]) -> Decimal:
    if len(words) < 5 or words[5:] not in ([], [b"0"]):
        raise unexpected(line, words, "'c MUST MULTIPLY BY number 0'")
    power = _POWER_OF_TWO.fullmatch(words[4])
    return WIDE.power(2, int(power[1])) if power else number(line, words[4])


def _warn_ignored(path: Path, line: int, words: list[bytes]) -> None:
    start = b" ".join(words[:6])[:60].decode(errors="replace")
    warnings.warn(
        f"{path}, line {line}: the comment {start!r} is ignored, but may be meant to change the count", stacklevel=5
    )
