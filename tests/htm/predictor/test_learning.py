"""What a predictor learns. These run its kernels if there is a GPU, and else its reference."""

import itertools

import pytest
import torch

from hybrid.htm import HTM, CategoryEncoder, Config, Forecast, Predictor, ScalarEncoder, SpatialPooler, TemporalMemory
from tests.htm.predictor.cases import TINY, activity, assert_same_bits, each, on

SIZES = {"columns": 128, "active_columns": 8, "cells_per_column": 4}
SIZES |= {"activation_threshold": 6, "matching_threshold": 4, "new_synapses": 8}


def columns_of(symbols, device):
    """Three columns of TINY for each of the symbols 0, 1 and 2."""
    return (3 * symbols[..., None] + torch.arange(3)).int().to(device)


def test_it_forecasts_a_value_at_each_horizon(device):
    values = 10 * torch.sin(torch.arange(400.0) * 2 * torch.pi / 9 + 0.3)[None]
    model = HTM(Config(100, **SIZES), device=device)
    predictor = Predictor(model.config, horizons=[4, 1, 11], low=-10, high=10, buckets=16, device=device)
    forecast = predictor(model(ScalarEncoder(-10, 10, 100, 5)(values.to(device)), cells=True), values)
    assert forecast.probabilities.shape == (1, 400, 3, 16)
    for which, horizon in enumerate(predictor.horizons):
        for point in (forecast.mean, forecast.median, forecast.most_likely):
            errors = point[0, :-horizon, which].cpu() - values[0, horizon:]
            assert errors[-50:].abs().max() < 20 / 15  # a bucket


def test_cells_tell_abcd_from_xbcy_and_columns_cannot(device):
    config, symbols = Config(**SIZES, punishment=0.02), torch.tensor([[0, 1, 2, 3, 4, 1, 2, 5] * 80])
    columns, resets = (8 * symbols[..., None] + torch.arange(8)).to(device), torch.arange(640)[None] % 4 == 0
    output = TemporalMemory(config, device=device)(columns, resets=resets, cells=True)
    by_cells, by_columns = (
        Predictor(config, categories=6, contexts=contexts, rate=1, device=device)(output, symbols, resets=resets)
        for contexts in (None, 0)
    )
    assert by_cells.most_likely[0, -8:, 0].tolist()[2::4] == [3, 5]
    assert min(by_cells.probabilities[0, -6, 0, 3], by_cells.probabilities[0, -2, 0, 5]) > 0.9
    assert max(by_columns.probabilities[0, -6, 0, 3], by_columns.probabilities[0, -2, 0, 5]) < 0.5


def test_it_reads_a_pooler_alone(device):
    labels, config = torch.arange(60)[None] % 3, Config(63, columns=128, active_columns=8, cells_per_column=None)
    columns = SpatialPooler(config, device=device)(CategoryEncoder(3)(labels).to(device))
    forecast = Predictor(config, categories=3, device=device)(columns, labels)
    assert forecast.most_likely[0, -3:, 0].tolist() == [1, 2, 0]


def test_probabilities_approach_the_frequencies(device):
    frequencies = torch.tensor([0.6, 0.3, 0.1, 0])
    labels, predictor = frequencies.multinomial(2000, True)[None], Predictor(TINY, categories=4, contexts=0, rate=0.1)
    found = predictor.to(device)(columns_of(0 * labels, device), labels).probabilities[0, 1000:, 0].cpu()
    assert (found.mean(0) - frequencies).abs().max() < 0.03
    assert (found > 0).all() and (found.sum(1) - 1).abs().max() < 1e-6


def test_the_mean_resolves_values_between_buckets(device):
    values, predictor = torch.full((1, 300), 2.3), Predictor(TINY, low=0, high=4, buckets=5, contexts=0, device=device)
    forecast = predictor(columns_of(torch.zeros(1, 300), device), values)
    assert forecast.mean[0, -1].item() == pytest.approx(2.3, abs=0.01) and forecast.most_likely[0, -1] == 2


def test_the_integers_follow_a_softmax_regression_in_floats(device):
    steps, horizon, rate, output = 200, 2, 3.0, activity(TINY, 1, 200)
    values, weights, expected = 6 * torch.rand(steps, dtype=torch.float64), torch.zeros(11, 7).double(), []
    features = (output.active_columns[0, :, :, None] == torch.arange(11)).sum(1).double()
    for step in range(steps):
        if step >= horizon:
            past, target = features[step - horizon], (1 - (values[step] - torch.arange(7)).abs()).relu()
            weights += rate / 3 * past[:, None] * (target - (past @ weights).softmax(0))
        expected.append((features[step] @ weights).softmax(0))
    predictor = Predictor(TINY, horizons=horizon, low=0, high=6, buckets=7, contexts=0, rate=rate, device=device)
    found = predictor(on(output, device), values[None]).probabilities[0, :, 0].cpu()
    assert (found - torch.stack(expected)).abs().max() < 0.002


