"""The experts' forward and backward pass from their steps, with no autograd between them.

The backward pass needs only the tokens, the routing and the first product. It gathers the tokens again, and gets a
routing weight's gradient from the GLU, which is narrower than the output.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core.op import Op
from hybrid.ops.experts.gating import expert_glu, expert_glu_backward
from hybrid.ops.experts.products import grouped_outer, grouped_product
from hybrid.ops.experts.routing import sort_slots, sum_rows
from hybrid.ops.experts.types import Routing
from hybrid.runtime.strides import accumulator

Optional = Tensor | None
Run = Callable[..., Any]  # takes a step and its arguments


class Operands(NamedTuple):
    """What has a gradient. All but the two stacks of matrices are contiguous."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    weights: Tensor
    gate_up_bias: Optional
    down_bias: Optional


def dispatched(step: Op, *args: Any) -> Any:
    return step(*args)


def first_half(run: Run, given: Operands, indices: Tensor, ignored: int | None) -> tuple[Tensor, Routing]:
    """All that the backward pass needs."""
    routing = Routing(*run(sort_slots, indices, given.gate_up.shape[0], ignored))
    return run(grouped_product, given.x, given.gate_up, given.gate_up_bias, routing.bounds, routing.sources), routing


def second_half(run: Run, given: Operands, joined: Tensor, routing: Routing, gating: tuple[Any, ...]) -> Tensor:
    rows = run(grouped_product, run(expert_glu, joined, gating), given.down, given.down_bias, routing.bounds, None)
    return run(sum_rows, rows, routing.places, given.weights)


def _by_stack(run: Run, stack: Tensor, grad: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    """In the stack's own layout, which autograd would otherwise copy it to."""
    if stack.stride(1) == 1 and stack.stride(2) != 1:
        return run(grouped_outer, x, grad, bounds).mT
    return run(grouped_outer, grad, x, bounds)


def backward(
    run: Run, given: Operands, indices: Tensor, joined: Tensor, routing: Routing, gating: tuple[Any, ...], grad: Tensor,
    needed: Sequence[bool],
) -> list[Optional]:  # fmt: skip
    """In the order of Operands. Each large tensor is let go before the next is made."""
    bounds, slots, sources, places = routing
    found: list[Optional] = [None] * len(needed)
    for_x, for_gate_up, for_down, for_weights, for_gate_up_bias, for_down_bias = needed
    by_product = run(grouped_product, grad, given.down.mT, None, bounds, sources)
    # With a bias, their gradient is a sum of two, which is rounded once.
    weights = given.weights if given.down_bias is None else given.weights.to(accumulator(grad.dtype))
    by_joined, product, by_weights = run(expert_glu_backward, joined, by_product, weights, slots, places, gating)
    del by_product
    if for_weights:
        if given.down_bias is not None:
            every = grad.to(weights.dtype) @ given.down_bias.to(weights.dtype).t()
            chosen = every.gather(1, indices.long().clamp(0, given.down.shape[0] - 1))
            by_weights = (by_weights + torch.where(places >= 0, chosen, 0)).to(given.weights.dtype)
        found[3] = by_weights
    if for_down or for_down_bias:
        rows = run(sum_rows, grad, sources[:, None], None)
        if for_down:
            found[2] = _by_stack(run, given.down, rows, product, bounds)
        if for_down_bias:
            of_rows = run(sum_rows, given.weights.view(-1, 1).to(rows.dtype), slots[:, None], None)
            found[5] = run(grouped_outer, rows, of_rows, bounds).squeeze(2)
        del rows
    del product
    if for_x:
        found[0] = run(sum_rows, run(grouped_product, by_joined, given.gate_up.mT, None, bounds, None), places, None)
    if for_gate_up_bias:
        found[4] = run(grouped_outer, by_joined, by_joined.new_ones(by_joined.shape[0], 1), bounds).squeeze(2)
    if for_gate_up:
        found[1] = _by_stack(run, given.gate_up, by_joined, run(sum_rows, given.x, sources[:, None], None), bounds)
    return found
