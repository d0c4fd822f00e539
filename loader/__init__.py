"""From a config to the parts of an experiment, and the machinery that runs them."""

from loader.loader import Loader
from loader.predictor import Predictor

__all__ = ["Loader", "Predictor"]
