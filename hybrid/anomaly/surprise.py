"""The method of `default` and `best`: how unlikely HTM's recent surprise is, and the range rule."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from hybrid.anomaly import scoring
from hybrid.anomaly.interface import Rows, State
from hybrid.anomaly.presets import Preset
from hybrid.anomaly.results import Detections, Reason
from hybrid.htm.modules import HTM


class SurpriseMethod:
    version, probation, measures_intervals, allocates_first = 1, 750, False, False
    signed_fields: tuple[str, ...] = ()

    def __init__(self, preset: Preset) -> None:
        self.preset, self.models = preset, len(preset.members)

    def new_model(self, series: int, seed: int, device: torch.device) -> HTM:
        seeds = scoring.member_seeds(self.preset, seed) * series
        return HTM(self.preset.config, streams=len(seeds), seed=seeds, device=device)

    def new_state(self, ranges: list[list[float] | None], probations: list[int], device: torch.device) -> State:
        return scoring.new_state(self.preset, ranges, probations, device)

    def rows_seen(self, state: State) -> Tensor:
        return state["rows_seen"]

    def scratch_bytes(self, series: int, rows: int) -> int:
        return scoring.scratch_bytes(self.preset, series, rows)

    def advance(self, model: HTM, state: State, seed: int, rows: Rows) -> Detections:
        values, seconds, lengths = rows
        given = torch.ones_like(values, dtype=torch.bool)
        if lengths is not None:
            given = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        present = given & values.isfinite()
        # Move the rows that are present to the front, and their scores back.
        order, counts = present.byte().argsort(dim=1, descending=True, stable=True), present.sum(1)
        piece = scoring.Piece(self.preset, state, values.gather(1, order), counts)
        bits = piece.encode(seed, seconds.gather(1, order))
        found = piece.score(model(bits, lengths=counts.repeat_interleave(self.models), validate=False).anomaly)
        state.update(piece.state, rows_seen=state["rows_seen"] + given.sum(1))
        unpacked = torch.empty_like(found).scatter_(2, order.expand_as(found), found)
        score, raw, htm_score = unpacked.masked_fill(~present, math.nan)
        reason = torch.where(score > htm_score, int(Reason.RANGE), int(Reason.SEQUENCE)) * present
        return Detections(score, raw, given & ~present, htm_score, reason.byte())

    def settings(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self.preset)
        del settings["config"]  # saved with the model
        return settings
