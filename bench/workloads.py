"""Fine-tuning jobs as people run them: the models, and batches of samples whose lengths vary."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.llama import CONFIG

PROMPT_SHARE, SIGMA, SHORTEST, LONGEST = 0.4, 0.7, 8, 2048
Inputs = dict[str, torch.Tensor]

LLAMA = {"model_type": "llama", **CONFIG}
QWEN = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
GEMMA = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262144,
}
MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
LAYERS_OF_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 16,
}


class Workload(NamedTuple):
    config: dict[str, Any]
    layout: str  # dense, packed or padded
    rows: int
    median: int  # of the samples' lengths
    lora: bool
    peers: tuple[str, ...]


WORKLOADS = {
    "LoRA short": Workload(QWEN, "padded", 4, 200, True, ("eager", "liger")),
    "padded": Workload(LLAMA, "padded", 8, 400, False, ("liger",)),
    "Gemma": Workload(GEMMA, "dense", 4, LONGEST, False, ("eager", "liger")),
    "LoRA 1B": Workload(LLAMA, "padded", 8, 400, True, ("liger",)),
    "small": Workload(QWEN, "dense", 4, LONGEST, False, ("liger",)),
    "dense": Workload(LLAMA, "dense", 4, LONGEST, False, ("liger",)),
    "packed": Workload(LLAMA, "packed", 4, 400, False, ("liger", "compile")),
}
# These have pages of their own.
OTHERS = {
    "MoE": Workload(MOE, "dense", 4, LONGEST, False, ("eager", "liger")),
    "8B's layers": Workload(LAYERS_OF_8B, "dense", 4, LONGEST, False, ()),
}


def build_model(workload: Workload, device: str, attention: str = "sdpa") -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**workload.config, use_cache=False)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention).train()


def with_lora(model: Any) -> Any:
    """peft keeps the adapters in float32."""
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))


def lengths_around(random: np.random.Generator, median: int) -> Iterator[int]:
    while True:
        yield int(np.clip(random.lognormal(np.log(median), SIGMA), SHORTEST, LONGEST))


def _row(lengths: list[int], width: int) -> np.ndarray:
    """Each position's place in its sample, whether it is real, and whether it has a label."""
    place = np.concatenate([np.arange(length) for length in lengths])
    answer = np.concatenate([np.arange(length) >= PROMPT_SHARE * length for length in lengths])
    return np.pad(np.stack([place, place >= 0, answer]), ((0, 0), (0, width - len(place))))


def _filled(lengths: Iterator[int]) -> list[int]:
    row: list[int] = []
    while sum(row) < LONGEST:
        row.append(min(next(lengths), LONGEST - sum(row)))
    return row


def batches(workload: Workload, count: int, device: str) -> list[Inputs]:
    random, found = np.random.default_rng(0), []
    lengths = lengths_around(random, workload.median)
    for _ in range(count):
        rows = [[next(lengths)] if workload.layout == "padded" else _filled(lengths) for _ in range(workload.rows)]
        place, real, answer = np.stack([_row(row, max(map(sum, rows))) for row in rows], 1)
        ids = random.integers(workload.config["vocab_size"], size=place.shape)
        labels = ids if workload.layout == "dense" else np.where(answer, ids, -100)
        extra = {"dense": {}, "packed": {"position_ids": place}, "padded": {"attention_mask": real}}[workload.layout]
        inputs = {"input_ids": ids, "labels": labels, **extra}
        found.append({name: torch.tensor(value, device=device) for name, value in inputs.items()})
    return found
