import pytest

import hybrid


@pytest.fixture
def calls():
    return []


@pytest.fixture
def double(calls):
    """An op whose kernels say that they ran."""
    op = hybrid.define_op("double", lambda x: 2 * x)

    def kernel(label):
        return lambda x: calls.append(label) or x + x

    op.register("triton")(kernel("triton"))
    op.register("triton", "short", supports=lambda x: len(x) < 4 or "x is long", rank=1)(kernel("short"))
    return op
