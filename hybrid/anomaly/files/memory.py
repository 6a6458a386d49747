"""A lack of memory, in the terms of the command."""

import contextlib
from collections.abc import Iterator

# torch raises a RuntimeError with one of these.
_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")


class NotEnoughMemory(MemoryError):
    """It names the need and the remedy."""


@contextlib.contextmanager
def explained(need: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except NotEnoughMemory:
        raise
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(sign in str(error).lower() for sign in _SIGNS):
            raise
        raise NotEnoughMemory(f"not enough memory: {need}; {remedy}") from None
