import pytest

from tests.overriding import lowering


@pytest.fixture
def lowered():
    with lowering.lowered():
        yield


@pytest.fixture
def real_thresholds():
    with lowering.on_this_machine():
        yield
