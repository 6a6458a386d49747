"""Forecasts from an HTM's cells. docs/forecasts.md is the manual."""

from hybrid.htm.predictor.forecast import Forecast
from hybrid.htm.predictor.module import Predictor

__all__ = ["Forecast", "Predictor"]
