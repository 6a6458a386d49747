"""Exact inference on compiled circuits: weighted model counts, marginals and the most probable assignment."""

from hybrid.circuits.categories import Categorical, categorical, categoricals, table
from hybrid.circuits.circuit import Circuit
from hybrid.circuits.constraints import exactly_one
from hybrid.circuits.formula import Formula, variable
from hybrid.circuits.loading import load
from hybrid.circuits.roots import compile
from hybrid.circuits.text import CircuitError

__all__ = [
    "Categorical",
    "Circuit",
    "CircuitError",
    "Formula",
    "categorical",
    "categoricals",
    "compile",
    "exactly_one",
    "load",
    "table",
    "variable",
]
