"""Waymo Open Motion's official metrics.

A group is one target, or the pair of the interactive challenge. A cell is a type of agent and a horizon, as in
`vehicle_3s/min_ade`. The metrics judge exactly what a submission would hold.
"""

import itertools
import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from data.readers.tracks import with_estimated_motion
from data.scene import Scene, select_agents
from data.spec import Spec, steps_in
from data.vocabulary import Kind
from evaluation.forecast import Forecast, form_worlds
from evaluation.metrics.base import Columns, Metric, Resampler, Rules
from evaluation.truth import Truth
from utils.arrays import last_seen
from utils.errors import some

# --- A forecast as a submission holds it ---


POINT_S = 0.5  # from one point of a submitted path to the next


class SubmittedModes(NamedTuple):
    """A forecast at a submission's points and precision, with each group's most confident mode first."""

    xy: np.ndarray  # [groups, members, modes, points, 2], in the city frame
    confidence: np.ndarray  # [groups, modes]; it need not sum to 1
    is_mode: np.ndarray  # [groups, modes]; False where a group has fewer modes than the others


def point_steps(spec: Spec) -> np.ndarray:
    """Return the future steps that a submission holds, counted from 0."""
    stride = steps_in(POINT_S, spec.step_s)
    return np.arange(stride - 1, spec.pred_len, stride)


def submitted_modes(forecast: Forecast, spec: Spec, modes: int) -> SubmittedModes:
    xy, confidence = _pair(forecast, spec, modes) if spec.interactive else (forecast.xy[:, None], forecast.prob)
    repeats_the_first = (xy == xy[:, :, :1]).all((1, 3, 4))  # [groups, modes]
    is_mode = (confidence > 0) | ~repeats_the_first  # which is how a prediction file fills up a track's modes

    order = np.argsort(-np.where(is_mode, confidence, -1), axis=1, kind="stable")[:, :modes]
    xy = np.take_along_axis(xy[..., point_steps(spec), :], order[:, None, :, None, None], 2)
    return SubmittedModes(
        xy=xy.astype(np.float32).astype(np.float64),  # a submission's precision
        confidence=np.take_along_axis(confidence, order, 1),
        is_mode=np.take_along_axis(is_mode, order, 1),
    )


