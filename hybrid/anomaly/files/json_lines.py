"""A JSON object on each line, as records.

Arrow's reader wants one type for each key, and rewrites times. Python's keeps each value as it was written.
"""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid.anomaly.files.limits import check_width, is_too_sparse
from hybrid.anomaly.files.records import Records, Reject, chained_rows

_LINES_AT_ONCE = 4096
_START = re.compile(rb'\s*(?:(?:```|#|//)[^\r\n]*+\s+)*+\{\s*(?:\}|"(?:[^"\\\r\n]|\\.)*"\s*:)')
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Number(str):
    """As it was written."""


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number)


def is_json_lines(text: bytes) -> bool:
    return _START.match(text) is not None


def read_objects(text: bytes, keys: dict[str, int], reject: Reject, first_line: int = 1) -> tuple[Records, list[int]]:
    """`keys` has each key's column, and gains the new ones. Nested keys are joined by dots.

    Also returns the lines that are comments.
    """
    parts, lines, cells = [], [], 0
    comments: list[int] = []
    objects = _objects(text, reject, first_line, comments)
    while block := list(itertools.islice(objects, _LINES_AT_ONCE)):
        for line, found in block:
            if not found.keys() <= keys.keys():
                for key in found:
                    keys.setdefault(key, len(keys))
                check_width(len(keys))
            lines.append(line)
            cells += len(found)
        if is_too_sparse(len(lines) * len(keys) - cells, len(lines)):
            raise ValueError(f"most lines have few of its {len(keys):,} keys; write a long table, and give --series")
        parts.append(pa.array([[found.get(key, "") for key in keys] for _, found in block], pa.list_(pa.string())))
    return Records(chained_rows(parts), np.array(lines, np.int32)), comments


def _objects(text: bytes, reject: Reject, first_line: int, comments: list[int]) -> Iterator[tuple[int, dict[str, str]]]:
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text), "utf-8"), first_line):
        if line.isspace() or line.startswith("```"):
            continue
        if line.lstrip().startswith(("#", "//")):
            comments.append(number)
            continue
        try:
            found = _DECODER.decode(line)
            flat = _flat(found, "") if isinstance(found, dict) else None
        except (ValueError, RecursionError):
            flat = None
        if flat is None:
            reject(f"line {number} is not one whole JSON object; JSON lines have one on each line")
        elif "\\u" in line:  # half of a pair is no text
            yield number, {_SURROGATE.sub("\ufffd", key): _SURROGATE.sub("\ufffd", cell) for key, cell in flat.items()}
        else:
            yield number, flat


def _flat(found: dict[str, Any], prefix: str) -> dict[str, str]:
    flat = {}
    for key, value in found.items():
        if isinstance(value, str):
            flat[prefix + key] = value
        elif isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = "" if value is None else _as_json(value)
    return flat


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
