"""NVRTC's results on disk, a file for each. Whatever goes wrong here only makes NVRTC run again."""

import base64
import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from hybrid.ptx.nvrtc.library import Output
from hybrid.runtime import atomic

VARIABLE = "HYBRID_CUDA_CACHE"
VERSION = 1
MAX_BYTES = 1 << 30

_OUR_FILE = re.compile(r"[0-9a-f]{64}\.nvrtc\.json")


def location() -> Path | None:
    """None if nothing is to be cached."""
    if named := os.environ.get(VARIABLE):
        return None if named.lower() == "off" else Path(os.path.expanduser(named))
    cache = os.environ.get("XDG_CACHE_HOME", "")
    folder = Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"))
    return folder / "hybrid" / "cuda" if folder.is_absolute() else None  # a user may have no home


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def read(key: str) -> Output | None:
    if not (folder := location()):
        return None
    path = folder / f"{key}.nvrtc.json"
    try:
        stored = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= MAX_BYTES else {}
        result = stored["result"]
        if stored["version"] != VERSION or stored["checksum"] != digest([key, result]):
            return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return Output(base64.b64decode(result["code"]), result["log"], result["symbols"])


def write(key: str, output: Output) -> None:
    if not (folder := location()):
        return
    result = {"code": base64.b64encode(output.code).decode(), "log": output.log, "symbols": output.symbols}
    with contextlib.suppress(OSError):
        with atomic.replacing(folder / f"{key}.nvrtc.json") as draft:
            draft.write_text(json.dumps({"version": VERSION, "checksum": digest([key, result]), "result": result}))
        _trim(folder)


def _trim(folder: Path) -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if _OUR_FILE.fullmatch(entry.name)]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            os.remove(path)
