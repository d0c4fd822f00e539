"""A user's table of tracks as sightings."""

import math
from dataclasses import replace

import numpy as np

from data.recordings.cells import LENGTH_UNITS, numbers, texts
from data.recordings.clock import CLOCK, clock_from_dates, clock_from_numbers, holds_dates
from data.recordings.plausible import doubts, heading_is_in_degrees, refuse_degrees
from data.recordings.sightings import HEADING, VALUE_NAMES, XY, Sightings, in_order
from data.recordings.table import Column, Meaning, Table
from utils.errors import UserError, some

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


def read_sightings(table: Table, clock_hz: float | None, step_s: float | None) -> tuple[Sightings, list[str]]:
    """And notes on how the table was read."""
    columns = _columns(table)
    notes = table.unread(columns)
    ids = texts(columns["track_id"])
    _require(table, ids != "", columns["track_id"])

    # One call reads all the numbers, since they share their decimal mark.
    time = columns["time"]
    numeric = {name: columns[name] for name in VALUE_NAMES if name in columns}
    found = numbers(table, numeric if holds_dates(time) else numeric | {"time": time._replace(unit=None)})
    if "time" in found:
        _require(table, np.isfinite(found["time"]), time)
        track = np.unique(ids.astype(str), return_inverse=True)[1]
        clock = clock_from_numbers(time, found["time"], track, clock_hz, step_s)
    else:
        clock = clock_from_dates(table, time)
    values = np.column_stack([found.get(name, np.full(len(ids), np.nan)) for name in VALUE_NAMES])

    is_seen = ~np.isnan(values[:, XY]).all(1)
    for name in ("x", "y"):
        _require(table, ~is_seen | np.isfinite(found[name]), columns[name])
    if not is_seen.any():
        raise UserError("no row has a position")
    if not is_seen.all():
        first = table.place(table.frame.index[is_seen.argmin()])
        notes.append(f"{np.count_nonzero(~is_seen)} rows have no position, and count as not seen. The first is {first}")
    refuse_degrees(values[is_seen, XY], "its positions")

    types = texts(columns["type"])[is_seen] if "type" in columns else None
    time_s = clock.time_s[is_seen] - clock.time_s[is_seen].min()
    sightings = in_order(ids[is_seen], time_s, clock.clock_s[is_seen], values[is_seen], types)
    if "heading" in columns and columns["heading"].unit is None and heading_is_in_degrees(sightings):
        notes.append(f"{columns['heading'].name} is taken to be in degrees. If it is not, name it heading_rad")
        values = sightings.values.copy()
        values[:, HEADING] = np.radians(values[:, HEADING])
        sightings = replace(sightings, values=values)
    return sightings, notes + clock.notes + doubts(sightings)


def _columns(table: Table) -> dict[str, Column]:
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


def _require(table: Table, is_sound: np.ndarray, column: Column) -> None:
    """is_sound: [rows]."""
    if not is_sound.all():
        row = table.frame.index[is_sound.argmin()]
        raise UserError(f"{table.place(row)}: {column.name} is empty, or not finite. Is the file truncated?")
