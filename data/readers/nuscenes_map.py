"""A city of nuScenes' map expansion: its lanes, dividers, stop lines, crossings and drivable areas."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from data import limits
from data.map_builder import MapBuilder, Polylines, cut_lanes, lane_links, no_lanes, pieces_near
from data.readers.files import errors_name_file
from data.road_map import Element, Link, Part, RoadMap
from data.spec import Spec
from data.vocabulary import PIECE_POINTS, Flag
from utils.errors import UserError

_CURVATURE_SIGNS = {"L": 1, "S": 0, "R": -1}
_POINT_GAP_M = 1.0  # at most, along a centreline
_TURN_RAD = np.radians(30)
_RANGE_M = 100.0  # a scene has the map this far around its agents


class CityMap:
    """A city's whole map and its lane pieces, which all its scenes share."""

    def __init__(self, path: Path, spec: Spec) -> None:
        with errors_name_file(path):
            layers = msgspec.json.decode(limits.read_bytes(path, limits.CITY_BYTES))
            if not isinstance(layers, dict) or not {"arcline_path_3", "connectivity"} <= layers.keys():
                raise UserError("it has no centrelines. Get version 1.3 of the map expansion")
            try:
                self.road_map = road_map = build_road_map(layers)
            except (KeyError, TypeError) as error:
                raise UserError(f"it is not as the map expansion has it: {error} is missing or wrong") from error

        lines, self.lanes = road_map.lines, no_lanes()
        is_centre, counts = lines.part == Part.CENTRE, np.diff(lines.offsets)
        if len(elements := lines.element[is_centre]):
            centres = Polylines(lines.xyz[is_centre.repeat(counts), :2], counts[is_centre])
            flags, links = road_map.elements.flags[elements], lane_links(road_map, elements)
            pieces = cut_lanes(centres, flags, links, spec)
            self.lanes = replace(pieces, element=elements[pieces.element])
        self._middles = self.lanes.xy[:, PIECE_POINTS // 2]
        self._line_boxes = lines.boxes()

    def around(self, origin: np.ndarray, agents_xy: np.ndarray) -> dict[str, Any]:
        """Return a scene's fields of the map, around its agents, [agents, 2], measured from `origin`."""
        pieces, core = pieces_near(self._middles - origin, agents_xy, _RANGE_M)
        low, high = origin + agents_xy.min(0) - _RANGE_M, origin + agents_xy.max(0) + _RANGE_M
        lines, (line_low, line_high) = self.road_map.lines, self._line_boxes
        near = np.flatnonzero(((line_high > low) & (line_low < high)).all(1))
        of_crossings = near[self.road_map.elements.kind[lines.element[near]] == Element.CROSSING]
        road_map = self.road_map.part_of_city(np.unique(lines.element[near]))
        return {
            "lanes": self.lanes.around(origin, pieces, core, road_map),
            "city_pieces": pieces,
            "crossings": [(lines.points(line)[:, :2] - origin).astype(np.float32) for line in of_crossings],
            "map": road_map,
        }


def build_road_map(layers: dict[str, Any]) -> RoadMap:
    nodes = {node["token"]: (node["x"], node["y"]) for node in layers["node"]}
    polygons = {polygon["token"]: polygon for polygon in layers["polygon"]}
    lines = {line["token"]: line["node_tokens"] for line in layers["line"]}
    builder = MapBuilder()

    def add_line(part: Part, tokens: list[str], mark: str = "") -> None:
        if tokens:
            builder.add_line(part, [nodes[token] for token in tokens], mark)

    def add_polygon(token: str) -> None:
        add_line(Part.OUTLINE, polygons[token]["exterior_node_tokens"])
        for hole in polygons[token]["holes"]:
            add_line(Part.HOLE, hole["node_tokens"])

    for layer in ("lane", "lane_connector"):
        for lane in layers[layer]:
            token, paths = lane["token"], layers["arcline_path_3"].get(lane["token"])
            centre, turn_rad = centreline(paths) if paths else (None, 0.0)
            sides = [lane.get(f"{side}_lane_divider_segments") or [] for side in ("left", "right")]
            flags = _lane_flags(layer == "lane_connector", turn_rad, *map(_usual_mark, sides))
            builder.add_element(token, Element.LANE, lane.get("lane_type", "CONNECTOR"), flags)
            if centre is not None:
                builder.add_line(Part.CENTRE, centre)
            for part, segments in zip((Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY), sides, strict=True):
                add_line(part, [segment["node_token"] for segment in segments], _usual_mark(segments))
            add_polygon(lane["polygon_token"])
            for kind, key in ((Link.PREDECESSOR, "incoming"), (Link.SUCCESSOR, "outgoing")):
                for other in layers["connectivity"].get(token, {}).get(key, ()):
                    builder.add_link(kind, other)

    for layer in ("road_divider", "lane_divider"):
        for divider in layers.get(layer, ()):
            builder.add_element(divider["token"], Element.ROAD_LINE, layer.upper())
            add_line(Part.SHAPE, lines[divider["line_token"]], _usual_mark(divider.get("lane_divider_segments") or []))
    for layer, element in (("stop_line", Element.STOP_LINE), ("ped_crossing", Element.CROSSING)):
        for area in layers.get(layer, ()):
            builder.add_element(area["token"], element, area.get("stop_line_type", ""))
            add_polygon(area["polygon_token"])
    for area in layers.get("drivable_area", ()):
        for token in area["polygon_tokens"]:
            builder.add_element(token, Element.DRIVABLE_AREA)
            add_polygon(token)
    return builder.build()


def centreline(paths: list[dict[str, Any]]) -> tuple[np.ndarray, float]:
    """Follow a lane's paths, each of three arcs or straight stretches. Returns [points, 2], and its whole turn."""
    points, turn_rad = [np.array([complex(*paths[0]["start_pose"][:2])])], 0.0
    for path in paths:
        place, yaw = complex(*path["start_pose"][:2]), path["start_pose"][2]
        for letter, length_m in zip(path["shape"], path["segment_length"], strict=True):
            limits.at_most(limits.LANE_LENGTH_M, length_m, "metres in one lane")
            if length_m > 0:
                along_m = np.linspace(0, length_m, 1 + int(np.ceil(length_m / _POINT_GAP_M)))[1:]
                turns = along_m * (_CURVATURE_SIGNS[letter] and _CURVATURE_SIGNS[letter] / path["radius"])
                # An arc's chord points half way through its turn, and is shorter than the arc by this sinc.
                points.append(place + along_m * np.sinc(turns / (2 * np.pi)) * np.exp(1j * (yaw + turns / 2)))
                place, yaw, turn_rad = points[-1][-1], yaw + turns[-1], turn_rad + turns[-1]
    return np.concatenate(points)[:, None].view(np.float64), turn_rad


def _usual_mark(segments: list[dict[str, str]]) -> str:
    """Return the paint that most of a divider's segments have, or "" without any."""
    return next(iter(Counter(segment["segment_type"] for segment in segments).most_common(1)), ("",))[0]


def _lane_flags(is_connector: bool, turn_rad: float, left_mark: str, right_mark: str) -> np.ndarray:
    flags = np.zeros(len(Flag), bool)
    flags[Flag.VEHICLE_LANE], flags[Flag.INTERSECTION] = True, is_connector
    flags[Flag.TURN_LEFT] = is_connector and turn_rad > _TURN_RAD
    flags[Flag.TURN_RIGHT] = is_connector and turn_rad < -_TURN_RAD
    for crossable, mark in ((Flag.LEFT_CROSSABLE, left_mark), (Flag.RIGHT_CROSSABLE, right_mark)):
        flags[crossable + (0 if "DASHED" in mark else 1 if "SOLID" in mark or "ZIGZAG" in mark else 2)] = True
    return flags
