"""Runs a compiler in a process of its own, within limits of time and memory, and shows how far it is."""

import contextlib
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

MAX_MEMORY = 8 * 2**30
MAX_SECONDS = 600
PROGRESS_FILE = "progress"  # a compiler may keep a few words there

_SECONDS_A_LOOK = 0.2
_TAIL_BYTES = 4096


class CompilerFailed(Exception):
    """Its text continues a sentence that begins with the compiler's name."""


class Job(NamedTuple):
    """What is asked of each run."""

    folder: Path
    max_seconds: float
    show: Callable[[str], None]


@contextlib.contextmanager
def status_line(wanted: bool) -> Iterator[Callable[[str], None]]:
    """A function that shows a line on standard error, if that is a terminal, until the block ends."""
    if not wanted:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda words: status.update(Text(words))


def run(name: str, command: list[str], job: Job) -> str:
    """Runs the command in the job's folder, and returns the end of what it printed."""
    if sys.platform == "linux":
        script = Path(__file__).with_name("confine.py")
        command = [sys.executable, "-I", "-S", str(script), str(os.getpid()), str(MAX_MEMORY), *command]
    with (job.folder / "log").open("w+b") as log:
        try:
            child = subprocess.Popen(command, cwd=job.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise CompilerFailed(f"could not start ({error.strerror})") from None
        try:
            _watch(name, child, job)
        finally:  # also on Ctrl-C
            child.kill()
            child.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        said = log.read().decode(errors="replace").strip()
    if child.returncode:
        last_words = f"{said.splitlines()[-1].strip()}, " if said else ""
        raise CompilerFailed(f"failed ({last_words}exit status {child.returncode}; it may use {_gib(MAX_MEMORY)} GiB)")
    return said


def _watch(name: str, child: subprocess.Popen[bytes], job: Job) -> None:
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < job.max_seconds:
        facts = [f"{name}: {elapsed:.0f} of {job.max_seconds:g} s"]
        with contextlib.suppress(OSError):  # only Linux has /proc, and the limit
            pages = int(Path(f"/proc/{child.pid}/statm").read_text().split()[0])
            facts.append(f"{_gib(pages * mmap.PAGESIZE)} of {_gib(MAX_MEMORY)} GiB")
        with contextlib.suppress(OSError):
            facts.append((job.folder / PROGRESS_FILE).read_text().strip())
        job.show(", ".join(filter(None, facts)))
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(min(_SECONDS_A_LOOK, job.max_seconds - elapsed))
            return
    raise CompilerFailed(f"did not finish in {job.max_seconds:g} seconds")


def _gib(size: int) -> str:
    return f"{round(size / 2**30, 1):g}"
