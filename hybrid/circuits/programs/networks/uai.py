"""The UAI format, which is only numbers.

pgmpy 1.1's reader is not used: it takes no exponents, and it reads a Bayesian table in another order than the format's.
"""

import math
import re

import numpy as np

from hybrid.circuits.programs.networks.network import Network, Table, is_conditional

MOST_STATES = 2**20  # of all variables together


class _Words:
    def __init__(self, text: str) -> None:
        self._words, self._next = re.sub(r"#.*", "", text).split(), 0

    def take(self, count: int, what: str) -> list[str]:
        self._next += count
        if self._next > len(self._words):
            raise ValueError(f"the file ends before {what}")
        return self._words[self._next - count : self._next]

    def integers(self, count: int, what: str) -> list[int]:
        words = self.take(count, what)
        for word in words:
            if not word.isdecimal():
                raise ValueError(f"expected a whole number for {what}, found {word[:40]!r}")
        return [*map(int, words)]

    def counted(self, what: str) -> list[int]:
        return self.integers(self.integers(1, what)[0], what)

    def finish(self) -> None:
        if self._next < len(self._words):
            raise ValueError(f"{self._words[self._next][:40]!r} follows the last table")


def read_uai(text: str) -> Network:
    """The variables are var_0, var_1 and so on, with the states 0, 1 and so on, as pgmpy names them."""
    words = _Words(text)
    kind = words.take(1, "its kind")[0].upper()
    if kind not in ("BAYES", "MARKOV"):
        raise ValueError(f"expected BAYES or MARKOV, found {kind[:40]!r}")
    sizes = words.counted("the numbers of states")
    if sum(sizes) > MOST_STATES:
        raise ValueError(f"the variables have {sum(sizes):,} states, over the limit of {MOST_STATES:,}")
    scopes = [words.counted(f"the scope of table {index}") for index in range(words.integers(1, "the tables")[0])]
    tables = []
    for index, scope in enumerate(scopes):
        if max(scope, default=0) >= len(sizes) or (kind == "BAYES" and not scope):
            raise ValueError(f"the scope of table {index} must name variables from 0 to {len(sizes) - 1}")
        shape, (count,) = [sizes[variable] for variable in scope], words.integers(1, f"the size of table {index}")
        if count != math.prod(shape):
            raise ValueError(f"table {index} has {count} entries, but its scope needs {math.prod(shape)}")
        values = np.array([*map(float, words.take(count, f"the end of table {index}"))])
        tables.append(Table(tuple(scope), values.reshape(shape)))
    words.finish()
    if kind == "BAYES" and not _all_conditional(tables):
        # pgmpy writes them with the first variable changing fastest.
        turned = [Table(scope, values.reshape(values.shape[::-1]).T) for scope, values in tables]
        tables = turned if _all_conditional(turned) else tables
    names = [f"var_{variable}" for variable in range(len(sizes))]
    return Network(names, [[*map(str, range(size))] for size in sizes], tables, kind == "BAYES")


def _all_conditional(tables: list[Table]) -> bool:
    return all(is_conditional(values).all() for _, values in tables)
