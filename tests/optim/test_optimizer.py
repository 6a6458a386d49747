"""AdamW among the rest of torch."""

import copy
import pickle

import pytest
import torch

import hybrid
from hybrid.core import tracing
from hybrid.optim import AdamW
from hybrid.optim.ops import adamw_, global_norm
from tests.optim.training import (
    Race,
    assert_same_bits,
    copies,
    everything,
    give_gradients,
    parameters,
    params_of,
    step_alike,
)


@pytest.fixture
def params(device):
    return parameters(device, shapes=[(40,), (3, 5)])


@pytest.mark.parametrize("lr_on", [None, "cpu", "device"])
def test_a_scheduler_moves_lr_and_beta(params, device, backend, lr_on):
    race = Race(params)
    if lr_on:
        race.ours.param_groups[0]["lr"] = torch.tensor(
            1e-3, dtype=torch.float64, device=device if lr_on == "device" else "cpu"
        )
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=9) for each in (race.ours, *race.peers)]
    for _ in range(3):
        race.run(1)
        for scheduler in schedulers:
            scheduler.step()


def test_a_closure_gives_the_gradients_and_the_loss(params, kernel):
    def closure():
        (loss := params[0].square().sum()).backward()
        return loss

    before, optimizer = params[0].detach().clone(), AdamW(params, lr=0.1, weight_decay=0)
    assert optimizer.step(closure) == before.square().sum()
    torch.testing.assert_close(params[0].detach(), before - 0.1 * before.sign())


def test_a_step_invalidates_saved_parameters(params, kernel):
    optimizer = AdamW(params)
    for _ in range(2):
        loss = params[0].square().sum()
        step_alike(optimizer)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(params, device, backend, unscale_first):
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**80)
    scaled, plain = AdamW(params, max_grad_norm=1), AdamW(copies(params), max_grad_norm=1)
    for overflow in (False, True, False):
        give_gradients(params, params_of(plain))
        before = everything(scaled)
        for param in params:
            param.grad = scaler.scale(param.grad)
        if overflow:
            params[1].grad[0, 0] = float("inf")
        if unscale_first:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        if overflow:
            assert_same_bits(everything(scaled), before)
            continue
        plain.step()
        torch.testing.assert_close([scaled.grad_norm, *everything(scaled)], [plain.grad_norm, *everything(plain)])
    assert scaler.get_scale() == 2.0**79


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("to_torch", [False, True])
def test_state_dicts_pass_both_ways(params, kernel, fused, to_torch):
    pair = [torch.optim.AdamW(params, fused=fused), AdamW(copies(params))]
    source, target = pair[::-1] if to_torch else pair
    source.param_groups[0].update(lr=0.1, amsgrad=True)
    step_alike(source)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    for param, twin in zip(params_of(source), params_of(target), strict=True):
        twin.detach().copy_(param)
    for _ in range(2):
        step_alike(source, target)
    torch.testing.assert_close(everything(target), everything(source))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_trains_on_alone(params, kernel, duplicate):
    step_alike(optimizer := AdamW(params, max_grad_norm=1))
    step_alike(optimizer, twin := duplicate(optimizer))
    assert_same_bits([twin.grad_norm, *everything(twin)], [optimizer.grad_norm, *everything(optimizer)])
    assert twin.state[params_of(twin)[0]]["step"] == 2


def test_complex_parameters_take_the_reference(device):
    params = [torch.randn(9, dtype=torch.complex64, device=device, requires_grad=True)]
    step_alike(ours := AdamW(params), theirs := torch.optim.AdamW(copies(params)))
    torch.testing.assert_close(everything(ours), everything(theirs))
    with hybrid.use("triton"), pytest.raises(hybrid.BackendNotSupported, match="float dtype"):
        ours.step()


def test_a_step_inside_torch_compile(params, kernel):
    compiled, eager = AdamW(params, max_grad_norm=1), AdamW(copies(params), max_grad_norm=1)
    step = torch.compile(lambda: (compiled.step(), compiled.grad_norm * 2)[1], backend="aot_eager")
    for lr in (0.1, 0.2):
        give_gradients(params, params_of(eager))
        compiled.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = lr
        eager.step()
        assert_same_bits([step(), *everything(compiled)], [eager.grad_norm * 2, *everything(eager)])


