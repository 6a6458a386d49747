"""Anomaly detectors. `files` has what `hybrid detect` does around them."""
