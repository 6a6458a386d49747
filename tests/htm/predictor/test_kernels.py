"""The PTX against the reference, to the bit, in results and state."""

import copy
import itertools

import pytest
import torch

import hybrid
from hybrid.htm import Config, Predictor
from hybrid.htm.predictor import launches
from hybrid.htm.predictor.layout import fields
from hybrid.ptx.shipped import ROOT
from tests.htm.predictor.cases import TINY, activity, assert_same_bits, config_of, each, on

VALUES = {"low": -3.0, "high": 7.5, "buckets": 7, "horizons": (3, 1)}
CATEGORIES = {"categories": 33, "horizons": 2, "contexts": 0}
SIZES = {
    "fewer buckets than a warp": (TINY, VALUES),
    "a bucket over a warp, without cells": (TINY, CATEGORIES),
    "the least of everything": (config_of(1, 1, 1), {"categories": 2, "contexts": 1, "rate": 32}),
    "more rows than threads": (config_of(301, 131, 64), {"low": 0, "high": 5, "buckets": 65, "contexts": 5}),
    "the most buckets": (config_of(5, 2, 2), {"low": 1, "high": 2, "buckets": 1024}),
    "the defaults": (Config(), {"low": 0, "high": 5}),
}


def values_for(settings, streams, steps):
    if "categories" in settings:
        return torch.randint(-1, settings["categories"], (streams, steps)).double()
    shares = 1.4 * torch.rand(streams, steps, dtype=torch.float64) - 0.2  # some are beyond either end
    return (settings["low"] + shares * (settings["high"] - settings["low"])).masked_fill(shares > 1.1, torch.nan)


def compare(reference, device, output, values, cuts=(), learn=True, lengths=None, resets=None):
    """The kernels, in calls that end at `cuts`, against one call of the reference."""
    ours, found, steps = copy.deepcopy(reference).to(device), [], output.anomaly.shape[1]
    with hybrid.use("torch"):
        expected = reference(output, values, learn, lengths, resets, validate=False).probabilities
    for first, end in itertools.pairwise([0, *cuts, steps]):

        def part(tensor, first=first, end=end):
            return None if tensor is None else tensor[:, first:end].to(device)

        left = lengths if lengths is None or not cuts else (lengths - first).clamp(0, end - first)
        with hybrid.use("ptx"):
            found.append(ours(each(output, part), part(values), learn, left, part(resets), validate=False))
    assert_same_bits(torch.cat([forecast.probabilities for forecast in found], 1), expected)
    assert_same_bits(ours.state, reference.state)
    return expected


@pytest.mark.parametrize("size", SIZES)
def test_awkward_sizes(size, ptx_device):
    config, settings = SIZES[size]
    predictor = Predictor(config, 2, **settings)
    compare(predictor, ptx_device, activity(config, 2, 14), values_for(settings, 2, 14))
    assert fields(predictor.state, predictor._spec)["weights"].any()


@pytest.mark.parametrize("settings", [VALUES, CATEGORIES], ids=["values", "categories"])
class TestCalls:
    def test_any_split_with_lengths_and_resets(self, settings, ptx_device):
        lengths, resets = torch.tensor([40, 0, 17, 1, 39]), torch.rand(5, 40) < 0.1
        output, values = activity(TINY, 5, 40), values_for(settings, 5, 40)
        compare(Predictor(TINY, 5, **settings), ptx_device, output, values, (1, 2, 2, 9, 30), True, lengths, resets)

    def test_a_frozen_predictor_keeps_its_weights(self, settings, ptx_device):
        predictor, output, values = Predictor(TINY, 2, **settings), activity(TINY, 2, 9), values_for(settings, 2, 9)
        predictor(output, values)
        weights = fields(predictor.state, predictor._spec)["weights"]
        before = weights.clone()
        for given in (values, None):
            compare(predictor, ptx_device, output, given, learn=False)
        assert torch.equal(weights, before)

    def test_bad_data_touches_nothing_else(self, settings, ptx_device):
        odd = [torch.inf, -torch.inf, torch.nan, 1e308, -1e308, 5e-324, -0.0, -1, -2, 0.5, 32, 33, 7.5, -3, 2.0**31]
        output, values = activity(TINY, 3, len(odd)), torch.tensor(odd, dtype=torch.float64).repeat(3, 1)
        output.active_columns[:, ::2, 0] = torch.tensor([[11], [2**31 - 1], [-(2**31)]])
        lengths = torch.tensor([len(odd), len(odd) + 1, len(odd)])
        found = compare(Predictor(TINY, 3, **settings), ptx_device, output, values, lengths=lengths)
        refused = [0, 1, 3, 4, 5, 8, 9, 11, 12, 13, 14] if "categories" in settings else []
        assert found[0, :, 0, 0].isnan().nonzero()[:, 0].tolist() == refused
        assert found[1].isnan().all()

    def test_no_word_of_the_state_is_trusted(self, settings, ptx_device):
        predictor = Predictor(TINY, 4, **settings)
        predictor.state.random_(-(2**31), 2**31)
        fields(predictor.state, predictor._spec)["history"][::2].random_(-5, 50)
        compare(predictor, ptx_device, activity(TINY, 4, 10), values_for(settings, 4, 10))

    def test_inputs_may_start_anywhere(self, settings, ptx_device):
        output, values = activity(TINY, 1, 8), values_for(settings, 1, 8)
        with hybrid.use("torch"):
            expected = Predictor(TINY, **settings)(each(output, lambda tensor: tensor[:, 1:]), values[:, 1:])
        later = each(on(output, ptx_device), lambda tensor: tensor[:, 1:])
        with hybrid.use("ptx"):
            found = Predictor(TINY, **settings, device=ptx_device)(later, values.to(ptx_device)[:, 1:])
        assert_same_bits(found, expected)
        assert_same_bits(found.most_likely, expected.most_likely)


def test_more_streams_than_a_gpu_runs_at_once(ptx_device):
    streams = 1500 if ptx_device.type == "cuda" else 40
    predictor = Predictor(TINY, streams, **VALUES)
    compare(predictor, ptx_device, activity(TINY, streams, 5), values_for(VALUES, streams, 5))


@pytest.mark.gpu
def test_records_beyond_4_gib(device):
    if torch.cuda.mem_get_info(device)[0] < 6e9:
        pytest.skip("needs 6 GB on the GPU")
    config, settings = SIZES["the defaults"]
    output, values = activity(config, 1, 4), values_for(settings, 1, 4)
    many, one = Predictor(config, 520, **settings, device=device), Predictor(config, **settings)
    with hybrid.use("ptx"):
        found = many(each(on(output, device), lambda x: x.expand(520, *x.shape[1:])), values.expand(520, -1))
    assert many.state[:-1].nbytes > 2**32
    assert_same_bits(found.probabilities[-1:], one(output, values).probabilities)
    assert_same_bits(many.state[-1:], one.state)


@pytest.mark.parametrize("size", ["the most buckets", "the defaults"])
def test_the_kernels_assemble_for_sm_80_without_spills(size):
    config, settings = SIZES[size]
    spec = Predictor(config, 0, **settings)._spec
    for name, defines in (("steps", launches.steps_defines(spec, 1)), ("rows", launches.rows_defines(spec))):
        log = hybrid.ptx.check(ROOT / "predictor" / f"{name}.ptx", "sm_80", defines=defines)
        assert not log.warnings() and log.resources()[f"predictor_{name}"].spills == 0
