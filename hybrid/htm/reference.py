"""The order of the stages, and the reference over streams and steps. Tensors on a GPU are copied there and back."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace as Fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.htm import reference_sp as sp
from hybrid.htm import reference_tm as tm
from hybrid.htm.layout import Layout, Spec, state_layout, work_layout

# In the order of a step.
STAGES: dict[str, Callable[..., None]] = {
    "tm_reset": tm.tm_reset,
    "sp_overlap": sp.sp_overlap,
    "sp_topk": sp.sp_topk,
    "sp_learn": sp.sp_learn,
    "sp_duty": sp.sp_duty,
    "sp_boost_fused": sp.sp_boost_fused,
    "tm_predict": tm.tm_predict,
    "tm_anomaly": tm.tm_anomaly,
    "tm_activate": tm.tm_activate,
    "tm_punish": tm.tm_punish,
    "tm_learn": tm.tm_learn,
    "tm_grow": tm.tm_grow,
}
_LEARNING = frozenset(("sp_learn", "sp_duty", "sp_boost_fused", "tm_punish", "tm_learn", "tm_grow"))
_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("uint8", "int16", "int32", "int64", "float32")}


def has_effect(stage: str, spec: Spec, learn: bool) -> bool:
    """Whether the model has the stage's part, and learns if the stage does."""
    return bool(spec.input_bits if stage.startswith("sp_") else spec.cells) and (learn or stage not in _LEARNING)


def stages_of_a_step(spec: Spec, learn: bool) -> list[str]:
    return [stage for stage in STAGES if stage != "tm_reset" and has_effect(stage, spec, learn)]


def fields(layout: Layout, row: np.ndarray) -> Fields:
    """Views of one stream's bytes."""
    places = layout.fields.items()
    return Fields(**{name: np.ndarray(at.shape, _DTYPES[at.dtype], row.data, at.offset) for name, at in places})


def _read(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.cpu().numpy()


@contextlib.contextmanager
def editing(*tensors: Tensor | None) -> Iterator[list[Any]]:
    arrays = [_read(tensor) for tensor in tensors]
    yield arrays
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor is not None and tensor.is_cpu:
            torch.autograd.graph.increment_version(tensor)
        elif tensor is not None:
            tensor.copy_(torch.from_numpy(array))


def _run(stage: str, spec: Spec, state: Fields, work: Fields, bits: np.ndarray | None, learn: bool) -> None:
    extra = (bits,) if stage == "sp_overlap" else (learn,) if stage == "tm_predict" else ()
    STAGES[stage](spec, state, work, *extra)


def run_stage(
    stage: str, state: Tensor, work: Tensor, bits: Tensor | None, live: Tensor | None, spec: Spec, learn: bool
) -> None:
    if not has_effect(stage, spec, learn):
        return
    inputs = _read(bits)
    with editing(state, work) as (states, works):
        for stream in range(len(state)) if live is None else np.flatnonzero(_read(live)).tolist():
            own = fields(state_layout(spec), states[stream]), fields(work_layout(spec), works[stream])
            _run(stage, spec, *own, None if bits is None else inputs[stream], learn)


def run_steps(
    states: Tensor,
    bits: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    outputs: Any,
    spec: Spec,
    learn: bool,
) -> None:
    """`outputs` are htm_fused_step's five."""
    streams, steps = outputs[0].shape[:2]
    inputs, resetting, stages = _read(bits), _read(resets), stages_of_a_step(spec, learn)
    work = fields(work_layout(spec), np.zeros(work_layout(spec).size, np.uint8))
    with editing(states, *outputs) as (rows, columns, anomaly, active_cells, winner_cells, predictions):
        for stream, length in enumerate([steps] * streams if lengths is None else lengths.tolist()):
            state = fields(state_layout(spec), rows[stream])
            for step in range(min(length, steps)):
                at = stream, step
                if resets is not None and resetting[at]:
                    tm.tm_reset(spec, state, work)
                if bits is None:
                    sp.set_columns(work, columns[at][columns[at] >= 0])
                for stage in stages:
                    _run(stage, spec, state, work, None if bits is None else inputs[at], learn)
                columns[at] = work.columns
                if anomaly is not None:
                    anomaly[at] = work.anomaly
                if active_cells is not None:
                    active_cells[at] = state.active_cells
                if winner_cells is not None:
                    winner_cells[at] = state.winner_cells
                if predictions is not None:
                    predictions[at] = tm.predictions(spec, state)
