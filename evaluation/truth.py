"""What happened in a scene, and the properties of it that a report groups by."""

from dataclasses import dataclass, field

import numpy as np

_STATIONARY_M = 2.0
_TURN_RAD = np.radians(20)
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
    drivable: list[np.ndarray] = field(default_factory=list)


def manoeuvre(path: np.ndarray) -> str:
    """[points, 2]: by the change of course between the first and the last fifth of the way."""
    points = path @ np.array([1, 1j])
    travelled = abs(points[-1] - points[0])
    if travelled < _STATIONARY_M:
        return "stationary"
    leaving, arriving = points - points[0], points[-1] - points[::-1]
    start, end = (chords[(np.abs(chords) >= max(1, travelled / 5)).argmax()] for chords in (leaving, arriving))
    turn = np.angle(end / start)
    return "straight" if abs(turn) < _TURN_RAD else "left" if turn > 0 else "right"


def leaves_area(xy: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """Whether a path has a point in none of the polygons: [..., steps, 2] -> [...]."""
    from matplotlib.path import Path

    outside = np.ones(xy.shape[:-1], bool)
    for polygon in polygons:
        if outside.any():
            outside[outside.copy()] = ~Path(polygon).contains_points(xy[outside])
    return np.asarray(outside.any(-1))
