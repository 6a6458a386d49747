"""Predictor: learns, from an HTM's cells, what a value or a category will be some steps ahead."""

import copy
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hybrid.htm import capacity, checkpoint, inputs
from hybrid.htm.config import Config
from hybrid.htm.modules import Integers, Output, Streams
from hybrid.htm.predictor import arguments
from hybrid.htm.predictor.forecast import Forecast
from hybrid.htm.predictor.layout import AGE, FORMAT_VERSION, LABEL, RANGE, fields
from hybrid.htm.predictor.ops import predictor_steps
from hybrid.runtime import checkpointing

Bound = float | Sequence[float] | Tensor | None


class Predictor(Streams):
    """Forecasts for many independent streams. `Predictor(model.config, model.streams, low=0, high=100, horizons=5)`.

    All that it learns is in `state`, which moves and is saved as an HTM's is.
    """

    kind = "Predictor"

    def __init__(
        self,
        config: Config,
        streams: int = 1,
        *,
        horizons: int | Integers = 1,
        low: Bound = None,
        high: Bound = None,
        buckets: int | None = None,
        categories: int | None = None,
        contexts: int | None = None,
        rate: float = 3.0,
        device: inputs.Device = None,
    ) -> None:
        """For a value, give `low` and `high`, for all streams or for each; `buckets` (32) lie evenly between them.

        For a category, give the number of `categories`. `contexts` is how many of a column's cells are told apart:
        all by default, and with 0 only the columns are read. `rate` is the step of gradient descent on the logits.
        """
        super().__init__()
        self._format_version = FORMAT_VERSION
        self._config, self._horizons = config, arguments.horizons_of(horizons)
        self._spec = arguments.spec_of(config, self._horizons, buckets, categories, contexts, rate)
        count, place = inputs.stream_count(streams), inputs.device_of(device)
        self._check_fits(count, place)
        ranges = arguments.ranges_of(low, high, count, self._spec)
        with torch.inference_mode(False):  # or the predictor could never be used outside it
            self.state = torch.zeros(count, len(self._horizons), self._spec.words, dtype=torch.int32, device=place)
            views = fields(self.state, self._spec)
            views["horizon"].copy_(self.state.new_tensor(self._horizons))
            views["range"].copy_(ranges[:, None])
            self.state[:, :, LABEL] = self.state.new_tensor(list(self._spec.label.values()))

    def _check_fits(self, streams: int, device: torch.device) -> None:
        each = 4 * len(self._horizons) * self._spec.words
        capacity.check_room(each, streams, device, "contexts, buckets or the number of horizons")

    @property
    def horizons(self) -> tuple[int, ...]:
        return self._horizons

    def forward(
        self,
        output: Output | Tensor,
        values: Any = None,
        learn: bool = True,
        lengths: Integers | None = None,
        resets: Tensor | None = None,
        *,
        validate: bool | None = None,
    ) -> Forecast:
        """At each step, learns that its value followed the earlier cells, then forecasts from its own.

        `output` is from the HTM, called with `cells=True`. `values` [streams, steps] are those seen at the same steps,
        not shifted. NaN is missing, and so is the category -1. Give the `lengths` and `resets` that the HTM had.
        Checking lengths, categories, or columns without cells waits for the GPU that they are on. With
        `validate=False`, a bad length or category gives NaN, and a bad column counts as none.
        """
        state, spec = self.state, self._spec
        columns, cells = arguments.activity_of(output, state, spec)
        streams, steps, _ = columns.shape
        checked, starts = inputs.lengths_of(lengths, state, steps, validate), inputs.resets_of(resets, state, steps)
        arguments.check_columns(columns, checked, spec, validate)
        if values is not None:
            values = arguments.values_of(values, columns, checked, spec, validate)
        elif learn:
            raise ValueError("values are needed to learn; pass learn=False to forecast without them")
        if not torch.compiler.is_compiling():
            checkpointing.forbid_recomputation(self.kind, "call it outside the checkpoint")
        ranges = None if spec.categorical else state[:, 0, RANGE].flatten().clone().view(torch.float64).view(streams, 2)
        shape = streams, steps, len(self._horizons), spec.buckets
        probabilities = state.new_full(shape, torch.nan, dtype=torch.float32)
        predictor_steps(state, columns, cells, values, checked, starts, probabilities, tuple(spec), learn)
        return Forecast(probabilities, ranges)

    def reset(self, streams: int | Integers | None = None, *, validate: bool | None = None) -> None:
        """Starts a new sequence in all streams, or those listed or masked: no later value is tied to earlier cells."""
        ages = self.state[:, :, AGE]
        if streams is None:
            ages.zero_()
        else:
            ages.masked_fill_(inputs.stream_mask(streams, self.state, validate)[:, None], 0)

    def select(self, indices: Integers) -> Self:
        """A new predictor with copies of these streams, in this order."""
        chosen = inputs.stream_indices(indices, self.state)
        self._check_fits(len(chosen), self.device)
        with torch.inference_mode(False):
            return self._holding(self.state[chosen])

    @classmethod
    def concat(cls, predictors: Iterable[Self]) -> Self:
        """A new predictor with copies of all their streams, in order. Only their ranges may differ."""
        parts = list(predictors)
        if not parts or not all(isinstance(part, cls) for part in parts):
            raise TypeError(f"concat takes one or more predictors, not {[type(part).__name__ for part in parts]}")
        first, *others = ({"config": part.config, "device": part.device, **part._settings()} for part in parts)
        for other in others:
            for name in first:
                if first[name] != other.get(name):
                    raise ValueError(f"the predictors differ in {name}: {first[name]} and {other.get(name)}")
        parts[0]._check_fits(sum(part.streams for part in parts), parts[0].device)
        with torch.inference_mode(False):
            return parts[0]._holding(torch.cat([part.state for part in parts]))

    def _holding(self, state: Tensor) -> Self:
        """A copy with `state` in place of its own."""
        return copy.deepcopy(self, {id(self.state): state})

    def _settings(self) -> dict[str, Any]:
        spec = self._spec
        size = "categories" if spec.categorical else "buckets"
        return {"horizons": self._horizons, size: spec.buckets, "contexts": spec.contexts, "rate": spec.rate}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, an earlier file at `path` is left as it was."""
        described = {"config": json.dumps(dataclasses.asdict(self.config)), "settings": json.dumps(self._settings())}
        checkpoint.write_fields(path, self.kind, fields(self.state, self._spec), described)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: inputs.Device = None) -> Self:
        """The predictor that `save` wrote, which goes on with the same bits on any device."""
        place = inputs.device_of(device)
        with checkpoint.reading(path, cls.kind) as (header, stored):
            config, settings = Config(**json.loads(header["config"])), json.loads(header["settings"])
            bounds = {} if "categories" in settings else {"low": 0, "high": 1}  # until the fields replace them
            predictor = cls(config, len(stored["model.age"]), **settings, **bounds, device=place)
            checkpoint.fill_fields(fields(predictor.state, predictor._spec), stored)
            predictor._check_loaded(predictor.state)
        return predictor

    def _check_loaded(self, state: Any) -> None:
        if not isinstance(state, Tensor) or state.dtype != torch.int32 or state.ndim != 3 or state.is_meta:
            raise ValueError("it must be an int32 tensor [streams, horizons, words] that holds data")
        for (name, ours), theirs in zip(self._spec.label.items(), state[:, :, LABEL].unbind(2), strict=False):
            if len(differing := theirs[theirs != ours]):
                raise ValueError(f"it has {name} {int(differing[0])}, not {ours}")
        if state.shape != self.state.shape:
            raise ValueError(f"size mismatch: it is {list(state.shape)}, not {list(self.state.shape)}")
        views = fields(state.contiguous(), self._spec)
        if (views["horizon"] != state.new_tensor(self._horizons)).any():
            raise ValueError(f"its horizons are not {list(self._horizons)}")
        if ((views["age"] < 0) | (views["age"] >= 2 * views["horizon"])).any():
            raise ValueError("an age is out of range")
        arguments.check_ranges(views["range"])

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if (found := attributes.get("_format_version")) != FORMAT_VERSION:
            raise checkpoint.CheckpointError(
                f"a pickled Predictor has format version {found}, and this hybrid reads only {FORMAT_VERSION}"
            )
        super().__setstate__(attributes)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in {"streams": self.streams, **self._settings()}.items())
