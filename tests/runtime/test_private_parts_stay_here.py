"""Only hybrid/runtime may name torch's private parts, since only there are they probed."""

import ast
from pathlib import Path

import pytest
import torch

import hybrid

ROOT = Path(hybrid.__file__).parent
_OWNERS = torch.Tensor, torch.nn.Module, torch.nn.Module(), torch.optim.SGD


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Paths from torch that pass a private name, and private attributes of its tensors, modules and optimizers."""
    nodes, from_torch = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                from_torch.add(alias.asname or alias.name.split(".")[0])
                if any(map(is_private, path.split("."))):
                    yield node.lineno, path
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    # What the file defines is its own. That includes overrides, which torch would merely stop calling.
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    for node in attributes:
        text, inherited = ast.unparse(node), any(hasattr(owner, node.attr) for owner in _OWNERS)
        if text.split(".")[0] in from_torch or (inherited and node.attr not in own):
            yield node.lineno, text


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch\ntorch._C.x()", ["torch._C"]),
        ("import torch.nn.functional as F\nF._pad", ["F._pad"]),
        ("from torch.utils._pytree import tree_map", ["torch.utils._pytree.tree_map"]),
        ("x._version, module._forward_hooks", ["x._version", "module._forward_hooks"]),
        ("import torch\ntorch.__version__, plan._replace, self._kept", []),
    ],
)
def test_the_search_finds_each_kind(source, found):
    assert [text for _, text in private_uses(source)] == found


@pytest.mark.parametrize("name", sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")} - {"runtime"}))
def test_no_other_package_uses_them(name):
    files = [path for path in ROOT.rglob("*.py") if path.is_relative_to(ROOT / name)]
    found = [
        f"{path.relative_to(ROOT)}:{line}: {text}" for path in files for line, text in private_uses(path.read_text())
    ]
    assert files and not found, "\n".join(found)
