"""A forced backend under a torch whose checkpoint has other private names."""

import inspect
import re

import pytest
import torch
from torch.utils import checkpoint as torch_checkpoint

import hybrid
from hybrid.runtime import checkpointing, probes

pytestmark = [pytest.mark.usefixtures("unprobed"), pytest.mark.parametrize("reentrant", [False, True])]


@pytest.fixture
def rename(monkeypatch):
    """Replaces torch's checkpoint by one from its own source, with these words changed."""

    def rename(*words):
        source = inspect.getsource(torch_checkpoint)
        for word in words:
            source, count = re.subn(rf"\b{word}\b", f"{word}_renamed", source)
            assert count, word
        scope = {"__name__": torch_checkpoint.__name__, "__package__": "torch.utils"}
        exec(compile(source, "<renamed checkpoint>", "exec"), scope)
        monkeypatch.setattr(torch_checkpoint, "checkpoint", scope["checkpoint"])

    return rename


def train(backend, reentrant, device):
    """The backends that served, with the backward pass outside the block."""
    x = torch.randn(2, 4, device=device, requires_grad=True)
    with hybrid.record() as calls:
        with hybrid.use(backend):
            y = torch_checkpoint.checkpoint(lambda x: hybrid.ops.softmax(x, 1).sin(), x, use_reentrant=reentrant)
        y.sum().backward()
    return calls.backends["softmax"]


def test_renamed_locals_change_nothing(rename, reentrant, device):
    rename("new_frame", "frame", "ctx", "gen")
    assert train("triton", reentrant, device) == {"triton": 2}
    assert train("torch", reentrant, device) == {"torch": 2} and not probes.failures


@pytest.mark.parametrize("attribute", ["recompute_fn", "run_function"])
def test_with_a_renamed_attribute_only_what_needs_it_raises(rename, attribute, reentrant, device):
    rename(attribute)
    with pytest.warns(UserWarning, match="checkpoint_finder"), pytest.raises(RuntimeError, match=r"use cannot reach"):
        train("triton", reentrant, device)
    x = torch.randn(2, 4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="an HTM cannot reach"):
        torch_checkpoint.checkpoint(lambda x: checkpointing.once(x.sin, "an HTM"), x, use_reentrant=reentrant)
    torch_checkpoint.checkpoint(lambda x: hybrid.ops.softmax(x, 1), x, use_reentrant=reentrant)[0, 0].backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.softmax(1)[0, 0], x)[0])
    with hybrid.use("triton"):
        torch.testing.assert_close(hybrid.ops.softmax(x, 1), x.softmax(1))
