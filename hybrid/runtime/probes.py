"""Tries a private part of torch at its first use, and puts a plain one in its place if it fails."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hybrid.runtime.messages import summary

VARIABLE = "HYBRID_PLAIN"


class Part(NamedTuple):
    find: Callable[[], Any]  # returns the part, and raises if it is missing or behaves differently
    plain: Any  # serves in its place
    only_for_speed: bool  # `plain` does the same, so HYBRID_PLAIN asks for it
    needs_gpu: bool


parts: dict[str, Part] = {}
failures: dict[str, str] = {}
_warned = threading.Event()


def part(plain: Any, *, only_for_speed: bool = True, needs_gpu: bool = False) -> Callable[[Callable[[], Any]], None]:
    """Declares `private.<name>` by a function `_<name>` that finds and checks it."""

    def declare(find: Callable[[], Any]) -> None:
        parts[find.__name__.removeprefix("_")] = Part(find, plain, only_for_speed, needs_gpu)

    return declare


def expect(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"it no longer {what}")


def plain_is_asked_for() -> bool:
    return os.environ.get(VARIABLE, "0") not in ("", "0")


def resolve(name: str) -> Any:
    wanted = parts[name]
    if wanted.only_for_speed and plain_is_asked_for():
        return wanted.plain
    found = [wanted.plain]

    def attempt() -> None:
        try:
            found[0] = wanted.find()
        except Exception as error:
            failures[name] = summary(error)

    if wanted.needs_gpu:  # the device and the stream are this thread's
        attempt()
    else:  # a new thread has none of the caller's modes, hooks and transforms
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting; the plain part serves
            (thread := threading.Thread(target=attempt, name="hybrid-probe")).start()
            thread.join()
    return found[0]


def warn_once() -> None:
    """Not on import, where a filter that makes errors of warnings would stop the program."""
    imported = hasattr(sys.modules["hybrid"], "__all__")  # the package's last statement
    if failures and imported and not _warned.is_set():
        _warned.set()
        warnings.warn(
            f"hybrid takes a plain, slower path where torch {torch.__version__} differs from the releases that it "
            f"knows ({', '.join(failures)}). `hybrid info` has the reasons.",
            stacklevel=2,
        )
