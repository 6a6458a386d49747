from pathlib import Path

import pytest
import torch

from hybrid import circuits
from hybrid.circuits import CircuitError
from hybrid.circuits.formats import saved

SAMPLE = Path(__file__).with_name("alarm.v1.program")  # conftest's program, in version 1 of the format


def test_a_saved_program_gives_the_same_answers(alarm, tmp_path):
    alarm.save(tmp_path / "a")
    again, asked = circuits.load_program(tmp_path / "a"), ({"calls(bob)": [True, None]}, {"sky(sun)": 0.1})
    assert (again.facts, again.learnable, again.evidence) == (alarm.facts, alarm.learnable, alarm.evidence)
    torch.testing.assert_close(again.probabilities(*asked).tensor, alarm.probabilities(*asked).tensor)


def test_version_1_opens_without_compiling(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    program = circuits.load_program(SAMPLE)
    assert program.probabilities({"alarm": False})["burglary"] == pytest.approx(0.01 / 0.91)
    with pytest.raises(ValueError, match="a saved program observes only"):
        program.probabilities({"calm": True})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda extra: extra.clear(), "a circuit, but no program"),
        (lambda extra: extra.update({"hybrid.program": 2}), "version 2"),
        (lambda extra: extra["description"].pop("facts"), "malformed"),
        (lambda extra: extra["description"]["facts"].update(quake="2"), "malformed"),
        (lambda extra: extra["description"]["atoms"].update(quake=1000), "does not fit"),
        (lambda extra: extra["description"]["queries"].pop(), "does not fit"),
    ],
)
def test_a_description_is_checked(tmp_path, change, cause):
    stored = saved.read(SAMPLE)
    change(stored.extra)
    saved.write(tmp_path / "a", stored.layout, extra=stored.extra)
    with pytest.raises(CircuitError, match=cause):
        circuits.load_program(tmp_path / "a")
