import pytest

from tests.models.replaying import graphs_on


@pytest.fixture
def replays(device):
    with graphs_on(device):
        yield


@pytest.fixture(params=[False, True], ids=["eager", "graphs"])
def graphs(request):
    if request.param:
        request.getfixturevalue("replays")
    return request.param
