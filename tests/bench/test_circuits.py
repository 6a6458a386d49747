import pytest
import torch

import hybrid
from bench import circuit_steps as steps
from bench.circuit_making import two_digit_sums
from bench.circuits import Case

pytest.importorskip("pysdd")


def test_a_case_with_several_roots_checks_every_root(ptx_device):
    on_host = hybrid.circuits.compile(two_digit_sums()[:3])
    circuit, weights = on_host.to(ptx_device), steps.random_weights(3, on_host.num_vars, torch.float64, ptx_device)
    with hybrid.use("ptx"):
        case, (values, *gradients) = Case(circuit, on_host, weights), steps.our_step(circuit, weights)()
    case.check((values, *gradients))
    values[1, 1] += 1e-3
    with pytest.raises(ValueError, match="its value"):
        case.check((values, *gradients))
