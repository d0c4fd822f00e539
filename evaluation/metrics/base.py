"""What a metric is. Validation and eval.py use the same ones: the data set's, and those in `eval.extra_metrics`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from data.spec import Spec
from evaluation.forecast import Forecast
from evaluation.truth import Truth

MISS_M = 2.0
Columns = dict[str, np.ndarray]  # each a vector of numbers
Resampler = Callable[[np.ndarray | None], dict[str, float]]  # from how often each scene counts, or None for once each


@dataclass(frozen=True)
class Rules:
    """What a metric is scored by."""

    spec: Spec
    k: int  # how many of the most probable modes are scored
    miss_m: float = MISS_M


class Metric:
    """A metric gives rows for each scene, and then reduces the rows of all, so no split into ranks changes it."""

    names: tuple[str, ...] = ()  # the keys that `reduce` gives
    higher_is_better = False
    multi_agent = False  # whether it judges a scene's scored agents together; `--agents focal` then leaves it out
    whole_map = False  # whether it reads `truth.scene.map`, or the details that come with it
    needs_future = True  # if not, it is also given the scored agents that are never seen again

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        """Return one scene's rows. Both arguments list the same agents in order, and the forecast has all its modes.

        Each column may have any length. NaN marks a value that is not known.
        """
        raise NotImplementedError

    def reduce(self, rows: Columns) -> dict[str, float]:
        """Reduce the joined rows of all scenes to the metric's values: by default, each column's mean."""
        known = {name: values[np.isfinite(values)] for name, values in rows.items()}
        return {name: float(values.mean()) for name, values in known.items() if len(values)}

    def resampler(self, rows: Columns, scenes: Columns) -> Resampler:
        """Return the function that the bootstrap calls at each draw. `scenes` has the scene of each row."""

        def values(times: np.ndarray | None) -> dict[str, float]:
            drawn = rows if times is None else {name: rows[name].repeat(times[scenes[name]]) for name in rows}
            return self.reduce(drawn) if any(len(column) for column in drawn.values()) else {}

        return values

    def notes(self, rows: Columns) -> list[str]:
        """Return what a reader of the values should know. eval.py prints these, and keeps them in its report."""
        return []

    @property
    def is_mean(self) -> bool:
        """Whether the values are plain means, which are quick to resample from each scene's sum and count."""
        return type(self).reduce is Metric.reduce


class AgentMetric(Metric):
    """A metric whose columns have one row an agent. They also go into scenes.csv."""


class Nll(AgentMetric):
    """The true path's negative log density, in nats, which the scoring loop has asked the network for."""

    names = ("nll",)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        return {} if forecast.nll is None else {"nll": forecast.nll}
