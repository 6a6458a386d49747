"""HTM, SpatialPooler and TemporalMemory: many independent streams of one configuration, as torch modules."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hybrid.htm import capacity, checkpoint, inputs, ops
from hybrid.htm.cell_outputs import CellOutputs
from hybrid.htm.config import Config
from hybrid.htm.initial import initial_state
from hybrid.htm.inputs import Device
from hybrid.htm.invariants import check_state
from hybrid.htm.layout import Spec, state_layout, work_layout
from hybrid.runtime import checkpointing, private
from hybrid.runtime.module_parts import StateHolder, writable

Integers = Tensor | Sequence[int]


class Output(NamedTuple):
    """Cells are bool [streams, steps, columns, cells]. Past a length, the anomaly is 0 and nothing is active."""

    anomaly: Tensor  # float32 [streams, steps]: the share of the active columns that was not predicted
    active_columns: Tensor  # int32 [streams, steps, active_columns], ascending, padded with -1
    active_cells: Tensor | None = None  # with cells=True, as is winner_cells
    winner_cells: Tensor | None = None
    predicted_cells: Tensor | None = None  # with predictions=True: for the step that follows

    @property
    def predicted_columns(self) -> Tensor | None:
        """bool [streams, steps, columns]."""
        return None if self.predicted_cells is None else self.predicted_cells.any(-1)


class Streams(StateHolder):
    """Independent streams of one configuration, each with a row of `state`."""

    _config: Config

    @property
    def config(self) -> Config:
        return self._config

    @property
    def streams(self) -> int:
        return self.state.shape[0]

    @property
    def device(self) -> torch.device:
        return self.state.device


class Model(Streams):
    """What the three modules share. All that they learn is in `state`: bytes, which no change of dtype touches.

    It moves and is saved as a buffer is, but is not one: DistributedDataParallel would overwrite it with rank 0's.
    """

    kind: ClassVar[str]
    _pooler: ClassVar[bool] = True
    _memory: ClassVar[bool] = True

    def __init__(self, config: Config, streams: int = 1, seed: int | Integers = 0, device: Device = None) -> None:
        """`seed` is one for all streams, or one for each."""
        spec, count, place = self.spec_of(config), inputs.stream_count(streams), inputs.device_of(device)
        capacity.check_fits(spec, count, place)
        with torch.inference_mode(False):  # or the model could never be used outside it
            self._adopt(config, initial_state(spec, config.potential_fraction, inputs.seeds_of(seed, count), place))

    def _adopt(self, config: Config, state: Tensor) -> None:
        super().__init__()
        if not private.state_holders_work:
            warnings.warn(
                f"in torch {torch.__version__}, `to` and state dicts may miss an HTM's state; use `save` and `load`",
                stacklevel=3,
            )
        self._config, self._spec = config, self.spec_of(config)
        self._spec_text = repr(tuple(self._spec))  # as an operator can take it
        self._work_bytes = work_layout(self._spec).size
        self._offsets = {name: field.offset for name, field in state_layout(self._spec).fields.items()}
        self.state = state

    @classmethod
    def _from_state(cls, config: Config, state: Tensor) -> Self:
        model = cls.__new__(cls)
        model._adopt(config, writable(state))
        return model

    @classmethod
    def spec_of(cls, config: Config) -> Spec:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a hybrid.htm.Config, not {type(config).__name__}")
        return config.spec(pooler=cls._pooler, memory=cls._memory)

    @classmethod
    def memory_bytes(cls, config: Config, streams: int = 1) -> int:
        """The state and a call's workspace. Inputs and outputs come on top."""
        return inputs.stream_count(streams) * capacity.stream_bytes(cls.spec_of(config))

    def _counter(self, name: str) -> Tensor:
        return self.state.view(torch.int64)[:, self._offsets[name] // 8].clone()

    @property
    def seeds(self) -> Tensor:
        """int64 [streams]."""
        return self._counter("seed")

    @property
    def evictions(self) -> Tensor:
        """int64 [streams]: the segments that gave way to new ones, since the pool or their cell was full."""
        return self._counter("evictions")

    @property
    def drops(self) -> Tensor:
        """int64 [streams]: the new segments that found no place."""
        return self._counter("drops")

    def _workspace(self) -> Tensor:
        return self.state.new_empty(self.streams, self._work_bytes)

    def reset(self, streams: int | Integers | None = None, *, validate: bool | None = None) -> None:
        """Starts a new sequence in all streams, or those listed or masked. What they have learned stays."""
        live = None if streams is None else inputs.stream_mask(streams, self.state, validate)
        ops.tm_reset(self.state, self._workspace(), None, live, tuple(self._spec), False)

    def _step(self, *tensors: Tensor | None, learn: bool) -> None:
        if (learn or self._memory) and not torch.compiler.is_compiling():  # a frozen pooler has no state that moves
            checkpointing.forbid_recomputation(self.kind, "use hybrid.nn.HTMLayer, or call it outside the checkpoint")
        ops.htm_fused_step(self.state, self._workspace(), *tensors, tuple(self._spec), learn)

    def _run(
        self,
        bits: Tensor | None,
        columns: Tensor,
        lengths: Tensor | None,
        resets: Any,
        learn: bool,
        cells: bool,
        predictions: bool,
    ) -> Output:
        """One launch, for a model with a memory. A length of -1 marks a stream with bad data."""
        streams, steps, _ = columns.shape
        anomaly = columns.new_zeros(streams, steps, dtype=torch.float32)
        if lengths is not None:
            anomaly.masked_fill_(lengths[:, None] < 0, torch.nan)
        given = bits, lengths, inputs.resets_of(resets, self.state, steps), columns, anomaly
        if not (cells or predictions):
            self._step(*given, None, None, None, learn=learn)
            return Output(anomaly, columns)
        outputs = CellOutputs(columns, self._spec, cells, predictions)
        self._step(*given, *outputs.masks, learn=learn)
        return Output(anomaly, columns, *outputs.unpack())

    def _no_columns(self, bits: Tensor) -> Tensor:
        return bits.new_full((*bits.shape[:2], self._spec.active), -1, dtype=torch.int32)

    def select(self, indices: Integers) -> Self:
        """A new model with copies of these streams, in this order."""
        chosen = inputs.stream_indices(indices, self.state)
        capacity.check_fits(self._spec, len(chosen), self.device)
        return self._from_state(self.config, self.state.view(torch.int64)[chosen].view(torch.uint8))

    @classmethod
    def concat(cls, models: Iterable[Self]) -> Self:
        """A new model with copies of all their streams, in order."""
        parts = list(models)
        if not parts:
            raise ValueError("concat needs at least one model")
        for part in parts:
            if not isinstance(part, cls):
                raise TypeError(f"{cls.kind}.concat takes only {cls.kind} models, not {type(part).__name__}")
            if part.config != parts[0].config:
                raise ValueError(f"the models' configurations differ: {parts[0].config} and {part.config}")
            if part.device != parts[0].device:
                raise ValueError(f"the models are on {parts[0].device} and {part.device}")
        capacity.check_fits(parts[0]._spec, sum(part.streams for part in parts), parts[0].device)
        words = torch.cat([part.state.view(torch.int64) for part in parts])
        return cls._from_state(parts[0].config, words.view(torch.uint8))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, an earlier file at `path` is left as it was."""
        checkpoint.write(path, self.kind, self, {}, {})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = None) -> Self:
        """The model that `save` wrote, which goes on with the same bits on any device."""
        model, _, _ = checkpoint.read(path, cls.kind, device)
        return cls._from_state(model.config, model.state)

    def _check_loaded(self, state: Any) -> None:
        """The kernels trust the state, so nothing unchecked may become it."""
        check_state(state, self._spec)
        if len(state) != self.streams:
            raise ValueError(f"size mismatch: it has {len(state)} streams, and the model {self.streams}")

    def extra_repr(self) -> str:
        changed = [f"{name}={value}" for name, value in vars(self.config).items() if value != getattr(Config, name)]
        return ", ".join([f"streams={self.streams}", *changed])


@checkpoint.loadable
class HTM(Model):
    """A spatial pooler that feeds a temporal memory. `HTM(Config(input_bits=454), streams=8, device="cuda")`."""

    kind = "HTM"

    def forward(
        self,
        bits: Tensor,
        learn: bool = True,
        lengths: Integers | None = None,
        resets: Tensor | None = None,
        *,
        cells: bool = False,
        predictions: bool = False,
        validate: bool | None = None,
    ) -> Output:
        """Runs bool `bits` [streams, steps, input_bits]. The state carries over to the next call.

        A stream runs only its first `lengths[stream]` steps. A new sequence starts where bool `resets`
        [streams, steps] is set. Checking `lengths` that are on a GPU waits for it; with `validate=False`, a stream
        with a bad length does not run, and its anomaly is NaN.
        """
        bits = inputs.bits_of(bits, self.state, self._spec)
        checked = inputs.lengths_of(lengths, self.state, bits.shape[1], validate)
        return self._run(bits, self._no_columns(bits), checked, resets, learn, cells, predictions)


@checkpoint.loadable
class SpatialPooler(Model):
    """The first half of an `HTM`: input bits to active columns."""

    kind, _memory = "SpatialPooler", False

    def forward(
        self, bits: Tensor, learn: bool = True, lengths: Integers | None = None, *, validate: bool | None = None
    ) -> Tensor:
        """The active columns: int32 [streams, steps, active_columns], ascending, padded with -1. See `HTM.forward`."""
        bits = inputs.bits_of(bits, self.state, self._spec)
        checked, columns = inputs.lengths_of(lengths, self.state, bits.shape[1], validate), self._no_columns(bits)
        self._step(bits, checked, None, columns, None, None, None, None, learn=learn)
        return columns


@checkpoint.loadable
class TemporalMemory(Model):
    """The second half of an `HTM`: active columns to cells, predictions and anomalies."""

    kind, _pooler = "TemporalMemory", False

    def forward(
        self,
        columns: Tensor,
        learn: bool = True,
        lengths: Integers | None = None,
        resets: Tensor | None = None,
        *,
        cells: bool = False,
        predictions: bool = False,
        validate: bool | None = None,
    ) -> Output:
        """As `HTM.forward`, from indices [streams, steps, up to active_columns] or bools [streams, steps, columns].

        Indices may come in any order, with -1 for none. `validate` covers them too.
        """
        inputs.check_columns(columns, self.state, self._spec)
        steps = columns.shape[1]
        checked = inputs.lengths_of(lengths, self.state, steps, validate)
        ordered, faulty = inputs.sorted_columns(columns, checked, self._spec, validate)
        checked = torch.where(faulty, -1, steps if checked is None else checked)
        return self._run(None, ordered, checked, resets, learn, cells, predictions)
