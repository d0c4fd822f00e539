"""What the forecasts of a split leave out, or hold beyond what is scored. Each finding becomes a note in the report."""

from evaluation.forecast import Forecast
from evaluation.truth import Truth
from utils.errors import some


class Coverage:
    def __init__(self) -> None:
        self.without_forecast: list[str] = []  # each "scene/track"
        self._agents = 0
        self._most_modes = 0
        self._any_joint = False

    def add(self, truth: Truth, forecast: Forecast) -> None:
        predicted = set(forecast.track_ids)
        self.without_forecast += [f"{truth.scene_id}/{track}" for track in truth.track_ids if track not in predicted]
        self._agents += len(truth.track_ids)
        self._most_modes = max(self._most_modes, forecast.prob.shape[1])
        self._any_joint |= bool(forecast.joint) and len(predicted) > 1

    def extend(self, other: "Coverage") -> None:
        """Take in the scenes that another rank saw."""
        self.without_forecast += other.without_forecast
        self._agents += other._agents
        self._most_modes = max(self._most_modes, other._most_modes)
        self._any_joint |= other._any_joint

    def notes(self, k: int | None) -> list[str]:
        """`k` modes were scored; None if there were no labels."""
        notes = []
        if self._any_joint:
            notes.append("these are joint worlds, so the single-agent metrics are of each scored agent alone in them")
        if self.without_forecast:
            counts = f"{len(self.without_forecast)} of the {self._agents} agents that were asked for"
            notes.append(f"{counts} have no forecast: {some(self.without_forecast)}")
        if k is not None and self._most_modes > k:
            notes.append(
                f"the forecasts have {self._most_modes} modes, and only the {k} most probable are scored. "
                f"--top_k {self._most_modes} scores them all"
            )
        return notes
