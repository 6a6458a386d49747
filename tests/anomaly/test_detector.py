import dataclasses
import datetime
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from hybrid.anomaly import detector, likelihood, scoring
from hybrid.anomaly.presets import PRESETS
from hybrid.htm import AnomalyDetector, Config, checkpoint
from tests.memory import retried

TINY = Config(
    input_bits=454,
    columns=64,
    active_columns=6,
    cells_per_column=2,
    max_segments=192,
    activation_threshold=4,
    matching_threshold=3,
    new_synapses=6,
)
SMALL = {
    name: dataclasses.replace(preset, members=preset.members[1::4] or preset.members, config=TINY)
    for name, preset in PRESETS.items()
}
VERSION_1 = Path(__file__).parent / "detector_v1.safetensors"
QUIET = math.log(0.5) / math.log(1e-10)


@pytest.fixture(params=SMALL)
def make(request, device):
    def make(names="abc", **options):
        options = {"preset": SMALL[request.param], "probation": 30, "device": device} | options
        return AnomalyDetector(list(names), **options)

    return make


def waves(series=3, rows=130):
    random = np.random.default_rng(0)
    values = np.sin(np.arange(rows) * math.pi / 4) + 0.02 * random.normal(size=(series, rows))
    values[:, 100:106] = random.normal(size=values[:, 100:106].shape)
    values[random.random(values.shape) < 0.05] = math.nan
    return values * 10.0 ** np.arange(series)[:, None], np.arange(rows) * 10_800.0


def table(found):
    fields = [found.score, found.raw, found.htm_score, found.missing.float()]
    return torch.stack(fields).cpu().nan_to_num(-1)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_broken_pattern_inside_the_range_is_found(preset, device):
    values = np.tile([1.0, 5, 3, 8, 2, 9], 70)
    values[400:412] = [6.5, 4, 7.2, 1.9, 6, 8.5, 4.4, 2.5, 7, 3.6, 5.6, 1.5]
    found = AnomalyDetector("a", preset=preset, probation=380, device=device).update([values])
    assert found.score[0, :380].cpu().numpy() == pytest.approx(QUIET)
    assert found.raw[0, 0] == 1 and found.raw[0, 380:400].median() < 0.1
    assert found.score[0, 380:400].max() < 0.2 and found.score[0, 400:412].max() >= 0.5
    assert found.score.equal(found.htm_score)
    assert (found.score >= 0.5).sum() == 1 and (found.score == 0.3).any()


def test_no_score_depends_on_later_rows_or_on_how_calls_are_split(make, monkeypatch):
    values, times = waves()
    whole, parts = table(make().update(values, times)), make()
    ends = [0, 1, 2, 2, 29, 31, 100, 101, 104, 107, 130]
    split = [table(parts.update(values[:, a:b], times[a:b])) for a, b in itertools.pairwise(ends)]
    assert torch.cat(split, 2).equal(whole)
    for piece in ("_CPU_PIECE", "_GPU_PIECE"):
        monkeypatch.setattr(detector, piece, 100)
    assert table(make().update(values, times)).equal(whole)


def test_splits_do_not_matter_once_the_history_is_full(make, monkeypatch):
    monkeypatch.setattr(likelihood, "FIT_ROWS", 40)
    monkeypatch.setattr(likelihood, "REFIT_ROWS", 8)
    values, parts = waves(1, 200)[0], make("a")
    split = [table(parts.update(values[:, row : row + 1])) for row in range(200)]
    assert torch.cat(split, 2).equal(table(make("a").update(values)))


def test_series_do_not_affect_each_other(make):
    values, times = waves()
    ranges, probations, lengths = [None, (-20, 20), None], [30, 10, 50], [130, 77, 0]
    together = make(value_range=ranges, probation=probations)
    found = table(together.update(values, times, lengths))
    assert together.rows_seen == {"a": 130, "b": 77, "c": 0}
    for index, length in enumerate(lengths):
        alone = make("z", value_range=ranges[index], probation=probations[index])
        assert table(alone.update([values[index, :length]], times[:length]))[:, 0].equal(found[:, index, :length])
        assert (found[:3, index, length:] == -1).all() and not found[3, index, length:].any()
    ragged = make(value_range={"b": (-20, 20)}, probation=dict(zip("abc", probations, strict=True)))
    rows = [values[index, :length].tolist() for index, length in enumerate(lengths)]
    assert table(ragged.update(rows, [times[:length] for length in lengths])).equal(found)


