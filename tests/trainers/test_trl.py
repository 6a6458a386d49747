"""Under `patch_trainer`, TRL's trainers log the stock trainer's numbers and reach its weights."""

import pytest
import torch

import hybrid
from hybrid.models.flat import backbone
from hybrid.models.flat import tokens as layout
from tests.models.tiny import build, transformers
from tests.ops.contract import ARCH
from tests.trainers.runs import SETTINGS, assert_all_ours, assert_follows_stock, outcome, samples, tokenizer, tokens

trl, datasets, peft = (pytest.importorskip(name, reason=f"needs {name}") for name in ("trl", "datasets", "peft"))
pytestmark = pytest.mark.usefixtures("replays")

GENERATING = {"max_completion_length": 4, "eval_strategy": "no", "max_steps": 2, "per_device_train_batch_size": 4}
STOPS = {"generation_kwargs": {"eos_token_id": [1], "sequence_bias": [[[1], 3.0]]}}  # so that lengths differ


@pytest.fixture
def computed_padding(monkeypatch):
    """For each call of a flat stack: how many masked positions it had, and how many of those it computed."""
    counts, lay_out = [], layout.lay_out

    def counting(starts, visible, computed, *args):
        counts.append([(~visible).sum(), (computed & ~visible).sum()])
        return lay_out(starts, visible, computed, *args)

    monkeypatch.setattr(layout, "lay_out", counting)
    return counts


def assert_dropped_all_padding(counts):
    masked, computed = torch.tensor(counts).sum(0)
    assert masked and not computed


def texts(*lengths):
    return [" ".join(map(str, ids)) + " " for ids in tokens(*lengths)]


def adapters(lora):
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None


def sft(device, folder, lora=False, collator=None, family="Qwen3", **settings):
    data = datasets.Dataset.from_list(samples())
    arguments = trl.SFTConfig(str(folder), **SETTINGS | settings)
    return trl.SFTTrainer(
        build(device, family), arguments, collator, data, data, tokenizer(), peft_config=adapters(lora)
    )


@pytest.mark.parametrize("lora", [False, True])
def test_sft(device, tmp_path, computed_padding, lora):
    trainer, report, calls = assert_follows_stock(lambda: sft(device, tmp_path, lora))
    assert_all_ours(trainer, report, calls)
    assert_dropped_all_padding(computed_padding)
    assert set(report.left.values()) == {"TRL computes the loss"} and not report.notes and not calls["rope"]


def test_sft_of_a_mixture_of_experts(device, tmp_path):
    trainer, report, calls = assert_follows_stock(lambda: sft(device, tmp_path, family="Qwen3Moe"))
    assert_all_ours(trainer, report, calls)
    assert calls["grouped_outer"]


@pytest.mark.skipif(ARCH < 89, reason="FP8 needs sm_89")
def test_sft_in_fp8(device, tmp_path):
    def losses(**options):
        torch.manual_seed(0)
        hybrid.patch_trainer(trainer := sft(device, tmp_path), **options)
        return torch.stack([entry[name] for entry in outcome(trainer)[0] for name in entry if name.endswith("loss")])

    with hybrid.use("auto"), hybrid.record() as calls:
        ours = losses(fp8=True)
    assert calls["fp8_product"]
    with hybrid.use("auto"):
        torch.testing.assert_close(ours, losses(), rtol=0.01, atol=0)


def test_sft_with_packing(device, tmp_path):
    assert_all_ours(*assert_follows_stock(lambda: sft(device, tmp_path, packing=True, max_length=16)))


def test_sft_keeps_the_padding_that_its_loss_reads(device, tmp_path, computed_padding):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(padding_side="left"))
    assert_all_ours(*assert_follows_stock(lambda: sft(device, tmp_path, collator=collator), unpad=True))
    masked, computed = torch.tensor(computed_padding).sum(0)
    assert 0 < computed < masked


def test_sft_with_label_smoothing_which_reads_the_logits(device, tmp_path):
    assert_all_ours(*assert_follows_stock(lambda: sft(device, tmp_path, label_smoothing_factor=0.1)))


