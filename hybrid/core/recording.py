"""`hybrid.record()`: which ops ran, how often, and on which backend."""

import contextlib
import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from hybrid.core import plans
from hybrid.runtime.tensors import tensors_in


class Calls(Counter[str]):
    """How often each op ran; 0 for one that did not.

    `backends[op]` counts the same by backend. `backward[op]` counts the backward passes through an op; the ops that
    those are made of, such as `norm_backward`, are counted like any other.
    """

    def __init__(self, *counts: dict[str, int]) -> None:
        super().__init__(*counts)
        self.backends: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.backward: Counter[str] = Counter()

    def copy(self) -> "Calls":
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (dict(self),), vars(self)  # Counter's own drops the attributes

    def __str__(self) -> str:
        rows = [("op", "calls", "backward", "backends")]
        for op in dict.fromkeys([*self, *self.backward]):
            backends = ", ".join(f"{label} {count}" for label, count in self.backends[op].most_common())
            rows.append((op, str(self[op]), str(self.backward[op] or ""), backends))
        width = max(len(row[0]) for row in rows)
        lines = (f"{op:<{width}} {calls:>7} {backward:>9}  {backends}" for op, calls, backward, backends in rows)
        return "\n".join(lines) if len(rows) > 1 else "no op ran"


open_records: list[Calls] = []
_lock = threading.Lock()


@contextlib.contextmanager
def record() -> Iterator[Calls]:
    """Counts the ops that any thread runs inside the block, since a GPU's backward pass has a thread of its own."""
    calls = Calls()
    with _lock:
        open_records.append(calls)
    for cache in plans.every_cache():
        cache.on_clear()  # takes away the shortcuts, which count nothing
    try:
        yield calls
    finally:
        with _lock:
            open_records[:] = [each for each in open_records if each is not calls]


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Keeps the block's ops out of the records that are open, for ops that are only captured or rehearsed."""
    with _lock:
        outer, open_records[:] = open_records[:], []
    try:
        yield
    finally:
        with _lock:
            open_records.extend(outer)


def note(op: str, label: str, times: int = 1) -> None:
    with _lock:
        for calls in open_records:
            calls[op] += times
            calls.backends[op][label] += times


def note_backward(op: str, times: int = 1) -> None:
    with _lock:
        for calls in open_records:
            calls.backward[op] += times


def watch_backward(op: str, out: Any) -> None:
    """For a call that autograd sees through, and that so has no node of ours to count its backward pass."""
    if node := next((tensor.grad_fn for tensor in tensors_in([out]) if tensor.grad_fn), None):
        node.register_prehook(lambda grads: note_backward(op))
