"""A recording's tracks at the steps of one scene. Up to the scene's present, no later sighting is read."""

from typing import NamedTuple

import numpy as np

from data.recordings.sightings import HEADING, XY, Sightings

SAME_S = 1e-5  # times that are this close differ only by rounding
_BRIDGED = 1.5  # a longer gap than so many usual ones, or so many steps, is a hole in the track
_OVERDUE = 1.25  # where tracks do not share their times, one is lost after so many usual gaps


class Resampled(NamedTuple):
    """The tracks that are known at some step."""

    track: np.ndarray  # [tracks], an index into the recording's ids
    valid: np.ndarray  # [tracks, steps]; the rest mean nothing where False
    values: np.ndarray  # [tracks, steps, VALUE_NAMES]
    sighting: np.ndarray  # [tracks, steps]: the row that each step starts from


class Resampler:
    """Between two sightings it interpolates. It extrapolates a track's ends a little, and the latest to the present."""

    def __init__(self, sightings: Sightings, step_s: float) -> None:
        self._sightings = sightings
        frames_s, gap_s = sightings.frames_s, sightings.gap_s
        self._bridged_s = _BRIDGED * max(gap_s, step_s)
        self.reach_s = min(gap_s, step_s / 2)  # beyond a track's first or last sighting
        self._shares_frames = len(frames_s) > 1 and np.median(np.diff(frames_s)) > gap_s / 2

        # With one rising key a row, a single search finds any track's sighting at any time.
        self._keys = sightings.track * len(frames_s) + np.searchsorted(frames_s, sightings.time_s)
        bounds = np.searchsorted(sightings.track, np.arange(len(sightings.ids) + 1))
        self._first, self._last = bounds[:-1], bounds[1:] - 1  # [tracks]: rows

    def at(self, times_s: np.ndarray, now: int) -> Resampled:
        """times_s: [steps], rising. `now` is the place of the present among them."""
        time_s, present_s = self._sightings.time_s, times_s[now]
        has_begun = time_s[self._first] <= present_s + SAME_S
        tracks = np.flatnonzero(has_begun & (time_s[self._last] >= times_s[0] - self._bridged_s))

        # Each is [tracks, steps], or broadcasts to that.
        before = self._latest_rows(tracks, times_s)
        is_past = np.arange(len(times_s)) <= now
        first = self._first[tracks, None]
        last = np.where(is_past, before[:, now, None], self._last[tracks, None])  # the last that may be read
        before, after = np.clip(before, first, last), np.clip(before + 1, first, last)

        is_between = (before < after) & (time_s[after] - time_s[before] <= self._bridged_s)
        is_after_nearer = np.abs(time_s[after] - times_s) < np.abs(times_s - time_s[before]) - SAME_S
        start = np.where(is_after_nearer & ~is_between, after, before)
        ahead_s = times_s - time_s[start]
        is_carried_on = is_past & (start == last) & (ahead_s > 0) & self._is_current(time_s[start], present_s)
        valid = is_between | is_carried_on | (np.abs(ahead_s) <= self.reach_s + SAME_S)

        # Outside a pair of sightings, the line goes through the nearest and its neighbour on the other side.
        other = np.where(is_between, after, np.clip(np.where(ahead_s > 0, start - 1, start + 1), first, last))
        kept = valid.any(1)
        values = self._values(start[kept], other[kept], (ahead_s * valid)[kept])
        return Resampled(tracks[kept], valid[kept], values, start[kept])

    def _latest_rows(self, tracks: np.ndarray, times_s: np.ndarray) -> np.ndarray:
        """[tracks, times]. Before a track's first sighting, it is the row before that."""
        frames_s = self._sightings.frames_s
        frame = np.searchsorted(frames_s, times_s + SAME_S, "right") - 1
        return np.searchsorted(self._keys, tracks[:, None] * len(frames_s) + frame, "right") - 1

    def _is_current(self, seen_s: np.ndarray, present_s: float) -> np.ndarray:
        """Whether tracks that were last seen then have missed no sighting since."""
        frames_s, gap_s = self._sightings.frames_s, self._sightings.gap_s
        if not self._shares_frames:
            return present_s - seen_s < _OVERDUE * gap_s
        latest_s = frames_s[np.searchsorted(frames_s, present_s + SAME_S, "right") - 1]
        return (latest_s - seen_s < gap_s / 2) & (present_s - seen_s < _BRIDGED * gap_s)

    def _values(self, start: np.ndarray, other: np.ndarray, ahead_s: np.ndarray) -> np.ndarray:
        """So long after the sightings `start`, on the line through the `other` ones. Each is [tracks, steps]."""
        sightings = self._sightings
        values = sightings.values.take(start, 0)
        span_s = sightings.time_s[other] - sightings.time_s[start]
        moves = (np.abs(ahead_s) > SAME_S) & (span_s != 0) & (np.abs(span_s) <= self._bridged_s)
        share = (ahead_s[moves] / span_s[moves])[:, None]
        change = np.nan_to_num(sightings.values[other[moves]] - values[moves])
        change[:, HEADING] = (change[:, HEADING] + np.pi) % (2 * np.pi) - np.pi  # the short way round
        moved = change * share.clip(0, 1)
        moved[:, XY] = change[:, XY] * share  # only the position is extrapolated
        values[moves] += moved
        return values
