"""Records a release's API in api.json. In a checkout of the release: `PYTHONPATH=. python PATH/TO/write_api.py`."""

import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import surface

import hybrid

CHECKOUT = Path(hybrid.__file__).parents[1]
# Offered in other ways: the version, the console script, and the parts of a `Preset`.
OTHER_NAMES = ("hybrid.__version__", "hybrid.cli.main", "hybrid.htm.presets.Member")


def exported_names():
    """Each `__all__`, and the contents of the two exported modules that have none."""
    packages = [each.name for each in pkgutil.walk_packages(hybrid.__path__, "hybrid.") if each.ispkg]
    for path in ("hybrid", "hybrid.registry", *packages):
        yield from (f"{path}.{name}" for name in getattr(importlib.import_module(path), "__all__", ()))
    for name, thing in vars(hybrid.htm.ops).items():
        if isinstance(thing, hybrid.op.Op):
            yield f"hybrid.htm.ops.{name}"
    yield from (f"hybrid.htm.encoders.{name}" for name in vars(hybrid.htm.encoders) if name.endswith("Encoder"))


def documented_names():
    """Each dotted name, as far as the first part that is not a module."""
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/*.py")):
        text = page.read_text()
        found = re.findall(r"(?<![\w./])hybrid(?:\.\w+)+", text)
        for path, names in re.findall(r"from (hybrid[\w.]*) import ([\w, ]+)", text):
            found += [f"{path}.{name.strip()}" for name in names.split(",")]
        for dotted in found:
            path = "hybrid"
            for part in dotted.split(".")[1:]:
                yield (path := f"{path}.{part}")
                if not inspect.ismodule(surface.imported(path)):
                    break


def describe_names(names):
    described, first_names = {}, {}
    for name in names:
        thing = surface.imported(name)
        first = first_names.setdefault(id(thing), name)
        described[name] = surface.describe(thing) if first == name else {"same_as": first}
    return described


def main():
    exported = set(exported_names())
    names = sorted({*exported, *documented_names(), *OTHER_NAMES})
    modules = {name.rpartition(".")[0] for name in names}
    modules |= {name for name in names if inspect.ismodule(surface.imported(name))}
    ops = sorted({(entry.id.op, entry.id.module) for entry in hybrid.registry.list()})
    api = {
        "modules": {path: getattr(importlib.import_module(path), "__all__", []) for path in sorted(modules)},
        "names": describe_names(names),
        "results": {call: surface.members(find()) for call, find in surface.RESULTS.items()},
        "ops": {op: {"module": module, "parameters": surface.parameters(surface.op_named(op))} for op, module in ops},
        "op_methods": surface.op_methods(),
        "commands": surface.commands(),
    }
    sections = [
        f'"{title}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entries.items()) + "\n}"
        for title, entries in api.items()
    ]
    Path(__file__).with_name("api.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
