"""examples/forecast_taxi.py."""

import sys

import numpy as np
import pandas as pd
import pytest

from examples import forecast_taxi as taxi


@pytest.fixture
def series():
    rows = np.arange(2 * taxi.WEEK)
    times = pd.date_range("2024-01-01", periods=len(rows), freq="30min", name="timestamp")
    return pd.Series(15_000 + 10_000 * np.sin(2 * np.pi * rows / taxi.DAY) + rows, times, name="value")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(series):
        series.to_csv(tmp_path / "taxi.csv")
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "taxi.csv"), "--plot", str(tmp_path / "taxi.png")])
        taxi.main()

    return run


def test_it_forecasts_a_file_with_a_gap_and_plots(series, run, tmp_path, capsys):
    series.iloc[400] = np.nan
    run(series)
    lines = capsys.readouterr().out.replace(",", "").splitlines()[2:7]
    errors = {name: list(map(int, numbers)) for name, *numbers in (line.rsplit(maxsplit=3) for line in lines)}
    assert errors["a day before"] == [48] * 3 and errors["a week before"] == [336] * 3  # the trend
    assert errors["the last value + last week's change"] == [0] * 3
    assert errors["Predictor"][1] < errors["the last value"][1] / 4
    assert (tmp_path / "taxi.png").read_bytes().startswith(b"\x89PNG")


def test_a_forecast_stands_in_the_row_that_it_is_about_and_has_not_seen_it(series, device):
    changed = series[:60].copy()
    changed.iloc[50:] = 39_000
    ours, theirs = taxi.forecast(series[:60], device), taxi.forecast(changed, device)
    for horizon in (1, 5):
        assert ours[horizon][: 50 + horizon].equals(theirs[horizon][: 50 + horizon])
        assert not ours[horizon].iloc[50 + horizon].equals(theirs[horizon].iloc[50 + horizon])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda series: series.rename("riders"), "needs the columns timestamp and value"),
        (lambda series: series[:100], "needs two weeks"),
        (lambda series: series[::-1], "is not 30 minutes after"),
        (lambda series: series * 4, "60000 is not from LOW"),
    ],
)
def test_a_file_that_does_not_suit_is_refused(spoil, message, series, run, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(spoil(series))
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_on_nyc_taxi_it_beats_repeating_a_value(data_dir, device):
    series = taxi.read_series(data_dir / "nab/data/realKnownCause/nyc_taxi.csv")
    errors = taxi.errors(series, taxi.forecast(series, device))
    assert (errors.loc["Predictor"] < errors.loc[["the last value", "a day before", "a week before"]].min()).all()
