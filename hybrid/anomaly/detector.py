"""Online anomaly detection on many series: values and timestamps in, scores out."""

import contextlib
import copy
import json
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch

from hybrid.anomaly.arguments import as_names, check_probation, check_range, for_each, is_shared, read_rows
from hybrid.anomaly.interface import Method, Rows, State
from hybrid.anomaly.novelty import method as novelty
from hybrid.anomaly.presets import PRESETS, Member, Preset
from hybrid.anomaly.results import Detections
from hybrid.anomaly.surprise import SurpriseMethod
from hybrid.htm import capacity, checkpoint
from hybrid.htm.inputs import Device, device_of
from hybrid.htm.modules import Model
from hybrid.runtime.module_parts import writable

_KIND = "AnomalyDetector"
# Model steps in one piece of a call. Each takes up to 2 KB while it is encoded.
_GPU_PIECE = 1 << 19
_CPU_PIECE = 1 << 15
_MOST_COPIED = 256 << 20  # bytes; a copy of more would slow a short call, and halve the series that fit


class _ByPreset(int):
    """Reads as the released default, and stands for the preset's own."""


_PRESETS_PROBATION = _ByPreset(SurpriseMethod.probation)


def _preset_of(preset: str | Preset) -> str | Preset:
    if isinstance(preset, Preset) or preset == novelty.NAME:
        return preset
    if preset not in PRESETS:
        raise ValueError(f"preset must be {' or '.join(map(repr, [novelty.NAME, *PRESETS]))}, not {preset!r}")
    return PRESETS[preset]


def method_of(preset: str | Preset) -> Method:
    chosen = _preset_of(preset)
    return SurpriseMethod(chosen) if isinstance(chosen, Preset) else novelty.NoveltyMethod()


