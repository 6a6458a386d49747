import math

import numpy as np
import pandas as pd
import pytest
import torch

from hybrid.weights import DataError

SKY = ("sky(sun)", "sky(rain)")


def by_hand(burglary=0.1, quake=0.2, sun=0.2, rain=0.5):
    """The answers and the likelihood, given that Ann does not call and it is not wet."""
    quiet = (1 - 0.9 * burglary) * (1 - 0.3 * quake)
    silent, dry = 0.3 + 0.7 * quiet, 1 - 0.6 * rain
    answers = [burglary * (0.3 + 0.07 * (1 - 0.3 * quake)) / silent, quiet / silent * (1 - sun - rain) / dry]
    return [*answers, 0.4 * rain / dry], silent * dry


def test_a_program_describes_itself(alarm):
    assert alarm.queries == ["burglary", "calm", "sky(rain)"] and alarm.evidence == {"wet": False}
    assert alarm.learnable == [("quake",), ("calls(ann)", "calls(bob)")]
    assert list(alarm.facts.items())[:4] == [("burglary", 0.1), ("quake", 0.2), ("alarm#1", 0.9), ("alarm#2", 0.3)]


def test_answers_and_likelihood(alarm):
    answers, likelihood = by_hand()
    assert alarm.probabilities({"calls(ann)": False}).tensor.tolist() == pytest.approx(answers, abs=1e-12)
    assert alarm.log_likelihood({"calls(ann)": False}).exp().item() == pytest.approx(likelihood, abs=1e-12)


@pytest.mark.parametrize("point", [(0.3, 0.6, 0.1, 0.7), (0, 1, 1, 0), (1, 0, 0, 1), (0, 0, 0, 0)])
def test_slopes_are_true_also_at_0_and_1(alarm, on, point):
    p = torch.tensor(point, dtype=torch.float64, device=on, requires_grad=True)
    asked = {"calls(ann)": False}, {"burglary": p[0], "quake": p[1], SKY: p[2:], "unused": 0.3}
    program, mix = alarm.to(on), torch.tensor([1.0, -2, 5], device=on)
    found = (program.probabilities(*asked).tensor * mix).sum() + program.log_likelihood(*asked)
    answers, likelihood = by_hand(*p)
    expected = (torch.stack(answers) * mix).sum() + likelihood.log()
    slopes = [torch.autograd.grad(each, p)[0] for each in (found, expected)]
    torch.testing.assert_close((found, slopes[0]), (expected, slopes[1]), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "evidence",
    [
        {"alarm": [True, False, None]},
        {"alarm": ["Yes", "0", ""]},
        {"alarm": torch.tensor([1, 0, -1])},
        {"alarm": np.array([1, 0, np.nan]), "quake": None},
        {"alarm": np.ma.array([1, 0, 1], mask=[0, 0, 1])},
        {("alarm", "quake"): torch.tensor([[1, -1], [0, -1], [-1, -1]])},
        {("alarm", "quake"): [["true", None], [False, "?"], [None, None]]},
        pd.DataFrame({"alarm": pd.array([True, False, None], "boolean")}, index=[5, 3, 1]),
    ],
)
def test_every_form_of_a_batch_of_evidence(alarm, evidence):
    expected = [0.1 * (1 - 0.1 * 0.94) / (1 - 0.91 * 0.94), 0.01 / 0.91, 0.1]
    assert alarm.probabilities(evidence)["burglary"].tolist() == pytest.approx(expected)


def test_unknowns_in_a_long_batch(alarm, on):
    answers = alarm.to(on).probabilities({"burglary": torch.tensor([math.nan, 1, -1], device=on).repeat(11)})
    assert answers["burglary"].tolist() == pytest.approx([0.1, 1, 0.1] * 11)


def test_evidence_and_probabilities_broadcast(alarm):
    answers = alarm.probabilities({"calls(ann)": [False, False]}, {"quake": torch.tensor([[0.0], [0.5], [1.0]])})
    assert answers.tensor.shape == (3, 2, 3)
    assert answers.tensor[1, 0].tolist() == pytest.approx(by_hand(quake=0.5)[0])
    assert alarm.probabilities({"alarm": []}).tensor.shape == (0, 3)


def test_evidence_replaces_the_files_own(alarm):
    dry = 0.2 / 0.7
    assert alarm.probabilities({"wet": [True, False, None]})["sky( rain )"].tolist() == pytest.approx([1, dry, dry])
    assert alarm.probabilities(keep_evidence=False)["sky(rain)"] == pytest.approx(0.5)


def test_an_impossible_row_spoils_no_other(alarm):
    evidence = {"alarm": [True, False], "calls(bob)": True}
    with pytest.raises(DataError, match="the evidence in row 1 is impossible"):
        alarm.probabilities(evidence)
    quake = torch.tensor(0.2, requires_grad=True)
    both = alarm.probabilities(evidence, {"quake": quake}, validate=False)["burglary"]
    alone = alarm.probabilities({"alarm": True}, {"quake": quake})["burglary"]
    assert both[1].isnan() and alarm.log_likelihood(evidence)[1] == -math.inf
    torch.testing.assert_close(torch.autograd.grad(both[0], quake), torch.autograd.grad(alone, quake))


def test_rounding_does_not_make_none_of_the_outcomes_possible(alarm):
    logits = torch.randn(200, 2)
    assert not alarm.probabilities(probabilities={SKY: logits.softmax(-1)})["calm"].any()


def test_a_first_call_in_inference_mode_does_not_stop_gradients(alarm):
    sky = torch.tensor([0.1, 0.2], requires_grad=True)
    with torch.inference_mode():
        (program := alarm.to("cpu")).probabilities(probabilities={SKY: sky})
    program.probabilities(probabilities={SKY: sky})["calm"].backward()
    assert sky.grad[0] < 0


@pytest.mark.parametrize(
    ("evidence", "probabilities", "cause"),
    [
        ({"alarm": torch.tensor([1, 2])}, None, "alarm in row 1 is 2.0, not one of false, true"),
        ({"alarm": 0.5}, None, "alarm is 0.5"),
        ({"alarm": "maybe"}, None, "alarm is 'maybe'"),
        ({"calls(ann)": True, "calls( ann)": True}, None, r"names calls\(ann\) twice"),
        ({"alarm": [1, 0], "quake": [1, 0, 1]}, None, r"alarm has \[2\], quake has \[3\]"),
        ({"alarm": [1, 0]}, {"quake": [0.1, 0.2, 0.3]}, r"the evidence has \[2\], the probabilities has \[3\]"),
        (None, {"quake": [0.1, 1.5]}, "quake in row 1 is 1.5, not from 0 to 1"),
        (None, {"quake": math.nan}, "quake is nan"),
        (None, {"sky(sun)": 0.6}, r"sky\(sun\) and its alternatives sum to 1.1, over 1"),
        (None, {SKY: [0.1, 0.2, 0.3]}, r"must have the shape \[..., 2\]"),
        (None, {"alarm": 0.5}, "did you mean 'alarm#"),
    ],
)
def test_bad_values_are_named(alarm, evidence, probabilities, cause):
    with pytest.raises(ValueError, match=cause):
        alarm.probabilities(evidence, probabilities)


def test_an_unknown_query_gets_near_matches(alarm):
    with pytest.raises(KeyError, match="did you mean 'burglary'"):
        alarm.probabilities()["burglery"]
