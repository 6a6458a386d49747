"""Reads the three dialects of weight lines, and makes a table of them."""

import decimal
import math
import re
import warnings
from decimal import Decimal
from pathlib import Path

import torch

from hybrid.circuits.text import Refusal, integers, unexpected
from hybrid.weights.table import WeightTable

MAX_TABLE_VARS = 2**22  # a table is dense, and a header alone must not cost gigabytes
WIDE = decimal.Context(prec=34, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)  # a float would read 1e-400 as 0

_DECIMAL = rb"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,6})?"
_NUMBER = re.compile(rb"([+-]?%s)(?:/(%s))?" % (_DECIMAL, _DECIMAL))
_NOT_PROSE = re.compile(rb"[-+.\d]|(nan|inf|infinity)$", re.IGNORECASE)
_ONE = Decimal(1)


def _number(line: int, word: bytes) -> Decimal:
    if match := _NUMBER.fullmatch(word):
        above, below = (Decimal(part.decode()) for part in match.groups(b"1"))
        if below:
            return WIDE.divide(above, below)
    raise unexpected(line, [word], "a finite weight such as 0.25, 1e-3 or 1/3")


def _log(weight: Decimal) -> float:
    return math.log(weight) if weight and abs(weight.adjusted()) < 300 else float(weight.ln(WIDE))


def unit_table(num_vars: int) -> WeightTable:
    if num_vars > MAX_TABLE_VARS:
        raise ValueError(f"{num_vars} variables are over the limit of {MAX_TABLE_VARS} for a table of weights")
    return WeightTable(torch.zeros(num_vars, dtype=torch.float64), torch.zeros(num_vars, dtype=torch.float64))


class WeightLines:
    """The weights of a file's literals, gathered line by line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.given: dict[int, tuple[Decimal, int]] = {}  # by literal: its weight and its line
        self._probabilities: set[int] = set()  # the literals of `w` lines, whose negations weigh 1 - p by rule
        self._list: tuple[int, int] | None = None  # the line and the variable count of `c weights`

    def read(self, line: int, words: list[bytes]) -> bool:
        """Takes the line, if it gives weights."""
        if words[:3] == [b"c", b"p", b"weight"]:
            self._set(line, *self._pair(line, words, 3, "'c p weight literal weight 0'"))
        elif words[0] == b"w":
            literal, weight = self._pair(line, words, 1, "'w variable probability'")
            self._probabilities.add(literal)
            if weight == -1 and literal > 0:
                weight = _ONE
                self._set(line, -literal, weight)
            self._set(line, literal, weight)
        elif words[:2] == [b"c", b"weights"] and any(map(_NOT_PROSE.match, words[2:3])):
            if len(words) % 2:
                raise Refusal(line, f"'c weights' takes two weights a variable, but has {len(words) - 2}")
            self._list = line, len(words) // 2 - 1
            for index, word in enumerate(words[2:], 2):
                self._set(line, -(index // 2) if index % 2 else index // 2, _number(line, word))
        else:
            return False
        return True

    @staticmethod
    def _pair(line: int, words: list[bytes], start: int, form: str) -> tuple[int, Decimal]:
        if len(words) < start + 2 or words[start + 2 :] not in ([], [b"0"]) or b"_" in words[start]:
            raise unexpected(line, words, form)
        if not (literal := integers(line, [words[start]], 0)[0]):
            raise Refusal(line, "literal 0 is out of range: variables are numbered from 1")
        return literal, _number(line, words[start + 1])

    def _set(self, line: int, literal: int, weight: Decimal) -> None:
        if weight < 0:
            raise Refusal(line, f"literal {literal} has the negative weight {weight}")
        earlier, where = self.given.setdefault(literal, (weight, line))
        if earlier != weight:
            raise Refusal(line, f"literal {literal} has the weight {weight}, but line {where} gave it {earlier}")

    def table(self, declared: int, num_vars: int) -> WeightTable | None:
        """A table of `num_vars` variables, of which the lines may name the first `declared`."""
        if not self.given:
            return None
        if self._list and self._list[1] != declared:
            raise Refusal(self._list[0], f"'c weights' covers {self._list[1]} variables, but there are {declared}")
        logs, guessed = {}, []
        for literal, (weight, line) in self.given.items():
            if abs(literal) > declared:
                raise Refusal(line, f"literal {literal} is out of range: variables are from 1 to {declared}")
            logs[literal] = _log(weight)
            if -literal not in self.given:
                if weight > 1:
                    raise Refusal(line, f"{weight} is not a probability, so literal {-literal} needs its own weight")
                logs[-literal] = _log(WIDE.subtract(_ONE, weight))
                if literal not in self._probabilities:
                    guessed.append(f"line {line}: literal {-literal}")
        try:
            table = unit_table(num_vars)
        except ValueError as error:
            raise Refusal(next(iter(self.given.values()))[1], str(error)) from None
        if guessed:  # counters differ: some take 1
            doubt = f"{self.path}, {guessed[0]} has no weight; each such literal gets 1 minus that of its negation"
            warnings.warn(doubt, stacklevel=3)
        variables = [literal for literal in logs if literal > 0]
        columns = torch.tensor(variables) - 1
        for sign, column in ((1, table.log_true), (-1, table.log_false)):
            column[columns] = column.new_tensor([logs[sign * variable] for variable in variables])
        return table
