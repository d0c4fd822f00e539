"""Argoverse 2: its scenarios, their maps, and the objects of its official package."""

from __future__ import annotations

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data import limits
from data.map_builder import MapBuilder, Polylines, lane_links, scene_lanes
from data.readers.files import (
    decode,
    errors_name_file,
    labels,
    numbers,
    read_batches,
    require_columns,
    require_distinct,
    truths,
    unpacked_bytes,
)
from data.readers.tracks import TrackRows, build_tracks, kinds_of, with_core
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Lanes, Scene, Tracks
from data.spec import AV2
from data.vocabulary import Flag, Role
from utils.errors import UserError

HORIZON = AV2.horizon
VALUES = ("position_x", "position_y", "heading", "velocity_x", "velocity_y")
_REQUIRED = ("track_id", "object_type", "object_category", "timestep", *VALUES)
_OPTIONAL = ("scenario_id", "focal_track_id", "city", "observed", "num_timestamps")
_CLOCK = ("start_timestamp", "end_timestamp")  # in nanoseconds
_CORE_LANE_RANGE_M = 20.0


def read_scenario(path: Path) -> Scene:
    name = path.stem.removeprefix("scenario_")
    with errors_name_file(path):
        table = _read_table(path)
        scene_id, city = _first(table, "scenario_id") or name, _first(table, "city")
        timestamps = _count_timestamps(table)
        first = first_step(table, timestamps)
        origin, tracks = build_tracks(rows_of(from_step(table, first, scene_id)), HORIZON)
        times_ns = _times_ns(table, timestamps)
    timestamps_s = None if times_ns is None else times_from_step(times_ns, first)
    map_path = path.with_name(f"log_map_archive_{name}.json")
    archive = read_archive(map_path)
    with errors_name_file(map_path):
        return replace(assemble(scene_id, city, origin, tracks, archive), timestamps_s=timestamps_s)


def assemble(scene_id: str, city: str, origin: np.ndarray, tracks: Tracks, archive: Archive) -> Scene:
    road_map = build_road_map(archive)
    lanes, centre_points = lane_pieces(road_map, origin)
    tracks = with_core(tracks, _near_a_lane(tracks, centre_points), HORIZON.obs_len)
    drivable, crossings = polygons(road_map, origin)
    return Scene(scene_id, AV2.name, city, origin, tracks, lanes, drivable, crossings, map=road_map)


def rows_of(table: pa.Table) -> TrackRows:
    ids, track = labels(table, "track_id")
    types, type_index = labels(table, "object_type")
    category = numbers(table, "object_category")
    role = np.select([category == 3, category == 2, category == 1], list(Role)[:3], Role.FRAGMENT)
    if focal := _first(table, "focal_track_id"):
        is_focal = np.array([name == focal for name in ids])[track]
        role = np.where(is_focal, Role.FOCAL, np.maximum(role, Role.SCORED))
    return TrackRows(
        ids=ids,
        track=track,
        step=numbers(table, "timestep"),
        kind=kinds_of(types)[type_index],
        role=role,
        ego=np.array([name == "AV" for name in ids])[track],
        values=np.stack([numbers(table, name) for name in VALUES], 1),
        source_type=np.array(types, object)[type_index],
    )


def _read_table(path: Path) -> pa.Table:
    source = pa.BufferReader(limits.read_bytes(path, limits.SCENE_BYTES))
    metadata = pq.read_metadata(source)
    if not metadata.num_rows:
        raise UserError("it has no rows")
    limits.at_most(limits.ROWS, metadata.num_rows, "rows")
    unpacked = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    limits.at_most(limits.UNPACKED_BYTES, unpacked, "bytes when unpacked")
    paths = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
    require_columns([path.lower() for path in paths], _REQUIRED)
    wanted = [path for path in paths if path.lower() in (*_REQUIRED, *_OPTIONAL, *_CLOCK)]
    require_distinct(wanted, [path.lower() for path in wanted])
    batches, unpacked = [], 0
    for batch in read_batches(source, metadata, wanted, limits.ROWS):
        unpacked += unpacked_bytes(batch)
        limits.at_most(limits.UNPACKED_BYTES, unpacked, "bytes when unpacked")
        batches.append(batch)
    table = pa.Table.from_batches(batches)
    return table.rename_columns([name.lower() for name in table.column_names])


def _first(table: pa.Table, name: str) -> str:
    """Return the value of a column that is the same in every row, or '' without one."""
    value = table[name][0].as_py() if name in table.column_names else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)