def test_sft_with_prompt_tuning_which_adds_positions(device, tmp_path):
    def make():
        model = peft.get_peft_model(build(device), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        data = datasets.Dataset.from_list(samples())
        return trl.SFTTrainer(model, trl.SFTConfig(str(tmp_path), **SETTINGS), None, data, data, tokenizer())

    assert assert_follows_stock(make)[2]["flat_attention_backward"]


def test_sft_under_its_default_autocast(device, tmp_path):
    def losses(patched):
        torch.manual_seed(0)
        trainer = sft(device, tmp_path, lora=True, use_cpu=device.type == "cpu", bf16=True)
        if patched:
            hybrid.patch_trainer(trainer)
        return torch.stack([entry[name] for entry in outcome(trainer)[0] for name in entry if name.endswith("loss")])

    stock = losses(False)
    with hybrid.record() as calls:
        ours = losses(True)
    assert calls["flat_stack_graph"] and not calls["rope"]
    torch.testing.assert_close(ours, stock, rtol=2**-8, atol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["reference model", "adapters off"])
def test_dpo(device, tmp_path, computed_padding, lora):
    columns = {"prompt": texts(3, 6, 2, 4), "chosen": texts(5, 1, 7, 3), "rejected": texts(2, 4, 3, 9)}

    def make():
        data, arguments = datasets.Dataset.from_dict(columns), trl.DPOConfig(str(tmp_path), **SETTINGS)
        model, reference = build(device, "Mistral"), None if lora else build(device, "Mistral")
        given = {"train_dataset": data, "eval_dataset": data, "peft_config": adapters(lora)}
        return trl.DPOTrainer(model, reference, arguments, processing_class=tokenizer(), **given)

    trainer, report, calls = assert_follows_stock(make)
    assert_all_ours(trainer, report, calls)
    assert_dropped_all_padding(computed_padding)
    assert ("ref_model.model" in report.replaced) != lora and not report.notes and not calls["rope"]


def test_turning_adapters_and_checkpointing_off_and_on_reads_the_modules_only_once(device, tmp_path, monkeypatch):
    stacks, stack = [], backbone.Stack
    monkeypatch.setattr(backbone, "Stack", lambda *args: stacks.append(stack(*args)) or stacks[-1])
    data = datasets.Dataset.from_dict({"prompt": texts(3, 6), "chosen": texts(5, 1), "rejected": texts(2, 4)})
    arguments = trl.DPOConfig(str(tmp_path), **SETTINGS | {"eval_strategy": "no"})
    given = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": adapters(True)}
    hybrid.patch_trainer(trainer := trl.DPOTrainer(build(device), None, arguments, **given))
    stacks.clear()
    trainer.train()
    assert len(stacks) == 2


def prompts():
    return datasets.Dataset.from_dict({"prompt": texts(3, 6, 2, 4, 1, 7, 5, 2)})


@pytest.mark.parametrize("lora", [False, True], ids=["reference model", "adapters off"])
def test_grpo(device, tmp_path, computed_padding, lora):
    build(device, "Qwen2").save_pretrained(tmp_path / "model")
    generated = []

    def reward(completion_ids, **_):
        generated.append(completion_ids)
        return [sum(ids) / 100 for ids in completion_ids]

    def make():
        own = {"num_generations": 2, "beta": 0.1, "temperature": 0.8, "num_iterations": 2, "max_steps": 3}
        arguments = trl.GRPOConfig(str(tmp_path), **SETTINGS | GENERATING | STOPS | own)
        given = {"processing_class": tokenizer(padding_side="left"), "peft_config": adapters(lora)}
        return trl.GRPOTrainer(str(tmp_path / "model"), reward, arguments, prompts(), **given)

    trainer, report, calls = assert_follows_stock(make)
    assert_all_ours(trainer, report, calls)
    assert_dropped_all_padding(computed_padding)
    assert generated[:2] == generated[2:] and len(set(map(len, generated[0]))) > 1
    assert ("ref_model.model" in report.replaced) != lora and calls["rope"]  # generation runs on single modules


@pytest.mark.parametrize("lora", [False, True])
def test_distillation(device, tmp_path, computed_padding, lora):
    def make():
        arguments = trl.DistillationConfig(str(tmp_path), **SETTINGS | GENERATING | STOPS)
        student, teacher = build(device, "Llama"), build(device, "Qwen3", hidden_size=48)
        given = {"processing_class": tokenizer(padding_side="left"), "peft_config": adapters(lora)}
        return trl.DistillationTrainer(student, teacher, arguments, prompts(), **given)

    trainer, report, calls = assert_follows_stock(make)
    assert_all_ours(trainer, report, calls)
    assert_dropped_all_padding(computed_padding)
    assert "teacher_models.0.model" in report.replaced


def test_an_unpatched_model_still_trains(device, tmp_path):
    torch.manual_seed(0)
    expected = outcome(sft(device, tmp_path))
    torch.manual_seed(0)
    hybrid.patch_trainer(trainer := sft(device, tmp_path))
    hybrid.unpatch(trainer.model)
    with hybrid.record() as calls:
        torch.testing.assert_close(outcome(trainer), expected)
    assert not calls["flat_attention"]


def test_offloading_activations_turns_the_graphs_off(device, tmp_path):
    trainer = sft(device, tmp_path, max_steps=1)
    trainer.args.activation_offloading = True  # only now, since TRL's offloading needs a GPU
    report = hybrid.patch_trainer(trainer)
    with hybrid.record() as calls:
        trainer.train()
    assert calls["flat_attention_backward"] and not calls["flat_stack_graph"] and "offloads" in str(report)
