"""The check of physics. Positions, clock, velocities, headings, types and lanes must agree, or are mended or refused.

Points and vectors are complex numbers here. A move goes from a row to its track's next. A stretch is a few seconds of
moves, over which a tracker's jitter matters little.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from data.recordings.observations import HEADING, SIZE, VELOCITY, XY, Observations
from data.vocabulary import Kind, known_kind
from utils.errors import UserError, some

_WALKING_M_S, _DRIVING_M_S = 3.5, 60.0  # the highest usual speeds. The second holds for the kinds not listed below
_USUAL_M_S = {Kind.PEDESTRIAN: _WALKING_M_S, Kind.CYCLIST: 15.0, Kind.UNKNOWN: 150.0}
_STILL_M, _MOVING_M = 0.2, 2.0  # in a stretch
_ENOUGH_S = 8.0  # of stretches, for a kind's optional columns to be judged apart from the others'
_SCALE = "Give the unit of x and y, as in --columns x=x:ft y=y:ft or x=x:1/30 for pixels, or mend --clock_hz"


class Checked(NamedTuple):
    observations: Observations
    notes: list[str]  # on what was mended
    speeds: list[str]  # a line for each type


def checked(observations: Observations, untyped: Kind, lanes: np.ndarray, now_s: float = np.inf) -> Checked:
    """Check tracks whose `untyped` rows are of that kind. `lanes` is [points, 2]: a place, and its lane's direction.

    One scene gives its present as `now_s`. It is judged by its past, and everyone in it may stand still.
    """
    observations, jitter_m, notes = without_jumps(observations, now_s)
    stretches = _stretches(observations, jitter_m, now_s)
    xy = _complex(observations.values[:, XY])
    if not (np.abs(stretches["way"]) > _STILL_M).any():
        is_heap = len(observations.ids) > 1 and np.abs(xy - xy[0]).max() < _STILL_M / 4
        if is_heap or now_s == np.inf:
            raise UserError(
                f"nothing in it moves from about ({xy[0].real:g}, {xy[0].imag:g}). Name the positions with --columns: "
                "longitudes and latitudes as in longitude=x latitude=y, or kilometres as in x=x:km y=y:km"
            )
    kind, speeds = _kinds(observations, stretches, untyped, notes)
    values = observations.values  # a contradicted column is changed in place
    values[np.isnan(values[:, VELOCITY]).any(1), VELOCITY] = np.nan  # half a velocity cannot be checked
    stretches = stretches[(stretches["moves"] | stretches["said_to_move"]) & (kind[stretches["row"]] != Kind.OTHER)]
    _check_scale(stretches, jitter_m)
    kinds_noted: dict[str, list[str]] = {}
    for own in np.unique(kind):
        name, is_own = Kind(own).name.lower(), kind == own
        of_kind = stretches[is_own[stretches["row"]]]
        found = _check_motion(values, is_own, of_kind if of_kind["seconds"].sum() > _ENOUGH_S else stretches, jitter_m)
        for note in found + _check_sizes(values, is_own, own, observations.has_untyped):
            kinds_noted.setdefault(note, []).append(name)
    notes += [f"{note} ({some(names)})" for note, names in kinds_noted.items()]
    _check_starts(observations)
    if len(lanes):
        _check_lanes(xy, stretches[stretches["moves"] & (stretches["speed"] > _WALKING_M_S)], lanes)
    return Checked(replace(observations, kind=kind), notes, speeds)


def _complex(pairs: np.ndarray) -> np.ndarray:
    return pairs[:, 0] + 1j * pairs[:, 1]


def _usual(values: np.ndarray, weights: np.ndarray, share: float = 0.5) -> float:
    """Return a weighted quantile, by default the median, or NaN of nothing."""
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf")) if len(values) else np.nan


# --- Rows that no road user could have reached ---


_SLACK_M = 5.0  # for a simulator's change of lane
_NOISY_SLACK_M = 12.0  # for a tracker that sees the other end of a bus, as in Argoverse 1
_HARDEST_M_S2 = 10.0
_BRIEF_ROWS = 3  # so few rows between two jumps are a fault, and more are another road user
_MOST_JUMPS = 0.05  # of all moves


def without_jumps(observations: Observations, now_s: float) -> tuple[Observations, float, list[str]]:
    """Make holes of impossible rows, and part a track whose id passes on. Also returns the jitter, and notes."""
    count, notes = len(observations.track), []
    excess_m, jitter_m = _excess(observations)
    if jitter_m > 3 + 2 * observations.gap_s**2:
        raise UserError(f"its rows zigzag by {jitter_m:.3g} m. Do road users share an id? Else: {_SCALE}")
    x, y = np.abs(observations.values[:, XY]).T
    marks = x[(x == y) & (np.maximum(excess_m, np.roll(excess_m, -1)) > 1 + 3 * jitter_m)]  # as -1, -1 for "not seen"
    if len(marks) and not (is_mark := (x == y) & np.isin(x, marks)).all():
        observations = observations.take(~is_mark)
        excess_m = _excess(observations)[0]
    slack_m = min(_SLACK_M + 50 * jitter_m, _NOISY_SLACK_M) + 3 * jitter_m
    if (is_jump := excess_m > slack_m).any():
        if is_jump.sum() > _MOST_JUMPS * count + 4:
            raise UserError(f"its tracks jump {is_jump.sum()} times in {count} rows. Do they share ids? Else: {_SCALE}")
        piece = (is_jump | observations.begins_track).cumsum()
        is_brief = (np.bincount(piece)[piece] <= _BRIEF_ROWS) & np.isin(observations.track, observations.track[is_jump])
        observations = observations.take(~is_brief | is_brief.all())
        is_jump = _excess(observations)[0] > slack_m
    is_first = is_jump | observations.begins_track
    if is_jump.any() and now_s < np.inf:  # in one scene, an id belongs to whoever has it now
        piece = pd.Series(is_first.cumsum())
        present = piece.where(observations.time_s <= now_s).groupby(observations.track).transform("max")
        observations = observations.take((piece == present).to_numpy())
    if lost := count - len(observations.track):
        notes.append(f"{lost} rows lie where their tracks cannot have been, and count as not seen")
    if is_jump.any() and now_s == np.inf:
        owner = observations.track[is_first]
        numbers = pd.Series(owner).groupby(owner).cumcount() + 1
        ids = observations.ids[owner] + np.array([f"#{n}" if n > 1 else "" for n in numbers], object)
        notes.append(f"{is_jump.sum()} ids pass to another road user, who gets an id such as {ids[numbers > 1][0]}")
        recording, track = observations.recording[owner], is_first.cumsum() - 1
        observations = replace(observations, ids=ids, recording=recording, track=track)
    return observations, jitter_m, notes


def _excess(observations: Observations) -> tuple[np.ndarray, float]:
    """Return how far each row lies beyond its track's reach, [rows], and how far one usually is off its way."""
    span_s = np.where(np.diff(observations.track) == 0, np.diff(observations.time_s), np.nan)
    with np.errstate(invalid="ignore"):
        velocity = np.diff(_complex(observations.values[:, XY])) / span_s
    off_m = np.abs(np.diff(velocity)) / (1 / span_s[1:] + 1 / span_s[:-1])  # from the line between its neighbours
    speed = np.pad(np.abs(velocity), 1, constant_values=np.nan)
    usual = np.fmin(np.fmin(speed[:-2], speed[2:]), _USUAL_M_S[Kind.UNKNOWN])  # that of the slower move beside it
    excess_m = np.nan_to_num((speed[1:-1] - usual - _HARDEST_M_S2 * span_s) * span_s)
    return np.append(0, excess_m), float(np.nanmedian(off_m)) if np.isfinite(off_m).any() else 0.0


