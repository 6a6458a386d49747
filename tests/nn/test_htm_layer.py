import copy
import functools

import pytest
import torch
from torch.distributed import _composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.utils.checkpoint import checkpoint

import hybrid
from examples import htm_features
from hybrid.htm import HTM, SpatialPooler
from hybrid.nn import HTMLayer
from tests.htm.cases import SMALL, assert_same_state, changed, fields, sequences
from tests.memory import retried


class Network(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = HTMLayer(SMALL, 3, [1, 2, 3], device)
        self.embedding = torch.nn.Embedding(SMALL.columns + 1, 4, device=device)

    def forward(self, x, bits):
        anomaly, columns = self.layer(bits)
        return (x * self.embedding(columns + 1).sum(2) * anomaly[..., None].to(x.dtype)).sin()


def batch(device, rows=3):
    return sequences(rows, 12, SMALL.input_bits).to(device)


def train(run, network, device, wrap=lambda function, *args: function(*args)):
    """Two calls before one backward pass, and a smaller batch after it."""
    x = torch.ones(4, device=device, requires_grad=True)
    outputs = [wrap(run, x, batch(device)), wrap(run, x, batch(device).flip(1))]
    sum(outputs).sum().backward()
    outputs.append(wrap(run, x, batch(device, 2)))
    outputs[-1].sum().backward()
    return [*outputs, x.grad, network.embedding.weight.grad]


def test_it_learns_in_train_and_is_frozen_in_eval(ptx_device):
    layer, model, bits = HTMLayer(SMALL, 3, device=ptx_device), HTM(SMALL, 3), batch(ptx_device)
    for training in (True, True, False):
        with hybrid.use("ptx"):
            found = layer.train(training)(bits)
        with hybrid.use("torch"):
            model.reset()
            expected = model(bits.cpu(), learn=training)
        assert torch.equal(found.anomaly.cpu(), expected.anomaly) and not found.anomaly.requires_grad
        assert torch.equal(found.active_columns.cpu(), expected.active_columns)
    assert_same_state(layer.htm, model)
    assert fields(model)["tm_steps"].tolist() == [24] * 3


def test_carrying_over_joins_the_calls(device):
    layer, bits = HTMLayer(SMALL, 3, device=device, carry_over=True), batch(device).repeat(1, 3, 1)
    parts = [layer(part).anomaly for part in bits.split(7, 1)]
    assert torch.equal(torch.cat(parts, 1), HTM(SMALL, 3, device=device)(bits).anomaly)


def test_indices_are_bits_and_a_bad_one_marks_its_row(device):
    by_bits, by_indices, bits = HTMLayer(SMALL, 3, device=device), HTMLayer(SMALL, 3, device=device), batch(device)
    indices = torch.where(bits, torch.arange(SMALL.input_bits, device=device), -1).flip(2).int()
    lengths, before = torch.tensor([12, 5, 12], device=device), by_indices.htm.state[2].clone()
    indices[1, 5, 0] = indices[2, 3, 0] = SMALL.input_bits  # the first is past its row's length
    found, expected = by_indices(indices, lengths), by_bits(bits, lengths)
    assert torch.equal(found.anomaly[:2], expected.anomaly[:2]) and found.anomaly[2].isnan().all()
    assert torch.equal(by_indices.htm.state[:2], by_bits.htm.state[:2]) and torch.equal(by_indices.htm.state[2], before)


def test_zeros_and_ones_are_bits_in_any_integer_type(device):
    by_bits, by_integers, bits = HTMLayer(SMALL, 3, device=device), HTMLayer(SMALL, 3, device=device), batch(device)
    torch.testing.assert_close(by_integers(bits.long()), by_bits(bits), rtol=0, atol=0)


def test_a_model_that_is_put_in_brings_its_configuration(device):
    layer, bits = HTMLayer(SMALL, 3, device=device), batch(device).repeat(1, 3, 1)
    layer.htm = HTM(changed(SMALL, tm_increment=0.37), 3, device=device)
    alone = copy.deepcopy(layer.htm)
    assert torch.equal(layer(bits).anomaly, alone(bits).anomaly)
    assert_same_state(layer.htm, alone)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_torchscript_traces_it(device):
    layer, bits = HTMLayer(SMALL, 3, device=device).eval(), batch(device)
    traced = torch.jit.trace(layer, bits)
    torch.testing.assert_close(traced(bits.flip(1)), tuple(layer(bits.flip(1))), rtol=0, atol=0)


def test_bad_arguments_are_named():
    layer = HTMLayer(SMALL, 2)
    with pytest.raises(ValueError, match="batch <= streams = 2"):
        layer(batch("cpu"))
    with pytest.raises(TypeError, match="bools, or of indices in int16"):
        layer(batch("cpu", 2).float())
    with pytest.raises(ValueError, match="input_bits = 37"):
        layer(batch("cpu", 2)[..., 1:])


def nested(function, *args, outer, inner):
    return checkpoint(functools.partial(checkpoint, function, use_reentrant=inner), *args, use_reentrant=outer)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(checkpoint, use_reentrant=False),
        functools.partial(checkpoint, use_reentrant=True),
        *(functools.partial(nested, outer=outer, inner=inner) for outer in (False, True) for inner in (False, True)),
    ],
)
def test_checkpointing_learns_once(wrap, device):
    ours = Network(device)
    plain = copy.deepcopy(ours)
    torch.testing.assert_close(train(ours, ours, device, wrap), train(plain, plain, device))
    assert_same_state(ours.layer.htm, plain.layer.htm)


