"""Scenes from the objects of Argoverse 2's official API."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from data.readers import av2
from data.readers.av2_clock import first_step, from_step, times_from_step
from data.readers.av2_map import Archive, Area, Crossing, Point, Segment
from data.scene import Scene
from data.tracks import build_tracks
from utils.errors import UserError
from utils.moved import moved_names

__getattr__ = moved_names(__name__)


def from_av2(scenario: Any, static_map: Any = None) -> Scene:
    """From an `ArgoverseScenario` and its `ArgoverseStaticMap`."""
    rows = [
        {"track_id": track.track_id, "object_type": track.object_type.value, "object_category": track.category.value}
        | {"timestep": state.timestep, "observed": state.observed, "focal_track_id": scenario.focal_track_id}
        | dict(zip(av2.VALUES, (*state.position, state.heading, *state.velocity), strict=True))
        for track in scenario.tracks
        for state in track.object_states
    ]
    if not rows:
        raise UserError(f"scenario {scenario.scenario_id} has no tracks")
    table = pa.Table.from_pylist(rows)
    times_ns = np.asarray(scenario.timestamps_ns, np.float64)
    first = first_step(table, len(times_ns))
    origin, tracks = build_tracks(av2.rows_of(from_step(table, first, scenario.scenario_id)), av2.HORIZON)
    archive = Archive({}) if static_map is None else _archive(static_map)
    scene = av2.assemble(scenario.scenario_id, scenario.city_name, origin, tracks, archive)
    return replace(scene, timestamps_s=times_from_step(times_ns, first))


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
