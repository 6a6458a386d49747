"""What the tests of the preset novelty share."""

import numpy as np
import torch

import hybrid
from hybrid.htm import AnomalyDetector


def novelty(series=1, device="cpu", **options):
    return AnomalyDetector([str(index) for index in range(series)], preset="novelty", device=device, **options)


def every(minutes, rows):
    return 1.7e9 + 60.0 * minutes * np.arange(rows)


def awkward(rows):
    """Values and times with all that has a rule of its own."""
    random = np.random.default_rng(0)
    steps, times = np.arange(rows), every(50, rows) + random.integers(100, size=(7, rows))
    values = np.stack([
        random.lognormal(size=rows),
        random.random(rows).cumsum(),
        np.sin(steps * (np.pi / 16)),
        np.where(steps < 70, steps, random.normal(size=rows)),  # a counter, and then none
        random.choice([0.0, -0.0, 1.7e308, -1.7e308, 5e-324, 1], rows),
        np.full(rows, 0.1),
        random.normal(size=rows),
    ])  # fmt: skip
    values[0, -60:-48], values[0, :3], values[2, -30], values[5, -20] = np.nan, np.inf, 4, 0.2
    values[1, -50:] -= values[1, -51]
    times[1, -10:] += 1e6
    times[2, 40:50], times[3], times[4, -40], times[6] = np.nan, np.nan, np.inf, times[6] - 3e9
    times[5, 30:] -= 7200
    return values, times


def outcome(detector, backend, *args):
    """All of a call's results, and the state after it."""
    with hybrid.use(backend):
        found = detector.update(*args)
    return {key: each.cpu() for key, each in {**vars(found), **detector._state, "htm": detector._model.state}.items()}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
