import importlib
import re
import sys

import pytest
import torch

from tests.models import tiny

peft = pytest.importorskip("peft", reason="needs peft")
example = importlib.import_module("examples.finetune_lora")


@pytest.fixture(scope="module")
def tokenizer():
    """Of bytes, and with no padding token, as Llama's has none."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {token: at for at, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"])}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tiny.transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


@pytest.fixture
def run(tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.build("cpu", vocab_size=len(tokenizer), hidden_size=64).save_pretrained("model")
    tokenizer.save_pretrained("model")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["finetune_lora", "--model", str(tmp_path / "model"), *arguments])
        example.main()
        return capsys.readouterr()

    return run


def test_it_follows_the_unpatched_model_and_saves_its_adapters(run):
    output = run("--steps", "4", "--batch-size", "2", "--max-length", "24", "--compare", "--output", "adapters").out
    on_gpu = torch.cuda.is_available()
    assert "the flat stack ran" in output and ("flat_stack_graph" in output) == on_gpu
    assert float(re.search(r"largest gap between the losses: (\S+),", output)[1]) < (0.05 if on_gpu else 1e-4)
    loaded = peft.PeftModel.from_pretrained(tiny.transformers.AutoModelForCausalLM.from_pretrained("model"), "adapters")
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


def test_a_file_from_windows_gives_the_same_paragraphs(tmp_path):
    (path := tmp_path / "text").write_bytes("\r\none\r\ntwo \r\n \r\n\r\ncafé\r\n".encode("utf-8-sig"))
    assert example.read_paragraphs(path) == ["one\ntwo", "café"]


def test_a_long_paragraph_is_cut_and_loses_no_label(tokenizer):
    (batch,) = example.make_batches(["abcdefgh", "i"], tokenizer, steps=1, size=4, max_length=4)
    samples = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    texts = sorted("".join(tokenizer.convert_ids_to_tokens(ids)) for ids in samples)
    assert texts == ["abcd", "defg", "gh</s>", "i</s>"]
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b" \n\n", "it has no text"), ("café".encode("utf-16"), "save it as UTF-8")],
)
def test_a_bad_text_is_named(run, tmp_path, content, message):
    if content is not None:
        (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=f"cannot read notes.txt: .*{message}"):
        run("--text", "notes.txt")


def test_a_folder_without_a_tokenizer_is_named(run, tmp_path):
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(SystemExit, match=r"cannot load .*model"):
        run()


@pytest.mark.parametrize("option", ["--steps", "--batch-size", "--max-length"])
def test_a_size_must_be_positive(run, capsys, option):
    with pytest.raises(SystemExit):
        run(option, "0")
    assert f"{option} must be at least" in capsys.readouterr().err
