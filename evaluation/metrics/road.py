"""Whether forecasts keep to the road."""

import numpy as np

from evaluation.forecast import Forecast
from evaluation.metrics.base import AgentMetric, Columns
from evaluation.truth import Truth, leaves_area


class OffRoad(AgentMetric):
    """The share of an agent's modes that leave the drivable area, where the map has one."""

    names = ("off_road",)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if not truth.drivable:
            return {}
        scored = forecast.top(self.rules.k) if forecast.prob.shape[1] > self.rules.k else forecast  # in any order
        return {"off_road": leaves_area(scored.xy, truth.drivable).mean(1)}


class DrivableAreaCompliance(AgentMetric):
    """The share of an agent's modes that stay on Argoverse 1's raster of the drivable area, where the store has it."""

    names = spare_names = ("dac_1", "dac_k")
    higher_is_better = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if truth.drivable_raster is None:
            return {}
        on_road = truth.drivable_raster.contains(forecast.top(self.rules.k).xy)  # [agents, modes, steps]
        stays = np.asarray(on_road.all(2))
        columns = {"dac_1": stays[:, 0], "dac_k": stays.mean(1)}
        return {name: columns[name] for name in self.names}