class AnomalyDetector:
    """Learns each named series as it arrives, and scores each row from the rows before it.

    `value_range`, a known (low, high), sets the encoder's resolution; without it the first rows do. `probation` is
    the number of rows that the models learn from before they raise alarms: by default 750, and 64 with the preset
    "novelty". Either is one for all series, a list, or a dict by name.
    `device` is the GPU by default, if there is one.
    """

    preset: str | Preset  # the name "novelty", or the settings of another
    seed: int
    notes: dict[str, Any]  # the user's own, saved as JSON
    _names: list[str]
    _value_range: list[float] | None  # for series added later, as is _probation
    _probation: int
    _model: Model  # a stream for each member of each series
    _state: State

    def __init__(
        self,
        names: str | Iterable[str],
        *,
        preset: str | Preset = "default",
        value_range: Any = None,
        probation: Any = _PRESETS_PROBATION,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        self.preset = _preset_of(preset)
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 32:
            raise ValueError(f"seed must be an integer from 0 to 2^32 - 1, not {seed!r}")
        probation = self._method.probation if probation is _PRESETS_PROBATION else probation
        self.seed = int(seed)
        self.notes = {}
        self._value_range = check_range(value_range) if is_shared(value_range, 1) else None
        self._probation = check_probation(probation) if is_shared(probation, 0) else self._method.probation
        self._names = as_names(names)
        self._model, self._state = self._start(self._names, value_range, probation, _choose_device(device))

    def _start(self, names: list[str], value_range: Any, probation: Any, device: torch.device) -> tuple[Model, State]:
        ranges = [check_range(pair) for pair in for_each(names, "value_range", value_range, 1, self._value_range)]
        rows = [check_probation(count) for count in for_each(names, "probation", probation, 0, self._probation)]
        return self._method.new_model(len(names), self.seed, device), self._method.new_state(ranges, rows, device)

    @property
    def _method(self) -> Method:
        return method_of(self.preset)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._state.update(_writable(self._state))  # in place, since a shallow copy shares it, as it does the model

    def __repr__(self) -> str:
        return f"AnomalyDetector({len(self._names)} series, {self._method.models} models each, on {self.device})"

    @property
    def names(self) -> list[str]:
        """The series, in the order of `update`'s first dimension."""
        return list(self._names)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def rows_seen(self) -> dict[str, int]:
        """Rows given so far, missing ones included."""
        return dict(zip(self._names, self._method.rows_seen(self._state).tolist(), strict=True))

    @property
    def measures_intervals(self) -> bool:
        """Whether the time between rows counts, so that times are best given in UTC."""
        return self._method.measures_intervals

    @property
    def bytes_a_series(self) -> int:
        """The memory that each series takes: its models, their workspace, and the rest of its state."""
        models = self._method.models * self._model.memory_bytes(self._model.config)
        return models + sum(tensor.itemsize * tensor.shape[1:].numel() for tensor in self._state.values())

    @property
    def evictions(self) -> dict[str, int]:
        """Segments forgotten to make room for new ones."""
        return self._by_name(self._model.evictions)

    @property
    def drops(self) -> dict[str, int]:
        """New segments that found no room."""
        return self._by_name(self._model.drops)

    def _by_name(self, counts: torch.Tensor) -> dict[str, int]:
        return dict(zip(self._names, counts.view(-1, self._method.models).sum(1).tolist(), strict=True))

    def add(self, names: str | Iterable[str], *, value_range: Any = None, probation: Any = None) -> None:
        """Appends new series. Settings left out are those that the detector was given for all series."""
        names = as_names(names)
        if present := set(names) & set(self._names):
            raise ValueError(f"the detector already has the series {min(present)!r}")
        value_range = self._value_range if value_range is None else value_range
        model, state = self._start(names, value_range, self._probation if probation is None else probation, self.device)
        state = {key: torch.cat([self._state[key], added]) for key, added in state.items()}
        model = model.concat([self._model, model]) if self._names else model
        self._model, self._state, self._names = model, _writable(state), self._names + names

    def remove(self, names: str | Iterable[str]) -> None:
        """Forgets these series. The others keep their order and their state."""
        if gone := set(self._known(names)):
            rest = self.select([name for name in self._names if name not in gone])
            self._model, self._state, self._names = rest._model, rest._state, rest._names

    def _known(self, names: str | Iterable[str]) -> list[str]:
        listed = as_names(names)
        if unknown := set(listed) - set(self._names):
            raise ValueError(f"the detector has no series {min(unknown)!r}")
        return listed

    def select(self, names: str | Iterable[str], device: Device = None) -> Self:
        """A new detector with copies of these series, in this order, on `device` or on ours. It has no notes."""
        names, target = self._known(names), self.device if device is None else device_of(device)
        model, state, models = self._model, self._state, self._method.models
        if names != self._names or target == self.device:
            place = {name: index for index, name in enumerate(self._names)}
            kept = [place[name] for name in names]
            model = model.select([index * models + member for index in kept for member in range(models)])
            state = {key: tensor[kept] for key, tensor in state.items()}
        if target != self.device:
            capacity.check_fits(model.spec_of(model.config), model.streams, target)
            model = model._from_state(model.config, model.state.to(target))
        return self._holding(names, model, {key: tensor.to(target) for key, tensor in state.items()})

    @classmethod
    def concat(cls, detectors: Iterable[Self]) -> Self:
        """A new detector with copies of all their series. They must have one preset, seed and device."""
        parts = list(detectors)
        if len({(part.preset, part.seed) for part in parts}) != 1:
            raise ValueError("concat needs at least one detector, and all with the same preset and seed")
        names = as_names(name for part in parts for name in part._names)
        model = parts[0]._model.concat(part._model for part in parts)
        state = {key: torch.cat([part._state[key] for part in parts]) for key in parts[0]._state}
        return parts[0]._holding(names, model, state)

    def _holding(self, names: list[str], model: Model, state: State) -> Self:
        other = copy.copy(self)
        other._names, other._model, other._state, other.notes = names, model, _writable(state), {}
        return other

    def update(self, values: Any, timestamps: Any = None, lengths: Any = None) -> Detections:
        """Scores and learns the next rows, in the order given.

        values: [series, rows], or a list of series of any lengths. NaN and infinities are skipped and marked.
        timestamps: [series, rows] or [rows], as seconds since 1970, datetime64 or datetimes; NaN where unknown.
        lengths: [series], how many of the rows each series has.
        """
        values, seconds, lengths = read_rows(len(self._names), values, timestamps, lengths)
        method, device, (series, rows) = self._method, self.device, values.shape
        step = max(1, (_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // max(1, self._model.streams))

        def advance(start: int) -> Detections:
            counts = None if lengths is None else (lengths - start).clamp(0, step).to(device)
            given = (values, seconds) if rows <= step else [each[:, start : start + step] for each in (values, seconds)]
            return method.advance(
                self._model, self._state, self.seed, Rows(*_moved(given[0], given[1], device), counts)
            )

        if series and 0 < rows <= step and method.allocates_first and device.type == "cuda":
            return advance(0)
        kinds = torch.float32, torch.float32, torch.bool, torch.float32, torch.uint8
        fields = [torch.empty(series, rows, dtype=kind, device=device) for kind in kinds]
        with self._undone_on_error(min(rows, step)):
            for start in range(0, rows if series else 0, step):
                for field, part in zip(fields, vars(advance(start)).values(), strict=True):
                    field[:, start : start + step] = part
        return Detections(*fields)

    @contextlib.contextmanager
    def _undone_on_error(self, rows: int) -> Iterator[None]:
        """Scoring allocates after the models have learned. Small models are put back if that fails.

        For large ones, the memory that scoring needs is tried first, so that a lack of it shows before they learn.
        """
        models, copied = self._model.state, None
        if models.nbytes <= _MOST_COPIED:
            copied = models.clone(), {key: tensor.clone() for key, tensor in self._state.items()}
        else:
            models.new_empty(self._method.scratch_bytes(len(self._names), rows))
        try:
            yield
        except BaseException as error:
            if copied is None:
                error.add_note("The detector may have learned some of these rows. Load it from its last save.")
            else:
                models.copy_(copied[0])
                self._state = _writable(copied[1])
            raise

    def save(self, path: str | os.PathLike) -> None:
        """Writes everything to one safetensors file, atomically."""
        try:
            json.dumps(self.notes)
        except (TypeError, ValueError) as error:
            raise TypeError(f"notes must hold only what JSON can: {error}") from None
        settings = {
            "version": self._method.version,
            "names": self._names,
            "preset": self._method.settings(),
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
            self.preset = _stored_preset(settings, model)
            self._names, self.seed, self.notes = as_names(settings["names"]), int(settings["seed"]), settings["notes"]
            self._value_range = check_range(settings["value_range"])
            self._probation = check_probation(settings["probation"])
            if model.streams != len(self._names) * self._method.models:
                raise ValueError(f"it has {model.streams} models for {len(self._names)} series")
            _check_state(self._method, state, len(self._names))
        except (KeyError, TypeError, ValueError) as error:
            raise checkpoint.CheckpointError(f"cannot load {path}: {error}") from None
        self._model, self._state = model, _writable(state)
        return self


def _moved(values: torch.Tensor, seconds: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    if device.type == "cuda" and values.is_cpu and seconds.is_cpu:
        # One copy, which need not be waited for, since no caller can write to its source.
        values, seconds = torch.stack([values, seconds]).to(device, non_blocking=True).unbind()
        return values, seconds
    return values.to(device), seconds.to(device)


def _writable(state: State) -> State:
    return {key: writable(tensor) for key, tensor in state.items()}


def _choose_device(device: Device) -> torch.device:
    return device_of("cuda" if device is None and torch.cuda.is_available() else device)


def _stored_preset(settings: dict[str, Any], model: Model) -> str | Preset:
    version, stored = settings["version"], settings["preset"]
    if version == SurpriseMethod.version:
        members = tuple(Member(**member) for member in stored.pop("members"))
        return Preset(members=members, config=model.config, **stored)
    if version != novelty.NoveltyMethod.version:
        raise ValueError(f"it has format version {version}, and this package reads 1 and 2")
    if (stored, model.kind, model.config) != (novelty.NAME, "TemporalMemory", novelty.CONFIG):
        raise ValueError(f"format version {version} is for the preset {novelty.NAME}, and its model is another")
    return novelty.NAME


def _check_state(method: Method, state: State, series: int) -> None:
    for key, expected in method.new_state([None], [0], torch.device("cpu")).items():
        if key not in state or (state[key].dtype, *state[key].shape) != (expected.dtype, series, *expected.shape[1:]):
            raise ValueError(f"its {key} is absent, or has the wrong type or shape")
        counts = not expected.is_floating_point() and key not in method.signed_fields
        if state[key].isnan().any() or (counts and (state[key] < 0).any()):
            raise ValueError(f"its {key} holds impossible values")
