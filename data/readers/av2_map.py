"""Argoverse 2 maps, one a scenario."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from data import limits
from data.map_builder import MapBuilder
from data.readers.av2_pieces import lane_pieces, polygons
from data.readers.reading import blame, decode
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Lanes
from data.vocabulary import Flag
from utils.errors import UserError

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
        with suppress(msgspec.DecodeError):
            return _DECODER.decode(raw)
        try:
            content = json.loads(decode(raw), parse_constant=lambda _: None)  # Python writes NaN for a missing height
            return msgspec.convert(content, Archive, strict=False)
        except (json.JSONDecodeError, msgspec.ValidationError) as error:
            raise UserError(f"truncated, or not an Argoverse 2 map ({error})") from error


def build_lanes(archive: Archive, origin: np.ndarray) -> tuple[Lanes, np.ndarray]:
    return lane_pieces(build_road_map(archive), origin)


def build_polygons(archive: Archive, origin: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    return polygons(build_road_map(archive), origin)


def build_road_map(archive: Archive) -> RoadMap:
    """Everything in the file: the lanes, then the crossings, then the drivable areas."""
    segments = _segments_by_id(archive)
    crossings = dict(sorted((archive.pedestrian_crossings or {}).items()))
    areas = dict(sorted((archive.drivable_areas or {}).items()))
    lines = [_lines_of(element) for group in (segments, crossings, areas) for element in group.values()]
    xyz = _xyz([point for own_lines in lines for _, points, _ in own_lines for point in points])  # all in one call
    builder, lines_left, first_point = MapBuilder(), iter(lines), 0

    def add_lines() -> None:
        """Those of the next element."""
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
    """The lines of a lane, a crossing or an area that have points, each with its mark."""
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
    """[points, 3], in the city frame. A missing z becomes NaN."""
    return np.array([[p.x for p in points], [p.y for p in points], [p.z for p in points]], np.float64).T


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
