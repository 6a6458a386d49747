"""What a run on files did and found."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.anomaly.files.cells import printable
from hybrid.anomaly.files.events import Event, describe_row, reason_at
from hybrid.anomaly.files.places import Job
from hybrid.anomaly.files.sheet import Sheet


@dataclass
class Report:
    files: list[dict[str, Any]]
    anomalies: list[dict[str, Any]]
    plots: list[str]
    notes: list[str]
    alarms: int = 0  # events that reached the threshold, listed or not

    def summary(self) -> list[str]:
        lines = [
            f"{file['input']}: scored {file['rows']:,} rows of {file['series']:,} series into {file['output']}"
            if file["output"]
            else f"{file['input']}: no new rows"
            for file in self.files
        ]
        return lines + [f"Plotted {plot}" for plot in self.plots]

    def table(self) -> list[dict[str, Any]]:
        """The anomalies, for people."""
        hidden = "file" if len(self.files) == 1 else None
        rows = [
            {**row, "value": "" if row["value"] is None else f"{row['value']:.12g}", "score": f"{row['score']:.3f}"}
            for row in self.anomalies
        ]
        return [
            {key: printable(v) if isinstance(v, str) else v for key, v in row.items() if key != hidden} for row in rows
        ]


def describe_file(job: Job, sheet: Sheet) -> dict[str, Any]:
    return {
        "input": str(job.input),
        "output": str(job.output) if sheet.new.any() else None,
        "time_columns": sheet.reading.time,
        "value_columns": sheet.reading.values,
        "series": len(sheet.series),
        "rows": int(sheet.new.sum()),
        "rows_scored_earlier": int((~sheet.new).sum()),
        "missing": sum(int(np.isnan(sheet.values[series.column][series.new_rows]).sum()) for series in sheet.series),
    }


def describe_event(rank: int, event: Event) -> dict[str, Any]:
    sheet = event.sheet
    return {
        "rank": rank,
        "file": str(sheet.table.path),
        **describe_row(sheet, event.series, event.peak, sheet.time_text(event.peak)),
        "score": round(event.score, 6),
        "from": sheet.time_text(event.first),
        "until": sheet.time_text(event.last),
        "reason": reason_at(sheet, event.series, event.peak),
    }
