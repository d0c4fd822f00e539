"""A table's clock, in any unit, as seconds."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from data.recordings.cells import is_text, texts
from data.recordings.sightings import usual_gap
from data.recordings.table import Column, Meaning, Table
from utils.errors import UserError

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


def holds_dates(column: Column) -> bool:
    """Or times of day, or durations."""
    return column.cells.dtype.kind in "mM" or (is_text(column) and any(":" in text for text in texts(column)[:100]))


def clock_from_dates(table: Table, column: Column) -> Clock:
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
    column: Column, ticks: np.ndarray, track: np.ndarray, clock_hz: float | None, step_s: float | None
) -> Clock:
    """`ticks` are as the table has them. `step_s` is the length of the model's step, where that is known."""
    tick_s, notes = column.unit, []
    if clock_hz is not None:
        if tick_s is not None and not np.isclose(tick_s * clock_hz, 1):
            raise UserError(f"{column.name} counts {1 / tick_s:g} a second, and --clock_hz says {clock_hz:g}")
        tick_s = 1 / clock_hz
    if tick_s is None:
        unit, tick_s = _likely_unit(column, ticks, usual_gap(ticks, track), step_s)
        notes.append(f"{column.name} is taken to count {unit}. If it does not, give --clock_hz")
    return Clock((ticks - ticks.min()) * tick_s, ticks * tick_s, notes)


def _likely_unit(column: Column, ticks: np.ndarray, gap: float, step_s: float | None) -> tuple[str, float]:
    """Its name and its seconds. `gap` is how far the clock usually moves from a sighting to the next."""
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
