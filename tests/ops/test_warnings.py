"""Planning a call neither warns nor touches the warning filters, which all threads share."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hybrid import ops
from hybrid.ops.common import rehearse


def test_threads_that_check_calls_at_once_leave_the_filters_alone():
    everyone, before = threading.Barrier(8), list(warnings.filters)

    def reference(stand_in):
        everyone.wait(timeout=60)
        seen.append(list(warnings.filters))

    seen = []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda size: rehearse(reference, torch.empty(size)), range(8)))
    assert seen == [before] * 8 and warnings.filters == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (4, 0)])
def test_checks_do_not_warn_and_still_refuse(shape):
    x = torch.empty(shape)
    for options in ({}, {"unbiased": True}, {"correction": 3}, {"correction": torch.tensor(2)}):
        ops.var.check(*ops.var.bind(x, 1, **options))
    ops.softmax.check(*ops.softmax.bind(x))
    with pytest.raises(IndexError):
        ops.var.check(*ops.var.bind(x, 2))
    with pytest.raises(TypeError):
        ops.var.check(*ops.var.bind(x, 1, correction="one"))
