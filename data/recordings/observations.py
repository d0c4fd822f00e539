"""A recording's tracks as they were measured, with one row an observation, and how they are read from a table."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from data import limits
from data.readers.tables import LENGTH_UNITS, Meaning, Table, TableColumn, cell_numbers, is_text, require_cells, texts
from data.vocabulary import Kind, known_kind
from utils.errors import UserError, some

# Columns of `Observations.values`.
XY, HEADING, VELOCITY, Z, SIZE = slice(0, 2), 2, slice(3, 5), 5, slice(6, 9)
VALUE_NAMES = ("x", "y", "heading", "velocity_x", "velocity_y", "z", "length", "width", "height")


@dataclass(frozen=True)
class Observations:
    """A recording's rows, in order of track and then of time. `in_order` makes them."""

    ids: np.ndarray  # [tracks] of str
    track: np.ndarray  # [rows], an index into ids
    time_s: np.ndarray  # [rows], from the recording's first observation
    clock_s: np.ndarray  # [rows], by the source's own clock
    values: np.ndarray  # [rows, VALUE_NAMES] in metres, seconds and radians. All but x and y may be NaN
    type: np.ndarray | None  # [rows] of str

    @cached_property
    def frames_s(self) -> np.ndarray:
        """The distinct times, rising."""
        return np.unique(self.time_s)

    @cached_property
    def gap_s(self) -> float:
        """The usual time from an observation to the same track's next, or 0 if no track is seen twice."""
        return usual_gap(self.time_s, self.track)


def in_order(
    ids: np.ndarray, time_s: np.ndarray, clock_s: np.ndarray, values: np.ndarray, types: np.ndarray | None
) -> Observations:
    """Sort rows, each with its track's id, into `Observations`. A row may be repeated, but not contradicted."""
    distinct, track = np.unique(ids.astype(str), return_inverse=True)
    order = np.lexsort((time_s, track))
    track, time_s, values = track[order], time_s[order], values[order]

    def observation(row: int) -> str:
        return f"track {distinct[track[row]]} at {time_s[row]:g} s from the start"

    if (out_of_range := (np.abs(values) >= limits.COORDINATE_M).any(1) | np.isnan(values[:, XY]).any(1)).any():
        raise UserError(f"{observation(out_of_range.argmax())} has a value that is not finite, or out of range")
    is_repeat = np.append(False, (np.diff(track) == 0) & (np.diff(time_s) == 0))
    repeats = np.flatnonzero(is_repeat)
    agrees = np.isclose(values[repeats], values[repeats - 1], rtol=0, atol=0, equal_nan=True).all(1)
    if not agrees.all():
        raise UserError(
            f"{observation(repeats[agrees.argmin()])} has two different rows. Was the clock rounded, or are these "
            "several recordings?"
        )
    kept = ~is_repeat
    types = None if types is None else types[order][kept]
    return Observations(distinct.astype(object), track[kept], time_s[kept], clock_s[order][kept], values[kept], types)


