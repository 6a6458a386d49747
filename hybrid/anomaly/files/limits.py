"""The sizes above which a run is refused."""

MOST_BYTES = 512 << 20  # of all inputs once unpacked
MEMORY_FACTOR = 12  # times an input's size, while it is read
MOST_COLUMNS = 16_384
MOST_SERIES = 16_384
MOST_LINE_BYTES = 16 << 20


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"the input is over the limit of {MOST_BYTES >> 20} MiB once unpacked; score it in parts")


def check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(f"{columns:,} columns are over the limit of {MOST_COLUMNS:,}; split the file")


def is_too_sparse(absent_cells: int, rows: int) -> bool:
    """Whether filling in the cells that rows lack would make memory grow faster than the file."""
    return absent_cells > 16 * rows + 1_000_000
