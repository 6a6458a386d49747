"""A network as tables, checked."""

import graphlib
from typing import NamedTuple

import numpy as np

TOLERANCE = 0.01  # of a distribution's sum, as in pgmpy: published tables are rounded


class Table(NamedTuple):
    scope: tuple[int, ...]  # in a Bayesian network, the parents and then the child
    values: np.ndarray  # an axis for each variable of the scope


class Network(NamedTuple):
    names: list[str]
    states: list[list[str]]
    tables: list[Table]
    bayesian: bool

    def atom(self, variable: int, state: int) -> str:
        return f"{self.names[variable]}={self.states[variable][state]}"

    def given(self, parents: tuple[int, ...], states: tuple[int, ...]) -> str:
        return "|" + ",".join(map(self.atom, parents, states)) if parents else ""


def is_conditional(values: np.ndarray) -> np.ndarray:
    return abs(values.sum(-1) - 1) <= TOLERANCE


def checked(network: Network) -> Network:
    """With each distribution divided by its sum, and each potential by its largest value."""
    names = network.names
    if not names:
        raise ValueError("the file declares no variable")
    for name, states in zip(names, network.states, strict=True):
        if not states or len(set(states)) < len(states):
            raise ValueError(f"{name} must have at least one state, and no state twice")
    for scope, values in network.tables:
        about = f"the table of {', '.join(names[variable] for variable in scope)}"
        if len(set(scope)) < len(scope):
            raise ValueError(f"{about} names a variable twice")
        if not (np.isfinite(values) & (values >= 0)).all() or not values.any():
            raise ValueError(f"{about} must hold finite numbers, none negative and not all 0")
    if not network.bayesian:
        return network._replace(tables=[Table(scope, values / values.max()) for scope, values in network.tables])
    _check_conditionals(network)
    tables = [Table(scope, values / values.sum(-1, keepdims=True)) for scope, values in network.tables]
    return network._replace(tables=tables)


def _check_conditionals(network: Network) -> None:
    names = network.names
    counts = np.bincount([scope[-1] for scope, _ in network.tables], minlength=len(names))
    for variable in np.flatnonzero(counts != 1):
        raise ValueError(f"{names[variable]} has {counts[variable]} tables of probabilities, but it must have one")
    for scope, values in network.tables:
        for row in map(tuple, np.argwhere(~is_conditional(values))):
            about = names[scope[-1]] + network.given(scope[:-1], row)
            raise ValueError(f"the probabilities of {about} sum to {values[row].sum():g}, not 1")
    try:
        graphlib.TopologicalSorter({scope[-1]: scope[:-1] for scope, _ in network.tables}).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the network has a cycle: {' -> '.join(names[each] for each in error.args[1])}") from None
