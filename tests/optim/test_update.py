"""The arithmetic, and every way a tensor can lie in memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hybrid.core.op import FLOATS
from hybrid.optim import AdamW
from hybrid.optim.table_kernels import upload_by_arguments
from tests.optim.training import Race, assert_same_bits, copies, everything, give_gradients, parameters


@pytest.mark.parametrize("dtype", FLOATS)
def test_follows_torch(device, backend, dtype):
    # In float16 torch's second moment underflows unless eps covers for it.
    Race(parameters(device, dtype), lr=0.01, eps=1e-3 if dtype == torch.float16 else 1e-8, max_grad_norm=20).run()


def test_groups_have_their_own_options_and_one_norm(device, backend):
    groups = {"amsgrad": True, "betas": (0.0, 0.5)}, {"maximize": True, "weight_decay": 0, "lr": 0.1}
    Race(parameters(device, shapes=[(1100,), (9,), (40,)]), groups, max_grad_norm=1).run(3)


def test_a_norm_under_the_limit_changes_nothing(device, kernel):
    params = parameters(device, shapes=[(30,)])
    give_gradients(params, twins := copies(params))
    clipping, plain = AdamW(params, max_grad_norm=float("inf")), AdamW(twins)
    clipping.step()
    plain.step()
    assert_same_bits(everything(clipping), everything(plain))
    assert plain.grad_norm is None


def test_mixed_dtypes_share_a_norm(device, backend):
    params = [param for dtype in FLOATS for param in parameters(device, dtype, [(50,)])]
    give_gradients(params)
    optimizer = AdamW(params, max_grad_norm=1)
    optimizer.step()
    norm = torch.cat([param.grad.double() for param in params]).norm()
    torch.testing.assert_close(optimizer.grad_norm.float(), norm.float())
    for param in params:
        torch.testing.assert_close(optimizer.state[param]["exp_avg"], (param.grad.double() / norm / 10).to(param.dtype))


def test_gradients_narrower_than_their_parameter(device, kernel):
    params = parameters(device)
    race = Race(params, max_grad_norm=1)
    for param in params:
        param.grad_dtype = torch.bfloat16
        param.grad = torch.randn_like(param, dtype=torch.bfloat16)
    race.step()


def test_any_layout(device, kernel):
    def make(*shape):
        return torch.randn(shape).to(device)

    whole = make(6, 10)
    gaps = whole[:, 1::2].clone()
    pairs = [
        (make(0, 3), make(0, 3)),
        (make(), make()),
        (make(1101)[1:], make(1100)),
        (make(0), make(0)),
        (make(4100), make(4103)[3:]),
        (make(2, 3, 4, 5).to(memory_format=torch.channels_last), make(2, 3, 4, 5)),
        (make(7, 5).t(), make(7, 5).t()),
        (whole[:, ::2], make(5, 6).t()),
        (make(4, 6), make(6).expand(4, 6)),
        (make(4, 6), make(4, 12)[:, ::2]),
        (make(0), make(0)),
    ]
    race = Race([torch.nn.Parameter(param) for param, _ in pairs], max_grad_norm=5, lr=0.1)
    for param, (_, grad) in zip(race.params, pairs, strict=True):
        param.grad = grad
    race.step()
    assert_same_bits(whole[:, 1::2], gaps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alignment_changes_no_bit_and_no_neighbour(device, kernel, dtype):
    values, grad, results = *torch.randn(2, 16500 if device.type == "cuda" else 2100, device=device).to(dtype), []
    for offset in (8, 1):
        rooms = [torch.zeros(len(values) + 16, dtype=dtype, device=device) for _ in range(2)]
        param, param.grad = (
            room[offset : offset + len(grad)].copy_(x) for room, x in zip(rooms, (values, grad), strict=True)
        )
        optimizer = AdamW([param], lr=0.1, max_grad_norm=1)
        optimizer.step()
        results.append([optimizer.grad_norm, *everything(optimizer)])
        assert not rooms[0][:offset].any() and not rooms[0][offset + len(grad) :].any()
    assert_same_bits(*results)


def test_gradients_come_go_and_move(device, kernel):
    race, kept = Race(parameters(device, shapes=[(9,)] * 3), max_grad_norm=1), []
    for missing in (0, 0, 1, None):
        give_gradients(race.params)
        kept += [param.grad for param in race.params]  # so that the next ones have new addresses
        if missing is not None:
            race.params[missing].grad = None
        race.step()
    race.params[0].data = race.params[0].data.clone()
    race.step()


def test_only_empty_parameters_or_no_gradients(device, backend):
    race = Race(parameters(device, shapes=[(0,)]), max_grad_norm=1)
    race.ours.step()
    assert race.ours.grad_norm == 0 and not race.ours.state
    race.run(1)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_gradients_that_are_not_finite_spread_as_in_torch(device, kernel, value, limit):
    race = Race(parameters(device, shapes=[(9,)]), max_grad_norm=limit, amsgrad=True)
    give_gradients(race.params)
    race.params[0].grad[3] = value
    race.step()


@pytest.mark.parametrize("count", [999, 1_000_000])
def test_bias_correction_late_in_training(device, kernel, count):
    race = Race(parameters(device, torch.float64, [(9,)]), lr=0.1, betas=(0.999, 0.999999))
    race.run(1)
    for optimizer in (race.ours, *race.peers):
        next(iter(optimizer.state.values()))["step"].fill_(count)
    race.run(1)


def test_a_table_can_travel_as_arguments(device):
    words = [0, 1, 8, 2**31, 2**47 + 16] * 30
    assert upload_by_arguments(words, device)[: len(words)].tolist() == words


def test_kernels_compile_with_wide_loads():
    command, environment = [sys.executable, "-m", "tests.optim.compile_kernels"], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert all(kernel["packable"] and not kernel["float_atomics"] for kernel in kernels)
    assert [kernel["wide_loads"] for kernel in kernels if kernel["kernel"] == "adamw"] == [True] * 5
    assert [kernel["wide_loads"] for kernel in kernels if kernel["kernel"] == "sum_squares"] == [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hundreds_of_tensors(device, kernel, dtype):
    Race(parameters(device, dtype, [(1000 + 337 * at,) for at in range(300)]), lr=0.01, max_grad_norm=1).run(1)


@pytest.mark.gpu
def test_past_two_to_the_31_elements(device, kernel):
    if torch.cuda.mem_get_info(device)[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    param = torch.ones(2**31 + 5000, dtype=torch.bfloat16, device=device)
    param.grad = torch.zeros_like(param)
    param.grad[-4900:] = 1
    optimizer = AdamW([param], lr=0.5, weight_decay=0, max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == 70
    assert param[:-4900].aminmax() == (1, 1) and param[-4900:].aminmax() == (0.5, 0.5)
