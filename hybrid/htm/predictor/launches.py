"""Launches of the PTX in kernels_ptx/predictor/, which is assembled for each configuration."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from hybrid.htm.predictor.layout import HISTORY_AT, Spec
from hybrid.ptx.shipped import shipped
from hybrid.runtime.strides import ceil_div, round_up

_THREADS = 256  # with 32 buckets and the default HTM, a thread then has all its ten loads in flight at once


def rows_defines(spec: Spec) -> dict[str, Any]:
    return {"COLUMNS": spec.columns, "ACTIVE": spec.active, "CELLS": spec.cells, "CONTEXTS": spec.contexts}


def steps_defines(spec: Spec, horizons: int) -> dict[str, Any]:
    lanes = round_up(spec.buckets, 32)
    groups = max(1, _THREADS // lanes)
    return {
        "ROWS": spec.rows,
        "WIDTH": spec.width,
        "BUCKETS": spec.buckets,
        "CATEGORICAL": int(spec.categorical),
        "HORIZONS": horizons,
        "LONGEST": spec.longest,
        "STEP_SIZE": f"0f{int(spec.step_size.view(np.uint32)):08X}",
        "HISTORY_AT": 4 * HISTORY_AT,
        "WEIGHTS_AT": 4 * spec.weights_at,
        "RECORD_BYTES": 4 * spec.words,
        "LANES": lanes,
        "GROUPS": groups,
        "THREADS": lanes * groups,
        "WARPS_A_GROUP": lanes // 32,
        "GROUP_BYTES": 4 * lanes,
        "ROW_BYTES": 4 * spec.buckets,
        "LIST_BYTES": 4 * spec.width,
        "LAST_BUCKET": spec.buckets - 1,
    }


def plan(state: Tensor, columns: Tensor, *args: Any) -> Callable[..., Tensor]:
    """One launch that walks the steps, after one that finds all their rows. Without cells, the columns are the rows."""
    spec, (streams, horizons, _), items = Spec(*args[-2]), state.shape, columns.numel()
    if not items:
        return lambda state, *args: state
    defines, steps = steps_defines(spec, horizons), columns.shape[1]
    walk, block = shipped("predictor/steps.ptx", **defines)["predictor_steps"], (defines["LANES"], defines["GROUPS"])
    select = shipped("predictor/rows.ptx", **rows_defines(spec))["predictor_rows"] if spec.contexts else None

    def launch(state: Tensor, columns: Tensor, cells: Tensor | None, *rest: Any) -> Tensor:
        *tensors, _, learn = rest
        rows = columns
        if select is not None:
            rows = columns.new_empty(2 * items)
            select.launch(ceil_div(items, _THREADS), _THREADS, columns, cells, rows, items)
        walk.launch(streams * horizons, block, state, rows, *tensors, steps, int(learn))
        return state

    return launch
