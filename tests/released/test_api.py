"""Today's package offers all that api.json records of the release. It may offer more."""

import importlib
import json
from pathlib import Path

import pytest

import hybrid
from tests.released import surface

API = json.loads(Path(__file__).with_name("api.json").read_text())
BY_POSITION = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")


def breaks(old, new, place=""):
    """Each way in which `new` fails a caller of `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return [found for was, now in zip(old, new, strict=True) for found in breaks(was, now, place)]
        return [] if old == new else [f"{place} was {old}, and is {new}"]
    found = []
    for key, was in old.items():
        compare = parameter_breaks if key == "parameters" and isinstance(was, list) else breaks
        found += compare(was, new[key], f"{place}/{key}") if key in new else [f"{place}/{key} is gone"]
    return found


def parameter_breaks(old, new, place=""):
    found, matched = [], set()
    for position, (name, kind, *default) in enumerate(old):
        if kind in VARIADIC:
            index = next((at for at, each in enumerate(new) if each[1] == kind), None)
        elif kind == "positional_only":
            index = position if position < len(new) else None
        else:
            index = next((at for at, each in enumerate(new) if each[0] == name), None)
        if index is None:
            found.append(f"{place}: {name} is gone")
            continue
        matched.add(index)
        _, new_kind, *new_default = new[index]
        if new_kind != kind and (kind in VARIADIC or new_kind != "positional_or_keyword"):
            found.append(f"{place}: {name} was {kind}, and is {new_kind}")
        elif kind in (*BY_POSITION, "var_positional") and index != position:
            found.append(f"{place}: {name} has moved")
        if default:
            found += breaks(default, new_default, f"{place}: the default of {name}")
    added = [each for at, each in enumerate(new) if at not in matched and each[1] not in VARIADIC]
    return found + [f"{place}: {name} is new and required" for name, _, *default in added if not default]


@pytest.mark.parametrize("path", API["modules"])
def test_a_module_imports_by_its_path_and_exports_what_it_did(path):
    module = importlib.import_module(path)
    assert set(API["modules"][path]) <= set(getattr(module, "__all__", ()))
    assert path == "hybrid" or surface.imported(path) is module


@pytest.mark.parametrize("name", API["names"])
def test_a_name_imports_and_takes_the_same_calls(name):
    released = API["names"][name]
    if "same_as" in released:
        assert surface.imported(name) is surface.imported(released["same_as"])
    else:
        assert not breaks(released, surface.describe(surface.imported(name)))


@pytest.mark.parametrize("call", API["results"])
def test_a_result_keeps_its_members(call):
    assert not breaks(API["results"][call], surface.members(surface.RESULTS[call]()))


@pytest.mark.parametrize("name", API["ops"])
def test_an_op_keeps_its_name_module_and_parameters(name):
    released = API["ops"][name]
    assert hybrid.registry.list(module=released["module"], op=name)
    assert not parameter_breaks(released["parameters"], surface.parameters(op := surface.op_named(name)))
    assert len(op.older.parameters if op.older else op.parameters) == len(released["parameters"]), "declare its growth"


def test_ops_keep_their_methods():
    assert not breaks(API["op_methods"], surface.op_methods())


@pytest.mark.parametrize("command", API["commands"])
def test_a_command_keeps_its_arguments_and_flags(command):
    released, now = API["commands"][command], surface.commands()[command]
    # Given twice, the release silently dropped the first. Given once, it does what it did.
    assert set(breaks(released, now)) <= {"/options/--series/repeats was False, and is True"}
    assert not [
        key for part in now for key, each in now[part].items() if each["required"] and key not in released[part]
    ]


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda x, dim=-1, out=None, *, keep=False, more=0: 0, None),
        (lambda x, dim=-1, keep=False: 0, None),
        (lambda x, *, keep=False: 0, "dim is gone"),
        (lambda x, out=None, dim=-1, *, keep=False: 0, "dim has moved"),
        (lambda x, dim=0, *, keep=False: 0, "the default of dim"),
        (lambda x, dim, *, keep=False: 0, "the default of dim"),
        (lambda x, *, dim=-1, keep=False: 0, "is keyword_only"),
        (lambda x, dim=-1, *, keep=False, more: 0, "more is new and required"),
    ],
)
def test_only_compatible_changes_to_a_signature_pass(changed, complaint):
    found = breaks(surface.describe(lambda x, dim=-1, *, keep=False: 0), surface.describe(changed))
    assert [complaint in each for each in found] == ([True] if complaint else [])
