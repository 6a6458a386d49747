"""The alarms that users get: each preset with its own defaults, told no range, at the threshold 0.5.

The data and labels are Numenta's (NAB) and Microsoft's (the Cloud Monitoring Dataset, 30 of its series). `novelty` was
tuned on NAB's even files, which are every second by sorted path from the first, on the cloud series, and on other draws
of independent noise. The odd files are held out. A difference on half of NAB is uncertain by about 12 points.

The cloud series are scored as NAB is, with each labelled run widened on both sides by 5% of the rows over the number of
runs. AP is the average precision of the score against the labels, as a mean over the files that have one. Like NAB's
score, it leaves out a file's first 15%, or 750 rows. The z-score is over the last 8,192 rows, and has no threshold.

A CPU gives the same scores as a GPU. There it takes 20 minutes, with less noise and without the preset `default`.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import hybrid
from bench.cloud import average_precision, read_cloud
from bench.nab_scoring import Series, label, read_corpus, score_at
from bench.report import Table, announced
from hybrid.anomaly.detector import method_of
from hybrid.htm import AnomalyDetector

PRESETS, ALARM = {"cuda": ("novelty", "default"), "cpu": ("novelty",)}, 0.5
PARTS = {"NAB": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
NOISE_SIZES, YOUNG_ROWS = {"cuda": (32, 77_000), "cpu": (4, 30_000)}, (2_000, 20_000)


def _correlated(random: np.random.Generator, size: int) -> np.ndarray:
    smoothed = pd.Series(random.normal(size=size)).ewm(alpha=0.2).mean().to_numpy()
    return smoothed / smoothed.std()


NOISES: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "Gaussian": lambda random, size: random.normal(size=size),
    "exponential": lambda random, size: random.exponential(size=size),
    "log-normal": lambda random, size: random.lognormal(size=size),
    "Poisson, mean 2": lambda random, size: random.poisson(2, size).astype(float),
    "Gaussian, correlated by 0.8": _correlated,
    "log-normal, correlated likewise": lambda random, size: np.exp(_correlated(random, size)),
}


def detect(corpus: Sequence[Series], preset: str, device: str) -> np.ndarray:
    detector = AnomalyDetector([series.name for series in corpus], preset=preset, device=device)
    found = detector.update([series.values for series in corpus], [series.times for series in corpus])
    return found.score.cpu().numpy()


def z_scores(values: np.ndarray) -> np.ndarray:
    earlier = pd.Series(values).shift().rolling(8192, min_periods=2)
    return ((values - earlier.mean()) / earlier.std()).abs().fillna(0).clip(upper=1e300).to_numpy()


def mean_precision(corpus: list[Series], labels: list[np.ndarray], scores: Sequence[np.ndarray]) -> float:
    rows = [slice(series.probation, len(series.values)) for series in corpus]
    each = zip(scores, labels, rows, strict=True)
    return statistics.mean(average_precision(score[at], truth[at]) for score, truth, at in each if truth[at].any())


def accuracy(nab: list[Series], data: Path, device: str) -> Table:
    (cloud, labels), rows = read_cloud(data / "cloud"), []
    for preset in PRESETS[device]:
        scores, in_cloud = detect(nab, preset, device), detect(cloud, preset, device)
        row = {name: score_at(nab[part], scores[part], ALARM)["standard"] for name, part in PARTS.items()}
        others = {f"NAB, {key}": value for key, value in score_at(nab, scores, ALARM).items() if key != "standard"}
        row |= {**others, "cloud": score_at(cloud, in_cloud, ALARM)["standard"]}
        rows.append({"detector": preset, **row, "cloud AP": mean_precision(cloud, labels, in_cloud)})
    rows.append({"detector": "z-score", "cloud AP": mean_precision(cloud, labels, [z_scores(s.values) for s in cloud])})
    return Table("Scores", rows, "The targets are 73 on NAB, 72 on its odd files, 36 on cloud, and the z-score's AP.")


def false_alarms(device: str) -> Table:
    random, rows, (count, length) = np.random.default_rng(1), [], NOISE_SIZES[device]
    times = np.datetime64("2024-01-01T00:00:00") + 300 * np.arange(length)
    for name, draw in NOISES.items():
        corpus = [label(str(index), times, draw(random, length), []) for index in range(count)]
        for preset in PRESETS[device][: None if name == "Gaussian" else 1]:
            start, alarms = method_of(preset).probation, detect(corpus, preset, device) >= ALARM
            spans = {f"first {stop:,}": alarms[:, start:stop] for stop in YOUNG_ROWS}
            spans |= {"all": alarms[:, start:], f"after {YOUNG_ROWS[-1]:,}": alarms[:, YOUNG_ROWS[-1] :]}
            rates = {span: f"{part.size / part.sum():,.0f}" if part.any() else "none" for span, part in spans.items()}
            rows.append({"noise": name, "detector": preset, "alarms": int(spans["all"].sum()), **rates})
    note = f"Rows for each alarm after the probation, on {count} series of {length:,} rows, 5 minutes apart."
    return Table("False alarms", rows, f"{note} The target is 5,000 or more.")


def seconds_for(corpus: Sequence[Series], device: str) -> float:
    start = time.perf_counter()
    detect(corpus, "novelty", device)
    return time.perf_counter() - start


def speed(nab: list[Series], device: str) -> Table:
    taxi = [series for series in nab if "nyc_taxi" in series.name]
    with hybrid.use("torch"):
        cases = {"nyc_taxi, on the CPU": (taxi, seconds_for(taxi, "cpu"))}
    if device == "cuda":
        cases["all of NAB"] = nab, statistics.median(seconds_for(nab, device) for _ in range(3))
    rows = [
        {"case": case, "seconds": seconds, "rows/s": sum(len(series.values) for series in corpus) / seconds}
        for case, (corpus, seconds) in cases.items()
    ]
    return Table("Time of `novelty`", rows, "Warm, from arrays to scores on the host, with construction.")


def run(data: Path) -> list[Table]:
    nab, device = read_corpus(data / "nab"), "cuda" if torch.cuda.is_available() else "cpu"
    with hybrid.use("ptx" if device == "cuda" else "torch"):
        return [announced(accuracy(nab, data, device)), announced(false_alarms(device)), announced(speed(nab, device))]
