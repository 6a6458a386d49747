"""A stand-in for CUDA graphs."""

import contextlib
import types

import pytest
import torch

from hybrid.core import recording
from hybrid.models.flat import capture, node


@contextlib.contextmanager
def graphs_on(device):
    """Without a GPU, a stand-in graph runs its code again at each replay, on the same buffers."""

    def captured(function, pool):
        def replay():
            with recording.apart(), torch.no_grad(), node.without_autocast(device):
                function()

        return types.SimpleNamespace(replay=replay)

    with pytest.MonkeyPatch.context() as monkeypatch:
        if device.type == "cpu":
            monkeypatch.setattr(capture, "is_possible_on", lambda device: True)
            monkeypatch.setattr(capture, "captured", captured)
            for owner, name in ((capture, "aside"), (torch.cuda, "device")):
                monkeypatch.setattr(owner, name, contextlib.nullcontext)
            for name in ("graph_pool_handle", "current_stream"):
                monkeypatch.setattr(torch.cuda, name, lambda *args: None)
        yield
