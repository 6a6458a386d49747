"""Arguments for the ops: a small model that has learned a little."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hybrid.core.samples import Make
from hybrid.htm import reference
from hybrid.htm.config import Config
from hybrid.htm.initial import initial_state
from hybrid.htm.layout import Spec, work_layout

_STREAMS, _STEPS = 2, 12
CONFIG = Config(
    input_bits=37,
    columns=45,
    active_columns=4,
    boost_strength=2.0,
    cells_per_column=3,
    activation_threshold=3,
    matching_threshold=2,
    new_synapses=4,
    initial_permanence=0.5,
    punishment=0.05,
    max_segments=128,
)


def _bits(make: Make) -> Tensor:
    return (make.integers(4, _STREAMS, 3, CONFIG.spec().input_bits) == 0).repeat(1, _STEPS // 3, 1)


def _rows(make: Make, spec: Spec) -> tuple[Tensor, Tensor]:
    state = initial_state(spec, CONFIG.potential_fraction, range(_STREAMS), make.device)
    return state, state.new_zeros(_STREAMS, work_layout(spec).size)


def _outputs(state: Tensor, spec: Spec) -> tuple[Tensor, ...]:
    def filled(value: int, dtype: torch.dtype, *shape: int) -> Tensor:
        return state.new_full((_STREAMS, _STEPS, *shape), value, dtype=dtype)

    masks = [filled(0, torch.int64, width) for width in (spec.active, spec.active, spec.columns)]
    return filled(-1, torch.int32, spec.active), filled(0, torch.float32), *masks


def of_fused_step(make: Make) -> Iterator[tuple[Any, ...]]:
    spec = CONFIG.spec()
    uneven = make.integers(_STEPS, _STREAMS), make.integers(5, _STREAMS, _STEPS) == 0
    for lengths, resets in ((None, None), uneven):
        state, work = _rows(make, spec)
        yield state, work, _bits(make), lengths, resets, *_outputs(state, spec), tuple(spec), True


def of_stage(stage: str, make: Make) -> Iterator[tuple[Any, ...]]:
    """The state and workspace are as the stages before it leave them."""
    spec = CONFIG.spec()
    for live in (None, torch.arange(_STREAMS, device=make.device) > 0):
        (state, work), bits = _rows(make, spec), _bits(make)
        reference.run_steps(state, bits, None, None, _outputs(state, spec), spec, True)
        first, order = bits[:, 0].contiguous(), list(reference.STAGES)
        for earlier in order[1 : order.index(stage)]:
            reference.run_stage(earlier, state, work, first, None, spec, True)
        yield state, work, first if stage == "sp_overlap" else None, live, tuple(spec), True
