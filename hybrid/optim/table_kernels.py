"""A table on the device that lets one launch cover many tensors.

It has a column for each tensor, and rows of int64: its first tile, its length, then its address in each list.
A row of seeds may follow.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import prepare
from hybrid.optim.layouts import check_memory
from hybrid.runtime import private
from hybrid.runtime.tensors import LOW_ADDRESS

_WORDS_A_LAUNCH = 128
_WIDE = tl.constexpr(1 << 62)  # added to each word, so that all are passed as int64 and one cubin serves


@triton.jit
def locate(table: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tuple:
    """This program's tensor, its first element there, and how many elements lie from it to the tensor's end."""
    tile = tl.program_id(0)
    column = tile * 0
    span = count
    while span > 1:  # bisects to the last tensor that starts at or before the tile, and so passes empty ones
        half = span >> 1
        column = tl.where(tl.load(table + column + half) <= tile, column + half, column)
        span -= half
    start = (tile - tl.load(table + column)) * TILE
    return column, start, tl.load(table + count + column) - start


@triton.jit
def address(table: tl.tensor, count: tl.tensor, column: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    return tl.load(table + ((2 + LIST) * count + column))


@triton.jit
def pointer(base: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    result = base.to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        result = tl.multiple_of(result, 16)
    return result


@triton.jit(do_not_specialize=["words"])
def write_words(target: tl.tensor, words: tl.tuple) -> None:
    for at in tl.static_range(len(words)):
        tl.store(target + at, words[at] - _WIDE)


def upload_by_arguments(words: list[int], device: torch.device) -> Tensor:
    """A CUDA graph owns its kernels' arguments, whereas a captured copy would read the host again at each replay."""
    padded = [word + _WIDE.value for word in words + [0] * (-len(words) % _WORDS_A_LAUNCH)]
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    for start in range(0, len(padded), _WORDS_A_LAUNCH):
        part = tuple(padded[start : start + _WORDS_A_LAUNCH])
        prepare(write_words, device, 1, [torch.int64], warps=1, words=part)(table[start:])
    return table


class Table:
    """For lists of tensors as long as `tensors`, each without gaps or overlaps, cut into tiles of `tile` elements."""

    DTYPE = torch.int64

    def __init__(self, tensors: Sequence[Tensor], tile: int) -> None:
        lengths = np.fromiter(map(Tensor.numel, tensors), np.int64, len(tensors))
        ends = np.cumsum(tiles := (lengths + (tile - 1)) // tile)
        self._device, self._head, self.tiles = tensors[0].device, (ends - tiles, lengths), int(ends[-1])
        self._latest: tuple[object, Tensor] | None = None

    def of(self, lists: Sequence[Sequence[Tensor]], seeds: list[int] | None = None) -> Tensor:
        """Uploads a new table only if a tensor has moved. The old one may still be in use, so it is not rewritten."""
        addresses = np.fromiter(map(Tensor.data_ptr, itertools.chain(*lists)), np.int64, sum(map(len, lists)))
        if seeds is not None:
            addresses = np.concatenate([addresses, np.array(seeds, np.int64) & 0xFFFFFFFF])
        if self._device.type != "cuda":
            return self._cached(lists, addresses, 0)
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return upload_by_arguments(self._words(lists, addresses).tolist(), self._device)
            return self._cached(lists, addresses, private.current_stream(self._device.index))

    def _cached(self, lists: Sequence[Sequence[Tensor]], addresses: np.ndarray, stream: int) -> Tensor:
        # A table stays on one stream, which orders its upload, its uses and the reuse of its memory.
        key, latest = (stream, addresses.tobytes()), self._latest
        if latest is None or latest[0] != key:
            table = torch.from_numpy(self._words(lists, addresses))
            if self._device.type == "cuda":
                table = table.pin_memory().to(self._device, non_blocking=True)
            latest = self._latest = key, table
        return latest[1]

    def _words(self, lists: Sequence[Sequence[Tensor]], addresses: np.ndarray) -> np.ndarray:
        if (low := addresses < LOW_ADDRESS).any():
            for tensor in itertools.compress(itertools.chain(*lists), low.tolist()):
                check_memory(tensor)
        return np.concatenate([*self._head, addresses])


def element_type(tensor: Tensor) -> tl.dtype:
    return getattr(tl, str(tensor.dtype).removeprefix("torch."))
