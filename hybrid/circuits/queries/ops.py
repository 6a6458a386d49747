"""Evaluating a circuit, as an op. It checks shapes and trusts the program's contents: layout.py sees to those."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.circuits.one_hot import one_hot_layout
from hybrid.circuits.queries import launches, reference
from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.weights.arguments import check_tables


def _check(*args: Any) -> None:
    log_true, log_false, levels, starts, terms, value_levels, value_nodes, question = args
    check_tables(log_true, log_false)
    if question not in launches.QUESTIONS:
        raise ValueError(f"question must be one of {', '.join(launches.QUESTIONS)}, not {question!r}")
    if not all(part.dtype == torch.int32 and part.is_contiguous() for part in (levels, starts, terms)):
        raise TypeError("levels, starts and terms must be contiguous int32 tensors")
    if not (0 < value_levels < len(levels) and 0 < value_nodes < len(starts)):
        raise ValueError("value_levels and value_nodes must count some of the program's levels and nodes")


def _evaluate(
    log_true: Tensor,
    log_false: Tensor,
    levels: Tensor,
    starts: Tensor,
    terms: Tensor,
    value_levels: int,
    value_nodes: int,
    question: str,
) -> tuple[Tensor, Tensor]:
    """The log of the models' summed weight, [...], and its gradient by the two tables, [2, ..., variables].

    That is for the question "flows". "count" leaves the gradient out, and "best" takes the heaviest model alone.
    A row with NaN or +inf gives NaN. The other arguments are a Layout's.
    """
    _check(log_true, log_false, levels, starts, terms, value_levels, value_nodes, question)
    with torch.no_grad():
        return reference.evaluate(log_true, log_false, levels, starts, terms, value_levels, question)


def _results(log_true: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, question = args
    tables = 0 if question == "count" else 2
    return log_true.new_empty(log_true.shape[:-1]), log_true.new_empty(tables, *log_true.shape)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    layout = one_hot_layout(37).to(torch.device(make.device))
    for question in launches.QUESTIONS:
        yield make(5, 37), make(5, 37), *layout.program, question


circuit_evaluate = define_op(
    "circuit_evaluate", _evaluate, module="circuits", check=_check, fake=_results, samples=_samples, opaque=True
)

for _rank, _variant in enumerate(launches.SHAPES):
    circuit_evaluate.register(
        "ptx",
        _variant,
        launches.fits_shared if _variant == "shared" else None,
        suits={"shared": launches.fills_shared_tiles, "block": launches.is_narrow}.get(_variant),
        entry="circuit_evaluate",
        rank=_rank,
        planned=True,
    )(functools.partial(launches.plan, _variant))
