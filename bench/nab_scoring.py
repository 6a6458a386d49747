"""Reads the Numenta Anomaly Benchmark and scores detections as it does. Its data and labels are by Numenta."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The costs of a false positive and of a missed window.
PROFILES = {"standard": (0.11, 1.0), "low FP": (0.22, 1.0), "low FN": (0.11, 2.0)}


class Series(NamedTuple):
    name: str
    times: np.ndarray
    values: np.ndarray
    windows: list[tuple[int, int]]  # first and last row
    worth: np.ndarray  # of a detection at each row: positive in a window, else negative in units of FP

    @property
    def probation(self) -> int:
        return min(len(self.values) * 15 // 100, 750)


def _sigmoid(position: np.ndarray | float) -> np.ndarray:
    return np.where(position > 3, -1.0, 2 / (1 + np.exp(5 * np.minimum(position, 3))) - 1)


def label(name: str, times: np.ndarray, values: np.ndarray, windows: list[tuple[int, int]]) -> Series:
    rows, worth = np.arange(len(values)), np.full(len(values), -1.0)
    for first, last in windows:
        width = last - first + 1
        worth[first : last + 1] = _sigmoid((rows[first : last + 1] - last - 1) / width) / _sigmoid(-1.0)
        worth[last + 1 :] = _sigmoid((rows[last + 1 :] - last) / (width - 1))
    return Series(name, times, values, windows, worth)


def read_corpus(folder: Path) -> list[Series]:
    """All files, by sorted path."""
    corpus = []
    for name, spans in sorted(json.loads((folder / "labels" / "combined_windows.json").read_text()).items()):
        lines = (folder / "data" / name).read_text().splitlines()[1:]
        stamps, numbers = zip(*(line.split(",") for line in lines), strict=True)
        times = np.array(stamps, dtype="datetime64[s]")
        rows = [[int(np.flatnonzero(times == np.datetime64(end))[0]) for end in span] for span in spans]
        corpus.append(label(name, times, np.array(numbers, dtype=float), [(first, last) for first, last in rows]))
    return corpus


def sweep(corpus: Sequence[Series], scores: Sequence[np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Every threshold that matters, falling from infinity, and each profile's final score at each."""
    # What changes as the threshold falls to a row's score: (score, worth in windows, worth outside, windows found).
    events, windows = [np.array([[np.inf], [0], [0], [0]])], 0
    for series, padded in zip(corpus, scores, strict=True):
        score = padded[: len(series.values)]
        if np.isnan(score).any():
            raise ValueError(f"{series.name} has rows without a score")
        outside = series.probation + np.flatnonzero(series.worth[series.probation :] <= 0)
        events.append(np.stack([score[outside], 0 * outside, series.worth[outside], 0 * outside]))
        for first, last in series.windows:
            rows = np.arange(max(first, series.probation), last + 1)
            if len(rows):
                # Only a row that beats all before it can be the window's first detection.
                rows = rows[np.diff(np.maximum.accumulate(score[rows]), prepend=-np.inf) > 0]
                gains = -np.diff(series.worth[rows], append=0)
                events.append(np.stack([score[rows], gains, 0 * rows, rows == rows[-1]]))
                windows += 1
    table = np.concatenate(events, 1)
    table = table.take(np.argsort(-table[0]), 1)
    ends = np.flatnonzero(np.diff(table[0], append=-np.inf))
    inside, outside, found = table[1:].cumsum(1)[:, ends]
    finals = {
        profile: 100 * (inside + false_positive * outside + miss * found) / (windows * (1 + miss))
        for profile, (false_positive, miss) in PROFILES.items()
    }
    return table[0, ends], finals


def final_scores(corpus: Sequence[Series], scores: Sequence[np.ndarray]) -> dict[str, float]:
    """Each profile's score at its best threshold."""
    return {profile: float(finals.max()) for profile, finals in sweep(corpus, scores)[1].items()}


def score_at(corpus: Sequence[Series], scores: Sequence[np.ndarray], threshold: float) -> dict[str, float]:
    """Each profile's score at one fixed threshold."""
    thresholds, finals = sweep(corpus, scores)
    return {profile: float(each[np.flatnonzero(thresholds >= threshold)[-1]]) for profile, each in finals.items()}
