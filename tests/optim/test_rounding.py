"""Stochastic rounding: without bias, the same bits on each backend, and repeatable."""

import pytest
import torch

import hybrid
from bench.adamw_movement import second_moment, under_a_gradient, under_decay, weights
from hybrid.optim import AdamW
from hybrid.optim.ops import adamw_, plan_stages
from hybrid.optim.precision import Precision
from tests.optim.training import assert_same_bits, copies, everything, give_gradients, parameters, params_of, step_alike

NARROW = [torch.bfloat16, torch.float16]


def stochastic(params, **options):
    return AdamW(params, rounding="stochastic", **options)


def step_on(name, optimizer):
    with hybrid.use(name), hybrid.record() as calls:
        optimizer.step()
    assert set(calls.backends["adamw_"]) == {name}


def constant(device, dtype, value, grad, count):
    param = torch.full((count,), value, dtype=dtype, device=device)
    param.grad = torch.full_like(param, grad)
    return param


@pytest.mark.parametrize(
    ("dtype", "weight", "grad", "lr"),
    [
        (torch.bfloat16, 1.5, 0.75, 1e-3),
        (torch.bfloat16, -1.0, -0.75, 1e-3),  # the spacing halves below a power of two
        (torch.float16, -1.5, 0.75, 3e-4),
        (torch.float16, -(2.0**-20), -(2.0**-8), 2e-8),  # subnormal weights and squares
    ],
)
def test_each_value_goes_to_a_neighbour_without_bias_and_independently(device, backend, dtype, weight, grad, lr):
    count = 2**14
    ours = stochastic([constant(device, dtype, weight, grad, count)], lr=lr, amsgrad=True)
    exact = torch.optim.AdamW([constant(device, torch.float64, weight, grad, 1)], lr=lr, amsgrad=True)
    ours.step()
    exact.step()
    (mean, square, largest, param, _), wanted = everything(ours), everything(exact)
    assert_same_bits(largest, square)
    ups = []
    for got, value in ((mean, wanted[0]), (square, wanted[1]), (param, wanted[3])):
        low, high = got.unique()
        assert got.dtype == dtype and low < value < high and torch.nextafter(low, high) == high
        chance = (value - low.double()) / (high.double() - low.double())
        ups.append((got == high).double())
        assert abs(ups[-1].mean() - chance) < 4 * (chance * (1 - chance) / count).sqrt()
    neighbours = [ups[2].roll(distance) for distance in (1, 2, 256, 2048)]
    assert torch.corrcoef(torch.stack(ups + neighbours)).triu(1).abs().max() < 4 / count**0.5


@pytest.mark.parametrize("dtype", NARROW)
def test_the_kernel_and_the_reference_draw_the_same_bits(device, dtype):
    def make(*shape):
        return torch.randn(shape).to(device, dtype)

    def optimizer():
        torch.manual_seed(0)
        params = [make(4200), make(0), make(), make(2101)[1:], make(7, 5).t(), make(6, 10)[:, ::2], make(300) * 1e-5]
        params.append(make(2, 3, 4, 5).to(memory_format=torch.channels_last))
        return stochastic([{"params": params[:2]}, {"params": params[2:], "amsgrad": True}], lr=0.01, seed=-5)

    both = {name: optimizer() for name in ("triton", "torch")}
    for _ in range(2):
        give_gradients(*map(params_of, both.values()))
        for name, each in both.items():
            step_on(name, each)
    ours, theirs = (torch.cat([tensor.flatten() for tensor in everything(each)]) for each in both.values())
    # Their float32 values can differ in the last bit, which moves a carry once in thousands. Other draws move a third.
    assert (ours != theirs).sum() <= 5


@pytest.mark.parametrize("dtype", NARROW)
def test_values_that_need_no_rounding_stay(device, backend, dtype):
    every = torch.arange(-(2**15), 2**15, 7, device=device).to(torch.int16).view(dtype)
    every = every[~(every.float().abs() < 2.0**-126)]  # the interpreter misreads the subnormals of bfloat16
    param = torch.cat([every, every.new_tensor([torch.inf, -torch.inf, 0, torch.finfo(dtype).max])])
    param.grad, before = torch.zeros_like(param), param.clone()
    stochastic([param], weight_decay=0).step()
    torch.testing.assert_close(param, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1])
def test_a_carry_does_not_hide_nan(device, backend, dtype, bits):
    param = torch.ones(64, dtype=dtype, device=device)
    param.grad_dtype = torch.float32
    param.grad = torch.full((64,), bits, dtype=torch.int32, device=device).view(torch.float32)
    (optimizer := stochastic([param])).step()
    assert all(tensor.isnan().all() for tensor in everything(optimizer)[:3])


def test_draws_differ_by_seed_parameter_and_step_and_by_nothing_else(device, backend):
    def moved(seed=0, without_gradient=None):
        params = [constant(device, torch.bfloat16, 1.5, 1, 200) for _ in range(3)]
        if without_gradient is not None:
            params[without_gradient].grad = None
        optimizer, found = stochastic([{"params": params[:2]}, {"params": params[2:]}], lr=2**-8, seed=seed), []
        for _ in range(2):
            optimizer.step()
            found += [param != 1.5 for param in params]
            for param in params:
                param.fill_(1.5)
        return torch.stack(found).float()

    state, first = torch.get_rng_state(), moved()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_same_bits(moved(without_gradient=0)[[1, 2, 4, 5]], first[[1, 2, 4, 5]])
    assert torch.corrcoef(torch.cat([first, moved(seed=1)])).triu(1).abs().max() < 0.3


def test_the_state_is_torchs(device, kernel):
    params = parameters(device, torch.bfloat16, [(9,)])
    step_alike(ours := stochastic(params), theirs := torch.optim.AdamW(copies(params), fused=True))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert [(each.dtype, each.shape) for each in everything(ours)] == [
        (each.dtype, each.shape) for each in everything(theirs)
    ]
    ours.load_state_dict(theirs.state_dict())
    assert ours.rounding == "stochastic"


@pytest.mark.parametrize(("case", "count"), [(under_a_gradient, 256), (under_decay, 2**16)], ids=["gradient", "decay"])
def test_small_updates_move_weights_as_in_float32(device, case, count):
    wanted = case(weights(1, device).float())
    assert case(weights(count, device), rounding="stochastic") == pytest.approx(wanted, rel=0.03)


def test_the_second_moment_forgets_a_spike(device):
    assert second_moment(weights(256, device), rounding="stochastic") == pytest.approx(0.1 * 0.999**3000, rel=0.03)


def test_the_same_launches_draw_afresh(device, kernel):
    """What a graph's replay does: nothing runs on the host between the steps."""
    params = parameters(device, torch.bfloat16, [(300,)])
    give_gradients(params, twins := copies(params))
    lists = [[param.detach() for param in params], [param.grad for param in params]]
    lists += [[torch.zeros_like(params[0])], [torch.zeros_like(params[0])], None, [torch.zeros((), device=device)]]
    args = adamw_.bind(*lists, 1e-3, 0.9, 0.999, 1e-8, 0.01, seeds=Precision().seeds([0], ()))
    launches, eager = plan_stages(args, ())(*args), stochastic(twins)
    for _ in range(3):
        launches()
        eager.step()
    assert_same_bits(params, twins)
