"""HTM with the defaults and learning on, on series of the Numenta Anomaly Benchmark (data by Numenta).

Times are of one call on a new model, from encoded bits to anomalies. Each stream has its own seed.
"""

import statistics
import time
from pathlib import Path

import torch

import hybrid
from bench.nab_scoring import Series, read_corpus
from bench.report import Table
from hybrid.anomaly.presets import PRESETS
from hybrid.htm import HTM, DateEncoder, JoinedEncoder, RandomScalarEncoder

CONFIG = PRESETS["default"].config
STREAMS, STEPS = 1024, 4000
CHECKED_STEPS = 300
ROUNDS = 3


def encode(series: Series, device: str) -> torch.Tensor:
    resolution = max(0.001, 1.4 * (series.values.max() - series.values.min()) / 130)
    encoder = JoinedEncoder(RandomScalarEncoder(resolution), DateEncoder())
    return encoder(torch.tensor(series.values, device=device), series.times)


def check(bits: torch.Tensor) -> None:
    """The first steps of the first and last streams, run with all the others, against the reference."""
    streams, bits = len(bits), bits[:, :CHECKED_STEPS]
    ends = sorted({0, streams - 1})
    model, reference = HTM(CONFIG, streams, range(streams), bits.device), HTM(CONFIG, len(ends), ends, "cpu")
    with hybrid.use("ptx"):
        found = model(bits)
    expected = reference(bits[ends].cpu())
    assert found.active_columns[ends].cpu().equal(expected.active_columns)
    assert found.anomaly[ends].cpu().equal(expected.anomaly)
    assert model.state[ends].cpu().equal(reference.state)


def measure(case: str, bits: torch.Tensor, lengths: list[int], backend: str, rounds: int) -> dict:
    new, times = HTM(CONFIG, len(bits), range(len(bits)), bits.device), []
    for _ in range(rounds):
        model = new.select(range(len(bits)))
        torch.cuda.synchronize()
        start = time.perf_counter()
        with hybrid.use(backend):
            model(bits, lengths=lengths)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return {
        "case": case,
        "streams": f"{len(bits):,}",
        "steps": f"{sum(lengths):,}",
        "seconds": statistics.median(times),
        "steps/s": sum(lengths) / statistics.median(times),
        "MB a stream": HTM.memory_bytes(CONFIG) / 1e6,
        "evictions": int(model.evictions.sum()),
        "drops": int(model.drops.sum()),
    }


def run(data: Path, device: str = "cuda") -> list[Table]:
    corpus = read_corpus(data / "nab")
    taxi = encode(next(series for series in corpus if series.name.endswith("nyc_taxi.csv")), device)[None]
    encoded = [encode(series, device)[:STEPS] for series in corpus]
    turns = [stream % len(corpus) for stream in range(STREAMS)]
    many = torch.nn.utils.rnn.pad_sequence(encoded, batch_first=True)[turns]
    check(taxi)
    check(many)
    rows = [
        measure("PTX, nyc_taxi", taxi, [taxi.shape[1]], "ptx", ROUNDS),
        measure("PTX, the series in turn", many, [len(encoded[turn]) for turn in turns], "ptx", ROUNDS),
        measure("CPU reference, start of nyc_taxi", taxi[:, : STEPS // 2].cpu(), [STEPS // 2], "torch", 1),
    ]
    return [Table("Speed", rows, "A stream's memory is its state and a call's workspace.")]
