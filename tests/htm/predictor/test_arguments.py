import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hybrid.htm import Config, DataError, Predictor
from tests.htm.predictor.cases import TINY, activity, assert_same_bits, config_of, on

RANGE = {"low": 0, "high": 1}


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({}, ValueError, "give both low and high"),
        ({"low": 1, "high": 1}, ValueError, "low must be below high"),
        ({"low": 0, "high": [1, torch.nan]}, ValueError, "both finite, not 0.0 and nan"),
        ({"low": -1e308, "high": 1e308}, ValueError, "low must be below high"),
        ({"low": 0, "high": [1, 2, 3]}, ValueError, "high must be a number, or one for each of 2 streams"),
        ({"low": "0", "high": 1}, TypeError, "low must be an array of real numbers"),
        ({**RANGE, "categories": 3}, ValueError, "but not both"),
        ({"buckets": 3, "categories": 3}, ValueError, "but not both"),
        ({"categories": ["a", "b"]}, TypeError, "categories takes integers"),
        ({"categories": 1025}, ValueError, "categories must be from 2 to 1,024"),
        ({**RANGE, "buckets": 1}, ValueError, "buckets must be from 2"),
        ({**RANGE, "horizons": 0}, ValueError, "horizons must be from 1"),
        ({**RANGE, "horizons": 1.5}, TypeError, "horizons takes integers"),
        ({**RANGE, "horizons": []}, ValueError, "one or more distinct"),
        ({**RANGE, "horizons": [2, 2]}, ValueError, "one or more distinct"),
        ({**RANGE, "contexts": 4}, ValueError, "contexts must be from 0 to 3"),
        ({**RANGE, "rate": torch.nan}, ValueError, "rate must be above 0"),
        ({**RANGE, "rate": "fast"}, TypeError, "rate must be a number"),
        ({**RANGE, "rate": 0.001, "buckets": 1024}, ValueError, "rate must be at least 0.0043 for 1024 buckets"),
        ({**RANGE, "device": "meta"}, ValueError, "device must be"),
        ({**RANGE, "streams": -1}, ValueError, "streams must not be negative"),
        ({**RANGE, "streams": 10**9, "config": Config()}, MemoryError, "of 8.65 MB need .* lower contexts"),
        ({**RANGE, "config": {}}, TypeError, "config must be a hybrid.htm.Config"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        Predictor(**{"config": TINY, "streams": 2, **settings})


def test_the_lowest_rate_still_learns():
    predictor = Predictor(TINY, categories=1024, rate=0.0043)
    forecast = predictor(activity(TINY, 1, 50), torch.full((1, 50), 700))
    assert forecast.most_likely[0, -1] == 700


def test_a_bad_call_changes_nothing(device):
    predictor, output = Predictor(TINY, 2, categories=3, device=device), on(activity(TINY, 2, 4), device)
    before, values = predictor.state.clone(), torch.zeros(2, 4)
    for arguments, error, message in [
        ({"output": output.anomaly}, TypeError, "output must be what an HTM returns"),
        ({"output": output.active_columns}, ValueError, "call the HTM with cells=True"),
        ({"output": on(activity(TINY, 3, 4), device)}, ValueError, r"must be \[streams = 2, steps"),
        ({"output": on(activity(config_of(12, 3, 3), 2, 4), device)}, ValueError, "for the predictor's config"),
        ({"output": on(output, "meta")}, ValueError, "output is on meta"),
        ({"values": None}, ValueError, "values are needed to learn"),
        ({"values": values[0]}, ValueError, r"values must be \[streams = 2, steps = 4\]"),
        ({"values": [["a"] * 4] * 2}, TypeError, "values must be an array of real numbers"),
        ({"values": values.to("meta")}, ValueError, "values is on meta"),
        ({"values": values + 3}, DataError, r"values\[0, 0\] is 3.0, not a category from 0 to 2"),
        ({"values": values.to(device) + 0.5}, DataError, "is 0.5, not a category"),
        ({"lengths": [4, 5]}, DataError, r"lengths\[1\] is 5"),
        ({"resets": values}, TypeError, "resets must be bools"),
        ({"learn": "no"}, TypeError, "learn must be True or False"),
        ({"validate": 1}, TypeError, "validate must be"),
    ]:
        with pytest.raises(error, match=message):
            predictor(**{"output": output, "values": values, **arguments})
    assert torch.equal(predictor.state, before)


def test_columns_of_a_larger_model_are_refused_but_padding_is_free(device):
    predictor, values = Predictor(TINY, categories=3, contexts=0, device=device), [[0, 1, 99]]
    columns = torch.tensor([[[0, 1, 2], [3, 4, -1], [5, 6, 11]]], dtype=torch.int32, device=device)
    with pytest.raises(DataError, match=r"active_columns\[0, 2, 2\] is 11, not from 0 to 10"):
        predictor(columns, values)
    assert predictor(columns, values, lengths=[2]).most_likely[0, 2] == -1


def test_values_may_be_in_any_container(device):
    output, values = on(activity(TINY, 2, 6), device), torch.randint(4, (6, 2)).T
    forms = [values.to(device), values.half(), values.tolist(), values.numpy(), pd.DataFrame(values.numpy())]
    horizons = np.array([1, 2])
    first, *others = (Predictor(TINY, 2, horizons=horizons, low=0, high=3).to(device)(output, form) for form in forms)
    for other in others:
        assert_same_bits(other, first)


def test_bad_questions_to_a_forecast():
    output, values = activity(TINY, 1, 2), [[0, 1]]
    with pytest.raises(TypeError, match="categories have no order"):
        Predictor(TINY, categories=2)(output, values).quantile(0.5)
    with pytest.raises(ValueError, match="q must be from 0 to 1, not 90"):
        Predictor(TINY, **RANGE)(output, values).quantile(90)


def test_a_checkpoint_may_not_teach_it_twice():
    predictor, output, x = Predictor(TINY, **RANGE), activity(TINY, 1, 2), torch.ones((), requires_grad=True)
    result = checkpoint(lambda x: x * predictor(output, [[0, 1]]).mean, x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="call it outside the checkpoint"):
        result.sum().backward()
