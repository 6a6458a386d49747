"""Short runs of a trainer, stock and patched, and their comparison."""

import copy

import pytest
import torch

import hybrid
from tests.models.tiny import VOCABULARY, transformers

pytest.importorskip("accelerate", reason="Trainer needs accelerate")

SETTINGS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "learning_rate": 0.01,
    "adam_beta1": 0.8,
    "adam_epsilon": 0.01,  # a small one would turn the rounding errors of a tiny gradient into whole steps
    "weight_decay": 0.5,
    "max_grad_norm": 0.1,
    "warmup_steps": 0,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "no",
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
_TIMINGS = ("runtime", "per_second", "time")


def tokens(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(2, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def samples():
    return [{"input_ids": ids} for ids in tokens(5, 11, 3, 8, 14, 6, 9, 4)]


def tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1", **options)


def outcome(trainer, **options):
    """Trains, and returns all that was logged but for timings, and the weights."""
    trainer.train(**options)
    logs = [
        {name: torch.tensor(float(value)) for name, value in entry.items() if not any(map(name.__contains__, _TIMINGS))}
        for entry in trainer.state.log_history
    ]
    assert sum("loss" in entry for entry in logs) == trainer.args.max_steps
    return logs, copy.deepcopy(trainer.model.state_dict())


def assert_follows_stock(make, **options):
    """`make` builds a new trainer. Returns the patched one, its report and its record."""
    torch.manual_seed(0)
    expected = outcome(make())
    torch.manual_seed(0)
    report = hybrid.patch_trainer(trainer := make(), **options)
    with hybrid.record() as calls:
        torch.testing.assert_close(outcome(trainer), expected)
    assert all(entry["grad_norm"] > 0 for entry in expected[0] if "loss" in entry)
    return trainer, report, calls


def assert_all_ours(trainer, report, calls):
    steps = trainer.args.max_steps
    assert calls["flat_attention_backward"] and calls["flat_stack_graph"], calls
    assert calls["global_norm"] == steps and calls["adamw_"] >= steps, calls
    assert report.replaced["optimizer"] and "the trainer clips by itself" not in report.notes.values(), report
