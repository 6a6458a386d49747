"""The kernels take bare pointers and trust the spec, so every tensor is held against the spec before a launch."""

from typing import Any

import torch
from torch import Tensor

from hybrid.htm.layout import Spec, state_layout, work_layout

_ALIGNMENT = 16  # of the kernels' widest loads


def _expect(name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], state: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        raise TypeError(f"{name} must be a {dtype} tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)} for this spec, not {list(tensor.shape)}")
    if tensor.device != state.device:
        raise ValueError(f"{name} is on {tensor.device}, but state is on {state.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def expect_layout(name: str, tensor: Any, dtype: torch.dtype, shape: list[int], device: torch.device) -> None:
    """As `_expect`, with one error that states all of it."""
    found = (tensor.dtype, list(tensor.shape), tensor.device) if isinstance(tensor, Tensor) else None
    if found != (dtype, shape, device) or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous {dtype} tensor of shape {shape} on {device}")


def _expect_none(name: str, tensor: Any, why: str) -> None:
    if tensor is not None:
        raise ValueError(f"{name} must be None: {why}")


def _check_common(state: Tensor, work: Tensor, spec: tuple[Any, ...], learn: bool) -> Spec:
    if not isinstance(spec, tuple) or len(spec) != len(Spec._fields):
        raise TypeError(f"spec must be the tuple that Config.spec() gives, not {spec!r}")
    if not isinstance(learn, bool):
        raise TypeError(f"learn must be True or False, not {learn!r}")
    if not isinstance(state, Tensor) or state.ndim != 2:
        raise TypeError("state must be a tensor of [streams, bytes]")
    sizes = Spec(*spec)
    for name, rows, layout in (("state", state, state_layout(sizes)), ("work", work, work_layout(sizes))):
        _expect(name, rows, torch.uint8, (len(state), layout.size), state)
        if rows.data_ptr() % _ALIGNMENT:
            raise ValueError(f"{name} must start at a multiple of {_ALIGNMENT} bytes")
    return sizes


def check_stage(
    stage: str, state: Tensor, work: Tensor, bits: Any, live: Any, spec: tuple[Any, ...], learn: bool
) -> None:
    sizes = _check_common(state, work, spec, learn)
    if stage == "sp_overlap":
        _expect("bits", bits, torch.bool, (len(state), sizes.input_bits), state)
    else:
        _expect_none("bits", bits, "only sp_overlap reads them")
    if live is not None:
        _expect("live", live, torch.bool, (len(state),), state)


def check_fused_step(*args: Any) -> None:
    state, work, bits, lengths, resets, columns, anomaly, active_cells, winner_cells, predictions, spec, learn = args
    sizes = _check_common(state, work, spec, learn)
    if not isinstance(columns, Tensor) or columns.ndim != 3:
        raise TypeError("columns must be a tensor of [streams, steps, active]")
    each_step = len(state), columns.shape[1]
    _expect("columns", columns, torch.int32, (*each_step, sizes.active), state)
    if sizes.input_bits:
        _expect("bits", bits, torch.bool, (*each_step, sizes.input_bits), state)
    else:
        _expect_none("bits", bits, "the spec has no spatial pooler")
    if lengths is not None:
        _expect("lengths", lengths, torch.int64, each_step[:1], state)
    for name, tensor, dtype, shape in (
        ("resets", resets, torch.bool, each_step),
        ("anomaly", anomaly, torch.float32, each_step),
        ("active_cells", active_cells, torch.int64, (*each_step, sizes.active)),
        ("winner_cells", winner_cells, torch.int64, (*each_step, sizes.active)),
        ("predictions", predictions, torch.int64, (*each_step, sizes.columns)),
    ):
        if not sizes.cells:
            _expect_none(name, tensor, "the spec has no temporal memory")
        elif tensor is not None or name == "anomaly":
            _expect(name, tensor, dtype, shape, state)
