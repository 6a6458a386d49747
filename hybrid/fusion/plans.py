"""Plans for a traced function: its kernels for one layout of arguments, and the same for its gradient."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.emit import pointwise
from hybrid.fusion.captures import Watch
from hybrid.fusion.formulas import Formula
from hybrid.fusion.tracing import Trace, is_number, trace
from hybrid.ptx.launcher import is_dense
from hybrid.runtime.strides import Operand, accumulator, allocator, contiguous_strides

Args = Sequence[Any]

MOST_TRACES = 256  # of one function, for different types and fixed numbers


class Launch(NamedTuple):
    """One kernel. Outputs of different shapes need one each."""

    job: pointwise.Job
    formula: Formula
    shape: torch.Size
    outputs: list[int]  # of the function
    results: list[Operand]  # of the kernel

    def prepare(self, args: Args) -> Callable[..., list[Tensor]]:
        """A function of the arguments, and of the outputs' gradients if it needs them."""
        sources, readers = self.formula.sources, [scalar.read for scalar in self.formula.scalars]
        like = args[sources[0]]
        allocators = [allocator(like.device, self.shape, result.dtype, result.strides) for result in self.results]
        launch = self.job.prepare(like)

        def run(args: Args, *incoming: Tensor) -> list[Tensor]:
            results = [allocate() for allocate in allocators]
            numbers = [read(args) for read in readers]
            try:
                launch(*results, *[args[position] for position in sources], *incoming, *numbers)
            except struct.error:
                self._refuse_large_integers(numbers)
                raise
            return results

        return run

    def _refuse_large_integers(self, numbers: Args) -> None:
        for scalar, number in zip(self.formula.scalars, numbers, strict=True):
            if isinstance(number, int) and not -(2**63) <= number < 2**63:
                raise OverflowError(f"the integer from {scalar.name} does not fit int64: pass a float") from None