class TwoLayers(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.first, self.layer = Network(device), HTMLayer(SMALL, 3, device=device)
        self.embedding = self.first.embedding

    def forward(self, x, bits):
        return self.first(x, bits).sin() + self.layer(bits.flip(1)).anomaly[..., None]


@pytest.mark.parametrize("inner", [lambda module: module, _composable.checkpoint, checkpoint_wrapper, offload_wrapper])
def test_the_composable_checkpoint_learns_once(inner, device):
    ours = TwoLayers(device)
    plain = copy.deepcopy(ours)
    ours.first = inner(ours.first)
    torch.testing.assert_close(train(_composable.checkpoint(ours), ours, device), train(plain, plain, device))
    assert_same_state(ours.first.layer.htm, plain.first.layer.htm)
    assert_same_state(ours.layer.htm, plain.layer.htm)


def test_a_frozen_pooler_may_be_recomputed_and_a_model_may_watch_gradients(device):
    pooler, watcher, bits = SpatialPooler(SMALL, 3, device=device), HTM(SMALL, 3, device=device), batch(device)
    x, seen = torch.ones((), device=device, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(watcher(bits)))
    checkpoint(lambda x: x * pooler(bits, learn=False), x, use_reentrant=False).sum().backward()
    assert x.grad == pooler(bits, learn=False).sum() and len(seen) == 1


def test_functional_call_runs_on_the_given_state(device):
    layer, bits = HTMLayer(SMALL, 3, device=device), batch(device)
    other, before = HTMLayer(SMALL, 3, seed=5, device=device), layer.htm.state.clone()
    expected = copy.deepcopy(other)(bits)
    torch.testing.assert_close(torch.func.functional_call(layer, other.state_dict(), bits), expected, rtol=0, atol=0)
    assert torch.equal(layer.htm.state, before)


def test_a_recomputation_that_cannot_be_replayed_raises_and_changes_nothing(device):
    layer, bits, x = HTMLayer(SMALL, 3, device=device), batch(device), torch.ones((), device=device, requires_grad=True)
    by_the_model = checkpoint(lambda x: x * layer.htm(bits).anomaly, x, use_reentrant=False)
    by_hand = x * layer(bits).anomaly
    by_hand.register_hook(lambda grad: grad * layer(bits).anomaly)
    before = layer.htm.state.clone()
    for output, message in ((by_the_model, "use hybrid.nn.HTMLayer"), (by_hand, "HTMLayer cannot run in a back")):
        with pytest.raises(RuntimeError, match=message):
            output.sum().backward()
    assert torch.equal(layer.htm.state, before)


@pytest.mark.parametrize("case", ["whole", "checkpoint around", "checkpoint inside", "inside, after a validation"])
def test_compiled_it_learns_once(case, device):
    torch.compiler.reset()
    ours = Network(device)
    plain, checkpointed = copy.deepcopy(ours), functools.partial(checkpoint, use_reentrant=False)
    compile = functools.partial(torch.compile, backend="inductor" if device.type == "cuda" else "aot_eager")
    if case == "whole":
        found = train(compile(ours, fullgraph=True), ours, device)
    elif case == "checkpoint around":
        found = train(compile(ours, fullgraph=True), ours, device, checkpointed)
    else:
        if case == "inside, after a validation":
            compile(ours.eval(), fullgraph=True)(torch.ones(4, device=device), batch(device))
            plain.eval()(torch.ones(4, device=device), batch(device))
            ours.train(), plain.train()
        found = train(compile(lambda *args: checkpoint(ours, *args, use_reentrant=False)), ours, device)
    torch.testing.assert_close(found, train(plain, plain, device))
    assert_same_state(ours.layer.htm, plain.layer.htm)


def test_changes_of_dtype_and_autocast_leave_it_alone(device):
    ours = Network(device)
    plain, bits = copy.deepcopy(ours), batch(device)
    assert not list(ours.layer.buffers()) and "layer.htm._extra_state" in ours.state_dict()  # DDP sends buffers
    ours.to(torch.bfloat16).type(torch.bfloat16).to_empty(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(ours.layer(bits), plain.layer(bits), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_graph_replays_and_nothing_waits(device):
    ours, plain, bits = HTMLayer(SMALL, 3, device=device), HTMLayer(SMALL, 3), batch(device)
    indices, graph = torch.where(bits, torch.arange(SMALL.input_bits, device=device), -1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = ours(indices)
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(found, plain(bits.cpu()), rtol=0, atol=0, check_device=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(indices)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_in_the_example_both_the_network_and_the_htm_learn(device):
    history = torch.tensor(htm_features.train(20, device))
    (first_loss, first_anomaly), (loss, anomaly) = history[0], history[-5:].mean(0)
    assert loss < 0.7 * first_loss and anomaly < 0.9 * first_anomaly


def test_running_out_of_memory_at_any_point_leaves_the_state(device):
    layer, bits = HTMLayer(SMALL, 3, device=device), batch(device)
    layer(bits)
    twin = copy.deepcopy(layer)
    found = retried(lambda: layer(bits), lambda: assert_same_state(layer.htm, twin.htm))
    torch.testing.assert_close(found, twin(bits), rtol=0, atol=0)
