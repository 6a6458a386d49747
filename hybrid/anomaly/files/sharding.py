"""One detector whose series are dealt to torchrun's ranks. No series sees another, so the bits stay the same."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from hybrid.anomaly.detector import AnomalyDetector
from hybrid.anomaly.files.ranks import Ranks
from hybrid.anomaly.results import Detections

_HOST = torch.device("cpu")
_SERIES_A_MESSAGE = 16  # each is megabytes, and a message is copied several times on its way


class ShardedDetector:
    """A `Detector`, on rank 0. `start` is on the CPU, and `rows` has each series' new rows."""

    def __init__(self, start: AnomalyDetector, rows: dict[str, int], ranks: Ranks, device: str | None) -> None:
        known = set(start.names)
        self.names = start.names + [name for name in rows if name not in known]
        self.notes, self.measures_intervals, self._ranks = start.notes, start.measures_intervals, ranks
        # Dealt by length, the ranks stay evenly loaded as series end.
        longest_first = sorted(self.names, key=lambda name: -rows.get(name, 0))
        hands = [longest_first[rank :: ranks.size] for rank in range(ranks.size)]
        old = [[name for name in hand if name in known] for hand in hands]
        new = [[name for name in hand if name not in known] for hand in hands]
        self._hands = [kept + added for kept, added in zip(old, new, strict=True)]
        for at in range(0, max(1, *map(len, old)), _SERIES_A_MESSAGE):
            ranks.call(_take, ((start.select(hand[at : at + _SERIES_A_MESSAGE], _HOST),) for hand in old))
        self.device: torch.device = ranks.call(_start, ((added, device) for added in new))[0]

    def remove(self, names: list[str]) -> None:
        gone = set(names)
        self._ranks.call(_remove, [([name for name in hand if name in gone],) for hand in self._hands])
        self.names, *self._hands = ([name for name in each if name not in gone] for each in (self.names, *self._hands))

    def update(self, values: np.ndarray, timestamps: np.ndarray, lengths: np.ndarray) -> Detections:
        place = {name: index for index, name in enumerate(self.names)}
        picks = [[place[name] for name in hand] for hand in self._hands]
        answers = self._ranks.call(_update, ((values[pick], timestamps[pick], lengths[pick]) for pick in picks))
        order = np.argsort([index for pick in picks for index in pick])
        return Detections(*(torch.from_numpy(np.concatenate(parts)[order]) for parts in zip(*answers, strict=True)))

    def save(self, path: Path) -> None:
        """The file that one process would write: it knows nothing of ranks."""
        starts = range(0, len(self.names), _SERIES_A_MESSAGE)
        whole = AnomalyDetector.concat([self._fetch(self.names[at : at + _SERIES_A_MESSAGE]) for at in starts])
        whole.notes = self.notes
        whole.save(path)

    def _fetch(self, names: list[str]) -> AnomalyDetector:
        return AnomalyDetector.concat(self._ranks.call(_give, [(names,)] * self._ranks.size)).select(names, _HOST)


def own_device(device: str | None) -> torch.device:
    """Unless one is named, this rank's GPU. Ranks share GPUs if there are too few."""
    if device not in (None, "cuda"):
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device(device or "cpu")


def _take(kept: SimpleNamespace, part: AnomalyDetector) -> None:
    vars(kept).setdefault("parts", []).append(part)


def _start(kept: SimpleNamespace, added: list[str], device: str | None) -> torch.device:
    place = own_device(device)
    if place.type == "cuda":
        torch.cuda.set_device(place)  # or each rank would also open a context on the first GPU
    share = AnomalyDetector.concat(vars(kept).pop("parts"))
    kept.detector = share.select(share.names, place)
    kept.detector.add(added)
    return place


def _remove(kept: SimpleNamespace, names: list[str]) -> None:
    kept.detector.remove(names)


def _update(kept: SimpleNamespace, values: np.ndarray, seconds: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    return [field.cpu().numpy() for field in vars(kept.detector.update(values, seconds, lengths)).values()]


def _give(kept: SimpleNamespace, wanted: list[str]) -> AnomalyDetector:
    held = set(kept.detector.names)
    return kept.detector.select([name for name in wanted if name in held], _HOST)
