"""A recording as scenes: one for any step that is chosen as the present."""

from dataclasses import replace

import numpy as np

from data.recordings.resampling import SAME_S, Resampled, Resampler
from data.recordings.roads import CORE_RANGE_M, PreparedMap, Roads
from data.recordings.sightings import HEADING, SIZE, VELOCITY, XY, Sightings, Z
from data.scene import Scene, Tracks, seen_throughout
from data.spec import Spec
from data.tracks import Rows, build_tracks, heading_from, velocity_from, with_core
from data.vocabulary import Kind, Role
from utils.errors import UserError

_EGO_NAMES = ("av", "ego", "ego_vehicle")  # as a track's id or its type
_SAME_RATE = 0.05  # if frames come so near to the model's rate, each is one step's present
_MOST_STEPS = 10**7


class Windows:
    """Steps count from the recording's first sighting. A scene's past, and its order of agents, use no later row."""

    def __init__(self, recording_id: str, sightings: Sightings, roads: Roads, spec: Spec) -> None:
        self.id, self.spec, self.map = recording_id, spec, PreparedMap(roads, spec)
        self._sightings = sightings
        self._resampler = Resampler(sightings, spec.step_s)
        self._presents_s = _presents(sightings.frames_s, spec.step_s, self._resampler.reach_s)  # [steps]
        _, rows = np.unique(sightings.time_s, return_index=True)
        self._clock_ahead_s = (sightings.clock_s - sightings.time_s)[rows]  # [frames]
        self._is_given = ~np.isnan(sightings.values).all(0)  # [VALUE_NAMES]
        self._kind, self._ego = _kinds_and_ego(sightings, spec)

    def __len__(self) -> int:
        return len(self._presents_s)

    def whole_steps(self, stride: int) -> range:
        """The presents of the scenes whose past and future both lie within the recording."""
        return range(self.spec.obs_len - 1, len(self) - self.spec.pred_len, stride)

    def has_agents(self, now: int) -> bool:
        return len(self._resampler.at(self._presents_s[[now]], 0).track) > 0

    def scene(self, now: int) -> Scene:
        """Its steps that lie outside the recording are not valid."""
        spec = self.spec
        nobody = UserError(f"nobody is seen at step {now} of {self.id}, which has steps 0 to {len(self) - 1}")
        if not 0 <= now < len(self):
            raise nobody
        times_s = self._presents_s[now] + (np.arange(spec.steps) - (spec.obs_len - 1)) * spec.step_s
        found = self._resampler.at(times_s, spec.obs_len - 1)
        if not found.valid[:, spec.obs_len - 1].any():
            raise nobody
        origin, tracks = build_tracks(self._rows(found), spec.horizon)
        last_xy = tracks.last_seen(spec.obs_len)
        tracks = with_core(tracks, np.hypot(*last_xy.T) < CORE_RANGE_M, spec.obs_len)
        return Scene(
            id=f"{self.id}-{now}",
            data_ver=spec.name,
            city=self.id,
            origin=origin,
            tracks=_with_scored(tracks, spec.obs_len),
            spec=spec,
            timestamps_s=times_s + np.interp(times_s, self._sightings.frames_s, self._clock_ahead_s),
            **self.map.around(origin, last_xy),
        )

    def _rows(self, found: Resampled) -> Rows:
        sightings, valid, values = self._sightings, found.valid, found.values
        latest = found.sighting[:, self.spec.obs_len - 1]
        focal = _choose_focal(found, self._kind[latest], self._ego[latest], self.spec.obs_len)
        track, step = np.nonzero(valid)
        sighting = found.sighting[valid]
        motion = _with_motion(found, self.spec.step_s) if self.spec.has_motion else values[..., XY]
        return Rows(
            ids=sightings.ids[found.track].tolist(),
            track=track,
            step=step,
            kind=self._kind[sighting],
            role=np.where(track == focal, Role.FOCAL.value, Role.UNSCORED.value),
            ego=self._ego[sighting],
            values=_where_valid(motion, valid),
            source_type=None if sightings.type is None else sightings.type[sighting],
            z=np.nan_to_num(values[..., Z][valid]) if self._is_given[Z] else None,
            size=np.nan_to_num(_where_valid(values[..., SIZE], valid)) if self._is_given[SIZE].any() else None,
        )


def _where_valid(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """`values[valid]`, but quicker: [tracks, steps, columns], [tracks, steps] -> [rows, columns]."""
    return values.reshape(valid.size, -1).compress(valid.ravel(), 0)


def _presents(frames_s: np.ndarray, step_s: float, reach_s: float) -> np.ndarray:
    """The time of each step. The last may lie `reach_s` after the last frame."""
    steps = (frames_s[-1] + reach_s + SAME_S) // step_s + 1
    if steps > _MOST_STEPS:
        raise UserError(f"its clock spans {frames_s[-1]:,.0f} s. Does one row have a wrong time?")
    gaps = np.diff(frames_s) / step_s  # in steps
    if len(gaps) and gaps.min() > 0.5 and abs(np.median(gaps) - 1) < _SAME_RATE:
        step_of_frame = np.append(0, np.round(gaps).cumsum())
        return np.interp(np.arange(step_of_frame[-1] + 1), step_of_frame, frames_s)
    return np.arange(steps) * step_s


def _kinds_and_ego(sightings: Sightings, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Each [rows]."""
    kind = np.full(len(sightings.track), Kind.VEHICLE if spec.only_kind is None else spec.only_kind)
    ego = np.isin([name.lower() for name in sightings.ids], _EGO_NAMES)[sightings.track]
    if sightings.type is not None:
        names, index = np.unique(sightings.type.astype(str), return_inverse=True)
        ego |= np.isin(np.char.lower(names), _EGO_NAMES)[index]
        if spec.only_kind is None:
            kind = np.array([Kind.parse(name) for name in names])[index]
    return kind, ego


def _choose_focal(found: Resampled, kind: np.ndarray, ego: np.ndarray, obs_len: int) -> int:
    """Of those seen now: the ego vehicle; or else a road user that was seen the longest, and has come the furthest."""
    seen, xy = found.valid[:, :obs_len], found.values[..., XY]
    travelled_m = np.hypot(*(xy[:, obs_len - 1] - xy[np.arange(len(xy)), seen.argmax(1)]).T)
    least_to_most_important = (travelled_m.round(2), seen.sum(1), kind != Kind.OTHER, ego, seen[:, -1])
    return int(np.lexsort(least_to_most_important)[-1])


def _with_motion(found: Resampled, step_s: float) -> np.ndarray:
    """[tracks, steps, 5]: x, y, the heading and the velocity. What was not measured is estimated from earlier steps."""
    xy, heading, velocity = (found.values[..., part] for part in (XY, HEADING, VELOCITY))
    if np.isnan(velocity).any():
        velocity = np.where(np.isnan(velocity), velocity_from(xy, found.valid, step_s), velocity)
    if np.isnan(heading).any():
        heading = np.where(np.isnan(heading), heading_from(velocity * found.valid[..., None]), heading)
    return np.concatenate([xy, heading[..., None], velocity], 2)


def _with_scored(tracks: Tracks, obs_len: int) -> Tracks:
    """The core road users that are seen at every step are scored. That needs the future, so it moves no agent."""
    is_scored = seen_throughout(tracks.valid, obs_len) & tracks.core & (tracks.kind != Kind.OTHER)
    return replace(tracks, role=np.where(is_scored, np.minimum(tracks.role, Role.SCORED.value), tracks.role))
