"""What stochastic rounding and master weights both promise."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hybrid.optim import AdamW
from tests.memory import retried
from tests.optim.training import assert_same_bits, copies, everything, give_gradients, parameters, params_of, step_alike

OPTIONS = {"stochastic": {"rounding": "stochastic", "seed": 7}, "master": {"master_weights": True}}


@pytest.fixture(params=OPTIONS)
def options(request):
    return OPTIONS[request.param]


@pytest.fixture
def params(device):
    return parameters(device, torch.bfloat16, [(90,), (3, 5)])


def test_wider_parameters_step_as_without_the_option(device, backend, options):
    dtypes = torch.float32, torch.bfloat16, torch.float64
    params = [param for dtype in dtypes for param in parameters(device, dtype, [(9,)])]
    ours, plain = AdamW(params, max_grad_norm=1, **options), AdamW(copies(params), max_grad_norm=1)
    step_alike(ours, plain)
    for param, twin in zip(params[::2], params_of(plain)[::2], strict=True):
        assert_same_bits([param, ours.state[param]], [twin, plain.state[twin]])


def test_a_resumed_run_and_a_copy_have_the_same_bits(params, kernel, options):
    step_alike(ours := AdamW(params, amsgrad=True, **options))
    torch.save(ours.state_dict(), file := io.BytesIO())
    resumed = AdamW(copies(params), **options)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    others = resumed, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    step_alike(ours, *others)
    for other in others:
        assert_same_bits(everything(other), everything(ours))


@pytest.mark.parametrize("name", OPTIONS)
def test_stored_optimizers_go_on_as_they_did(name):
    """For each option, the file has a pickle, its state dict, a gradient, and the parameter after that step."""
    stored = torch.load(Path(__file__).with_name("optimizers_v2.pt"), weights_only=False)[name]
    params = copies(params_of(pickled := stored["pickle"]))
    params[0].grad = params_of(pickled)[0].grad = stored["grad"]
    (resumed := AdamW(params, **OPTIONS[name])).load_state_dict(copy.deepcopy(stored["state_dict"]))
    for optimizer in (pickled, resumed):
        optimizer.step()
        assert_same_bits(params_of(optimizer)[0].detach(), stored["next"])


def test_a_pickle_from_a_newer_release_is_refused(params):
    with pytest.raises(ValueError, match="newer hybrid"):
        AdamW.__new__(AdamW).__setstate__(AdamW(params).__getstate__() | {"version": 3})


def test_grad_scaler_with_float16_weights(device, backend, options):
    params, scaler = parameters(device, torch.float16, [(90,)]), torch.amp.GradScaler(device.type, init_scale=256.0)
    scaled, plain = (AdamW(each, max_grad_norm=1, **options) for each in (params, copies(params)))
    for overflow in (True, False, True, False):
        give_gradients(params, params_of(plain))
        params[0].grad.copy_(scaler.scale(params[0].grad))
        if overflow:
            params[0].grad[0] = torch.inf
        else:
            plain.step()
        scaler.step(scaled)
        scaler.update()
        assert_same_bits(params, params_of(plain))
    assert_same_bits(everything(scaled), everything(plain))


def test_running_out_of_memory_changes_nothing(params, backend, options):
    ours, twin = (AdamW([{"params": [param]} for param in each], **options) for each in (params, copies(params)))
    give_gradients(params, params_of(twin))
    retried(ours.step, lambda: assert_same_bits(everything(ours), everything(twin)))
    twin.step()
    assert_same_bits(everything(ours), everything(twin))


def test_a_step_through_the_op_itself(params, backend, options):
    """A dispatch mode takes the step off its short cut."""
    ours, twin = AdamW(params, **options), AdamW(copies(params), **options)
    give_gradients(params, params_of(twin))
    twin.step()
    with FlopCounterMode(display=False):
        ours.step()
    assert_same_bits(everything(ours), everything(twin))
