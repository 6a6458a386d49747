"""What a function computes now.

If a watch covers all that it reads, a trace serves until the watch breaks. Otherwise it is traced at every call.
Either way equal traces become one program, so that a kernel is assembled once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hybrid.core.plans import PlanCache
from hybrid.fusion.scalars import Scalar, key_of
from hybrid.fusion.tracing import Node, Trace, is_number, trace
from hybrid.fusion.watching import Watch, watch_of

MOST_PROGRAMS = 256  # of one function
MOST_LIFTED = 64  # numbers, since a kernel's parameters are limited to 4 KiB


@dataclass(slots=True)
class Reading:
    """The function at one call."""

    program: Trace
    numbers: tuple[Any, ...]  # the program takes them after the arguments
    watch: Watch  # from before the trace
    serves: Callable[[Sequence[Any]], bool]  # whether it is known to hold for other arguments of the same types

    def computes_as(self, other: "Reading") -> bool:
        return _key(self.program) == _key(other.program) and repr(self.numbers) == repr(other.numbers)


class Programs:
    """`function` takes the `parameters` by position, and calls `source`, which is the user's."""

    def __init__(self, function: Callable[..., Any], parameters: Sequence[str], source: Any) -> None:
        self._function, self._parameters, self._source = function, parameters, source
        self._watch: Watch | None = None
        self._readings, self._programs = PlanCache(most=MOST_PROGRAMS), PlanCache(most=MOST_PROGRAMS)

    def watch(self) -> Watch:
        watch = self._watch
        if watch is None or not watch.holds():
            watch = self._watch = watch_of(self._source)
            self._readings.clear()
        return watch

    def read(self, args: Sequence[Any], autocast: bool) -> Reading:
        watch = self.watch()
        if watch.gap:
            traced = self._trace(args, autocast, real_numbers=True)
            numbers = _lift_numbers(traced)
            return Reading(self._program(traced), numbers, watch, lambda args: False)
        kinds = autocast, *map(_kind, args)
        known = self._readings.get(kinds, ())
        for reading in known:
            if reading.serves(args):
                return reading
        traced = self._trace(args, autocast, watch.sees_types)
        reading = Reading(self._program(traced), (), watch, _test(watch, traced.fixed, args))
        self._readings.keep(kinds, (reading, *known[:MOST_PROGRAMS]))
        return reading

    def _trace(self, args: Sequence[Any], autocast: bool, real_numbers: bool) -> Trace:
        return trace(self._function, dict(zip(self._parameters, args, strict=True)), autocast, real_numbers)

    def _program(self, traced: Trace) -> Trace:
        key = _key(traced)
        return self._programs.get(key) or self._programs.keep(key, traced)


def _kind(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.dim() == 0
    return type(value) if is_number(value) else repr(value)


def _test(watch: Watch, fixed: Sequence[int], example: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    holds, held = watch.holds, [repr(example[at]) for at in fixed]
    return (lambda args: [repr(args[at]) for at in fixed] == held and holds()) if fixed else holds


def _key(traced: Trace) -> Hashable:
    """Equal for traces that compute the same."""
    places = {node: place for place, node in enumerate(traced.nodes)}

    def describe(node: Node) -> Hashable:
        operands = ((name, places[its] if type(its) is Node else key_of(its)) for name, its in node.operands.items())
        return node.op, node.dtype, node.common, node.sources, *operands

    return tuple(map(describe, traced.nodes)), tuple(places[node] for node in traced.outputs), traced.several


def _lift_numbers(traced: Trace) -> tuple[Any, ...]:
    """Turns the trace's numbers into parameters, so that new values need no new kernel, and returns them."""
    places = [(node, name) for node in traced.nodes for name in node.operands if _may_vary(node, name)][:MOST_LIFTED]
    given = [node.operands[name] for node, name in places]
    numbers = tuple(float(each) if isinstance(each, float) else int(each) for each in given)
    for at, (node, name) in enumerate(places):
        node.operands[name] = Scalar.at(at - len(numbers), f"number{at}", numbers[at])
    return numbers


def _may_vary(node: Node, name: str) -> bool:
    value, whole = node.operands[name], torch.iinfo(torch.int64)
    if not is_number(value) or (isinstance(value, int) and not whole.min <= value <= whole.max):
        return False
    # A small constant power is a few products or a root, and integers have no other.
    return name != "exponent" or (node.dtype.is_floating_point and not (abs(value) <= 4 and value % 0.5 == 0))
