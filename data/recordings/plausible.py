"""Signs that a table's numbers are not in the units or the frame that they seem to be in."""

import numpy as np

from data.recordings.sightings import HEADING, XY, Sightings
from data.vocabulary import Kind, known_kind
from utils.errors import UserError, some

_DEGREES_WIDE = 0.2  # about 20 km. In metres it would be no room for traffic
_MOVING_M_S = 1.0
_TOP_SPEED_M_S = 70.0
_LARGEST_HEADING_RAD = 4 * np.pi  # which leaves room for headings that were unwrapped
_ASKEW_RAD = np.radians(30)
_NEAR_THE_MAP_M = 200.0


def refuse_degrees(xy: np.ndarray, what: str) -> None:
    """xy: [points, 2]."""
    is_on_earth = np.abs(xy).max() <= 180 and np.abs(xy).max() > 1
    if is_on_earth and 0 < np.ptp(xy, axis=0).max() < _DEGREES_WIDE:
        raise UserError(f"{what} seem to be longitudes and latitudes. Project them to metres, for instance to UTM")


def refuse_other_frame(sightings: Sightings, lanes_xy: np.ndarray) -> None:
    """lanes_xy: [points, 2]."""
    tracks_xy = sightings.values[:, XY]
    apart_m = np.maximum(lanes_xy.min(0) - tracks_xy.max(0), tracks_xy.min(0) - lanes_xy.max(0)).max()
    if apart_m > _NEAR_THE_MAP_M:
        raise UserError(f"its tracks lie {apart_m:,.0f} m from the lanes. Give both in the same frame, in metres")


def heading_is_in_degrees(sightings: Sightings) -> bool:
    """Whether it is too large for radians, or follows the tracks only if it is read as degrees."""
    heading = sightings.values[:, HEADING]
    if _askew_rad(sightings, heading) < _ASKEW_RAD:
        return False
    largest = np.abs(np.nan_to_num(heading)).max()
    return largest > _LARGEST_HEADING_RAD or (
        largest > np.pi and _askew_rad(sightings, np.radians(heading)) < _ASKEW_RAD
    )


def doubts(sightings: Sightings) -> list[str]:
    """Notes on what may be right, but seldom is."""
    notes = []
    speeds = np.abs(_moves(sightings)[1])
    if len(speeds) and (usual := np.median(speeds)) > _TOP_SPEED_M_S:
        notes.append(
            f"its tracks usually move at {usual:,.0f} m/s. Are x and y in metres, and is the clock read right?"
        )
    if (askew := _askew_rad(sightings, sightings.values[:, HEADING])) > _ASKEW_RAD:
        notes.append(
            f"its headings usually point {np.degrees(askew):.0f} degrees from the way that the tracks move. They must "
            "turn anticlockwise from the x axis"
        )
    if len(seen_once := sightings.ids[np.bincount(sightings.track) == 1]):
        notes.append(f"the tracks {some(map(repr, seen_once))} have one row each. Is an id misspelt, or a row a total?")
    return notes + unknown_types(sightings)


def unknown_types(sightings: Sightings) -> list[str]:
    """A note on them, if there are any."""
    names = set() if sightings.type is None else set(sightings.type.tolist())
    if strange := sorted(name for name in names if known_kind(name) is None):
        kinds = ", ".join(kind.name.lower() for kind in Kind)
        return [f"the types {some(map(repr, strange))} count as static objects. Rename them to one of: {kinds}"]
    return []


def _moves(sightings: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """The rows from which a track moves on, and its velocity there as a complex number."""
    rows = np.flatnonzero(np.diff(sightings.track) == 0)
    xy = sightings.values[:, XY] @ np.array([1, 1j])
    velocity = (xy[rows + 1] - xy[rows]) / (sightings.time_s[rows + 1] - sightings.time_s[rows])
    is_moving = np.abs(velocity) > _MOVING_M_S
    return rows[is_moving], velocity[is_moving]


def _askew_rad(sightings: Sightings, heading: np.ndarray) -> float:
    """The median angle between these headings, [rows], and the way of the tracks that move. NaN if there is none."""
    rows, velocity = _moves(sightings)
    angles = np.abs(np.angle(velocity * np.exp(-1j * heading[rows])))
    angles = angles[np.isfinite(angles)]
    return float(np.median(angles)) if len(angles) else np.nan
