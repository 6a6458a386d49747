"""Launches of the PTX in kernels_ptx/novelty/."""

import struct
from collections.abc import Callable
from typing import Any

from hybrid.anomaly.novelty import layout
from hybrid.anomaly.results import OF_RATE, Reason
from hybrid.ptx import driver
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import ceil_div

_SERIES_A_BLOCK = 32  # of the encoder: small blocks spread a few series over the GPU
_THREADS = 192  # of a series' block: three passes of seven lags each cover them all


def defines() -> dict[str, Any]:
    """The layout's numbers, and the offsets of its records' fields as E_, R_ and T_."""
    found: dict[str, Any] = {name: value for name, value in vars(layout).items() if type(value) is int}
    floats = {name: value for name, value in vars(layout).items() if type(value) is float}
    found |= {name: "0d" + struct.pack(">d", value).hex() for name, value in floats.items()}
    for prefix, record in (("E", layout.ENCODER), ("R", layout.ROW), ("T", layout.TALLY)):
        found |= {f"{prefix}_{name.upper()}": 8 * index for index, name in enumerate(record)}
    return found | {
        "E_BYTES": 8 * len(layout.ENCODER),
        "R_BYTES": 8 * len(layout.ROW),
        "T_RAWS": 8 * layout.RAWS.start,
        "T_PRODUCTS": 8 * layout.PRODUCTS.start,
        "T_BYTES": 8 * layout.PRODUCTS.stop,
        "HISTORY_BYTES": 8 * layout.HISTORY,
        "LAST_SLOT": layout.HISTORY - 1,
        "LAST_OFFSET": 8 * layout.HISTORY - 8,
        "MAXIMA_BYTES": 4 * layout.VIEWS * layout.BLOCKS,
        "VIEW_BYTES": 4 * layout.BLOCKS,
        "MINUTES_BYTES": 4 * layout.HISTORY,
        "COLUMN_BYTES": 4 * layout.ACTIVE,
        "DAILY_SPAN": 2 * layout.DAILY_SLACK,
        "NEAR_NIBBLES": sum(weight << 4 * kind for kind, weight in enumerate(layout.NEAR_WEIGHTS)),
        "FAR_NIBBLES": sum(weight << 4 * kind for kind, weight in enumerate(layout.FAR_WEIGHTS)),
        "OUTAGE": int(Reason.OUTAGE),
        "OF_RATE": OF_RATE,
        "THREADS": _THREADS,
        "WARPS": _THREADS // 32,
    }


def _plan(name: str, blocks: int, threads: int, tensors: tuple[Any, ...]) -> Callable[..., None]:
    series, rows, _ = tensors[4].shape  # both ops have their packed rows there
    if not series:
        return lambda *tensors: None
    kernel = shipped(f"novelty/{name}.ptx", **defines())[f"novelty_{name}"]
    return kernel.prepare(driver.active.device_of(tensors[0]), blocks, threads, 0, "o" * len(tensors), [series, rows])


def plan_encode(*tensors: Any) -> Callable[..., None]:
    return _plan("encode", ceil_div(len(tensors[0]), _SERIES_A_BLOCK), _SERIES_A_BLOCK, tensors)


def plan_score(*tensors: Any) -> Callable[..., None]:
    return _plan("score", len(tensors[0]), _THREADS, tensors)
