"""Writes files so that a reader, or a failure, finds either the old content or all of the new."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


class Staging:
    """Files are written beside their targets, and take their places only once all are on the disk."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._drafts: dict[Path, Path] = {}

    def draft(self, target: Path) -> Path:
        """Where to write what `target` is to hold. It has the same suffix, from which some writers take a format."""
        target = Path(os.path.realpath(target))  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".hybrid-", dir=target.parent))
        self._drafts[target] = Path(folder, "new" + target.suffix)
        return self._drafts[target]

    def commit(self) -> None:
        for target, draft in self._drafts.items():
            _finish(draft, target)
        if len(self._drafts) == 1:  # one rename needs no way back
            os.replace(draft, target)
            return
        kept = {target: _keep(target, draft.with_name("old")) for target, draft in self._drafts.items()}
        with contextlib.ExitStack() as undo:
            for target, draft in self._drafts.items():
                os.replace(draft, target)
                undo.callback(os.replace, old, target) if (old := kept[target]) else undo.callback(target.unlink)
            undo.pop_all()


def _finish(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if not target.exists():
        (target := draft.with_name("ordinary")).touch()  # some writers, such as safetensors, ignore the umask
    shutil.copymode(target, draft)


def _keep(target: Path, old: Path) -> Path | None:
    if not target.exists():
        return None
    try:
        os.link(target, old)
    except OSError:  # a file system without hard links
        shutil.copy2(target, old)
    return old


@contextlib.contextmanager
def all_or_none(new_staging: Callable[[contextlib.ExitStack], Staging] = Staging) -> Iterator[Staging]:
    with contextlib.ExitStack() as cleanup:
        staging = new_staging(cleanup)
        yield staging
        staging.commit()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` if the block ends without an error."""
    with all_or_none() as staging:
        yield staging.draft(target)
