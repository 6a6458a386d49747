"""Each training op as we, eager torch and Liger spell it, with its inputs and the bytes that it must move."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from hybrid import ops
from hybrid.core.samples import Make


class Case(NamedTuple):
    inputs: list[torch.Tensor]  # all need a gradient
    ours: Callable
    eager: Callable
    liger: Callable
    passes: tuple[float, float]  # over the first input: forward, and forward with backward


def case(op: str, rows: int, width: int) -> Case:
    make, shape = Make("cuda", torch.bfloat16), (width,)
    x = make(rows, width)
    if op == "rms_norm":
        ours, eager = (lambda x, w, norm=norm: norm(x, shape, w, 1e-6) for norm in (ops.rms_norm, F.rms_norm))
        return Case([x, make(width)], ours, eager, lambda x, w: liger.liger_rms_norm(x, w, 1e-6), (2, 5))
    if op == "add_rms_norm":
        both = ops.add_rms_norm, ops.add_rms_norm.reference
        ours, eager = (lambda x, r, w, norm=norm: norm(x, r, shape, w, 1e-6) for norm in both)
        theirs = lambda x, r, w: liger.liger_fused_add_rms_norm(x, r, w, 1e-6)  # noqa: E731
        return Case([x, make(rows, width), make(width)], ours, eager, theirs, (4, 8))
    if op == "layer_norm":
        ours, eager = (lambda x, w, b, norm=norm: norm(x, shape, w, b) for norm in (ops.layer_norm, F.layer_norm))
        theirs = lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5)  # noqa: E731
        return Case([x, make(width), make(width)], ours, eager, theirs, (2, 5))
    if op == "softmax":
        return Case([x], lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), liger.liger_softmax, (2, 5))
    if op == "swiglu":
        return Case([x, make(rows, width)], ops.swiglu, ops.swiglu.reference, liger.liger_swiglu, (3, 8))
    if op == "geglu":
        ours, eager = (lambda gate, up, glu=glu: glu(gate, up, "tanh") for glu in (ops.geglu, ops.geglu.reference))
        return Case([x, make(rows, width)], ours, eager, liger.liger_geglu, (3, 8))
    if op == "cross_entropy":
        target = make.integers(width, rows)
        losses = ops.cross_entropy, F.cross_entropy, liger.liger_cross_entropy
        return Case([x], *(lambda x, loss=loss: loss(x, target) for loss in losses), (1, 3))
    assert op == "rope"  # sequences of 2,048 tokens, heads of 128, and a quarter as many for k
    q, k = (make(rows // 2048, 2048, size // 128, 128).transpose(1, 2) for size in (width, width // 4))
    angles = make(1, 2048, 64).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    ropes = ops.rope, ops.rope.reference, liger.liger_rope
    return Case([q, k], *(lambda q, k, rope=rope: rope(q, k, cos, sin) for rope in ropes), (2.5, 5))
