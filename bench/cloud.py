"""Reads Microsoft's Cloud Monitoring Dataset, whose data and labels are by Microsoft, for scoring as NAB is scored."""

from pathlib import Path

import numpy as np
import pandas as pd

from bench.nab_scoring import Series, label


def _windows(labels: np.ndarray) -> list[tuple[int, int]]:
    """Each labelled run, widened on both sides by 5% of the rows over the number of runs. Those that meet join."""
    runs, windows = np.flatnonzero(np.diff(labels, prepend=False, append=False)).reshape(-1, 2).tolist(), []
    for start, stop in runs:
        margin = len(labels) // (20 * len(runs))
        first, last = max(0, start - margin), min(len(labels), stop + margin) - 1
        if windows and first <= windows[-1][1]:
            first = windows.pop()[0]
        windows.append((first, last))
    return windows


def read_cloud(folder: Path) -> tuple[list[Series], list[np.ndarray]]:
    """The series without their empty rows, and each row's label."""
    corpus, labels = [], []
    for path in sorted(folder.glob("*/*.csv")):
        frame = pd.read_csv(path).dropna(subset="Value")
        times = pd.to_datetime(frame["TimeStamp"], utc=True).dt.tz_localize(None).to_numpy("datetime64[s]")
        labels.append(frame["Label"].to_numpy() > 0)
        corpus.append(label(path.name, times, frame["Value"].to_numpy(float), _windows(labels[-1])))
    return corpus, labels


def average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Rows with equal scores count together."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits = labels[order].cumsum()[ends]
    return float((np.diff(hits, prepend=0) * hits / (ends + 1)).sum() / hits[-1])