def _count_timestamps(table: pa.Table) -> int:
    stated = _first(table, "num_timestamps")
    count = int(stated) if stated.isdecimal() else AV2.steps
    limits.at_most(limits.ROWS, count, "timestamps")
    return count


def _times_ns(table: pa.Table, count: int) -> np.ndarray | None:
    """Space the steps between the file's first and last time. None if those are absent, or not numbers."""
    try:
        start_ns, end_ns = (float(_first(table, name)) for name in _CLOCK)
    except ValueError:
        return None
    return np.linspace(start_ns, end_ns, count)


def _near_a_lane(tracks: Tracks, points: np.ndarray) -> np.ndarray:
    """Whether an observed position lies near a centreline point, for the agents seen now."""

    def near(xy: np.ndarray) -> np.ndarray:
        squared = np.square(xy[:, :1] - points[:, 0]) + np.square(xy[:, 1:] - points[:, 1])
        return (squared < _CORE_LANE_RANGE_M**2).any(1)

    now = HORIZON.obs_len - 1
    seen = np.flatnonzero(tracks.valid[:, now])
    found = np.zeros(len(tracks.ids), bool)
    for start in range(0, len(seen), 64):  # in blocks, which bounds the memory
        block = seen[start : start + 64]
        found[block] = near(tracks.xy[block, now])
    for agent in seen[~found[seen]]:  # the present settles nearly all
        found[agent] = near(tracks.xy[agent, :now][tracks.valid[agent, :now]]).any()
    return found


# --- Where the present lies: at step 49, unless the file has been trimmed or extended ---


_PRESENT = AV2.obs_len - 1


def first_step(table: pa.Table, timestamps: int) -> int:
    """Return the file's step that is a scene's step 0, so that the last observed step is the present."""
    if "observed" not in table.column_names:
        if timestamps not in (AV2.obs_len, AV2.steps):
            raise UserError(f"it has {timestamps} timestamps, and no column observed to say which is the present")
        return 0
    step = numbers(table, "timestep")
    observed = truths(table, "observed")
    if not observed.any():
        raise UserError("no row is marked as observed, so the scenario has no present")
    present = step[observed].max()
    if present == _PRESENT or not np.isfinite(present):  # a step that is no number is named later, with its row
        return 0
    unobserved = step[~observed & (step <= present)]
    if len(unobserved):
        raise UserError(f"step {present:g} is marked as observed, and step {unobserved.min():g} is not: which is now?")
    return int(present) - _PRESENT


def from_step(table: pa.Table, first: int, scene_id: str) -> pa.Table:
    """Keep the rows that a scene has room for, with their steps counted from `first`."""
    if first == 0:
        return table
    step = numbers(table, "timestep") - first
    outside = (step < 0) | (step >= AV2.steps)
    if outside.any():
        warnings.warn(f"scenario {scene_id}: {outside.sum()} rows lie outside {AV2}, and are left out", stacklevel=2)
    table = table.set_column(table.column_names.index("timestep"), "timestep", pa.array(step))
    return table.filter(pa.array(~outside))


def times_from_step(times_ns: np.ndarray, first: int) -> np.ndarray:
    """Pick a scene's steps from the file's, in seconds, with NaN where the file has none."""
    step = first + np.arange(AV2.steps)
    known = (step >= 0) & (step < len(times_ns))
    times_s = np.full(AV2.steps, np.nan)
    times_s[known] = times_ns[step[known]] / 1e9
    return times_s


# --- The map's file ---


_LANE_TYPES = {"VEHICLE": Flag.VEHICLE_LANE, "BIKE": Flag.BIKE_LANE, "BUS": Flag.BUS_LANE}
_CROSSABLE = ("DASHED_", "DOUBLE_DASH_", "DASH_SOLID_")
_SOLID = ("SOLID_", "DOUBLE_SOLID_")


class Point(msgspec.Struct, gc=False):
    x: float
    y: float
    z: float | None = None


class Segment(msgspec.Struct, gc=False):
    left_lane_boundary: list[Point]
    right_lane_boundary: list[Point]
    id: int | None = None
    is_intersection: bool | None = None
    lane_type: str | None = None
    left_lane_mark_type: str | None = None
    right_lane_mark_type: str | None = None
    left_neighbor_id: int | None = None
    right_neighbor_id: int | None = None
    predecessors: list[int] | None = None
    successors: list[int] | None = None
    centerline: list[Point] | None = None


class Area(msgspec.Struct, gc=False):
    area_boundary: list[Point]


class Crossing(msgspec.Struct, gc=False):
    edge1: list[Point]
    edge2: list[Point]


