"""Arrow's arrays of text, to and from numpy's masks and indices."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BLOCK_CELLS = 1 << 19  # worked on at once, so that temporaries stay small beside the table


def text_array(texts: Iterable[str]) -> pa.Array:
    return pa.array(list(texts), pa.string())


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """`pattern` is in RE2's syntax, which has no look-around."""
    return as_numpy(pc.match_substring_regex(texts, pattern)) if len(texts) else np.zeros(0, bool)


def distinct(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The different texts in the order of their first use, and each cell's place among them."""
    encoded = texts.dictionary_encode()
    return encoded.dictionary, as_numpy(encoded.indices)


def replaced(texts: pa.Array, where: np.ndarray, replacements: pa.Array) -> pa.Array:
    return pc.replace_with_mask(texts, pa.array(where), replacements)


def joined(cells: pa.Array, width: int, separator: str) -> pa.Array:
    """One text for each `width` cells."""
    offsets = np.arange(0, len(cells) + 1, width, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, cells), separator)


def content(texts: pa.Array) -> bytes:
    """The UTF-8 of all texts, end to end."""
    return joined(texts, len(texts), "")[0].as_buffer().to_pybytes() if len(texts) else b""


def blocks(count: int, width: int = 1) -> Iterator[slice]:
    """Slices of `count` rows that have `width` cells each."""
    step = max(1, _BLOCK_CELLS // max(1, width))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def chained(parts: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays([text_array([]), *parts])
