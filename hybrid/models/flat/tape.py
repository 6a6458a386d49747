"""What a layer's passes are given, and what the forward pass keeps for the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.ops.fp8.products import Rows

Optional = Tensor | None


class Batch(NamedTuple):
    """What all layers share in one call."""

    dtype: torch.dtype  # of the matrix products
    angles: tuple[tuple[Tensor, Tensor], ...]
    spans: tuple[Tensor, ...]
    seed: Optional
    few_launches: bool  # the host's time limits the step, and not the GPU's
    router_logits: bool = False  # the caller wants them


class Tape(NamedTuple):
    """What the backward pass reads. A layer that recomputes keeps only the first."""

    stream: Tensor
    packed: Any = None
    attention_input: Any = None
    qkv: Any = None  # only for the norms of q and k
    q: Any = None
    k: Any = None
    v: Any = None
    attended: Any = None
    totals: Any = None
    attention_output: Any = None  # only for a norm after it
    out_input: Any = None  # only in FP8
    middle: Any = None  # the stream between attention and the MLP
    mlp_input: Any = None
    gate_up: Any = None
    product: Any = None  # only in FP8, for a weight that trains
    mixture: Any = None
    mlp_output: Any = None  # only for a norm after it
    narrow_qkv: Any = None
    narrow_out: Any = None
    narrow_gate_up: Any = None
    narrow_down: Any = None

    def flattened(self) -> tuple[list[Optional], list[tuple[int, int, bool]]]:
        """Its tensors, for autograd to save; and for each field that holds several, its place, count and kind."""
        tensors = [part for each in self for part in (each if isinstance(each, tuple) else (each,))]
        return tensors, [(at, len(each), type(each) is Rows) for at, each in enumerate(self) if isinstance(each, tuple)]

    @classmethod
    def restored(cls, tensors: Sequence[Optional], tuples: list[tuple[int, int, bool]]) -> "Tape":
        fields: list[Any] = list(tensors)
        for at, count, are_rows in tuples:
            parts = fields[at : at + count]
            fields[at : at + count] = [Rows(*parts) if are_rows else tuple(parts)]
        return cls(*fields)
