"""What a step remembers from earlier ones, and what it must notice has changed."""

import random
import sys

import pytest
import torch

import hybrid
from hybrid.optim import AdamW, roster
from hybrid.runtime import private
from tests.optim.training import Race, give_gradients, parameters

SETTLED = roster._STEPS_BEFORE_ONE_GUARD + 1


@pytest.fixture(params=["private", "plain"])
def guards(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(private, "tensor_guard", None)


def test_random_subsets_of_mixed_parameters_follow_torch(device, kernel, guards):
    params = parameters(device, shapes=[(90,), (0,), (1100,), (30, 5), (64,)])
    params += parameters(device, torch.bfloat16, [(70,)])
    race, chance = Race(params, lr=0.1, max_grad_norm=1), random.Random(0)
    for _ in range(6):
        give_gradients(params)
        params[3].grad = params[3].grad.t().contiguous().t()
        for param in chance.sample(params, 2):
            param.grad = None
        race.step()


def test_gradients_that_are_new_views_of_a_buffer(device, kernel):
    race, kept = Race(parameters(device, shapes=[(3, 5)] * 3), max_grad_norm=1), []
    for _ in range(3):
        kept.append(torch.randn(3, 3, 5, device=device))
        for param, grad in zip(race.params, kept[-1], strict=True):
            param.grad = grad
        race.step()


@pytest.mark.skipif(not private.tensor_guard, reason="the plain path describes each tensor in Python")
def test_a_new_subset_runs_no_python_for_each_parameter(device, kernel, monkeypatch):
    def lines_run(count):
        give_gradients(params := parameters(device, shapes=[(4,)] * count))
        (optimizer := AdamW(params, max_grad_norm=1)).step()
        params[0].grad, events = None, []

        def trace(frame, event, argument):
            if frame.f_globals.get("__name__", "").startswith("hybrid."):
                events.append(event)
                return trace

        outer = sys.gettrace()
        sys.settrace(trace)
        try:
            optimizer.step()
        finally:
            sys.settrace(outer)
        return len(events)

    monkeypatch.setattr("hybrid.kernels.launch._interpret", lambda *args: None)
    lines_run(3)
    assert lines_run(200) < lines_run(10) + 190


@pytest.mark.parametrize("steps", [1, SETTLED])
def test_changes_between_steps_are_noticed(device, kernel, guards, steps):
    race = Race(params := parameters(device, torch.float64, [(4, 4)]), lr=0.1)
    give_gradients(params)
    for _ in range(steps):
        race.step()
    params[0].grad = params[0].grad.t()
    race.step()
    state = race.ours.state[params[0]]
    state["exp_avg"] = state["exp_avg"].t().contiguous().t()
    race.step()
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        race.ours.step()


def test_state_from_inference_mode_is_refused_outside_it(device, backend, guards):
    give_gradients(params := parameters(device, shapes=[(9,)]))
    optimizer = AdamW(params)
    with torch.inference_mode():
        optimizer.step()
    with pytest.raises(RuntimeError, match="inference tensor"):
        optimizer.step()


@pytest.mark.parametrize("name", ["triton", "torch"])
def test_record_counts_every_step_on_its_backend(device, name):
    give_gradients(params := parameters(device, shapes=[(9,), (4,)]))
    optimizer = AdamW([{"params": [param]} for param in params], max_grad_norm=1)
    with hybrid.use("triton"):
        optimizer.step()
    with hybrid.use(name), hybrid.record() as calls:
        for _ in range(SETTLED):
            optimizer.step()
    assert calls.backends == {"global_norm": {name: SETTLED}, "adamw_": {name: 2 * SETTLED}}
