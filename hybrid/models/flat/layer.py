"""A decoder layer as plain data. Its tensors come in a list, and the numbers here are places in that list."""

from typing import NamedTuple

from hybrid.models.flat.adapters import Packing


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


class Layer(NamedTuple):
    """x += after(o(attention(rope(norm(qkv(before(x))))))), and then x += after(down(glu(gate_up(before(x)))))."""

    groups: tuple[Group, Group, Group, Group]  # see QKV and the others
    before_attention: Scale
    after_attention: Scale | None
    before_mlp: Scale
    after_mlp: Scale | None
    head_norms: tuple[Scale, Scale] | None  # of q and of k
    key_heads: int
    scale: float
    activation: str
    window: int  # which of the batch's spans it uses
    rope: int  # which of the batch's angles
    adapters: Packing | None
    first_adapter: int  # the adapters' matrices end the list, from here on
    salt: int  # of its dropout masks
    recomputes: bool  # it keeps only its input for the backward pass

    def norms(self) -> list[Scale]:
        every = self.before_attention, self.after_attention, self.before_mlp, self.after_mlp, *(self.head_norms or ())
        return [norm for norm in every if norm]


QKV, OUT, GATE_UP, DOWN = range(4)
