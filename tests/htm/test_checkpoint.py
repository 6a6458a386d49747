import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hybrid.htm import HTM, CheckpointError, SpatialPooler, TemporalMemory, checkpoint
from tests.htm.cases import SMALL, assert_same_outputs, assert_same_state, cell, changed, fields, sequences

BITS = sequences(2, 123, SMALL.input_bits)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def model():
    model = HTM(SMALL, 2, [1, 2])
    model(BITS[:, :23])
    return model


@pytest.mark.parametrize("kind", [HTM, SpatialPooler, TemporalMemory])
def test_a_save_in_mid_sequence_changes_no_bit_of_100_more_steps(kind, path, device):
    data = (SpatialPooler(SMALL, 2)(BITS) if kind is TemporalMemory else BITS).to(device)
    model = kind(SMALL, 2, [1, 2], device)
    model(data[:, :23])
    model.save(path)
    loaded = kind.load(path, device=device)
    assert (type(loaded), loaded.config, loaded.device) == (kind, SMALL, device)
    assert_same_outputs(loaded(data[:, 23:]), model(data[:, 23:]))
    assert_same_state(loaded, model)


def test_a_version_1_file_still_loads_and_goes_on_as_it_did(device):
    """It holds `HTM(SMALL, seed=1)` after 23 steps of these bits."""
    bits = (torch.arange(60)[:, None] % 7 * torch.arange(37) % 11 < 4)[None]
    loaded, fresh = HTM.load(Path(__file__).with_name("version_1.safetensors"), device), HTM(SMALL, seed=1)
    fresh(bits[:, :23])
    assert_same_state(loaded, fresh)
    assert_same_outputs(loaded(bits[:, 23:].to(device)), fresh(bits[:, 23:]))


def test_a_version_1_state_dict_still_loads():
    folder, model = Path(__file__).parent, HTM(SMALL)
    model.load_state_dict(safetensors.torch.load_file(folder / "state_dict_v1.safetensors"))
    assert_same_state(model, HTM.load(folder / "version_1.safetensors"))


@pytest.mark.parametrize("streams", [[], [1]])
def test_a_holder_keeps_its_own_tensors_and_metadata(model, path, streams, device):
    shared = torch.arange(6.0, device=device).view(2, 3)
    tensors = {"a": shared, "b": shared.T, "flag": shared.sum() > 0, "none": shared[:0]}
    checkpoint.write(path, "Holder", model.select(streams), tensors, {"names": ["é", None]})
    loaded, got, metadata = checkpoint.read(path, "Holder", device)
    assert_same_state(loaded, model.select(streams))
    torch.testing.assert_close(got, tensors, rtol=0, atol=0)
    assert metadata == {"names": ["é", None]}
    with pytest.raises(CheckpointError, match="saved by Holder, not HTM"):
        HTM.load(path)


def test_a_cut_file_is_refused(model, path):
    model.save(path)
    whole = path.read_bytes()
    for size in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="cut short"):
            HTM.load(path)


def test_a_flipped_bit_is_refused(model, path):
    model.save(path)
    whole = path.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(0, header_end, 7), *range(header_end, len(whole), 997)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(CheckpointError, match="cannot load"):
            HTM.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, tensors: header.update(version="2"), "format version 2"),
        (lambda header, tensors: header.update(format="pt"), "not an HTM checkpoint"),
        (lambda header, tensors: header.update(model="SpatialPooler"), "holds the fields of SpatialPooler"),
        (lambda header, tensors: header.update(config=json.dumps({"input_bits": 37})), "sp_permanences is"),
        (lambda header, tensors: header.update(config=json.dumps({"columns": -1})), "columns must be"),
        (lambda header, tensors: tensors.pop("model.owners"), "lacks 'model.owners'"),
        (lambda header, tensors: tensors.update({"model.owners": tensors["model.owners"].long()}), "owners is"),
    ],
)
def test_a_file_of_another_form_is_refused_despite_its_checksum(model, path, edit, message):
    model.save(path)
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    edit(header, tensors)
    path.write_bytes(safetensors.torch.save(tensors, header | {"sha256": checkpoint._checksum(header, tensors)}))
    with pytest.raises(CheckpointError, match=message):
        HTM.load(path)


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("seed", (), -1, "seed is out"),
        ("created", (), -1, "created is out"),
        ("evictions", (), 10**6, "exceed created"),
        ("sp_permanences", (0, 0), 30_001, "sp_permanences are out"),
        ("sp_permanences", (0, 37), 0, "past the last input"),
        ("sp_connected", (37, 0), 1, "sp_connected disagrees"),
        ("sp_connected", (0, 1), -1, "sp_connected disagrees"),
        ("active_duty", (3,), float("nan"), "active_duty"),
        ("overlap_duty", (3,), -0.0, "overlap_duty"),
        ("boosts", (3,), 60_000, "boosts"),
        ("owners", (0,), cell(45), "owners names"),
        ("owners", (0,), cell(0, 3), "owners names"),
        ("owners", (0,), -2, "owners names"),
        ("owners", (127,), 0, "past used_slots"),
        ("used_slots", (), 129, "used_slots is out"),
        ("sources", (0, 0), 2**31 - 1, "sources names a cell that"),
        ("sources", (127, 0), 0, "free slot"),
        ("sources", (1, slice(2)), 0, "twice"),
        ("permanences", (0, 0), -1, "permanences are out"),
        ("permanences", (127, 0), 5, "which synapses exist"),
        ("segment_counts", (0, 63), 1, "disagrees with owners"),
        ("last_columns", (3,), 45, "last_columns is out"),
        ("last_columns", (1,), -1, "does not ascend"),
        ("last_columns", (3,), 0, "does not ascend"),
        ("active_cells", (0,), -1, "active_cells names"),
        ("active_cells", (0,), 0, "disagrees with last_columns"),
        ("winner_cells", (0,), 8, "winner_cells disagrees"),
    ],
)
def test_an_inconsistent_state_is_refused_from_a_file_and_a_state_dict(model, path, device, name, at, value, message):
    fields(model)[name][(1, *at)] = value
    model.save(path)
    with pytest.raises(CheckpointError, match=f"in stream 1, .*{message}"):
        HTM.load(path, device)
    holder = torch.nn.Sequential(HTM(SMALL, 2, device=device))
    with pytest.raises(RuntimeError, match=message):
        holder.load_state_dict({"0.state": model.state}, strict=False)
    assert_same_state(holder[0], HTM(SMALL, 2))


def test_load_state_dict_takes_only_a_state_that_suits_the_configuration(model):
    other = HTM(SMALL, 2)
    other.load_state_dict(model.state_dict())
    assert_same_state(other, model)
    for changes, message in (
        ({"columns": 99}, "needs the shape"),
        ({"synapses_per_segment": 4}, "more synapses than"),
        ({"segments_per_cell": 1}, "exceeds segments_per_cell"),
    ):
        with pytest.raises(RuntimeError, match=message):
            HTM(changed(SMALL, **changes), 2).load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="uint8"):
        other.load_state_dict({"_extra_state": model.state.float()})


def test_a_failed_save_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    model.save(path)
    old = path.read_bytes()
    model(BITS[:, :1])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths_are_named(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        HTM.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        model.save(tmp_path / "absent" / "model")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        model.save(tmp_path)