# --- Speeds and types ---


_STRETCH_S = 4.0
_RUNNING_S = 20.0
_CARRIED = "riderless_bicycle"  # it moves with its rider, who has a track of their own


def _stretches(observations: Observations, jitter_m: float, now_s: float) -> np.ndarray:
    """Return a record for each stretch up to `now_s`, [stretches]. The comments below explain its fields."""
    time_s, track, values = observations.time_s, observations.track, observations.values
    span_s = np.diff(time_s)  # 0 for the moves that do not count
    span_s[(np.diff(track) != 0) | (span_s > max(1, 2 * observations.gap_s)) | (time_s[1:] > now_s)] = 0
    number = (time_s - time_s[observations.begins_track][track]) // _STRETCH_S
    first = np.flatnonzero((observations.begins_track | (np.diff(number, prepend=0) != 0))[:-1])

    def total(of_moves: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.where(span_s > 0, of_moves, 0), first)

    def over_time(of_rows: np.ndarray) -> np.ndarray:
        return total((of_rows[:-1] + of_rows[1:]) * (span_s / 2))

    way, stated = total(np.diff(_complex(values[:, XY]))), over_time(_complex(values[:, VELOCITY]))
    seconds, least_m = total(span_s), max(_MOVING_M, 5 * jitter_m)
    columns = {
        "row": (first + np.append(first[1:], len(span_s) - 1)) // 2,  # its middle
        "seconds": seconds,
        "way": way,
        "speed": np.abs(way) / seconds.clip(1e-9),
        "moves": np.abs(way) > least_m,
        "stated": stated,  # its way by its velocities, or NaN
        "said_to_move": np.abs(stated) > least_m,
        "radians": over_time(np.exp(1j * values[:, HEADING])),  # its direction, if its headings are in this unit
        "degrees": over_time(np.exp(1j * np.radians(values[:, HEADING]))),
    }
    dtype = [(name, column.dtype) for name, column in columns.items()]
    return np.rec.fromarrays(list(columns.values()), dtype).view(np.ndarray)[seconds > 0]


