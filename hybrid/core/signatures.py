"""Inside the dispatcher every argument travels by position, though a function may take some only by keyword."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

Function = Callable[..., Any]


def keyword_only(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]


def by_position(function: Function, parameters: Sequence[str], leading: int = 0) -> Function:
    """`function`, taking the keyword-only ones among `parameters` by position too, after `leading` others."""
    keywords = [name for name in keyword_only(function) if name in parameters]
    if not keywords:
        return function
    first = leading + len(parameters) - len(keywords)

    def positional(*args: Any, **extra: Any) -> Any:
        return function(*args[:first], **dict(zip(keywords, args[first:], strict=True)), **extra)

    return positional
