"""A scene from a user's own data frame of tracks, and their own centrelines."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from data.map_builder import MapBuilder, plain_lane_flags, scene_lanes
from data.past import order_by_past
from data.readers.files import require_columns, require_distinct
from data.readers.tracks import TrackRows, build_tracks, estimated_velocity, heading_from, kinds_of, with_core
from data.road_map import Element, Part, RoadMap
from data.scene import Lanes, Scene, Tracks
from data.spec import DataSet, Spec, find_spec
from data.vocabulary import Kind, Role
from utils.errors import UserError, nearest

_REQUIRED = ["track_id", "timestep", "x", "y"]
_MOTION = ["heading", "velocity_x", "velocity_y"]
_SIZE = ["length", "width", "height"]
_COLUMNS = [*_REQUIRED, *_MOTION, *_SIZE, "z", "object_type"]
_LOOKALIKES = {
    "heading": ("yaw", "psi", "psi_rad", "theta", "orientation"),
    "velocity_x": ("vx", "v_x", "vel_x", "xvelocity"),
    "velocity_y": ("vy", "v_y", "vel_y", "yvelocity"),
    "object_type": ("type", "class", "category", "agent_type", "label"),
}
_LARGEST_HEADING_RAD = 4 * math.pi  # leaves room for headings that were unwrapped


def from_dataframe(
    tracks: pd.DataFrame,
    lanes: Sequence[Any] = (),
    *,
    focal: object = None,
    now: Any = None,
    data_ver: DataSet = "av1",
    scene_id: str = "scene",
) -> Scene:
    """Build a scene from one row an observation, and centrelines of [points, 2] in the direction of travel.

    The columns are `track_id`, `timestep`, `x` and `y`, in metres. `timestep` counts the data set's steps, or is a
    clock at that rate: seconds, milliseconds, microseconds, nanoseconds or datetimes. These are optional:
    `object_type`, `z`, `length`, `width`, `height`, `heading` (in radians), `velocity_x` and `velocity_y`.

    `now` is the `timestep` of the present, by default the last of all. `focal` is a track's id, by default the lowest
    of those seen then. `data_ver` is the model's data set: its name, or its `Spec`. Where that data set scores more
    than the focal agent, it scores the agents that are seen at every step.
    """
    spec = find_spec(data_ver)
    frame = _known_columns(tracks, spec)
    origin, dense = build_tracks(_rows(frame, spec, focal, now), spec.horizon)
    dense = with_core(dense, dense.core, spec.obs_len)
    missing = [name for name in _MOTION if name not in frame]
    if spec.has_motion and missing:
        dense = _with_missing_motion(dense, missing, spec.step_s)
    pieces, road_map = _lanes(lanes, origin, spec)
    scene = Scene(scene_id, spec.name, "", origin, dense, pieces, spec=spec, map=road_map)
    return replace(scene, tracks=dense.take(order_by_past(scene)))


def _known_columns(tracks: Any, spec: Spec) -> pd.DataFrame:
    """Return the columns that are read, under our names. A polars frame and an Arrow table convert themselves."""
    given = tracks.to_pandas() if hasattr(tracks, "to_pandas") else pd.DataFrame(tracks)
    names = [str(name).strip().lower().removeprefix("position_") for name in given.columns]
    require_columns(names, _REQUIRED)
    is_known = np.isin(names, _COLUMNS)
    known_names = [name for name in names if name in _COLUMNS]
    require_distinct(given.columns[is_known], known_names)
    frame = given.loc[:, is_known].set_axis(known_names, axis=1)
    frame = frame.drop(columns=[name for name in _MOTION if name in frame and frame[name].isna().all()])

    for ours, others in _LOOKALIKES.items():
        is_used = spec.has_motion if ours in _MOTION else spec.only_kind is None
        lookalikes = [name for name in names if name in others]
        if is_used and lookalikes and ours not in frame:
            warnings.warn(f"the column {lookalikes[0]} is not read. If it is {ours}, give it that name", stacklevel=2)
    return frame


def _rows(frame: pd.DataFrame, spec: Spec, focal: object, now: Any) -> TrackRows:
    if frame.empty or frame["track_id"].isna().any():
        raise UserError("the data frame is empty, or a row lacks its track_id")
    step = scene_steps(frame["timestep"], pd.factorize(frame["track_id"])[0], now, spec)
    inside = (step >= 0) & (step < spec.steps)
    frame, step = frame[inside], step[inside]

    names = np.array([str(name) for name in frame["track_id"]], str)
    ids, track = np.unique(names, return_inverse=True)
    focal_id = _lowest(names[step == spec.obs_len - 1]) if focal is None else str(focal)
    if focal_id not in names:
        raise UserError(f"no focal track {focal_id!r} near the present. {nearest(focal_id, set(names))}")
    role = np.full(len(ids), Role.UNSCORED)
    if spec.agents != "focal":
        steps = spec.steps if spec.scores_who_stays and step.max() >= spec.obs_len else spec.obs_len
        steps_seen = pd.Series(step).where(step < steps).groupby(track).nunique().to_numpy()
        role[steps_seen == steps] = Role.SCORED
    role[ids == focal_id] = Role.FOCAL

    types = None
    kind = np.full(len(track), Kind.VEHICLE if spec.only_kind is None else spec.only_kind)
    if "object_type" in frame:
        types = np.array(["unknown" if pd.isna(name) else str(name) for name in frame["object_type"]], object)
        if spec.only_kind is None:
            distinct, index = np.unique(types, return_inverse=True)
            kind = kinds_of(distinct.tolist())[index]
    z = _details(frame, ["z"])
    return TrackRows(
        ids=ids.tolist(),
        track=track,
        step=step,
        kind=kind,
        role=role[track],
        ego=names == "AV",
        values=_values(frame, spec),
        source_type=types,
        z=None if z is None else z[:, 0],
        size=_details(frame, _SIZE),
    )


def _lowest(ids: np.ndarray) -> str:
    """Return the lowest id. Numbers come first, by their value, so 9 is lower than 10."""
    values = pd.to_numeric(pd.Series(ids), errors="coerce").to_numpy(np.float64)
    return str(ids[np.lexsort((ids, values))[0]]) if len(ids) else ""


def _values(frame: pd.DataFrame, spec: Spec) -> np.ndarray:
    """Return x and y, then any heading and velocity of the data set: [rows, 2 or 5]. A missing column is 0."""
    if not spec.has_motion:
        return _numbers(frame, ["x", "y"])
    absent = {name: 0.0 for name in _MOTION if name not in frame}
    values = _numbers(frame.assign(**absent), ["x", "y", *_MOTION])
    largest = np.abs(values[:, 2]).max()
    if largest > _LARGEST_HEADING_RAD:
        warnings.warn(f"heading reaches {largest:.0f}, and is read as radians. Is it in degrees?", stacklevel=2)
    return values


def _with_missing_motion(tracks: Tracks, missing: list[str], step_s: float) -> Tracks:
    """Estimate the columns that were not given, from those that were."""
    assert tracks.velocity is not None
    is_missing = ["velocity_x" in missing, "velocity_y" in missing]
    velocity = np.where(is_missing, estimated_velocity(tracks, step_s), tracks.velocity)
    heading = heading_from(velocity) * tracks.valid if "heading" in missing else tracks.heading
    return replace(tracks, heading=heading, velocity=velocity)


def _numbers(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Return these columns in float64: [rows, names]."""
    try:
        return frame[names].astype(np.float64).to_numpy()
    except (TypeError, ValueError) as error:
        raise UserError(f"{', '.join(names)} must be numbers: {error}") from error