def _named_kinds(name: str, moves: bool) -> list[Kind]:
    """Return the kinds that a type's words name. At rest only the last word counts, so a bus stop is no bus."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)[0 if moves else -1 :]
    return [kind for kind in map(known_kind, words if known_kind(name) is None else [name]) if kind is not None]


def _kinds(seen: Observations, stretches: np.ndarray, untyped: Kind, notes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return each row's `Kind`, and a line on each type. Refuse a type that is too fast, and note the strange ones."""
    kind, lines, codes = np.zeros(len(seen.track), np.uint8), [], seen.type.codes
    for code in np.unique(codes):
        name, rows = seen.type.categories[code], np.flatnonzero(codes == code)
        own = stretches[codes[stretches["row"]] == code]
        moving = own[own["moves"]]
        slow, usual, fast = (_usual(moving["speed"], moving["seconds"], share) for share in (0.4, 0.5, 0.9))
        kinds = _named_kinds(name, len(moving) > 0) if name else [untyped]
        if not kinds:
            kinds = [Kind.OTHER if not len(moving) else Kind.VEHICLE if fast > _WALKING_M_S else Kind.PEDESTRIAN]
            notes.append(f"the type {name!r} counts as {kinds[0].name.lower()}, by how it moves. See --types")
        may_run = [Kind.CYCLIST] * bool(moving["seconds"].sum() < _RUNNING_S)  # a pedestrian then has that limit
        if slow > max(_USUAL_M_S.get(one, _DRIVING_M_S) for one in kinds + may_run):
            what = f"of the type {name!r}" if name else f"without a type, so {untyped.name.lower()}s,"
            way_out = f"{_SCALE}; or give --types '{name or '*'}=unknown'"
            raise UserError(f"its tracks {what} usually move at {usual:,.3g} m/s. {way_out}")
        kind[rows] = kinds[0]
        if kinds[0] == Kind.OTHER and name != _CARRIED:  # what moves is no static object, from the time that it does
            xy = pd.DataFrame(seen.values[rows, XY])
            away_m = pd.Series(np.hypot(*(xy - xy.groupby(seen.track[rows]).transform("first")).to_numpy().T))
            has_moved = (away_m > _SLACK_M).groupby(seen.track[rows]).cummax()
            kind[rows[has_moved | (2 * len(moving) > len(own))]] = Kind.UNKNOWN
        pace = "at rest" if not len(moving) else f"usually at {usual:.1f} m/s"
        tracks = len(pd.unique(seen.track[rows]))
        lines.append(f"{name or 'no type'} ({Kind(kind[rows].min()).name.lower()}): {tracks} tracks, {pace}")
    return kind, lines


# --- The optional columns, and the lanes ---


_SPEED_SHARE, _SPEED_M_S = 0.1, 0.4  # by both of which a measured speed may differ from that of the positions
_SPEED_UNITS = (0.0, 2.237, 3.6)  # ratios for which the velocities are to blame: zeros, mph and km/h
_ASKEW_RAD = np.radians(20)
_SIZES_M = {Kind.VEHICLE: ((1.5, 40), (0.9, 4)), Kind.PEDESTRIAN: ((0.1, 3), (0.1, 3))}  # of lengths and widths
_NEAR_THE_MAP_M, _NEAR_A_LANE_M, _ON_A_LANE_M = 200.0, 5.0, 1.5
_ENOUGH_STRETCHES = 10  # to judge the lanes by


def _speeds_off(stretches: np.ndarray, jitter_m: float) -> tuple[float, float]:
    """Return the share of the way on which the stated speeds are off to one side, and their usual ratio to the true."""
    known = stretches[np.isfinite(stretches["stated"])]
    stated, way = np.abs(known["stated"]), np.abs(known["way"])
    margin = _SPEED_SHARE * way + _SPEED_M_S * known["seconds"] + 2 * jitter_m
    weight = (stated + way) / (stated + way).sum()
    share = max(weight[stated > way + margin].sum(), weight[stated < way - margin].sum())
    return share, _usual(stated / way.clip(1e-6), weight)


def _check_scale(stretches: np.ndarray, jitter_m: float) -> None:
    """Refuse velocities that tell of another scale or another clock, since the positions may be what is wrong."""
    share, ratio = _speeds_off(stretches, jitter_m)
    if share > 0.75 and stretches["seconds"].sum() > 1 and not np.isclose(ratio, _SPEED_UNITS, 0.03, 0.02).any():
        raise UserError(
            f"its velocities are {ratio:.3g} times what its positions and its clock give. {_SCALE}. If those are "
            "right, leave the velocities out with --columns velocity_x= velocity_y="
        )


