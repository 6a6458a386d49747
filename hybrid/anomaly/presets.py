"""What a detector runs for each series, and how it turns that into one score."""

import math
from dataclasses import dataclass, replace

from hybrid.anomaly.likelihood import ALARM_Z
from hybrid.htm.config import Config

VALUE_BITS = 400
TIME_BITS = 54
MOST_SMOOTHING = 64
_MOST_WINDOW = 32  # sums of squares then stay within int64
_CONFIG = Config(input_bits=VALUE_BITS + TIME_BITS)


@dataclass(frozen=True)
class Member:
    """One of a series' models. Each has a seed of its own."""

    buckets: float = 130 / 1.4  # across the series' range
    time_of_day: bool = True
    smoothing: int = 1  # it sees the mean of this many rows

    def __post_init__(self) -> None:
        if not 1 <= self.buckets < math.inf:
            raise ValueError(f"buckets must be at least 1, not {self.buckets}")
        if self.smoothing not in [1 << power for power in range(MOST_SMOOTHING.bit_length())]:
            raise ValueError(f"smoothing must be a power of two up to {MOST_SMOOTHING}, not {self.smoothing}")


@dataclass(frozen=True)
class Preset:
    members: tuple[Member, ...] = (Member(),)  # their raw anomalies are averaged
    window: int = 10  # rows in the recent mean
    alarm_z: float = ALARM_Z  # the deviations that score 0.5, which is an alarm
    quiet_rows: int = 1  # after an alarm, another within this many rows scores 0.3
    quiet_range_rule: bool = False  # whether that goes for the range rule's alarms too
    config: Config = _CONFIG

    def __post_init__(self) -> None:
        if not self.members:
            raise ValueError("a preset needs at least one member")
        if not isinstance(self.window, int) or not 1 <= self.window <= _MOST_WINDOW:
            raise ValueError(f"window must be from 1 to {_MOST_WINDOW} rows, not {self.window}")
        if not 0 < self.alarm_z < math.inf:
            raise ValueError(f"alarm_z must be positive, not {self.alarm_z}")
        if not isinstance(self.quiet_rows, int) or not 0 <= self.quiet_rows < 1 << 31:
            raise ValueError(f"quiet_rows must be a whole number, 0 or more, not {self.quiet_rows}")
        if self.config.input_bits != _CONFIG.input_bits:
            raise ValueError(f"a preset's config needs input_bits={_CONFIG.input_bits}, not {self.config.input_bits}")


# Their false surprises differ and average out. The smoothed ones see slow shifts that noise hides from the rest.
_VIEWS = (
    Member(46, time_of_day=False),
    Member(46),
    Member(93, time_of_day=False),
    Member(93),
    Member(186, time_of_day=False, smoothing=32),
    Member(186, time_of_day=False, smoothing=64),
)

PRESETS = {
    "default": Preset(),
    "best": Preset(
        members=_VIEWS * 2,
        alarm_z=3.4,
        quiet_rows=16,
        quiet_range_rule=True,
        config=replace(_CONFIG, max_segments=16_384),  # noise fills a pool faster without the time of day
    ),
}
