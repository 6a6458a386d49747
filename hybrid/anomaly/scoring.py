"""The detector's arithmetic, on all rows of all series at once: resolution, encoding, likelihood and the range rule."""

import math

import torch

from hybrid.anomaly import likelihood
from hybrid.anomaly.interface import State
from hybrid.anomaly.presets import MOST_SMOOTHING, TIME_BITS, VALUE_BITS, Preset
from hybrid.htm.encoders import DateEncoder, RandomScalarEncoder, divide

_RANGE_TOLERANCE = 0.05
_RANGE_PROBATION = 100  # rows; before that, new extremes are common
_REPEAT_SCORE = 0.3
# Of a guessed range, from the first value. With more of either, bursty series fill the default pool of segments.
_LINEAR_SHARE = 0.75
_SHARE_A_DOUBLING = 1 / 16
_EXPONENT_BITS = 0x7FF << 52
_BITS_OF_ONE = 0x3FF << 52


def member_seeds(preset: Preset, seed: int) -> list[int]:
    return [(seed * len(preset.members) + member) % (1 << 32) for member in range(len(preset.members))]


def new_state(preset: Preset, ranges: list[list[float] | None], probations: list[int], device: torch.device) -> State:
    def filled(value: float, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full((len(ranges), *shape), value, dtype=dtype, device=device)

    history = likelihood.history_rows(preset.window)
    # Half of a range never overflows.
    known = [pair[1] / 2 - pair[0] / 2 if pair else 0.0 for pair in ranges]
    return {
        "rows_seen": filled(0, torch.int64),
        "rows_scored": filled(0, torch.int64),
        "probation": torch.tensor(probations, dtype=torch.int64, device=device),
        "known_half_range": torch.tensor(known, dtype=torch.float64, device=device),  # 0 if unknown
        "early_half_range": filled(0, torch.float64),
        "negated_low": filled(-math.inf, torch.float64),
        "high": filled(-math.inf, torch.float64),
        "first_value": filled(0, torch.float64),
        "quiet_until": filled(0, torch.int64),
        "htm_quiet_until": filled(0, torch.int64),
        "values": filled(0, torch.float64, MOST_SMOOTHING),
        "raw": filled(0, torch.int32, history),
        "changed": filled(0, torch.uint8, history),
    }


def scratch_bytes(preset: Preset, series: int, rows: int) -> int:
    """About the most that `Piece.score` holds at once: 8 int64 for each remembered row, and 32 for each new one."""
    return series * 64 * (likelihood.history_rows(preset.window) + 4 * rows)


def _continue(state: State, key: str, new: torch.Tensor) -> torch.Tensor:
    """The remembered rows, then the new ones."""
    return torch.cat([state[key].view(len(new), -1), new.to(state[key].dtype)], 1)


def _compress(shares: torch.Tensor) -> torch.Tensor:
    """Linear near 0, and logarithmic beyond. A float's bits are a logarithm that every device agrees on."""
    sizes = shares.abs()
    doublings = ((sizes * (1 / _LINEAR_SHARE)).view(torch.int64) - _BITS_OF_ONE).double() * 2.0**-52
    return torch.where(sizes > _LINEAR_SHARE, _LINEAR_SHARE + doublings * _SHARE_A_DOUBLING, sizes).copysign(shares)


class Piece:
    """The next rows of all series, of which each has `counts`. `state` becomes the state after them."""

    def __init__(self, preset: Preset, state: State, values: torch.Tensor, counts: torch.Tensor) -> None:
        self.preset, self.values, self.counts = preset, values.nan_to_num(0, 0, 0), counts[:, None]
        self.seen, self.probation = state["rows_scored"][:, None], state["probation"][:, None]
        self.numbers = torch.arange(values.shape[1], device=values.device) + self.seen
        self.state = dict(state, rows_scored=state["rows_scored"] + counts)

        first = self.values[:, 0].where(state["rows_scored"] == 0, state["first_value"])
        self.state["first_value"] = first
        self.state["values"] = state["values"].where(self.seen > 0, first[:, None])
        self.with_past = self._carry("values", self.values)
        # Each is 1 + rows long: before each row, and after the last.
        self.low = -self._carry_maximum("negated_low", -self.values)
        self.high = self._carry_maximum("high", self.values)
        self.half_range = self.high * 0.5 - self.low * 0.5

    def _keep_end(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        kept = torch.arange(self.state[key][0].numel(), device=rows.device) + self.counts
        self.state[key] = rows.gather(1, kept).view_as(self.state[key])
        return rows

    def _carry(self, key: str, new: torch.Tensor) -> torch.Tensor:
        return self._keep_end(key, _continue(self.state, key, new))

    def _carry_maximum(self, key: str, new: torch.Tensor) -> torch.Tensor:
        return self._keep_end(key, _continue(self.state, key, new).cummax(1).values)

    def _smoothed(self, rows: int) -> torch.Tensor:
        """The mean of the last `rows` values, added in pairs so that the order is the same in every call."""
        means = self.with_past[:, MOST_SMOOTHING - rows + 1 :]
        for power in range(rows.bit_length() - 1):
            means = means[:, 1 << power :] * 0.5 + means[:, : -(1 << power)] * 0.5
        return means

    def encode(self, seed: int, seconds: torch.Tensor) -> torch.Tensor:
        """Bits for each model: [series x members, rows, bits]."""
        # An unknown range follows the values until the probation is over and they have moved at all.
        following = (self.numbers < self.probation) | (self.half_range[:, :-1] <= 0)
        early = self._carry_maximum("early_half_range", self.half_range[:, 1:].where(following, 0))[:, 1:]
        # Each change makes all values look new, so it moves only in powers of two.
        guess = (early.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
        known, first = self.state["known_half_range"][:, None], self.state["first_value"][:, None]

        shares = {}  # values in units of the range
        for rows in {member.smoothing for member in self.preset.members}:
            quarters = self._smoothed(rows) * 0.25
            # The logarithm keeps a series that outgrows its early range from turning into noise.
            live = _compress((quarters - first * 0.25) / guess).where(guess > 0, 0)
            shares[rows] = torch.where(known > 0, quarters / known * 2, live).nan_to_num()

        members, time_of_day = self.preset.members, DateEncoder(TIME_BITS)(seconds)
        bits = time_of_day.new_zeros((len(seconds), len(members), seconds.shape[1], VALUE_BITS + TIME_BITS))
        for index, (member, key) in enumerate(zip(members, member_seeds(self.preset, seed), strict=True)):
            encoder = RandomScalarEncoder(1 / member.buckets, VALUE_BITS, seed=key)
            bits[:, index, :, :VALUE_BITS] = encoder(shares[member.smoothing])
            if member.time_of_day:
                bits[:, index, :, VALUE_BITS:] = time_of_day
        return bits.flatten(0, 1)

    def _damp_repeats(self, key: str, scores: torch.Tensor, alarms: torch.Tensor) -> torch.Tensor:
        quiet_until = self._carry_maximum(key, (self.numbers + 1 + self.preset.quiet_rows) * alarms)
        return scores.masked_fill(alarms & (self.numbers < quiet_until[:, :-1]), _REPEAT_SCORE)

    def _out_of_range(self) -> torch.Tensor:
        margin = self.half_range[:, :-1] * (2 * _RANGE_TOLERANCE)
        outside = (self.values > self.high[:, :-1] + margin) | (self.values < self.low[:, :-1] - margin)
        return outside & (self.numbers >= self.probation.clamp(1, _RANGE_PROBATION))

    def score(self, anomaly: torch.Tensor) -> torch.Tensor:
        """From the models' anomalies, float32 [3, series, rows]: score, raw, and the score without the range rule."""
        fixed = (anomaly.double() * likelihood.RAW_ONE).round().long()
        raw = fixed.unflatten(0, (len(self.values), -1)).sum(1) // len(self.preset.members)
        changed = self._carry("changed", self.values != self.with_past[:, MOST_SMOOTHING - 1 : -1])
        z = likelihood.z_scores(self._carry("raw", raw), changed, self.seen, self.probation, self.preset.window)
        scores = likelihood.tail_score(z * (likelihood.ALARM_Z / self.preset.alarm_z))

        alarms, outside = z >= self.preset.alarm_z, self._out_of_range()
        htm_score = self._damp_repeats("htm_quiet_until", scores, alarms)
        if self.preset.quiet_range_rule:
            score = self._damp_repeats("quiet_until", scores.masked_fill(outside, 1), alarms | outside)
        else:
            score = htm_score.masked_fill(outside, 1)
        return torch.stack([score, divide(raw.double(), likelihood.RAW_ONE), htm_score]).float()
