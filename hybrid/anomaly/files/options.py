"""What a user may say about the files and the model. None means: find out, or take the default."""

import codecs
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    time: tuple[str, ...] | None = None  # one column, a date and a time of day, or () for none
    values: tuple[str, ...] | None = None
    series: str | tuple[str, ...] | None = None  # the column, or columns, that tell series apart; () for none
    date_order: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    delimiter: str | None = None
    header_line: int | None = None  # 0: there is no header
    encoding: str | None = None
    ignore: tuple[str, ...] | None = None  # columns that are neither the time nor values

    def __post_init__(self) -> None:
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise ValueError(f"--date-order is dmy, mdy or ymd, not {self.date_order!r}")
        if self.decimal not in (None, "point", "comma"):
            raise ValueError(f"--decimal is point or comma, not {self.decimal!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"--delimiter is one character other than a quote, not {self.delimiter!r}")
        if self.header_line is not None and self.header_line < 0:
            raise ValueError("--header-line counts from 1; 0 means that there is no header")
        if self.time and len(self.time) > 2:
            raise ValueError("give --time once, or twice for a date and a time of day")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"unknown --encoding {self.encoding!r}; try utf-8, cp1252 or shift_jis") from None

    @property
    def series_columns(self) -> tuple[str, ...] | None:
        return (self.series,) if isinstance(self.series, str) else self.series


@dataclass(frozen=True)
class Model:
    """The arguments of `AnomalyDetector`."""

    preset: str | None = None
    value_range: tuple[float, float] | None = None
    probation: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.value_range and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise ValueError("--range takes two finite numbers, the lower first")
