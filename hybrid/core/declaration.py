"""What an op declares about itself. Dispatch, autograd, tracing, the contract tests and the benchmarks read this."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hybrid.core import signatures
from hybrid.core.growth import Growth, Older
from hybrid.core.plans import PlanCache
from hybrid.core.registry import KernelEntry
from hybrid.core.signatures import Function


class Declaration:
    """The options of `define_op`, in the form that a call needs. `Op` supplies the ways to call it."""

    call: Function  # takes every argument by position
    operator: Function
    in_place_operator: Function

    def __init__(
        self,
        name: str,
        reference: Function,
        *,
        backward: Function | None = None,
        samples: Callable[[Any], Iterable[tuple[Any, ...]]] | None = None,
        module: str = "user",
        mutates: Sequence[str] = (),
        scratch: Sequence[str] = (),
        saves: Sequence[str] | Callable[..., Sequence[str]] | None = None,
        varying: Sequence[str] = (),
        check: Function | None = None,
        autocast: Function | None = None,
        fake: Function | None = None,
        fusible: bool = False,
        opaque: bool = False,
        unused_gradients_are_none: bool = False,
        bench: Callable[[Any, int], tuple[Any, ...]] | None = None,
        bytes_moved: Callable[..., int] | None = None,
        growth: Growth | None = None,
    ) -> None:
        self.name, self.module, self.reference, self.backward = name, module, reference, backward
        self.signature = _plain_signature(name, reference)
        self.parameters = tuple(self.signature.parameters)
        self.older = growth and Older(self.signature, growth)
        named = () if callable(saves) else saves or ()
        if unknown := {*mutates, *varying, *(n for n in named if not n.startswith("result"))} - {*self.parameters}:
            raise ValueError(f"{name} has no parameter {', '.join(sorted(unknown))}")
        self.samples, self.bench, self.bytes_moved = samples, bench, bytes_moved
        self.varying, self.fusible, self.opaque = tuple(varying), fusible, opaque
        self.unused_gradients_are_none = unused_gradients_are_none
        self.check, self.autocast, self.fake = (hook and self.by_position(hook) for hook in (check, autocast, fake))
        self.mutates = tuple(map(self.parameters.index, mutates))
        self.varying_positions = frozenset(map(self.parameters.index, varying))
        self.scratch = tuple(map(self.parameters.index, scratch))
        everything = (*self.parameters, "result") if backward else self.parameters
        self.saves = saves if callable(saves) else frozenset(everything if saves is None else saves)
        self.composite: KernelEntry | None = None
        self.replaced = False
        self.backward_takes_needed = backward is not None and "needed" in signatures.keyword_only(backward)
        self.backward_by_position = backward and self.by_position(backward, leading=2)
        self.call_reference = self.by_position(reference)
        self.plans, self.cannot_launch = PlanCache((module, name)), PlanCache((module, name))

    def by_position(self, function: Function, leading: int = 0) -> Function:
        return signatures.by_position(function, self.parameters, leading)

    def written(self, args: Sequence[Any]) -> list[int]:
        """The positions of the arguments that this call writes to."""
        return [position for position in self.mutates if args[position] is not None]


def _plain_signature(name: str, reference: Function) -> inspect.Signature:
    try:
        signature = inspect.signature(reference)
    except ValueError:
        raise TypeError(f"{name}: the reference has no signature; wrap it, as in `lambda x: torch.relu(x)`") from None
    parameters = signature.parameters.values()
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.name[0] == "_" for p in parameters):
        raise TypeError(f"{name}: the reference must name its parameters, without *, ** or a leading underscore")
    return signature
