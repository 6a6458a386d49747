"""What the experts' steps and their kernels share. A slot is one of a token's choices of an expert."""

from typing import NamedTuple

from torch import Tensor

IGNORED, INVALID = -1, -2  # in `places`, for a slot that adds nothing, and for one whose index is out of range


class Routing(NamedTuple):
    """All are int32. The slots that have no expert come last, and no product reads or writes their rows."""

    bounds: Tensor  # expert e has the rows from bounds[e] up to bounds[e + 1]
    slots: Tensor  # of each row
    sources: Tensor  # each row's token
    places: Tensor  # each slot's row, as [tokens, choices]


class Gating(NamedTuple):
    """activation(alpha * gate) / alpha * (up + up_offset), after clamping both. It travels as a plain tuple."""

    activation: str = "silu"  # or gelu's `approximate`
    interleaved: bool = False  # gate and up alternate; else they are the two halves
    limit: float | None = None  # of the gate from above, and of up's size
    alpha: float = 1.0
    up_offset: float = 0.0
