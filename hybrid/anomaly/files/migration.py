"""The versions of the notes that `hybrid detect` keeps in a state file."""

from typing import Any

VERSION = 2


def from_version_1(notes: dict[str, Any]) -> dict[str, Any]:
    """It remembered neither single rows, nor units, nor why a column was not scored."""
    sources = {}
    for name, source in notes["sources"].items():
        reading = dict(source["reading"])
        settled = {"values": reading.pop("values"), "unrecorded_rows": notes["inputs"][source["latest"]]["rows"]}
        series = {key: {**kept, "horizon": kept["newest"], "recent": ""} for key, kept in source["series"].items()}
        # It took InfluxDB's annotations for a header, and named its series after them.
        sources[name] = {**source, "reading": reading, "settled": settled, "series": series, "annotations": False}
    return {**notes, "version": 2, "sources": sources}