class Fusion:
    """`function` takes the `parameters` by position."""

    def __init__(self, name: str, function: Callable[..., Any], parameters: Sequence[str], source: Any) -> None:
        self.name, self.function, self.parameters, self._source = name, function, parameters, source
        self._traces: dict[Any, list[tuple[Any, Trace]]] = {}
        self.watch = Watch(None)

    def current_watch(self) -> Watch:
        if self.watch.has_changed():
            self.watch = Watch(self._source)
        return self.watch

    def trace(self, args: Args, autocast: bool = False) -> Trace:
        kinds = [
            (each.dtype, each.dim() == 0) if isinstance(each, Tensor) else type(each) if is_number(each) else repr(each)
            for each in args
        ]
        known = self._traces.setdefault((autocast, torch.get_default_dtype(), *kinds), [])
        self.watch = watch = Watch(self._source)
        captured = watch.state
        for held, found in known:
            if held == (captured, repr([args[position] for position in found.fixed])):
                return found
        found = trace(self.function, dict(zip(self.parameters, args, strict=True)), autocast, watch.names)
        known[:] = [((captured, repr([args[position] for position in found.fixed])), found), *known[:MOST_TRACES]]
        return found

    def launches(self, traced: Trace, args: Args) -> Iterator[Launch]:
        for number, (shape, outputs) in enumerate(_by_shape(traced, args, range(len(traced.outputs))).items()):
            formula = Formula.of(traced.nodes, [traced.outputs[at] for at in outputs])
            results = {f"out{at}": traced.outputs[at].dtype for at in outputs}
            yield self._launch(self.name + "_" * number, formula, args, shape, outputs, results, {})

    def gradient_launches(self, traced: Trace, args: Args, incoming: Args, needed: Args) -> Iterator[Launch]:
        given = [at for at, gradient in enumerate(incoming) if gradient is not None]
        for number, (shape, outputs) in enumerate(_by_shape(traced, args, given).items()):
            nodes = [traced.outputs[at] for at in outputs]
            if wanted := sorted({position for node in nodes for position in node.learners if needed[position]}):
                results = {
                    # A gradient that is yet to be summed keeps its digits.
                    f"{self.parameters[at]}_grad": args[at].dtype
                    if args[at].shape == shape
                    else accumulator(args[at].dtype)
                    for at in wanted
                }
                grads = {f"out{at}_grad": Operand.of(incoming[at], shape) for at in outputs}
                formula = Formula.of(traced.nodes, nodes, wanted)
                yield self._launch(
                    f"{self.name}_gradient" + "_" * number, formula, args, shape, outputs, results, grads
                )

    def _launch(
        self,
        name: str,
        formula: Formula,
        args: Args,
        shape: torch.Size,
        outputs: list[int],
        results: dict[str, torch.dtype],
        grads: dict[str, Operand],
    ) -> Launch:
        tensors = [args[position] for position in formula.sources]
        # Like torch, keep a permuted layout.
        strides = next((x.stride() for x in tensors if x.shape == shape and is_dense(x)), contiguous_strides(shape))
        written = {its: Operand(dtype, strides) for its, dtype in results.items()}
        inputs = {f"in_{self.parameters[at]}": Operand.of(args[at], shape) for at in formula.sources} | grads
        job = pointwise.arrange(name, formula, shape, written, inputs, formula.scalar_parameters)
        return Launch(job, formula, shape, outputs, [*written.values()])

    def plan(self, args: Args, autocast: bool = False) -> Callable[..., Any]:
        """What to call with such arguments, by position. More may follow them."""

        def build(traced: Trace, args: Args) -> Callable[..., Any]:
            launches = list(self.launches(traced, args))
            runs = [launch.prepare(args) for launch in launches]
            if not traced.several:
                return lambda *args: runs[0](args)[0]
            order = [output for launch in launches for output in launch.outputs]
            places = [order.index(output) for output in range(len(order))]

            def run_all(*args: Any) -> tuple[Tensor, ...]:
                results = [result for run in runs for result in run(args)]
                return tuple([results[place] for place in places])

            return run_all

        return self._guarded(build, args, autocast)

    def plan_gradient(self, args: Args, autocast: bool, incoming: Args, needed: Args) -> Callable[..., Any]:
        """The call's last two arguments are `incoming` and `needed`. It gives a tuple of the needed gradients."""
        positions = [position for position, wanted in enumerate(needed) if wanted]

        def build(traced: Trace, call: Args) -> Callable[..., Any]:
            launches = list(self.gradient_launches(traced, call, call[-2], needed))
            runs = [launch.prepare(call) for launch in launches]

            def run_all(*call: Any) -> tuple[Tensor, ...]:
                found: dict[int, Tensor] = {}
                for launch, run in zip(launches, runs, strict=True):
                    gradients = run(call, *[call[-2][output] for output in launch.outputs])
                    for position, gradient in zip(launch.formula.wanted, gradients, strict=True):
                        gradient = gradient.sum_to_size(call[position].shape)
                        found[position] = found[position] + gradient if position in found else gradient
                return tuple(found[at].to(call[at].dtype) if at in found else no_gradient(call[at]) for at in positions)

            return run_all

        return self._guarded(build, (*args, incoming, needed), autocast)

    def _guarded(
        self, build: Callable[[Trace, Args], Callable[..., Any]], call: Args, autocast: bool
    ) -> Callable[..., Any]:
        """The dispatcher keeps a plan whatever the numbers are, so those that the trace holds for are checked here."""
        count = len(self.parameters)
        traced = self.trace(call[:count], autocast)
        all_floats = all(node.dtype.is_floating_point for node in traced.nodes)  # others promote to the default dtype
        if all_floats and not traced.fixed and not self.watch.readers:
            return build(traced, call)
        fixed = traced.fixed
        plans: dict[Any, Callable[..., Any]] = {}

        def run(*call: Any) -> Any:
            nonlocal fixed
            held = {at: repr(call[at]) for at in fixed}
            key = self.current_watch().state, torch.get_default_dtype(), *held.items()
            if (plan := plans.get(key)) is None:
                traced = self.trace(call[:count], autocast)
                if not held.keys() >= set(traced.fixed):  # another branch looks at more numbers
                    fixed = tuple({*fixed, *traced.fixed})
                    return run(*call)
                if len(plans) > MOST_TRACES:
                    plans.clear()
                plan = plans[key] = build(traced, call)
            return plan(*call)

        return run


def no_gradient(like: Tensor) -> Tensor:
    """Zeros, since a traced op must return tensors, with a mark that an eager backward pass turns into None."""
    zeros = torch.zeros_like(like)
    zeros.is_no_gradient = True  # type: ignore[attr-defined]
    return zeros


def _by_shape(traced: Trace, args: Args, outputs: Sequence[int]) -> dict[torch.Size, list[int]]:
    groups: dict[torch.Size, list[int]] = {}
    for output in outputs:
        tensors = [args[position] for position in sorted(traced.outputs[output].sources)]
        groups.setdefault(torch.broadcast_tensors(*tensors)[0].shape, []).append(output)
    return groups
