"""Finds what a user means by a name, or says what is near it."""

import difflib
import re
from collections.abc import Iterable

MOST_COMPARED = 20_000  # difflib takes some microseconds for each

_QUOTED_OR_SPACE = re.compile(r"""('[^']*'|"[^"]*")|\s+""")


def _squeezed(name: str) -> str:
    return _QUOTED_OR_SPACE.sub(lambda found: found[1] or "", name)


class Names:
    """Spaces outside quotes do not matter: link(a, b) is link(a,b)."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._squeezed: dict[str, str | None] = {}
        for name in self._exact:
            key = _squeezed(name)
            self._squeezed[key] = None if key in self._squeezed else name

    def find(self, name: str) -> str | None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        return name if name in self._exact else self._squeezed.get(_squeezed(name))

    def get(self, name: str, kind: str, advice: str = "") -> str:
        found = self.find(name)
        if found is None:
            raise ValueError(unknown(name, kind, self._exact) + advice)
        return found


def unknown(name: str, kind: str, known: Iterable[str]) -> str:
    by_lower = {each.lower(): each for each, _ in zip(known, range(MOST_COMPARED), strict=False)}
    near = [repr(by_lower[each]) for each in difflib.get_close_matches(name.lower()[:200], by_lower)]
    return f"there is no {kind} {name!r}" + (f" (did you mean {' or '.join(near)}?)" if near else "")


def flat_names(keys: Iterable[str | tuple[str, ...]]) -> list[str]:
    return [name for key in keys for name in (key if isinstance(key, tuple) else (key,))]