def _pair(forecast: Forecast, spec: Spec, modes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a pair's worlds, [1, 2, worlds, steps, 2], and confidences, [1, worlds]. Joint ones stay as given."""
    if forecast.joint:
        return forecast.xy[None], forecast.prob[:1]
    xy, prob = form_worlds(forecast.xy, forecast.prob, modes, False, spec.collision_m)
    return xy[None], prob[None]


# --- The true states of the tracks, and the type and shape of each target ---


TYPES = ("vehicle", "pedestrian", "cyclist")  # a pair takes the later of its members' types
NO_TYPE = NO_SHAPE = -1
_TYPE_OF = {Kind.VEHICLE: 0, Kind.BUS: 0, Kind.MOTORCYCLIST: 0, Kind.PEDESTRIAN: 1, Kind.CYCLIST: 2}

_STATIONARY_M_S = 2.0
_STATIONARY_M = 3.0
_STRAIGHT_RAD = np.radians(30)
_STRAIGHT_SIDEWAYS_M = 2.5


class Shape(IntEnum):
    """The shape of a true path. A pair takes the later of its members' shapes."""

    STATIONARY = 0
    STRAIGHT = 1
    STRAIGHT_RIGHT = 2
    STRAIGHT_LEFT = 3
    RIGHT_TURN = 4
    LEFT_TURN = 5
    LEFT_U_TURN = 6
    RIGHT_U_TURN = 7


class States(NamedTuple):
    """The true states of every track, in float64. Step 0 is the present."""

    xy: np.ndarray  # [tracks, steps, 2], in the city frame
    valid: np.ndarray  # [tracks, steps]
    heading: np.ndarray  # [tracks, steps]
    speed: np.ndarray  # [tracks, steps]
    size: np.ndarray | None  # [tracks, steps, 2]: length and width


def states_of(scene: Scene) -> States:
    tracks, from_now = scene.tracks, np.s_[:, scene.obs_len - 1 :]
    if tracks.heading is None or tracks.velocity is None:
        tracks = with_estimated_motion(tracks, scene.spec.step_s)
    assert tracks.heading is not None and tracks.velocity is not None
    xy = tracks.xy[from_now] + scene.origin
    if tracks.xy_remainder is not None:
        xy += tracks.xy_remainder[from_now]
    return States(
        xy=xy,
        valid=tracks.valid[from_now],
        heading=tracks.heading[from_now].astype(np.float64),
        speed=np.linalg.norm(tracks.velocity[from_now].astype(np.float64), axis=-1),
        size=None if tracks.size is None else tracks.size[from_now][..., :2].astype(np.float64),
    )


def _along_and_left(offset: np.ndarray, heading: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Express an offset, [..., 2], in the frame of a heading, [...]."""
    x, y, cos, sin = offset[..., 0], offset[..., 1], np.cos(heading), np.sin(heading)
    return x * cos + y * sin, y * cos - x * sin


def type_of_group(kinds: np.ndarray) -> int:
    """Return a group's place in TYPES, or NO_TYPE."""
    return max(_TYPE_OF.get(kind, NO_TYPE) for kind in kinds.tolist())


def shape_of_group(states: States, members: np.ndarray) -> int:
    """Return a group's `Shape`. Right U-turns are too rare for a class of their own, and count as right turns."""
    shape = max(shape_of(states, track) for track in members)
    return Shape.RIGHT_TURN if shape == Shape.RIGHT_U_TURN else shape


def shape_of(states: States, track: int) -> int:
    """Classify a true path, from the present to its last valid step. NO_SHAPE if it lacks either."""
    last = int(last_seen(states.valid[track]))
    if not states.valid[track, 0] or last == 0:
        return NO_SHAPE
    heading = states.heading[track]
    along, left = _along_and_left(states.xy[track, last] - states.xy[track, 0], heading[0])
    turn = np.angle(np.exp(1j * (heading[last] - heading[0])))

    if states.speed[track, [0, last]].max() < _STATIONARY_M_S and np.hypot(along, left) < _STATIONARY_M:
        return Shape.STATIONARY
    if abs(turn) < _STRAIGHT_RAD:
        if abs(left) < _STRAIGHT_SIDEWAYS_M:
            return Shape.STRAIGHT
        return Shape.STRAIGHT_RIGHT if left < 0 else Shape.STRAIGHT_LEFT
    if along < 0:
        return Shape.RIGHT_U_TURN if left < 0 else Shape.LEFT_U_TURN
    return Shape.RIGHT_TURN if left < 0 else Shape.LEFT_TURN


# --- Whether a forecast drives its agent's box into where another agent really was ---


class Boxes(NamedTuple):
    xy: np.ndarray  # [..., 2]: the centre
    heading: np.ndarray  # [...]
    size: np.ndarray  # [..., 2]: length and width


def overlaps(path: np.ndarray, track: int, states: States, steps: np.ndarray) -> np.ndarray:
    """Whether a track's predicted box meets another's true one.

    [points, 2] -> [points]. `steps` has each one's step.
    """
    assert states.size is not None
    is_other = states.valid[:, 0] & (np.arange(len(states.valid)) != track)
    others = np.flatnonzero(is_other)[:, None]
    ours = Boxes(path, path_headings(path), states.size[track, steps])
    theirs = Boxes(states.xy[others, steps], states.heading[others, steps], states.size[others, steps])
    return np.asarray((share_area(ours, theirs) & states.valid[others, steps]).any(0))


def path_headings(path: np.ndarray) -> np.ndarray:
    """Return the heading at each point, halfway between the segments on either side: [points, 2] -> [points]."""
    step = np.diff(path, axis=0)
    direction = np.exp(1j * np.arctan2(step[:, 1], step[:, 0]))  # a segment of no length points along x
    return np.angle(np.concatenate([direction[:1], direction[:-1] + direction[1:], direction[-1:]]))


def share_area(first: Boxes, second: Boxes) -> np.ndarray:
    """Whether two boxes overlap: both have an area, and no line of a side passes between them."""
    have_area = (first.size > 0).all(-1) & (second.size > 0).all(-1)
    return have_area & ~_lies_beyond_a_side(first, second) & ~_lies_beyond_a_side(second, first)


def _lies_beyond_a_side(box: Boxes, other: Boxes) -> np.ndarray:
    along, left = _along_and_left(other.xy - box.xy, box.heading)
    angle = other.heading - box.heading
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    length, width = other.size[..., 0], other.size[..., 1]
    reach_along = (box.size[..., 0] + length * cos + width * sin) / 2
    reach_left = (box.size[..., 1] + length * sin + width * cos) / 2
    return (np.abs(along) >= reach_along) | (np.abs(left) >= reach_left)


# --- One scene's groups, each judged at 3, 5 and 8 seconds ---


SIDEWAYS_M = {3: 1.0, 5: 1.8, 8: 3.0}  # by the horizon in seconds: the most that a matching mode is off sideways
_LENGTHWAYS = 2.0  # the lengthways threshold, as a multiple of the sideways one
_SPEEDS_M_S, _SCALES = (1.4, 11.0), (0.5, 1.0)  # and both limits are scaled by the present speed, between these


class Groups:
    """The errors of one scene's groups. A value is NaN for a group that the rules skip."""

    def __init__(self, truth: Truth, forecast: Forecast, rules: Rules) -> None:
        assert truth.scene is not None
        self.entry = submitted_modes(forecast, rules.spec, rules.k)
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
        """Whether the truth of all of a group's members is known at the horizon: [groups]."""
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
        """Whether every member of a group ends near enough: [groups, modes]."""
        point = _point_at(seconds)
        along, left = _along_and_left(self._error[..., point, :], self._heading[..., point, None])
        scale = np.interp(self.states.speed[self._tracks, 0], _SPEEDS_M_S, _SCALES)  # [groups, members]
        sideways_m = SIDEWAYS_M[seconds] * scale[..., None]
        return np.asarray(((np.abs(left) <= sideways_m) & (np.abs(along) <= _LENGTHWAYS * sideways_m)).all(1))

    def first_overlap_s(self) -> np.ndarray:
        """Return when the most confident mode first overlaps another agent, or infinity: [groups]."""
        first_s = np.full(len(self._tracks), np.inf)
        for (group, member), track in np.ndenumerate(self._tracks):
            points = np.flatnonzero(overlaps(self.entry.xy[group, member, 0], int(track), self.states, self._steps))
            if len(points):
                first_s[group] = min(first_s[group], (points[0] + 1) * POINT_S)
        return first_s


def _point_at(seconds: int) -> int:
    return round(seconds / POINT_S) - 1


# --- Average precision, over the modes of all scenes ---


class Match(IntEnum):
    """How one mode counts in average precision. Where confidences tie, the lower comes first."""

    MISS = 0
    FURTHER_MATCH = 1  # of a group that has a more confident match: false in mAP, and left out of soft mAP
    FIRST_MATCH = 2


def outcomes(matches: np.ndarray) -> np.ndarray:
    """Give each mode its `Match`: [groups, modes], the most confident first -> the same shape."""
    is_first = matches.cumsum(1) == 1
    return np.where(matches, np.where(is_first, Match.FIRST_MATCH, Match.FURTHER_MATCH), Match.MISS)


class Ranking:
    """The modes of the groups that share a type and a shape, ranked once for all draws of the bootstrap."""

    def __init__(self, confidence: np.ndarray, outcome: np.ndarray, leads: np.ndarray, scene: np.ndarray) -> None:
        """Each argument is [modes]. `leads` marks one mode of each group."""
        order = np.lexsort((outcome, -confidence))
        self._scene = scene[order]
        self._scene_of_group = scene[leads]
        self._first_matches = np.flatnonzero(outcome[order] == Match.FIRST_MATCH)
        self._further_matches = np.flatnonzero(outcome[order] == Match.FURTHER_MATCH)
        self._further_before = np.searchsorted(self._further_matches, self._first_matches)

    def average_precisions(self, times: np.ndarray) -> tuple[float, float] | None:
        """Return the plain and the soft one, with each scene counted `times` often. None without a group."""
        groups = times[self._scene_of_group].sum()
        if not groups:
            return None
        weight = times[self._scene]

        # Recall rises only at a first match, so the curve is needed only there.
        gained = weight[self._first_matches]
        true = gained.cumsum()
        ranked = weight.cumsum()[self._first_matches]
        further = np.append(0, weight[self._further_matches].cumsum())[self._further_before]

        def area(counted: np.ndarray) -> float:
            precision = true / np.maximum(counted, 1)
            best_later = np.maximum.accumulate(precision[::-1])[::-1]
            return float((gained * best_later).sum() / groups)

        return area(ranked), area(ranked - further)


# --- The metrics ---


ERRORS = ("min_ade", "min_fde", "miss_rate", "overlap_rate")
PRECISIONS = ("mean_average_precision", "soft_mean_average_precision")
Measure = Callable[[np.ndarray], dict[str, float]]  # from how often each scene counts to one cell's values, or NaN


class Cell(NamedTuple):
    type: int  # a place in TYPES
    seconds: int

    def key(self, name: str) -> str:
        return f"{TYPES[self.type]}_{self.seconds}s/{name}"


CELLS = [Cell(*pair) for pair in itertools.product(range(len(TYPES)), SIDEWAYS_M)]
CELL_KEYS = {cell.key(name) for cell in CELLS for name in (*ERRORS, *PRECISIONS)}


def _names(bare: tuple[str, ...]) -> tuple[str, ...]:
    return bare + tuple(cell.key(name) for cell in CELLS for name in bare)


class _ByCell(Metric):
    """A metric for each cell, and their mean.

    Like Waymo's scorer, it gives 0 for a cell whose groups are all skipped.
    """

    whole_map = True  # for the sizes, and the positions to the last digit
    needs_future = False

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        predicted_s = round(rules.spec.pred_len * rules.spec.step_s, 6)
        self.horizons_s = [seconds for seconds in SIDEWAYS_M if seconds <= predicted_s]

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        lacks_partner = self.rules.spec.interactive and len(truth.track_ids) != 2
        if truth.scene is None or lacks_partner or not self.horizons_s:
            return {}
        return self.group_rows(Groups(truth, forecast, self.rules))

    def group_rows(self, groups: Groups) -> Columns:
        """Return one scene's rows: `type`, and the columns that `measure` reads."""
        raise NotImplementedError

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        """Return the function that gives one cell's values, from the rows of its type."""
        raise NotImplementedError

    def reduce(self, rows: Columns) -> dict[str, float]:
        one_scene = {name: np.zeros(len(values), int) for name, values in rows.items()}
        return self.resampler(rows, one_scene)(None)

    def resampler(self, rows: Columns, scenes: Columns) -> Resampler:
        if "type" not in rows:
            return lambda times: {}
        measures = self._measures(rows, scenes["type"])
        once_each = np.ones(scenes["type"].max() + 1, int)
        whole = {cell: measure(once_each) for cell, measure in measures.items()}

        def values(times: np.ndarray | None) -> dict[str, float]:
            by_cell: dict[str, float] = {}
            by_name: dict[str, list[float]] = {}
            for cell, measure in measures.items():
                for name, value in (whole[cell] if times is None else measure(times)).items():
                    is_empty = math.isnan(whole[cell][name])
                    by_cell[cell.key(name)] = 0.0 if is_empty else value
                    # A draw may miss a rare cell. The mean then has that cell's own value, so it stays a mean of all.
                    known = 0.0 if is_empty else whole[cell][name] if math.isnan(value) else value
                    by_name.setdefault(name, []).append(known)
            return {name: sum(cells) / len(cells) for name, cells in by_name.items()} | by_cell

        return values

    def _measures(self, rows: Columns, scene: np.ndarray) -> dict[Cell, Measure]:
        """Return the measure of each cell whose type occurs."""
        measures = {}
        for number in np.unique(rows["type"][rows["type"] != NO_TYPE]).astype(int).tolist():
            chosen = rows["type"] == number
            of_type = {name: values[chosen] for name, values in rows.items() if not name.startswith("scene_")}
            for seconds in self.horizons_s:
                measures[Cell(number, seconds)] = self.measure(of_type, scene[chosen], seconds)
        return measures


class WaymoErrors(_ByCell):
    """minADE, minFDE, the miss rate and the overlap rate. A row is a group, but in `scene_left_out` a scene."""

    names = _names(ERRORS)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        rows = super().rows(truth, forecast)
        if truth.scene is None:
            return rows
        judged = len(truth.track_ids) if rows else 0
        return rows | {"scene_left_out": np.array([len(select_agents(truth.scene, "scored")) - judged])}

    def group_rows(self, groups: Groups) -> Columns:
        rows = {"type": groups.types}
        has_sizes = groups.states.size is not None
        overlap_s = groups.first_overlap_s() if has_sizes else np.full(len(groups.types), np.nan)
        for seconds in self.horizons_s:
            rows[f"{seconds}s/min_ade"] = groups.min_ade(seconds)
            rows[f"{seconds}s/min_fde"] = groups.min_fde(seconds)
            rows[f"{seconds}s/miss_rate"] = groups.missed(seconds)
            rows[f"{seconds}s/overlap_rate"] = np.where(has_sizes, overlap_s <= seconds, np.nan)
        return rows

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        has_sizes = np.isfinite(rows[f"{seconds}s/overlap_rate"]).any()
        names = [name for name in ERRORS if has_sizes or name != "overlap_rate"]
        table = np.array([rows[f"{seconds}s/{name}"] for name in names])  # [names, groups]
        values, counts = np.nan_to_num(table), np.isfinite(table).astype(float)

        def means(times: np.ndarray) -> dict[str, float]:
            weight = times[scene].astype(float)
            with np.errstate(invalid="ignore"):
                return dict(zip(names, (values @ weight / (counts @ weight)).tolist(), strict=True))

        return means

    def notes(self, rows: Columns) -> list[str]:
        notes = []
        if left_out := int(np.sum(rows.get("scene_left_out", 0))):
            notes.append(f"Waymo's metrics leave out {left_out} targets. They need --agents scored, and 3 s or more")
        if "type" not in rows:
            return notes
        if untyped := np.count_nonzero(rows["type"] == NO_TYPE):
            notes.append(f"Waymo's metrics leave out {untyped} targets that are none of: {some(TYPES)}")
        if without_size := np.count_nonzero(np.isnan(rows[f"{self.horizons_s[0]}s/overlap_rate"])):
            notes.append(f"overlap_rate leaves out {without_size} targets, whose scenes give no sizes")
        cells = [cell for cell in CELLS if cell.seconds in self.horizons_s and cell.type in rows["type"]]
        if len(cells) < len(CELLS):
            notes.append(f"Waymo's means are of {len(cells)} cells, not 9: a type or a horizon does not occur here")
        for cell in cells:
            if np.isnan(rows[f"{cell.seconds}s/min_fde"][rows["type"] == cell.type]).all():
                notes.append(f"{cell.key('min_fde')} is 0, as Waymo's scorer has it: no true path there is so long")
        return notes


class WaymoPrecision(_ByCell):
    """The mean average precision, plain and soft. A row is a mode."""

    names = _names(PRECISIONS)
    higher_is_better = True

    def group_rows(self, groups: Groups) -> Columns:
        is_mode, shapes = groups.entry.is_mode, groups.shapes()
        group, mode = np.nonzero(is_mode)
        rows = {
            "type": groups.types[group],
            "shape": shapes[group],
            "leads": mode == 0,
            "confidence": groups.entry.confidence[is_mode],
        }
        for seconds in self.horizons_s:
            counts = groups.is_judged(seconds) & (shapes != NO_SHAPE)
            rows[f"{seconds}s/outcome"] = np.where(counts[group], outcomes(groups.matches(seconds))[is_mode], np.nan)
        return rows

    def measure(self, rows: Columns, scene: np.ndarray, seconds: int) -> Measure:
        outcome = rows[f"{seconds}s/outcome"]
        rankings = []
        for shape in np.unique(rows["shape"]):
            chosen = (rows["shape"] == shape) & np.isfinite(outcome)
            rankings.append(
                Ranking(rows["confidence"][chosen], outcome[chosen], rows["leads"][chosen] > 0, scene[chosen])
            )

        def means(times: np.ndarray) -> dict[str, float]:
            of_shapes = [found for ranking in rankings if (found := ranking.average_precisions(times))]
            values = np.mean(of_shapes, 0).tolist() if of_shapes else [math.nan] * len(PRECISIONS)
            return dict(zip(PRECISIONS, values, strict=True))

        return means
