"""The kernels of a trace for one layout of arguments, and those of its gradient."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hybrid.emit import pointwise
from hybrid.fusion.formulas import Formula
from hybrid.fusion.tracing import Trace
from hybrid.ptx.launcher import is_dense
from hybrid.runtime.generated import execute
from hybrid.runtime.strides import Operand, accumulator, allocator, contiguous_strides

Args = Sequence[Any]

# Written out for each kernel, since loops over these would take a third of a call.
_RUN = """
def run(args, incoming=()):
    {results} = {allocations}
    try:
        launch({results}, {operands})
    except struct.error:
        refuse_large_integers(args)
        raise
    return {returned}
"""


class Launch(NamedTuple):
    """One kernel. Outputs of different shapes need one each."""

    job: pointwise.Job
    formula: Formula
    shape: torch.Size
    outputs: list[int]  # of the function
    results: list[Operand]  # of the kernel

    def prepare(self, args: Args, several: bool = True) -> Callable[..., Any]:
        """A function of the arguments, and of the outputs' gradients if it needs them. `several` asks for a tuple."""
        sources, scalars = self.formula.sources, self.formula.scalars
        like = args[sources[0]]
        allocators = {
            f"allocate{at}": allocator(like.device, self.shape, result.dtype, result.strides)
            for at, result in enumerate(self.results)
        }
        readers = {f"read{at}": scalar.read for at, scalar in enumerate(scalars)}
        results = ", ".join(f"result{at}" for at in range(len(self.results)))
        operands = [f"args[{position}]" for position in sources]
        operands += [f"incoming[{output}]" for output in self.outputs if self.formula.wanted]
        source = _RUN.format(
            results=results,
            allocations=", ".join(f"{name}()" for name in allocators),
            operands=", ".join([*operands, *(f"{name}(args)" for name in readers)]),
            returned=f"({results},)" if several else results,
        )
        own = {"launch": self.job.prepare(like), "struct": struct, "refuse_large_integers": self._refuse_large_integers}
        return execute(source, "fused launch", own | allocators | readers)["run"]

    def _refuse_large_integers(self, args: Args) -> None:
        for scalar in self.formula.scalars:
            if isinstance(number := scalar.read(args), int) and not -(2**63) <= number < 2**63:
                raise OverflowError(f"the integer from {scalar.name} does not fit int64: pass a float") from None


def forward_launches(name: str, traced: Trace, args: Args) -> Iterator[Launch]:
    for number, (shape, outputs) in enumerate(_by_shape(traced, args, range(len(traced.outputs))).items()):
        formula = Formula.of(traced.nodes, [traced.outputs[at] for at in outputs])
        results = {f"out{at}": traced.outputs[at].dtype for at in outputs}
        yield _launch(traced, name + "_" * number, formula, args, shape, outputs, results, {})


def gradient_launches(name: str, traced: Trace, args: Args, incoming: Args, needed: Args) -> Iterator[Launch]:
    given = [at for at, gradient in enumerate(incoming) if gradient is not None]
    for number, (shape, outputs) in enumerate(_by_shape(traced, args, given).items()):
        nodes = [traced.outputs[at] for at in outputs]
        if wanted := sorted({position for node in nodes for position in node.learners if needed[position]}):
            results = {
                # A gradient that is yet to be summed keeps its digits.
                f"{traced.parameters[at]}_grad": args[at].dtype
                if args[at].shape == shape
                else accumulator(args[at].dtype)
                for at in wanted
            }
            grads = {f"out{at}_grad": Operand.of(incoming[at], shape) for at in outputs}
            formula = Formula.of(traced.nodes, nodes, wanted)
            yield _launch(traced, f"{name}_gradient" + "_" * number, formula, args, shape, outputs, results, grads)


def _launch(
    traced: Trace,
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
    inputs = {f"in_{traced.parameters[at]}": Operand.of(args[at], shape) for at in formula.sources} | grads
    job = pointwise.arrange(name, formula, shape, written, inputs, formula.scalar_parameters)
    return Launch(job, formula, shape, outputs, [*written.values()])


def _by_shape(traced: Trace, args: Args, outputs: Sequence[int]) -> dict[torch.Size, list[int]]:
    groups: dict[torch.Size, list[int]] = {}
    for output in outputs:
        tensors = [args[position] for position in sorted(traced.outputs[output].sources)]
        groups.setdefault(torch.broadcast_tensors(*tensors)[0].shape, []).append(output)
    return groups
