"""An HTM inside a network's training step."""

import ast
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.core import choice as choices
from hybrid.htm import HTM, Config, inputs, ops
from hybrid.htm.inputs import Device
from hybrid.htm.layout import Spec, work_layout
from hybrid.htm.modules import Integers
from hybrid.runtime import checkpointing

# torch.compile's error under `fullgraph` may show this name.
_call_htm_layers_outside_compiled_checkpoints: list[None] = []


class HTMFeatures(NamedTuple):
    anomaly: Tensor  # float32 [batch, steps]
    active_columns: Tensor  # int32 [batch, steps, active_columns], ascending, padded with -1


class HTMLayer(torch.nn.Module):
    """Features from an `HTM`, which learns by its own rule in `train()` and is frozen in `eval()`. No gradient.

    Row `i` of a batch goes to stream `i`, so a batch has at most `streams` rows. Each call starts new sequences, unless
    `carry_over` is set.
    """

    def __init__(
        self, config: Config, streams: int, seed: int | Integers = 0, device: Device = None, *, carry_over: bool = False
    ) -> None:
        super().__init__()
        self.htm, self.carry_over = HTM(config, streams, seed, device), carry_over

    def forward(self, input: Tensor, lengths: Tensor | None = None, resets: Tensor | None = None) -> HTMFeatures:
        """`input` is bool [batch, steps, input_bits], or indices of active bits, [batch, steps, any], padded with -1.

        `lengths` and `resets` are as for `HTM`. Nothing is read back: a row with an index or a length out of range
        does not run, and its anomaly is NaN.
        """
        htm, width = self.htm, self.htm._spec.input_bits
        if not isinstance(input, Tensor) or input.dtype not in (torch.bool, torch.int16, torch.int32, torch.int64):
            found = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise TypeError(f"input must be a tensor of bools, or of indices in int16, int32 or int64, not {found}")
        if input.ndim != 3 or input.shape[0] > htm.streams:
            raise ValueError(f"input must be [batch <= streams = {htm.streams}, steps, ...], not {list(input.shape)}")
        state, steps = htm.state[: input.shape[0]], input.shape[1]
        lengths, resets = inputs.lengths_of(lengths, state, steps, False), inputs.resets_of(resets, state, steps)
        if input.dtype != torch.bool:
            input, lengths = inputs.bits_from_indices(input, lengths, width)
        bits = inputs.bits_of(input, state, htm._spec)
        if not self.carry_over:
            first = torch.arange(steps, device=state.device) == 0
            resets = first.repeat(len(state), 1) if resets is None else first | resets
        args = htm.state, bits, lengths, resets, htm._spec_text, self.training
        if not torch.compiler.is_compiling():
            return HTMFeatures(*_features(*args, choices.current()))
        # A compiled checkpoint would recompute from the state that this call has changed. This side effect makes
        # torch.compile leave such a checkpoint to eager mode, and breaks no other graph.
        _call_htm_layers_outside_compiled_checkpoints.clear()
        return HTMFeatures(*torch.ops.hybrid.htm_features(*args, choices.state.choice))

    def extra_repr(self) -> str:
        return f"carry_over={self.carry_over}"


@functools.cache
def _spec(text: str) -> Spec:
    return Spec(*ast.literal_eval(text))


def _empty_features(
    state: Tensor, bits: Tensor, lengths: Any, resets: Any, spec: str, *rest: Any
) -> tuple[Tensor, Tensor]:
    anomaly = bits.new_empty(bits.shape[:2], dtype=torch.float32)
    return anomaly, bits.new_empty(*bits.shape[:2], _spec(spec).active, dtype=torch.int32)


def _features(
    state: Tensor, bits: Tensor, lengths: Tensor | None, resets: Tensor | None, spec: str, learn: bool, choice: str
) -> tuple[Tensor, Tensor]:
    def run() -> tuple[Tensor, Tensor]:
        anomaly, columns = _empty_features(state, bits, lengths, resets, spec)
        anomaly.zero_()
        if lengths is not None:
            anomaly.masked_fill_(lengths[:, None] < 0, torch.nan)
        rows = state[: len(bits)], state.new_empty(len(bits), work_layout(_spec(spec)).size)
        outputs = columns.fill_(-1), anomaly, None, None, None
        choices.call_under(
            choice, ops.htm_fused_step, *rows, bits, lengths, resets, *outputs, tuple(_spec(spec)), learn
        )
        return anomaly, columns

    # The caller may write to its results, and a checkpoint needs the originals. Their room is taken before the state
    # moves, so that running out of memory changes nothing.
    results = _empty_features(state, bits, lengths, resets, spec)
    anomaly, columns = checkpointing.once(run, "an HTMLayer")
    return results[0].copy_(anomaly), results[1].copy_(columns)


# An operator, so that `once` also runs when a checkpoint recomputes compiled code.
_library = torch.library.Library("hybrid", "FRAGMENT")
_library.define(
    "htm_features(Tensor(a!) state, Tensor bits, Tensor? lengths, Tensor? resets, str spec, bool learn, str choice)"
    " -> (Tensor, Tensor)"
)
_library.impl("htm_features", _features, "CompositeExplicitAutograd")
torch.library.register_fake("hybrid::htm_features", _empty_features, lib=_library)
