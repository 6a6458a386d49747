"""Exact inference on compiled circuits: weighted model counts, marginals and the most probable assignment."""

from hybrid.circuits.categories import Categorical, categorical, categoricals, table
from hybrid.circuits.circuit import Circuit
from hybrid.circuits.constraints import exactly_one
from hybrid.circuits.formula import Formula, variable
from hybrid.circuits.loading import load
from hybrid.circuits.programs.loading import load_program
from hybrid.circuits.programs.program import Program
from hybrid.circuits.roots import compile
from hybrid.circuits.text import CircuitError

__all__ = [
    "Categorical",
    "Circuit",
    "CircuitError",
    "Formula",
    "Program",
    "categorical",
    "categoricals",
    "compile",
    "exactly_one",
    "load",
    "load_program",
    "table",
    "variable",
]
