import os

import pytest

from hybrid.runtime import atomic


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o640)
    (link := tmp_path / "link").symlink_to(file)
    with atomic.replacing(link) as draft:
        draft.write_text("new")
        assert file.read_text() == "old"
    assert link.is_symlink() and (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o640)
    assert sorted(tmp_path.iterdir()) == [file, link]


def test_a_new_file_follows_the_umask_even_if_its_writer_does_not(tmp_path):
    with atomic.replacing(tmp_path / "file") as draft:
        draft.touch(0o600)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_an_error_while_writing_leaves_the_old_file_and_nothing_else(tmp_path):
    (file := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic.replacing(file) as draft:
        draft.write_text("ne")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_failed_rename_undoes_those_before_it(tmp_path, monkeypatch, hard_links):
    def refuse(*args):
        raise OSError("refused")

    (old := tmp_path / "old").write_text("old")
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda draft, to: (refuse if to.name == "last" else replace)(draft, to))
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(OSError, match="refused"), atomic.all_or_none() as staging:
        for name in ("old", "new", "last"):
            staging.draft(tmp_path / name).write_text("changed")
    assert old.read_text() == "old" and list(tmp_path.iterdir()) == [old]
