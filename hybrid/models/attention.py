"""transformers' own attention forward, run with our rotary embedding and projections."""

import functools
import types
from typing import Any

from torch import Tensor, nn

from hybrid import ops
from hybrid.models import projections
from hybrid.models.forwards import Forward

ROPE = "apply_rotary_pos_emb"
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
# These only read the module that they are handed, so a stand-in will do. One that a user registered may do more.
_STOCK_ATTENTION = ("sdpa", "eager", "flash_attention_2", "flash_attention_3")


@functools.cache
def _with_our_rope(forward: Any) -> Forward:
    names, closure, code = dict(forward.__globals__), forward.__closure__, forward.__code__
    if inner := getattr(forward, "__wrapped__", None):  # a decorator, such as one that renames an argument
        ours = types.CellType(_with_our_rope(inner))
        closure = tuple(ours if cell == types.CellType(inner) else cell for cell in closure or ())
    else:
        names[ROPE] = _rope
    # torch.compile would read globals from the module of this name, and caches by code object.
    del names["__name__"]
    copy = types.FunctionType(
        code.replace(co_name=f"{code.co_name}_with_fused_rope"), names, None, forward.__defaults__, closure
    )
    copy.__kwdefaults__, copy.__module__ = forward.__kwdefaults__, __name__
    return copy


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return ops.rope(q, k, cos, sin)


class Rebound:
    """A class's forward with other globals. Such a function cannot be pickled, so it is made again on loading."""

    def __init__(self, owner: type[nn.Module]) -> None:
        self.owner, self.function = owner, _with_our_rope(owner.forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebound, (self.owner,)


class _Projected:
    """Stands for an attention module during one call, with its three projections already computed."""

    def __init__(self, attention: nn.Module, x: Tensor, linears: list[nn.Module]) -> None:
        self._attention = attention
        for name, linear, output in zip(PROJECTIONS, linears, projections.project(x, linears), strict=True):
            setattr(self, name, functools.partial(_recall, linear, x, [output]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)


def _recall(linear: nn.Module, known_input: Tensor, outputs: list[Tensor], x: Tensor) -> Tensor:
    # Popped, so that q and k are freed once they are rotated.
    return outputs.pop() if x is known_input and outputs else linear(x)


def attention_forward(rebound: Rebound, attention: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    linears = [getattr(attention, name) for name in PROJECTIONS]
    if projections.can_fuse(hidden_states, linears) and attention.config._attn_implementation in _STOCK_ATTENTION:
        attention = _Projected(attention, hidden_states, linears)
    return rebound.function(attention, hidden_states, *args, **kwargs)
