"""Plans for a fused function and its gradient. The dispatcher keeps one for each layout of arguments.

What the function reads, and the values of its numbers, can change under one layout. So a plan asks for the program at
each call, and keeps the launches of each program that it has met.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core.plans import PlanCache
from hybrid.emit.values import EmitError
from hybrid.fusion.gradient_launches import gradient_schedule
from hybrid.fusion.launches import Args, Call, forward_schedule
from hybrid.fusion.programs import MOST_PROGRAMS, Programs, Reading
from hybrid.runtime.tensors import tensors_in


class _Handover(threading.local):
    """Carries a reading across the dispatcher, which passes on only the arguments."""

    served: Reading | None = None  # by the latest forward plan
    to_differentiate: Reading | None = None  # for the gradient that is being computed


@dataclass(slots=True)
class _Prepared:
    reading: Reading
    launch: Callable[[Args], Any]


class GradientCall(NamedTuple):
    """The arguments of a gradient op."""

    args: tuple[Any, ...]  # the function's own
    autocast: bool
    incoming: Args  # a gradient or None for each output
    needed: Args  # a bool for each argument

    @classmethod
    def of(cls, call: Args) -> "GradientCall":
        *args, autocast, incoming, needed = call
        return cls(tuple(args), autocast, incoming, needed)


class Planner:
    def __init__(self, name: str, programs: Programs) -> None:
        self.name, self.programs, self.handover = name, programs, _Handover()

    def plan(self, *example: Any) -> Callable[..., Any]:
        """A call is the function's arguments, and then whether it is under autocast."""
        prepared, handover = PlanCache(most=MOST_PROGRAMS), self.handover

        def prepare(call: Args) -> _Prepared:
            *args, autocast = call
            reading = self.programs.read(args, autocast)
            if not (launch := prepared.get(key := _key(reading))):
                placed = Call(reading.program, reading.placement, args)
                launch = prepared.keep(key, forward_schedule(self.name, placed).prepare(placed.like))
            return _Prepared(reading, launch)

        # Already now, so that `explain` learns of a row that is too wide. But an unwatched function runs once a call.
        latest = None if self.programs.watch().gap else prepare(example)

        def run(*call: Any) -> Any:
            nonlocal latest
            known = latest  # another thread may replace it
            if known is None or not known.reading.serves(call):
                latest = known = prepare(call)
            reading = known.reading
            if reading.program.draws:
                seed = torch.randint(2**63 - 1, (), device=next(tensors_in(call)).device)
                reading = replace(reading, seed=(seed,))
            handover.served = reading
            return known.launch(call + reading.numbers + reading.seed)

        return run

    def plan_gradient(self, *example: Any) -> Callable[..., tuple[Tensor, ...]]:
        """It gives a tuple of the needed gradients."""
        prepared = PlanCache(most=MOST_PROGRAMS)

        def run(*given: Any) -> tuple[Tensor, ...]:
            call = GradientCall.of(given)
            reading = self.handover.to_differentiate or self.programs.read(call.args, call.autocast)
            if reading.program.draws and not reading.seed:
                raise EmitError(f"{self.name} has dropout, whose mask is lost under torch.compile with PTX forced")
            if not (launch := prepared.get(key := _key(reading))):
                placed = Call(reading.program, reading.placement, call.args)
                schedule = gradient_schedule(self.name, placed, call.incoming, call.needed)
                launch = prepared.keep(key, schedule.prepare(placed.like))
            return launch(call.args + reading.numbers + reading.seed, call.incoming)

        return run


def _key(reading: Reading) -> tuple[Any, ...]:
    return reading.program, reading.placement_text
