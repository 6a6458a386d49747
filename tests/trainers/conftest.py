import gc

import pytest

from tests.models.conftest import replays  # noqa: F401


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each trainer to the Hub, and peft asks it about a model that it saves."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train` collects garbage, which would visit all the objects of the libraries and of earlier tests."""
    gc.freeze()
    yield
    gc.unfreeze()
