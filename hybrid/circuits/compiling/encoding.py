"""Categorical variables in a decision diagram.

The diagram decides the bits of a value's index, so it can hold no two values at once and needs no constraint. Bit b
borrows the number of the categorical's variable b.
"""

import bisect
import itertools
from collections.abc import Iterable

from hybrid.circuits.compiling.diagram import Diagram
from hybrid.circuits.graph import FALSE, TRUE
from hybrid.circuits.one_hot import Block, height_of


class Encoding:
    def __init__(self, categoricals: Iterable[range]) -> None:
        self.diagram = Diagram()
        self.categoricals = sorted(categoricals, key=lambda variables: variables.start)
        self._starts = [variables.start for variables in self.categoricals]
        for lower, upper in itertools.pairwise(self.categoricals):
            if upper.start in lower:
                advice = "make them in one call of circuits.categoricals, or give each its own `first`"
                raise ValueError(f"two categoricals share variable {upper.start}: {advice}")

    def add_unless_shared(self, variables: range) -> None:
        """One more categorical, before any node is made."""
        at = bisect.bisect(self._starts, variables[-1])
        if not at or self.categoricals[at - 1][-1] < variables.start:
            self.categoricals.insert(at, variables)
            self._starts.insert(at, variables.start)

    def place(self, variable: int) -> tuple[int, range | None]:
        """How many categoricals lie wholly below the variable, and the one that it belongs to."""
        begun = bisect.bisect(self._starts, variable)
        if begun and variable in self.categoricals[begun - 1]:
            return begun - 1, self.categoricals[begun - 1]
        return begun, None

    def variable(self, variable: int) -> int:
        """The node that holds when the variable is true."""
        variables = self.place(variable)[1]
        if variables is None:
            return self.diagram.decide(variable, FALSE, TRUE)
        node, index = TRUE, variable - variables.start
        for bit in range(height_of(len(variables))):
            if index >> bit & 1:
                node = self.diagram.decide(variables[bit], FALSE, node)
            elif (index >> bit | 1) << bit < len(variables):  # else no value has this bit set, and it is left open
                node = self.diagram.decide(variables[bit], node, FALSE)
        return node

    def branches(self, node: int, variables: range) -> list[tuple[Block, int]]:
        """Where the values of the node's categorical lead, in order."""
        found, pending = [], [(Block(height_of(len(variables)), 0), node)]
        while pending:
            block, node = pending.pop()
            variable, low, high = self.diagram.nodes[node]
            if variable < variables.start:
                found.append((block, node))
                continue
            bit = block.height - 1
            if variable != variables[bit]:
                low = high = node
            if (upper := block.start + (1 << bit)) < len(variables):
                pending.append((Block(bit, upper), high))
            pending.append((Block(bit, block.start), low))
        self.diagram.spend(len(found) - 2)  # those beyond the two that making the node paid for
        return found
