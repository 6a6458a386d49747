"""`tune`: checks and times the candidates for a call, and keeps the winner."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hybrid.core import dispatch, tuning_file, tuning_keys
from hybrid.core.op import Op
from hybrid.core.tuning_file import Tuned
from hybrid.measure import inspection
from hybrid.measure.inspection import Comparison, Measurement, Trial, relative_error
from hybrid.runtime.devices import is_capturing
from hybrid.runtime.messages import summary
from hybrid.runtime.tensors import tensors_in

_MARGIN = 1.03  # a smaller lead over the static choice may be noise


@dataclass(frozen=True)
class Tuning:
    """`winner` is a backend, or backend:variant. If it was not saved to the file, `unsaved` says why."""

    op: str
    winner: str
    measurements: Comparison
    gradient: bool  # the times and errors include the backward pass
    unsaved: str | None

    @property
    def backend(self) -> str:
        return self.winner.partition(":")[0]

    def __str__(self) -> str:
        passes = ", forward and backward" if self.gradient else ""
        note = f" (not saved: {self.unsaved})" if self.unsaved else ""
        return f"{self.op}{passes}: {self.winner} wins{note}\n{self.measurements}"


def tune(op: Op | str, /, *args: Any, **kwargs: Any) -> Tuning:
    """Checks and times each kernel and the reference on copies of these arguments.

    The fastest that is accurate then serves calls of this size class, here at once and in later processes.
    """
    op, bound = inspection.bound_call(op, args, kwargs)
    result = tune_call(op, bound)
    timed = any(row.skipped is None or row.fault for row in result.measurements.values())
    if result.unsaved and (tuning_file.location() or not timed):
        warnings.warn(f"the tuning of {op.name} is not saved: {result.unsaved}", stacklevel=2)
    return result


def tune_call(op: Op, args: Sequence[Any]) -> Tuning:
    """Takes every argument by position, and leaves it to the caller to report what was not saved."""
    static = dispatch.select(op, args, "auto", tuned=False).kernel.label
    judged, gradient = dispatch.candidates(op, args, None), dispatch.needs_gradient(op, args)
    if sum(not obstacle for _, obstacle in judged) == 1:
        rows = {entry.label: Measurement(entry.label, skipped=why or "it has no rival") for entry, why in judged}
        reasons = "; ".join(dict.fromkeys(why for _, why in judged if why)) or "the op has none"
        return Tuning(op.name, static, Comparison(rows), gradient, f"no kernel can serve the call: {reasons}")
    first = next(tensors_in(args))
    if is_capturing(first.device):
        raise RuntimeError("tune waits for the GPU, which a CUDA graph cannot capture; tune before the capture")

    trial, results = Trial(op, args, gradient, isolated=True), Comparison()
    by_torch = trial.reference_outputs()
    contract = _Contract(by_torch, trial.exact, max(tensor.numel() for tensor in tensors_in(args)))
    for entry, obstacle in judged:
        if obstacle:
            results[entry.label] = Measurement(entry.label, skipped=obstacle)
        elif entry.function is op.call_reference:
            results[entry.label] = trial.measure(entry)
        else:
            try:
                results[entry.label] = trial.measure(entry, contract.breach)
            except torch.OutOfMemoryError:
                raise  # it says more about this moment than about the kernel
            except Exception as error:
                why = f"it raised {summary(error)}"
                results[entry.label] = Measurement(entry.label, skipped=why, fault=why)

    ms = {label: row.ms for label, row in results.items() if row.ms is not None}
    faults = {label: row.fault for label, row in results.items() if row.fault}
    winner = min(
        (label for label in ms if label not in faults), key=lambda at: ms[at] / (_MARGIN if at == static else 1)
    )
    tuned = Tuned(winner, ms, faults, tuning_keys.fingerprint(op))
    unsaved = tuning_file.remember(tuning_keys.key_of(op, args, first, gradient), tuned)
    return Tuning(op.name, winner, results, gradient, unsaved)


@dataclass(frozen=True)
class _Contract:
    """Against float64, each result has at most twice torch's own error."""

    by_torch: list[torch.Tensor]
    exact: list[torch.Tensor]
    terms: int  # the most that one result can sum

    def breach(self, outputs: list[torch.Tensor]) -> str | None:
        if [(got.shape, got.dtype) for got in outputs] != [(own.shape, own.dtype) for own in self.by_torch]:
            return "its results differ from torch's in number, shape or dtype"
        for got, own, exact in zip(outputs, self.by_torch, self.exact, strict=True):
            ours, theirs, least = relative_error(got, exact), relative_error(own, exact), self._roundings(got.dtype)
            if math.isinf(theirs):  # torch overflowed: so may the kernel, in the same places, or it may do better
                held = ours <= 2 * least or relative_error(got, own) <= 4 * least
            else:
                held = ours <= max(2 * theirs, least)
            if not held:
                return f"its error is {ours:.1e}, and torch's is {theirs:.1e}"
        return None

    def _roundings(self, dtype: torch.dtype) -> float:
        """Always allowed, since torch can be exact by luck. In float64, torch is its own reference."""
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        limits = torch.finfo(dtype)
        return {32: 2, 64: max(16, self.terms**0.5)}.get(limits.bits, 0.5) * limits.eps