class Archive(msgspec.Struct, gc=False):
    """A map file. Each part is listed by its id."""

    lane_segments: dict[str, Segment]
    drivable_areas: dict[str, Area] | None = None
    pedestrian_crossings: dict[str, Crossing] | None = None


_DECODER = msgspec.json.Decoder(Archive, strict=False)


def read_archive(path: Path) -> Archive:
    if not path.exists():
        raise UserError(f"{path}: the scenario's map is missing")
    with errors_name_file(path):
        raw = limits.read_bytes(path, limits.SCENE_BYTES)
        with suppress(msgspec.DecodeError):
            return _DECODER.decode(raw)
        try:
            content = json.loads(decode(raw), parse_constant=lambda _: None)  # Python writes NaN for a missing height
            return msgspec.convert(content, Archive, strict=False)
        except (json.JSONDecodeError, msgspec.ValidationError) as error:
            raise UserError(f"truncated, or not an Argoverse 2 map ({error})") from error


def build_road_map(archive: Archive) -> RoadMap:
    """Convert everything in the file: the lanes, then the crossings, then the drivable areas."""
    segments = _segments_by_id(archive)
    crossings = dict(sorted((archive.pedestrian_crossings or {}).items()))
    areas = dict(sorted((archive.drivable_areas or {}).items()))
    lines = [_lines_of(element) for group in (segments, crossings, areas) for element in group.values()]
    xyz = _xyz([point for own_lines in lines for _, points, _ in own_lines for point in points])  # all in one call
    builder, lines_left, first_point = MapBuilder(), iter(lines), 0

    def add_lines() -> None:
        """Add the lines of the next element."""
        nonlocal first_point
        for part, points, mark in next(lines_left):
            builder.add_line(part, xyz[first_point : first_point + len(points)], mark)
            first_point += len(points)

    for (lane_id, lane), flags in zip(segments.items(), _flags(list(segments.values())), strict=True):
        builder.add_element(lane_id, Element.LANE, lane.lane_type or "", flags)
        add_lines()
        _add_links(builder, lane)
    for kind, group in ((Element.CROSSING, crossings), (Element.DRIVABLE_AREA, areas)):
        for key in group:
            builder.add_element(key, kind)
            add_lines()
    return builder.build()


def _lines_of(element: Any) -> list[tuple[Part, list[Point], str]]:
    """Return the lines of a lane, a crossing or an area that have points, each with its mark."""
    if isinstance(element, Segment):
        lines = [
            (Part.CENTRE, element.centerline or [], ""),
            (Part.LEFT_BOUNDARY, element.left_lane_boundary, element.left_lane_mark_type or ""),
            (Part.RIGHT_BOUNDARY, element.right_lane_boundary, element.right_lane_mark_type or ""),
        ]
    elif isinstance(element, Crossing):
        lines = [(Part.FIRST_EDGE, element.edge1, ""), (Part.SECOND_EDGE, element.edge2, "")]
    else:
        lines = [(Part.OUTLINE, element.area_boundary, "")]
    return [line for line in lines if line[1]]


def _add_links(builder: MapBuilder, lane: Segment) -> None:
    for other in lane.predecessors or ():
        builder.add_link(Link.PREDECESSOR, other)
    for other in lane.successors or ():
        builder.add_link(Link.SUCCESSOR, other)
    if lane.left_neighbor_id is not None:
        builder.add_link(Link.LEFT_NEIGHBOUR, lane.left_neighbor_id)
    if lane.right_neighbor_id is not None:
        builder.add_link(Link.RIGHT_NEIGHBOUR, lane.right_neighbor_id)


def _segments_by_id(archive: Archive) -> dict[int, Segment]:
    limits.at_most(limits.SCENE_LANES, len(archive.lane_segments), "lanes")
    by_id = {int(key) if lane.id is None else lane.id: lane for key, lane in archive.lane_segments.items()}
    return dict(sorted(by_id.items()))


def _xyz(points: list[Point]) -> np.ndarray:
    """Return the points in the city frame, [points, 3]. A missing z becomes NaN."""
    return np.array([[p.x for p in points], [p.y for p in points], [p.z for p in points]], np.float64).T


def lane_flags(lane_type: str, left_mark: str = "", right_mark: str = "") -> list[int]:
    """Return the flags for a lane's type and its two marks."""
    left, right = (0 if m.startswith(_CROSSABLE) else 1 if m.startswith(_SOLID) else 2 for m in (left_mark, right_mark))
    return [_LANE_TYPES.get(lane_type, Flag.VEHICLE_LANE), Flag.LEFT_CROSSABLE + left, Flag.RIGHT_CROSSABLE + right]