def _details(frame: pd.DataFrame, names: list[str]) -> np.ndarray | None:
    """Return optional columns, [rows, names], with 0 where a value is absent, or None without any of them."""
    absent = {name: 0.0 for name in names if name not in frame}
    if len(absent) == len(names):
        return None
    try:
        return np.nan_to_num(_numbers(frame.assign(**absent), names))
    except UserError as error:  # a column of this name may mean something else, and no forecast needs it
        warnings.warn(f"{error}; they are left out", stacklevel=4)
        return None


def _lanes(centrelines: Sequence[Any], origin: np.ndarray, spec: Spec) -> tuple[Lanes, RoadMap]:
    lines = [np.asarray(line, np.float64) for line in centrelines]
    if wrong := [line.shape for line in lines if line.ndim != 2 or line.shape[1] not in (2, 3)]:
        raise UserError(f"a lane has shape {wrong[0]}; give each as [points, 2]")
    flags = plain_lane_flags(len(lines), spec)
    pieces = scene_lanes([line[:, :2] - origin for line in lines], flags, [], spec)
    builder = MapBuilder()
    for number, line in enumerate(lines):
        builder.add_element(number, Element.LANE, flags=flags[number])
        builder.add_line(Part.CENTRE, line)
    return pieces, builder.build()


