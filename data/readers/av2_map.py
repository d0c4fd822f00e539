"""Argoverse 2 maps, one a scenario."""

import math
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from data import limits
from data.lanes import Polylines, known_links, scene_lanes
from data.map_builder import MapBuilder
from data.readers.reading import blame, decode
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Lanes
from data.spec import AV2
from data.vocabulary import Flag
from utils.errors import UserError

_CENTRELINE_POINTS = 10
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
    with blame(path):
        raw = limits.read_bytes(path, limits.SCENE_BYTES)
        try:
            return _DECODER.decode(raw if raw.startswith(b'{"') else decode(raw))
        except msgspec.DecodeError as error:
            raise UserError(f"truncated, or not an Argoverse 2 map ({error})") from error


def build_lanes(archive: Archive, origin: np.ndarray) -> tuple[Lanes, np.ndarray]:
    """The lane pieces, and the points of the centrelines that they were cut from: [points, 2]."""
    by_id = _segments_by_id(archive)
    ids, segments = list(by_id), list(by_id.values())
    centres = np.zeros((0, _CENTRELINE_POINTS, 2))
    if segments:  # not every file has the `centerline` key, so the pieces always come from the boundaries
        sides = [side for lane in segments for side in (lane.left_lane_boundary, lane.right_lane_boundary)]
        points = _points([point for side in sides for point in side], origin)
        lines = Polylines(points, [len(side) for side in sides])
        edges = lines.sample(np.arange(len(sides)), np.linspace(0, 1, _CENTRELINE_POINTS))
        centres = (edges[0::2] + edges[1::2]) / 2
    links = known_links(ids, (lane.successors for lane in segments), (lane.predecessors for lane in segments))
    return scene_lanes(centres, _flags(segments), links, AV2), centres.reshape(-1, 2)


def build_polygons(archive: Archive, origin: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The drivable areas and the pedestrian crossings."""

    def polygons(outlines: Iterable[list[Point]]) -> list[np.ndarray]:
        return [_points(outline, origin)[:, :2].astype(np.float32) for outline in outlines if len(outline) > 2]

    areas, crossings = archive.drivable_areas or {}, archive.pedestrian_crossings or {}
    return (
        polygons(areas[key].area_boundary for key in sorted(areas)),
        polygons(crossings[key].edge1 + crossings[key].edge2[::-1] for key in sorted(crossings)),
    )


def build_road_map(archive: Archive) -> RoadMap:
    """Everything in the file: the lanes, then the crossings, then the drivable areas."""
    builder = MapBuilder()

    def add_line(part: Part, points: list[Point] | None, mark: str | None = None) -> None:
        if points:
            builder.add_line(part, [(p.x, p.y, math.nan if p.z is None else p.z) for p in points], mark or "")

    segments = _segments_by_id(archive)
    for (lane_id, lane), flags in zip(segments.items(), _flags(list(segments.values())), strict=True):
        builder.add_element(lane_id, Element.LANE, lane.lane_type or "", flags)
        add_line(Part.CENTRE, lane.centerline)
        add_line(Part.LEFT_BOUNDARY, lane.left_lane_boundary, lane.left_lane_mark_type)
        add_line(Part.RIGHT_BOUNDARY, lane.right_lane_boundary, lane.right_lane_mark_type)
        for other in lane.predecessors or ():
            builder.add_link(Link.PREDECESSOR, other)
        for other in lane.successors or ():
            builder.add_link(Link.SUCCESSOR, other)
        if lane.left_neighbor_id is not None:
            builder.add_link(Link.LEFT_NEIGHBOUR, lane.left_neighbor_id)
        if lane.right_neighbor_id is not None:
            builder.add_link(Link.RIGHT_NEIGHBOUR, lane.right_neighbor_id)
    for key, crossing in sorted((archive.pedestrian_crossings or {}).items()):
        builder.add_element(key, Element.CROSSING)
        add_line(Part.FIRST_EDGE, crossing.edge1)
        add_line(Part.SECOND_EDGE, crossing.edge2)
    for key, area in sorted((archive.drivable_areas or {}).items()):
        builder.add_element(key, Element.DRIVABLE_AREA)
        add_line(Part.OUTLINE, area.area_boundary)
    return builder.build()


def _segments_by_id(archive: Archive) -> dict[int, Segment]:
    limits.at_most(limits.SCENE_LANES, len(archive.lane_segments), "lanes")
    by_id = {int(key) if lane.id is None else lane.id: lane for key, lane in archive.lane_segments.items()}
    return dict(sorted(by_id.items()))


def _points(points: list[Point], origin: np.ndarray) -> np.ndarray:
    columns = np.array([[p.x for p in points], [p.y for p in points], [p.z or 0.0 for p in points]])
    columns[:2] -= origin[:, None]
    return columns.T


def _flags(segments: list[Segment]) -> np.ndarray:
    def mark(name: str | None) -> int:
        return 2 if not name else 0 if name.startswith(_CROSSABLE) else 1 if name.startswith(_SOLID) else 2

    flags = np.zeros((len(segments), len(Flag)), bool)
    rows = np.arange(len(segments))
    flags[rows, np.array([_LANE_TYPES.get(lane.lane_type or "", Flag.VEHICLE_LANE) for lane in segments], int)] = True
    flags[rows, Flag.LEFT_CROSSABLE + np.array([mark(lane.left_lane_mark_type) for lane in segments], int)] = True
    flags[rows, Flag.RIGHT_CROSSABLE + np.array([mark(lane.right_lane_mark_type) for lane in segments], int)] = True
    flags[:, Flag.INTERSECTION] = [bool(lane.is_intersection) for lane in segments]
    flags[:, Flag.LEFT_NEIGHBOUR] = [lane.left_neighbor_id is not None for lane in segments]
    flags[:, Flag.RIGHT_NEIGHBOUR] = [lane.right_neighbor_id is not None for lane in segments]
    return flags
