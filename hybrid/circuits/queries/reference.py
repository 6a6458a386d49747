"""Runs a circuit's program with torch, a level at a time, in float64. Slots are [parts of a number, slots, rows]."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.circuits.products import FIRST_LITERAL, ZERO
from hybrid.circuits.queries import wide
from hybrid.circuits.queries.call import Call
from hybrid.circuits.queries.semirings import DUAL, LARGEST, SAMPLES_A_ROW, Answer
from hybrid.circuits.queries.wide import EXPONENT, TANGENT, VALUE

CHUNK_VALUES = 2**22  # rows are taken in chunks of about this many slot and term values
_PLAIN_RANGE = 2.0**500  # no product of two numbers within it underflows or overflows


class _Level(NamedTuple):
    slots: slice
    widths: Tensor  # by node
    owners: Tensor  # by term: its node, counted from the start of the level
    left: Tensor  # by term, as is `right`: a factor's slot
    right: Tensor

    def reduce(self, terms: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(terms, how, lengths=self.widths, unsafe=True)  # its check would wait for the device

    def factors(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots.index_select(-2, self.left), slots.index_select(-2, self.right)


def is_bad_weight(log_weights: Tensor) -> Tensor:
    return ~(log_weights < math.inf)


def where_defined(flows: Tensor, total: Tensor) -> Tensor:
    return flows.masked_fill(total.isneginf()[..., None], 0).masked_fill(total.isnan()[..., None], math.nan)


def evaluate(call: Call) -> tuple[Tensor, Tensor]:
    program = _levels(call)
    rows, variables = call.true.shape[:-1].numel(), call.true.shape[-1]
    tables = torch.stack([call.true, call.false]).reshape(2, rows, variables)
    totals = call.true.new_empty(rows, 1 if call.question.asks_one_root else call.roots)
    answers = call.true.new_empty(call.answers_shape[0], rows, variables, dtype=call.answers_dtype)
    given = call.given.reshape(rows, -1) if call.given is not None and call.given.numel() else tables[0]
    own_roots = torch.arange(rows, device=totals.device) % call.roots
    size = (program[-1].slots.stop + max(len(level.left) for level in program)) * (8 if call.question.draws else 1)
    step = max(1, CHUNK_VALUES // size)
    for first in range(0, rows, step):
        chunk = slice(first, first + step)
        run = _heaviest if call.question.semiring is LARGEST else _summed
        found = run(call, program, tables[:, chunk].mT.double(), given[chunk].T, own_roots[chunk])
        totals[chunk] = found[0].T
        if found[1] is not None:
            answers[:, chunk] = found[1].mT
    return totals.reshape(call.totals_shape), answers.reshape(call.answers_shape)


def _levels(call: Call) -> list[_Level]:
    count = len(call.levels) - 1 if call.question.needs_derivatives else call.value_levels
    levels, widths = call.levels, call.starts.diff().long()
    in_level = torch.arange(len(widths), device=widths.device) - levels[:-1].repeat_interleave(levels.diff())
    sizes = call.starts[levels].diff().tolist()
    by_term = [each.split(sizes) for each in (in_level.repeat_interleave(widths), *call.terms.T.contiguous())]
    slots = itertools.starmap(slice, itertools.pairwise((levels + call.leaves).tolist()))
    return [_Level(*parts) for parts in zip(slots, widths.split(levels.diff().tolist()), *by_term, strict=True)][:count]


def _by_table(literals: Tensor) -> Tensor:
    return literals.unflatten(-2, (2, literals.shape[-2] // 2))


def _own(roots: Tensor, own_roots: Tensor) -> Tensor:
    return roots.take_along_dim(own_roots.view(*[1] * (roots.dim() - 1), -1), -2)


def _heaviest(call: Call, program: list[_Level], logs: Tensor, _: Tensor, own_roots: Tensor) -> tuple[Tensor, Tensor]:
    slots = logs.new_zeros(program[-1].slots.stop, logs.shape[-1])
    slots[ZERO] = -math.inf
    slots[FIRST_LITERAL : call.leaves] = logs.masked_fill(is_bad_weight(logs).any(0), math.nan).flatten(0, 1)
    for level in program:
        slots[level.slots] = level.reduce(torch.add(*level.factors(slots)), "max")
    used = _start_at(slots, call, own_roots)
    for level in reversed(program):
        _hand_down(level, used, torch.add(*level.factors(slots)))
    total = _own(slots[-call.roots :], own_roots)
    return total, where_defined(_by_table(used[FIRST_LITERAL : call.leaves]).mT.double(), total[0]).mT


def _start_at(slots: Tensor, call: Call, own_roots: Tensor) -> Tensor:
    """Marks of the slots that a model uses, [slots, models], of which only its root is set."""
    used = slots.new_zeros(slots.shape[-2], len(own_roots), dtype=torch.bool)
    return used.scatter_(0, own_roots[None] + len(used) - call.roots, True)


def _hand_down(level: _Level, used: Tensor, scores: Tensor) -> None:
    """Each used node uses the factors of its best term. A tie goes to the first, so that it is one model."""
    numbers = torch.arange(len(scores), dtype=scores.dtype, device=scores.device)[:, None]
    loses = scores < level.reduce(scores, "max").index_select(0, level.owners)
    best = level.reduce(torch.where(loses, math.inf, numbers), "min").long()
    for factors in (level.left, level.right):
        used.scatter_(0, torch.where(used[level.slots], factors[best], ZERO).long(), True)


def _summed(
    call: Call, program: list[_Level], tables: Tensor, given: Tensor, own_roots: Tensor
) -> tuple[Tensor, Tensor | None]:
    question, literals, values = call.question, slice(FIRST_LITERAL, call.leaves), call.leaves + call.value_nodes
    weights = wide.exp(tables) if question.logs else wide.normalised(tables, 0)
    weights[VALUE].masked_fill_(weights[VALUE].isnan().any(0), math.nan)  # the circuit may use only one of the two
    slots = tables.new_zeros(2 + (question.semiring is DUAL), program[-1].slots.stop + call.roots, tables.shape[-1])
    slots[:TANGENT, :FIRST_LITERAL] = wide.normalised(tables.new_tensor([[0], [1]]), 0)
    slots[:TANGENT, literals] = weights.flatten(1, 2)
    if question.semiring is DUAL:
        _by_table(slots[TANGENT, literals])[0] = weights[VALUE, 0] * given
    _run(program[: call.value_levels], slots)
    roots = slots[:, values - call.roots : values]
    asked = _own(roots, own_roots) if question.asks_one_root else roots
    totals = wide.log(asked) if question.logs else wide.real(asked[VALUE], asked[EXPONENT])
    if question.answer is Answer.NOTHING:
        return totals, None
    if question.draws:
        return totals, _draw(call, program, slots[:, :values], given, own_roots)

    if question.asks_one_root:
        seeds = wide.normalised((torch.arange(call.roots, device=slots.device)[:, None] == own_roots).double(), 0)
    elif question.logs:  # an impossible root passes no gradient, whatever it is given
        seeds = wide.normalised((given / roots[VALUE]).masked_fill(roots[VALUE] == 0, 0), -roots[EXPONENT])
    else:
        seeds = wide.normalised(given.double(), 0)
    slots[:TANGENT, -call.roots :] = seeds
    _run(program[call.value_levels :], slots)
    through = slots[:, -call.roots - (call.leaves - FIRST_LITERAL) : -call.roots]
    through = _by_table(wide.product(through, slots[:, literals]) if question.logs else through)
    if question.answer is Answer.GRADIENTS:
        return totals, wide.real(through[VALUE], through[EXPONENT])
    answers = wide.shares(through)
    if question.semiring is DUAL:
        means, spread = through[TANGENT] / through[VALUE], answers.prod(0)
        covariance = torch.where(spread > 0, spread * (means[0] - means[1]), spread)
        answers = torch.stack([covariance, -covariance])
    return totals, where_defined(answers.mT, totals[0]).mT


def _run(program: list[_Level], slots: Tensor) -> None:
    """Fills the levels' slots. Plain numbers are quicker and round alike, so they serve while they stay in range."""
    if not program:
        return
    if len(slots) == TANGENT and slots[EXPONENT].nan_to_num(neginf=0).abs_().max() < 500:
        plain = slots[VALUE] * wide.power_of_four(slots[EXPONENT])
        for level in program:
            plain[level.slots] = level.reduce(torch.mul(*level.factors(plain)), "sum")
        sizes = plain.abs().masked_fill_(plain == 0, 1)
        if sizes.min() > 1 / _PLAIN_RANGE and sizes.max() < _PLAIN_RANGE:
            filled = slice(program[0].slots.start, program[-1].slots.stop)
            slots[:, filled] = wide.normalised(plain[filled], 0)
            return
    for level in program:
        terms = wide.product(*level.factors(slots))
        top = level.reduce(terms[EXPONENT], "max")
        scale = wide.power_of_four(terms[EXPONENT] - top.index_select(0, level.owners))
        value, *tangent = (level.reduce(part * scale, "sum") for part in terms[::TANGENT])
        slots[:, level.slots] = wide.normalised(value, top.masked_fill(top.isposinf(), math.nan), *tangent)


def _draw(call: Call, program: list[_Level], slots: Tensor, seeds: Tensor, own_roots: Tensor) -> Tensor:
    """64 models a row, a bit for each. The heaviest term after Gumbel noise is one drawn by its weight."""
    generator = torch.Generator(slots.device).manual_seed(int(seeds[0, 0]))
    logs = wide.log(slots)
    used = _start_at(slots, call, own_roots.repeat_interleave(SAMPLES_A_ROW))
    for level in reversed(program):
        scores = torch.add(*level.factors(logs)).repeat_interleave(SAMPLES_A_ROW, 1)
        _hand_down(level, used, scores - torch.empty_like(scores).exponential_(generator=generator).log_())
    bits = used[FIRST_LITERAL : call.leaves].unflatten(1, (len(own_roots), SAMPLES_A_ROW)).long()
    return _by_table((bits << torch.arange(SAMPLES_A_ROW, device=bits.device)).sum(-1))
