"""One scene's groups, each judged at 3, 5 and 8 seconds. A group is one target, or the interactive pair."""

import numpy as np

from evaluation.forecast import Forecast
from evaluation.metrics.base import Rules
from evaluation.truth import Truth
from evaluation.waymo.entry import POINT_S, entry_of, point_steps
from evaluation.waymo.overlap import overlaps
from evaluation.waymo.targets import along_and_left, shape_of_group, states_of, type_of_group

SIDEWAYS_M = {3: 1.0, 5: 1.8, 8: 3.0}  # by the horizon in seconds: the most that a matching mode is off sideways
_LENGTHWAYS = 2.0  # it may be so many times as far off lengthways
_SPEEDS_M_S, _SCALES = (1.4, 11.0), (0.5, 1.0)  # and both limits are scaled by the present speed, between these


class Groups:
    """A value is NaN for a group that the rules skip."""

    def __init__(self, truth: Truth, forecast: Forecast, rules: Rules) -> None:
        assert truth.scene is not None
        self.entry = entry_of(forecast, rules.spec, rules.k)
        self.states = states_of(truth.scene)
        ids = truth.scene.tracks.ids.tolist()
        self._tracks = np.reshape([ids.index(track) for track in truth.track_ids], self.entry.xy.shape[:2])
        self.types = np.array([type_of_group(truth.scene.tracks.kind[members]) for members in self._tracks])

        self._steps = point_steps(rules.spec) + 1  # the states start at the present
        at_points = self._tracks[..., None], self._steps
        self._valid = self.states.valid[at_points]  # [groups, members, points]
        self._heading = self.states.heading[at_points]
        self._error = self.entry.xy - self.states.xy[at_points][:, :, None]  # [groups, members, modes, points, 2]
        self._distance = np.hypot(self._error[..., 0], self._error[..., 1])

    def shapes(self) -> np.ndarray:
        return np.array([shape_of_group(self.states, members) for members in self._tracks])

    def is_judged(self, seconds: int) -> np.ndarray:
        """[groups]: whether the truth of all its members is known at the horizon."""
        return np.asarray(self._valid[..., _point_at(seconds)].all(1))

    def min_ade(self, seconds: int) -> np.ndarray:
        so_far = slice(_point_at(seconds) + 1)
        valid = self._valid[:, :, None, so_far]
        with np.errstate(invalid="ignore"):  # a member without a valid point gives NaN
            mean = (self._distance[..., so_far] * valid).sum(3) / valid.sum(3)  # [groups, members, modes]
        return mean.mean(1).min(1)

    def min_fde(self, seconds: int) -> np.ndarray:
        final = self._distance[..., _point_at(seconds)]
        return np.where(self.is_judged(seconds), final.mean(1).min(1), np.nan)

    def missed(self, seconds: int) -> np.ndarray:
        return np.where(self.is_judged(seconds), ~self.matches(seconds).any(1), np.nan)

    def matches(self, seconds: int) -> np.ndarray:
        """[groups, modes]: whether every member ends near enough."""
        point = _point_at(seconds)
        along, left = along_and_left(self._error[..., point, :], self._heading[..., point, None])
        scale = np.interp(self.states.speed[self._tracks, 0], _SPEEDS_M_S, _SCALES)  # [groups, members]
        sideways_m = SIDEWAYS_M[seconds] * scale[..., None]
        return np.asarray(((np.abs(left) <= sideways_m) & (np.abs(along) <= _LENGTHWAYS * sideways_m)).all(1))

    def first_overlap_s(self) -> np.ndarray:
        """[groups]: when the most confident mode first overlaps another agent, or infinity."""
        first_s = np.full(len(self._tracks), np.inf)
        for (group, member), track in np.ndenumerate(self._tracks):
            points = np.flatnonzero(overlaps(self.entry.xy[group, member, 0], int(track), self.states, self._steps))
            if len(points):
                first_s[group] = min(first_s[group], (points[0] + 1) * POINT_S)
        return first_s


def _point_at(seconds: int) -> int:
    return round(seconds / POINT_S) - 1
