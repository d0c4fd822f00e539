"""Scenes from objects in memory: the official API's, or the user's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from data.lanes import scene_lanes
from data.readers import av2
from data.readers.av2_map import Archive, Area, Crossing, Point, Segment
from data.readers.reading import require_columns
from data.scene import Scene
from data.tracks import Rows, build_tracks, with_core, with_estimated_motion
from data.vocabulary import HORIZONS, Flag, Kind, Role
from utils.errors import UserError, nearest

_MOTION = ["heading", "velocity_x", "velocity_y"]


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
    return av2.assemble(scenario.scenario_id, scenario.city_name, origin, tracks, archive)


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
    data_ver: str = "av1",
    scene_id: str = "scene",
) -> Scene:
    """From one row a sighting, and centrelines of [points, 2] in the direction of travel, all in metres.

    The columns are `track_id`, `timestep` (whole numbers, at 10 Hz), `x` and `y`; `object_type`, and `heading` with
    `velocity_x` and `velocity_y`, are optional. `now` is the last observed step, by default the last of all.
    `focal` is a track's id, by default the lowest of those seen then. `data_ver` must be the model's.
    """
    if data_ver not in HORIZONS:
        raise UserError(f"data_ver is {data_ver!r}. {nearest(data_ver, HORIZONS)}")
    horizon = HORIZONS[data_ver]
    frame = tracks.rename(columns=lambda name: str(name).strip().lower().removeprefix("position_"))
    require_columns(frame.columns, ["track_id", "timestep", "x", "y"])
    measured = data_ver == "av2" and set(_MOTION) <= set(frame.columns)
    try:
        step = frame["timestep"].to_numpy(np.float64)
        values = frame[["x", "y", *(_MOTION if measured else [])]].to_numpy(np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"timesteps, positions and velocities must be numbers: {error}") from error
    if not len(step) or not np.isfinite(step).all() or frame["track_id"].isna().any():
        raise UserError("the data frame is empty, or a row lacks its timestep or track_id")
    step = step - (step.max() if now is None else now) + horizon.obs_len - 1
    inside = (step >= 0) & (step < sum(horizon))
    frame, step, values = frame[inside], step[inside], values[inside]
    names = frame["track_id"].astype(str).to_numpy(str)
    focal_id = min(names[step == horizon.obs_len - 1], default="") if focal is None else str(focal)
    if focal_id not in names:
        raise UserError(f"no focal track {focal_id!r} near the present. {nearest(focal_id, set(names))}")

    ids, track = np.unique(names, return_inverse=True)
    kind = np.full(len(track), Kind.VEHICLE)
    if data_ver == "av2" and "object_type" in frame:
        kind = np.array([Kind.parse(name) for name in frame["object_type"].fillna("unknown")])
    role = np.where(names == focal_id, Role.FOCAL, Role.UNSCORED)
    origin, dense = build_tracks(Rows(ids.tolist(), track, step, kind, role, names == "AV", values), horizon)
    dense = with_core(dense, dense.core, horizon.obs_len)
    if data_ver == "av2" and not measured:
        dense = with_estimated_motion(dense)

    lines = [np.asarray(line, np.float64) for line in lanes]
    if wrong := [line.shape for line in lines if line.ndim != 2 or line.shape[1] not in (2, 3)]:
        raise UserError(f"a lane has shape {wrong[0]}; give each as [points, 2]")
    flags = np.zeros((len(lines), len(Flag)), bool)
    flags[:, [Flag.VEHICLE_LANE, Flag.LEFT_OTHER, Flag.RIGHT_OTHER]] = data_ver == "av2"
    pieces = scene_lanes([line[:, :2] - origin for line in lines], flags, [], data_ver)
    return Scene(scene_id, data_ver, "", origin, dense, pieces)
