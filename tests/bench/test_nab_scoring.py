import math

import numpy as np
import pytest

from bench import nab_scoring


def sigmoid(position):
    return -1 if position > 3 else 2 / (1 + math.exp(5 * position)) - 1


def score_row_by_row(corpus, scores, threshold, false_positive, miss):
    total = windows = 0
    for series, score in zip(corpus, scores, strict=True):
        alarms = [row for row in range(series.probation, len(score)) if score[row] >= threshold]
        for first, last in series.windows:
            inside = [row for row in alarms if first <= row <= last]
            total += sigmoid(-(last - inside[0] + 1) / (last - first + 1)) / sigmoid(-1) if inside else -miss
            windows += 1
        for row in alarms:
            first, last = max((window for window in series.windows if window[0] <= row), default=(None, None))
            if first is None or row > last:
                total += false_positive * (-1 if first is None else sigmoid((row - last) / (last - first)))
    return 100 * (total + windows * miss) / (windows + windows * miss)


def test_the_sweep_scores_every_threshold_as_the_rules_do():
    random = np.random.default_rng(0)
    windows = [[], [(25, 40), (60, 70)], [(100, 119), (190, 199)]]
    corpus = [nab_scoring.label("", np.arange(200), np.zeros(200), spans) for spans in windows]
    scores = random.random((3, 200)).round(2)  # with ties
    thresholds, finals = nab_scoring.sweep(corpus, scores)
    for profile, costs in nab_scoring.PROFILES.items():
        expected = [score_row_by_row(corpus, scores, threshold, *costs) for threshold in thresholds]
        assert finals[profile] == pytest.approx(expected)
        every = [score_row_by_row(corpus, scores, threshold, *costs) for threshold in np.unique(scores)]
        assert nab_scoring.final_scores(corpus, scores)[profile] == pytest.approx(max(0, *every))


def test_the_range_rule_gets_its_known_scores(data_dir):
    corpus, scores = nab_scoring.read_corpus(data_dir / "nab"), []
    assert sum(len(series.values) for series in corpus) == 365_558
    assert sum(len(series.windows) for series in corpus) == 116
    for series in corpus:
        low, high = np.minimum.accumulate(series.values)[:-1], np.maximum.accumulate(series.values)[:-1]
        margin, later = 0.05 * (high - low), series.values[1:]
        scores.append(np.append(0.0, (later > high + margin) | (later < low - margin)))
    known = {"standard": 50.8, "low FP": 50.0, "low FN": 52.6}
    assert nab_scoring.final_scores(corpus, scores) == pytest.approx(known, abs=0.1)  # their last digit
