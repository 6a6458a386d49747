"""What a program's circuit means: the names and weights of its variables, and the names of its roots."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hybrid.circuits.circuit import Circuit


class Disjunction(NamedTuple):
    """Variables of which exactly one is true. Each weighs its probability if true, and 1 if false."""

    outcomes: list[int]
    rest: int  # the variable that takes what the outcomes leave of 1; 0 if they must leave nothing


@dataclass
class Description:
    """The variables are the leaves, then the choices, and then those that weigh (1, 1) and only take evidence.

    The first root counts every model, and each other root those in which a query holds.
    """

    queries: list[str] = field(default_factory=list)
    num_leaves: int = 0
    probabilities: list[float | None] = field(default_factory=list)  # of leaves and choices; None for t(_)
    disjunctions: list[Disjunction] = field(default_factory=list)
    facts: dict[str, int] = field(default_factory=dict)  # the variable of each, or 0 if nothing depends on it
    learnable: list[list[str]] = field(default_factory=list)  # facts that share a parameter
    atoms: dict[str, int] = field(default_factory=dict)  # the variable that is true exactly when the atom is
    states: dict[str, list[str]] = field(default_factory=dict)  # of a network's variables, each an atom NAME=STATE
    evidence: dict[str, bool] = field(default_factory=dict)  # the file's own
    normalized: bool = True  # whether the models' weights sum to 1


class Compiled(NamedTuple):
    circuit: Circuit
    description: Description
