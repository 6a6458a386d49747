"""Whose code a trainer runs."""

from typing import Any


def authors_of(trainer: Any, *methods: str) -> set[str]:
    """The packages whose classes define these methods for this trainer, apart from ours."""
    authors = {"the instance"} if vars(trainer).keys() & methods else set()
    kinds = [kind for kind in type(trainer).__mro__ if vars(kind).keys() & methods]
    return authors | {kind.__module__.partition(".")[0] for kind in kinds} - {"hybrid"}


def is_of_trl(trainer: Any, name: str) -> bool:
    """By name, so that TRL need not be installed."""
    return any(kind.__name__ == name and kind.__module__.startswith("trl.trainer.") for kind in type(trainer).__mro__)
