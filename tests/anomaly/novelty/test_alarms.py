"""What alarms, what does not, and why."""

import numpy as np
import pytest

from bench.nab_scoring import read_corpus
from hybrid.anomaly.novelty import distances, layout
from tests.anomaly.novelty.cases import every, novelty


@pytest.fixture
def alarms(device):
    def find(values, times=None, **options):
        found = novelty(1, device, **options).update([values], times)
        return {row: found.why(0, row) for row in np.flatnonzero(found.score[0].cpu() >= 0.5).tolist()}

    return find


def noise(rows):
    return np.random.default_rng(0).normal(size=rows)


def test_the_nearest_windows_are_those_of_a_plain_search():
    values, minutes = noise(600), np.arange(600, dtype=np.int32) * 35
    padded = np.r_[np.full(layout.HISTORY, np.inf), values], np.r_[np.zeros(layout.HISTORY, np.int32), minutes]
    with np.errstate(invalid="ignore"):
        found = distances.nearest(*padded, minutes[-1:], layout.LAGS).reshape(3, 4)
    for index, width in enumerate(layout.WIDTHS):
        sums = {lag: abs(values[-width:] - values[-width - lag : -lag]).sum() for lag in range(width, 601 - width)}
        daily = [lag for lag in sums if 35 * lag >= 720 and min(35 * lag % 1440, -35 * lag % 1440) <= 60]
        expected = [min(sums[lag] for lag in lags) for lags in (sums, daily, range(width, 321))]
        assert found[:, index] == pytest.approx(expected)


@pytest.mark.parametrize(("sign", "words"), [(1, "above the usual level"), (-1, "below the usual level")])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_a_spike_alarms_once_in_any_unit(alarms, sign, words, scale):
    values = 100 + noise(400)
    values[300] += 9 * sign
    assert alarms(values * scale) == {300: words}


def test_a_broken_pattern_inside_the_range(alarms):
    values = np.sin(np.arange(800) * np.pi / 16) + 0.02 * noise(800).clip(-2, 2)
    values[770:780] *= -1
    found = alarms(values)
    assert 770 <= min(found) <= 772 and found[min(found)] == "unlike any earlier stretch"


def test_a_usual_value_at_an_unusual_hour(alarms):
    values = np.tile(np.r_[np.zeros(12), np.ones(12)], 30) + 0.02 * noise(720).clip(-2, 2)
    values[-24:] = values[-36:-12]
    row, why = next(iter(alarms(values, every(60, 720)).items()))
    assert 696 <= row < 700 and why == "unusual for the time of day"


@pytest.mark.parametrize(
    "values",
    [np.full(400, 0.1), np.zeros(400), np.sin(np.arange(400) * np.pi / 8), np.arange(400) * 0.1],
    ids=["constant", "zero", "periodic", "ramp"],
)
def test_rounding_is_no_anomaly(alarms, values):
    assert not alarms(values, every(5, 400))


def test_the_first_move_of_a_constant_series(alarms):
    assert min(alarms(np.r_[np.zeros(150), 1e-3, np.zeros(20)])) == 150


def test_a_wild_value_does_not_blind_it(alarms):
    values = noise(900)
    values[[200, 800]] = 1e30, 15
    assert {200, 800} <= alarms(values).keys()


@pytest.mark.parametrize("draw", ["normal", "exponential", "lognormal"])
def test_noise_seldom_alarms(alarms, draw):
    assert len(alarms(getattr(np.random.default_rng(5), draw)(size=2500), every(5, 2500))) <= 1


def test_the_probation_is_short_and_scores_nothing(device):
    values = [np.r_[noise(99), 50]]
    usual, longer = (novelty(1, device, **options).update(values).score[0] for options in ({}, {"probation": 750}))
    assert not usual[:64].any() and usual[64] > 0 and usual[99] >= 0.5 and not longer.any()


def test_repeats_are_quiet_unless_they_grow_or_come_much_later(alarms, device):
    values = noise(700)
    values[[500, 530, 690]] = 9, -9, 20
    assert list(alarms(values)) == [500, 690]
    assert 0.25 <= novelty(1, device).update([values]).score[0, 530] < 0.5
    assert 530 in alarms(values, every(60, 700))
    values[530] = -500
    assert 530 in alarms(values)


def test_a_counter_is_scored_by_its_rate(alarms):
    rates, times = 50 + noise(500), every(5, 500)
    total = rates.cumsum()
    total[300:] -= total[299] + 20  # a reset, part of the way through an interval
    kept = np.arange(500) != 350  # a lost row doubles one increase
    assert not alarms(total[kept], times[kept])
    total[400:] = total[399]
    assert next(iter(alarms(total, times).items())) == (400, "its rate is below the usual level")


def test_a_dip_in_a_ramp(alarms):
    values = np.arange(1.0, 801)
    values[750:761] = 480
    assert min(alarms(values)) == 750


@pytest.mark.parametrize("timed", [True, False])
def test_an_outage_alarms_once_and_the_next_one_too(alarms, timed):
    values = np.tile([1.0, 2, 3], 200)
    values[:10] = values[[150, 160]] = values[200:281] = values[400:481] = np.nan
    found = alarms(values, every(5, 600) if timed else None)
    assert [row // 100 for row, why in found.items() if why == "no values for much longer than usual"] == [2, 4]


def test_a_jump_in_time_is_an_outage_until_it_is_a_habit(alarms):
    times = every(5, 1000) + 43_200 * (np.arange(1000) // 100)
    assert list(alarms(np.ones(1000), times)) == [100, 200, 300, 400, 500, 600]


def test_the_deep_dip_in_nabs_speed_7578(alarms, data_dir):
    series = next(each for each in read_corpus(data_dir / "nab") if "speed_7578" in each.name)
    found = series.times[list(alarms(series.values, series.times))]
    assert (abs(found - np.datetime64("2015-09-14T17:10")) <= np.timedelta64(10, "m")).any()
