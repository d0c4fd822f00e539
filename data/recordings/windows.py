"""A recording as scenes: one for any step that is chosen as the present."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from data.map_builder import CORE_RANGE_M
from data.readers.tracks import TrackRows, build_tracks, heading_from, velocity_from, with_core
from data.recordings.lanes import PreparedMap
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

    def __init__(self, recording_id: str, observations: Observations, prepared: PreparedMap, spec: Spec) -> None:
        self.id, self.spec, self.map = recording_id, spec, prepared
        self._observations = observations
        self._resampler = Resampler(observations, spec.step_s)
        self._presents_s, self._on_frames = _presents(observations.frames[0], spec.step_s, self._resampler.reach_s)

    def __len__(self) -> int:
        return len(self._presents_s)

    @property
    def reach(self) -> int:
        """How many steps apart two presents may lie, and their scenes still be made from a row that they share."""
        return self.spec.steps + 2 * math.ceil(self._resampler.bridged_s / self.spec.step_s)

    def whole_steps(self, stride: int) -> list[int]:
        """Return the presents of the scenes that lie within the recording. A slow one's wait for its next frame."""
        end = len(self) - self.spec.pred_len
        waits_for = self._on_frames.searchsorted(range(self.spec.obs_len - 1, end, stride))
        steps = np.unique(np.append(self._on_frames, end)[waits_for])
        return steps[steps < end].tolist()

    def has_agents(self, now: int) -> bool:
        """Whether anyone who could be scored is seen at a step."""
        found = self._resampler.at(self._presents_s[[now]], 0)
        return bool(may_be_scored(self._observations.kind[found.observation], self.spec).any())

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
        observations = self._observations
        latest = found.observation[:, spec.obs_len - 1]
        is_target = may_be_scored(observations.kind[latest], spec)
        role = np.full(len(latest), Role.UNSCORED)
        role[_choose_focal(found, is_target, _is_ego(observations, found), spec.obs_len)] = Role.FOCAL
        origin, tracks = build_tracks(track_rows(observations, found, role, spec), spec.horizon)
        frames_s, clock_s, _ = observations.frames
        near = slice(max(frames_s.searchsorted(times_s[0]) - 1, 0), frames_s.searchsorted(times_s[-1]) + 1)
        last_xy = tracks.last_seen(spec.obs_len)
        tracks = with_core(tracks, np.hypot(*last_xy.T) < CORE_RANGE_M, spec.obs_len)
        return Scene(
            id=f"{self.id}-{now}",
            data_ver=spec.name,
            city=self.id,
            origin=origin,
            tracks=_with_scored(tracks, set(observations.ids[found.track[is_target]]), spec.obs_len),
            spec=spec,
            timestamps_s=times_s + np.interp(times_s, frames_s[near], clock_s[near] - frames_s[near]),
            **self.map.around(origin, last_xy),
        )


def may_be_scored(kind: np.ndarray, spec: Spec) -> np.ndarray:
    """Whether a data set scores these kinds: any that moves, or where it has only one, those that may be that one."""
    if spec.only_kind is None:
        return kind != Kind.OTHER
    return np.isin(kind, [spec.only_kind, Kind.UNKNOWN, *[Kind.BUS] * (spec.only_kind == Kind.VEHICLE)])


def track_rows(observations: Observations, found: Resampled, role: np.ndarray, spec: Spec) -> TrackRows:
    """Return a scene's rows, from its tracks and their roles, [tracks]. A data set of one kind shows all as that."""
    valid, values, is_given = found.valid, found.values, observations.is_given
    track, step = np.nonzero(valid)
    observation = found.observation[valid]
    motion = _with_motion(found, spec.step_s) if spec.has_motion else values[..., XY]
    names = observations.type.categories.to_numpy(object)
    return TrackRows(
        ids=observations.ids[found.track].tolist(),
        track=track,
        step=step,
        kind=observations.kind[observation] if spec.only_kind is None else np.full(len(track), spec.only_kind),
        role=role[track],
        ego=_is_ego(observations, found)[track],
        values=_where_valid(motion, valid),
        source_type=names[observations.type.codes[observation]] if any(names) else None,
        z=np.nan_to_num(values[..., Z][valid]) if is_given[Z] else None,
        size=np.nan_to_num(_where_valid(values[..., SIZE], valid)) if is_given[SIZE].any() else None,
    )


