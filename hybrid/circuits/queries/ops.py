"""Evaluating a circuit, as an op. It checks shapes and trusts the program's contents: layout.py sees to those."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.circuits.one_hot import one_hot_layout
from hybrid.circuits.queries import launches, reference, shapes
from hybrid.circuits.queries.call import Call
from hybrid.circuits.queries.semirings import DUAL, QUESTIONS, Answer
from hybrid.core.growth import Growth
from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.weights.arguments import check_tables


def _expected_given(call: Call) -> tuple[tuple[int, ...], torch.dtype] | None:
    if call.question.draws:
        return tuple(call.true.shape[:-1]), torch.int64
    if call.question.answer is Answer.GRADIENTS:
        return call.totals_shape, call.true.dtype
    return (tuple(call.true.shape), call.true.dtype) if call.question.semiring is DUAL else None


def _check(*args: Any) -> None:
    call = Call(*args)
    check_tables(call.true, call.false)
    if call.question_name not in QUESTIONS:
        raise ValueError(f"question must be one of {', '.join(QUESTIONS)}, not {call.question_name!r}")
    if not all(part.dtype == torch.int32 and part.is_contiguous() for part in (call.levels, call.starts, call.terms)):
        raise TypeError("levels, starts and terms must be contiguous int32 tensors")
    if not all(part is None or part.is_contiguous() for part in (call.schedule, call.records)):
        raise TypeError("schedule and records must be contiguous")
    if not (0 < call.value_levels < len(call.levels) and 0 < call.roots <= call.value_nodes < len(call.starts)):
        raise ValueError("value_levels, value_nodes and num_roots must count some of the program's levels and nodes")
    if call.question.draws and call.true.dtype != torch.float64:
        raise TypeError(f"log_true must be float64 for samples, not {call.true.dtype}")
    given = None if call.given is None else (tuple(call.given.shape), call.given.dtype)
    if given != (expected := _expected_given(call)):
        raise ValueError(f"given must be {expected} for the question {call.question_name!r}, not {given}")


def _evaluate(
    log_true: Tensor,
    log_false: Tensor,
    levels: Tensor,
    starts: Tensor,
    terms: Tensor,
    value_levels: int,
    value_nodes: int,
    question: str,
    given: Tensor | None = None,
    num_roots: int | None = None,
    schedule: Tensor | None = None,
    records: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log of the models' summed weight, [...], and its gradient by the two tables, [2, ..., variables].

    That is for the question "flows"; semirings.py has the others. `given` is a factor for each root's gradient, which
    a circuit of one root ignores, a direction, or a random int64 for each row. A row with NaN or +inf gives NaN.
    The other arguments are a Layout's.
    """
    program = levels, starts, terms, value_levels, value_nodes
    call = Call(log_true, log_false, *program, question, given, num_roots, schedule, records)
    _check(*call)
    with torch.no_grad():
        return reference.evaluate(call)


def _results(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    return call.true.new_empty(call.totals_shape), call.true.new_empty(call.answers_shape, dtype=call.answers_dtype)


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    layout = one_hot_layout(37).to(torch.device(make.device))
    for question, given in (("count", None), ("flows", None), ("best", None), ("covariance", make(5, 37))):
        yield make(5, 37), make(5, 37), *layout.program, question, given, None, layout.schedule, layout.records


circuit_evaluate = define_op(
    "circuit_evaluate",
    _evaluate,
    module="circuits",
    check=_check,
    fake=_results,
    samples=_samples,
    opaque=True,
    growth=Growth(
        added=("given", "num_roots", "schedule", "records"),
        is_new_form=lambda *args: not Call(*args).question.logs,
        hints=("schedule", "records"),
    ),
)

_SUITS = {"shared": shapes.fills_shared_tiles, "block": shapes.is_narrow}
for _rank, _variant in enumerate(shapes.SHAPES):
    circuit_evaluate.register(
        "ptx",
        _variant,
        launches.about_first_job(shapes.fits_shared) if _variant == "shared" else None,
        suits=launches.about_first_job(_SUITS[_variant]) if _variant in _SUITS else None,
        entry="circuit_evaluate",
        rank=_rank,
        planned=True,
    )(functools.partial(launches.plan, _variant))
