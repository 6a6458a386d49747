"""A predictor under torch.compile and CUDA graphs, and without waits for the GPU."""

import pytest
import torch

from hybrid.htm import Predictor
from tests.htm.predictor.cases import TINY, activity, assert_same_bits, on


def pair(device):
    return [
        Predictor(TINY, 2, horizons=(3, 1), low=-3.0, high=7.5, buckets=7, device=device),
        Predictor(TINY, 2, horizons=2, categories=33, contexts=0, device=device),
    ]


def arguments(steps, device, seed=0):
    output = on(activity(TINY, 2, steps, seed), device)
    values = output.active_columns[:, :, 0].double()
    return output, values, torch.tensor([steps, 5 + seed], device=device), values == 4


def program(predictors, output, values, lengths, resets, validate=None):
    predictors[0].reset(resets[:, 0])
    return [predictor(output, values, True, lengths, resets, validate=validate) for predictor in predictors]


def assert_same_run(found, ours, expected, theirs):
    assert_same_bits(found, expected)
    assert_same_bits([predictor.state for predictor in ours], [predictor.state for predictor in theirs])


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_as_one_graph(device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic, backend=backend)
    ours, theirs = pair(device), pair("cpu")
    for steps in (12, 9 if dynamic else 12):
        found = compiled(ours, *arguments(steps, device))
        assert_same_run(found, ours, program(theirs, *arguments(steps, "cpu")), theirs)


@pytest.mark.gpu
def test_a_graph_replays_on_new_data(device):
    ours, theirs, given = pair(device), pair("cpu"), arguments(12, device)
    assert program(pair(device), *given)[0].median.is_cuda
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = program(ours, *given)
        median = found[0].median
    for seed in (1, 2):
        new = arguments(12, "cpu", seed)
        for target, source in zip((*given[0][:3], *given[1:]), (*new[0][:3], *new[1:]), strict=True):
            target.copy_(source)
        graph.replay()
        expected = program(theirs, *new)
        assert_same_run(found, ours, expected, theirs)
        assert_same_bits(median, expected[0].median)


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_gpu(device):
    ours, theirs, given, on_host = pair(device), pair("cpu"), arguments(12, device), arguments(12, "cpu")
    program(pair(device), *given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [*program(ours, *given, validate=False), ours[0](given[0], on_host[1], lengths=[12, 5])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [*program(theirs, *on_host), theirs[0](on_host[0], on_host[1], lengths=[12, 5])]
    assert_same_run(found, ours, expected, theirs)
