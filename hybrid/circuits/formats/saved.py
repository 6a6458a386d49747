"""Hybrid's own circuit file: safetensors, with a version and a checksum. docs/circuit-files.md gives the format."""

import decimal
import hashlib
import json
import math
import os
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hybrid.circuits.formats.saved_checks import checked_products
from hybrid.circuits.formats.signed_weights import SignedWeights
from hybrid.circuits.layout import Layout, arrange, values_of
from hybrid.circuits.text import CircuitError, text_of
from hybrid.runtime import atomic
from hybrid.weights.arguments import MAX_COUNT
from hybrid.weights.table import WeightTable

FORMAT, VERSION = "hybrid.circuit", "1"

Arrays = dict[str, np.ndarray]


class Saved(NamedTuple):
    """What `write` was given, on the CPU."""

    layout: Layout
    weights: WeightTable | None
    names: list[str] | None
    root_names: list[str] | None
    extra: Any
    multiplier: Decimal | None


def write(
    path: str | os.PathLike[str],
    layout: Layout,
    weights: WeightTable | None = None,
    names: list[str] | None = None,
    root_names: list[str] | None = None,
    extra: Any = None,
    multiplier: Decimal | None = None,
) -> None:
    """`extra` is whatever JSON can hold. If this fails, an earlier file at `path` is left as it was."""
    from safetensors.numpy import save

    check_target(Path(path))
    description = {
        "num_vars": layout.num_vars,
        "num_roots": layout.num_roots,
        "names": names,
        "root_names": root_names,
        "multiplier": None if multiplier is None else str(multiplier),
        "extra": extra,
    }
    arrays = _program_arrays(layout) | _weight_arrays(weights)
    try:
        _names(description)
        _weights(arrays, layout.num_vars)
        arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot save to {path}: {error}") from None
    arrays["sha256"] = _checksum(arrays)
    with atomic.replacing(Path(path)) as draft:
        draft.write_bytes(save(arrays, {FORMAT: VERSION}))  # one entry, since several come out in a random order


