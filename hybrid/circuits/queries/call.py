"""The arguments of `circuit_evaluate`, by name."""

from typing import NamedTuple

import torch
from torch import Tensor

from hybrid.circuits.products import FIRST_LITERAL
from hybrid.circuits.queries.semirings import QUESTIONS, Answer, Question


class Call(NamedTuple):
    true: Tensor
    false: Tensor
    levels: Tensor
    starts: Tensor
    terms: Tensor
    value_levels: int
    value_nodes: int
    question_name: str
    given: Tensor | None
    num_roots: int | None
    schedule: Tensor | None
    records: Tensor | None

    @property
    def question(self) -> Question:
        return QUESTIONS[self.question_name]

    @property
    def roots(self) -> int:
        return self.num_roots or 1

    @property
    def leaves(self) -> int:
        return FIRST_LITERAL + 2 * self.true.shape[-1]

    @property
    def totals_shape(self) -> tuple[int, ...]:
        has_roots = self.num_roots is not None and not self.question.asks_one_root
        return (*self.true.shape[:-1], self.roots) if has_roots else tuple(self.true.shape[:-1])

    @property
    def answers_shape(self) -> tuple[int, ...]:
        return 0 if self.question.answer is Answer.NOTHING else 2, *self.true.shape

    @property
    def answers_dtype(self) -> torch.dtype:
        return torch.int64 if self.question.draws else self.true.dtype