def _flags(segments: list[Segment]) -> np.ndarray:
    flags = np.zeros((len(segments), len(Flag)), bool)
    columns = [
        lane_flags(s.lane_type or "", s.left_lane_mark_type or "", s.right_lane_mark_type or "") for s in segments
    ]
    np.put_along_axis(flags, np.array(columns, int).reshape(-1, 3), True, 1)
    flags[:, Flag.INTERSECTION] = [bool(lane.is_intersection) for lane in segments]
    flags[:, Flag.LEFT_NEIGHBOUR] = [lane.left_neighbor_id is not None for lane in segments]
    flags[:, Flag.RIGHT_NEIGHBOUR] = [lane.right_neighbor_id is not None for lane in segments]
    return flags


# --- What every model reads of the map: its lane pieces and its polygons ---


_CENTRELINE_POINTS = 10


def lane_pieces(road_map: RoadMap, origin: np.ndarray) -> tuple[Lanes, np.ndarray]:
    """Return the lane pieces, and the points of the centrelines that they were cut from: [points, 2]."""
    centres = centrelines(road_map, origin)
    lanes = np.arange(len(centres))  # they are the first elements
    pieces = scene_lanes(centres, road_map.elements.flags[lanes], lane_links(road_map, lanes), AV2)
    return pieces, centres.reshape(-1, 2)


def centrelines(road_map: RoadMap, origin: np.ndarray) -> np.ndarray:
    """Return the mean of each lane's boundaries, [lanes, points, 2], since not every file has a `centerline`."""
    lines = road_map.lines
    count = np.count_nonzero(road_map.elements.kind == Element.LANE)
    is_boundary = (lines.part == Part.LEFT_BOUNDARY) | (lines.part == Part.RIGHT_BOUNDARY)
    if np.count_nonzero(is_boundary) < 2 * count:
        raise UserError("a lane has no points")
    if not count:
        return np.zeros((0, _CENTRELINE_POINTS, 2))
    counts = np.diff(lines.offsets)
    points = lines.xyz[is_boundary.repeat(counts)] - [*origin, 0]
    points[np.isnan(points)] = 0  # a missing z
    boundaries = Polylines(points, counts[is_boundary])
    edges = boundaries.sample(np.arange(2 * count), np.linspace(0, 1, _CENTRELINE_POINTS))
    return (edges[0::2] + edges[1::2]) / 2


def polygons(road_map: RoadMap, origin: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the drivable areas and the pedestrian crossings."""

    def outline(element: int) -> np.ndarray:
        """Return an element's outline. A crossing's goes along its first edge, and back along its second."""
        parts: list[np.ndarray] = [np.zeros((0, 3))]
        for line in np.flatnonzero(road_map.lines.element == element).tolist():
            points = road_map.lines.points(line)
            parts.append(points[::-1] if road_map.lines.part[line] == Part.SECOND_EDGE else points)
        return (np.concatenate(parts)[:, :2] - origin).astype(np.float32)

    def outlines(kind: Element) -> list[np.ndarray]:
        found = map(outline, np.flatnonzero(road_map.elements.kind == kind).tolist())
        return [polygon for polygon in found if len(polygon) > 2]

    return outlines(Element.DRIVABLE_AREA), outlines(Element.CROSSING)


# --- Scenes from the objects of the `av2` package ---


def from_av2(scenario: Any, static_map: Any = None) -> Scene:
    """Convert an `ArgoverseScenario` and its `ArgoverseStaticMap`."""
    rows = [
        {"track_id": track.track_id, "object_type": track.object_type.value, "object_category": track.category.value}
        | {"timestep": state.timestep, "observed": state.observed, "focal_track_id": scenario.focal_track_id}
        | dict(zip(VALUES, (*state.position, state.heading, *state.velocity), strict=True))
        for track in scenario.tracks
        for state in track.object_states
    ]
    if not rows:
        raise UserError(f"scenario {scenario.scenario_id} has no tracks")
    table = pa.Table.from_pylist(rows)
    times_ns = np.asarray(scenario.timestamps_ns, np.float64)
    first = first_step(table, len(times_ns))
    origin, tracks = build_tracks(rows_of(from_step(table, first, scenario.scenario_id)), HORIZON)
    archive = Archive({}) if static_map is None else _archive(static_map)
    scene = assemble(scenario.scenario_id, scenario.city_name, origin, tracks, archive)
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
