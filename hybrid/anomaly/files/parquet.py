"""A Parquet file as records of text, which are then understood as those of a CSV file are."""

import json

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from hybrid.anomaly.files.arrays import text_array
from hybrid.anomaly.files.limits import check_size, check_width
from hybrid.anomaly.files.records import Records, chained_rows, rows_of
from hybrid.runtime.messages import first_line

_CELLS_AT_ONCE = 1 << 21


def read_parquet(data: bytes) -> tuple[list[str], Records, int]:
    """The names of the columns, the rows, and the size that they would have as CSV."""
    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        names = _flat(file.schema_arrow.empty_table()).column_names
        check_width(len(names))
        check_size(size := file.metadata.num_rows * len(names))
        parts = []
        for batch in file.iter_batches(_CELLS_AT_ONCE // max(1, len(names)), use_threads=False):
            columns = [_as_text(column.combine_chunks()) for column in _flat(pa.table(batch)).columns]
            check_size(size := size + sum(column.nbytes - 4 * len(column) for column in columns))
            parts.append(rows_of(columns, len(batch)))
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"this Parquet file is damaged or incomplete ({first_line(error)})") from None
    rows = chained_rows(parts)
    # The name under which pandas stores an index that has none.
    names = ["" if name == "__index_level_0__" else name for name in names]
    return names, Records(rows, np.arange(1, len(rows) + 1, dtype=np.int32)), size


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        for unit in ("s", "ms", "us"):  # without needless zeros
            if (coarse := column.cast(pa.timestamp(unit, column.type.tz), safe=False)).cast(column.type) == column:
                column = coarse
                break
    try:
        return column.cast(pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, maps and bytes
        cells = column.to_pylist()
        return text_array("" if cell is None else json.dumps(cell, default=str, ensure_ascii=False) for cell in cells)
