import importlib

import pytest
import torch

from tests.test_examples import run_example

pytest.importorskip("transformers", reason="needs transformers")


def test_a_few_steps():
    assert "the curves agree" in run_example("train_llama", "--steps", "3", "--no-compile")


@pytest.mark.gpu
def test_200_steps_eager_and_compiled():
    output = run_example("train_llama")
    print(output)
    first, last = ([float(loss) for loss in output.splitlines()[row].split()[1:]] for row in (-11, -2))
    assert len(last) == 3 and max(last) < 0.6 * min(first)


@pytest.mark.parametrize("last", [1.1, float("nan")])
def test_curves_that_part_are_noticed(last):
    example = importlib.import_module("examples.train_llama")
    assert not example.compare({"a": torch.ones(2), "b": torch.tensor([1.0, last])}) <= example.TOLERANCE
