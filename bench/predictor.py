"""`hybrid.htm.Predictor` on nyc_taxi of the Numenta Anomaly Benchmark (data by Numenta), with learning on.

The HTM and the settings are those of examples/forecast_taxi.py, which were chosen on the first half of the series.
"""

from pathlib import Path

import pandas as pd
import torch

import hybrid
from bench.report import Table, announced
from examples import forecast_taxi as taxi
from hybrid.htm import HTM, Output, Predictor
from hybrid.measure.timing import wall_ms

READS = {"cells": None, "columns": 0}  # the predictor's `contexts`
SHAPES = [(1, 2048), (1, 1), (128, 256), (1024, 32), (1024, 1)]  # streams, and steps a call
REFERENCE_STEPS = 500


def accuracy(series: pd.Series, device: str) -> Table:
    with hybrid.use("ptx"):
        forecasts = {reads: taxi.forecast(series, device, contexts) for reads, contexts in READS.items()}
    rows = []
    for reads, made in forecasts.items():
        errors, covered = (
            taxi.errors(series, made),
            " / ".join(f"{x:.0%}" for x in taxi.coverage(series, made).values()),
        )
        rows.append({"forecast": f"from {reads}", **errors.loc["Predictor"], "in the 80% interval": covered})
    rows += [{"forecast": name, **row} for name, row in errors.drop("Predictor").iterrows()]
    return Table("Error", rows, "The mean absolute error over the second half, in passengers, by how far ahead.")


def new_predictor(streams: int, reads: str, device: torch.device | str) -> Predictor:
    return Predictor(
        taxi.CONFIG, streams, horizons=5, low=taxi.LOW, high=taxi.HIGH, contexts=READS[reads], device=device
    )


def check(predictor: Predictor, output: Output, values: torch.Tensor) -> None:
    """One call, against the reference on the first and the last stream."""
    ends = sorted({0, predictor.streams - 1})
    reference, found = predictor.select(ends).cpu(), predictor(output, values).probabilities
    with hybrid.use("torch"):
        expected = reference(
            Output(*(part if part is None else part[ends].cpu() for part in output)), values[ends].cpu()
        )
    assert found[ends].cpu().equal(expected.probabilities) and predictor.state[ends].cpu().equal(reference.state)


def measure(trained: HTM, bits: torch.Tensor, values: torch.Tensor, reads: str, streams: int, steps: int) -> dict:
    device, cells = bits.device, reads == "cells"
    rows = (torch.arange(streams, device=device)[:, None] * 7 + torch.arange(steps, device=device)) % len(bits)
    model, predictor = trained.select([0] * streams), new_predictor(streams, reads, device)
    bits, values = bits[rows], values[rows]
    output = model(bits, cells=cells)
    for _ in range(predictor.horizons[0]):  # until a call of one step learns too
        predictor(output, values)
    check(predictor, output, values)
    alone = wall_ms(lambda: predictor(output, values, validate=False), device)
    both = wall_ms(lambda: predictor(model(bits, cells=cells), values, validate=False), device)
    return {
        "reads": reads,
        "streams": f"{streams:,}",
        "steps a call": f"{steps:,}",
        "ms": alone,
        "steps/s": 1e3 * streams * steps / alone,
        "ms with the HTM": both,
        "MB a stream": predictor.state[0].nbytes / 1e6,
    }


def measure_reference(output: Output, values: torch.Tensor) -> dict:
    predictor, steps = new_predictor(1, "cells", "cpu"), values.shape[1]
    on_host, values = Output(*(part.cpu() for part in output[:3])), values.cpu()
    with hybrid.use("torch"):
        ms = wall_ms(lambda: predictor(on_host, values), "cpu")
    return {"reads": "cells, CPU", "streams": "1", "steps a call": f"{steps:,}", "ms": ms, "steps/s": 1e3 * steps / ms}


def speed(series: pd.Series, device: str) -> Table:
    values, half = torch.tensor(series.to_numpy(), device=device), len(series) // 2
    bits, trained = taxi.ENCODER(values, series.index.to_numpy()), HTM(taxi.CONFIG, device=device)
    with hybrid.use("ptx"):
        trained(bits[None, :half])
        bits, values = bits[half:], values[half:]
        rows = [announced(measure(trained, bits, values, reads, *shape)) for reads in READS for shape in SHAPES]
        output = trained(bits[None, :REFERENCE_STEPS], cells=True)
    rows.append(measure_reference(output, values[None, :REFERENCE_STEPS]))
    note = (
        "Wall time of a call for one horizon, with `validate=False`. The HTM has seen the first half, and each stream"
        " repeats its own part of the second. Memory is the predictor's state."
    )
    return Table("Speed", rows, note)


def run(data: Path, device: str = "cuda") -> list[Table]:
    series = taxi.read_series(data / "nab" / "data" / "realKnownCause" / "nyc_taxi.csv")
    return [announced(accuracy(series, device)), speed(series, device)]
