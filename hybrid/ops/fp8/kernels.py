"""Kernels that write e4m3 with a power of two for each row's scale, and the one that turns such rows into columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import Constants, Example, Launch, prepare
from hybrid.kernels.numeric import INTERPRETING, convert, inverse_root, store
from hybrid.ops.glus.kernels import activate
from hybrid.runtime.strides import allocator, ceil_div, ceil_power_of_2, round_up

FP8 = torch.float8_e4m3fn
Optional = Tensor | None

NOT_FINITE = tl.constexpr(0x7F800000)
VALUES_A_THREAD, MOST_WARPS = 32, 32  # a row within these stays in registers; a longer one is computed twice


class Turn(NamedTuple):
    rows: int
    columns: int
    warps: int


TURN = Turn(128, 128, 4)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """Of 2, from a biased exponent."""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """As integers, which order like the values, with NaN above infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _set_scale(scales: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Stores the least power of two that brings `largest` within 448 = 1.75 * 2^8, and returns its inverse."""
    exponent = tl.maximum(((tl.minimum(largest, NOT_FINITE) + 0x1FFFFF) >> 23) - 8, 1)
    tl.store(scales, tl.where(largest < NOT_FINITE, _power(exponent), float("nan")))
    return tl.where(largest < NOT_FINITE, _power(254 - exponent), float("nan"))


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # its own cast rounds wrongly
        size = tl.abs(x.to(tl.float32))
        bits = size.to(tl.int32, bitcast=True)
        small = ((size * 512 + 8388608.0).to(tl.int32, bitcast=True)) & 15
        code = tl.where(size < 2.0**-6, small, ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3))
        code = tl.where(size == size, code, 127) | (x.to(tl.float32).to(tl.int32, bitcast=True) >> 24 & 128)
        result = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        result = x.to(tl.float8e4nv)
    return result


@triton.jit
def _from_fp8(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:
        code = x.to(tl.uint8, bitcast=True).to(tl.int32)
        size = ((code & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256
        result = tl.where(code & 127 == 127, float("nan"), size) * tl.where(code < 128, 1, -1)
    else:
        result = x.to(tl.float16)
    return result


@triton.jit
def _read(x: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return convert(tl.load(x + columns, columns < S.width, 0), tl.float32)


@triton.jit
def _values(x: tl.tensor, grad: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """At these columns of each of the row's halves, or of the row."""
    if S.activation == "":
        values = (_read(x, columns, S),)
    else:
        value, slope = activate(_read(x, columns, S), S)
        up = _read(x + S.width, columns, S)
        if grad is None:
            values = (value * up,)
        else:
            incoming = _read(grad, columns, S)
            values = incoming * up * slope, incoming * value
    return values


@triton.jit
def _largest(values: tl.tuple, so_far: tl.tensor) -> tl.tensor:
    for half in tl.static_range(len(values)):
        so_far = tl.maximum(so_far, _magnitude(values[half]))
    return so_far


@triton.jit
def _write(out: tl.tensor, values: tl.tuple, factor: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> None:
    for half in tl.static_range(len(values)):
        tl.store(out + half * S.width + columns, _to_fp8(values[half] * factor), columns < S.width)


@triton.jit
def fp8_rows(out: tl.tensor, scales: tl.tensor, x: tl.tensor, grad: tl.tensor, S: tl.constexpr) -> None:
    """A row of x; or with an activation, of the GLU of x's halves; or with `grad` too, of the gradient by x."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, S.columns)
    x += row * S.pitch
    out += row * S.written
    if grad is not None:
        grad += row * S.width
    largest = tl.zeros((S.columns,), tl.int32)
    if S.held:
        parts = ()
        for start in tl.static_range(0, S.width, S.columns):
            parts += (_values(x, grad, start + lanes, S),)
            largest = _largest(parts[start // S.columns], largest)
        factor = _set_scale(scales + row, tl.max(largest))
        for start in tl.static_range(0, S.width, S.columns):
            _write(out, parts[start // S.columns], factor, start + lanes, S)
    else:
        for start in range(0, S.width, S.columns):
            largest = _largest(_values(x, grad, start + lanes, S), largest)
        factor = _set_scale(scales + row, tl.max(largest))
        for start in range(0, S.width, S.columns):
            _write(out, _values(x, grad, start + lanes, S), factor, start + lanes, S)


@triton.jit
def fp8_norm(
    out: tl.tensor, scales: tl.tensor, total: tl.tensor, stream: tl.tensor, branch: tl.tensor, weight: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, S.columns)
    x = _read(stream + row * S.width, columns, S)
    if branch is not None:
        x = convert(x + _read(branch + row * S.width, columns, S), total.dtype.element_ty)
        store(total + row * S.width + columns, x, columns < S.width)
        x = convert(x, tl.float32)
    x *= inverse_root(tl.sum(x * x) / S.width + S.eps)
    x = tl.where(columns < S.width, x * _read(weight, columns, S), 0)
    _write(out + row * S.width, (x,), _set_scale(scales + row, tl.max(_magnitude(x))), columns, S)


@triton.jit
def _exponents(scales: tl.tensor, partners: tl.tensor, rows: tl.tensor, count: int) -> tl.tensor:
    """Of the rows' scales, times those of their partners. A NaN's is above all others."""
    own = tl.load(scales + rows, rows < count, 0).to(tl.int32, bitcast=True) >> 23 & 255
    other = own
    if partners is not None:
        other = tl.load(partners + rows, rows < count, 0).to(tl.int32, bitcast=True) >> 23 & 255
    return tl.where(tl.maximum(own, other) == 255, 510, own + other)


@triton.jit(do_not_specialize=["count"])
def fp8_common_scale(
    common: tl.tensor, scales: tl.tensor, partners: tl.tensor, count: int, COPIES: tl.constexpr
) -> None:
    """Fills `common` with the least power of two whose square is no less than any product of scales."""
    lanes, highest = tl.arange(0, 4096), tl.full((4096,), 2, tl.int32)
    for start in range(0, count, 4096):
        highest = tl.maximum(highest, _exponents(scales, partners, start + lanes, count))
    exponent = (tl.max(highest) + 1) >> 1
    for start in range(0, COPIES, 4096):
        tl.store(
            common + start + lanes, tl.where(exponent < 255, _power(exponent), float("nan")), start + lanes < COPIES
        )


@triton.jit(do_not_specialize=["count", "sixteens"])
def fp8_columns(
    out: tl.tensor, x: tl.tensor, scales: tl.tensor, partners: tl.tensor, common: tl.tensor, count: int, sixteens: int,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """Transposes x and brings it to the common scale. A row and its partner share the shift that they need."""
    across: tl.constexpr = (S.width + S.columns - 1) // S.columns
    rows = tl.program_id(0) // across * S.rows + tl.arange(0, S.rows)
    columns = tl.program_id(0) % across * S.columns + tl.arange(0, S.columns)
    exponent = tl.load(common).to(tl.int32, bitcast=True) >> 23 & 255
    shift = (2 * exponent - _exponents(scales, partners, rows, count) + S.odd) >> 1
    factor = _power(127 - tl.minimum(shift, 24)).to(tl.float16)
    exists = (rows < count)[:, None] & (columns < S.width)[None, :]
    values = _from_fp8(tl.load(x + rows[:, None].to(tl.int64) * S.width + columns[None, :], exists, 0.0))
    pitch = sixteens * 16
    written = (rows < pitch)[:, None] & (columns < S.width)[None, :]
    tl.store(out + columns[None, :].to(tl.int64) * pitch + rows[:, None], _to_fp8(values * factor[:, None]), written)


def _warps_for(values: int) -> int:
    return min(max(1, ceil_power_of_2(values) // (32 * VALUES_A_THREAD)), MOST_WARPS)


def _prepare_rows(out: Any, scales: Any, x: Tensor, grad: Optional, activation: str | None) -> Launch:
    width = x.shape[1] // (2 if activation else 1)
    written = width if grad is None else 2 * width
    warps, held = _warps_for(written), written <= 32 * VALUES_A_THREAD * MOST_WARPS
    options = Constants(
        width=width, written=written, pitch=x.stride(0), held=held, columns=512 * warps, activation=activation or "",
        precise=False,
    )  # fmt: skip
    return prepare(fp8_rows, x.device, len(x), [out, scales, x, grad], warps=warps, S=options)


def _new_rows(x: Tensor, width: int) -> Callable[[], tuple[Tensor, Tensor]]:
    values, scales = allocator(x.device, (len(x), width), FP8), allocator(x.device, (len(x), 1), torch.float32)
    return lambda: (values(), scales())


def plan_rows(x: Tensor, grad: Optional, activation: str | None) -> Callable[..., tuple[Tensor, Tensor]]:
    launch = _prepare_rows(FP8, torch.float32, x, grad, activation)
    allocate = _new_rows(x, x.shape[1] // (2 if activation and grad is None else 1))

    def run(x: Tensor, grad: Optional, activation: str | None) -> tuple[Tensor, Tensor]:
        launch(*(out := allocate()), x, grad)
        return out

    return run


def plan_rows_in_place(values: Tensor, scales: Tensor, x: Tensor) -> Callable[..., Tensor]:
    launch = _prepare_rows(values, scales, x, None, None)

    def run(values: Tensor, scales: Tensor, x: Tensor) -> Tensor:
        launch(values, scales, x, None)
        return values

    return run


def plan_norm(stream: Tensor, branch: Optional, weight: Tensor, eps: float) -> Callable[..., tuple[Tensor, ...]]:
    width, dtype = stream.shape[1], None if branch is None else torch.result_type(stream, branch)
    options = Constants(width=width, columns=ceil_power_of_2(width), eps=eps)
    examples: list[Example] = [FP8, torch.float32, dtype, stream, branch, weight]
    launch = prepare(fp8_norm, stream.device, len(stream), examples, warps=_warps_for(2 * width), S=options)
    allocate, new_total = _new_rows(stream, width), allocator(stream.device, stream.shape, dtype or stream.dtype)

    def run(stream: Tensor, branch: Optional, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        launch(*(out := allocate()), total := None if branch is None else new_total(), stream, branch, weight)
        return out if total is None else (*out, total)

    return run


def _plan_turn(x: Tensor, scales: Tensor, partners: Optional, odd: int) -> Callable[..., Tensor]:
    (count, width), pitch = x.shape, round_up(len(x), 16)
    programs = ceil_div(count, TURN.rows) * ceil_div(width, TURN.columns)
    fixed: dict[str, Any] = {"count": count, "sixteens": pitch // 16}
    options = Constants(width=width, rows=TURN.rows, columns=TURN.columns, odd=odd)
    examples: list[Example] = [FP8, x, scales, partners, torch.float32]
    launch = prepare(fp8_columns, x.device, programs, examples, warps=TURN.warps, S=options, **fixed)
    allocate = allocator(x.device, (width, pitch), FP8)

    def run(*tensors: Optional) -> Tensor:
        launch(out := allocate(), *tensors)
        return out

    return run


def plan_columns(a: Tensor, a_scales: Tensor, b: Optional, b_scales: Optional) -> Callable[..., tuple[Tensor, ...]]:
    copies = a.shape[1] if b is None else 1
    examples: list[Example] = [torch.float32, a_scales, b_scales]
    fill = prepare(fp8_common_scale, a.device, 1, examples, warps=16, count=len(a), COPIES=copies)
    new_common, turn_a = allocator(a.device, (copies, 1), torch.float32), _plan_turn(a, a_scales, b_scales, 0)
    turn_b = None if b is None or b_scales is None else _plan_turn(b, b_scales, a_scales, 1)

    def run(a: Tensor, a_scales: Tensor, b: Optional, b_scales: Optional) -> tuple[Tensor, ...]:
        fill(common := new_common(), a_scales, b_scales)
        first = turn_a(a, a_scales, b_scales, common)
        return (first, common) if turn_b is None else (first, common, turn_b(b, b_scales, a_scales, common))

    return run
