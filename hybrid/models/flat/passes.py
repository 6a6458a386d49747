"""A layer's forward and backward pass on our ops, with autocast off and with no autograd between the steps.

A layer hands on the residual stream and its MLP's output apart, so that their sum joins the next layer's norm.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import ops
from hybrid.models.flat import mixture
from hybrid.models.flat.fp8 import Fp8Linears
from hybrid.models.flat.layer import DOWN, GATE_UP, OUT, QKV, Layer, Scale
from hybrid.models.flat.linears import Linears, Operand, cast
from hybrid.models.flat.tape import Batch, Optional, Tape
from hybrid.models.single.decoder import scale_of
from hybrid.ops.attention.declarations import flat_attention, flat_attention_backward
from hybrid.ops.dropout.declarations import seeded_dropout
from hybrid.ops.fp8.products import Rows
from hybrid.ops.fp8.steps import fp8_norm, fp8_rows
from hybrid.ops.glus.joined import joined_glu_backward
from hybrid.ops.heads.declarations import rope_heads, rope_heads_backward
from hybrid.ops.norms.declarations import norm_backward
from hybrid.runtime import private

MOST_RANKS = 1 << 16  # of a group's adapters together, so that each has its own dropout mask


class Results(NamedTuple):
    stream: Tensor
    pending: Any  # the MLP's output, which is still to be added to the stream
    router_logits: Optional  # if the batch asks for them
    tape: Tape


def _drop(seed: Optional, salt: int, x: Tensor, ranks: slice, p: float) -> Tensor:
    return seeded_dropout(x, seed, salt * MOST_RANKS + ranks.start, p) if p else x


class Pass:
    """One layer with its tensors, for one batch."""

    def __init__(self, layer: Layer, tensors: Sequence[Tensor], batch: Batch, packed: Optional = None) -> None:
        self.layer, self.tensors, self.batch = layer, tensors, batch
        pairs: Sequence[Any] = [None] * len(layer.groups)
        if layer.adapters:
            packed = layer.adapters.pack(tensors[layer.first_adapter :], batch.dtype) if packed is None else packed
            pairs = layer.adapters.pairs(packed)
        self.packed = packed
        drops = [functools.partial(_drop, batch.seed, layer.salt * len(pairs) + at) for at in range(len(pairs))]
        plain, options = torch.is_grad_enabled(), (batch.dtype, batch.few_launches)
        self.linears = [
            (Fp8Linears if group.fp8 and not plain else Linears)(group, tensors, pair, drop, *options)
            for group, pair, drop in zip(layer.groups, pairs, drops, strict=True)
        ]
        self.shifted: dict[int, Tensor] = {}
        if places := [norm.weight for norm in layer.norms() if norm.offset]:
            weights = [tensors[at] for at in places]
            scales = private.unflatten(scale_of(private.flatten(weights), 1), weights)
            self.shifted = dict(zip(places, scales, strict=True))

    def _scale(self, norm: Scale) -> Tensor:
        return (self.shifted if norm.offset else self.tensors)[norm.weight]

    def _head_norms(self) -> tuple[Optional, Optional, float]:
        norms = self.layer.head_norms
        return (self._scale(norms[0]), self._scale(norms[1]), norms[0].eps) if norms else (None, None, 0.0)

    def _norm(self, norm: Scale | None, x: Tensor) -> Tensor:
        return ops.rms_norm(x, x.shape[1:], self._scale(norm), norm.eps) if norm else x

    def _angles(self) -> tuple[Optional, Optional]:
        return (None, None) if self.layer.rope is None else self.batch.angles[self.layer.rope]

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        width = self.layer.key_heads * self.layer.head_dim
        return qkv.split_with_sizes([qkv.shape[1] - 2 * width, width, width], 1)


class Forward(Pass):
    """With gradients enabled it is plain differentiable code, without FP8, which gives the second derivatives."""

    def run(self, stream: Tensor, pending: Optional, with_output: bool = True) -> Results:
        layer, linears, batch = self.layer, self.linears, self.batch
        x, stream = self._add_and_norm(layer.before_attention, stream, pending, linears[QKV].takes_rows)
        qkv, narrow = linears[QKV].forward(x)
        q, k, v = self._heads(qkv)
        kept: dict[str, Any] = {"attention_input": x, "narrow_qkv": narrow, "q": q, "k": k, "v": v}
        kept["qkv"] = qkv if layer.head_norms or layer.whole_norms else None
        del qkv
        attended, kept["totals"] = flat_attention(q, k, v, batch.spans[layer.window], layer.scale, layer.softcap)
        branch, kept["narrow_out"] = linears[OUT].forward(x := linears[OUT].operand(attended.flatten(1)))
        kept["out_input"] = self._for_weights(OUT, x)
        kept["attention_output"] = branch if layer.after_attention else None

        as_rows = not layer.mixture and linears[GATE_UP].takes_rows
        x, middle = self._add_and_norm(layer.before_mlp, stream, self._ending(layer.after_attention, branch), as_rows)
        needs_output, logits = with_output or bool(layer.after_mlp), None
        if layer.mixture:
            output, logits, kept["mixture"] = mixture.forward(layer.mixture, self.tensors, x, needs_output)
        else:
            output = self._mlp(x, needs_output, kept)
        kept["mlp_output"] = output if layer.after_mlp else None
        tape = Tape(stream, self.packed, attended=attended, middle=middle, mlp_input=x, **kept)
        pending = self._ending(layer.after_mlp, output) if with_output and output is not None else None
        return Results(middle, pending, logits if batch.router_logits else None, tape)

    def _mlp(self, x: Operand, needs_output: bool, kept: dict[str, Any]) -> Optional:
        down, output = self.linears[DOWN], None
        kept["gate_up"], kept["narrow_gate_up"] = self.linears[GATE_UP].forward(x)
        if needs_output or down.adapters or (down.takes_rows and self._trains(DOWN)):
            product = down.glu(kept["gate_up"], self.layer.activation)
            kept["product"] = self._for_weights(DOWN, product)
            if needs_output or down.adapters:
                output, kept["narrow_down"] = down.forward(product)
        return output

    def _trains(self, which: int) -> bool:
        return any([self.tensors[at].requires_grad for at in self.layer.groups[which].weights])

    def _for_weights(self, which: int, x: Operand) -> Rows | None:
        """An FP8 input that the backward pass would otherwise have to write again."""
        return x if isinstance(x, Rows) and self._trains(which) else None

    def _add_and_norm(self, norm: Scale | None, stream: Tensor, branch: Optional, as_rows: bool) -> tuple[Any, Tensor]:
        if as_rows and norm:
            values, scales, *total = fp8_norm(stream, branch, self._scale(norm), norm.eps)
            return Rows(values, scales), total[0] if total else stream
        if branch is None or norm is None:
            stream = stream if branch is None else stream + branch
            return cast(self._norm(norm, stream), self.batch.dtype), stream
        normed, stream = ops.add_rms_norm(branch, stream, stream.shape[1:], self._scale(norm), norm.eps)
        return cast(normed, self.batch.dtype), stream

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layer, (q_scale, k_scale, eps) = self.layer, self._head_norms()
        if layer.whole_norms:
            *parts, v = self._split(qkv)
            qkv = torch.cat([*map(self._norm, layer.whole_norms, parts), v], 1)
        cos, sin = self._angles()
        return rope_heads(qkv, cos, sin, q_scale, k_scale, layer.key_heads, eps, layer.head_dim, layer.interleaved)

    def _ending(self, norm: Scale | None, branch: Tensor) -> Tensor:
        branch, multiplier = self._norm(norm, branch), self.layer.multiplier
        return branch if multiplier == 1 else branch * multiplier


class Backward(Pass):
    def __init__(self, layer: Layer, tensors: Sequence[Tensor], batch: Batch, tape: Tape, needed: Sequence[bool]):
        if tape.middle is None:
            tape = Forward(layer, tensors, batch).run(tape.stream, None, with_output=False).tape
        super().__init__(layer, tensors, batch, tape.packed)
        self.tape, self.needed, self.found = tape, needed, list[Optional]([None] * len(tensors))
        self.by_packed, self.by_pairs = None, list[Any]()
        if layer.adapters and any(needed[layer.first_adapter :]):
            self.by_packed = torch.empty_like(tape.packed)
            self.by_pairs = layer.adapters.pairs(self.by_packed)

    def run(self, by_middle: Tensor, by_output: Tensor, by_logits: Optional = None) -> tuple[Tensor, list[Optional]]:
        """From the gradients by the forward pass's results: that by its summed input, and those by the tensors."""
        layer, tape, batch = self.layer, self.tape, self.batch
        grad = self._through_ending(layer.after_mlp, by_output, tape.mlp_output)
        if layer.mixture:
            inputs = tape.mlp_input, tape.mixture, grad, by_logits
            grad = mixture.backward(layer.mixture, self.tensors, *inputs, self.needed, self.found)
        else:
            grad = self._through_linears(GATE_UP, self._through_glu(grad), tape.mlp_input, tape.narrow_gate_up)
        by_middle = self._through_norm(layer.before_mlp, grad, tape.middle, by_middle)

        grad = self._through_ending(layer.after_attention, by_middle, tape.attention_output)
        grad = self._through_linears(OUT, grad, tape.out_input or tape.attended.flatten(1), tape.narrow_out)
        grad = grad.view(tape.attended.shape)
        attention = tape.q, tape.k, tape.v, batch.spans[layer.window], tape.attended, tape.totals
        grad = self._through_rope(flat_attention_backward(*attention, grad, layer.scale, layer.softcap))
        grad = self._through_linears(QKV, grad, tape.attention_input, tape.narrow_qkv)
        by_stream = self._through_norm(layer.before_attention, grad, tape.stream, by_middle)

        if layer.adapters and self.by_packed is not None:
            first = layer.first_adapter
            self.found[first:] = layer.adapters.unpack(self.by_packed, self.tensors[first:])
        return by_stream, [grad if wanted else None for grad, wanted in zip(self.found, self.needed, strict=True)]

    def _through_glu(self, grad: Tensor) -> Operand:
        """From the gradient by the MLP's output."""
        tape, activation, down = self.tape, self.layer.activation, self.linears[DOWN]
        grad, product = down.gradient(grad), tape.product
        by_product, by_narrow = down.by_input(grad)
        lacks_product = product is None and any([self.needed[at] for at in down.group.weights])
        if down.takes_rows and self.linears[GATE_UP].takes_gradient_rows and not lacks_product:
            by_gate_up: Operand = Rows(*fp8_rows(tape.gate_up, by_product, activation))
        else:
            by_gate_up, again = joined_glu_backward(tape.gate_up, by_product, activation)
            product = product or again
        del by_product
        self._to_parameters(DOWN, grad, product, tape.narrow_down, by_narrow)
        return by_gate_up

    def _through_ending(self, norm: Scale | None, grad: Tensor, branch: Tensor) -> Tensor:
        grad = grad if self.layer.multiplier == 1 else grad * self.layer.multiplier
        return cast(self._through_norm(norm, grad, branch), self.batch.dtype)

    def _through_norm(self, norm: Scale | None, grad: Tensor, x: Tensor, extra: Optional = None) -> Tensor:
        if norm is None:
            return grad if extra is None else extra + grad
        dtype = self.tensors[norm.weight].dtype if self.needed[norm.weight] else None
        found = norm_backward(grad, x, self._scale(norm), extra, 1, norm.eps, False, dtype, None)
        if dtype:
            found, self.found[norm.weight] = found
        return found

    def _through_rope(self, grads: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        layer, norms = self.layer, self.layer.head_norms or ()
        wanted, qkv = any([self.needed[norm.weight] for norm in norms]), self.tape.qkv if norms else None
        found = rope_heads_backward(*grads, qkv, *self._angles(), *self._head_norms(), wanted, layer.interleaved)
        if layer.whole_norms:
            for norm, part, x in zip(layer.whole_norms, self._split(found), self._split(self.tape.qkv), strict=False):
                part.copy_(self._through_norm(norm, part, x))
        if wanted:
            found, *by_weights = found
            for norm, grad in zip(norms, by_weights, strict=True):
                self.found[norm.weight] = grad.to(self.tensors[norm.weight].dtype)
        return found

    def _through_linears(self, which: int, grad: Any, x: Operand, narrow: Optional) -> Tensor:
        grad = self.linears[which].gradient(grad)
        by_input, by_narrow = self.linears[which].by_input(grad)
        self._to_parameters(which, grad, x, narrow, by_narrow)
        return by_input

    def _to_parameters(self, which: int, grad: Any, x: Any, narrow: Any, by_narrow: Any) -> None:
        self.linears[which].by_weights(grad, x, self.needed, self.found)
        if self.by_pairs and narrow is not None:
            self.linears[which].by_adapters(grad, x, narrow, by_narrow, self.by_pairs[which])


def forward(layer: Layer, tensors: Sequence[Tensor], batch: Batch, stream: Tensor, pending: Optional) -> Results:
    results = Forward(layer, tensors, batch).run(stream, pending)
    return results._replace(tape=Tape(results.tape.stream)) if layer.recomputes else results
