"""Anomaly detection on CSV files: what `hybrid detect` runs. Importing it loads pandas."""

from hybrid.anomaly.files.options import Model, Reading
from hybrid.anomaly.files.run import Report, detect

__all__ = ["Model", "Reading", "Report", "detect"]
