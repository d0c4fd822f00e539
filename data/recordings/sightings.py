"""A recording's tracks as they were measured: one row a sighting, at any times."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data import limits
from utils.errors import UserError

# Columns of `Sightings.values`.
XY, HEADING, VELOCITY, Z, SIZE = slice(0, 2), 2, slice(3, 5), 5, slice(6, 9)
VALUE_NAMES = ("x", "y", "heading", "velocity_x", "velocity_y", "z", "length", "width", "height")


@dataclass(frozen=True)
class Sightings:
    """In order of track, and then of time. `in_order` makes them so."""

    ids: np.ndarray  # [tracks] of str
    track: np.ndarray  # [rows], an index into ids
    time_s: np.ndarray  # [rows], from the recording's first sighting
    clock_s: np.ndarray  # [rows], by the source's own clock
    values: np.ndarray  # [rows, VALUE_NAMES] in metres, seconds and radians. All but x and y may be NaN
    type: np.ndarray | None  # [rows] of str

    @cached_property
    def frames_s(self) -> np.ndarray:
        """The distinct times, rising."""
        return np.unique(self.time_s)

    @cached_property
    def gap_s(self) -> float:
        """The usual time from a sighting to the same track's next, or 0 if no track is seen twice."""
        return usual_gap(self.time_s, self.track)


def in_order(
    ids: np.ndarray, time_s: np.ndarray, clock_s: np.ndarray, values: np.ndarray, types: np.ndarray | None
) -> Sightings:
    """From rows in any order, each with its track's id. A row may be repeated, but not contradicted."""
    distinct, track = np.unique(ids.astype(str), return_inverse=True)
    order = np.lexsort((time_s, track))
    track, time_s, values = track[order], time_s[order], values[order]

    def sighting(row: int) -> str:
        return f"track {distinct[track[row]]} at {time_s[row]:g} s from the start"

    if (out_of_range := (np.abs(values) >= limits.COORDINATE_M).any(1) | np.isnan(values[:, XY]).any(1)).any():
        raise UserError(f"{sighting(out_of_range.argmax())} has a value that is not finite, or out of range")
    is_repeat = np.append(False, (np.diff(track) == 0) & (np.diff(time_s) == 0))
    repeats = np.flatnonzero(is_repeat)
    agrees = np.isclose(values[repeats], values[repeats - 1], rtol=0, atol=0, equal_nan=True).all(1)
    if not agrees.all():
        raise UserError(
            f"{sighting(repeats[agrees.argmin()])} has two different rows. Was the clock rounded, or are these "
            "several recordings?"
        )
    kept = ~is_repeat
    types = None if types is None else types[order][kept]
    return Sightings(distinct.astype(object), track[kept], time_s[kept], clock_s[order][kept], values[kept], types)


def usual_gap(times: np.ndarray, track: np.ndarray) -> float:
    """The median of each track's own median, so that one track at a high rate does not decide it."""
    order = np.lexsort((times, track))
    gaps, owner = np.diff(times[order]), track[order]
    counts = (np.diff(owner) == 0) & (gaps > 0)
    gaps, owner = gaps[counts], owner[1:][counts]
    if not len(gaps):
        return 0.0
    _, first, count = np.unique(owner, return_index=True, return_counts=True)
    return float(np.median(gaps[np.lexsort((gaps, owner))][first + (count - 1) // 2]))
