"""What `hybrid tune` does: tunes ops on their declared benchmark inputs, and lists or clears what is stored."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hybrid.core import dispatch, tuning_file, tuning_keys
from hybrid.core.dispatch import BackendNotSupported
from hybrid.core.op import Op, find_op, ops_by_name
from hybrid.core.samples import Make
from hybrid.measure import benchmark
from hybrid.measure.benchmark import Row
from hybrid.measure.tuning import tune_call
from hybrid.runtime.strides import dtype_name

DTYPES = ("float32", "bfloat16")
ELEMENTS = tuple(4**power for power in range(7, 14))  # the middle of each size class from 16K to 64M


class Case(NamedTuple):
    op: Op
    dtype: torch.dtype
    size: int  # bytes of an input
    gradient: bool

    def arguments(self, device: torch.device) -> tuple[Any, ...]:
        assert self.op.bench
        args = self.op.bind(*self.op.bench(Make(device, self.dtype), self.size))
        for value in args if self.gradient else ():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.requires_grad_()
        return args

    def row(self) -> Row:
        dtype = dtype_name(self.dtype)
        return {"op": self.op.name, "dtype": dtype, "mib": self.size / 2**20, "pass": _pass_name(self.gradient)}


def _pass_name(gradient: bool) -> str:
    return "forward+backward" if gradient else "forward"


def cases(names: Sequence[str], dtypes: Sequence[str], mibs: Sequence[float], backward: bool) -> Iterator[Case]:
    """Empty sequences stand for the defaults."""
    sizes = sorted(set(map(benchmark.input_bytes, mibs)))
    floats = list(dict.fromkeys(map(benchmark.float_dtype, dtypes or DTYPES)))
    for op in dict.fromkeys(benchmark.benchmarked_ops(names)):
        # A gradient that comes from the reference costs the same on every backend.
        trains = backward and (op.backward or op.composite)
        for dtype in floats:
            for size in sizes or [count * dtype.itemsize for count in ELEMENTS]:
                yield from (Case(op, dtype, size, gradient) for gradient in ((False, True) if trains else (False,)))


def prepare(chosen: Sequence[Case], device: torch.device) -> Path:
    """Raises unless some kernel can run and the results can be saved. Returns the file."""
    obstacles = [dispatch.why_no_kernel_runs(op, device) for op in dict.fromkeys(case.op for case in chosen)]
    if all(obstacles):
        why = obstacles[0] if device.type == "cuda" else "torch sees no GPU"
        raise BackendNotSupported(f"nothing to tune: no kernel can run here ({why}), so torch serves every call")
    return tuning_file.usable_location()


def run(case: Case, device: torch.device) -> list[Row]:
    """One row, or none where the op has no such pass."""
    row: Row = {**case.row(), "winner": None, "ms": None, "untuned": None, "speed_up": None, "note": None}
    try:
        with torch.set_grad_enabled(case.gradient):
            args = case.arguments(device)
            if case.gradient and not dispatch.needs_gradient(case.op, args):
                return []
            result = tune_call(case.op, args)
    except torch.OutOfMemoryError:
        return [row | {"note": "skipped: with its float64 reference, it does not fit on the GPU"}]
    measured = result.measurements
    if measured[result.winner].ms is None:
        return [row | {"note": f"skipped: {result.unsaved}"}]
    if result.unsaved:
        raise OSError(f"the tuning of {case.op.name} is not saved: {result.unsaved}")
    untuned = dispatch.select(case.op, args, "auto", tuned=False).kernel.label
    ms, before = measured[result.winner].ms, measured[untuned].ms
    faults = _faults_text({label: each.fault for label, each in measured.items() if each.fault})
    speed_up = before / ms if before and ms else None
    return [row | {"winner": result.winner, "ms": ms, "untuned": untuned, "speed_up": speed_up, "note": faults}]


def _faults_text(faults: dict[str, str]) -> str | None:
    return "; ".join(f"{label} is ruled out: {why}" for label, why in faults.items()) or None


def _stored(names: Sequence[str]) -> tuning_file.Choices:
    """A name may be that of a user's op, which only the file knows."""
    choices = tuning_file.read(tuning_file.required_location())
    for name in set(names) - {key.op for key in choices}:
        find_op(name)
    return {key: tuned for key, tuned in choices.items() if not names or key.op in names}


def stored(names: Sequence[str]) -> list[Row]:
    return [
        {
            "op": key.op,
            "pass": _pass_name(key.gradient),
            "size_class": key.size_class,
            "winner": tuned.winner,
            "ms": dict(sorted(tuned.ms.items(), key=lambda pair: (pair[1], pair[0]))),
            "gpu": key.gpu,
            "note": _staleness(key, tuned) or _faults_text(tuned.faults),
        }
        for key, tuned in _stored(names).items()
    ]


def _staleness(key: tuning_file.Key, tuned: tuning_file.Tuned) -> str | None:
    if key.versions != tuning_keys.versions():
        return f"unused: tuned with {key.versions}"
    if key.op in ops_by_name and tuned.code != tuning_keys.fingerprint(ops_by_name[key.op]):
        return "unused: tuned with other kernels"
    return None


def clear(names: Sequence[str]) -> int:
    if names:
        _stored(names)
    return tuning_file.clear(names)