def usual_gap(times: np.ndarray, track: np.ndarray) -> float:
    """Return the median of each track's own median gap, so that one track at a high rate does not decide it."""
    order = np.lexsort((times, track))
    gaps, owner = np.diff(times[order]), track[order]
    counts = (np.diff(owner) == 0) & (gaps > 0)
    gaps, owner = gaps[counts], owner[1:][counts]
    if not len(gaps):
        return 0.0
    _, first, count = np.unique(owner, return_index=True, return_counts=True)
    return float(np.median(gaps[np.lexsort((gaps, owner))][first + (count - 1) // 2]))


# --- A table's clock, in any unit, as seconds ---


_UNITS_S = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_SHORT_NAMES = {
    "seconds": "s sec secs",
    "milliseconds": "ms msec millis",
    "microseconds": "us usec micros",
    "nanoseconds": "ns nsec nanos",
}
_STEPS = ("timestep", "step")
_FRAMES = ("frame", "frame_id", "frame_index", "frame_number", "frame_no", "tick")
CLOCK = Meaning(
    f"timestamp time t stamp datetime global_time > {' '.join(_STEPS)} > {' '.join(_FRAMES)}",
    {name: size for unit, size in _UNITS_S.items() for name in (unit, *_SHORT_NAMES[unit].split())} | {"min": 60.0},
)
_USUAL_GAPS_S = (0.0025, 2.0)  # less than a thousandfold, so that only one unit can fit
_SPARSEST_STEPS = 20  # whole steps that are usually further apart are taken for a clock
_WAY_OUT = "Put its unit in its name, as in time_ms, or say how much it counts in a second with --clock_hz"


class Clock(NamedTuple):
    time_s: np.ndarray  # [rows], from the earliest
    clock_s: np.ndarray  # [rows], from the clock's own zero
    notes: list[str]


def holds_dates(column: TableColumn) -> bool:
    """Whether a column holds dates, times of day or durations."""
    return column.cells.dtype.kind in "mM" or (is_text(column) and any(":" in text for text in texts(column)[:100]))


def clock_from_dates(table: Table, column: TableColumn) -> Clock:
    times = column.cells
    if is_text(column):
        text = pd.Series(texts(column), times.index, str).str.replace(",", ".")
        if text.str.match(r"\d+:").any():
            times = pd.to_timedelta(text.str.replace(r"^(\d+:\d+\.\d+)$", r"0:\1", regex=True), errors="coerce")
        else:
            times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():
        row = times.isna().idxmax()
        raise UserError(f"{table.place(row)}: {column.name} is {column.cells[row]!r}, not as in 2024-05-31 14:02:07.25")
    first = times.min()
    time_s = ((times - first) / pd.Timedelta(seconds=1)).to_numpy(np.float64)
    return Clock(time_s, time_s + (first.total_seconds() if times.dtype.kind == "m" else first.timestamp()), [])


def clock_from_numbers(
    column: TableColumn, ticks: np.ndarray, track: np.ndarray, clock_hz: float | None, step_s: float | None
) -> Clock:
    """Convert `ticks`, as the table has them, to seconds. `step_s` is the model's step, if it is known."""
    tick_s, notes = column.unit, []
    if clock_hz is not None:
        if tick_s is not None and not np.isclose(tick_s * clock_hz, 1):
            raise UserError(f"{column.name} counts {1 / tick_s:g} a second, and --clock_hz says {clock_hz:g}")
        tick_s = 1 / clock_hz
    if tick_s is None:
        unit, tick_s = _likely_unit(column, ticks, usual_gap(ticks, track), step_s)
        notes.append(f"{column.name} is taken to count {unit}. If it does not, give --clock_hz")
    return Clock((ticks - ticks.min()) * tick_s, ticks * tick_s, notes)


def _likely_unit(column: TableColumn, ticks: np.ndarray, gap: float, step_s: float | None) -> tuple[str, float]:
    """Return the name and the seconds of the unit in which `gap`, the clock's usual move, is a likely one."""
    is_whole = bool((ticks == np.floor(ticks)).all())
    if is_whole and column.alias in _STEPS and gap == 1 and step_s is not None:
        return f"the data set's steps of {step_s:g} s", step_s
    if is_whole and (column.alias in _FRAMES or (column.alias in _STEPS and gap <= _SPARSEST_STEPS)):
        raise UserError(f"{column.name} counts frames. Say how many there are in a second with --clock_hz")
    if is_whole and gap in (1, 2):
        raise UserError(f"{column.name} usually moves by {gap:g}, which may be seconds or frames. {_WAY_OUT}")
    least_s, most_s = _USUAL_GAPS_S
    for unit, unit_s in _UNITS_S.items():
        if least_s <= gap * unit_s <= most_s:
            return unit, unit_s
    raise UserError(f"{column.name} usually moves by {gap:g}, which is no usual rate in any unit. {_WAY_OUT}")


# --- A user's table of tracks ---


_SPEED_UNITS = {"ms": 1.0, "mps": 1.0, "kmh": 1 / 3.6, "kph": 1 / 3.6, "mph": 0.44704, "fts": 0.3048}
_ANGLE_UNITS = {"rad": 1.0, "radians": 1.0, "deg": math.pi / 180, "degrees": math.pi / 180}


def position(axis: str, others: str = "") -> Meaning:
    before = [f"{word}_{axis}" for word in ("position", "pos", "center", "centre")]
    after = [f"{axis}_{word}" for word in ("position", "pos", "center", "centre")]
    return Meaning(" ".join([axis, *before, *after, ">", others]), LENGTH_UNITS)


def _velocity(axis: str) -> Meaning:
    return Meaning(f"velocity_{axis} v{axis} vel_{axis} {axis}_velocity {axis}_vel", _SPEED_UNITS)


MEANINGS = {
    "track_id": Meaning("track_id track_uuid > object_id agent_id vehicle_id actor_id pedestrian_id track > id uuid"),
    "time": CLOCK,
    "x": position("x", "easting east utm_x"),
    "y": position("y", "northing north utm_y"),
    "heading": Meaning("heading > yaw psi theta orientation", _ANGLE_UNITS),
    "velocity_x": _velocity("x"),
    "velocity_y": _velocity("y"),
    "z": position("z"),
    "length": Meaning("length", LENGTH_UNITS),
    "width": Meaning("width", LENGTH_UNITS),
    "height": Meaning("height", LENGTH_UNITS),
    "type": Meaning("object_type agent_type > type class category kind > label"),
    "recording": Meaning("recording_id > scenario_id scene_id case_id log_id"),
    "longitude": Meaning("longitude lon lng", _ANGLE_UNITS),
}


def read_observations(table: Table, clock_hz: float | None, step_s: float | None) -> tuple[Observations, list[str]]:
    """Read a table of tracks. Also returns notes on how it was read."""
    columns = _columns(table)
    notes = table.unread(columns)
    ids = texts(columns["track_id"])
    require_cells(table, ids != "", columns["track_id"])

    # One call reads all the numbers, since they share their decimal mark.
    time = columns["time"]
    numeric = {name: columns[name] for name in VALUE_NAMES if name in columns}
    found = cell_numbers(table, numeric if holds_dates(time) else numeric | {"time": time._replace(unit=None)})
    if "time" in found:
        require_cells(table, np.isfinite(found["time"]), time)
        track = np.unique(ids.astype(str), return_inverse=True)[1]
        clock = clock_from_numbers(time, found["time"], track, clock_hz, step_s)
    else:
        clock = clock_from_dates(table, time)
    values = np.column_stack([found.get(name, np.full(len(ids), np.nan)) for name in VALUE_NAMES])

    is_seen = ~np.isnan(values[:, XY]).all(1)
    for name in ("x", "y"):
        require_cells(table, ~is_seen | np.isfinite(found[name]), columns[name])
    if not is_seen.any():
        raise UserError("no row has a position")
    if not is_seen.all():
        first = table.place(table.frame.index[is_seen.argmin()])
        notes.append(f"{np.count_nonzero(~is_seen)} rows have no position, and count as not seen. The first is {first}")
    refuse_degrees(values[is_seen, XY], "its positions")

    types = texts(columns["type"])[is_seen] if "type" in columns else None
    time_s = clock.time_s[is_seen] - clock.time_s[is_seen].min()
    observations = in_order(ids[is_seen], time_s, clock.clock_s[is_seen], values[is_seen], types)
    if "heading" in columns and columns["heading"].unit is None and heading_is_in_degrees(observations):
        notes.append(f"{columns['heading'].name} is taken to be in degrees. If it is not, name it heading_rad")
        values = observations.values.copy()
        values[:, HEADING] = np.radians(values[:, HEADING])
        observations = replace(observations, values=values)
    return observations, notes + clock.notes + doubts(observations)


def _columns(table: Table) -> dict[str, TableColumn]:
    columns = table.columns(MEANINGS, required=())
    if columns.pop("longitude", None) is not None and "x" not in columns:
        raise UserError("it has longitudes, and no x. Project the positions to metres first, for instance to UTM")
    table.columns(MEANINGS, required=("track_id", "time", "x", "y"))
    if table.frame.empty:
        raise UserError("it has no rows")
    if "recording" in columns and len(names := dict.fromkeys(texts(columns["recording"]))) > 1:
        name = columns["recording"].name
        raise UserError(f"its column {name} names {len(names)} recordings: {some(names, 3)}. Give each its own file")
    return columns


# --- Signs that a table's numbers are not in the units or the frame that they seem to be in ---


_DEGREES_WIDE = 0.2  # about 20 km. In metres it would be no room for traffic
_MOVING_M_S = 1.0
_TOP_SPEED_M_S = 70.0
_LARGEST_HEADING_RAD = 4 * np.pi  # which leaves room for headings that were unwrapped
_ASKEW_RAD = np.radians(30)
_NEAR_THE_MAP_M = 200.0


def refuse_degrees(xy: np.ndarray, what: str) -> None:
    """Refuse points, [points, 2], that look like longitudes and latitudes."""
    is_on_earth = np.abs(xy).max() <= 180 and np.abs(xy).max() > 1
    if is_on_earth and 0 < np.ptp(xy, axis=0).max() < _DEGREES_WIDE:
        raise UserError(f"{what} seem to be longitudes and latitudes. Project them to metres, for instance to UTM")


def refuse_other_frame(observations: Observations, lanes_xy: np.ndarray) -> None:
    """Refuse tracks that lie far from the lanes' points, [points, 2]."""
    tracks_xy = observations.values[:, XY]
    apart_m = np.maximum(lanes_xy.min(0) - tracks_xy.max(0), tracks_xy.min(0) - lanes_xy.max(0)).max()
    if apart_m > _NEAR_THE_MAP_M:
        raise UserError(f"its tracks lie {apart_m:,.0f} m from the lanes. Give both in the same frame, in metres")


def heading_is_in_degrees(observations: Observations) -> bool:
    """Whether the heading is too large for radians, or follows the tracks only if it is read as degrees."""
    heading = observations.values[:, HEADING]
    if _askew_rad(observations, heading) < _ASKEW_RAD:
        return False
    largest = np.abs(np.nan_to_num(heading)).max()
    return largest > _LARGEST_HEADING_RAD or (
        largest > np.pi and _askew_rad(observations, np.radians(heading)) < _ASKEW_RAD
    )


def doubts(observations: Observations) -> list[str]:
    """Return notes on what may be right, but seldom is."""
    notes = []
    speeds = np.abs(_moves(observations)[1])
    if len(speeds) and (usual := np.median(speeds)) > _TOP_SPEED_M_S:
        notes.append(
            f"its tracks usually move at {usual:,.0f} m/s. Are x and y in metres, and is the clock read right?"
        )
    if (askew := _askew_rad(observations, observations.values[:, HEADING])) > _ASKEW_RAD:
        notes.append(
            f"its headings usually point {np.degrees(askew):.0f} degrees from the way that the tracks move. They must "
            "turn anticlockwise from the x axis"
        )
    if len(seen_once := observations.ids[np.bincount(observations.track) == 1]):
        notes.append(f"the tracks {some(map(repr, seen_once))} have one row each. Is an id misspelt, or a row a total?")
    return notes + unknown_types(observations)


def unknown_types(observations: Observations) -> list[str]:
    """Return a note on the types that we have not met, if there are any."""
    names = set() if observations.type is None else set(observations.type.tolist())
    if strange := sorted(name for name in names if known_kind(name) is None):
        kinds = ", ".join(kind.name.lower() for kind in Kind)
        return [f"the types {some(map(repr, strange))} count as static objects. Rename them to one of: {kinds}"]
    return []


def _moves(observations: Observations) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows from which a track moves on, and its velocity there as a complex number."""
    rows = np.flatnonzero(np.diff(observations.track) == 0)
    xy = observations.values[:, XY] @ np.array([1, 1j])
    velocity = (xy[rows + 1] - xy[rows]) / (observations.time_s[rows + 1] - observations.time_s[rows])
    is_moving = np.abs(velocity) > _MOVING_M_S
    return rows[is_moving], velocity[is_moving]


def _askew_rad(observations: Observations, heading: np.ndarray) -> float:
    """Return the median angle between these headings, [rows], and the way of the tracks that move, or NaN."""
    rows, velocity = _moves(observations)
    angles = np.abs(np.angle(velocity * np.exp(-1j * heading[rows])))
    angles = angles[np.isfinite(angles)]
    return float(np.median(angles)) if len(angles) else np.nan
