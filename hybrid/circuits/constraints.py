"""Circuits of common constraints."""

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.one_hot import one_hot_layout
from hybrid.weights.arguments import as_count

MAX_CHOICES = 2**15


def exactly_one(num_vars: int) -> Circuit:
    """The circuit, on the CPU, in which exactly one of the variables 1 to `num_vars` is true."""
    num_vars = as_count("num_vars", num_vars)
    if num_vars > MAX_CHOICES:
        raise ValueError(f"num_vars must be at most {MAX_CHOICES}, not {num_vars}")
    return Circuit(one_hot_layout(num_vars))