def _where_valid(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return `values[valid]`, but quicker: [tracks, steps, columns], [tracks, steps] -> [rows, columns]."""
    return values.reshape(valid.size, -1).compress(valid.ravel(), 0)


def _presents(frames_s: np.ndarray, step_s: float, reach_s: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the time of each step, up to `reach_s` after the last frame, and the steps that have a frame."""
    steps = (frames_s[-1] + reach_s + SAME_S) // step_s + 1
    if steps > _MOST_STEPS:
        raise UserError(f"its clock spans {frames_s[-1]:,.0f} s. Does one row have a wrong time?")
    times_s, gaps = np.arange(steps) * step_s, np.diff(frames_s) / step_s  # in steps
    if len(gaps) and gaps.min() > 0.5 and abs(np.median(gaps) - 1) < _SAME_RATE:
        step_of_frame = np.append(0, np.round(gaps).cumsum())
        times_s = np.interp(np.arange(step_of_frame[-1] + 1), step_of_frame, frames_s)
    elif len(gaps) and np.median(gaps) > 1 + _SAME_RATE:  # the step nearest to each frame moves onto it
        on_frames = np.minimum(np.round(frames_s / step_s).astype(int), len(times_s) - 1)
        times_s[on_frames] = frames_s
        return times_s, on_frames
    return times_s, np.arange(len(times_s))


def _is_ego(observations: Observations, found: Resampled) -> np.ndarray:
    """Whether each track is the ego vehicle, by its id or by its first type: [tracks]."""
    types = observations.type.categories.to_numpy(object)[observations.type.codes[found.observation[:, 0]]]
    names = zip(observations.ids[found.track], types, strict=True)
    return np.array([name.lower() in _EGO_NAMES or type.lower() in _EGO_NAMES for name, type in names], bool)


def _choose_focal(found: Resampled, is_target: np.ndarray, ego: np.ndarray, obs_len: int) -> int:
    """Choose among those seen now: the ego vehicle, or else the one seen longest that has come the furthest."""
    seen, xy = found.valid[:, :obs_len], found.values[..., XY]
    travelled_m = np.hypot(*(xy[:, obs_len - 1] - xy[np.arange(len(xy)), seen.argmax(1)]).T)
    least_to_most_important = (travelled_m.round(2), seen.sum(1), ego, is_target, seen[:, -1])
    return int(np.lexsort(least_to_most_important)[-1])


def _with_motion(found: Resampled, step_s: float) -> np.ndarray:
    """Return x, y, heading and velocity, [tracks, steps, 5]. What was not measured comes from earlier steps."""
    xy, heading, velocity = (found.values[..., part] for part in (XY, HEADING, VELOCITY))
    if np.isnan(velocity).any():
        velocity = np.where(np.isnan(velocity), velocity_from(xy, found.valid, step_s), velocity)
    if np.isnan(heading).any():
        heading = np.where(np.isnan(heading), heading_from(velocity * found.valid[..., None]), heading)
    return np.concatenate([xy, heading[..., None], velocity], 2)


def _with_scored(tracks: Tracks, targets: set[str], obs_len: int) -> Tracks:
    """Mark as scored the core `targets` that are seen at every step. That needs the future, so it moves none."""
    is_scored = seen_throughout(tracks.valid, obs_len) & tracks.core & [name in targets for name in tracks.ids]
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
        (frames_s, _, self._keys), gap_s = observations.frames, observations.gap_s
        self.bridged_s = _BRIDGED * max(gap_s, step_s)
        self.reach_s = min(gap_s, step_s / 2)  # beyond a track's first or last observation
        self._shares_frames = len(frames_s) > 1 and np.median(np.diff(frames_s)) > gap_s / 2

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
        frames_s = self._observations.frames[0]
        frame = np.searchsorted(frames_s, times_s + SAME_S, "right") - 1
        return np.searchsorted(self._keys, tracks[:, None] * len(frames_s) + frame, "right") - 1

    def _is_current(self, seen_s: np.ndarray, present_s: float) -> np.ndarray:
        """Whether tracks that were last seen then have missed no observation since."""
        frames_s, gap_s = self._observations.frames[0], self._observations.gap_s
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
