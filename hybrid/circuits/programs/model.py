"""A compiled program on one device: from values by name, through a weight table, to the count of each root."""

import math
from typing import Any

import torch
from torch import Tensor

from hybrid import weights
from hybrid.circuits.circuit import Circuit
from hybrid.circuits.programs.columns import ByName, Key, common_batch, first_place, keys_of, remembered
from hybrid.circuits.programs.description import Description
from hybrid.circuits.programs.evidence import EvidencePlan
from hybrid.circuits.programs.facts import FactPlan
from hybrid.circuits.programs.names import Names, flat_names
from hybrid.runtime.faults import DataError

_LARGEST_LOG = 700  # whose exp is still a float


class Model:
    def __init__(self, circuit: Circuit, description: Description) -> None:
        self.circuit, self.description = circuit, description
        self.observables = Names([*description.states, *description.atoms])
        self.queries = Names(description.queries)
        self.columns = {name: column for column, name in enumerate(description.queries)}
        self._facts = Names(description.facts)
        self._plans: dict[Any, Any] = {}
        with torch.inference_mode(False):
            variables = torch.arange(1, len(description.probabilities) + 1, dtype=torch.int32, device=circuit.device)
            self._leaves, self._choices = variables[: description.num_leaves], variables[description.num_leaves :]
            self._ones = torch.ones(len(self._choices), dtype=torch.float64, device=circuit.device)

    def has_planned(self, evidence_keys: tuple[Key, ...], keep_evidence: bool) -> bool:
        return (evidence_keys, keep_evidence) in self._plans

    def observable(self, name: str) -> str:
        if self.description.states:
            return self.observables.get(name, "variable or state")
        return self.observables.get(name, "atom", ": a saved program observes only what it was compiled to observe")

    def evidence_plan(self, keys: tuple[Key, ...], keep: bool) -> EvidencePlan:
        def plan() -> EvidencePlan:
            names = [*map(self.observable, flat_names(keys))]
            return EvidencePlan(keys, names, self.description, keep, self.circuit.device)

        return remembered(self._plans, (keys, keep), plan)

    def fact_plan(self, keys: tuple[Key, ...]) -> FactPlan:
        def plan() -> FactPlan:
            fixed_tables = self.description.states and not self.description.facts
            advice = ": a network's entries have names only with learn_tables=True" if fixed_tables else ""
            names = [self._facts.get(name, "probabilistic fact", advice) for name in flat_names(keys)]
            return FactPlan(keys, names, self.description, self.circuit.device)

        return remembered(self._plans, (keys, "facts"), plan)

    def log_counts(self, probabilities: Tensor, literals: Tensor | None) -> Tensor:
        """[..., roots]. Nothing waits for the device: bad data gives NaN."""
        given: dict[str, Any] = {}
        leaves = self.description.num_leaves
        if leaves:
            given.update(leaf_vars=self._leaves, leaf_probs=probabilities[..., :leaves])
        if len(self._choices) or not leaves:
            given.update(choice_vars=self._choices, choice_true=probabilities[..., leaves:], choice_false=self._ones)
        table = weights.build(self.circuit.num_vars, evidence=literals, validate=False, **given)
        return self.circuit.log_wmc(table.log_true, table.log_false, validate=False)

    def scaled_counts(self, probabilities: Tensor, literals: Tensor | None, log_total: Tensor) -> Tensor:
        """[..., roots], with the first near 1. On plain weights, since the log of 0 has lost the slope there."""
        num_vars, leaves = self.circuit.num_vars, self.description.num_leaves
        allowed = weights.build(num_vars, evidence=literals, validate=False, device=self.circuit.device)
        # A model takes one weight of each variable, so this scales all counts alike. Long evidence cannot underflow.
        scale = (log_total[..., None] / -num_vars).nan_to_num(0, 0, 0).clamp_max(_LARGEST_LOG).exp()
        true, false = probabilities, 1 - probabilities[..., :leaves]
        true, false = (torch.nn.functional.pad(each, (0, num_vars - each.shape[-1]), value=1) for each in (true, false))
        true, false = true * (scale * allowed.log_true.exp()), false * (scale * allowed.log_false.exp())
        return self.circuit.wmc(true, false, validate=False)


class Question:
    """One call's evidence and probabilities, counted."""

    def __init__(self, model: Model, evidence: ByName, probabilities: ByName, keep: bool) -> None:
        self._model, self._evidence, self._facts = model, evidence, probabilities
        self._evidence_plan = model.evidence_plan(keys_of("evidence", evidence), keep)
        self._fact_plan = model.fact_plan(keys_of("probabilities", probabilities))
        self._literals = self._evidence_plan.literals(evidence)
        self._probabilities = self._fact_plan.probabilities(probabilities)
        if self._literals is not None:
            common_batch({"the evidence": self._literals, "the probabilities": self._probabilities})
        self._logs = model.log_counts(self._probabilities.detach(), self._literals)

    def answers(self) -> Tensor:
        """[..., queries], with NaN in an impossible row."""
        answers = (self._logs[..., 1:] - self._logs[..., :1]).exp_().clamp_max_(1)
        if not self._probabilities.requires_grad:
            return answers
        counts = self._counts()
        return _with_slope(answers, counts[..., 1:] / counts[..., :1])

    def log_likelihood(self) -> Tensor:
        total = self._logs[..., 0]
        if not self._model.description.normalized:
            total = total - self._model.log_counts(self._probabilities, None)[..., 0]
        return _with_slope(total, self._counts()[..., 0].log()) if self._probabilities.requires_grad else total

    def check(self, may_be_impossible: bool) -> None:
        """One wait for the device, unless something is wrong."""
        totals = self._logs[..., :1]
        if not totals.numel() or math.isfinite(totals.min().item()):
            return
        self._evidence_plan.raise_fault(self._evidence)
        self._fact_plan.raise_fault(self._facts)
        if not may_be_impossible:
            row = first_place(~totals.isfinite())[2]
            raise DataError(f"the evidence{row} is impossible: its probability is 0")

    def _counts(self) -> Tensor:
        """An impossible row is all 1, so that it passes no gradient and spoils no other row's."""
        counts = self._model.scaled_counts(self._probabilities, self._literals, self._logs[..., 0])
        return counts.masked_fill(self._logs[..., :1].isneginf(), 1)


def _with_slope(value: Tensor, same_value: Tensor) -> Tensor:
    """The bits of the first, whether or not gradients are on, and the gradient of the second."""
    return value + (same_value - same_value.detach())
