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
from hybrid.fusion.nodes import Node, Placement, Trace, structure_of
from hybrid.fusion.scalars import Scalar
from hybrid.fusion.tracing import is_number, trace
from hybrid.fusion.watching import Watch, watch_of

MOST_PROGRAMS = 256  # of one function
MOST_LIFTED = 64  # numbers, since a kernel's parameters are limited to 4 KiB


@dataclass(slots=True)
class Reading:
    """The function at one call."""

    program: Trace
    placement: Placement | None
    numbers: tuple[Any, ...]  # the program takes them after the arguments, and then the seed
    watch: Watch  # from before the trace
    serves: Callable[
        [Sequence[Any]], bool
    ]  # whether it is known to hold for other arguments of the same types and shapes
    seed: tuple[Tensor, ...] = ()  # of one forward pass that draws
    placement_text: str = ""  # as a key, since slices have no hash before Python 3.12

    def __post_init__(self) -> None:
        self.placement_text = self.placement_text or repr(self.placement)

    def computes_as(self, other: "Reading") -> bool:
        same_call = repr(self.numbers) == repr(other.numbers) and self.placement_text == other.placement_text
        return same_call and _key(self.program) == _key(other.program)

    def fits(self, args: Sequence[Any]) -> bool:
        views = self.placement.inputs if self.placement else ()
        return all(arg.shape == view.whole for arg, view in zip(args, views, strict=False) if isinstance(arg, Tensor))


class Programs:
    """`function` takes the `parameters` by position, and calls `source`, which is the user's.

    `owned` gives the tensors that `source` holds, and that `function` replaces by its arguments.
    """

    def __init__(
        self, function: Callable[..., Any], parameters: Sequence[str], source: Any, owned: Callable[[], Any]
    ) -> None:
        self._function, self._parameters, self._source, self._owned = function, parameters, source, owned
        self._watch: Watch | None = None
        self._readings, self._programs = PlanCache(most=MOST_PROGRAMS), PlanCache(most=MOST_PROGRAMS)

    def watch(self) -> Watch:
        watch = self._watch
        if watch is None or not watch.holds():
            watch = self._watch = watch_of(self._source, self._owned())
            self._readings.clear()
        return watch

    def read(self, args: Sequence[Any], autocast: bool) -> Reading:
        watch = self.watch()
        if watch.gap:
            traced = self._trace(args, autocast, real_numbers=True)
            numbers = _lift_numbers(traced)
            return Reading(self._program(traced), traced.placement, numbers, watch, lambda args: False)
        kinds = autocast, *map(_kind, args)
        known = self._readings.get(kinds, ())
        for reading in known:
            if reading.fits(args) and reading.serves(args):
                return reading
        traced = self._trace(args, autocast, watch.sees_types)
        numbers = _lift_numbers(traced) if traced.reads_sizes else ()  # so that a new size needs no new kernel
        reading = Reading(self._program(traced), traced.placement, numbers, watch, _test(watch, traced.fixed, args))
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
    return structure_of(traced.nodes, traced.outputs), traced.several


def _lift_numbers(traced: Trace) -> tuple[Any, ...]:
    """Turns the trace's numbers into parameters, so that new values need no new kernel, and returns them."""
    places = [(node, name) for node in traced.nodes for name in node.operands if _may_vary(node, name)][:MOST_LIFTED]
    given = [node.operands[name] for node, name in places]
    numbers = tuple(float(each) if isinstance(each, float) else int(each) for each in given)
    for at, (node, name) in enumerate(places):
        node.operands[name] = Scalar.at(at - len(numbers) - traced.draws, f"number{at}", numbers[at])
    return numbers


def _may_vary(node: Node, name: str) -> bool:
    value, whole = node.operands[name], torch.iinfo(torch.int64)
    if (
        type(value) is Scalar
        or not is_number(value)
        or (isinstance(value, int) and not whole.min <= value <= whole.max)
    ):
        return False
    # A small constant power is a few products or a root, and integers have no other.
    return name != "exponent" or (node.dtype.is_floating_point and not (abs(value) <= 4 and value % 0.5 == 0))
