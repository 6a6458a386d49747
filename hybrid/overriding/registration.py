"""Puts kernels over torch's, in its dispatcher."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hybrid.overriding.routes import Wrapper
from hybrid.runtime import private

# torch frees a kernel as it is removed, though another thread may have entered it and be waiting for the GIL.
_kept_alive: collections.deque[Any] = collections.deque(maxlen=4096)


@contextlib.contextmanager
def _without_torchs_warning() -> Iterator[None]:
    """Not catch_warnings, which would also undo what other threads do to the filters meanwhile."""
    warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel.*operator: aten::")
    added = warnings.filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]


def register(operators: Mapping[str, Wrapper], key: str) -> torch.library.Library:
    """The kernels stay for as long as the result is referred to."""
    library = torch.library.Library("aten", "IMPL")
    # A backend's kernel ignores the keys, and asking torch for each call's own would add to the cost of declining.
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))  # type: ignore[attr-defined]
    # In the eager parts of a compiled function, Dynamo would otherwise trace our kernel as if it were the user's code.
    hide = private.hide_from_dynamo or private.outside_compiled_code
    with _without_torchs_warning():
        for name, wrap in operators.items():
            by_torch = functools.partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)
            try:
                library.impl(name, hide(wrap(by_torch)), key, allow_override=False)
            except RuntimeError as error:
                # Under a dispatch mode torch finds a Python kernel by its operator alone, so two would call each other.
                if "already a kernel registered from python" not in str(error):
                    raise
            else:
                _kept_alive.append(torch.library.get_kernel(f"aten::{name}", key))
    return library
