"""A probabilistic program or a network, and its answers by name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hybrid.circuits.programs.columns import ByName, keys_of
from hybrid.circuits.programs.description import Compiled
from hybrid.circuits.programs.evidence import Observable
from hybrid.circuits.programs.logic.compiling import Source
from hybrid.circuits.programs.model import Model, Question
from hybrid.circuits.programs.names import flat_names, unknown
from hybrid.circuits.programs.storing import write_program
from hybrid.runtime.faults import should_validate


class Answers(Mapping[str, Tensor]):
    """The probability of each query, [...], by name. `tensor` holds them all, [..., queries], in this order."""

    def __init__(self, model: Model, tensor: Tensor) -> None:
        self._queries, self._columns, self.tensor = model.queries, model.columns, tensor

    def __getitem__(self, name: str) -> Tensor:
        found = self._queries.find(name) if isinstance(name, str) else None
        if found is None:
            raise KeyError(unknown(str(name), "query", self._columns))
        return self.tensor[..., self._columns[found]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return repr(dict(self))


class Program:
    """A compiled ProbLog program or network. See `load_program`."""

    def __init__(self, compiled: Compiled, source: Source | None = None, observed: Sequence[str] = ()) -> None:
        self._model, self._source, self._observed = Model(*compiled), source, tuple(observed)
        for name in observed if source is None else ():
            self._model.observable(name)

    @property
    def device(self) -> torch.device:
        return self._model.circuit.device

    @property
    def queries(self) -> list[str]:
        """The names of the answers."""
        return list(self._model.description.queries)

    @property
    def evidence(self) -> dict[str, bool]:
        """The file's own."""
        return dict(self._model.description.evidence)

    @property
    def facts(self) -> dict[str, float | None]:
        """The file's probability of each fact that the answers may depend on; None for t(_)."""
        description = self._model.description
        return {
            name: description.probabilities[variable - 1] for name, variable in description.facts.items() if variable
        }

    @property
    def learnable(self) -> list[tuple[str, ...]]:
        """For each t(...) parameter, the facts that share it."""
        return [*map(tuple, self._model.description.learnable)]

    @property
    def states(self) -> dict[str, list[str]]:
        """Those of each variable of a network."""
        return {name: list(states) for name, states in self._model.description.states.items()}

    def to(self, device: torch.device | str | int) -> "Program":
        """The program on that device. This one stays where it is."""
        return Program(Compiled(self._model.circuit.to(device), self._model.description), self._source, self._observed)

    def probabilities(
        self,
        evidence: ByName | None = None,
        probabilities: ByName | None = None,
        *,
        keep_evidence: bool = True,
        validate: bool | None = None,
    ) -> Answers:
        """The probability of each query given the evidence, in float64, with gradients by the probabilities.

        Evidence maps an atom to True, False or None for unknown, and a network's variable to a state. It replaces the
        file's evidence on the same atom; without `keep_evidence`, all of it. Probabilities replace those of the facts
        that they name. Any value may be a batch, and a tuple of names takes a value of [..., names].
        With `validate=False` nothing waits for the device, and an impossible row is NaN.
        """
        model, question = self._ask(evidence, probabilities, keep_evidence)
        answers = Answers(model, question.answers())
        if should_validate(validate, self.device):
            question.check(may_be_impossible=False)
        return answers

    def log_likelihood(
        self,
        evidence: ByName | None = None,
        probabilities: ByName | None = None,
        *,
        keep_evidence: bool = True,
        validate: bool | None = None,
    ) -> Tensor:
        """The log of the probability of the evidence, [...]. Where it is -inf, the gradient is 0."""
        question = self._ask(evidence, probabilities, keep_evidence)[1]
        total = question.log_likelihood()
        if should_validate(validate, self.device):
            question.check(may_be_impossible=True)
        return total

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `load_program` reads without compiling, and without ProbLog or pgmpy."""
        write_program(Path(path), Compiled(self._model.circuit, self._model.description))

    def _observable(self, name: str) -> Observable:
        """For `hybrid infer`, which reads each cell by itself, so that a bad one costs only its row."""
        model = self._observing([name])
        return Observable(model.observable(name), model.description)

    def _ask(self, evidence: ByName | None, probabilities: ByName | None, keep: bool) -> tuple[Model, Question]:
        evidence, probabilities = ({} if given is None else given for given in (evidence, probabilities))
        model, keys = self._model, keys_of("evidence", evidence)
        if not model.has_planned(keys, keep):
            model = self._observing(flat_names(keys))
        return model, Question(model, evidence, probabilities, keep)

    def _observing(self, names: list[str]) -> Model:
        """Each derived atom that takes evidence enlarges the circuit, so it joins only once it is named."""
        model = self._model
        new = [name for name in names if model.observables.find(name) is None]
        if new and self._source is not None:
            observed = (*self._observed, *new)
            circuit, description = self._source.compile(observed)
            model = Model(circuit.to(self.device), description)
            for name in new:
                model.observables.get(name, "atom")  # down(X) compiles, but it is not one atom
            self._model, self._observed = model, observed
        return model

    def __repr__(self) -> str:
        return f"Program(queries={len(self.queries)}, facts={len(self.facts)}, device='{self.device}')"
