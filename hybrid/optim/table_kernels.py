"""A table on the device that lets one launch cover many tensors.

It has a column for each tensor, and rows of int64: its first tile, its length, then its address in each list.
"""

import array
import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid.kernels.launch import prepare
from hybrid.runtime import private
from hybrid.runtime.strides import ceil_div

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
        self._device, self._lengths = tensors[0].device, [tensor.numel() for tensor in tensors]
        *starts, self.tiles = itertools.accumulate((ceil_div(length, tile) for length in self._lengths), initial=0)
        self._head = starts + self._lengths
        self._latest: tuple[object, Tensor] | None = None

    def of(self, lists: Sequence[Sequence[Tensor]]) -> Tensor:
        """Uploads a new table only if a tensor has moved. The old one may still be in use, so it is not rewritten."""
        addresses = list(map(Tensor.data_ptr, itertools.chain(*lists)))
        if self._device.type != "cuda":
            return self._cached(addresses, 0)
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return upload_by_arguments(self._words(addresses), self._device)
            return self._cached(addresses, private.current_stream(self._device.index))

    def _cached(self, addresses: list[int], stream: int) -> Tensor:
        # A table stays on one stream, which orders its upload, its uses and the reuse of its memory.
        key, latest = (stream, addresses), self._latest
        if latest is None or latest[0] != key:
            table = torch.frombuffer(array.array("q", self._words(addresses)), dtype=torch.int64)
            if self._device.type == "cuda":
                table = table.pin_memory().to(self._device, non_blocking=True)
            latest = self._latest = key, table
        return latest[1]

    def _words(self, addresses: list[int]) -> list[int]:
        if 0 in addresses and any(size and not at for at, size in zip(addresses, itertools.cycle(self._lengths))):
            raise RuntimeError("the storage of a parameter, its gradient or its state has been freed")
        return self._head + addresses


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides if it has no gaps or overlaps; else such strides, in the same order."""
    if tensor.is_contiguous():
        return tensor.stride()
    strides, length = [0] * tensor.dim(), 1
    for dim in sorted(range(tensor.dim()), key=tensor.stride):
        strides[dim], length = length, length * tensor.shape[dim]
    return tuple(strides)


def lies_as(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    own = tensor.stride()
    return own == strides or all(size == 1 or a == b for size, a, b in zip(tensor.shape, own, strides, strict=True))


def restrided(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def element_type(tensor: Tensor) -> tl.dtype:
    return getattr(tl, str(tensor.dtype).removeprefix("torch."))
