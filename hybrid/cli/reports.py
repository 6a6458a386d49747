"""What `hybrid info` and `list` report, as plain rows."""

import importlib.metadata
import inspect
import platform
from collections.abc import Sequence

import torch

from hybrid.core import dispatch, fast_call, registry
from hybrid.core.op import find_op, ops_by_name
from hybrid.measure.benchmark import Row
from hybrid.ptx import PtxError, driver
from hybrid.ptx.assembler import assemblers
from hybrid.ptx.nvrtc.library import nvrtc
from hybrid.ptx.targets import version_text
from hybrid.runtime import private, probes
from hybrid.runtime.strides import dtype_name
from hybrid.runtime.version import VERSION


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, where torch serves every op"


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvrtc_version() -> str | None:
    try:
        return version_text(nvrtc().version)
    except PtxError:
        return None


def environment() -> Row:
    gpus = [driver.active.info(index) for index in range(driver.active.device_count())]
    usable = any(gpu.arch >= 80 for gpu in gpus)
    compiler = _nvrtc_version()
    runs = {"triton": usable and dispatch.has_triton(), "ptx": usable, "cuda": usable and bool(compiler), "torch": True}
    return {
        "hybrid": VERSION,
        "python": platform.python_version(),
        **{name: _version(name) for name in ("torch", "triton", "cuda-bindings")},
        "ptxas_reads_ptx": version_text(assemblers()[-1][0]) if assemblers() else None,
        "nvrtc": compiler,
        "gpus": [{**gpu._asdict(), "ptx_version": version_text(gpu.ptx_version)} for gpu in gpus],
        "backends": [backend for backend, able in runs.items() if able],
        "plain_parts": (failures := private.resolve_all()),
        "call_path": _call_path(failures),
    }


def _call_path(failures: dict[str, str]) -> str:
    if probes.plain_is_asked_for():
        return f"plain, as {probes.VARIABLE} asks"
    if not fast_call.is_available():
        return "plain"
    return "fast, with plain parts" if failures else "fast"


def _dtype_name(dtype: torch.dtype | None) -> str:
    return dtype_name(dtype) if dtype else "any"


def kernels(names: Sequence[str], backend: str | None) -> list[Row]:
    if backend not in (None, *registry.BACKENDS):
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(registry.BACKENDS)}")
    rows: dict[tuple[str, str], Row] = {}
    for op in map(find_op, names or ops_by_name):
        for entry in registry.list(op.module, op.name, backend):
            if backend or entry.function is not op.call_reference:
                facts = {"module": op.module, "op": op.name, "backend": entry.label, "entry": entry.entry_point}
                row = rows.setdefault((op.name, entry.label), {**facts, "min_arch": entry.min_arch, "dtypes": []})
                row["dtypes"].append(_dtype_name(entry.id.dtype))
    return list(rows.values())


def op_table() -> str:
    lines = ["| op | does | kernels |", "|---|---|---|"]
    public = (op for op in ops_by_name.values() if op.module == "ops")
    for op in sorted(public, key=lambda op: op.reference.__module__):  # by family, whatever was imported first
        bare = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
        summary = " ".join((inspect.getdoc(op.reference) or "").split("\n\n")[0].split())
        backends = ", ".join(row["backend"] for row in kernels([op.name], None))
        lines.append(f"| `{op.name}{inspect.Signature(bare)}` | {summary} | {backends} |")
    return "\n".join(lines)
