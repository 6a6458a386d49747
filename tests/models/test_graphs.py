"""graphs=True: replays are never stale, and share one pool."""

import copy
import gc

import pytest
import torch

import hybrid
from hybrid.models.flat.tokens import bucket_of
from tests.models.tiny import (
    assert_same_flat_step,
    assert_same_step,
    batch,
    build,
    gradients,
    of_lengths,
    padded,
    pair,
    with_lora,
)


def graph_calls(calls):
    return dict(calls.backends["flat_stack_graph"])


def test_buckets_waste_little():
    for count in range(1, 40_000, 7):
        bucket = bucket_of(count)
        assert count <= bucket <= max(count + 127, count * 17 / 16) and not bucket % 128 and bucket_of(bucket) == bucket


def test_a_cpu_model_runs_eagerly_and_the_report_says_why():
    plain = build("cpu")
    patched = copy.deepcopy(plain)
    assert "not on a GPU" in str(hybrid.patch(patched, graphs=True))
    assert not graph_calls(assert_same_flat_step(plain, patched))


@pytest.mark.usefixtures("replays")
def test_one_capture_a_bucket(device):
    models = pair(device, graphs=True)
    found = [assert_same_flat_step(*models, **of_lengths(device, *each)) for each in ([9, 5], [200, 9], [70], [99, 99])]
    assert list(map(graph_calls, found)) == [{"capture": 1, "replay": 2}] * 2 + [{"replay": 2}] * 2


@pytest.mark.usefixtures("replays")
def test_varying_lengths_soon_need_no_capture(device):
    plain, patched = pair(device, graphs=True)
    for length in (100, 200, 300, 500):
        assert_same_flat_step(plain, patched, **of_lengths(device, length, 1, 1))
    for length in (400, 690, 30):
        assert graph_calls(assert_same_flat_step(plain, patched, **of_lengths(device, length, 2))) == {"replay": 2}


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_several_forward_passes_and_an_evaluation_before_the_backward_passes(device, order):
    batches, results = [of_lengths(device, *each) for each in ([9, 5], [11, 3], [150, 20])], []
    for model in with_lora(pair(device, "Qwen3", graphs=True)):
        losses = [model(**inputs).loss for inputs in batches]
        with torch.inference_mode():
            logits = model.eval()(**batches[0]).logits
        for at in order:
            losses[at].backward()
        model.train()(**batches[1]).loss.backward()
        results.append((losses, logits, gradients(model)))
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("replays")
def test_results_and_gradients_outlive_later_replays(device):
    model = pair(device, graphs=True)[1]
    out = model.model(batch(device)["input_ids"])[0]
    out.square().sum().backward()
    first = [out, model.model.layers[0].mlp.up_proj.weight.grad]
    copies = [each.clone() for each in first]
    model.zero_grad()
    model(**padded(device, "left")).loss.backward()
    torch.testing.assert_close(first, copies, rtol=0, atol=0)


@pytest.mark.usefixtures("replays")
def test_weights_are_never_stale(device):
    models = pair(device, graphs=True)
    assert_same_flat_step(*models)
    first, second = (build(device).state_dict() for _ in range(2))
    changes = [
        lambda model: model.load_state_dict(first),
        lambda model: model.load_state_dict(copy.deepcopy(second), assign=True),
        lambda model: model.cpu().to(device),
        lambda model: setattr(weight := model.model.layers[1].mlp.up_proj.weight, "data", weight.data * 2),
        lambda model: model.model.layers[0].requires_grad_(False),
        lambda model: model.half().float(),
    ]
    for change in changes:
        for model in models:
            change(model)
        assert graph_calls(assert_same_flat_step(*models))["replay"] == 2


@pytest.mark.usefixtures("replays")
def test_a_frozen_weight_that_changes_before_the_backward_pass_is_an_error(device):
    (model,) = with_lora(pair(device, graphs=True)[1:])
    loss = model(**padded(device)).loss
    model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("replays")
def test_a_hook_stops_the_replays_until_it_is_removed(device):
    plain, patched = models = pair(device)
    report = hybrid.patch(patched, graphs=True)
    assert_same_flat_step(*models)
    hooks = [model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out / 2) for model in models]
    with hybrid.record() as calls:
        assert_same_step(plain, patched)
    assert not graph_calls(calls) and "layers.0.mlp is hooked" in str(report)
    for hook in hooks:
        hook.remove()
    assert graph_calls(assert_same_flat_step(*models)) == {"replay": 2}


@pytest.mark.gpu
def test_on_a_side_stream_and_with_a_forced_backend(device):
    models = pair(device, graphs=True)
    assert_same_flat_step(*models)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert graph_calls(assert_same_flat_step(*models)) == {"replay": 2}
    torch.cuda.synchronize()
    with hybrid.use("torch"), hybrid.record() as calls:
        assert_same_step(*models)
    assert not graph_calls(calls) and set(calls.backends["flat_attention"]) == {"torch"}


@pytest.mark.gpu
def test_a_whole_step_in_the_users_own_graph(device):
    plain, patched = pair(device, graphs=True)
    inputs, graph, side = {**batch(device), "use_cache": False}, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        with torch.cuda.stream(side):
            patched(**inputs, output_hidden_states=True)
        with torch.cuda.graph(graph, stream=side):
            loss = patched(**inputs).loss
        inputs["labels"][1, 4:] = -100
        graph.replay()
        torch.testing.assert_close(loss, plain(**inputs).loss)


@pytest.mark.gpu
@pytest.mark.parametrize("leave", [hybrid.unpatch, torch.nn.Module.cpu])
def test_the_pool_is_given_back(device, leave):
    def pools():
        torch.cuda.empty_cache()
        return {tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot()} - {(0, 0)}

    gc.collect()
    before, model = pools(), pair(device, graphs=True)[1]
    for length in (9, 200):
        model(**of_lengths(device, length)).loss.backward()
    assert len(pools() - before) == 1
    leave(model)
    assert not pools() - before
