"""16-bit parameters whose weights and moments the optimizer keeps in float32."""

import copy

import pytest
import torch

import hybrid
from hybrid.optim import AdamW
from tests.optim.training import assert_same_bits, copies, everything, give_gradients, parameters, step_alike


def assert_follows(ours, wide):
    """`wide` steps float32 copies of our parameters."""
    for param, twin in zip(ours.state, wide.state, strict=True):
        assert_same_bits(ours.state[param], {**wide.state[twin], "master_weight": twin.detach()})
        assert_same_bits(param, twin.to(param.dtype))


@pytest.mark.parametrize(("dtype", "amsgrad"), [(torch.bfloat16, False), (torch.float16, True)])
def test_the_bits_are_those_of_a_float32_run(device, backend, dtype, amsgrad):
    params = parameters(device, dtype, [(1100,), (0,), (), (7, 5), (6, 10), (1101,)])
    params[3:] = map(torch.nn.Parameter, (params[3].t(), params[4][:, ::2], params[5][1:]))
    options = {"lr": 1e-4, "amsgrad": amsgrad}
    ours, wide = AdamW(params, master_weights=True, **options), AdamW(copies(params, torch.float32), **options)
    with hybrid.record() as calls:
        for _ in range(3):
            step_alike(ours, wide)
    assert calls["adamw_"] == 6
    assert_follows(ours, wide)


def test_rounding_has_nothing_left_to_do(device, kernel):
    params = parameters(device, torch.bfloat16, [(90,)])
    both, wide = AdamW(params, master_weights=True, rounding="stochastic"), AdamW(copies(params, torch.float32))
    step_alike(both, wide)
    assert_follows(both, wide)


def test_a_write_to_the_parameter_overrules_its_master(device, backend):
    params = parameters(device, torch.bfloat16, [(1100,)])
    ours, wide = AdamW(params, master_weights=True), AdamW(twins := copies(params, torch.float32))
    step_alike(ours, wide)
    for param in (*params, *twins):
        param.data[::3] = 7  # no version counter sees this
    step_alike(ours, wide)
    assert_follows(ours, wide)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_takes_over_from_torchs_state(device, kernel, dtype):
    step_alike(theirs := torch.optim.AdamW(params := parameters(device, dtype, [(90,)])))
    narrow = copies(params, torch.bfloat16)
    ours, wide = AdamW(narrow, master_weights=True), AdamW(copies(narrow, torch.float32))
    for optimizer in (ours, wide):
        optimizer.load_state_dict(copy.deepcopy(theirs.state_dict()))
    step_alike(ours, wide)
    assert_follows(ours, wide)


def test_its_state_loads_where_there_are_no_masters(device, kernel):
    step_alike(ours := AdamW(params := parameters(device, torch.bfloat16, [(9,)]), master_weights=True))
    saved, plain = copy.deepcopy(ours.state_dict()), AdamW(copies(params))
    with pytest.warns(UserWarning, match="pass master_weights=True"):
        plain.load_state_dict(saved)
    assert "master_weight" in saved["state"][0]
    assert [each.dtype for each in everything(plain)] == [torch.bfloat16] * 3 + [torch.float32]

    (wide := AdamW(copies(params, torch.float64), master_weights=True)).load_state_dict(saved)
    assert [each.dtype for each in everything(wide)] == [torch.float64] * 3 + [torch.float32]
    (theirs := torch.optim.AdamW(copies(params))).load_state_dict(saved)
    step_alike(plain, wide, theirs)
    torch.testing.assert_close(everything(plain)[2], everything(theirs)[3])


def test_hooks_around_loading_see_float32_tensors(device):
    def note(state):
        seen.append({tensor.dtype for tensor in next(iter(state.values())).values()})

    step_alike(ours := AdamW(parameters(device, torch.bfloat16, [(9,)]), master_weights=True))
    seen = []
    ours.load_state_dict(ours.state_dict())
    ours.register_load_state_dict_pre_hook(lambda _, given: note(given["state"]))
    ours.register_load_state_dict_post_hook(lambda optimizer: note(optimizer.state))
    ours.load_state_dict(ours.state_dict())
    assert seen == [{torch.float32}] * 2


def test_a_model_that_is_cast_in_mid_run_gets_masters(device, kernel):
    model = torch.nn.Linear(3, 3, bias=False, device=device)
    step_alike(ours := AdamW(model.parameters(), master_weights=True))
    give_gradients([model.bfloat16().weight])
    ours.step()
    assert_same_bits(ours.state[model.weight]["master_weight"].bfloat16(), model.weight.detach())
