"""A decoder layer as plain data. Its tensors come in a list, and the numbers here are places in that list."""

from typing import NamedTuple

from hybrid.models.flat.adapters import Packing
from hybrid.ops.experts.types import Gating
from hybrid.ops.fp8.weights import Copy


class Scale(NamedTuple):
    """An RMS norm."""

    weight: int
    eps: float
    offset: int  # 0 or 1


class Group(NamedTuple):
    """Linear layers that read one input. Their outputs lie side by side."""

    weights: tuple[int, ...]
    biases: tuple[int | None, ...]
    widths: tuple[int, ...]
    inputs: int
    fp8: bool = False
    copy: Copy | None = None  # of the weights in FP8; without one, each pass quantizes them


class Mixture(NamedTuple):
    """A router and its experts."""

    router: int
    gate_up: int
    down: int
    experts: int
    width: int  # of an expert's gate and up together
    choices: int  # of experts, for each token
    normalized: bool  # a token's weights sum to 1
    wide: bool  # they stay float32
    gating: Gating


class Layer(NamedTuple):
    """x += after(o(attention(rope(norm(qkv(before(x))))))), and then x += after(down(glu(gate_up(before(x))))).

    Any of the norms may be absent, and each branch is multiplied by `multiplier` before it is added. With a `mixture`,
    that takes the place of the MLP and its two groups.
    """

    groups: tuple[Group, ...]  # see QKV and the others
    before_attention: Scale | None
    after_attention: Scale | None
    before_mlp: Scale | None
    after_mlp: Scale | None
    head_norms: tuple[Scale, Scale] | None  # of each head of q and of k
    whole_norms: tuple[Scale, Scale] | None  # of all of q and all of k
    head_dim: int
    key_heads: int
    scale: float
    softcap: float | None  # of the scaled scores
    multiplier: float
    activation: str
    mixture: Mixture | None
    window: int  # which of the batch's spans it uses
    rope: int | None  # which of the batch's angles
    interleaved: bool  # its rope pairs neighbours
    adapters: Packing | None
    first_adapter: int  # the adapters' matrices end the list, from here on
    salt: int  # of its dropout masks
    recomputes: bool  # it keeps only its input for the backward pass

    def norms(self) -> list[Scale]:
        every = self.before_attention, self.after_attention, self.before_mlp, self.after_mlp
        return [norm for norm in (*every, *(self.head_norms or self.whole_norms or ())) if norm]


QKV, OUT, GATE_UP, DOWN = range(4)
