import threading

import pytest

import hybrid
from hybrid.runtime import private, probes


@pytest.fixture
def unprobed(monkeypatch):
    """As in a new process, no private part has been tried."""

    def forget():
        private.forget()
        hybrid.registry.forget_plans()

    monkeypatch.delenv(probes.VARIABLE, raising=False)
    monkeypatch.setattr(probes, "_warned", threading.Event())
    resolved = {name: value for name, value in vars(private).items() if name in probes.parts}
    forget()
    yield
    forget()
    vars(private).update(resolved)
