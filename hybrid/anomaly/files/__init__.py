"""Anomaly detection on files and pipes: what `hybrid detect` runs. Importing it loads pandas and pyarrow."""

from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.report import Report
from hybrid.anomaly.files.run import detect

__all__ = ["Model", "Reading", "Report", "detect"]
