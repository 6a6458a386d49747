import pytest

import hybrid
from hybrid.core.samples import Make


@pytest.fixture
def make(ptx_device):
    with hybrid.use("ptx"):
        yield Make(ptx_device)
