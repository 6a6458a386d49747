"""Turning the override on and off."""

import threading
from collections import Counter
from typing import Self

import torch

from hybrid.core.dispatch import has_triton
from hybrid.overriding import copies, norms, products, reductions, softmaxes
from hybrid.overriding.registration import register
from hybrid.overriding.routes import Wrapper
from hybrid.runtime import private

# For each op of ours, the operators of torch that it may serve.
OPERATORS: dict[str, dict[str, Wrapper]] = {
    "gemm": products.GEMM,
    "softmax": softmaxes.SOFTMAX,
    "log_softmax": softmaxes.LOG_SOFTMAX,
    "layer_norm": norms.LAYER_NORM,
    "rms_norm": norms.RMS_NORM,
    "logsumexp": reductions.LOGSUMEXP,
    "sum": reductions.SUM,
    "copy_": copies.COPY,
}
DISPATCH_KEY = "CUDA" if torch.version.cuda else None

_lock = threading.Lock()
_holders: Counter[str] = Counter()
_libraries: dict[str, torch.library.Library] = {}


class override_torch:
    """Makes torch's own ops run our kernels where those are clearly faster, in every thread, from this call on.

    It lasts until the end of its `with` block, or until `undo()`. Name some `ops`, such as "gemm", to take only those.
    An op is torch's again once every override that names it has ended, in whatever order.
    """

    def __init__(self, *ops: str) -> None:
        for op in ops:
            if not (isinstance(op, str) and op in OPERATORS):
                raise ValueError(f"override_torch cannot take {op!r}; choose from {', '.join(OPERATORS)}")
        self.ops = tuple(dict.fromkeys(ops or OPERATORS))
        self.active = False
        self._turn(True)

    def undo(self) -> None:
        self._turn(False)

    def __enter__(self) -> Self:
        self._turn(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<override_torch of {', '.join(self.ops)}: {'on' if self.active else 'undone'}>"

    @private.outside_compiled_code
    def _turn(self, on: bool) -> None:
        with _lock:
            if on == self.active:
                return
            if on and DISPATCH_KEY and has_triton():
                _libraries.update({op: register(OPERATORS[op], DISPATCH_KEY) for op in self.ops if not _holders[op]})
            self.active = on
            for op in self.ops:
                _holders[op] += 1 if on else -1
                if not _holders[op]:
                    _libraries.pop(op, None)
