"""Which backend the user asked for.

A choice is a string in the syntax of HYBRID_BACKEND, such as "triton,softmax=torch". Later parts win. A string can
be hashed, traced by torch.compile and passed through a torch op.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hybrid.core.registry import BACKENDS
from hybrid.runtime import checkpointing, private

VARIABLE = "HYBRID_BACKEND"
op_names: set[str] = set()


class Request(NamedTuple):
    backend: str
    variant: str | None
    origin: str
    forced: bool  # otherwise a backward pass prefers it: its ops may have no kernel of the forward's backend
    insists: bool  # a preferred kernel that cannot launch raises, since the forward pass was forced


class _State(threading.local):
    def __init__(self) -> None:
        self.choice = ""
        self.backward = -1  # the backward pass in which the choice was made
        self.outer: tuple[tuple[str, int], ...] = ()


state = _State()


def _check_backend(text: object) -> None:
    valid = isinstance(text, str) and (text == "auto" or text.split(":")[0] in BACKENDS)
    if not valid or "," in text or "=" in text:  # type: ignore[operator]
        raise ValueError(f"unknown backend {text!r}; choose from {', '.join(BACKENDS)} or auto, or backend:variant")


class use:
    """Forces a backend in this thread: `with use("triton")`, or by op, `use(softmax="torch", sum="ptx:variant")`.

    A forced backend that cannot serve a call raises BackendNotSupported. "auto" lifts an outer choice.
    """

    def __init__(self, backend: str | None = None, /, **by_op: str) -> None:
        parts = []
        if backend is not None:
            _check_backend(backend)
            parts.append(backend)
        for op, wanted in by_op.items():
            if op not in op_names:
                raise ValueError(f"unknown op {op!r}; `hybrid list` shows them all")
            _check_backend(wanted)
            parts.append(op + "=" + wanted)
        self._choice = ",".join(parts)

    def __enter__(self) -> None:
        outer, backward = state.choice, state.backward
        state.outer = (*state.outer, (outer, backward))
        if not torch.compiler.is_compiling():
            outer = current()
            state.backward = private.current_backward()
        state.choice = outer + "," + self._choice if outer else self._choice

    def __exit__(self, *exception: object) -> None:
        state.choice, state.backward = state.outer[-1]
        state.outer = state.outer[:-1]


def current() -> str:
    """This thread's choice. Checkpoints that are being recorded will recompute under it."""
    # A block around backward() does not reach into it: on a GPU, autograd's own thread would not see it either.
    choice = state.choice if state.backward == private.current_backward() else ""
    if private.may_be_in_checkpoint() and not choice.startswith("~"):
        checkpointing.wrap_open_recomputations(functools.partial(call_under, choice), "hybrid.use" if choice else None)
    return choice


def call_under(choice: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = state.choice, state.backward
    state.choice, state.backward = choice, private.current_backward()
    try:
        return function(*args, **kwargs)
    finally:
        state.choice, state.backward = outer


def preferring(backend: str, insisting: bool = False) -> str:
    """For a backward pass, or the steps of a composite. `insisting` follows a forced forward pass."""
    return ("~!" if insisting else "~") + backend


def last_word(choice: str, op: str) -> str:
    """What `choice` says for `op`; empty if nothing."""
    word = ""
    for part in choice.replace(" ", "").split(","):
        if part.startswith(op + "="):
            word = part[len(op) + 1 :]
        elif part and "=" not in part:
            word = part
    return word


def request(choice: str, op: str) -> Request | None:
    word, origin = last_word(choice, op), "hybrid.use"
    if not word:
        word, origin = last_word(_environment(os.environ.get(VARIABLE, "")), op), VARIABLE
    if word in ("", "auto"):
        return None
    backend, _, variant = word.lstrip("~!").partition(":")
    forced = not word.startswith("~")
    return Request(backend, variant or None, origin if forced else "the forward pass", forced, word.startswith("~!"))


@functools.cache
def _environment(choice: str) -> str:
    for part in filter(None, choice.replace(" ", "").split(",")):
        op, _, backend = part.rpartition("=")
        try:
            _check_backend(backend)
        except ValueError as error:
            raise ValueError(f"{VARIABLE}: {error}") from None
        if op and op not in op_names:  # only a warning, since the op may yet be defined
            warnings.warn(f"{VARIABLE} names an unknown op, {op!r}", stacklevel=2)
    return choice