def _check_motion(values: np.ndarray, is_own: np.ndarray, stretches: np.ndarray, jitter_m: float) -> list[str]:
    """Drop the velocities and headings of one kind of road user, if they contradict its positions."""
    notes, moving = [], stretches[stretches["moves"]]

    def askew(name: str) -> float:
        known = moving[np.isfinite(moving[name])]
        angle = np.abs(np.angle(known[name] / known["way"])) - jitter_m / np.abs(known["way"])
        return _usual(angle.clip(0), np.abs(known["way"]))

    share, ratio = _speeds_off(stretches, jitter_m)
    if share > 0.5 or askew("stated") > _ASKEW_RAD:
        values[is_own, VELOCITY] = np.nan
        fault = f"are {ratio:.1f} times the tracks' own" if share > 0.5 else "point off the tracks' way"
        notes.append(f"velocities {fault}, so they are not used")
    in_radians, in_degrees = askew("radians"), askew("degrees")
    is_large = (np.abs(values[is_own, HEADING]) > 4 * np.pi).any()  # less may be radians that were unwrapped
    if (is_large and not in_radians < in_degrees) or in_radians > 2 * in_degrees + _ASKEW_RAD / 4:
        in_radians, values[is_own, HEADING] = in_degrees, np.radians(values[is_own, HEADING])
        notes += [] if in_degrees > _ASKEW_RAD else ["headings are taken to be in degrees"]
    if in_radians > _ASKEW_RAD:
        values[is_own, HEADING] = np.nan
        notes.append("headings point off the tracks' way, so they are not used")
    return notes


def _check_sizes(values: np.ndarray, is_own: np.ndarray, kind: Kind, is_assumed: bool) -> list[str]:
    """Drop impossible sizes. Refuse those of a true shape at another scale, since the positions may share it."""
    if kind not in _SIZES_M:
        return []
    length, width = (pd.Series(size[size > 0]).median() for size in values[is_own, SIZE.start : SIZE.start + 2].T)
    least, most = np.transpose(_SIZES_M[kind])
    too_large, too_small = [length, width] > most, ([length, width] < least) & (not is_assumed)
    said = f"a {Kind(kind).name.lower()} is usually {length:.3g} long and {width:.3g} wide"
    if too_small.all() or (too_large[1] and length > 1.5 * width):
        raise UserError(f"{said}. {_SCALE}. Give the sizes' unit too, or leave them out with --columns length= width=")
    if not (too_large | too_small).any():
        return []
    values[is_own, SIZE] = np.nan
    return [f"{said}, so the sizes are not used"]


def _check_starts(observations: Observations) -> None:
    """Refuse many tracks that all start at one time, and on top of each other."""
    first = np.flatnonzero(observations.begins_track)
    if len(first) >= 10 and np.ptp(observations.time_s[first]) == 0 and len(set(observations.recording)) == 1:
        starts = observations.values[first, XY]
        if np.median(KDTree(starts).query(starts, 2)[0][:, 1]) < _STILL_M:
            raise UserError("its tracks all start at one time and place. Name a clock that they share: --columns time=")


def _check_lanes(xy: np.ndarray, driving: np.ndarray, lanes: np.ndarray) -> None:
    """Refuse lanes that lie far from the tracks, or that the traffic misses, or drives against."""
    points, places = (np.stack([one.real, one.imag], 1) for one in (lanes[:, 0], xy))
    low, high = points.min(0), points.max(0)
    if (apart_m := np.maximum(low - places.max(0), places.min(0) - high).max()) > _NEAR_THE_MAP_M:
        raise UserError(f"its tracks lie {apart_m:,.0f} m from the lanes. Give both in one frame and one unit")
    if len(driving) < _ENOUGH_STRETCHES:
        return
    places = places[driving["row"]]
    distance_m, nearest = KDTree(points).query(places)
    turn = driving["way"] * lanes[nearest, 1].conj()
    follows = (distance_m < _NEAR_A_LANE_M) & (np.abs(turn.real) > 2 * np.abs(turn.imag))  # in either direction
    is_within = ((low < places) & (places < high)).all(1)  # a map may cover only a part of the traffic
    if follows.sum() <= 0.05 * is_within.sum():
        raise UserError("its traffic keeps off the lanes. Is an axis mirrored, as --columns y=y:-m would mend?")
    along = turn.real[follows & (distance_m < _ON_A_LANE_M)]
    if len(along) >= _ENOUGH_STRETCHES and np.mean(along < 0) > 0.8:
        raise UserError("its traffic drives against the lanes. Give their points in the direction of travel")
