"""A Bend inside a kernel: outer * tanh(inner * x), or outer * x without a cap. A factor that is None costs nothing."""

import triton
import triton.language as tl

from hybrid.kernels.numeric import INF, rounded_product, tanh
from hybrid.ops.losses.head import Bend


def factors(bend: Bend | None) -> tuple[float | None, float | None]:
    """`inner` and `outer`. They are arguments, so that a new temperature compiles nothing."""
    if bend is None:
        return None, None
    scale, softcap, temperature = bend
    return (None, scale / temperature) if softcap is None else (scale / softcap, softcap / temperature)


@triton.jit
def bent(x: tl.tensor, inner: tl.tensor, outer: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if inner is not None:
        x = tanh(x * tl.cast(inner, x.dtype), PRECISE)
    if outer is not None:
        # Fused, the largest logit less the stored peak would not be 0, which a low temperature makes visible.
        x = rounded_product(x, tl.cast(outer, x.dtype))
    return x


@triton.jit
def slope(x: tl.tensor, inner: tl.tensor, outer: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The derivative of `bent`, where there is an `outer`. The compiler computes their common tanh once."""
    if inner is None:
        result = tl.cast(outer, x.dtype)
    else:
        squashed = tanh(x * tl.cast(inner, x.dtype), PRECISE)
        result = tl.cast(inner * outer, x.dtype) * (1 - squashed * squashed)
    return result


@triton.jit
def bend_tile(xs: tl.tuple, tile: tl.tuple, inner: tl.tensor, outer: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """For a tile that is padded with -inf, and stays so."""
    found = ()
    for part in tl.static_range(len(tile)):
        x = xs[part]
        if outer is not None:
            x = tl.where(tile[part].exists, bent(x, inner, outer, PRECISE), -INF)
        found += (x,)
    return found
