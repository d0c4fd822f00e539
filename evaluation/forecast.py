"""One scene's predictions, wherever they came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.errors import UserError, some
from utils.printing import described, shapes

FOCAL = ""  # the id of the only track in an Argoverse 1 submission, which names none


@dataclass(frozen=True)
class Forecast:
    """In the city frame, in float64. From a model, the focal agent comes first."""

    scene_id: str
    track_ids: list[str]
    xy: np.ndarray  # [agents, modes, steps, 2]
    prob: np.ndarray  # [agents, modes]
    error_m: np.ndarray | None = None  # [agents, modes, steps]: how far off the model expects a point of the best mode
    # Whether mode k of every agent is one world, whose probability they all share. None, for a forecast whose maker
    # did not say, means that it is joint if the probabilities are shared.
    joint: bool | None = None

    def __post_init__(self) -> None:
        if self.joint and (np.abs(self.prob - self.prob[:1]) > 0).any():  # NaN passes: it is reported as such
            raise UserError(f"the forecast for scene {self.scene_id} is joint, but its agents' probabilities differ.")

    def __repr__(self) -> str:
        agents, modes = self.prob.shape
        first = [f"{prob:.2f}" for prob in self.prob[:1].ravel()]
        lines = [
            f"track_ids: {some(self.track_ids, 2)}",
            shapes({"xy": self.xy, "prob": self.prob, "error_m": self.error_m}),
            f"the first agent's probabilities: {some(first)}",
        ]
        heading = f"for scene {self.scene_id}: {agents} agents, {modes} {'worlds' if self.joint else 'modes'}"
        return described(self, heading, lines)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.xy).all() and np.isfinite(self.prob).all())

    def take(self, track_ids: Sequence[str]) -> "Forecast":
        place = {track: i for i, track in enumerate(self.track_ids)}
        if missing := [track for track in track_ids if track not in place]:
            raise UserError(
                f"scene {self.scene_id} has no forecast for track {some(missing)}. Were the predictions made with "
                "other --agents, or by a network that predicts the focal agent alone?"
            )
        rows = [place[track] for track in track_ids]
        error_m = None if self.error_m is None else self.error_m[rows]
        return Forecast(self.scene_id, list(track_ids), self.xy[rows], self.prob[rows], error_m, self.joint)

    def top(self, k: int) -> "Forecast":
        """Each agent's `k` most probable modes, in that order, with probabilities rescaled to sum to 1."""
        xy, prob = most_probable(self.xy, self.prob, k)
        error_m = None if self.error_m is None else most_probable(self.error_m, self.prob, k)[0]
        return Forecast(self.scene_id, self.track_ids, xy, prob, error_m, self.joint)


def most_probable(xy: np.ndarray, prob: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` most probable modes, ties in their given order, with probabilities rescaled to sum to 1."""
    index = np.arange(len(prob))[:, None], np.argsort(-prob, axis=1, kind="stable")[:, :k]
    kept = prob[index]
    return xy[index], kept / kept.sum(1, keepdims=True)
