"""Fills files/. In a checkout of the release: `PYTHONPATH=. python PATH/TO/write_files.py`.

It needs PySDD and the oldest supported transformers. The files stand for those that users hold, so never write them
again with later code.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import cases
import torch
from cases import FILES

import hybrid


def write_detect_state(scratch):
    # The default preset's state is 4 MB. A state holds its preset, so a small one resumes in the same way.
    with mock.patch.dict(hybrid.htm.presets.PRESETS, default=cases.preset()):
        cases.detect(scratch, 130, "--probation", "20", "--seed", "5")
    for name in ("load.state", "load.scores.csv"):
        shutil.copyfile(scratch / name, FILES / name)
    return cases.detect(scratch, 150)


def write_tuning_file(scratch):
    with mock.patch.dict(os.environ, HYBRID_TUNING_FILE=str(scratch / "tuning.json")):
        result = hybrid.tune(cases.tunable_op(), cases.wave(8, 8))
    shutil.copyfile(scratch / "tuning.json", FILES / "tuning.json")
    return result.winner


def main():
    os.environ["HYBRID_TUNING_FILE"] = "off"
    torch.manual_seed(0)
    FILES.mkdir(exist_ok=True)
    for name, case in (cases.PICKLES | cases.STATE_DICTS).items():
        torch.save(case.make(), FILES / f"{name}.pt")
    for name, (_, case) in cases.CHECKPOINTS.items():
        case.make().save(FILES / f"{name}.safetensors")
    results = {name: cases.use_file(name) for name in (*cases.PICKLES, *cases.STATE_DICTS, *cases.CHECKPOINTS)}
    for name in cases.LANGUAGE_MODELS:
        model = cases.patched(cases.language_model(name))
        results[name] = cases.training_step(model)[0].loss.item()
        model.zero_grad()
        torch.save(model, FILES / f"patched_{name}.pt")
    with tempfile.TemporaryDirectory() as scratch:
        results["detect"] = write_detect_state(Path(scratch))
        results["tuned_winner"] = write_tuning_file(Path(scratch))
    lines = [f'"{name}": {json.dumps(result)}' for name, result in results.items()]
    (FILES / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
