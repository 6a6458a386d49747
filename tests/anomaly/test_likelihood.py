import math

import numpy as np
import pytest
import torch

from hybrid.anomaly import likelihood


def score_row_by_row(raw, values, probation, window):
    means = np.array([raw[max(0, row + 1 - window) : row + 1].mean() for row in range(len(raw))])
    scores = []
    for row in range(len(raw)):
        if row >= probation and (row == probation or row % 100 == 0):
            rows = slice(max(row - 8640, probation // 2), row)
            flat = len(set(values[rows])) < 2
            fit = None if flat else (max(means[rows].mean(), 0.03), math.sqrt(max(means[rows].var(), 0.0003)))
        tail = 0.5 if row < probation or not fit else math.erfc((means[row] - fit[0]) / fit[1] / 1.4142) / 2
        scores.append(math.log(1e-10 + tail) / math.log(1e-10))
    return np.array(scores)


@pytest.mark.parametrize(("probation", "window"), [(750, 10), (237, 3), (0, 10)])
def test_scores_follow_the_rules_past_the_end_of_the_fit(probation, window, device):
    random, rows = np.random.default_rng(0), 10_500
    raw = random.integers(0, 41, rows) / 40 * (random.random(rows) < np.linspace(0.4, 0, rows))
    raw[9000:9030] = 1
    values = np.where(np.arange(rows) < 1000, 5, random.random(rows))

    def after_no_history(array):
        return torch.tensor(np.pad(array, (likelihood.history_rows(window), 0)), device=device).round().long()[None]

    changed = (np.diff(values, prepend=0) != 0) * 1.0
    seen, first = torch.tensor([[0]], device=device), torch.tensor([[probation]], device=device)
    z = likelihood.z_scores(after_no_history(raw * likelihood.RAW_ONE), after_no_history(changed), seen, first, window)
    scores = likelihood.tail_score(z)[0].cpu().numpy()
    expected = score_row_by_row(raw, values, probation, window)
    assert (expected > 0.5).sum() > 10
    assert scores == pytest.approx(expected, abs=1e-5)  # deviations are rounded to 2^-22


def test_an_alarm_scores_a_half():
    assert 0.5 <= likelihood.tail_score(torch.tensor(likelihood.ALARM_Z, dtype=torch.float64)) < 0.50001