def test_opcheck(device):
    lists = [[torch.rand(9, device=device), torch.rand(2, 3, device=device)] for _ in range(4)]
    args = adamw_.bind(*lists, None, [torch.zeros((), device=device) for _ in range(2)], 0.1, 0.9, 0.99, 1e-8, 0.01)
    flat, form = tracing.flatten(args, adamw_.written(args))
    assert set(torch.library.opcheck(adamw_.in_place_operator, (*flat.values(), form, "triton")).values()) == {
        "SUCCESS"
    }
    flat, form = tracing.flatten((lists[1], None), ())
    del flat["written"]
    assert set(torch.library.opcheck(global_norm.operator, (*flat.values(), form, "triton")).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm"),
        ({"max_grad_norm": "1"}, "max_grad_norm"),
        ({"differentiable": True}, "differentiable"),
        ({"rounding": "random"}, "rounding must be 'nearest' or 'stochastic'"),
        ({"master_weights": "no"}, "master_weights must be"),
        ({"seed": None}, "seed must be"),
        ({"lr": -1}, "learning rate"),
    ],
)
def test_bad_options(params, options, message):
    with pytest.raises(ValueError, match=message):
        AdamW(params, **options)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_groups(params):
    with pytest.raises(ValueError, match="covers all groups"):
        AdamW([{"params": params, "max_grad_norm": 1}])
    for option in ({"rounding": "stochastic"}, {"master_weights": True}):
        with pytest.raises(ValueError, match="covers all groups"):
            AdamW([{"params": params, **option}])
        AdamW([{"params": params, **option}], **option)
    with pytest.raises(ValueError, match="twice"):
        AdamW(params * 2)


def test_coupled_weight_decay_is_refused_wherever_it_would_differ(params):
    with pytest.raises(ValueError, match="decoupled_weight_decay=False"):
        AdamW([{"params": params, "decoupled_weight_decay": False}])
    race = Race(params, [{"decoupled_weight_decay": False, "weight_decay": 0}])
    race.run(1)
    race.ours.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="decoupled_weight_decay=False"):
        race.ours.step()


def test_bad_tensors(params, backend):
    step_alike(optimizer := AdamW(params))
    optimizer.state[params[0]]["exp_avg"] = params[0].new_zeros(1)
    with pytest.raises(ValueError, match=r"exp_avgs has shape \[1\] for a parameter of shape \[40\]"):
        optimizer.step()
    with pytest.raises(ValueError, match="expanded"):
        step_alike(AdamW([params[0].detach().expand(2, 40)]))
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()


@pytest.mark.gpu
def test_no_host_sync_on_a_side_stream(params, device, kernel):
    scaler, optimizer = torch.amp.GradScaler(), AdamW(params, max_grad_norm=1)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for slope in (1.0, 2.0, 3.0):
                optimizer.zero_grad()
                torch.cuda._sleep(10_000_000)
                scaler.scale(slope * params[0].sum()).backward()
                scaler.step(optimizer)
                scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert optimizer.grad_norm.item() == pytest.approx(3 * 40**0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic"}, {"master_weights": True}], ids=str)
def test_graph_replay_follows_gradients_and_lr(device, kernel, options):
    params = parameters(device, torch.bfloat16 if options else torch.float32, [(100 * at,) for at in range(1, 40)])
    graphed, eager = (
        AdamW(each, torch.tensor(0.1, device=device), max_grad_norm=1, **options) for each in (params, copies(params))
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (graphed, eager)]
    step_alike(graphed, eager)
    sources = [torch.empty_like(param) for param in params]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for param, source in zip(params, sources, strict=True):
            param.grad = source.clone()
        graphed.step()
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        step_alike(eager)
        for source, twin in zip(sources, params_of(eager), strict=True):
            source.copy_(twin.grad)
        graph.replay()
        assert_same_bits([graphed.grad_norm, *everything(graphed)], [eager.grad_norm, *everything(eager)])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_the_first_step_is_refused(params):
    give_gradients(params)
    optimizer = AdamW(params)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="one step before capturing"):
        optimizer.step()


def test_an_infinite_limit_clips_nothing_even_if_the_norm_overflows(params, backend):
    measuring, plain = AdamW(params, max_grad_norm=float("inf")), AdamW(copies(params))
    give_gradients(params, params_of(plain))
    for optimizer in (measuring, plain):
        params_of(optimizer)[1].grad[0, 0] = 1e20
        optimizer.step()
    assert measuring.grad_norm >= 1e19 and all(param.isfinite().all() for param in params)
    assert_same_bits(params, params_of(plain))
