"""A step that raises changes nothing, and the next one is a whole step."""

import pytest
import torch

from hybrid.optim import AdamW
from tests.memory import retried
from tests.optim.training import assert_same_bits, copies, everything, give_gradients, parameters, params_of


def in_groups(params):
    return AdamW([{"params": params[:1]}, {"params": params[1:], "amsgrad": True}], lr=0.1, max_grad_norm=1)


@pytest.mark.parametrize("first", [True, False])
def test_running_out_of_memory_at_any_point(device, backend, first):
    params = parameters(device, shapes=[(9,), (3, 5)])
    ours, twin = in_groups(params), in_groups(copies(params))
    give_gradients(params, params_of(twin))
    params[1].grad = params[1].grad.t().contiguous().t()  # the kernels need a copy of it
    params_of(twin)[1].grad = params[1].grad
    if not first:
        ours.step()
        twin.step()

    def assert_alike():
        assert len(ours.state) == len(twin.state)
        assert_same_bits([ours.grad_norm, *everything(ours)], [twin.grad_norm, *everything(twin)])

    retried(ours.step, assert_alike)
    twin.step()
    assert_alike()


def test_a_bad_tensor_in_the_last_group_leaves_the_first(device, backend):
    give_gradients(params := parameters(device, shapes=[(9,), (3, 5)]))
    (optimizer := in_groups(params)).step()
    optimizer.state[params[1]]["exp_avg"] = params[1].new_zeros(1)
    before = everything(optimizer)
    with pytest.raises(ValueError, match="exp_avgs has shape"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def test_a_retry_through_grad_scaler_unscales_once(device, backend, monkeypatch):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    params = parameters(device, shapes=[(9,)])
    scaler, optimizer = torch.amp.GradScaler(device.type, init_scale=64.0), AdamW(params, max_grad_norm=100)
    scaler.scale(params[0].sum()).backward()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "zeros_like", no_memory)
        scaler.step(optimizer)
    scaler.step(optimizer)
    assert optimizer.grad_norm == 3 and optimizer.state[params[0]]["step"] == 1


@pytest.mark.parametrize("steps", [0, 1, 10])
@pytest.mark.parametrize("freed", ["param", "grad", "view", "strided", "exp_avg", "step"])
def test_freed_storage_is_refused(device, backend, freed, steps):
    give_gradients(params := parameters(device, shapes=[(9,), (8,)]))
    optimizer, last = (
        AdamW([{"params": [param]} for param in params], max_grad_norm=1 if steps == 1 else None),
        params[1],
    )
    if freed in ("view", "strided"):
        last.grad = torch.ones(32, device=device)[16 :: 2 if freed == "strided" else 1][:8]
    for _ in range(steps):
        optimizer.step()
    if not steps and freed in ("exp_avg", "step"):
        zeros = {name: torch.zeros_like(last) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[last] = {"step": last.new_zeros(()), **zeros}
    storage = {"param": last, **optimizer.state.get(last, {})}.get(freed, last.grad).untyped_storage()
    before, size = params[0].detach().clone(), storage.nbytes()
    storage.resize_(0)
    try:
        with pytest.raises(RuntimeError, match="freed"):
            optimizer.step()
    finally:
        storage.resize_(size)  # so that a failure can be printed
    assert_same_bits(params[0].detach(), before)
