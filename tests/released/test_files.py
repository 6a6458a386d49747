"""The files and pickles that the release wrote still load, and give what they gave then."""

import copy
import importlib.metadata
import io
import json
import shutil

import pytest
import torch

import hybrid
from hybrid.cli import main
from tests.models.replaying import graphs_on
from tests.released import cases
from tests.released.cases import FILES

RESULTS = json.loads((FILES / "results.json").read_text())


def roughly(recorded):
    """Floats may round differently on another processor or torch. All else is exact."""
    if isinstance(recorded, dict):
        return {key: roughly(item) for key, item in recorded.items()}
    if isinstance(recorded, list):
        return [roughly(item) for item in recorded]
    return pytest.approx(recorded, rel=1e-5, abs=2e-6) if isinstance(recorded, float) else recorded


def saved_again(thing):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", [*cases.CHECKPOINTS, *cases.STATE_DICTS, *cases.PICKLES])
def test_a_file_gives_the_results_of_the_release(name):
    assert cases.use_file(name) == roughly(RESULTS[name])


@pytest.mark.parametrize("name", cases.PICKLES)
def test_a_loaded_pickle_can_be_saved_again(name):
    assert cases.plain(cases.PICKLES[name].use(saved_again(cases.load_pickle(name)))) == roughly(RESULTS[name])


def test_detect_resumes_from_its_state_and_appends_to_its_output(tmp_path):
    for name in ("load.state", "load.scores.csv"):
        shutil.copyfile(FILES / name, tmp_path / name)
    assert cases.detect(tmp_path, 150) == RESULTS["detect"]


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_TUNING_FILE", str(tmp_path / "tuning.json"))
    yield shutil.copyfile(FILES / "tuning.json", tmp_path / "tuning.json")
    monkeypatch.undo()
    hybrid.registry.clear_cache()


def test_tune_shows_the_stored_choice(tuning_file, capsys):
    with pytest.raises(SystemExit) as ending:
        main(["tune", "--show", "--json"])
    shown = json.loads(capsys.readouterr().out)["choices"]
    assert not ending.value.code
    assert [(row["op"], row["winner"]) for row in shown] == [("released_negate", RESULTS["tuned_winner"])]


def test_a_stored_choice_serves_the_call(tuning_file):
    # A choice holds for one set of versions, so the file gets those of this environment.
    stored, triton = json.loads(tuning_file.read_text()), next(importlib.metadata.distributions(name="triton"), None)
    versions = f"hybrid {hybrid.__version__}, torch {torch.__version__}, triton {triton.version if triton else 'none'}"
    stored["choices"][0]["versions"] = versions
    tuning_file.write_text(json.dumps(stored))
    op, x = cases.tunable_op(), cases.wave(8, 8)
    hybrid.registry.clear_cache()
    chosen = hybrid.explain(op, x)
    assert ":".join(filter(None, (chosen.backend, chosen.variant))) == RESULTS["tuned_winner"]
    assert chosen.tuned_ms == stored["choices"][0]["ms"]
    assert torch.equal(op(x), -x)


def assert_runs_our_ops(call):
    """PTX cannot serve CPU tensors, so forcing it stops only code that calls our ops."""
    with hybrid.use("ptx"), pytest.raises(hybrid.BackendNotSupported):
        call()


def assert_patches_like_a_new_model(loaded, new):
    again, first = hybrid.patch(loaded), hybrid.patch(new)
    assert again.replaced and (again.replaced, again.left) == (first.replaced, first.left)


def test_patched_torch_norms_run_our_ops_and_can_be_patched_again():
    model = cases.load_pickle("patched_torch_norms")
    for norm in (model[0], model[2]):
        assert_runs_our_ops(lambda norm=norm: norm(cases.wave(3, 4)))
    assert_patches_like_a_new_model(model, cases.torch_norms())
    torch.testing.assert_close(cases.output_and_gradients(model), cases.output_and_gradients(cases.torch_norms()))


@pytest.fixture(params=cases.LANGUAGE_MODELS)
def family(request):
    pytest.importorskip("transformers", reason="needs transformers")
    return request.param


@pytest.fixture
def twins(family):
    return with_unpatched_twin(f"patched_{family}", family)


def with_unpatched_twin(name, family):
    """A stored patched model, and an unpatched one with its weights."""
    loaded, unpatched = cases.load_pickle(name), cases.language_model(family)
    unpatched.load_state_dict(loaded.state_dict())
    # Later transformers read attributes that their own older pickles lack, patched or not.
    for old, new in [(loaded.config, unpatched.config), *zip(loaded.modules(), unpatched.modules(), strict=True)]:
        vars(old).update(vars(new) | vars(old))
    return loaded, unpatched


def assert_same_step(model, unpatched, fused_loss=True):
    (output, gradients), (expected, expected_gradients) = cases.training_step(model), cases.training_step(unpatched)
    assert (output.logits is None) == fused_loss
    torch.testing.assert_close(output.loss, expected.loss)
    torch.testing.assert_close(gradients, expected_gradients)
    return output.loss.item()


def test_a_patched_model_trains_like_an_unpatched_twin(family, twins):
    assert assert_same_step(*twins) == roughly(RESULTS[family])
    assert_runs_our_ops(lambda: twins[0].model(torch.tensor([[1, 2]])))


def test_a_patched_model_generates_like_an_unpatched_twin(twins):
    prompt = torch.tensor([[3, 4, 5]])
    tokens, expected = (model.eval().generate(prompt, max_new_tokens=3, pad_token_id=0) for model in twins)
    assert torch.equal(tokens, expected)


def test_a_patched_model_can_be_patched_again(twins):
    loaded, unpatched = twins
    assert_patches_like_a_new_model(loaded, copy.deepcopy(unpatched))
    assert_same_step(loaded, unpatched)


def test_patching_again_can_turn_the_fused_loss_off(twins):
    hybrid.patch(twins[0], fused_loss=False)
    assert_same_step(*twins, fused_loss=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_again])
def test_a_patched_model_can_be_copied(twins, duplicate):
    assert_same_step(duplicate(twins[0]), twins[1])


def test_a_patch_of_version_2_keeps_its_options_and_trains(device):
    """The file is `torch.save` of `language_model("qwen3")` after `patch(unpad=True, graphs=True)` and a step."""
    pytest.importorskip("transformers", reason="needs transformers")
    loaded, unpatched = models = [each.to(device) for each in with_unpatched_twin("patched_qwen3_v2", "qwen3")]
    ids = (torch.arange(18, device=device) * 7 % 31).view(2, 9)
    mask = ids.new_tensor([[1] * 9, [1] * 5 + [0] * 4])
    with graphs_on(device), hybrid.record() as calls:
        for model in models * 2:
            output = model(ids, mask, labels=ids.masked_fill(mask == 0, -100))
            assert (output.logits is None) == (model is loaded)
            output.loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
        assert calls.backends["flat_stack_graph"]["replay"] == 4
        assert not loaded.model(ids, mask)[0][mask == 0].any()
    torch.testing.assert_close(loaded.state_dict(), unpatched.state_dict())
