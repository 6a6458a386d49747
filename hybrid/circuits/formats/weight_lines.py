"""Reads the dialects of weight lines, and makes a table of them."""

import re
import warnings
from decimal import Decimal
from pathlib import Path

import torch

from hybrid.circuits.formats.numbers import ONE, WIDE, fits_float64, log_of, number
from hybrid.circuits.formats.signed_weights import SignedWeights
from hybrid.circuits.text import Refusal, integers, unexpected
from hybrid.weights.table import WeightTable

MAX_TABLE_VARS = 2**22  # a table is dense, and a header alone must not cost gigabytes

_NOT_PROSE = re.compile(rb"[-+.\d]|(nan|inf|infinity)$", re.IGNORECASE)
_CACHET_DEFAULT = Decimal("0.5")


def unit_table(num_vars: int) -> WeightTable:
    if num_vars > MAX_TABLE_VARS:
        raise ValueError(f"{num_vars} variables are over the limit of {MAX_TABLE_VARS} for a table of weights")
    return WeightTable(torch.zeros(num_vars, dtype=torch.float64), torch.zeros(num_vars, dtype=torch.float64))


class WeightLines:
    """The weights of a file's literals, gathered line by line.

    `w` lines belong to two dialects, which differ in what they leave unsaid. Cachet's are `w variable probability`.
    Those of the 2020 competition are `w literal weight 0`, under the header `p wcnf`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: bytes | None = None  # cnf or wcnf
        self.given: dict[int, tuple[Decimal, int]] = {}  # by literal: its weight and its line
        self._open: set[int] = set()  # the literals of `w` lines without a last 0
        self._closed: set[int] = set()  # and of those with one
        self._list: tuple[int, int] | None = None  # the line and the variable count of `c weights`

    def read(self, line: int, words: list[bytes]) -> bool:
        """Takes the line, if it gives weights."""
        if words[:3] == [b"c", b"p", b"weight"]:
            self._set(line, *self._pair(line, words, 3, "'c p weight literal weight 0'"))
        elif words[0] == b"w":
            literal, weight = self._pair(line, words, 1, "'w variable probability' or 'w literal weight 0'")
            (self._open if len(words) == 3 else self._closed).add(literal)
            self._set(line, literal, weight)
        elif words[:2] == [b"c", b"weights"] and any(map(_NOT_PROSE.match, words[2:3])):
            if len(words) % 2:
                raise Refusal(line, f"'c weights' takes two weights a variable, but has {len(words) - 2}")
            self._list = line, len(words) // 2 - 1
            for index, word in enumerate(words[2:], 2):
                self._set(line, -(index // 2) if index % 2 else index // 2, number(line, word))
        else:
            return False
        return True

    @staticmethod
    def _pair(line: int, words: list[bytes], start: int, form: str) -> tuple[int, Decimal]:
        if len(words) < start + 2 or words[start + 2 :] not in ([], [b"0"]) or b"_" in words[start]:
            raise unexpected(line, words, form)
        if not (literal := integers(line, [words[start]], 0)[0]):
            raise Refusal(line, "literal 0 is out of range: variables are numbered from 1")
        return literal, number(line, words[start + 1])

    def _set(self, line: int, literal: int, weight: Decimal) -> None:
        earlier, where = self.given.setdefault(literal, (weight, line))
        if earlier != weight:
            raise Refusal(line, f"literal {literal} has the weight {weight}, but line {where} gave it {earlier}")

    def table(self, declared: int, num_vars: int) -> WeightTable | None:
        """A table of `num_vars` variables, of which the lines may name the first `declared`."""
        if not self.given:
            return None
        if self._list and self._list[1] != declared:
            raise Refusal(self._list[0], f"'c weights' covers {self._list[1]} variables, but there are {declared}")
        for literal, (_, line) in self.given.items():
            if abs(literal) > declared:
                raise Refusal(line, f"literal {literal} is out of range: variables are from 1 to {declared}")
        try:
            table = unit_table(num_vars)
        except ValueError as error:
            raise Refusal(next(iter(self.given.values()))[1], str(error)) from None
        is_cachet = self.header != b"wcnf" and self._open == self.given.keys() and min(self._open) > 0
        weights = self._with_negations(is_cachet)
        if min(weights.values()) < 0:
            return self._signed(weights, num_vars)
        if is_cachet and len(self.given) < declared:
            table.log_true[:declared] = table.log_false[:declared] = log_of(_CACHET_DEFAULT)
            if self.header is None:  # a file of weights alone may never have been meant for Cachet
                self._warn("a variable without a 'w' line weighs 0.5 for true and for false, as in Cachet")
        _fill(table.log_true, table.log_false, {literal: log_of(weight) for literal, weight in weights.items()})
        return table

    def _with_negations(self, is_cachet: bool) -> dict[int, Decimal]:
        """Both weights of each variable that a line names."""
        weights = {literal: weight for literal, (weight, _) in self.given.items()}
        guesses: dict[str, str] = {}  # the first place of each
        for literal, (weight, line) in self.given.items():
            if -literal in self.given:
                continue
            if self.header == b"wcnf":
                weights[-literal], guess = ONE, None
            elif literal in self._closed:
                weights[-literal], guess = ONE, "1, as under 'p wcnf'; for 1 minus the weight, drop the line's last 0"
            elif literal in self._open and literal > 0 and weight == -1:
                weights[literal], weights[-literal], guess = ONE, ONE, None
            elif 0 <= weight <= 1:  # counters differ: some take 1
                weights[-literal] = WIDE.subtract(ONE, weight)
                guess = None if is_cachet else "1 minus that of its negation"
            else:
                raise Refusal(line, f"{weight} is not a probability, so literal {-literal} needs its own weight")
            if guess:
                guesses.setdefault(guess, f"line {line}: literal {-literal}")
        for guess, place in guesses.items():
            self._warn(f"{place} has no weight; each such literal gets {guess}")
        return weights

    def _signed(self, weights: dict[int, Decimal], num_vars: int) -> SignedWeights:
        for literal, weight in weights.items():
            if not fits_float64(weight):
                line = (self.given.get(literal) or self.given[-literal])[1]
                raise Refusal(
                    line, f"the weight {weight:g} is outside float64, and beside negative weights none may be"
                )
        true, false = (torch.ones(num_vars, dtype=torch.float64) for _ in range(2))
        _fill(true, false, {literal: float(weight) for literal, weight in weights.items()})
        return SignedWeights(true, false)

    def _warn(self, doubt: str) -> None:
        warnings.warn(f"{self.path}, {doubt}", stacklevel=5)


def _fill(true: torch.Tensor, false: torch.Tensor, values: dict[int, float]) -> None:
    variables = [literal for literal in values if literal > 0]
    columns = torch.tensor(variables) - 1
    for sign, column in ((1, true), (-1, false)):
        column[columns] = column.new_tensor([values[sign * variable] for variable in variables])
