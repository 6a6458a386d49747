"""Rows of text of any widths, as the readers of all formats return them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hybrid.anomaly.files.arrays import as_numpy, blocks, chained

Reject = Callable[[str], None]  # is told of a bad line; if it returns, the line is left out


class Records(NamedTuple):
    rows: pa.ListArray
    lines: np.ndarray  # on which each starts, from 1

    @property
    def widths(self) -> np.ndarray:
        return as_numpy(self.rows.value_lengths())

    def after(self, count: int) -> "Records":
        return Records(self.rows[count:], self.lines[count:])

    def where(self, kept: np.ndarray) -> "Records":
        return self if kept.all() else Records(self.rows.filter(kept), self.lines[kept])

    def cells(self, width: int) -> pa.Array:
        """Row after row, each cut or padded to `width`."""
        if (self.widths == width).all():
            return self.rows.flatten()
        return chained(
            pc.list_slice(self.rows[part], 0, width, return_fixed_size_list=True).flatten().fill_null("")
            for part in blocks(len(self.lines), width)
        )


def rows_of(columns: Sequence[pa.Array], count: int) -> pa.ListArray:
    """Turns columns of `count` texts into rows."""
    width, by_column = len(columns), chained(columns)
    starts = np.arange(width, dtype=np.int32) * count
    cells = chained(
        by_column.take((np.arange(part.start, part.stop, dtype=np.int32)[:, None] + starts).ravel())
        for part in blocks(count, width)
    )
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, cells)


def chained_rows(parts: Sequence[pa.ListArray]) -> pa.ListArray:
    return parts[0] if len(parts) == 1 else pa.concat_arrays([pa.array([], pa.list_(pa.string())), *parts])
