"""The BIF format, through pgmpy. Its reader only matches patterns, and passes over what they miss."""

import functools
import importlib.util
import re
import warnings
from typing import Any

import numpy as np

from hybrid.circuits.programs.networks.network import Network, Table
from hybrid.runtime.messages import summary

_NOT_READ = re.compile(r'(?<=[{;])\s*property\s(?:"[^"]*"|[^";{}])*;|/\*.*?(?:\*/|\Z)|//[^\n]*', re.DOTALL)
_BLOCK = re.compile(r"\s*((network|variable|probability)\b[^{}]*)\{((?:[^{}]|\{[^{}]*\})*+)\}")


def _plain_blocks(text: str) -> tuple[str, int, int]:
    """The text as pgmpy needs it, and how many variables and tables it must find there."""
    text = _NOT_READ.sub(" ", text).rstrip()
    blocks: dict[str, list[str]] = {"network": [], "variable": [], "probability": []}
    position = 0
    while position < len(text):
        if not (block := _BLOCK.match(text, position)):
            found = " ".join(text[position : position + 200].split())[:60]
            raise ValueError(f"expected a whole network, variable or probability block, found {found!r}")
        header, body = " ".join(block[1].split()), " ".join(block[3].split())
        if re.search(r"(^|;) ?default\b", body):
            raise ValueError(f"{header} has a default row, which is not supported: list every row")
        rows = [row.replace(" ", "") for row in re.findall(r"(?:^|;) ?\(([^)]*)\)", body)]
        if len(set(rows)) < len(rows):
            raise ValueError(f"{header} lists a row twice")
        blocks[block[2]].append(f"{header} {{\n{body}\n}}\n")
        position = block.end()
    variables, tables = blocks["variable"], blocks["probability"]
    return "".join(["\n", *variables, *tables]), len(variables), len(tables)


@functools.cache
def _reader_class() -> Any:
    """pgmpy's, except that it builds its grammars once: they take a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about pgmpy's own imports
        from pgmpy.readwrite import BIFReader

    variables, tables = BIFReader.get_variable_grammar(None), BIFReader.get_probability_grammar(None)
    grammars = {"get_variable_grammar": lambda _: variables, "get_probability_grammar": lambda _: tables}
    return type("Reader", (BIFReader,), grammars)


def read_bif(text: str) -> Network:
    if not importlib.util.find_spec("pgmpy"):
        raise ValueError("BIF needs the 'pgmpy' extra: run 'pip install pgmpy'")
    plain, num_variables, num_tables = _plain_blocks(text)
    reader_class = _reader_class()
    try:
        reader = reader_class(string=plain)
    except Exception as error:  # it checks nothing, so a fault surfaces as any kind of error
        raise ValueError(
            f"pgmpy cannot read it, perhaps for a misspelt name or a short row ({summary(error)})"
        ) from None
    names = list(reader.variable_states)
    if len(names) != num_variables or len(reader.variable_cpds) != num_tables:
        raise ValueError("a variable is declared twice, or has two tables")
    numbers, states = {name: index for index, name in enumerate(names)}, list(reader.variable_states.values())
    tables = []
    for child, values in reader.variable_cpds.items():
        family = [*reader.variable_parents[child], child]
        for name in set(family) - numbers.keys():
            raise ValueError(f"the table of {child} names {name}, which is not declared")
        shape = [len(states[numbers[name]]) for name in family]
        if values.size != np.prod(shape, dtype=float):
            raise ValueError(f"the table of {child} has {values.size} entries, but needs {np.prod(shape)}")
        tables.append(Table(tuple(numbers[name] for name in family), values.T.reshape(shape)))
    return Network(names, states, tables, bayesian=True)
