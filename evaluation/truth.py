"""What happened in a scene, and the properties of it that a report groups by."""

import cmath
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from data.drivable_raster import DrivableRaster
from data.scene import Scene, seen_throughout, select_agents
from data.vocabulary import Role
from evaluation.polygons import in_any_polygon

_STATIONARY_M = 2.0
_TURN_RAD = np.radians(20)
# As plain numbers, which NumPy compares several times quicker than the members of an enum.
_LAST_ROLE = {"focal": Role.FOCAL.value, "scored": Role.SCORED.value, "all": Role.FRAGMENT.value}
MANOEUVRES = ("stationary", "straight", "left", "right")


@dataclass(frozen=True)
class Truth:
    """In the city frame, in float64. The focal agent, where it is known, comes first."""

    scene_id: str
    track_ids: list[str]
    kind: np.ndarray  # [agents] of Kind
    role: np.ndarray  # [agents] of Role
    xy: np.ndarray  # [agents, future steps, 2]
    valid: np.ndarray  # [agents, future steps]
    drivable: list[np.ndarray] = field(default_factory=list)  # polygons, each [points, 2]
    complete: np.ndarray | None = None  # [agents]: whether each is seen at every step; by default, every future one
    scene: Scene | None = None  # all of it, where it is at hand. Its positions are measured from its origin
    drivable_raster: DrivableRaster | None = None  # in place of the polygons, where the source has a picture

    def take(self, rows: np.ndarray) -> "Truth":
        return replace(
            self,
            track_ids=[self.track_ids[row] for row in rows],
            kind=self.kind[rows],
            role=self.role[rows],
            xy=self.xy[rows],
            valid=self.valid[rows],
            complete=None if self.complete is None else self.complete[rows],
        )

    def chosen(self, agents: str) -> np.ndarray:
        """Which of these agents are `focal`, `scored` or `complete`; or `all`: [agents]."""
        if agents == "complete":
            return np.asarray(self.valid.all(1)) if self.complete is None else self.complete
        return self.role <= _LAST_ROLE[agents]


def truth_of(scene: Scene, agents: str) -> Truth:
    tracks, rows = scene.tracks, select_agents(scene, agents)
    return Truth(
        scene_id=scene.id,
        track_ids=tracks.ids[rows].tolist(),
        kind=tracks.kind[rows],
        role=tracks.role[rows],
        xy=tracks.xy[rows, scene.obs_len :] + scene.origin,
        valid=tracks.valid[rows, scene.obs_len :],
        complete=seen_throughout(tracks.valid, scene.obs_len)[rows],
        **surroundings(scene),
    )


def surroundings(scene: Scene) -> dict[str, Any]:
    """The fields of a `Truth` that are not about its agents."""
    return {"drivable": [area + scene.origin for area in scene.drivable], "scene": scene}


def manoeuvre(path: np.ndarray) -> str:
    """[points, 2]: by the change of course between the first and the last fifth of the way."""
    points = path[:, 0] + 1j * path[:, 1]
    travelled = abs(points[-1] - points[0])
    if travelled < _STATIONARY_M:
        return "stationary"
    leaving, arriving = points - points[0], points[-1] - points[::-1]
    start, end = (chords[(np.abs(chords) >= max(1, travelled / 5)).argmax()] for chords in (leaving, arriving))
    turn = cmath.phase(end / start)
    return "straight" if abs(turn) < _TURN_RAD else "left" if turn > 0 else "right"


def leaves_area(xy: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """Whether a path has a point in none of the polygons: [..., steps, 2] -> [...]."""
    is_inside = in_any_polygon(xy.reshape(-1, 2), polygons).reshape(xy.shape[:-1])
    return np.asarray(~is_inside.all(-1))
