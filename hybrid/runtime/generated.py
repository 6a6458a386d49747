"""Runs Python source that was written for one signature, so that tracebacks and debuggers can show it."""

import linecache
import zlib
from typing import Any


def execute(source: str, what: str, scope: dict[str, Any]) -> dict[str, Any]:
    """Returns `scope`, with what the source defines."""
    name = f"<hybrid: {what} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope
