"""From a file as it was exported to the events that are listed."""

from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

import hybrid
from hybrid.anomaly.files import Model, Reading, detect

OUTAGE = "no values for much longer than usual"


def events(path, **options):
    return detect([path], Reading(), options.pop("model", Model()), output="out.csv", **options).anomalies


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("counter", "its rate is below the usual level"),
        ("gap", OUTAGE),
        *((name, "above the usual level") for name in ("grafana_mixed", "grafana_short", "newest_first")),
    ],
)
def test_the_fault_planted_in_a_real_export_is_its_top_event(data_dir, name, reason):
    with hybrid.record() as calls:
        top = events(data_dir / "exports" / f"{name}.csv", top=1)[0]
    assert top["reason"] == reason and top["score"] >= 0.5 and calls["novelty_score"]


def test_an_outage_is_listed_written_and_plotted():
    Path("a.csv").write_text("n,load\n" + "".join(f"x,{'' if 100 <= n < 120 else n % 3}\n" for n in range(150)))
    (event,) = events(Path("a.csv"), plot=True)
    assert (event["line"], event["value"], event["reason"]) == (106, None, OUTAGE)
    assert Path("out.csv").read_text().splitlines()[104:107] == ["x,,,", "x,,,0.750000", "x,,,0.375000"]
    assert Path("out.png").stat().st_size


def test_summer_time_is_no_outage():
    start = datetime(2024, 3, 30, 12, tzinfo=UTC)
    times = [(start + timedelta(minutes=5 * n)).astimezone(timezone(timedelta(hours=1 + n // 156))) for n in range(200)]
    Path("a.csv").write_text("time,load\n" + "".join(f"{time.isoformat()},1\n" for time in times))
    assert not events(Path("a.csv"))


def test_the_earlier_presets_keep_their_probation():
    Path("a.csv").write_text("load\n" + "1\n2\n" * 40)
    notes = detect([Path("a.csv")], Reading(), Model("default")).notes
    assert any("the first 750 are for learning" in note for note in notes)
