"""Scenes from objects in memory: the official API's, or the user's own."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from data.lanes import plain_lane_flags, scene_lanes
from data.map_builder import MapBuilder
from data.readers import av2
from data.readers.av2_map import Archive, Area, Crossing, Point, Segment
from data.readers.reading import require_columns
from data.road_map import Element, Part, RoadMap
from data.scene import Lanes, Scene
from data.spec import DataSet, Spec, find_spec
from data.tracks import Rows, build_tracks, with_core, with_estimated_motion
from data.vocabulary import Kind, Role
from utils.errors import UserError, nearest

_MOTION = ["heading", "velocity_x", "velocity_y"]
_SIZE = ["length", "width", "height"]


def from_av2(scenario: Any, static_map: Any = None) -> Scene:
    """From an `ArgoverseScenario` and its `ArgoverseStaticMap`."""
    rows = [
        {"track_id": track.track_id, "object_type": track.object_type.value, "object_category": track.category.value}
        | {"timestep": state.timestep, "focal_track_id": scenario.focal_track_id}
        | dict(zip(av2.VALUES, (*state.position, state.heading, *state.velocity), strict=True))
        for track in scenario.tracks
        for state in track.object_states
    ]
    if not rows:
        raise UserError(f"scenario {scenario.scenario_id} has no tracks")
    origin, tracks = build_tracks(av2.rows_of(pa.Table.from_pylist(rows)), av2.HORIZON)
    archive = Archive({}) if static_map is None else _archive(static_map)
    scene = av2.assemble(scenario.scenario_id, scenario.city_name, origin, tracks, archive)
    return replace(scene, timestamps_s=np.asarray(scenario.timestamps_ns, np.float64) / 1e9)


def _archive(static_map: Any) -> Archive:
    def line(points: Any) -> list[Point]:
        return [Point(point.x, point.y, point.z) for point in points]

    segments = {
        str(key): Segment(
            *(line(lane.left_lane_boundary.waypoints), line(lane.right_lane_boundary.waypoints), lane.id),
            *(lane.is_intersection, lane.lane_type.value, lane.left_mark_type.value, lane.right_mark_type.value),
            *(lane.left_neighbor_id, lane.right_neighbor_id, lane.predecessors, lane.successors),
        )
        for key, lane in static_map.vector_lane_segments.items()
    }
    areas, crossings = static_map.vector_drivable_areas, static_map.vector_pedestrian_crossings
    return Archive(
        segments,
        {str(key): Area(line(area.area_boundary[:-1])) for key, area in areas.items()},  # the API closes each ring
        {str(key): Crossing(line(one.edge1.waypoints), line(one.edge2.waypoints)) for key, one in crossings.items()},
    )


def from_dataframe(
    tracks: pd.DataFrame,
    lanes: Sequence[Any] = (),
    *,
    focal: object = None,
    now: int | None = None,
    data_ver: DataSet = "av1",
    scene_id: str = "scene",
) -> Scene:
    """From one row a sighting, and centrelines of [points, 2] in the direction of travel, all in metres.

    The columns are `track_id`, `timestep` (whole numbers, at the data set's rate), `x` and `y`. These are optional:
    `object_type`; `z`; `length`, `width` and `height`; and `heading` with `velocity_x` and `velocity_y`.
    `now` is the last observed step, by default the last of all. `focal` is a track's id, by default the lowest of those
    seen then. `data_ver` is the model's data set: its name, or its `Spec`. Where that data set scores more than the
    focal agent, it scores the agents that are seen at every step.
    """
    spec = find_spec(data_ver)
    frame = tracks.rename(columns=lambda name: str(name).strip().lower().removeprefix("position_"))
    origin, dense = build_tracks(_rows(frame, spec, focal, now), spec.horizon)
    dense = with_core(dense, dense.core, spec.obs_len)
    if spec.has_motion and dense.heading is None:
        dense = with_estimated_motion(dense, spec.step_s)
    pieces, road_map = _lanes(lanes, origin, spec)
    return Scene(scene_id, spec.name, "", origin, dense, pieces, spec=spec, map=road_map)


def _rows(frame: pd.DataFrame, spec: Spec, focal: object, now: int | None) -> Rows:
    require_columns(frame.columns, ["track_id", "timestep", "x", "y"])
    step = _numbers(frame, ["timestep"])[:, 0]
    if not len(step) or not np.isfinite(step).all() or frame["track_id"].isna().any():
        raise UserError("the data frame is empty, or a row lacks its timestep or track_id")
    step = step - (step.max() if now is None else now) + spec.obs_len - 1
    inside = (step >= 0) & (step < spec.steps)
    frame, step = frame[inside], step[inside]

    names = frame["track_id"].astype(str).to_numpy(str)
    ids, track = np.unique(names, return_inverse=True)
    focal_id = min(names[step == spec.obs_len - 1], default="") if focal is None else str(focal)
    if focal_id not in names:
        raise UserError(f"no focal track {focal_id!r} near the present. {nearest(focal_id, set(names))}")
    role = np.full(len(ids), Role.UNSCORED)
    if spec.agents != "focal":
        steps_seen = pd.Series(step).groupby(track).nunique().to_numpy()
        role[steps_seen == (spec.steps if step.max() >= spec.obs_len else spec.obs_len)] = Role.SCORED
    role[ids == focal_id] = Role.FOCAL

    types = None
    kind = np.full(len(track), Kind.VEHICLE if spec.only_kind is None else spec.only_kind)
    if "object_type" in frame:
        types = np.array(["unknown" if pd.isna(name) else str(name) for name in frame["object_type"]], object)
        if spec.only_kind is None:
            kind = np.array([Kind.parse(name) for name in types])
    measured = spec.has_motion and set(_MOTION) <= set(frame.columns)
    z = _details(frame, ["z"])
    return Rows(
        ids=ids.tolist(),
        track=track,
        step=step,
        kind=kind,
        role=role[track],
        ego=names == "AV",
        values=_numbers(frame, ["x", "y", *(_MOTION if measured else [])]),
        source_type=types,
        z=None if z is None else z[:, 0],
        size=_details(frame, _SIZE),
    )


def _numbers(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """[rows, names] in float64."""
    try:
        return frame[names].to_numpy(np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{', '.join(names)} must be numbers: {error}") from error


def _details(frame: pd.DataFrame, names: list[str]) -> np.ndarray | None:
    """Optional columns, [rows, names], with 0 where a value is absent; None without any of them."""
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
