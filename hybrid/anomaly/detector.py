"""Online anomaly detection on many series: values and timestamps in, scores out."""

import contextlib
import copy
import dataclasses
import json
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch

from hybrid.anomaly import scoring
from hybrid.anomaly.presets import PRESETS, Member, Preset
from hybrid.htm import capacity, checkpoint
from hybrid.htm.arrays import as_numbers, as_seconds, is_nested, pad_series
from hybrid.htm.inputs import Device, device_of
from hybrid.htm.modules import HTM

_KIND = "AnomalyDetector"
_VERSION = 1
# Model steps in one piece of a call. Each takes about 2 KB while it is encoded.
_GPU_PIECE = 1 << 19
_CPU_PIECE = 1 << 15
_MOST_COPIED = 256 << 20  # bytes of models; a copy of more would slow a short call, and halve the series that fit


@dataclasses.dataclass(frozen=True)
class Detections:
    """Each [series, rows]. The scores are float32 from 0 to 1, and NaN where missing or past a series' length."""

    score: torch.Tensor
    raw: torch.Tensor  # the share of active columns that were not predicted
    missing: torch.Tensor
    htm_score: torch.Tensor  # the score without the range rule


def _as_names(names: str | Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    distinct = set()
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"names must be strings, not {name!r}")
        if name in distinct:
            raise ValueError(f"the series {name!r} is named twice")
        distinct.add(name)
    return listed


def _is_shared(setting: Any, dims: int) -> bool:
    """Whether this is one number (dims 0) or one pair (dims 1) for all series."""
    if isinstance(setting, Mapping):
        return False
    if not isinstance(setting, Iterable) or getattr(setting, "ndim", 1) == 0:
        return True
    return dims == 1 and all(item is not None and _is_shared(item, 0) for item in setting)


def _for_each(names: list[str], label: str, setting: Any, dims: int, default: Any) -> list[Any]:
    if _is_shared(setting, dims):
        return [setting] * len(names)
    if isinstance(setting, Mapping):
        if unknown := setting.keys() - set(names):
            raise ValueError(f"{label} names the unknown series {unknown.pop()!r}")
        return [setting.get(name, default) for name in names]
    if len(setting := list(setting)) != len(names):
        raise ValueError(f"{label} has {len(setting)} entries for {len(names)} series")
    return setting


def _check_range(value_range: Any) -> list[float] | None:
    if value_range is None:
        return None
    pair = as_numbers(value_range, "value_range")
    if pair.shape != (2,) or not pair.isfinite().all() or pair[0] > pair[1]:
        raise ValueError(f"value_range must be a finite (low, high) with low <= high, not {value_range!r}")
    return pair.tolist()


def _check_probation(probation: Any) -> int:
    rows = probation.item() if isinstance(probation, torch.Tensor | np.ndarray) else probation
    if not isinstance(rows, numbers.Integral) or not 0 <= int(rows) < 1 << 62:
        raise ValueError(f"probation must be a whole number of rows, 0 or more, not {probation!r}")
    return int(rows)


