"""From the symbols that a C++ compiler emits to the names that people write, and back."""

import collections
import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

# What the compiler puts before the names that are private to a file.
_PRIVATE_SCOPE = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::")
_LOOSE_SPACE = re.compile(r"(?<!\w)\s+|\s+(?!\w)")
_INTEGER_SUFFIX = re.compile(r"\b(\d+)[uUlL]+\b")
_MOST_LISTED = 30


class CxxName(NamedTuple):
    qualified: str  # such as "math::scale<float, 4>"
    parameters: tuple[str, ...] | None  # None for a variable, and for a function that is extern "C"

    def __str__(self) -> str:
        return self.qualified if self.parameters is None else f"{self.qualified}({', '.join(self.parameters)})"


@functools.cache
def _demangler() -> Callable[[str], str]:
    try:  # torch has loaded it already
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return str
    call, free = library["__cxa_demangle"], library["free"]
    call.restype, free.restype, free.argtypes = ctypes.c_void_p, None, [ctypes.c_void_p]

    def run(symbol: str) -> str:
        address = call(symbol.encode(), None, None, None)
        text = ctypes.string_at(address).decode(errors="replace") if address else symbol
        free(address)
        return text

    return run


def demangle(symbol: str) -> str:
    return _PRIVATE_SCOPE.sub("", _demangler()(symbol)) if symbol.startswith("_Z") else symbol


def _outside_brackets(text: str, wanted: str) -> Iterator[int]:
    """The positions of a character, from the end."""
    depth = 0
    for position in reversed(range(len(text))):
        depth += (text[position] in ")>]}") - (text[position] in "(<[{")
        if not depth and text[position] == wanted:
            yield position


def parse(declaration: str) -> CxxName:
    """Splits a demangled name such as "void scale<float>(float*, int)"."""
    opening = next(_outside_brackets(declaration, "("), None)
    if opening is None or not declaration.endswith(")"):
        return CxxName(declaration, None)
    head, inside = declaration[:opening], declaration[opening + 1 : -1]
    commas = [-1, *sorted(_outside_brackets(inside, ",")), len(inside)]
    parameters = (inside[commas[index] + 1 : commas[index + 1]].strip() for index in range(len(commas) - 1))
    return CxxName(head[next(_outside_brackets(head, " "), -1) + 1 :], tuple(filter(None, parameters)))


def _plain(name: str) -> str:
    """One spelling for those that differ in spaces, in a number's suffix, or in a parameter's `const`."""
    qualified, parameters = parse(name.strip().lstrip("&:"))
    parameters = parameters and tuple(re.sub(r"\bconst\b", "", parameter) for parameter in parameters)
    return _INTEGER_SUFFIX.sub(r"\1", _LOOSE_SPACE.sub("", str(CxxName(qualified, parameters))))


class Names:
    """The kernels or the variables of a module. `expressions` gives the symbols of names as the user wrote them."""

    def __init__(self, symbols: Iterable[str], expressions: Mapping[str, str] | None = None) -> None:
        self._parsed = {symbol: parse(demangle(symbol)) for symbol in symbols}
        self._expressions = {text: symbol for text, symbol in (expressions or {}).items() if symbol in self._parsed}

    @functools.cached_property
    def titles(self) -> dict[str, str]:
        """The shortest C++ name that tells each symbol from the others."""
        uses = collections.Counter(name.qualified for name in self._parsed.values())
        titles = {key: name.qualified if uses[name.qualified] == 1 else str(name) for key, name in self._parsed.items()}
        titles |= {symbol: text.lstrip("&") for text, symbol in reversed(self._expressions.items())}
        uses = collections.Counter(titles.values())
        return {symbol: title if uses[title] == 1 else symbol for symbol, title in titles.items()}

    @functools.cached_property
    def _spellings(self) -> dict[str, set[str]]:
        found = collections.defaultdict(set)
        for symbol, name in self._parsed.items():
            found[_plain(name.qualified)].add(symbol)
            found[_plain(str(name))].add(symbol)
        found.update({_plain(text): {symbol} for text, symbol in self._expressions.items()})
        return {**found, **{title: {symbol} for symbol, title in self.titles.items()}}

    def matches(self, name: str) -> list[str]:
        """The symbols that `name` may mean: several, for an overloaded kernel."""
        if name in self._parsed:
            return [name]
        if not isinstance(name, str):
            return []
        return sorted(self._spellings.get(name) or self._spellings.get(_plain(name), set()))

    def listing(self, symbols: Iterable[str] | None = None) -> str:
        titles = [self.titles[symbol] for symbol in (self._parsed if symbols is None else symbols)]
        more = f" and {len(titles) - _MOST_LISTED} more" if len(titles) > _MOST_LISTED else ""
        return ", ".join(titles[:_MOST_LISTED]) + more or "none"
