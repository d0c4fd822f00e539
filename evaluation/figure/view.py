"""Which part of a scene a figure shows, and which way up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data.scene import Scene, select_agents
from data.spec import steps_in
from evaluation.forecast import Forecast
from utils.masks import last_seen

_ROAD_VIEW_M = (22.0, 8.0)  # the least radius of a view, and its margin
_OPEN_VIEW_M = (4.0, 1.0)  # likewise where there is no map to show
_COURSE_S = 0.8  # before and after a step, over which an agent's course is taken
_MOVING_M = 2.5  # over that time. A slower vehicle's course is mostly noise


@dataclass(frozen=True)
class View:
    """A square of the scene, after it has been turned about its origin."""

    centre: np.ndarray  # [2], after the turn
    radius_m: float  # half of its side
    turn_rad: float  # anticlockwise

    def shown(self, xy: np.ndarray) -> np.ndarray | None:
        """These points, [points, 2], after the turn; or None if the box around them lies outside the square."""
        turned = turn(xy, self.turn_rad)
        offsets = turned - self.centre
        meets = (offsets.min(0) < self.radius_m).all() and (offsets.max(0) > -self.radius_m).all()
        return turned if meets else None


def turn(xy: np.ndarray, angle_rad: float) -> np.ndarray:
    """Anticlockwise: [..., 2]."""
    cos, sin = np.cos(angle_rad), np.sin(angle_rad)
    return xy @ np.array([[cos, sin], [-sin, cos]])


def choose_view(scene: Scene, forecasts: Sequence[Forecast], zoom: float, heading_up: bool) -> View:
    """Around the scored agents' tracks and the focal agent's modes."""
    tracks = scene.tracks
    turn_rad = 0.0
    if heading_up:
        now = int(last_seen(tracks.valid[0, : scene.obs_len]))
        turn_rad = np.pi / 2 - heading(scene, 0, now)

    shows_worlds = scene.spec.agents == "focal" and any(has_worlds(forecast) for forecast in forecasts)
    scored = select_agents(scene, "scored" if shows_worlds else scene.spec.agents)
    modes = [forecast.take([tracks.ids[0]]).xy.reshape(-1, 2) - scene.origin for forecast in forecasts]
    points = np.concatenate([tracks.xy[scored][tracks.valid[scored]], *modes])
    points = turn(points, turn_rad) if len(points) else np.zeros((1, 2))

    least_m, margin_m = _ROAD_VIEW_M if len(scene.lanes.xy) or scene.drivable else _OPEN_VIEW_M
    radius_m = max(least_m, np.ptp(points, axis=0).max() / 2 + margin_m)
    return View((points.min(0) + points.max(0)) / 2, radius_m / zoom, turn_rad)


def has_worlds(forecast: Forecast) -> bool:
    """Whether it ties several agents' modes together."""
    return bool(forecast.joint) and len(forecast.track_ids) > 1


def heading(scene: Scene, agent: int, step: int) -> float:
    """In radians: the measured one; else the way that the agent is moving; else that of the nearest lane."""
    tracks, lanes = scene.tracks, scene.lanes.xy
    if tracks.heading is not None:
        return float(tracks.heading[agent, step])
    reach = steps_in(_COURSE_S, scene.spec.step_s)
    near = slice(max(step - reach, 0), step + reach + 1)
    path = tracks.xy[agent, near][tracks.valid[agent, near]]
    if not len(path):
        return 0.0
    if np.hypot(*(path[-1] - path[0])) < _MOVING_M and len(lanes):
        squared_m = np.square(lanes - tracks.xy[agent, step]).sum(-1)  # [pieces, points]
        path = lanes[squared_m.min(1).argmin()]
    along_x, along_y = path[-1] - path[0]
    return float(np.arctan2(along_y, along_x))
