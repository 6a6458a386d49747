"""Which form of the fused step serves a model."""

import pytest
import torch

import hybrid
from hybrid.htm import Config, ops, teams
from hybrid.htm.layout import state_layout, work_layout
from hybrid.ptx import driver

WIDE, DEEP = Config(16_384), Config(454, max_segments=300_000)


@pytest.mark.parametrize(
    ("config", "streams", "arch", "form"),
    [
        (Config(454), 1, 90, "cluster"),
        (Config(454), 1, 80, "grid"),
        (Config(454), 66, 90, "cluster"),
        (Config(454), 67, 90, "block"),
        (WIDE, 8, 90, "grid"),
        (WIDE, 16, 90, "grid"),
        (WIDE, 100, 90, "block"),
        (Config(454, max_segments=65_536), 1, 90, "cluster"),
        (DEEP, 1, 90, "grid"),
        (Config(454, columns=20_000), 100, 90, "grid"),
    ],
)
def test_the_form_follows_the_gpu_the_size_and_the_streams(config, streams, arch, form, ptx_device, monkeypatch):
    gpu = driver.active.info(0)._replace(arch=arch, multiprocessors=132, max_shared=227 * 1024)
    monkeypatch.setattr(driver.active, "info", lambda device: gpu)
    monkeypatch.setattr(ops.htm_fused_step, "check", None)  # so that the state need not be allocated
    spec, rows = config.spec(), torch.zeros(streams, 1, dtype=torch.uint8, device=ptx_device)
    assert hybrid.explain(ops.htm_fused_step, *[rows] * 10, tuple(spec), True).variant == form

    team = teams.team_for("grid", spec, streams, gpu)
    assert team.blocks <= max(2, 132 // streams)
    scratch = teams.defines("grid", spec, team)["TEAM_BYTES"]
    assert scratch < work_layout(spec).size + state_layout(spec).size // 10
