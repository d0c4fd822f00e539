"""One scene's predictions, wherever they came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.errors import UserError, some

FOCAL = ""  # the id of the only track in an Argoverse 1 submission, which names none


@dataclass(frozen=True)
class Forecast:
    """In the city frame, in float64. From a model, the focal agent comes first."""

    scene_id: str
    track_ids: list[str]
    xy: np.ndarray  # [agents, modes, steps, 2]
    prob: np.ndarray  # [agents, modes]
    error_m: np.ndarray | None = None  # [agents, modes, steps]: how far off the model expects a point of the best mode

    def take(self, track_ids: Sequence[str]) -> "Forecast":
        place = {track: i for i, track in enumerate(self.track_ids)}
        if missing := [track for track in track_ids if track not in place]:
            raise UserError(
                f"scene {self.scene_id} has no forecast for track {some(missing)}. Were the predictions made with "
                "other --agents, or by a network that predicts the focal agent alone?"
            )
        rows = [place[track] for track in track_ids]
        error_m = None if self.error_m is None else self.error_m[rows]
        return Forecast(self.scene_id, list(track_ids), self.xy[rows], self.prob[rows], error_m)
