"""What really happened in a scene, which a forecast is scored against."""

import cmath
import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from data.batch import Batch
from data.readers.tracks import velocity_from
from data.road_map import DrivableRaster
from data.scene import Scene, choose_agents, seen_throughout
from data.vocabulary import Role
from utils.arrays import last_seen
from utils.tensors import to_ndarray

_STATIONARY_M = 2.0
_TURN_RAD = np.radians(20)
# As plain numbers, which NumPy compares several times quicker than the members of an enum.
_LAST_ROLE = {"focal": Role.FOCAL.value, "scored": Role.SCORED.value, "all": Role.FRAGMENT.value}
MANOEUVRES = ("stationary", "straight", "left", "right")


@dataclass(frozen=True)
class Truth:
    """The true futures of a scene's agents, in the city frame, in float64. The focal agent, if known, comes first."""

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
    metres_per_pixel: float | None = None  # of the video, where the scene is from one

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
        """Return which of these agents are `focal`, `scored`, `complete` or `all`: [agents]."""
        if agents == "complete":
            return np.asarray(self.valid.all(1)) if self.complete is None else self.complete
        return self.role <= _LAST_ROLE[agents]


def truth_of(scene: Scene, agents: str, drivable_raster: DrivableRaster | None = None) -> Truth:
    """Return the truth of a scene's `focal`, `scored`, `complete` or `all` agents."""
    tracks, now = scene.tracks, scene.obs_len
    truth = _truth(
        scene.id, tracks.ids, tracks.kind, tracks.role, tracks.xy[:, now:], tracks.valid, scene.origin, agents
    )
    drivable = [area + scene.origin for area in scene.drivable]
    return replace(truth, drivable=drivable, scene=scene, drivable_raster=drivable_raster)


def truths_of(batch: Batch, agents: str) -> list[Truth]:
    """Return the truth of each scene of a batch. These lack the drivable area and the scene, which no batch holds."""
    valid = np.concatenate(to_ndarray((batch.observed.valid, batch.future.valid)), 2)
    arrays = to_ndarray((batch.kind, batch.role, batch.future.xy, valid, batch.origin))
    return [
        _truth(scene_id, np.array(track_ids), kind, role, xy, valid, origin, agents)
        for scene_id, track_ids, kind, role, xy, valid, origin in zip(batch.ids, batch.track_ids, *arrays, strict=True)
    ]


def _truth(
    scene_id: str,
    track_ids: np.ndarray,  # [tracks]
    kind: np.ndarray,  # [tracks]
    role: np.ndarray,  # [tracks]
    future_xy: np.ndarray,  # [tracks, future steps, 2], from the origin
    valid: np.ndarray,  # [tracks, all steps]
    origin: np.ndarray,  # [2]
    agents: str,
) -> Truth:
    obs_len = valid.shape[1] - future_xy.shape[1]
    rows = choose_agents(role, valid, obs_len, agents)
    xy, complete = future_xy[rows] + origin, seen_throughout(valid, obs_len)[rows]
    return Truth(
        scene_id, track_ids[rows].tolist(), kind[rows], role[rows], xy, valid[rows, obs_len:], complete=complete
    )


def manoeuvre(path: np.ndarray) -> str:
    """Name the manoeuvre of a path, [points, 2], by the change of direction from its first to its last fifth."""
    points = path[:, 0] + 1j * path[:, 1]
    travelled = abs(points[-1] - points[0])
    if travelled < _STATIONARY_M:
        return "stationary"
    leaving, arriving = points - points[0], points[-1] - points[::-1]
    start, end = (chords[(np.abs(chords) >= max(1, travelled / 5)).argmax()] for chords in (leaving, arriving))
    turn = cmath.phase(end / start)
    return "straight" if abs(turn) < _TURN_RAD else "left" if turn > 0 else "right"


CIRCUMSTANCES = ("speed_m_s", "neighbours", "cv_error_m", "difficulty")
_NEAR_M = 10.0


def circumstances(truth: Truth) -> dict[str, np.ndarray]:
    """Return what may make each agent hard to predict, each [agents], or nothing if its past is not at hand.

    They are its last speed, the others that are seen near it now, the final error of constant velocity, and any level
    of difficulty that the source gives.
    """
    if (scene := truth.scene) is None:
        return {}
    tracks, now, step_s = scene.tracks, scene.obs_len, scene.spec.step_s
    rows, agent = list(map(tracks.ids.tolist().index, truth.track_ids)), np.arange(len(truth.track_ids))
    xy, valid = tracks.xy[rows, :now], tracks.valid[rows, :now]
    seen, end = last_seen(valid), last_seen(truth.valid)
    place, velocity = xy[agent, seen], velocity_from(xy, valid, step_s)[agent, seen]
    missed_m = place + scene.origin + velocity * (step_s * (now + end - seen))[:, None] - truth.xy[agent, end]
    is_near = np.hypot(*(tracks.xy[:, None, now - 1] - place).T) < _NEAR_M  # [agents, tracks]
    neighbours = (is_near & tracks.valid[:, now - 1]).sum(1) - valid[:, -1]
    difficulty = [] if tracks.difficulty is None else [tracks.difficulty[rows]]
    return dict(
        zip(CIRCUMSTANCES, [np.hypot(*velocity.T), neighbours, np.hypot(*missed_m.T), *difficulty], strict=False)
    )


def future_checksum(truth: Truth) -> int:
    """Return a checksum of the focal agent's true future, which tells apart scenes that share an id."""
    centimetres = np.rint(100 * truth.xy[0, truth.valid[0]])
    return zlib.crc32(centimetres.astype("<i8").tobytes())
