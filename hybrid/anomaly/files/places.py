"""Which files to read, and where their results go."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.anomaly.files.limits import MOST_BYTES

PIPE = Path("-")
OUTPUT_ENDING = ".scores.csv"
DELIMITED = (".csv", ".tsv")
_TEXT = (*DELIMITED, ".jsonl", ".ndjson")
_TABLES = (*_TEXT, *(ending + ".gz" for ending in _TEXT), ".parquet")
_PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    named: bool  # by the user, rather than found in a folder


def split_picture(paths: Sequence[Path]) -> tuple[list[Path], Path | None]:
    """`--plot` is a flag, so the name in `--plot out.png` arrives among the inputs."""
    pictures = [path for path in paths if path.suffix.lower() in _PICTURES]
    if len(pictures) > 1:
        raise ValueError("name one picture after --plot, or none to get one beside each output")
    return [path for path in paths if path not in pictures], pictures[0] if pictures else None


def find_jobs(paths: Sequence[Path], destination: str | Path | None, state: Path | None) -> tuple[list[Job], list[str]]:
    """The jobs, and notes on the files that are not among them."""
    if not paths:
        raise ValueError("name a file, a folder of them, or - for standard input")
    others: list[Path] = []
    found: dict[object, tuple[Path, bool]] = {}
    for path in paths:
        for file in _tables_in(path, others) if path.is_dir() else [path]:
            if (identity := _identity(file)) not in found or file is path:
                found[identity] = file, file is path
    for file, _ in found.values():
        if file.stat() and not file.is_file():
            raise ValueError(f"{file} is not a regular file; save the data to one, or pipe it to `hybrid detect -`")
    if (size := sum(file.stat().st_size for file, _ in found.values())) > MOST_BYTES:
        raise ValueError(f"{size >> 20:,} MiB of input is over the limit of {MOST_BYTES >> 20}; score it in parts")
    output = None if destination is None else Path(destination)
    one_file = len(paths) == 1 and not paths[0].is_dir() and not str(destination).endswith(("/", os.sep))
    if output and not one_file and (output.is_file() or (output.suffix.lower() in DELIMITED and not output.is_dir())):
        raise ValueError(f"--output must be a folder for a folder or several inputs, not the file {output}")
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in paths])

    stems = Counter(_without_ending(file) for file, _ in found.values())

    def place(file: Path) -> Path:
        if output and one_file and not output.is_dir():
            return output
        beside = output / os.path.relpath(file, root) if output else file
        plain = file.suffix.lower() in DELIMITED or stems[_without_ending(file)] == 1  # a.parquet may be beside a.csv
        return beside.with_name((_without_ending(file).name if plain else file.name) + OUTPUT_ENDING)

    jobs, notes = [Job(file, place(file), named) for file, named in found.values()], []
    if output and jobs[0].output == output and output.suffix.lower() in (".gz", ".json", ".jsonl", ".parquet"):
        notes.append(f"{output} is written as plain CSV, despite its name")
    taken = {*found, *map(_identity, [*(job.output for job in jobs), *([state] if state else [])])}
    if others := sorted({file for file in others if _identity(file) not in taken}):
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        notes.append(f"skipped for their endings: {', '.join(map(str, others[:3]))}{more}; name a file to score it")
    return jobs, notes


def _without_ending(file: Path) -> Path:
    return (file.with_suffix("") if file.suffix.lower() == ".gz" else file).with_suffix("")


def _tables_in(folder: Path, others: list[Path]) -> list[Path]:
    """Adds the files with other endings to `others`."""

    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if not name.endswith((OUTPUT_ENDING, *_PICTURES)) and not name.startswith("."):
                (files if name.lower().endswith(_TABLES) else others).append(Path(parent, name))
    if not files:
        raise ValueError(f"{folder} has no .csv, .tsv, .jsonl or .parquet file to score; name the files themselves")
    return sorted(files)


def _identity(path: Path) -> object:
    """Equal for two names of one file, through symbolic and hard links."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_targets(inputs: Sequence[Path], targets: Sequence[Path]) -> None:
    sources, taken = {_identity(path): path for path in inputs}, set()
    for target in targets:
        if (identity := _identity(target)) in sources:
            raise ValueError(f"writing {target} would overwrite the input {sources[identity]}; give another path")
        if identity in taken:
            raise ValueError(f"two results would go to {target}; give other paths, or score the files one by one")
        if target.exists() and not target.is_file():
            raise ValueError(f"{target} is not a regular file; give the path of one")
        folder = next(parent for parent in Path(os.path.realpath(target)).parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"cannot write {target}, as {folder} is not a writable folder; give --output or another path"
            )
        taken.add(identity)
