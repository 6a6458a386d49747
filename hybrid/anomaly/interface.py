"""What all detectors have in common: towards the code that uses one, and towards the method that scores for it."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hybrid.anomaly.results import Detections

State = dict[str, Tensor]  # each [series, ...]


class Detector(Protocol):
    """All that the files code needs, of an `AnomalyDetector` or of one that is spread over processes."""

    notes: dict[str, Any]

    @property
    def names(self) -> list[str]: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def measures_intervals(self) -> bool: ...

    def update(self, values: Any, timestamps: Any, lengths: Any) -> Detections: ...

    def remove(self, names: list[str]) -> None: ...

    def save(self, path: Path) -> None: ...


class Rows(NamedTuple):
    """The next rows of all series, on the detector's device."""

    values: Tensor  # float64 [series, rows], as is `seconds`
    seconds: Tensor
    lengths: Tensor | None  # int64 [series], from 0 to rows; None if all have all


class Method(Protocol):
    """A way to score. It holds no state: `AnomalyDetector` keeps, moves and saves the model and the tensors."""

    version: int  # of a saved detector
    probation: int  # by default
    models: int  # streams of the model, for each series
    measures_intervals: bool  # between rows; else it reads only their time of day
    allocates_first: bool  # whether, on a GPU, `advance` has all its memory before anything learns
    signed_fields: tuple[str, ...]  # the state's integers that may be negative

    def new_model(self, series: int, seed: int, device: torch.device) -> Any: ...

    def new_state(self, ranges: list[list[float] | None], probations: list[int], device: torch.device) -> State: ...

    def rows_seen(self, state: State) -> Tensor: ...

    def scratch_bytes(self, series: int, rows: int) -> int: ...

    def advance(self, model: Any, state: State, seed: int, rows: Rows) -> Detections:
        """Scores and learns. It writes to the tensors of `state`, or puts new ones in it."""

    def settings(self) -> Any:
        """The preset, as JSON can hold it."""
