"""The two ops around HTM's step. They check shapes, and `novelty_score` trusts what `novelty_encode` wrote."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid.anomaly.novelty import encoding, judging, launches, layout
from hybrid.core.op import define_op
from hybrid.core.samples import Make
from hybrid.htm.op_checks import expect_layout
from hybrid.htm.reference import editing
from hybrid.runtime.strides import allocator


def _layouts(series: int, rows: int) -> dict[str, tuple[Any, ...]]:
    """Each argument's dtype and sizes."""
    return {
        **{name: (dtype, series, *shape) for name, (dtype, *shape) in layout.SHAPES.items()},
        **dict.fromkeys(("values", "seconds"), (torch.float64, series, rows)),
        **dict.fromkeys(("lengths", "counts"), (torch.int64, series)),
        "rows": (torch.float64, series, rows, len(layout.ROW)),
        "columns": (torch.int32, series, rows, layout.ACTIVE),
        "anomalies": (torch.float32, series, rows),
        "scores": (torch.float32, 2, series, rows),
        "flags": (torch.uint8, 2, series, rows),
    }


def _check(names: tuple[str, ...], *tensors: Any) -> None:
    given = dict(zip(names, tensors, strict=True))
    if not isinstance(given["rows"], Tensor) or given["rows"].ndim != 3:
        raise TypeError("rows must be a tensor of three dimensions")
    expected, device = _layouts(*given["rows"].shape[:2]), given["rows"].device
    for name, tensor in given.items():
        if tensor is not None or name != "lengths":
            dtype, *shape = expected[name]
            expect_layout(name, tensor, dtype, shape, device)


def output_allocators(device: torch.device, series: int, rows: int) -> list[Callable[[], Tensor]]:
    """For the last five arguments of `novelty_encode`."""
    layouts = _layouts(series, rows)
    return [allocator(device, layouts[name][1:], layouts[name][0]) for name in _ENCODE[4:]]


def _encode(
    encoder: Tensor, values: Tensor, seconds: Tensor, lengths: Tensor | None, rows: Tensor, columns: Tensor,
    counts: Tensor, scores: Tensor, flags: Tensor,
) -> Tensor:  # fmt: skip
    """Packs each series' `counts` present values into `rows` and `columns`, as signals and as HTM's input.

    `scores` (the score, and the raw anomaly) and `flags` (missing, and the reason) get what holds for the other rows.
    """
    _check(_ENCODE, encoder, values, seconds, lengths, rows, columns, counts, scores, flags)
    given, times = values.cpu().numpy(), seconds.cpu().numpy()
    with editing(encoder, rows, columns, counts, scores, flags) as (states, packed, active, found, score, flag):
        score[:], flag[:] = np.nan, 0
        for at, length in enumerate([values.shape[1]] * len(values) if lengths is None else lengths.clamp(0).tolist()):
            own = given[at, :length], times[at, :length], packed[at], active[at], score[0, at], flag[:, at]
            found[at] = encoding.encode(states[at], *own)
    return encoder


def _score(
    tally: Tensor, history: Tensor, minutes: Tensor, maxima: Tensor, rows: Tensor, anomalies: Tensor, counts: Tensor,
    scores: Tensor, flags: Tensor,
) -> Tensor:  # fmt: skip
    """Scores and learns the rows that `novelty_encode` packed, given HTM's `anomalies` for them."""
    _check(_SCORE, tally, history, minutes, maxima, rows, anomalies, counts, scores, flags)
    packed, raws = rows.cpu().numpy(), anomalies.cpu().numpy()
    with editing(tally, history, minutes, maxima, scores, flags) as (*states, score, flag):
        for at, count in enumerate(counts.tolist()):
            if count > 0:
                own = packed[at, :count], raws[at, :count], score[:, at], flag[1, at]
                judging.score(states[0][at], states[1][at], states[2][at], states[3][at], *own)
    return tally


def _encode_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for lengths in (None, make.integers(70, 2)):
        values, state = make(2, 70, dtype=torch.float64), layout.new_state([None, [0, 9]], [0, 9], make.device)
        values[0, 40:48], values[1] = torch.nan, values[1].abs().cumsum(0)
        seconds = torch.arange(140.0, dtype=torch.float64, device=make.device).view(2, 70) * 7200
        outputs = [new().zero_() for new in output_allocators(values.device, *values.shape)]
        yield state["encoder"], values, seconds, lengths, *outputs


def _score_samples(make: Make) -> Iterator[tuple[Any, ...]]:
    for sample in _encode_samples(make):
        _encode(*sample)
        _, *state = layout.new_state([None, None], [0, 0], make.device).values()
        yield *state, sample[4], make.integers(9, 2, 70) / 8, *sample[6:]


_ENCODE = "encoder", "values", "seconds", "lengths", "rows", "columns", "counts", "scores", "flags"
_SCORE = "tally", "history", "minutes", "maxima", "rows", "anomalies", "counts", "scores", "flags"
novelty_encode = define_op(
    "novelty_encode",
    _encode,
    module="anomaly",
    mutates=("encoder", *_ENCODE[4:]),
    check=functools.partial(_check, _ENCODE),
    samples=_encode_samples,
    opaque=True,
)
novelty_score = define_op(
    "novelty_score",
    _score,
    module="anomaly",
    mutates=(*_SCORE[:4], "scores", "flags"),
    check=functools.partial(_check, _SCORE),
    samples=_score_samples,
    opaque=True,
)
novelty_encode.register("ptx", entry="novelty_encode", planned=True)(launches.plan_encode)
novelty_score.register("ptx", entry="novelty_score", planned=True)(launches.plan_score)
