"""What a detector returns."""

import dataclasses
import enum

import torch


class Reason(enum.IntEnum):
    """Why a row scored high. The kernels write these numbers."""

    NONE = 0
    PATTERN = 1
    TIME_OF_DAY = 2
    CHANGE = 3
    HIGH = 4
    LOW = 5
    SEQUENCE = 6
    OUTAGE = 7
    RANGE = 8


OF_RATE = 16  # added to a reason where the series is a counter
_WORDS = {
    Reason.NONE: "",
    Reason.PATTERN: "unlike any earlier stretch",
    Reason.TIME_OF_DAY: "unusual for the time of day",
    Reason.CHANGE: "unlike the recent rows",
    Reason.HIGH: "above the usual level",
    Reason.LOW: "below the usual level",
    Reason.SEQUENCE: "not in the sequence that HTM expected",
    Reason.OUTAGE: "no values for much longer than usual",
    Reason.RANGE: "outside the range so far",
}


def in_words(reason: int) -> str:
    words = _WORDS[Reason(reason % OF_RATE)]
    return f"its rate is {words}" if reason > OF_RATE else words


@dataclasses.dataclass(frozen=True)
class Detections:
    """Each [series, rows]. The scores are float32 from 0 to 1, and NaN past a series' length.

    They are NaN where a value is missing too, except that `novelty` scores the rows of an outage.
    """

    score: torch.Tensor
    raw: torch.Tensor  # the share of active columns that were not predicted
    missing: torch.Tensor
    htm_score: torch.Tensor  # the score without the range rule, which `novelty` does not have
    reason: torch.Tensor | None = None  # uint8, for `why`

    def why(self, series: int, row: int) -> str:
        """In words, what contributed most to that row's score. It is empty for a row without a score."""
        return "" if self.reason is None else in_words(int(self.reason[series, row]))
