"""Loads, makes and saves the detector of a run."""

from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from hybrid.anomaly.detector import AnomalyDetector, method_of
from hybrid.anomaly.files.ledger import Ledger
from hybrid.anomaly.files.limits import MOST_SERIES
from hybrid.anomaly.files.memory import explained
from hybrid.anomaly.files.options import Model
from hybrid.anomaly.files.ranks import Ranks
from hybrid.anomaly.files.sharding import ShardedDetector
from hybrid.anomaly.interface import Detector
from hybrid.htm import capacity

_DEFAULTS = Model(preset="novelty", seed=0)


def resume(state: Path | None, model: Model, device: str | None) -> tuple[AnomalyDetector, Ledger]:
    """What the state holds, or a detector without series."""
    if state and state.exists():
        need = f"{state} needs about {2 * state.stat().st_size / 1e9:,.2f} GB while it is loaded"
        with explained(need, "free some, or give another --device"):
            saved = AnomalyDetector.load(state, device=device)
        return saved, Ledger.from_notes(saved.notes, state, model)
    model = replace(_DEFAULTS, **{name: value for name, value in asdict(model).items() if value is not None})
    if model.probation is None:
        model = replace(model, probation=method_of(str(model.preset)).probation)
    return AnomalyDetector([], device=device, **asdict(model)), Ledger(state.parent if state else Path(), model)


def count_with(detector: Detector, names: list[str]) -> int:
    if not 0 < (count := len({*detector.names, *names})) <= MOST_SERIES:
        raise ValueError(f"found {count:,} series, and a run takes 1 to {MOST_SERIES:,}; give --value, or other files")
    return count


def with_series(detector: AnomalyDetector, rows: dict[str, int], ranks: Ranks | None, device: str | None) -> Detector:
    """`rows` has each series' new rows."""
    if ranks:
        return ShardedDetector(detector, rows, ranks, device)
    known = set(detector.names)
    if added := [name for name in rows if name not in known]:
        detector.add(added)
    return detector


def memory_for(detector: AnomalyDetector, series: int) -> AbstractContextManager[None]:
    """Within it, a lack of memory is an error of one line."""
    each = detector.bytes_a_series
    need = f"{series:,} series need {series * each / 1e9:,.2f} GB ({each / 1e6:,.1f} MB each), twice that with --state"
    return explained(need, "score fewer at a time with --value, --ignore or fewer files, or give another --device")


def check_room_to_save(detector: AnomalyDetector, series: int) -> None:
    """Saving copies the models on the host, where Linux would kill the run at its end rather than refuse."""
    added = series - len(detector.names) if detector.device.type == "cpu" else 0
    if (series + added) * detector.bytes_a_series > capacity.free_bytes(torch.device("cpu")):
        raise MemoryError


def save(detector: Detector, ledger: Ledger, path: Path) -> None:
    detector.notes.update(ledger.to_notes())
    detector.save(path)
