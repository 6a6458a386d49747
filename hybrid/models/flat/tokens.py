"""From a padded or packed batch to one row of tokens. It is worked out on the host, from small copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid.ops.attention.spans import BLOCK, spans_of

BUCKETS_AN_OCTAVE = 16  # for graphs: at most a sixteenth of the tokens are filler


class OnHost:
    """A small tensor on its way to the host. Only reading it waits for the GPU, and only up to this copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy, self.done = tensor.detach().to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self.done = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> np.ndarray:
        if self.done is not None:
            self.done.synchronize()
        return (self.copy != 0 if self.copy.is_floating_point() else self.copy).numpy()


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def rounded(count: int, device: torch.device) -> int:
    """Sizes of one class, so that a new count compiles nothing. A CPU compiles nothing anyway."""
    multiple = BLOCK if device.type == "cuda" else 8
    return max(1, -(-count // multiple)) * multiple


def bucket_of(count: int) -> int:
    step = max(BLOCK, (1 << max(count - 1, 1).bit_length() - 1) // BUCKETS_AN_OCTAVE)
    return max(1, -(-count // step)) * step


def samples_by_position(positions: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Whether each token starts a sample: as in transformers, wherever the position does not rise by one."""
    return np.broadcast_to(np.diff(positions, prepend=positions[:, :1] + 1) != 1, shape)


def samples_by_length(ends: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The same from flash attention's cumulative lengths."""
    count = shape[0] * shape[1]
    if ends.ndim != 1 or not len(ends) or ends[0] != 0 or ends[-1] != count or (np.diff(ends) < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {count} tokens, not {ends.tolist()}")
    starts = np.zeros(count + 1, bool)
    starts[ends] = True
    return starts[:-1].reshape(shape)


class Tokens(NamedTuple):
    """The positions that are computed, then filler up to `size`. Filler sees no key and is seen by no query."""

    kept: Tensor | None  # their places in the flattened batch; None for all
    real: int
    size: int
    spans: tuple[Tensor, ...]

    def gather(self, x: Tensor) -> Tensor:
        """[batch, length, width] to [size, width]."""
        x = x.flatten(0, 1) if self.kept is None else x.flatten(0, 1).index_select(0, self.kept)
        return torch.nn.functional.pad(x, (0, 0, 0, self.size - self.real)) if self.size > self.real else x.contiguous()

    def scatter(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Back, with zeros at the positions that were dropped."""
        x = x[: self.real] if self.size > self.real else x
        if self.kept is None:
            return x.unflatten(0, shape)
        return x.new_zeros(shape[0] * shape[1], x.shape[1]).index_copy_(0, self.kept, x).unflatten(0, shape)


def lay_out(
    starts: np.ndarray, visible: np.ndarray, computed: np.ndarray, count: int, windows: Sequence[int | None],
    device: torch.device,
) -> Tokens:  # fmt: skip
    """The three arrays are [batch, length]. A `visible` position is a key, and a `computed` one a query."""
    kept, length = np.flatnonzero(computed), starts.shape[1]
    sample, filler = np.cumsum(starts)[kept], np.arange(count - len(kept))
    sample = np.concatenate([sample, starts.size + 1 + filler])
    place, seen = np.concatenate([kept % length, 0 * filler]), np.concatenate([visible.ravel()[kept], filler < 0])
    spans = to_device(np.stack([spans_of(sample, place, seen, window) for window in windows]), device)
    return Tokens(None if len(kept) == starts.size else to_device(kept, device), len(kept), count, spans.unbind())
