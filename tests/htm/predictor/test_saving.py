"""A predictor in files, state dicts, pickles and copies."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hybrid.htm import HTM, CheckpointError, Output, Predictor, checkpoint
from hybrid.htm.predictor.layout import AGE, LABEL
from tests.htm.cases import SMALL
from tests.htm.predictor.cases import TINY, activity, assert_same_bits, each, on

FOLDER = Path(__file__).parent
SETTINGS = {"horizons": (1, 3), "low": [0, -1], "high": 6, "buckets": 5, "contexts": 2, "rate": 2.5}


def trained(settings=SETTINGS):
    """With SETTINGS, this is what the stored files hold, so it uses no random numbers."""
    numbers = torch.arange(2 * 23 * 11 * 3)
    columns, cells = (numbers[: 2 * 23 * 3] * 7 % 11).int().view(2, 23, 3), (numbers**2 % 7 < 2).view(2, 23, 11, 3)
    predictor = Predictor(TINY, 2, **settings)
    predictor(Output(torch.zeros(2, 23), columns, cells), (numbers[:46] % 7).view(2, 23))
    return predictor


def assert_go_on_alike(ours, theirs):
    assert (repr(ours), ours.config) == (repr(theirs), theirs.config)
    output, values = activity(TINY, theirs.streams, 20), torch.randint(7, (theirs.streams, 20))
    assert_same_bits(ours(on(output, ours.device), values), theirs(on(output, theirs.device), values))
    assert_same_bits(ours.state, theirs.state)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "predictor.safetensors"


@pytest.mark.parametrize("settings", [SETTINGS, {"categories": 7, "contexts": 0}], ids=["values", "categories"])
@pytest.mark.parametrize("way", ["file", "state dict", "pickle", "deepcopy"])
def test_a_copy_from_mid_sequence_goes_on_with_the_same_bits(way, settings, path, device):
    predictor = trained(settings).to(device)
    if way == "file":
        predictor.save(path)
        other = Predictor.load(path, device)
    elif way == "state dict":
        other = Predictor(TINY, 2, **settings)
        other.load_state_dict(predictor.state_dict())
    else:
        other = pickle.loads(pickle.dumps(predictor)) if way == "pickle" else copy.deepcopy(predictor)
    assert_go_on_alike(other, predictor)


def test_the_files_of_version_1_still_load(device):
    filled = Predictor(TINY, 2, **{**SETTINGS, "high": 99}, device=device)
    filled.load_state_dict(safetensors.torch.load_file(FOLDER / "state_dict_v1.safetensors"))
    pickled = torch.load(FOLDER / "pickle_v1.pt", device, weights_only=False)
    for loaded in (Predictor.load(FOLDER / "version_1.safetensors", device), filled, pickled):
        assert_go_on_alike(loaded, trained())


def test_another_version_is_refused(path, monkeypatch):
    predictor = trained()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", "2")
        predictor.save(path)
    with pytest.raises(CheckpointError, match="format version 2"):
        Predictor.load(path)
    predictor._format_version = predictor.state[:, :, LABEL.start] = 2
    with pytest.raises(CheckpointError, match="format version 2"):
        pickle.loads(pickle.dumps(predictor))
    with pytest.raises(RuntimeError, match="format version 2, not 1"):
        trained().load_state_dict(predictor.state_dict())


def test_a_bad_file_is_refused(path):
    predictor = trained()
    predictor.save(path)
    with pytest.raises(CheckpointError, match="saved by Predictor, not HTM"):
        HTM.load(path)
    good = path.read_bytes()
    for data, message in ((good[:-9], "cut short"), (good[:-1] + bytes([good[-1] ^ 1]), "checksum")):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            Predictor.load(path)
    predictor.state[1, 0, AGE] = 2
    for saved, message in ((HTM(SMALL), "saved by HTM, not Predictor"), (predictor, "an age is out of range")):
        saved.save(path)
        with pytest.raises(CheckpointError, match=message):
            Predictor.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizons": (3, 1)}, r"its horizons are not \[3, 1\]"),
        ({"buckets": 6}, "it has buckets 5, not 6"),
        ({"contexts": 0}, "it has contexts 2, not 0"),
        ({"low": None, "high": None, "buckets": None, "categories": 5}, "it has categories 0, not 5"),
        ({"streams": 3, "low": 0}, "size mismatch"),
    ],
)
def test_a_state_dict_of_other_settings_is_refused(changes, message):
    predictor = Predictor(TINY, **{"streams": 2, **SETTINGS, **changes})
    before = predictor.state.clone()
    with pytest.raises(RuntimeError, match=message):
        predictor.load_state_dict(trained().state_dict())
    assert torch.equal(predictor.state, before)


def test_dtypes_and_inference_mode_leave_it_as_it_is(path, device):
    with torch.inference_mode():
        trained().save(path)
        made = [trained().to(device, torch.bfloat16), Predictor.load(path, device), trained().select([0, 1])]
    for predictor in made:
        predictor.reset([])
        assert_go_on_alike(predictor, trained())


def test_select_and_concat_copy_streams(device):
    predictor, output, values = trained().to(device), on(activity(TINY, 2, 9), device), torch.rand(2, 9)
    joined = Predictor.concat([predictor.select([1]), predictor])
    expected = predictor(output, values)
    found = joined(each(output, lambda tensor: tensor[[1, 0, 1]]), values[[1, 0, 1]])
    assert_same_bits(found.mean, expected.mean[[1, 0, 1]])
    with pytest.raises(ValueError, match=r"differ in rate: 2\.5 and 1\.0"):
        Predictor.concat([trained(), trained({**SETTINGS, "rate": 1})])
    with pytest.raises(TypeError, match="one or more predictors"):
        Predictor.concat([])
