"""Every language model of transformers matches its unpatched self. HYBRID_EVERY_MODEL=1 runs all, and not a share."""

import os
import random

import pytest

from tests.models import every_model, model_table
from tests.models.tiny import transformers

CLASSES = every_model.classes()
RELEASE, DOCUMENTED = model_table.documented()
ALL = {"loss", "norms", "GLU", "rope"}
PROMISED = {
    **dict.fromkeys(["gemma4_text", "llama4+images", "qwen3_5_text", "cohere", "qwen3_vl"], ALL),
    "deepseek_v3": ALL | {"experts"},
    "gpt_oss": ALL - {"GLU"} | {"experts"},
    "gpt2": {"loss", "norms"},
}
SHARE = random.Random(0).sample(sorted(DOCUMENTED.keys() & CLASSES.keys() - PROMISED.keys()), 8)


@pytest.mark.parametrize("kind", CLASSES if os.environ.get("HYBRID_EVERY_MODEL") == "1" else [*PROMISED, *SHARE])
def test_a_patched_model_trains_as_the_unpatched_one(device, kind):
    listed = transformers.__version__ == RELEASE and kind in DOCUMENTED
    try:
        parts = model_table.parts_of(every_model.compare(CLASSES[kind], device))
    except every_model.Unbuildable as reason:
        assert not listed and kind not in PROMISED, reason
        pytest.skip(f"it does not train from a tiny config: {reason}")
    assert parts >= PROMISED.get(kind, set())
    if listed:
        assert parts == DOCUMENTED[kind], "write the table anew: python -m tests.models.model_table"
