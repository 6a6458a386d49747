import pytest


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)], ids=["eager", "graphs"])
def graphs(request):
    return request.param
