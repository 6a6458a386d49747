"""transformers' Trainer and TRL's SFTTrainer reach the unpatched model's weights with `hybrid.patch` alone."""

import copy

import pytest
import torch

import hybrid
from tests.models.tiny import assert_same_flat_step, pair, transformers, with_lora
from tests.trainers.conftest import offline, quick_collections  # noqa: F401
from tests.trainers.runs import samples, tokenizer

SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def outcome(trainer):
    losses = [entry[name] for entry in trainer.state.log_history for name in ("loss", "eval_loss") if name in entry]
    assert len(losses) == 4
    return torch.tensor(losses), trainer.model.state_dict()


def assert_ran_flat(calls, graphs):
    assert calls["flat_attention_backward"] and not calls["rope"], calls
    assert bool(calls["flat_stack_graph"]) == graphs


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_with_evaluation_checkpointing_and_resuming(device, tmp_path, graphs, lora):
    plain, patched = pair(device, "Qwen3", graphs=graphs)
    plain, patched = with_lora([plain, patched]) if lora else (plain, patched)
    data, collator = samples(), transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)

    def trained(model, **options):
        saving = {"save_strategy": "steps", "save_steps": 1, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, **SETTINGS | saving)
        trainer = transformers.Trainer(model, arguments, collator, train_dataset=data, eval_dataset=data)
        trainer.train(**options)
        return copy.deepcopy(outcome(trainer))

    expected = trained(plain)
    with hybrid.record() as calls:
        torch.testing.assert_close(trained(patched), expected)
        torch.testing.assert_close(trained(patched, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected)
    assert_ran_flat(calls, graphs)


@pytest.mark.parametrize(
    ("way", "graphs"),
    [("padded", False), ("packing", False), ("padding_free", True), ("peft_config", True)],
    indirect=["graphs"],
)
def test_sft_trainer(device, tmp_path, graphs, way):
    trl, datasets = (pytest.importorskip(name, reason="needs trl") for name in ("trl", "datasets"))
    data = datasets.Dataset.from_list(samples())
    options = {
        "packing": {"packing": True, "max_length": 16},
        "padding_free": {"padding_free": True, "max_length": None},
    }

    def trained(model):
        torch.manual_seed(0)
        adapters = pytest.importorskip("peft").LoraConfig(init_lora_weights=False) if way == "peft_config" else None
        arguments = trl.SFTConfig(str(tmp_path), bf16=False, **SETTINGS, **options.get(way, {}))
        sets = {"train_dataset": data, "eval_dataset": data}
        trainer = trl.SFTTrainer(model, arguments, **sets, processing_class=tokenizer(), peft_config=adapters)
        trainer.train()
        return outcome(trainer)

    plain, patched = pair(device, "Mistral", graphs=graphs)
    expected = trained(plain)
    with hybrid.record() as calls:
        torch.testing.assert_close(trained(patched), expected)
    assert_ran_flat(calls, graphs)
    assert_same_flat_step(plain.train(), patched.train())
