"""The same tests run the kernels on a GPU if there is one, else in Triton's interpreter and the PTX simulator."""

import os
from pathlib import Path

import pytest
import torch

# No test, nor any process that one starts, may meet the developer's own tuned choices.
os.environ["HYBRID_TUNING_FILE"] = "off"

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
    torch.set_num_threads(1)
    from tests.interpreter import accept_new_numpy, speed_up

    accept_new_numpy()
    speed_up()

import hybrid  # noqa: E402
from hybrid.ptx import driver  # noqa: E402
from hybrid.runtime import private, probes  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where Triton's kernels run."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(scope="session")
def simulator():
    from tests.ptxsim import Simulator

    return Simulator()


@pytest.fixture
def ptx_device(device, request, monkeypatch):
    """Where PTX runs."""
    if HAS_GPU:
        yield device
        return
    monkeypatch.setattr(driver, "active", request.getfixturevalue("simulator"))
    hybrid.registry.forget_plans()
    yield device
    hybrid.registry.forget_plans()


@pytest.fixture(params=["fast", "plain"])
def call_path(request, monkeypatch):
    """The generated entry of an op, then the plain one on torch's public functions."""
    if request.param == "fast":
        yield request.param
        return
    names = [name for name, part in probes.parts.items() if part.only_for_speed]
    monkeypatch.setenv(probes.VARIABLE, "1")
    for name in names:  # not setattr, which would run the probes to learn what to restore
        monkeypatch.setitem(vars(private), name, probes.parts[name].plain)
    hybrid.registry.forget_plans()
    yield request.param
    hybrid.registry.forget_plans()


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("HYBRID_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set HYBRID_TEST_DATA to the folder of reference data")
    return Path(folder)
