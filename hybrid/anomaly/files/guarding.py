"""Guards a state against a second run at the same time, and against a kill while files are replaced.

A run lists its drafts in a journal beside the state, and replaces the state last. If it is killed before that, the
next run puts the other files back, and so scores and reports those rows again.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from hybrid.anomaly.files.places import file_digest
from hybrid.runtime import atomic


def _beside(state: Path, ending: str) -> Path:
    real = Path(os.path.realpath(state))
    return real.with_name(f".{real.name}.{ending}")


@contextlib.contextmanager
def sole_use(state: Path | None) -> Iterator[list[str]]:
    """Locks the state, and clears up after a killed run. Gives the notes on that."""
    if state is None:
        yield []
        return
    lock = filelock.FileLock(path := _beside(state, "lock"))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is using {state}; wait for it to end, or give another --state") from None
    try:
        undone = _recover(_beside(state, "journal"))
        yield [f"{state}: the last run was cut off while it wrote, so its rows are scored again"] * undone
    finally:
        with contextlib.suppress(OSError):
            path.unlink()  # while it is held, so that a run that has just opened it tries again
        lock.release()


class _JournaledStaging(atomic.Staging):
    def __init__(self, cleanup: contextlib.ExitStack, journal: Path) -> None:
        super().__init__(cleanup)
        self._journal = journal
        cleanup.callback(journal.unlink, missing_ok=True)  # once the drafts are gone

    def draft(self, target: Path) -> Path:
        draft = super().draft(target)
        self._record([{"draft": self._name(draft)}])
        return draft

    def commit(self) -> None:
        if len(self._drafts) > 1:
            *others, (_, state) = self._drafts.items()
            entries = [
                {"draft": self._name(draft), "target": target.name, "existed": target.exists()}
                | {"digest": file_digest(draft), "state": self._name(state)}
                for target, draft in others
            ]
            self._record(entries, to_disk=True)
        super().commit()

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._journal.parent)

    def _record(self, entries: list[dict[str, Any]], to_disk: bool = False) -> None:
        with self._journal.open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
            file.flush()
            if to_disk:
                os.fsync(file.fileno())


def all_or_none(state: Path | None) -> contextlib.AbstractContextManager[atomic.Staging]:
    """As `atomic.all_or_none`, also if the process is killed. The state must be drafted last."""
    if state is None:
        return atomic.all_or_none()
    return atomic.all_or_none(lambda cleanup: _JournaledStaging(cleanup, _beside(state, "journal")))


def _recover(journal: Path) -> bool:
    """Whether a file was put back."""
    if not journal.exists():
        return False
    entries = [json.loads(line) for line in journal.read_text().split("\n")[:-1]]  # the last may be half-written
    undone = False
    for entry in entries:
        if "target" in entry and (journal.parent / entry["state"]).exists():
            draft = journal.parent / entry["draft"]
            target, old = draft.parent.parent / entry["target"], draft.with_name("old")
            if draft.exists() or not target.exists() or file_digest(target) != entry["digest"]:
                continue  # not replaced, or changed by the user since
            if old.exists():
                os.replace(old, target)
            elif not entry["existed"]:
                target.unlink()
            undone = True
    for folder in {(journal.parent / entry["draft"]).parent for entry in entries}:
        if folder.name.startswith(".hybrid-"):
            shutil.rmtree(folder, ignore_errors=True)
    journal.unlink()
    return undone
