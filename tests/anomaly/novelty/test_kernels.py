"""The PTX gives the reference's bits."""

import numpy as np
import pytest

import hybrid
from tests.anomaly.novelty.cases import assert_same, awkward, every, novelty, outcome
from tests.memory import retried


@pytest.mark.parametrize("probation", [0, 20])
def test_awkward_series_in_calls_of_any_length(ptx_device, probation):
    values, times = awkward(170)
    options = {"probation": probation, "value_range": {"0": (0, 50), "1": (0, 9), "6": (0, 1e-300)}, "seed": 3}
    ours, reference = novelty(7, ptx_device, **options), novelty(7, **options)
    for rows, lengths in ((slice(1), None), (slice(1, 40), [39, 0, 5, 39, 39, 39, 1]), (slice(40, None), None)):
        given = values[:, rows], times[:, rows], lengths
        assert_same(outcome(ours, "ptx", *given), expected := outcome(reference, "torch", *given))
    assert {0, 4, 7} <= set(expected["reason"].flatten().tolist()) and (expected["reason"][1] > 16).any()


def test_where_the_history_and_the_blocks_wrap_around(ptx_device):
    rows, reference = 8230, novelty()
    values, times = np.random.default_rng(1).normal(size=(1, rows)), every(5, rows)
    values[0, [9, 4100, 8200]] = 1e30, 9, -9
    for start, stop in ((4070, 4130), (8170, rows)):
        seen = reference.rows_seen["0"]
        outcome(reference, "torch", values[:, seen:start], times[seen:start])
        ours, given = reference.select("0", ptx_device), (values[:, start:stop], times[start:stop])
        assert_same(outcome(ours, "ptx", *given), expected := outcome(reference, "torch", *given))
        assert expected["score"].max() >= 0.5


def test_an_update_of_many_series_is_three_launches(ptx_device):
    values = np.random.default_rng(2).normal(size=(35, 2))
    with hybrid.record() as calls:
        found = outcome(novelty(35, ptx_device), "ptx", values)
    assert_same(found, outcome(novelty(35), "torch", values))
    assert dict(calls) == {"novelty_encode": 1, "htm_fused_step": 1, "novelty_score": 1}
    assert all(backend.startswith("ptx") for each in calls.backends.values() for backend in each)


def test_running_out_of_memory_leaves_the_detector(device):
    ours, twin = novelty(1, device), novelty(1, device)

    def assert_alike():
        assert_same((ours._state, ours._model.state), (twin._state, twin._model.state))

    found = retried(lambda: ours.update([[1.0, 2.0]]), assert_alike)
    assert_same(found.raw, twin.update([[1.0, 2.0]]).raw)
    assert_alike()


@pytest.mark.gpu
def test_long_awkward_series(device):
    given = awkward(1500)
    assert_same(outcome(novelty(7, device), "ptx", *given), outcome(novelty(7), "torch", *given))
