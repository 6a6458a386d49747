"""Launching the kernels of kernels_ptx/weights/."""

import torch
from torch import Tensor

from hybrid.ptx.shipped import shipped
from hybrid.runtime.faults import FaultRecord
from hybrid.weights.batch import Rows

THREADS = 256
BLOCK = (THREADS, 1, 1)
# Every call launches the poison kernel and almost none needs it, so its grid is small enough to be one wave.
_POISON_THREADS = 256 * THREADS

# The defines of types.ptx, by the role of a tensor and its dtype. The defaults are int32 and float64.
OTHER_TYPES: dict[tuple[str, torch.dtype], dict[str, object]] = {
    ("ids", torch.int64): {"ID": "s64", "ID_BYTES": 8},
    ("nodes", torch.int64): {"NODE": "s64", "NODE_BYTES": 8},
    ("probs", torch.float32): {"PROB": "f32", "PROB_BYTES": 4, "WIDEN_PROB": "cvt.f64.f32"},
    ("tables", torch.float32): {"REAL": "f32", "REAL_BYTES": 4, "TO_REAL": "cvt.rn.f32.f64"},
}


def launch(kernel: str, threads: int, *args: Tensor | int | None, **dtypes: torch.dtype) -> None:
    """Runs `weights_<kernel>` on at least that many threads, built for the dtypes of ids, nodes, probs and tables."""
    if threads:
        defines = {name: text for role in dtypes.items() for name, text in OTHER_TYPES.get(role, {}).items()}
        module = shipped(f"weights/{kernel}.ptx", **defines)
        module[f"weights_{kernel}"].launch(-(-threads // THREADS), THREADS, *args)


def strided(rows: Rows | Tensor | None) -> tuple[Tensor | None, int]:
    """An argument as the kernels take it: a pointer and the distance between rows, which is 0 if they share it."""
    data = rows.data if isinstance(rows, Rows) else rows
    return data, 0 if data is None or data.shape[0] == 1 else data.shape[1]


def poison_if_faulted(log_true: Tensor, log_false: Tensor, record: FaultRecord) -> None:
    items = log_true.numel()
    launch("poison", min(items, _POISON_THREADS), log_true, log_false, items, record.word, tables=log_true.dtype)
