"""A state under two runs at once, and under a kill."""

import os
import shutil
from pathlib import Path

import pytest

from hybrid.anomaly.files import Model, Reading, detect
from tests.anomaly.files.runs import at_once, run


def test_a_second_run_is_refused_while_the_first_lasts(lines):
    def meanwhile(items, description):
        with pytest.raises(ValueError, match="another run is using link"):
            run("b.csv", lines, state="link", output="other.csv")
        return items

    Path("a.csv").write_text("".join(lines[:41]))
    os.symlink("state", "link")
    detect([Path("a.csv")], Reading(), Model(probation=20), output="out.csv", state=Path("state"), track=meanwhile)
    assert run("b.csv", lines).files[0]["rows"] == 20
    assert sorted(os.listdir()) == ["a.csv", "b.csv", "link", "out.csv", "state"]


def killed(lines, monkeypatch, target, after):
    """Moves to a copy of the folder as a kill would leave it, just before or after `target` is replaced."""
    folder, replace = Path.cwd(), os.replace
    copy = folder.with_name(folder.name + "-killed")

    def copying(source, destination):
        for moment in (False, True):
            if moment:
                replace(source, destination)
            if moment == after and Path(destination).name == target:
                shutil.copytree(folder, copy)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        run("a.csv", lines)
    monkeypatch.chdir(copy)
    assert any(name.startswith(".hybrid-") for name in os.listdir())


@pytest.mark.parametrize("earlier", [0, 30])
@pytest.mark.parametrize(("target", "after"), [("out.csv", False), ("state", False), ("state", True)])
def test_the_run_after_a_kill_recovers(lines, monkeypatch, earlier, target, after):
    if earlier:
        run("a.csv", lines[: earlier + 1])
    killed(lines[:51], monkeypatch, target, after)
    report = run("a.csv", lines)
    assert report.files[0]["rows_scored_earlier"] == (50 if after else earlier)
    assert any("cut off" in note for note in report.notes) == ((target, after) == ("state", False))
    assert sorted(os.listdir()) == ["a.csv", "out.csv", "state"]
    assert Path("out.csv").read_text() == at_once(lines)


def test_an_output_that_was_edited_after_the_kill_is_kept(lines, monkeypatch):
    run("a.csv", lines[:31])
    killed(lines, monkeypatch, "state", after=False)
    Path("out.csv").write_text("mine")
    with pytest.raises(ValueError, match="not as this state left it"):
        run("a.csv", lines)
    assert Path("out.csv").read_text() == "mine"