class AnomalyDetector:
    """Learns each named series as it arrives, and scores each row from the rows before it.

    `value_range`, a known (low, high), sets the encoder's resolution; without it the first rows do. `probation` is
    the number of rows that the models learn from before they raise alarms. Either is one for all series, a list, or
    a dict by name. `device` is the GPU by default, if there is one.
    """

    preset: Preset
    seed: int
    notes: dict[str, Any]  # the user's own, saved as JSON
    _names: list[str]
    _value_range: list[float] | None  # for series added later, as is _probation
    _probation: int
    _model: HTM  # a stream for each member of each series
    _state: scoring.State

    def __init__(
        self,
        names: str | Iterable[str],
        *,
        preset: str | Preset = "default",
        value_range: Any = None,
        probation: Any = 750,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        if not isinstance(preset, Preset) and preset not in PRESETS:
            raise ValueError(f"preset must be {' or '.join(map(repr, PRESETS))}, not {preset!r}")
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 32:
            raise ValueError(f"seed must be an integer from 0 to 2^32 - 1, not {seed!r}")
        self.preset = preset if isinstance(preset, Preset) else PRESETS[preset]
        self.seed = int(seed)
        self.notes = {}
        self._value_range = _check_range(value_range) if _is_shared(value_range, 1) else None
        self._probation = _check_probation(probation) if _is_shared(probation, 0) else 750
        self._names = _as_names(names)
        self._model, self._state = self._start(self._names, value_range, probation, _choose_device(device))

    def _start(
        self, names: list[str], value_range: Any, probation: Any, device: torch.device
    ) -> tuple[HTM, scoring.State]:
        ranges = [_check_range(pair) for pair in _for_each(names, "value_range", value_range, 1, self._value_range)]
        rows = [_check_probation(count) for count in _for_each(names, "probation", probation, 0, self._probation)]
        seeds = scoring.member_seeds(self.preset, self.seed) * len(names)
        model = HTM(self.preset.config, streams=len(seeds), seed=seeds, device=device)
        return model, scoring.new_state(self.preset, ranges, rows, device)

    def __repr__(self) -> str:
        return f"AnomalyDetector({len(self._names)} series, {len(self.preset.members)} models each, on {self.device})"

    @property
    def names(self) -> list[str]:
        """The series, in the order of `update`'s first dimension."""
        return list(self._names)

    @property
    def device(self) -> torch.device:
        return self._state["rows_seen"].device

    @property
    def rows_seen(self) -> dict[str, int]:
        """Rows given so far, missing ones included."""
        return dict(zip(self._names, self._state["rows_seen"].tolist(), strict=True))

    @property
    def evictions(self) -> dict[str, int]:
        """Segments forgotten to make room for new ones."""
        return self._by_name(self._model.evictions)

    @property
    def drops(self) -> dict[str, int]:
        """New segments that found no room."""
        return self._by_name(self._model.drops)

    def _by_name(self, counts: torch.Tensor) -> dict[str, int]:
        return dict(zip(self._names, counts.view(-1, len(self.preset.members)).sum(1).tolist(), strict=True))

    def add(self, names: str | Iterable[str], *, value_range: Any = None, probation: Any = None) -> None:
        """Appends new series. Settings left out are those that the detector was given for all series."""
        names = _as_names(names)
        if present := set(names) & set(self._names):
            raise ValueError(f"the detector already has the series {min(present)!r}")
        value_range = self._value_range if value_range is None else value_range
        model, state = self._start(names, value_range, self._probation if probation is None else probation, self.device)
        state = {key: torch.cat([self._state[key], added]) for key, added in state.items()}
        model = HTM.concat([self._model, model]) if self._names else model
        self._model, self._state, self._names = model, state, self._names + names

    def remove(self, names: str | Iterable[str]) -> None:
        """Forgets these series. The others keep their order and their state."""
        removed = set(_as_names(names))
        if unknown := removed - set(self._names):
            raise ValueError(f"the detector has no series {min(unknown)!r}")
        rest = self._select([name for name in self._names if name not in removed], self.device)
        self._model, self._state, self._names = rest._model, rest._state, rest._names

    def _select(self, names: list[str], device: torch.device) -> Self:
        """A detector with these series in this order, on `device`, without the notes. It may share our memory."""
        model, state, members = self._model, self._state, len(self.preset.members)
        if names != self._names:
            place = {name: index for index, name in enumerate(self._names)}
            kept = [place[name] for name in names]
            model = model.select([index * members + member for index in kept for member in range(members)])
            state = {key: tensor[kept] for key, tensor in state.items()}
        if device != self.device:
            capacity.check_fits(HTM.spec_of(model.config), model.streams, device)
            model = HTM._from_state(model.config, model.state.to(device))
        return self._holding(names, model, {key: tensor.to(device) for key, tensor in state.items()})

    @classmethod
    def _concat(cls, parts: list[Self]) -> Self:
        """Joins detectors that `_select` took from one."""
        state = {key: torch.cat([part._state[key] for part in parts]) for key in parts[0]._state}
        names = [name for part in parts for name in part._names]
        return parts[0]._holding(names, HTM.concat(part._model for part in parts), state)

    def _holding(self, names: list[str], model: HTM, state: scoring.State) -> Self:
        other = copy.copy(self)
        other._names, other._model, other._state, other.notes = list(names), model, state, {}
        return other

    def update(self, values: Any, timestamps: Any = None, lengths: Any = None) -> Detections:
        """Scores and learns the next rows, in the order given.

        values: [series, rows], or a list of series of any lengths. NaN and infinities are skipped and marked.
        timestamps: [series, rows] or [rows], as seconds since 1970, datetime64 or datetimes; NaN where unknown.
        lengths: [series], how many of the rows each series has.
        """
        values, seconds, lengths = _read_rows(len(self._names), values, timestamps, lengths)
        with self._undone_on_error(values.shape[1]):
            return self._update(values, seconds, lengths)

    def _piece_rows(self) -> int:
        return max(1, (_CPU_PIECE if self.device.type == "cpu" else _GPU_PIECE) // max(1, self._model.streams))

    @contextlib.contextmanager
    def _undone_on_error(self, rows: int) -> Iterator[None]:
        """Scoring allocates after the models have learned. Small models are put back if that fails.

        For large ones, the memory that scoring needs is tried first, so that a lack of it shows before they learn.
        """
        state, models = self._state, self._model.state
        copied = models.clone() if models.nbytes <= _MOST_COPIED else None
        if copied is None:
            models.new_empty(scoring.scratch_bytes(self.preset, len(self._names), min(rows, self._piece_rows())))
        try:
            yield
        except BaseException as error:
            if copied is None:
                error.add_note("The detector may have learned some of these rows. Load it from its last save.")
            else:
                models.copy_(copied)
                self._state = state
            raise

    def _update(self, values: torch.Tensor, seconds: torch.Tensor, lengths: torch.Tensor) -> Detections:
        device, (series, rows) = self.device, values.shape
        lengths = lengths.to(device)[:, None]
        scores = torch.empty((3, series, rows), dtype=torch.float32, device=device)
        missing = torch.empty((series, rows), dtype=torch.bool, device=device)
        step = self._piece_rows()
        for start in range(0, rows if series else 0, step):
            piece = slice(start, start + step)
            given = torch.arange(start, min(rows, start + step), device=device) < lengths
            numbers = values[:, piece].to(device)
            present = given & numbers.isfinite()
            missing[:, piece] = given & ~present
            # Move the rows that are present to the front, and their scores back.
            order = present.byte().argsort(dim=1, descending=True, stable=True)
            found = self._advance(
                numbers.gather(1, order), seconds[:, piece].to(device).gather(1, order), present.sum(1)
            )
            self._state["rows_seen"] = self._state["rows_seen"] + given.sum(1)
            unpacked = torch.empty_like(found).scatter_(2, order.expand_as(found), found)
            scores[:, :, piece] = unpacked.masked_fill(~present, math.nan)
        return Detections(scores[0], scores[1], missing, scores[2])

    def _advance(self, values: torch.Tensor, seconds: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        piece = scoring.Piece(self.preset, self._state, values, counts)
        lengths = counts.repeat_interleave(len(self.preset.members))
        found = piece.score(self._model(piece.encode(self.seed, seconds), lengths=lengths, validate=False).anomaly)
        self._state = piece.state
        return found

    def save(self, path: str | os.PathLike) -> None:
        """Writes everything to one safetensors file, atomically."""
        try:
            json.dumps(self.notes)
        except (TypeError, ValueError) as error:
            raise TypeError(f"notes must hold only what JSON can: {error}") from None
        preset = dataclasses.asdict(self.preset)
        del preset["config"]  # saved with the model
        settings = {
            "version": _VERSION,
            "names": self._names,
            "preset": preset,
            "seed": self.seed,
            "value_range": self._value_range,
            "probation": self._probation,
            "notes": self.notes,
        }
        checkpoint.write(path, _KIND, self._model, self._state, settings)

    @classmethod
    def load(cls, path: str | os.PathLike, device: Device = None) -> Self:
        """Resumes a saved detector on any device, with the bits that it would have given."""
        device = _choose_device(device)
        model, state, settings = checkpoint.read(path, _KIND, device)
        self = cls.__new__(cls)
        try:
            if settings["version"] != _VERSION:
                raise ValueError(f"it has format version {settings['version']}, and this package reads {_VERSION}")
            members = tuple(Member(**member) for member in settings["preset"].pop("members"))
            self.preset = Preset(members=members, config=model.config, **settings["preset"])
            self._names, self.seed, self.notes = _as_names(settings["names"]), int(settings["seed"]), settings["notes"]
            self._value_range = _check_range(settings["value_range"])
            self._probation = _check_probation(settings["probation"])
            if model.streams != len(self._names) * len(members):
                raise ValueError(f"it has {model.streams} models for {len(self._names)} series")
            scoring.check_state(self.preset, state, len(self._names))
        except (KeyError, TypeError, ValueError) as error:
            raise checkpoint.CheckpointError(f"cannot load {path}: {error}") from None
        self._model, self._state = model, state
        return self


def _choose_device(device: Device) -> torch.device:
    return device_of("cuda" if device is None and torch.cuda.is_available() else device)


def _read_rows(
    series: int, values: Any, timestamps: Any, lengths: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`update`'s arguments as tensors, still on the devices they came on."""
    if is_nested(values):
        sizes = [len(row) for row in values]
        values = pad_series([as_numbers(row) for row in values])
    else:
        values = as_numbers(values)
        sizes = list(values.shape[1:2]) * series
    if values.ndim != 2 or len(values) != series:
        raise ValueError(f"values must be [{series} series, rows], not {list(values.shape)}")

    if timestamps is None:
        seconds = values.new_full((1, 1), math.nan).expand_as(values)
    elif is_nested(timestamps):
        if len(timestamps) == series and any(len(row) < size for row, size in zip(timestamps, sizes, strict=True)):
            raise ValueError("timestamps must be as long as the values of their series")
        seconds = pad_series([as_seconds(row) for row in timestamps])
    else:
        seconds = as_seconds(timestamps)
    if seconds.shape not in (values.shape, values.shape[1:], (1, values.shape[1])):
        raise ValueError(f"timestamps must be {list(values.shape)} or [{values.shape[1]}], not {list(seconds.shape)}")

    counts = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    if lengths is not None:
        lengths = as_numbers(lengths, "lengths").cpu()
        if lengths.shape != (series,) or not ((lengths >= 0) & (lengths <= counts) & (lengths % 1 == 0)).all():
            raise ValueError(f"lengths must be {series} whole numbers, each from 0 to its series' number of rows")
        counts = lengths.long()
    return values, seconds.expand_as(values), counts
