"""Whether forecasts keep to the road."""

from evaluation.forecast import Forecast
from evaluation.metrics.base import AgentMetric, Columns
from evaluation.truth import Truth, leaves_area


class OffRoad(AgentMetric):
    """The share of an agent's modes that leave the drivable area, where the map has one."""

    names = ("off_road",)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if not truth.drivable:
            return {}
        return {"off_road": leaves_area(forecast.top(self.rules.k).xy, truth.drivable).mean(1)}
