"""From a config to the parts of an experiment, and from those to batches and forecasts."""

from loader.loader import Loader
from loader.predictor import Predictor

__all__ = ["Loader", "Predictor"]
