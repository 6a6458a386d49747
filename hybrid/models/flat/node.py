"""A layer as one node of autograd's graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid.core import choice as choices
from hybrid.models.flat import passes
from hybrid.models.flat.layer import Layer
from hybrid.models.flat.tape import Batch, Optional, Tape
from hybrid.runtime import private


@contextlib.contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False) if private.autocast_is_on() else contextlib.nullcontext():
        yield


def needs_plain_code(grads: Sequence[Optional]) -> bool:
    """Second derivatives and vectorized Jacobians do."""
    return torch.is_grad_enabled() or not all([private.has_memory(grad) for grad in grads if grad is not None])


def differentiate(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Optional]:
    """The gradients by `inputs`, from running `function` again on torch's ops, as a graph of their own."""
    second_order = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # so that the walk ends here, though one may lead to another
        outputs = choices.call_under("torch", function, *inputs)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=second_order, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]


class _Layer(torch.autograd.Function):
    """The sum of its two inputs is its last result: it is all that the layer keeps of them, also for its gradient."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, batch: Batch, stream: Tensor, pending: Optional, *tensors: Tensor) -> Any:
        middle, output, logits, tape = passes.forward(layer, tensors, batch, stream, pending)
        kept, ctx.tuples = tape.flattened()
        ctx.save_for_backward(*kept, *tensors)
        ctx.set_materialize_grads(False)
        ctx.layer, ctx.batch, ctx.choice, ctx.count = layer, batch, choices.current(), len(kept)
        return middle, output, logits, None if pending is None else tape.stream

    @staticmethod
    def backward(ctx: Any, by_middle: Optional, by_output: Optional, by_logits: Optional, by_sum: Optional) -> Any:
        saved, layer, batch, needed = ctx.saved_tensors, ctx.layer, ctx.batch, ctx.needs_input_grad
        tape, tensors = Tape.restored(saved[: ctx.count], ctx.tuples), saved[ctx.count :]
        grads = [torch.zeros_like(tape.stream) if each is None else each for each in (by_middle, by_output)]
        grads += [] if by_logits is None else [by_logits]

        def plain(stream: Tensor, *tensors: Tensor) -> Sequence[Any]:
            return passes.Forward(layer, tensors, batch).run(stream, None)[: len(grads)]

        def by_kernels(*grads: Tensor) -> tuple[Tensor, list[Optional]]:
            return passes.Backward(layer, tensors, batch, tape, needed[4:]).run(*grads)

        with without_autocast(tape.stream.device):
            if needs_plain_code(grads):
                grad, *found = differentiate(plain, [tape.stream, *tensors], grads)
            else:
                grad, found = choices.call_under(ctx.choice, by_kernels, *[each.contiguous() for each in grads])
        grad = grad if by_sum is None else grad + by_sum  # type: ignore[operator]
        return None, None, grad if needed[2] else None, grad if needed[3] else None, *found


def run_layer(
    layer: Layer, tensors: Sequence[Tensor], batch: Batch, stream: Tensor, pending: Optional = None
) -> tuple[Tensor, ...]:
    """The stream, what is still to be added to it, and the router's logits, if it has any that are wanted."""
    count = 3 if layer.mixture and batch.router_logits else 2
    with without_autocast(stream.device):
        if not torch.is_grad_enabled():
            return passes.forward(layer, tensors, batch, stream, pending)[:count]  # type: ignore[return-value]
        return _Layer.apply(layer, batch, stream, pending, *tensors)[:count]
