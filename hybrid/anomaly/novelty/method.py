"""`novelty` as a detector's method: three launches for any number of rows and series."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hybrid.anomaly.interface import Rows, State
from hybrid.anomaly.novelty import layout, ops
from hybrid.anomaly.results import Detections
from hybrid.htm.config import Config
from hybrid.htm.layout import work_layout
from hybrid.htm.modules import TemporalMemory
from hybrid.htm.ops import htm_fused_step
from hybrid.runtime.strides import allocator

NAME = "novelty"
# Small, since the windows do most of the remembering. The encoder sets the columns itself, so there is no pooler.
CONFIG = Config(
    columns=layout.ACTIVE * layout.GROUP_COLUMNS,
    active_columns=layout.ACTIVE,
    cells_per_column=4,
    activation_threshold=5,
    matching_threshold=4,
    new_synapses=8,
    max_segments=1024,
)
_SPEC = TemporalMemory.spec_of(CONFIG)
_WORK_BYTES = work_layout(_SPEC).size
_ROW_BYTES = 160  # of a row's inputs, outputs and what the launches hand on


@functools.lru_cache(64)
def _allocators(device: torch.device, series: int, rows: int) -> list[Callable[[], Tensor]]:
    for_htm = allocator(device, (series, rows), torch.float32), allocator(device, (series, _WORK_BYTES), torch.uint8)
    return [*ops.output_allocators(device, series, rows), *for_htm]


class NoveltyMethod:
    version, probation, models, measures_intervals, allocates_first = 2, 64, 1, True, True
    signed_fields: tuple[str, ...] = ("maxima",)  # which have -1 for none

    def new_model(self, series: int, seed: int, device: torch.device) -> TemporalMemory:
        return TemporalMemory(CONFIG, streams=series, seed=seed, device=device)

    def new_state(self, ranges: list[list[float] | None], probations: list[int], device: torch.device) -> State:
        with torch.inference_mode(False):  # it is written in place, also outside that mode
            return layout.new_state(ranges, probations, device)

    def rows_seen(self, state: State) -> Tensor:
        return state["encoder"][:, layout.ENCODER.index("rows_seen")].long()

    def scratch_bytes(self, series: int, rows: int) -> int:
        return series * (rows * _ROW_BYTES + _WORK_BYTES)

    def advance(self, model: TemporalMemory, state: State, seed: int, rows: Rows) -> Detections:
        values, seconds = rows.values.contiguous(), rows.seconds.contiguous()
        buffers = [new() for new in _allocators(values.device, *values.shape)]
        packed, columns, counts, scores, flags, anomalies, work = buffers
        ops.novelty_encode(state["encoder"], values, seconds, rows.lengths, packed, columns, counts, scores, flags)
        htm_fused_step(model.state, work, None, counts, None, columns, anomalies, None, None, None, tuple(_SPEC), True)
        kept = state["tally"], state["history"], state["minutes"], state["maxima"]
        ops.novelty_score(*kept, packed, anomalies, counts, scores, flags)
        (score, raw), (missing, reason) = scores.unbind(), flags.unbind()
        return Detections(score, raw, missing.view(torch.bool), score, reason)

    def settings(self) -> str:
        return NAME
