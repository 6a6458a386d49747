"""Where tuned choices are kept: one JSON file, shared by all of a user's processes."""

import contextlib
import errno
import itertools
import json
import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hybrid.core import registry
from hybrid.runtime import atomic

VARIABLE = "HYBRID_TUNING_FILE"
OFF = "off"
FORMAT = 1
MOST_BYTES = 64 << 20
_LOCK_SECONDS = 30


class Key(NamedTuple):
    gpu: str
    versions: str
    op: str
    dtype: str
    size_class: str
    gradient: bool  # the times include the backward pass


class Tuned(NamedTuple):
    winner: str
    ms: dict[str, float]
    faults: dict[str, str]  # why a candidate may not win
    code: str  # the op's fingerprint


Choices = dict[Key, Tuned]


class Damaged(ValueError):
    """The file is not a tuning file."""


class TooNew(ValueError):
    """The file has a later format."""


class _Known:
    """What this process knows of one file."""

    def __init__(self) -> None:
        self.by_op: dict[str, Choices] | None = None  # None until it is read
        self.unsaved: Choices = {}

    def hold(self, stored: Choices) -> dict[str, Choices]:
        by_op: dict[str, Choices] = {}
        for key, tuned in (stored | self.unsaved).items():
            by_op.setdefault(key.op, {})[key] = tuned
        self.by_op = by_op
        return by_op


_lock = threading.RLock()
_known: dict[Path | None, _Known] = {}


def location() -> Path | None:
    """None if no file is to be used."""
    if named := os.environ.get(VARIABLE):
        return None if named.lower() == OFF else Path(os.path.expanduser(named))
    cache = os.environ.get("XDG_CACHE_HOME", "")
    folder = Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"))
    return folder / "hybrid" / "tuning.json" if folder.is_absolute() else None  # a user may have no home


def choices_for(op: str) -> Choices:
    """The file is read once, on the first call."""
    path = location()
    with _lock:
        known = _known.setdefault(path, _Known())
        by_op = known.by_op
        if by_op is None:
            try:
                by_op = known.hold(read(path) if path else {})
            except (OSError, Damaged, TooNew) as error:
                by_op = known.hold({})
                warnings.warn(f"tuned choices are ignored: {error}", stacklevel=2)
    return by_op.get(op, {})


def has_seen(op: str) -> bool:
    """Whether `choices_for` has found any for `op`. It reads no file."""
    known = _known.get(location())
    return known is not None and op in (known.by_op or ())


def _read_again() -> None:
    for known in list(_known.values()):
        known.by_op = None


registry.kernel_cache_clearers.append(_read_again)


def read(path: Path) -> Choices:
    try:
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, "not a regular file", str(path))
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        return {}
    try:
        if len(content) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
        if not content.strip():
            return {}
        document = json.loads(content)
        version = _field(document, "format", int)
        if version < 1:
            raise ValueError(f"there is no format {version}")
        if version <= FORMAT:
            return dict(map(_parse_choice, _field(document, "choices", list)))
    except (ValueError, OverflowError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error}); the next write sets it aside") from None
    raise TooNew(f"{path} has format {version}, and this hybrid knows {FORMAT}; upgrade, or set {VARIABLE} elsewhere")


def _field(record: Any, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(name)) is not kind:
        raise ValueError(f"{name!r} is missing or not of type {kind.__name__}")
    return record[name]


def _parse_choice(record: Any) -> tuple[Key, Tuned]:
    key = Key(*(_field(record, name, kind) for name, kind in Key.__annotations__.items()))
    winner, code = _field(record, "winner", str), _field(record, "code", str)
    ms, faults = _field(record, "ms", dict), _field(record, "faults", dict)
    if not all(type(time) in (int, float) and math.isfinite(time) and time >= 0 for time in ms.values()):
        raise ValueError(f"a time of {key.op!r} is not a number of milliseconds")
    if winner not in ms or winner in faults:
        raise ValueError(f"the winner of {key.op!r}, {winner!r}, has no time or has a fault")
    return key, Tuned(winner, ms, {label: _field(faults, label, str) for label in faults}, code)


def remember(key: Key, tuned: Tuned) -> str | None:
    """Takes effect in this process whatever happens to the file. Returns why it was not saved."""
    path, problem = location(), None
    with _lock:
        known = _known.setdefault(path, _Known())
        known.unsaved[key] = tuned
        try:
            stored = _update(required_location(), lambda stored: stored | known.unsaved)
            known.unsaved.clear()
        except (OSError, ValueError) as error:
            problem, stored = str(error), {}
            with contextlib.suppress(OSError, ValueError):
                stored = read(path) if path else {}
        known.hold(stored)
    registry.forget_plans()
    return problem


def clear(ops: Collection[str] = ()) -> int:
    """Removes the choices of these ops, or all. Returns how many."""
    path, removed = required_location(), 0

    def others(stored: Choices) -> Choices:
        nonlocal removed
        kept = {key: tuned for key, tuned in stored.items() if ops and key.op not in ops}
        removed += len(stored) - len(kept)
        return kept

    with _lock:
        known = _known.setdefault(path, _Known())
        stored = _update(path, others) if path.exists() else {}
        known.unsaved = others(known.unsaved)
        known.hold(stored)
    registry.forget_plans()
    return removed


def usable_location() -> Path:
    """Raises if nothing could be saved, so that no time is spent on measuring."""
    path = required_location()
    with contextlib.suppress(Damaged):
        read(path)
    with _locked(Path(os.path.realpath(path))):
        return path


def required_location() -> Path:
    if (path := location()) is None:
        raise ValueError(f"there is no tuning file; set {VARIABLE} to a path")
    return path


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock  # it loads asyncio, which only a write should pay for

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        yield


def _update(path: Path, change: Callable[[Choices], Choices]) -> Choices:
    """Readers take no lock: they see the old file or the new one."""
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    with _locked(path):
        try:
            stored = read(path)
        except Damaged:
            stored = {}
            names = (Path(f"{path}.damaged-{number}") for number in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"{path} was damaged, and is kept as {aside}", stacklevel=2)
        _write(path, stored := change(stored))
    return stored


def _write(path: Path, stored: Choices) -> None:
    lines = ",\n".join(json.dumps(key._asdict() | tuned._asdict()) for key, tuned in stored.items())
    content = f'{{"format": {FORMAT}, "choices": [\n{lines}\n]}}\n'.encode()
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} would pass {MOST_BYTES >> 20} MiB; `hybrid tune --clear` empties it")
    with atomic.replacing(path) as draft:
        draft.write_bytes(content)
