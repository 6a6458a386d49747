"""Hierarchical Temporal Memory for many streams at once. docs/htm.md is the manual."""

from hybrid.htm import encoders, ops
from hybrid.htm.checkpoint import CheckpointError
from hybrid.htm.config import Config
from hybrid.htm.encoders import CategoryEncoder, DateEncoder, JoinedEncoder, RandomScalarEncoder, ScalarEncoder
from hybrid.htm.modules import HTM, Output, SpatialPooler, TemporalMemory
from hybrid.htm.predictor import Forecast, Predictor
from hybrid.runtime.faults import DataError

# hybrid/moved.py supplies AnomalyDetector and Detections.
__all__ = [
    "HTM",
    "AnomalyDetector",
    "CategoryEncoder",
    "CheckpointError",
    "Config",
    "DataError",
    "DateEncoder",
    "Detections",
    "Forecast",
    "JoinedEncoder",
    "Output",
    "Predictor",
    "RandomScalarEncoder",
    "ScalarEncoder",
    "SpatialPooler",
    "TemporalMemory",
    "encoders",
    "ops",
]
