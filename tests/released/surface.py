"""Describes names, ops and commands as plain data, for `write_api.py` to record and `test_api.py` to compare."""

import dataclasses
import importlib
import inspect
import pickle

import torch
import typer

import hybrid

OPERATORS = (
    "getitem setitem len iter contains and rand or ror xor rxor invert neg abs add radd sub rsub mul rmul "
    "truediv rtruediv floordiv rfloordiv mod rmod lshift rlshift rshift rrshift lt le gt ge"
)
SPECIAL_METHODS = {"__call__", *(f"__{name}__" for name in OPERATORS.split())}


def imported(dotted):
    """What `from path import name` gives."""
    path, _, name = dotted.rpartition(".")
    return getattr(__import__(path, fromlist=[name]), name)


def op_named(name):
    """Loads what the release wrote as the pickle of that op. No public function finds an op by name."""
    return pickle.loads(b"chybrid.op\nfind_op\n(V" + name.encode() + b"\ntR.")


def _result_class(function):
    return inspect.signature(function, eval_str=True).return_annotation


# Users read what these return, but never import or construct its class.
RESULTS = {
    "explain": lambda: type(hybrid.explain(hybrid.ops.softmax, torch.ones(2), -1)),
    "compare[backend]": lambda: type(hybrid.compare(hybrid.ops.softmax, torch.ones(2), -1)["torch"]),
    "tune": lambda: _result_class(hybrid.tune),
    "Kernel.occupancy": lambda: _result_class(hybrid.ptx.Kernel.occupancy),
    "HTMLayer.forward": lambda: _result_class(hybrid.nn.HTMLayer.forward),
    "Descriptor.scalar": lambda: type(hybrid.emit.Descriptor("kernel").scalar("a", torch.int32)),
    "Descriptor.variable": lambda: type(hybrid.emit.Descriptor("kernel").variable(0, torch.int32)),
    "Descriptor.binding": lambda: type(hybrid.emit.Descriptor("kernel").binding("x", torch.int32)),
}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "hybrid"


def _default(value):
    if dataclasses.is_dataclass(value):  # by field, so that it may gain one
        return {field.name: _default(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [_default(item) for item in value]
    return "a function" if inspect.isfunction(value) else repr(value)


def parameters(function, skip=0):
    """Each as [name, kind], with its default as a third item if it has one."""
    return [
        [each.name, each.kind.name.lower(), *([] if each.default is each.empty else [_default(each.default)])]
        for each in list(inspect.signature(function).parameters.values())[skip:]
    ]


def _member(owner, name):
    member = inspect.getattr_static(owner, name, None)
    if name in SPECIAL_METHODS - {"__call__"}:
        return {"kind": "operator"}
    if isinstance(member, classmethod | staticmethod):
        return {"kind": "class method", "parameters": parameters(getattr(owner, name))}
    if inspect.isfunction(member):
        return {"kind": "method", "parameters": parameters(member, skip=1)}
    return {"kind": "attribute"}


def members(owner):
    """Fields, properties and methods. Those that come from torch or Python are left to the base classes."""
    names = {name for base in filter(is_ours, owner.__mro__) for name in (*vars(base), *inspect.get_annotations(base))}
    return {name: _member(owner, name) for name in sorted(names) if name[0] != "_" or name in SPECIAL_METHODS}


def _describe_class(owner):
    # By their own names, since torch may move them.
    bases = [base.__name__ for base in owner.__mro__[:-1] if not is_ours(base)]
    described = {"kind": "class", "bases": dict.fromkeys(bases, True), "members": members(owner)}
    if any({"__init__", "__new__"} & vars(base).keys() for base in filter(is_ours, owner.__mro__)):
        described["parameters"] = parameters(owner)
    return described


def describe(thing):
    if inspect.ismodule(thing):
        return {"kind": "module"}
    if inspect.isclass(thing):
        return _describe_class(thing)
    if callable(thing):
        return {"kind": "callable", "parameters": parameters(thing)}
    return {"kind": type(thing).__name__}


def op_methods():
    @hybrid.elementwise
    def released_identity(x):
        return x

    return {"register": describe(hybrid.ops.softmax.register), "ptx": describe(released_identity.ptx)}


def _command(command):
    def facts(each):
        # Releases of click differ in how they mark an option that has no default.
        default = each.default if isinstance(each.default, bool | int | float | str) else None
        return {"required": each.required, "default": default, "values": each.nargs, "repeats": each.multiple}

    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    return {
        "arguments": {str(position): facts(each) for position, each in enumerate(arguments)},
        "options": {
            flag: {**facts(each), "switch": each.is_flag}
            for each in options
            for flag in (*each.opts, *each.secondary_opts)
        },
    }


def commands():
    group = typer.main.get_command(importlib.import_module("hybrid.cli").app)
    return {"hybrid": _command(group), **{f"hybrid {name}": _command(each) for name, each in group.commands.items()}}
