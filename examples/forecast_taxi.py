"""Forecasts New York's taxi passengers with an HTM: python -m examples.forecast_taxi nyc_taxi.csv

The file is data/realKnownCause/nyc_taxi.csv of the Numenta Anomaly Benchmark. The model sees each row once, and every
forecast is from earlier rows alone. The settings were chosen on the first half, and errors are of the second.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from hybrid.htm import HTM, Config, DateEncoder, JoinedEncoder, Predictor, ScalarEncoder

LOW, HIGH = 0, 40_000
DAY, WEEK = 48, 7 * 48  # in rows
HORIZONS = {1: "30 minutes", 5: "2.5 hours", DAY: "1 day"}
ENCODER = JoinedEncoder(ScalarEncoder(LOW, HIGH, size=109), DateEncoder(time_of_day=240, day_of_week=100))
CONFIG = Config(ENCODER.size, sp_increment=0, sp_decrement=0)  # a pooler that learns changes what its columns mean
ROWS_A_CALL = 1024  # a row's cells take 128 KB


def read_series(path: Path) -> pd.Series:
    table = pd.read_csv(path, dtype=str).dropna(how="all").rename(columns=lambda name: name.strip().lower())
    if not {"timestamp", "value"} <= set(table.columns):
        raise ValueError(f"it needs the columns timestamp and value, and has {list(table.columns)}")
    times = pd.DatetimeIndex(pd.to_datetime(table["timestamp"], format="ISO8601"))
    series = pd.Series(pd.to_numeric(table["value"]).to_numpy(float), times)
    if len(series) < 2 * WEEK or not series.count():
        raise ValueError(f"it needs two weeks, or {2 * WEEK} rows, and has {series.count()} with a value")
    if len(uneven := times[1:][times[1:] - times[:-1] != pd.Timedelta(minutes=30)]):
        raise ValueError(f"the row of {uneven[0]} is not 30 minutes after the one before")
    if len(outside := series[(series < LOW) | (series > HIGH)]):
        raise ValueError(f"the value {outside.iloc[0]:g} is not from LOW = {LOW} to HIGH = {HIGH}")
    return series


def forecast(series: pd.Series, device: str, contexts: int | None = None) -> dict[int, pd.DataFrame]:
    """For each horizon, the median and an 80% interval, in the row that they are about."""
    model = HTM(CONFIG, device=device)
    predictor = Predictor(CONFIG, horizons=list(HORIZONS), low=LOW, high=HIGH, contexts=contexts, device=device)
    values = torch.tensor(series.to_numpy(), device=device)[None]
    bits, parts = ENCODER(values, series.index.to_numpy()[None]), []
    for some_bits, some_values in zip(bits.split(ROWS_A_CALL, 1), values.split(ROWS_A_CALL, 1), strict=True):
        made = predictor(model(some_bits, cells=True), some_values)
        parts.append(torch.stack([made.quantile(0.1), made.median, made.quantile(0.9)], -1)[0])
    quantiles = torch.cat(parts).cpu().numpy()
    return {
        horizon: pd.DataFrame(quantiles[:, which], series.index, ["lower", "median", "upper"]).shift(horizon)
        for which, horizon in enumerate(HORIZONS)
    }


def errors(series: pd.Series, forecasts: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """Mean absolute errors over the second half, of the forecasts and of four that need no model."""
    table = {}
    for horizon, made in forecasts.items():
        lags = {"the last value": horizon, "a day before": DAY, "a week before": WEEK}
        guesses = pd.DataFrame({"Predictor": made["median"]} | {name: series.shift(lag) for name, lag in lags.items()})
        guesses["the last value + last week's change"] = series.shift(horizon) + series.diff(horizon).shift(WEEK)
        table[HORIZONS[horizon]] = guesses.sub(series, axis=0).iloc[len(series) // 2 :].dropna().abs().mean()
    return pd.DataFrame(table)


def coverage(series: pd.Series, forecasts: dict[int, pd.DataFrame]) -> dict[str, float]:
    """The share of the second half's values that lie in their interval."""
    scored = series.notna() & (np.arange(len(series)) >= len(series) // 2)
    return {HORIZONS[h]: series.between(made["lower"], made["upper"])[scored].mean() for h, made in forecasts.items()}


def plot(series: pd.Series, made: pd.DataFrame, ahead: str, path: Path) -> None:
    """The second half's median week by error, and its worst."""
    from matplotlib.figure import Figure

    misses = (made["median"] - series).abs()
    weeks = [slice(first, first + WEEK) for first in range(len(series) // 2, len(series) - WEEK + 1, WEEK)]
    weeks.sort(key=lambda week: misses.iloc[week].mean())
    figure = Figure(figsize=(12, 7), layout="constrained")
    shown = {"A typical week": weeks[len(weeks) // 2], "The worst week": weeks[-1]}
    for axes, (title, week) in zip(figure.subplots(2, sharey=True), shown.items(), strict=True):
        part = made.iloc[week]
        axes.fill_between(part.index, part["lower"], part["upper"], alpha=0.25, linewidth=0, label="80% interval")
        axes.plot(part["median"], label=f"forecast, made {ahead} before")
        axes.plot(series.iloc[week], color="black", linewidth=1, label="actual")
        axes.set(title=f"{title}: mean error {misses.iloc[week].mean():,.0f}", ylabel="passengers in 30 minutes")
        axes.margins(x=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.forecast_taxi", description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV file with the columns timestamp and value")
    parser.add_argument("--plot", type=Path, default=Path("taxi_forecast.png"), help="the picture to write")
    options = parser.parse_args()
    if not options.plot.parent.is_dir():
        parser.error(f"the folder of {options.plot} does not exist")
    try:
        series = read_series(options.file)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot read {options.file}: {error}\n")
    forecasts = forecast(series, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"Mean absolute error from {series.index[len(series) // 2]}, by how far ahead:")
    print(errors(series, forecasts).to_string(float_format="{:,.0f}".format))
    print("In the 80% interval:", ", ".join(f"{share:.0%}" for share in coverage(series, forecasts).values()))
    plot(series, forecasts[5], HORIZONS[5], options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
