"""Plans for a fused function and its gradient. The dispatcher keeps one for each layout of arguments.

What the function reads, and the values of its numbers, can change under one layout. So a plan asks for the program at
each call, and keeps the launches of each program that it has met.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core.plans import PlanCache
from hybrid.fusion.launches import Args, forward_launches, gradient_launches
from hybrid.fusion.programs import MOST_PROGRAMS, Programs, Reading
from hybrid.fusion.tracing import Trace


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
        latest: _Prepared | None = None

        def run(*call: Any) -> Any:
            nonlocal latest
            known = latest  # another thread may replace it
            if known is None or not known.reading.serves(call):
                *args, autocast = call
                reading = self.programs.read(args, autocast)
                traced = reading.program
                launch = prepared.get(traced) or prepared.keep(traced, self._forward(traced, args))
                latest = known = _Prepared(reading, launch)
            handover.served = reading = known.reading
            return known.launch(call + reading.numbers)

        return run

    def _forward(self, traced: Trace, args: Args) -> Callable[[Args], Any]:
        launches = list(forward_launches(self.name, traced, args))
        if not traced.several:
            return launches[0].prepare(args, several=False)
        runs = [launch.prepare(args) for launch in launches]
        order = [output for launch in launches for output in launch.outputs]
        places = [order.index(output) for output in range(len(order))]

        def run_all(args: Args) -> tuple[Tensor, ...]:
            results = [result for run in runs for result in run(args)]
            return tuple([results[place] for place in places])

        return run_all

    def plan_gradient(self, *example: Any) -> Callable[..., tuple[Tensor, ...]]:
        """It gives a tuple of the needed gradients."""
        prepared = PlanCache(most=MOST_PROGRAMS)

        def run(*given: Any) -> tuple[Tensor, ...]:
            call = GradientCall.of(given)
            reading = self.handover.to_differentiate or self.programs.read(call.args, call.autocast)
            traced = reading.program
            launch = prepared.get(traced) or prepared.keep(traced, self._gradient(traced, call))
            return launch(call.args + reading.numbers, call.incoming)

        return run

    def _gradient(self, traced: Trace, call: GradientCall) -> Callable[[Args, Args], tuple[Tensor, ...]]:
        shapes = {position: call.args[position].shape for position, wanted in enumerate(call.needed) if wanted}
        launches = list(gradient_launches(self.name, traced, call.args, call.incoming, call.needed))
        runs = [launch.prepare(call.args) for launch in launches]

        def run_all(args: Args, incoming: Args) -> tuple[Tensor, ...]:
            found: dict[int, Tensor] = {}
            for launch, run in zip(launches, runs, strict=True):
                for position, gradient in zip(launch.formula.wanted, run(args, incoming), strict=True):
                    if shapes[position] != launch.shape:
                        gradient = gradient.sum_to_size(shapes[position])
                    found[position] = found[position] + gradient if position in found else gradient
            return tuple(found[at].to(args[at].dtype) if at in found else no_gradient(args[at]) for at in shapes)

        return run_all


def no_gradient(like: Tensor) -> Tensor:
    """Zeros, since a traced op must return tensors, with a mark that an eager backward pass turns into None."""
    zeros = torch.zeros_like(like)
    zeros.is_no_gradient = True  # type: ignore[attr-defined]
    return zeros
