"""Where released programs and pickles still look for things that now live elsewhere."""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package takes its modules along.
MODULES = {
    "hybrid.dispatch": "hybrid.core.dispatch",
    "hybrid.emit.elementwise": "hybrid.fusion.decorator",
    "hybrid.faults": "hybrid.runtime.faults",
    "hybrid.htm.detector": "hybrid.anomaly.detector",
    "hybrid.htm.likelihood": "hybrid.anomaly.likelihood",
    "hybrid.htm.presets": "hybrid.anomaly.presets",
    "hybrid.inspection": "hybrid.measure.inspection",
    "hybrid.nn.attention": "hybrid.models.version_1",
    "hybrid.nn.causal_lm": "hybrid.models.version_1",
    "hybrid.nn.decoder": "hybrid.models.version_1",
    "hybrid.nn.forwards": "hybrid.models.version_1",
    "hybrid.nn.patching": "hybrid.models.patching",
    "hybrid.op": "hybrid.core.op",
    "hybrid.registry": "hybrid.core.registry",
    "hybrid.series": "hybrid.anomaly.files",
    "hybrid.tuning": "hybrid.measure.tuning",
}
# Public names of a package that come from a layer above it, which it may not import.
NAMES = {
    "hybrid.htm.AnomalyDetector": "hybrid.anomaly.detector",
    "hybrid.htm.Detections": "hybrid.anomaly.detector",
    "hybrid.nn.PatchReport": "hybrid.models.patching",
    "hybrid.nn.patch": "hybrid.models.patching",
}


def _new_name(name: str) -> str | None:
    package, _, module = name.rpartition(".")
    return MODULES.get(name) or (f"{MODULES[package]}.{module}" if package in MODULES else None)


class _Redirect(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _new_name(name) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(str(_new_name(module.__name__)))


def install() -> None:
    sys.meta_path.insert(0, _Redirect())
    for old, new in NAMES.items():
        package, _, name = old.rpartition(".")
        setattr(sys.modules[package], name, getattr(importlib.import_module(new), name))
    for old, new in MODULES.items():
        if new in sys.modules:  # so that it is an attribute of its package too
            importlib.import_module(old)
