"""Writes the table in docs/models.md from a walk of every model: `python -m tests.models.model_table`."""

import re
from collections import defaultdict
from pathlib import Path

import torch

from tests.models import every_model
from tests.models.tiny import transformers

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
START, END = "<!-- written by tests/models/model_table.py -->\n", "<!-- end -->\n"
PARTS = {
    "flat stack": ["flat_attention"],
    "loss": ["linear_cross_entropy"],
    "norms": ["rms_norm", "add_rms_norm", "layer_norm"],
    "GLU": ["swiglu", "geglu"],
    "rope": ["rope", "rope_heads"],
    "experts": ["experts", "grouped_product"],
}
# The keys of MODEL_TYPE_TO_APPLY_LIGER_FN in Liger Kernel 0.8.7.
LIGER = """deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
    glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava ministral
    mistral mixtral mllama mllama_text_model muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 qwen2_5_vl
    qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text smollm3 smolvlm"""


def parts_of(calls):
    return frozenset(part for part, names in PARTS.items() if any(calls[name] for name in names))


def documented():
    """The release of transformers that the table is from, and the parts of each model type in it."""
    text = PAGE.read_text().partition(START)[2]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.endswith("` |")]
    parts = {kind: frozenset(row[0].split(", ")) for row in rows for kind in re.findall("`(.+?)`", row[1])}
    return re.search(r"transformers ([\d.]*\d)", text)[1], parts


def _listed(kinds):
    return ", ".join(f"`{kind}`" for kind in kinds)


def _section(found, unbuilt):
    classes, groups = every_model.classes(), defaultdict(list)
    for kind, parts in found.items():
        groups[tuple(part in parts for part in PARTS)].append(kind)
    served = [kind for kind, parts in found.items() if parts >= {"loss", "norms"}]
    types, liger = {kind.partition("+")[0] for kind in served}, set(LIGER.split())
    towers = {getattr(transformers, classes[kind]).config_class().get_text_config().model_type for kind in served}
    missing = sorted(liger - types - towers)
    lines = [
        f"With transformers {transformers.__version__}, {len(found)} models build, and all match the unpatched model.",
        f"{len(types)} model types get both the fused loss and our norms. Liger 0.8.7 lists {len(liger)} types, and",
        f"{len(liger) - len(missing)} of those are among these or are their text towers."
        + f" The rest: {_listed(missing)}." * bool(missing),
        "",
        "| runs our | model types |",
        "|---|---|",
    ]
    for marks, kinds in sorted(groups.items(), reverse=True):
        names = ", ".join(part for part, mark in zip(PARTS, marks, strict=True) if mark)
        lines.append(f"| {names or 'nothing'} | {_listed(kinds)} |")
    untested = (
        "These are untested, since they need more than text, or the walk has no tiny config that they train from:"
    )
    return "\n".join([*lines, "", untested, _listed(unbuilt) + ".", ""])


def main():
    found, unbuilt, device = {}, [], torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for kind, name in every_model.classes().items():
        print(kind, flush=True)
        try:
            found[kind] = parts_of(every_model.compare(name, device))
        except every_model.Unbuildable:
            unbuilt.append(kind)
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + _section(found, unbuilt) + END + rest.partition(END)[2])


if __name__ == "__main__":
    main()
