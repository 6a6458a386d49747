"""The guarantees that novelty shares with the other presets, and its files."""

import itertools
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import hybrid
from hybrid.anomaly import detector
from hybrid.htm import AnomalyDetector, CheckpointError, checkpoint
from tests.anomaly.novelty.cases import assert_same, awkward, novelty

VERSION_2 = Path(__file__).with_name("detector_v2.safetensors.xz")


def table(found):
    return torch.stack([field.float() for field in vars(found).values()]).cpu()


def test_no_score_depends_on_later_rows_or_on_how_calls_are_split(device, monkeypatch):
    values, times = awkward(150)
    whole, parts = table(novelty(7, device).update(values, times)), novelty(7, device)
    ends = [0, 1, 2, 2, 17, 31, 33, 95, 96, 97, 140, 150]
    split = [table(parts.update(values[:, a:b], times[:, a:b])) for a, b in itertools.pairwise(ends)]
    assert_same(torch.cat(split, 2), whole)
    for piece in ("_CPU_PIECE", "_GPU_PIECE"):
        monkeypatch.setattr(detector, piece, 300)
    assert_same(table(novelty(7, device).update(values, times)), whole)


def test_series_follow_their_names_through_select_concat_add_remove_and_files(device, tmp_path):
    values, times = (each[:3] for each in awkward(150))
    expected, first = table(novelty(3, device).update(values, times)), novelty(2, device)
    first.update(values[:2], times[:2], [100, 90])
    joined = AnomalyDetector.concat([first.select("1"), first.select("0", "cpu").select("0", device)])
    first.update(values[:2], times[:2])  # they are copies
    joined.add(["gone", "2"])
    joined.remove("gone")
    joined.save(tmp_path / "state")
    with torch.inference_mode():
        loaded = AnomalyDetector.load(tmp_path / "state", device)
    for each in (loaded, pickle.loads(pickle.dumps(joined))):
        assert (each.preset, each.rows_seen) == ("novelty", {"1": 90, "0": 100, "2": 0})
        rest = [(1, 90), (0, 100), (2, 0)]
        found = table(each.update(*([given[index, seen:] for index, seen in rest] for given in (values, times))))
        for place, (index, seen) in enumerate(rest):
            assert_same(found[:, place, : 150 - seen], expected[:, index, seen:])


@pytest.fixture
def stored(tmp_path):
    (path := tmp_path / "stored").write_bytes(lzma.decompress(VERSION_2.read_bytes()))
    return path


def test_a_version_2_file_resumes(device, stored):
    loaded = AnomalyDetector.load(stored, device)
    scores = loaded.update([loaded.notes["next values"]], loaded.notes["next times"]).score[0].tolist()
    assert scores == loaded.notes["next scores"] and max(scores) >= 0.5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, settings: settings.update(version=3), "format version 3"),
        (lambda state, settings: state.update(history=state["history"][:, :5]), "history is absent, or"),
        (lambda state, settings: state["tally"].fill_(np.nan), "tally holds impossible"),
    ],
)
def test_inconsistent_files_are_refused(damage, message, stored):
    model, state, settings = checkpoint.read(stored, "AnomalyDetector", "cpu")
    damage(state, settings)
    checkpoint.write(stored, "AnomalyDetector", model, state, settings)
    with pytest.raises(CheckpointError, match=message):
        AnomalyDetector.load(stored)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AnomalyDetector.concat([]), "at least one"),
        (lambda: AnomalyDetector.concat([novelty(), novelty()]), "named twice"),
        (lambda: AnomalyDetector.concat([novelty(), novelty(0, seed=1)]), "same preset and seed"),
        (lambda: novelty().select("x"), "no series 'x'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_other_presets_give_reasons_too():
    found = AnomalyDetector("a", probation=2, device="cpu").update([[0, 1, 0.5, np.nan, 9]])
    reasons = ["not in the sequence that HTM expected", "", "outside the range so far"]
    assert [found.why(0, row) for row in (2, 3, 4)] == reasons


@pytest.mark.parametrize("way", ["load", "unpickle", "select", "concat", "add", "remove"])
def test_what_inference_mode_made_learns_outside_it(way, ptx_device, tmp_path):
    values, times = (each[:2, :20] for each in awkward(150))
    whole, first, third = (novelty(series, ptx_device) for series in (2, 1, 3))
    whole.save(tmp_path / "state")
    ways = {
        "load": lambda: AnomalyDetector.load(tmp_path / "state", ptx_device),
        "unpickle": lambda: pickle.loads(pickle.dumps(whole)),
        "select": lambda: whole.select(whole.names),
        "concat": lambda: AnomalyDetector.concat([whole]),
        "add": lambda: first.add("1") or first,
        "remove": lambda: third.remove("2") or third,
    }
    with torch.inference_mode():
        made = ways[way]()
    with hybrid.use("ptx"):
        assert_same(table(made.update(values, times)), table(whole.update(values, times)))
