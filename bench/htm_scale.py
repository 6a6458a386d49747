"""Large HTM models on each form of the fused step, and how time and memory grow. Learning is on throughout."""

import statistics
import time
from collections.abc import Sequence

import torch

import hybrid
from bench.report import Table, announced
from hybrid.htm import HTM, Config
from hybrid.htm.layout import CELL_STRIDE, state_layout

FORMS = ("auto", "ptx:block", "ptx:cluster", "ptx:grid")
ROUNDS = 3
LIVE_SEGMENTS = 300_000
LAP = 401
NOISE_STEPS, NOISE_CALLS = 10_000_000, 100


def patterns(config: Config, count: int, density: float) -> torch.Tensor:
    return (torch.rand(count, config.input_bits, generator=torch.Generator().manual_seed(0)) < density).cuda()


def cycle(streams: int, steps: int, config: Config, density: float) -> torch.Tensor:
    return patterns(config, 64, density)[torch.arange(steps, device="cuda").expand(streams, -1) % 64]


def laps(config: Config, strides: Sequence[int]) -> torch.Tensor:
    """One stream that visits every pattern once for each stride. Their count is prime, so no transition repeats."""
    order = torch.tensor(strides)[:, None] * torch.arange(LAP) % LAP
    return patterns(config, LAP, 0.1)[order.view(1, -1)]


def timed(model: HTM, bits: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(bits)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def on_copies(start: HTM, bits: torch.Tensor, form: str = "auto") -> tuple[float, HTM]:
    """The median seconds after a first call, which assembles the kernel; and the model after a call."""
    times = []
    with hybrid.use(form):
        for _ in range(1 + ROUNDS):
            times.append(timed(model := start.select(range(start.streams)), bits))
    return statistics.median(times[1:]), model


def compare_forms(start: HTM, bits: torch.Tensor) -> list[dict]:
    found = {form: on_copies(start, bits, form) for form in FORMS}
    one_block, expected = found["ptx:block"]
    assert all(model.state.equal(expected.state) for _, model in found.values())
    return [
        {
            "form": form,
            "ms": seconds * 1e3,
            "steps/s a stream": bits.shape[1] / seconds,
            "x one block": one_block / seconds,
            "evictions": int(model.evictions.sum()),
        }
        for form, (seconds, model) in found.items()
    ]


def segments(model: HTM) -> tuple[int, int]:
    """Of the first stream: the live ones, and those that will match in the next step."""
    state = {name: view[0] for name, view in state_layout(model.config.spec()).views(model.state).items()}
    cells = torch.arange(CELL_STRIDE, device=model.device)
    active = (state["last_columns"][:, None] * CELL_STRIDE + cells)[state["active_cells"][:, None] >> cells & 1 == 1]
    matching = torch.isin(state["sources"], active).sum(1) >= model.config.matching_threshold
    return int((state["owners"] >= 0).sum()), int(matching.sum())


def wide() -> Table:
    config = Config(16_384, max_segments=16_384)
    rows = compare_forms(HTM(config, 8, range(8), "cuda"), cycle(8, 2048, config, 0.02))
    assert not any(row["evictions"] for row in rows)
    return Table(
        "8 streams, 2,048 steps, 16,384 input bits", rows, "A cycle of 64 patterns, with 2% of the bits active."
    )


def deep() -> Table:
    config = Config(454, max_segments=400_000)
    model, strides = HTM(config, device="cuda"), iter(range(1, LAP))
    while (live := segments(model)[0]) < LIVE_SEGMENTS:
        model(laps(config, [next(strides)]))
    bits, probe, matching = laps(config, [next(strides) for _ in range(5)]), model.select([0]), []
    for step in bits.split(1, 1):
        matching.append(segments(probe)[1])
        probe(step)
    assert min(matching) >= 100
    note = (
        f"{LAP} patterns, in an order in which every transition is new, without punishment. {live:,} segments are live"
        f" at the start and {segments(probe)[0]:,} at the end. A step matches {statistics.mean(matching):,.0f} of them"
        f" on average, and at least {min(matching):,}."
    )
    return Table(f"One stream with 300,000 segments, {len(matching):,} steps", compare_forms(model, bits), note)


def growth() -> Table:
    config, rows = Config(454), []

    def seconds(streams: int, steps: int) -> float:
        bits = cycle(streams, steps, config, 0.1)
        return on_copies(HTM(config, streams, range(streams), "cuda"), bits)[0]

    for base, larger in (((13, 1000), (130, 1000)), ((264, 1000), (2640, 1000)), ((264, 1000), (264, 10_000))):
        rows.append({"streams, steps": base, "ten times": larger, "x the time": seconds(*larger) / seconds(*base)})
    return Table("Ten times the work", rows)


def endurance() -> Table:
    model, steps, rows = HTM(Config(454), device="cuda"), NOISE_STEPS // NOISE_CALLS, []
    for call in range(1, NOISE_CALLS + 1):
        torch.cuda.reset_peak_memory_stats()
        seconds = timed(model, torch.rand(1, steps, 454, device="cuda") < 0.1)
        if call == 2 or call % (NOISE_CALLS // 10) == 0:
            facts = {"peak MB": torch.cuda.max_memory_allocated() / 1e6, "evictions": f"{int(model.evictions):,}"}
            rows.append(announced({"steps": f"{call * steps:,}", "steps/s": steps / seconds, **facts}))
    return Table("Noise into a full pool", rows, "One stream. The peak includes a call's input.")


def run() -> list[Table]:
    torch.manual_seed(0)
    return [announced(measure()) for measure in (wide, deep, growth, endurance)]
