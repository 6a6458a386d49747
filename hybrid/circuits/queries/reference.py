"""Runs a circuit's program with torch, a level at a time, in float64."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.circuits.products import FIRST_LITERAL, ONE, ZERO

CHUNK_VALUES = 2**24  # rows are taken in chunks of about this many slot and term values


class _Level(NamedTuple):
    slots: slice
    widths: Tensor  # by node
    owners: Tensor  # by term: its node, counted from the start of the level
    left: Tensor  # by term, as is `right`: a factor's slot
    right: Tensor


def is_bad_weight(log_weights: Tensor) -> Tensor:
    return ~(log_weights < math.inf)


def shares(true: Tensor, false: Tensor) -> Tensor:
    """Each of two log weights over their sum, stacked."""
    return torch.sigmoid(torch.stack([true - false, false - true]))


def where_defined(flows: Tensor, total: Tensor) -> Tensor:
    return flows.masked_fill(total.isneginf()[..., None], 0).masked_fill(total.isnan()[..., None], math.nan)


def evaluate(
    log_true: Tensor, log_false: Tensor, levels: Tensor, starts: Tensor, terms: Tensor, value_levels: int, question: str
) -> tuple[Tensor, Tensor]:
    *batch, variables = log_true.shape
    program = _levels(levels, starts, terms, FIRST_LITERAL + 2 * variables)
    if question != "flows":
        program = program[:value_levels]
    total = log_true.new_empty(math.prod(batch))
    flows = log_true.new_empty(0 if question == "count" else 2, len(total), variables)
    rows = max(1, CHUNK_VALUES // (program[-1].slots.stop + max(len(level.left) for level in program)))
    true, false = (table.reshape(len(total), variables) for table in (log_true, log_false))
    for first in range(0, len(total), rows):
        chunk = slice(first, first + rows)
        values = _run(program, true[chunk].T, false[chunk].T, question == "best")
        total[chunk] = root = values[program[value_levels - 1].slots.start]
        literals = slice(FIRST_LITERAL, FIRST_LITERAL + 2 * variables)
        if question == "best":
            flows[:, chunk] = where_defined(_by_table(_best_model(program, values)[literals].double()), root)
        elif question == "flows":
            through = values[literals] + values[len(values) - 2 * variables :]
            flows[:, chunk] = where_defined(shares(*_by_table(through)), root)
    return total.reshape(batch), flows.reshape(len(flows), *log_true.shape)


def _by_table(literals: Tensor) -> Tensor:
    return literals.unflatten(0, (2, len(literals) // 2)).mT


def _levels(levels: Tensor, starts: Tensor, terms: Tensor, leaves: int) -> list[_Level]:
    widths = starts.diff().long()
    in_level = torch.arange(len(widths), device=starts.device) - levels[:-1].repeat_interleave(levels.diff())
    by_term = [each.split(starts[levels].diff().tolist()) for each in (in_level.repeat_interleave(widths), *terms.T)]
    slots = itertools.starmap(slice, itertools.pairwise((levels + leaves).tolist()))
    return [_Level(*parts) for parts in zip(slots, widths.split(levels.diff().tolist()), *by_term, strict=True)]


def _reduce(values: Tensor, how: str, level: _Level) -> Tensor:
    return torch.segment_reduce(values, how, lengths=level.widths, unsafe=True)  # its check would wait for the device


def _terms(level: _Level, values: Tensor) -> Tensor:
    return values.index_select(0, level.left).add_(values.index_select(0, level.right))


def _run(program: list[_Level], true: Tensor, false: Tensor, maximum: bool) -> Tensor:
    """The log of every slot, [slots, rows]."""
    values = true.new_empty(program[-1].slots.stop, true.shape[1], dtype=torch.float64)
    values[ZERO], values[ONE] = -math.inf, 0
    bad = is_bad_weight(true) | is_bad_weight(false)
    values[FIRST_LITERAL : program[0].slots.start] = torch.stack([true, false]).masked_fill(bad, math.nan).flatten(0, 1)
    for level in program:
        terms = _terms(level, values)
        largest = _reduce(terms, "max", level)
        if not maximum:
            scaled = terms.sub_(largest.nan_to_num(neginf=0).index_select(0, level.owners)).exp_()
            largest += _reduce(scaled, "sum", level).log_()
        values[level.slots] = largest
    return values


def _best_model(program: list[_Level], values: Tensor) -> Tensor:
    """The slots that the heaviest model uses. A tie goes to the first term, so that it is one model."""
    used = torch.zeros_like(values, dtype=torch.bool)
    used[-1] = True
    for level in reversed(program):
        terms = _terms(level, values)
        numbers = torch.arange(len(terms), dtype=terms.dtype, device=terms.device)[:, None]
        loses = terms < values[level.slots].index_select(0, level.owners)
        best = _reduce(torch.where(loses, math.inf, numbers), "min", level).long()
        for factors in (level.left, level.right):
            used.scatter_(0, torch.where(used[level.slots], factors[best], ZERO).long(), True)
    return used
