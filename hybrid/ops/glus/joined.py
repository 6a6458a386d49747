"""A GLU whose gate and up are the two halves of one matrix. `activation` is "silu", or gelu's `approximate`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from hybrid.core.op import FLOATS, define_op
from hybrid.core.samples import Make
from hybrid.ops.glus.declarations import geglu, glu_backward, swiglu


def glu(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return swiglu(gate, up) if activation == "silu" else geglu(gate, up, activation)


def _joined_glu_backward(joined: Tensor, grad: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradient by `joined`, and the GLU's result once more, so that the forward pass need not keep it."""
    product = swiglu.reference(joined) if activation == "silu" else geglu.reference(joined, None, activation)
    return glu_backward.reference(joined, None, grad, activation), product


def _samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for width, activation in ((256, "silu"), (130, "tanh"), (7, "none")):
        yield make(9, 2 * width), make(9, width), activation


def _supports(joined: Tensor, grad: Tensor, activation: str) -> bool | str:
    alike = grad.dim() == 2 and grad.dtype == joined.dtype and joined.shape == (len(grad), 2 * grad.shape[1])
    return (alike and joined.is_contiguous() and grad.is_contiguous()) or "these are not two contiguous matrices"


joined_glu_backward = define_op("joined_glu_backward", _joined_glu_backward, module="steps", samples=_samples)


@joined_glu_backward.register("triton", supports=_supports, dtypes=FLOATS, entry="joined_backward", planned=True)
def _plan(*args: Any) -> Callable[..., Any]:
    from hybrid.ops.glus.kernels import plan_joined_backward

    return plan_joined_backward(*args)