# --- From the frame's clock, in whatever unit, to a scene's steps ---


TICKS_PER_SECOND = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_RATE_TOLERANCE = 0.1  # how far the usual gap between observations may be from one step, as a share of it
_JITTER_STEPS = 0.3  # how far an observation may be from its step
_SPARSEST_STEPS = 5  # whole numbers that are usually further apart than this are not taken for steps
_SAME_STEPS = 1e-4  # times in seconds that are this close differ only by rounding
_WAY_OUT = "Resample the tracks to that rate, and number their steps 0, 1, 2 and so on."


def scene_steps(clock: pd.Series, track: np.ndarray, now: Any, spec: Spec) -> np.ndarray:
    """Return each row's step, [rows]. `now`, by default the latest time, becomes the last observed step."""
    is_time = clock.dtype.kind in "mM"
    times, present = _as_seconds(clock, now) if is_time else _as_numbers(clock, now)
    if not np.isfinite(times).all():
        raise UserError("a row lacks its timestep")
    gap = _usual_gap(times, track)
    if not is_time and _counts_steps(times, gap, spec):
        return times - present + spec.obs_len - 1

    unit = _unit(gap, spec, ["seconds"] if is_time else list(TICKS_PER_SECOND))
    from_now = (times - present) / (spec.step_s * TICKS_PER_SECOND[unit])  # in steps
    if np.abs(from_now).min() > (_SAME_STEPS if unit == "seconds" else 0):
        raise UserError(f"the clock in timestep counts {unit}, so now must be one of its values, and {now} is not.")
    step = np.round(from_now) + spec.obs_len - 1
    inside = (step >= 0) & (step < spec.steps)
    off_step = np.abs(from_now - np.round(from_now))[inside].max()
    if off_step > _JITTER_STEPS:
        raise UserError(
            f"the clock in timestep counts {unit}, and a row lies {off_step:.2f} of a step from those of {spec}. "
            + _WAY_OUT
        )
    return step


def _as_seconds(clock: pd.Series, now: Any) -> tuple[np.ndarray, float]:
    """Measure dates or durations from the present."""
    try:
        present = clock.max() if now is None else pd.Series([now]).astype(clock.dtype).iloc[0]
        return (clock - present).dt.total_seconds().to_numpy(np.float64), 0.0
    except (TypeError, ValueError) as error:
        raise UserError(f"the clock in timestep holds {clock.dtype}, so now must too, and is {now!r}.") from error


def _as_numbers(clock: pd.Series, now: Any) -> tuple[np.ndarray, float]:
    try:
        times = clock.astype(np.float64).to_numpy()
        return times, float(times.max() if now is None else now)
    except (TypeError, ValueError) as error:
        raise UserError(f"timestep and now must be numbers or datetimes, as from pd.to_datetime: {error}") from error


def _usual_gap(times: np.ndarray, track: np.ndarray) -> float | None:
    """Return the median time from an observation to the same track's next, or None if no track is seen twice."""
    order = np.lexsort((times, track))
    gaps = np.diff(times[order])
    same_track = np.diff(track[order]) == 0
    gaps = gaps[same_track & (gaps > 0)]
    return float(np.median(gaps)) if len(gaps) else None


def _counts_steps(times: np.ndarray, gap: float | None, spec: Spec) -> bool:
    if (times != np.floor(times)).any():
        return False
    if gap is None or gap == 1:
        return True
    fits_a_scene = np.ptp(times) < spec.steps
    if gap > _SPARSEST_STEPS and not fits_a_scene:
        return False
    warnings.warn(
        f"the clock in timestep is taken to count steps of {spec.step_s:g} s, though it usually moves by {gap:g}",
        stacklevel=2,
    )
    return True


def _unit(gap: float | None, spec: Spec, units: list[str]) -> str:
    """Return the unit in which the usual gap is a step."""
    for unit in units:
        if gap is None or abs(gap / (spec.step_s * TICKS_PER_SECOND[unit]) - 1) <= _RATE_TOLERANCE:
            return unit
    raise UserError(
        f"the clock in timestep usually moves by {gap:g}. That is not one step of {spec}, in steps or in "
        f"{', '.join(units)}. {_WAY_OUT}"
    )