def check_target(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")


def _program_arrays(layout: Layout) -> Arrays:
    values = values_of(layout)
    widths = np.bincount(values.owners - values.owners[0])
    arrays = {"level_sizes": np.bincount(values.levels)[1:], "widths": widths, "factors": values.pairs}
    if layout.columns is not None:
        arrays["columns"] = layout.columns.cpu().numpy()
    return {name: np.ascontiguousarray(array, np.int32) for name, array in arrays.items()}


def _weight_arrays(weights: WeightTable | None) -> Arrays:
    if weights is None:
        return {}
    if not isinstance(weights, WeightTable):
        raise TypeError(f"weights must be a WeightTable or None, not {type(weights).__name__}")
    if isinstance(weights, SignedWeights):
        return {"signed_weights": torch.stack([weights.true, weights.false]).detach().cpu().double().numpy()}
    return {"log_weights": torch.stack([weights.log_true, weights.log_false]).detach().cpu().double().numpy()}


def _checksum(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays.keys() - {"sha256"}):
        digest.update(json.dumps([name, arrays[name].dtype.name, arrays[name].shape]).encode())
        digest.update(arrays[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def is_saved(start: bytes) -> bool:
    """Whether a file that begins so is safetensors: a small length of eight bytes, and then JSON."""
    return start[4:9] == b"\0\0\0\0{"


def contents(path: Path) -> bytes:
    """The bytes of a saved circuit, or the text of any other file. It is opened once, since it may be a pipe."""
    with path.open("rb") as file:
        return file.read() if is_saved(file.peek(9)) else text_of(file, path)


def read(path: str | os.PathLike[str]) -> Saved:
    """Everything is checked but `extra`, which only the checksum covers."""
    return parse(contents(Path(path)), Path(path))


def parse(data: bytes, path: Path) -> Saved:
    try:
        return _circuit(_arrays(data))
    except KeyError as error:
        raise CircuitError(f"{path}: it lacks {error}") from None
    except (ValueError, RecursionError) as error:
        raise CircuitError(f"{path}: {error}") from None


def _arrays(data: bytes) -> Arrays:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    if not is_saved(data):
        raise ValueError("it is not a saved circuit")
    try:
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__")
    except ValueError:
        raise ValueError("it is damaged or cut short: its header is not JSON") from None
    if not isinstance(metadata, dict) or FORMAT not in metadata:
        raise ValueError("it is a safetensors file, but not a saved circuit")
    if metadata[FORMAT] != VERSION:
        raise ValueError(f"it has format version {metadata[FORMAT]!r:.20}, and this hybrid reads only {VERSION}")
    try:
        arrays = load(data)
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None
    if not np.array_equal(arrays["sha256"], _checksum(arrays)):
        raise ValueError("it is damaged: its checksum does not match")
    return arrays


def _circuit(arrays: Arrays) -> Saved:
    description = json.loads(arrays["description"].tobytes())
    if not isinstance(description, dict):
        raise ValueError("its description is not a JSON object")
    num_vars, num_roots = _count(description, "num_vars", 0), description["num_roots"]
    roots = 1 if num_roots is None else _count(description, "num_roots", 1)
    columns = _integers(arrays, "columns") if "columns" in arrays else None
    if columns is not None and (num_roots is not None or (np.diff(columns, prepend=-1, append=num_vars) < 1).any()):
        raise ValueError("its columns must rise, stay below num_vars, and belong to a circuit of one root")
    names, weights, multiplier = _names(description), _weights(arrays, num_vars), _multiplier(description["multiplier"])
    program = _integers(arrays, "level_sizes"), _integers(arrays, "widths"), _integers(arrays, "factors", 2)
    values = checked_products(*program, num_vars if columns is None else len(columns), roots)
    layout = arrange(values, num_vars, None if columns is None else torch.from_numpy(columns), num_roots)
    return Saved(layout, weights, *names, description["extra"], multiplier)


def _count(description: dict[str, Any], name: str, least: int) -> int:
    if type(value := description[name]) is not int or not least <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be an integer from {least} to {MAX_COUNT}")
    return value


def _integers(arrays: Arrays, name: str, *row: int) -> np.ndarray:
    array = arrays[name]
    if array.dtype != np.int32 or not array.ndim or array.shape[1:] != row:
        raise ValueError(f"{name} cannot be {array.dtype} {list(array.shape)}")
    return array.astype(np.int64)


def _names(description: dict[str, Any]) -> tuple[list[str] | None, list[str] | None]:
    for key, count in (("names", description["num_vars"]), ("root_names", description["num_roots"] or 1)):
        names = description[key]
        is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        if names is not None and not (is_text and len(names) == count):
            raise ValueError(f"{key} must be None or a list of {count} strings")
    return description["names"], description["root_names"]


def _weights(arrays: Arrays, num_vars: int) -> WeightTable | None:
    signed = "signed_weights" in arrays
    if (array := arrays.get("signed_weights" if signed else "log_weights")) is None:
        return None
    if array.dtype != np.float64 or array.shape != (2, num_vars):
        raise ValueError(f"the weights must be one float row of {num_vars} variables, not {list(array.shape[1:])}")
    if not ((np.abs(array) if signed else array) < math.inf).all():
        raise ValueError("a weight is NaN or infinite")
    return (SignedWeights if signed else WeightTable)(*(torch.from_numpy(row.copy()) for row in array))


def _multiplier(text: Any) -> Decimal | None:
    if text is None:
        return None
    multiplier = Decimal(text if isinstance(text, str) else "NaN", decimal.Context(traps=[]))
    if not multiplier.is_finite() or not multiplier:
        raise ValueError("its multiplier must be a finite number other than 0, as text")
    return multiplier