def test_no_forecast_depends_on_a_later_step_or_on_the_split(device):
    output, values = on(activity(TINY, 2, 30), device), torch.rand(2, 30)
    whole, stepwise = (Predictor(TINY, 2, horizons=(1, 4), low=0, high=1, device=device) for _ in range(2))
    expected = whole(output, values)
    for step in range(30):
        found = stepwise(each(output, lambda tensor, step=step: tensor[:, step, None]), values[:, step, None])
        for name in ("probabilities", "mean", "median"):
            assert_same_bits(getattr(found, name)[:, 0], getattr(expected, name)[:, step])
    assert_same_bits(stepwise.state, whole.state)


def test_streams_and_horizons_are_independent(device):
    output, values, highs, lengths = on(activity(TINY, 3, 20), device), 3 * torch.rand(3, 20), [1, 2, 3], [20, 7, 0]
    together = Predictor(TINY, 3, horizons=(2, 5), low=0, high=highs, device=device)(output, values, lengths=lengths)
    for (stream, length), (which, horizon) in itertools.product(enumerate(lengths), enumerate((2, 5))):
        part = slice(stream, stream + 1), slice(length)
        predictor = Predictor(TINY, horizons=horizon, low=0, high=highs[stream], device=device)
        alone = predictor(each(output, lambda tensor, part=part: tensor[part]), values[part])
        assert_same_bits(together.mean[stream, :length, which], alone.mean[0, :, 0])
        for point in (together.mean, together.median, together.most_likely):
            assert point[stream, length:].isnan().all()


@pytest.mark.parametrize(
    ("settings", "missing"),
    [({"low": 0, "high": 2, "buckets": 3}, missing) for missing in (torch.nan, torch.inf, None)]
    + [({"categories": 3}, missing) for missing in (torch.nan, -1)],
)
def test_a_missing_value_teaches_nothing_and_still_gets_a_forecast(settings, missing, device):
    symbols, predictor = torch.arange(60)[None] % 3, Predictor(TINY, **settings, contexts=0, device=device)
    predictor(columns_of(symbols, device), symbols)
    found = predictor(columns_of(symbols, device), [[missing] * 60])
    assert_same_bits(found.probabilities[:, -3:], found.probabilities[:, :3])
    assert found.most_likely[0, -3:, 0].tolist() == [1, 2, 0]


def test_a_gap_keeps_values_in_step_with_their_cells(device):
    symbols = torch.arange(90)[None] % 3
    predictor = Predictor(TINY, horizons=2, categories=3, contexts=0, device=device)
    forecast = predictor(columns_of(symbols, device), symbols.masked_fill(torch.arange(90) % 2 == 0, -1))
    assert forecast.most_likely[0, -3:, 0].tolist() == [2, 0, 1]


def test_nothing_is_learned_across_a_reset(device):
    symbols = torch.tensor([[0, 1], [0, 1]])
    flagged, called = (Predictor(TINY, 2, categories=3, contexts=0, device=device) for _ in range(2))
    flagged(columns_of(symbols, device), symbols, resets=[[False, True], [False, False]])
    called(columns_of(symbols[:, :1], device), symbols[:, :1])
    called.reset([0])
    called(columns_of(symbols[:, 1:], device), symbols[:, 1:])
    assert_same_bits(called.state, flagged.state)
    called.reset()
    after_zero = called(columns_of(symbols[:, :1], device), symbols[:, :1]).probabilities[:, 0, 0, 1]
    assert after_zero[0].item() == pytest.approx(1 / 3) and after_zero[1] > 0.8


@pytest.mark.parametrize(("streams", "steps"), [(0, 4), (2, 0)])
def test_empty_calls(streams, steps, device):
    predictor = Predictor(TINY, streams, low=0, high=1, device=device)
    forecast = predictor(on(activity(TINY, streams, steps), device), torch.zeros(streams, steps))
    assert forecast.mean.shape == forecast.median.shape == forecast.most_likely.shape == (streams, steps, 1)


def test_point_forecasts_of_a_known_distribution(device):
    probabilities = torch.tensor([[0.125, 0.25, 0.5, 0.125], [torch.nan] * 4], device=device).view(1, 2, 1, 4)
    forecast = Forecast(probabilities, torch.tensor([[10.0, 40.0]], dtype=torch.float64, device=device))
    assert forecast.bucket_values.tolist() == [[10, 20, 30, 40]]
    points = [forecast.most_likely, forecast.mean, forecast.median, *map(forecast.quantile, (0, 0.25, 1))]
    assert [point[0, 0].item() for point in points] == [30, 26.25, 27.5, 10, 20, 40]
    assert all(point[0, 1].isnan() for point in points)
    assert Forecast(probabilities, None).most_likely.tolist() == [[[2], [-1]]]
