"""A recording as scenes: one for any step that is chosen as the present."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from data.map_builder import CORE_RANGE_M
from data.readers.tracks import TrackRows, build_tracks, heading_from, velocity_from, with_core
from data.recordings.lanes import PreparedMap, Roads
from data.recordings.observations import HEADING, SIZE, VELOCITY, XY, Observations, Z
from data.scene import Scene, Tracks, seen_throughout
from data.spec import Spec
from data.vocabulary import Kind, Role
from utils.errors import UserError

_EGO_NAMES = ("av", "ego", "ego_vehicle")  # as a track's id or its type
_SAME_RATE = 0.05  # if the frame rate is within this share of the model's, each frame is one step's present
_MOST_STEPS = 10**7


class Windows:
    """A recording at a data set's rate, with steps counted from its start. No scene's past uses a later row."""

    def __init__(self, recording_id: str, observations: Observations, roads: Roads, spec: Spec) -> None:
        self.id, self.spec, self.map = recording_id, spec, PreparedMap(roads, spec)
        self._observations = observations
        self._resampler = Resampler(observations, spec.step_s)
        self._presents_s = _presents(observations.frames_s, spec.step_s, self._resampler.reach_s)  # [steps]
        _, rows = np.unique(observations.time_s, return_index=True)
        self._clock_ahead_s = (observations.clock_s - observations.time_s)[rows]  # [frames]
        self._is_given = ~np.isnan(observations.values).all(0)  # [VALUE_NAMES]
        self._kind, self._ego = _kinds_and_ego(observations, spec)

    def __len__(self) -> int:
        return len(self._presents_s)

    @property
    def reach(self) -> int:
        """How many steps apart two presents may lie, and their scenes still be made from a row that they share."""
        return self.spec.steps + 2 * math.ceil(self._resampler.bridged_s / self.spec.step_s)

    def whole_steps(self, stride: int) -> range:
        """Return the presents of the scenes whose past and future both lie within the recording."""
        return range(self.spec.obs_len - 1, len(self) - self.spec.pred_len, stride)

    def has_agents(self, now: int) -> bool:
        return len(self._resampler.at(self._presents_s[[now]], 0).track) > 0

    def scene(self, now: int) -> Scene:
        """Cut the scene whose present is step `now`. Its steps that lie outside the recording are not valid."""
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
            timestamps_s=times_s + np.interp(times_s, self._observations.frames_s, self._clock_ahead_s),
            **self.map.around(origin, last_xy),
        )

    def _rows(self, found: Resampled) -> TrackRows:
        observations, valid, values = self._observations, found.valid, found.values
        latest = found.observation[:, self.spec.obs_len - 1]
        focal = _choose_focal(found, self._kind[latest], self._ego[latest], self.spec.obs_len)
        track, step = np.nonzero(valid)
        observation = found.observation[valid]
        motion = _with_motion(found, self.spec.step_s) if self.spec.has_motion else values[..., XY]
        return TrackRows(
            ids=observations.ids[found.track].tolist(),
            track=track,
            step=step,
            kind=self._kind[observation],
            role=np.where(track == focal, Role.FOCAL.value, Role.UNSCORED.value),
            ego=self._ego[observation],
            values=_where_valid(motion, valid),
            source_type=None if observations.type is None else observations.type[observation],
            z=np.nan_to_num(values[..., Z][valid]) if self._is_given[Z] else None,
            size=np.nan_to_num(_where_valid(values[..., SIZE], valid)) if self._is_given[SIZE].any() else None,
        )


def _where_valid(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return `values[valid]`, but quicker: [tracks, steps, columns], [tracks, steps] -> [rows, columns]."""
    return values.reshape(valid.size, -1).compress(valid.ravel(), 0)


