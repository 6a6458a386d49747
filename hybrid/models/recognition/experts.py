"""Stacked experts as transformers' experts interface has them, their router, and the block that joins the two."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hybrid.models.recognition import parts
from hybrid.models.recognition.decoder import positional_parameters
from hybrid.models.recognition.findings import takes_one_input
from hybrid.models.recognition.stand_ins import (
    Stub,
    alike,
    bend,
    config_with,
    differs,
    has_own_tensors,
    in_both_modes,
    of_many_sizes,
    random,
    stand_in,
)
from hybrid.ops.experts.declarations import PUBLIC_ACTIVATIONS, experts

STACKS, BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
_COUNT, _HIDDEN, _WIDTH = 3, 6, 4  # of a stand-in


class Experts(NamedTuple):
    transposed: bool  # a matrix is [inputs, outputs]
    biased: bool
    activation: str | None  # the child that computes it; without one, it is silu
    interleaved: bool
    limit: float | None
    alpha: float
    up_offset: float
    gate: Any  # the class's `_apply_gate`, which only some of the interface's functions call
    parameters: tuple[str, ...]  # of its forward

    def stacks(self, module: Any) -> list[Tensor]:
        return [getattr(module, name).mT if self.transposed else getattr(module, name) for name in STACKS]

    def run(self, op: Any, module: Any, activation: str, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """In transformers, the index after the last expert's means none."""
        gate_up, down = self.stacks(module)
        biases = [getattr(module, name) if self.biased else None for name in BIASES]
        options = self.interleaved, self.limit, self.alpha, self.up_offset, gate_up.shape[0]
        return op(x, gate_up, down, indices, weights, PUBLIC_ACTIVATIONS[activation], *biases, *options)


def _numbers(module: nn.Module, word: str) -> list[float]:
    """Its positive settings whose names hold this word."""
    found = [value for name, value in vars(module).items() if word in name and type(value) in (int, float)]
    return [float(value) for value in found if 0 < value < torch.inf]


def _forms(module: Any, biased: bool, activation: str | None) -> Iterator[Experts]:
    """A limit goes first, since values that stay within it would not show that it is missing."""
    options = (False, True), [*_numbers(module, "limit"), None], [1.0, *_numbers(module, "alpha")], (0.0, 1.0)
    parameters = positional_parameters(module)
    for each in itertools.product(*options):
        yield Experts(module.is_transposed, biased, activation, *each, type(module)._apply_gate, parameters)


def compare_experts(module: Any) -> Experts | str:
    names, children = {name for name, _ in module.named_parameters()}, dict(module.named_children())
    if names not in ({*STACKS}, {*STACKS, *BIASES}) or len(children) > 1 or list(module.buffers()):
        return differs(module)
    shapes = [(_COUNT, 2 * _WIDTH, _HIDDEN), (_COUNT, _HIDDEN, _WIDTH), (_COUNT, 2 * _WIDTH), (_COUNT, _HIDDEN)]
    shapes[:2] = [(shape[0], *shape[:0:-1]) if module.is_transposed else shape for shape in shapes[:2]]
    tensors = {name: nn.Parameter(random(*shape)) for name, shape in zip(STACKS + BIASES, shapes, strict=True)}
    own: dict[str, Any] = {name: tensors[name] for name in sorted(names)} | {name: nn.SiLU() for name in children}
    x, indices, weights = of_many_sizes(_HIDDEN).flatten(0, 1), torch.rand(10, _COUNT).argsort()[:, :2], random(10, 2)
    twins = [
        stand_in(module, config=config_with(module.config, _experts_implementation=way), num_experts=_COUNT, **own)
        for way in ("eager", "batched_mm")
    ]

    def same(form: Experts, twin: Any, activation: str) -> bool:
        for name in children:  # so that it shows whether the child is what it calls
            setattr(twin, name, Stub(parts.ACTIVATIONS[activation]))
        ours = form.run(experts.reference, twin, activation, x, indices, weights)
        inputs = [x, weights, *twin.parameters()]
        return in_both_modes(twin, lambda: alike(twin.forward(x, indices, weights), ours, inputs))

    def fits(form: Experts) -> bool:
        return all(same(form, twin, name) for twin in twins for name in ("silu", "none")[: 1 + bool(form.activation)])

    activations = dict.fromkeys([*children, None])
    forms = (form for activation in activations for form in _forms(module, len(names) > 2, activation))
    return next(filter(fits, forms), None) or differs(module)


class Router(NamedTuple):
    """The largest few of a float32 softmax."""

    choices: int
    normalized: bool  # they are divided by their sum
    wide: bool  # they stay float32; else they get the logits' dtype


def compare_router(router: Any) -> Router | str:
    names = [name for name, _ in (*router.named_parameters(), *router.named_buffers(), *router.named_children())]
    if names != ["weight"] or router.weight.dim() != 2 or not takes_one_input(router):
        return differs(router)
    count, hidden = router.weight.shape
    twin = stand_in(router, weight=nn.Parameter(random(count, hidden).detach() / hidden**0.5))
    x = (random(12, hidden).detach() * torch.logspace(-1, 1, 12)[:, None]).requires_grad_()
    logits, choices = x @ twin.weight.T, twin.forward(x)[2].shape[1]
    top, indices = logits.float().softmax(1).topk(choices)

    def same(weights: Tensor) -> bool:
        theirs = twin.forward(x)
        both = torch.cat([theirs[0], theirs[1].double()], 1), torch.cat([logits, weights.double()], 1)
        return len(theirs) == 3 and torch.equal(theirs[2], indices) and alike(*both, [x, twin.weight])

    for normalized in (False, True):
        if in_both_modes(twin, lambda: same(top / top.sum(1, keepdim=True) if normalized else top)):  # noqa: B023
            dtypes = [each.dtype for each in twin.bfloat16().forward(x.bfloat16())[:2]]
            if dtypes[0] == torch.bfloat16:
                return Router(choices, normalized, dtypes[1] == torch.float32)
    return differs(router)


BLOCK_PARTS = ("gate", "experts")


def compare_block(block: nn.Module) -> bool | str:
    """Whether it only hands its router's choices to its experts."""
    if {name for name, _ in block.named_children()} != set(BLOCK_PARTS) or has_own_tensors(block):
        return f"{type(block).__name__} has other parts than a router and experts"
    route, mix, x, indices = bend(6), bend(6), of_many_sizes(6), torch.arange(60).view(10, 6)
    gate = Stub(lambda rows: (rows * torch.nan, route(rows), indices))
    twin = stand_in(block, gate=gate, experts=Stub(lambda rows, chosen, weights: mix(rows + chosen) * weights))
    ours = mix(x + indices.view(x.shape)) * route(x)
    same = takes_one_input(block) and in_both_modes(twin, lambda: alike(twin.forward(x.clone()), ours, [x]))
    return same or differs(block)