def test_missing_values_are_skipped_and_marked(make):
    values, times = waves(1)
    values[0, [0, 50, 51]] = math.inf, -math.inf, math.nan
    kept = np.isfinite(values[0])
    found = table(make("a").update(values, times))
    assert found[:, :, kept].equal(table(make("a").update(values[:, kept], times[kept])))
    assert (found[:3, 0, ~kept] == -1).all() and found[3, 0, ~kept].all()


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**1022])
def test_units_do_not_matter(make, scale):
    values, times = waves(1)
    assert table(make("a").update(values * scale, times)).equal(table(make("a").update(values, times)))


def test_constant_starts_and_extremes(make):
    values = np.concatenate([np.full(60, 7.0), np.tile([8.0, 7, 7.5], 20), [1.7e308, -1.7e308, 5e-324, 7]])
    for value_range in (None, (7, 7), (-1.7e308, 1.7e308)):
        score = make("a", value_range=value_range).update([values]).score[0].cpu()
        assert score[:60].numpy() == pytest.approx(QUIET)
        assert score[60] == 1 and score[120] >= 0.3 and ((score >= 0) & (score <= 1)).all()


def test_the_range_rule_allows_five_percent(device):
    found = AnomalyDetector("a", preset=SMALL["default"], probation=2, device=device).update(
        [[0, 100, 104, 110, -5, -12]]
    )
    assert (found.score == 1).tolist() == [[False, False, False, True, False, True]]
    assert (found.htm_score < 1).all()


@pytest.mark.parametrize(("rows", "expected"), [(1, [40, 43, 47]), (3, [40, 47]), (4, [40])])
def test_repeats_of_an_alarm_are_damped(rows, expected, device):
    values = np.arange(50.0) % 2
    values[[40, 43, 47]] = 10, 20, 30
    preset = dataclasses.replace(SMALL["best"], alarm_z=1000, quiet_rows=rows)
    score = AnomalyDetector("a", preset=preset, probation=30, device=device).update([values]).score[0].cpu()
    assert score[[40, 43, 47]].tolist() == pytest.approx([1 if row in expected else 0.3 for row in (40, 43, 47)])


def test_timestamps_in_any_form_and_order(make, device):
    values = np.ones((3, 8))
    seconds = np.array([0, 0, 40_000, 20_000, -30_000, 20_000, 0, 40_000]) + 1_700_000_000
    expected = table(make().update(values, seconds))
    assert (expected >= 0).all()
    dates = seconds.astype("datetime64[s]")
    zoned = [date.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=-5))) for date in dates.tolist()]
    for times in (dates, dates.tolist(), zoned, [zoned] * 3, torch.tensor(seconds, device=device).expand(3, 8)):
        assert table(make().update(torch.tensor(values, device=device), times)).equal(expected)
    unknown = table(make().update(values))
    assert table(make().update(values, [math.nan] * 8)).equal(unknown) and not unknown.equal(expected)


def test_state_follows_names_through_add_remove_save_and_load(make, tmp_path, device):
    values, times = waves()
    expected, changing = table(make().update(values, times)), make("")
    assert changing.update(np.ones((0, 5))).score.shape == (0, 5)
    changing.add(["a", "b"])
    changing.update(values[:2, :103], times[:103])
    changing.add(["c"])
    changing.remove("a")
    changing.notes["cursor"] = {"b": [1, "x"]}
    changing.save(tmp_path / "state")
    for target in {device, torch.device("cpu")}:
        loaded = AnomalyDetector.load(tmp_path / "state", target)
        assert (loaded.names, loaded.rows_seen, loaded.notes) == (["b", "c"], {"b": 103, "c": 0}, changing.notes)
        found = table(loaded.update([values[1, 103:], values[2]], [times[103:], times]))
        assert found[:, 0, :27].equal(expected[:, 1, 103:]) and found[:, 1].equal(expected[:, 2])