def _presents(frames_s: np.ndarray, step_s: float, reach_s: float) -> np.ndarray:
    """Return the time of each step. The last may lie `reach_s` after the last frame."""
    steps = (frames_s[-1] + reach_s + SAME_S) // step_s + 1
    if steps > _MOST_STEPS:
        raise UserError(f"its clock spans {frames_s[-1]:,.0f} s. Does one row have a wrong time?")
    gaps = np.diff(frames_s) / step_s  # in steps
    if len(gaps) and gaps.min() > 0.5 and abs(np.median(gaps) - 1) < _SAME_RATE:
        step_of_frame = np.append(0, np.round(gaps).cumsum())
        return np.interp(np.arange(step_of_frame[-1] + 1), step_of_frame, frames_s)
    return np.arange(steps) * step_s


def _kinds_and_ego(observations: Observations, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `Kind`, and whether it is the ego vehicle's: each [rows]."""
    kind = np.full(len(observations.track), Kind.VEHICLE if spec.only_kind is None else spec.only_kind)
    ego = np.isin([name.lower() for name in observations.ids], _EGO_NAMES)[observations.track]
    if observations.type is not None:
        names, index = np.unique(observations.type.astype(str), return_inverse=True)
        ego |= np.isin(np.char.lower(names), _EGO_NAMES)[index]
        if spec.only_kind is None:
            kind = np.array([Kind.parse(name) for name in names])[index]
    return kind, ego


def _choose_focal(found: Resampled, kind: np.ndarray, ego: np.ndarray, obs_len: int) -> int:
    """Choose among those seen now: the ego vehicle, or else the one seen longest that has come the furthest."""
    seen, xy = found.valid[:, :obs_len], found.values[..., XY]
    travelled_m = np.hypot(*(xy[:, obs_len - 1] - xy[np.arange(len(xy)), seen.argmax(1)]).T)
    least_to_most_important = (travelled_m.round(2), seen.sum(1), kind != Kind.OTHER, ego, seen[:, -1])
    return int(np.lexsort(least_to_most_important)[-1])


def _with_motion(found: Resampled, step_s: float) -> np.ndarray:
    """Return x, y, heading and velocity, [tracks, steps, 5]. What was not measured comes from earlier steps."""
    xy, heading, velocity = (found.values[..., part] for part in (XY, HEADING, VELOCITY))
    if np.isnan(velocity).any():
        velocity = np.where(np.isnan(velocity), velocity_from(xy, found.valid, step_s), velocity)
    if np.isnan(heading).any():
        heading = np.where(np.isnan(heading), heading_from(velocity * found.valid[..., None]), heading)
    return np.concatenate([xy, heading[..., None], velocity], 2)


def _with_scored(tracks: Tracks, obs_len: int) -> Tracks:
    """Mark as scored the core road users that are seen at every step. That needs the future, so it moves none."""
    is_scored = seen_throughout(tracks.valid, obs_len) & tracks.core & (tracks.kind != Kind.OTHER)
    return replace(tracks, role=np.where(is_scored, np.minimum(tracks.role, Role.SCORED.value), tracks.role))


# --- The tracks at the steps of one scene. Up to its present, no later observation is read ---


SAME_S = 1e-5  # times that are this close differ only by rounding
_BRIDGED = 1.5  # the longest gap that is interpolated, in usual gaps or in steps, whichever is longer
_OVERDUE = 1.25  # where tracks do not share their times, the usual gaps after which one is lost


class Resampled(NamedTuple):
    """The tracks that are known at some step."""

    track: np.ndarray  # [tracks], an index into the recording's ids
    valid: np.ndarray  # [tracks, steps]; the rest mean nothing where False
    values: np.ndarray  # [tracks, steps, VALUE_NAMES]
    observation: np.ndarray  # [tracks, steps]: the row that each step starts from


class Resampler:
    """Interpolates between observations. It extrapolates a track's ends a little, and the latest to the present."""

    def __init__(self, observations: Observations, step_s: float) -> None:
        self._observations = observations
        frames_s, gap_s = observations.frames_s, observations.gap_s
        self.bridged_s = _BRIDGED * max(gap_s, step_s)
        self.reach_s = min(gap_s, step_s / 2)  # beyond a track's first or last observation
        self._shares_frames = len(frames_s) > 1 and np.median(np.diff(frames_s)) > gap_s / 2

        # With one rising key a row, a single search finds any track's observation at any time.
        self._keys = observations.track * len(frames_s) + np.searchsorted(frames_s, observations.time_s)
        bounds = np.searchsorted(observations.track, np.arange(len(observations.ids) + 1))
        self._first, self._last = bounds[:-1], bounds[1:] - 1  # [tracks]: rows

    def at(self, times_s: np.ndarray, now: int) -> Resampled:
        """Return the tracks at these rising times, [steps]. `now` is the place of the present among them."""
        time_s, present_s = self._observations.time_s, times_s[now]
        has_begun = time_s[self._first] <= present_s + SAME_S
        tracks = np.flatnonzero(has_begun & (time_s[self._last] >= times_s[0] - self.bridged_s))

        # Each is [tracks, steps], or broadcasts to that.
        before = self._latest_rows(tracks, times_s)
        is_past = np.arange(len(times_s)) <= now
        first = self._first[tracks, None]
        last = np.where(is_past, before[:, now, None], self._last[tracks, None])  # the last that may be read
        before, after = np.clip(before, first, last), np.clip(before + 1, first, last)

        is_between = (before < after) & (time_s[after] - time_s[before] <= self.bridged_s)
        is_after_nearer = np.abs(time_s[after] - times_s) < np.abs(times_s - time_s[before]) - SAME_S
        start = np.where(is_after_nearer & ~is_between, after, before)
        ahead_s = times_s - time_s[start]
        is_carried_on = is_past & (start == last) & (ahead_s > 0) & self._is_current(time_s[start], present_s)
        valid = is_between | is_carried_on | (np.abs(ahead_s) <= self.reach_s + SAME_S)

        # Outside a pair of observations, the line goes through the nearest and its neighbour on the other side.
        other = np.where(is_between, after, np.clip(np.where(ahead_s > 0, start - 1, start + 1), first, last))
        kept = valid.any(1)
        values = self._values(start[kept], other[kept], (ahead_s * valid)[kept])
        return Resampled(tracks[kept], valid[kept], values, start[kept])

    def _latest_rows(self, tracks: np.ndarray, times_s: np.ndarray) -> np.ndarray:
        """Return each track's latest row at each time, [tracks, times], or the row before its first."""
        frames_s = self._observations.frames_s
        frame = np.searchsorted(frames_s, times_s + SAME_S, "right") - 1
        return np.searchsorted(self._keys, tracks[:, None] * len(frames_s) + frame, "right") - 1

    def _is_current(self, seen_s: np.ndarray, present_s: float) -> np.ndarray:
        """Whether tracks that were last seen then have missed no observation since."""
        frames_s, gap_s = self._observations.frames_s, self._observations.gap_s
        if not self._shares_frames:
            return present_s - seen_s < _OVERDUE * gap_s
        latest_s = frames_s[np.searchsorted(frames_s, present_s + SAME_S, "right") - 1]
        return (latest_s - seen_s < gap_s / 2) & (present_s - seen_s < _BRIDGED * gap_s)

    def _values(self, start: np.ndarray, other: np.ndarray, ahead_s: np.ndarray) -> np.ndarray:
        """Return the values `ahead_s` after the rows `start`, on the line through `other`. Each is [tracks, steps]."""
        observations = self._observations
        values = observations.values.take(start, 0)
        span_s = observations.time_s[other] - observations.time_s[start]
        moves = (np.abs(ahead_s) > SAME_S) & (span_s != 0) & (np.abs(span_s) <= self.bridged_s)
        share = (ahead_s[moves] / span_s[moves])[:, None]
        change = np.nan_to_num(observations.values[other[moves]] - values[moves])
        change[:, HEADING] = (change[:, HEADING] + np.pi) % (2 * np.pi) - np.pi  # the short way round
        moved = change * share.clip(0, 1)
        moved[:, XY] = change[:, XY] * share  # only the position is extrapolated
        values[moves] += moved
        return values
