"""A source and all of the user's headers that it may include, read once.

NVRTC does not tell which files it read. So we read them, point each `#include` at our copy, and show NVRTC only the
folders of CUDA's own headers. What it compiles is then just what the cache's key covers.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hybrid.ptx import source as sources
from hybrid.ptx.nvrtc.standard_headers import STANDARD_HEADERS

MAX_FILES = 20_000

_GAP = r"(?:[ \t\f\v\xa0]|\\\n|/\*(?s:.*?)(?:\*/|\Z))*+"
_HASH = rf"(?:\#|%:){_GAP}"
_TOKEN = re.compile(
    rf"""//(?:\\\n|[^\n])*+ | /\*(?s:.*?)(?:\*/|\Z)                              # comments and literals are passed over
    | \b(?:u8|[uUL])?R"(?P<tag>[^\s()\\]{{0,16}})\((?s:.*?)(?:\)(?P=tag)"|\Z)
    | "(?:\\[\s\S]|[^"\\\n])*+"? | '(?:\\.\w*|[^'\\\n])' | \xa0
    | (?P<head>{_HASH}include\b{_GAP} | \b__has_include{_GAP}\({_GAP}) (?P<target>"[^"\n]+"|<[^>\n]+>)?
    | (?P<unknowable>{_HASH}(?:include_next|import|embed)\b | \b__(?:DATE__|TIME__|TIMESTAMP__|has_include_next)\b)""",
    re.VERBOSE,
)
# A folder with one of these holds CUDA's own headers, which include each other in ways that only NVRTC can follow.
_LIBRARY_MARKS = ("cuda_runtime.h", "cuda/std/version", "cub/version.cuh", "thrust/version.h")


class Sources:
    """`files` is what NVRTC compiles, the main file first, and `texts` the same as the user wrote it.

    `complete` is false if the result may depend on something more, as with `#include SOME_MACRO`.
    """

    def __init__(
        self,
        text: str,
        path: Path | None,
        headers: Mapping[str, str],
        include_dirs: Sequence[Path],
        cuda_dirs: Sequence[Path],
        included_first: Sequence[str],
    ) -> None:
        self.name = str(path or "<cuda>")
        self.complete, self.uses_libraries = True, False
        self._headers, self._include_dirs = headers, include_dirs
        own_libraries = [each for each in include_dirs if any((each / mark).is_file() for mark in _LIBRARY_MARKS)]
        self._libraries = [*own_libraries, *cuda_dirs]
        self._size, beside = 0, path.parent if path else Path()
        self.texts: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self._waiting: list[tuple[str, Path]] = []

        self._add(self.name, text, beside)
        for name, header in headers.items():
            self._add(name, sources.decode(header), beside)
        self.included_first = [self._resolve(f'"{name}"', beside)[1:-1] for name in included_first]
        for name, folder in self._waiting:  # grows on the way
            self.files[name] = self._redirected(self.texts[name], folder)
        self.files |= {name: text for name, text in STANDARD_HEADERS.items() if name not in self.files}

    @property
    def search_dirs(self) -> list[Path]:
        """Where NVRTC may look for what is not in `files`."""
        return self._libraries if self.complete else list(dict.fromkeys([*self._include_dirs, *self._libraries]))

    def library_state(self) -> list[tuple[str, int, int]]:
        """Stands for the contents of CUDA's headers, which are too many to read each time."""
        state = []
        tops = [top for top in self._libraries if not any(other in top.parents for other in self._libraries)]
        for top in tops if self.uses_libraries else ():
            for folder, _, names in os.walk(top, followlinks=True):
                for path in filter(os.path.exists, (f"{folder}/{name}" for name in names)):
                    state.append((path, (status := os.stat(path)).st_size, status.st_mtime_ns))
        return sorted(state)

    def _add(self, name: str, text: str, folder: Path) -> None:
        self._size += len(text)
        if len(self.texts) >= MAX_FILES or self._size > sources.MAX_BYTES:
            limit = f"{MAX_FILES:,} files and {sources.MAX_BYTES >> 20} MiB"
            raise ValueError(f"{self.name} and its headers exceed the limit of {limit}")
        if (at := text.find("\0")) >= 0:  # NVRTC would stop reading here
            line = text.count("\n", 0, at) + 1
            raise ValueError(f"{name}:{line}: a NUL byte; this is not CUDA C++")
        self.texts[name] = text
        self._waiting.append((name, folder))

    def _redirected(self, text: str, folder: Path) -> str:
        def redirect(token: re.Match[str]) -> str:
            if token[0] == "\xa0":  # code pasted from a web page has no-break spaces
                return " "
            if token["target"]:
                return token["head"].replace("\xa0", " ") + self._resolve(token["target"], folder)
            self.complete &= not (token["head"] or token["unknowable"])
            return token[0]

        return _TOKEN.sub(redirect, text)

    def _resolve(self, target: str, beside: Path) -> str:
        name = target[1:-1]
        if name in self._headers:
            return f'"{name}"'
        folders = [*([beside] if target[0] == '"' or os.path.isabs(name) else []), *self._include_dirs]
        for folder in folders:
            if os.path.isfile(path := folder / name.replace("\\", "/")):
                if folder in self._libraries and folder is not beside:
                    break
                real = str(path.resolve())  # one name for each file, which `#pragma once` needs
                if real not in self.texts:
                    self._add(real, sources.decode(sources.read_file(path)), path.parent)
                return f"<{real}>" if '"' in real else f'"{real}"'
        self.uses_libraries = True
        return f"<{name}>"