def test_a_version_1_file_resumes(device):
    loaded = AnomalyDetector.load(VERSION_1, device)
    assert loaded.rows_seen == {"pump": 60}
    assert loaded.update([loaded.notes["next values"]]).score[0].tolist() == loaded.notes["next scores"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, settings: settings.update(version=2), "format version 2"),
        (lambda state, settings: settings.update(names=["a", "b"]), "for 2 series"),
        (lambda state, settings: settings["preset"].update(window=0), "window"),
        (lambda state, settings: state.pop("high"), "high is absent"),
        (lambda state, settings: state["rows_scored"].fill_(-5), "rows_scored holds impossible"),
    ],
)
def test_inconsistent_files_are_refused(damage, message, tmp_path):
    model, state, settings = checkpoint.read(VERSION_1, "AnomalyDetector", "cpu")
    damage(state, settings)
    checkpoint.write(tmp_path / "bad", "AnomalyDetector", model, state, settings)
    with pytest.raises(ValueError, match=message):
        AnomalyDetector.load(tmp_path / "bad")


def test_cut_and_corrupt_files_are_refused(tmp_path):
    good = VERSION_1.read_bytes()
    for bad in (b"", good[:-1], good[:-9] + bytes([good[-9] ^ 1]) + good[-8:], good.replace(b"pump", b"pomp")):
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(ValueError, match="bad"):
            AnomalyDetector.load(tmp_path / "bad")


@pytest.mark.gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_the_gpu_gives_the_same_bits(preset, device):
    values, times = waves(2, 300)
    options = {"preset": preset, "probation": 90, "value_range": [None, (-13, 17)]}
    cpu, gpu = (AnomalyDetector(["a", "b"], device=place, **options) for place in ("cpu", device))
    assert table(gpu.update(values, times)).equal(table(cpu.update(values, times)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda make: make("aa"), "'a' is named twice"),
        (lambda make: make(preset="fast"), "'default' or 'best'"),
        (lambda make: make(value_range=(2, 1)), "low <= high"),
        (lambda make: make(value_range=[(0, 1)]), "1 entries for 3 series"),
        (lambda make: make(probation=-1), "probation"),
        (lambda make: make(probation={"x": 1}), "unknown series 'x'"),
        (lambda make: make().add("a"), "already has"),
        (lambda make: make().remove("x"), "no series 'x'"),
        (lambda make: make().update([1, 2, 3]), r"\[3 series, rows\], not \[3\]"),
        (lambda make: make().update(np.ones((3, 4)), [1, 2]), "timestamps must be"),
        (lambda make: make().update(np.ones((3, 4)), lengths=[1, 2, 5]), "lengths"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda names="abc", **options: AnomalyDetector(list(names), **{"preset": SMALL["default"]} | options))


def test_running_out_of_memory_in_any_piece_leaves_the_detector(device, monkeypatch):
    def assert_alike():
        assert torch.equal(ours._model.state, twin._model.state)
        torch.testing.assert_close(ours._state, twin._state, rtol=0, atol=0)

    for name in ("_CPU_PIECE", "_GPU_PIECE"):
        monkeypatch.setattr(detector, name, 1)
    values = [[0.0, 1.0]]
    ours, twin = (AnomalyDetector("a", preset=SMALL["default"], device=device) for _ in range(2))
    for each in (ours, twin):
        each.update(values)
    found = retried(lambda: ours.update(values), assert_alike, every=37)
    assert torch.equal(found.raw, twin.update(values).raw)
    assert_alike()


def test_a_detector_too_large_to_copy_tries_its_memory_before_it_learns(make, monkeypatch):
    monkeypatch.setattr(detector, "_MOST_COPIED", 0)
    ours, twin = make("a"), make("a")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="allocate"):
        patch.setattr(scoring, "scratch_bytes", lambda *args: 1 << 50)
        ours.update([[1.0, 2.0]])
    assert torch.equal(ours._model.state, twin._model.state) and ours.rows_seen == {"a": 0}
    monkeypatch.setattr(scoring.Piece, "score", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="may have learned"):
        ours.update([[1.0, 2.0]])
