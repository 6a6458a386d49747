"""Common constraints."""

from collections.abc import Iterable
from typing import overload

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.diagram import only_one
from hybrid.circuits.formula import Connectives, Formula, Operand, as_operand, variable
from hybrid.circuits.one_hot import one_hot_layout
from hybrid.weights.arguments import as_count

MAX_CHOICES = 2**15


class ExactlyOne(Circuit, Connectives):
    """A circuit that also has the operators of a formula."""

    def _as_formula(self) -> Formula:
        return exactly_one(map(variable, range(1, self.num_vars + 1)))


@overload
def exactly_one(num_vars: int) -> ExactlyOne: ...
@overload
def exactly_one(num_vars: Iterable[Operand]) -> Formula: ...
def exactly_one(num_vars: int | Iterable[Operand]) -> ExactlyOne | Formula:
    """The circuit, on the CPU, in which exactly one of the variables 1 to `num_vars` is true.

    Given formulas in place of a number, it is the formula that exactly one of them holds.
    """
    if isinstance(num_vars, Iterable):
        return Formula(only_one, tuple(map(_checked, num_vars)))
    num_vars = as_count("num_vars", num_vars)
    if num_vars > MAX_CHOICES:
        raise ValueError(f"num_vars must be at most {MAX_CHOICES}, not {num_vars}")
    return ExactlyOne(one_hot_layout(num_vars))


def _checked(item: object) -> Operand:
    if (operand := as_operand(item)) is None:
        raise TypeError(f"exactly_one takes an integer, or formulas such as variable(1), not a {type(item).__name__}")
    return operand
