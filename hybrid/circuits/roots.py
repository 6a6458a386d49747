"""Compiles several formulas, or PySDD's nodes, to one circuit."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from hybrid.circuits.circuit import Circuit
from hybrid.circuits.compiling.from_sdd import add_sdds
from hybrid.circuits.formula import Operand, Parts, as_operand
from hybrid.circuits.graph import Graph
from hybrid.circuits.layout import lay_out
from hybrid.circuits.text import CircuitError, Refusal


def compile(formulas: Any, num_vars: int | None = None) -> Circuit:
    """One circuit, on the CPU, with a root for each of a list of formulas, True, False, circuits or PySDD nodes.

    The keys of a mapping become `root_names`. A single item gives a circuit without a dimension of roots.
    `num_vars` defaults to the largest variable of the formulas and of PySDD's managers.
    """
    several = isinstance(formulas, Iterable) and not isinstance(formulas, str | bytes)
    names = _names(formulas) if isinstance(formulas, Mapping) else None
    items = list(formulas.values() if names else formulas) if several else [formulas]
    if not items:
        raise ValueError("formulas is empty, but a circuit needs a root")
    if several and isinstance(formulas, set | frozenset):
        raise TypeError("formulas is a set, which has no order for the roots: pass a list or a dict")
    try:
        graph, roots = _add_all(items, num_vars)
    except Refusal as refusal:
        raise CircuitError(refusal.cause) from None
    circuit = Circuit(lay_out(graph, roots if several else roots[0]))
    circuit.root_names = names
    return circuit


def _names(formulas: Mapping[Any, Any]) -> list[str]:
    names = [str(key) for key in formulas]
    if len(set(names)) < len(names):
        raise ValueError("two keys of formulas are the same as text, but each root needs a name of its own")
    return names


def _is_sdd(item: object) -> bool:
    pysdd = sys.modules.get("pysdd.sdd")  # whoever has a node has imported it
    return pysdd is not None and isinstance(item, pysdd.SddNode)


def _add_all(items: list[Any], num_vars: int | None) -> tuple[Graph, list[int]]:
    operands: dict[int, Operand] = {}
    by_manager: dict[Any, dict[int, Any]] = {}
    for index, item in enumerate(items):
        if (operand := as_operand(item)) is not None:
            operands[index] = operand
        elif not _is_sdd(item):
            kinds = "a Formula, True, False, a Circuit or a PySDD node"
            raise TypeError(f"root {index} must be {kinds}, not {type(item).__name__}")
        elif item.garbage_collected():
            raise ValueError(f"PySDD has freed the node of root {index}: call its ref() before a garbage collection")
        else:
            by_manager.setdefault(item.manager, {})[index] = item

    parts = Parts(list(operands.values()))
    if num_vars is None:
        num_vars = max([parts.largest, *(manager.var_count() for manager in by_manager)])
    graph, roots = parts.empty_graph(num_vars), dict[int, int]()
    for nodes in by_manager.values():
        roots.update(zip(nodes, add_sdds(graph, list(nodes.values())), strict=True))
    if roots and parts.encoding.categoricals:  # only the diagram can give these roots the constraints too
        operands |= {index: Circuit(lay_out(graph, root)) for index, root in roots.items()}
        parts = Parts(list(operands.values()))
    roots.update(zip(operands, parts.add_to(graph), strict=True))
    return graph, [roots[index] for index in range(len(items))]
