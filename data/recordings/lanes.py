"""A recording's map: a user's own centrelines, from GeoJSON or a table, cut into pieces once for all its scenes."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from data import limits
from data.map_builder import (
    MapBuilder,
    Polylines,
    cut_lanes,
    lane_links,
    links_by_position,
    no_lanes,
    pieces_near,
    plain_lane_flags,
)
from data.readers.av2 import polygons
from data.readers.files import decode, errors_name_file
from data.readers.tables import Meaning, cell_numbers, read_table, texts
from data.recordings.observations import position, refuse_degrees
from data.road_map import Element, Link, Part, RoadMap
from data.spec import Spec
from data.vocabulary import PIECE_POINTS, Flag
from utils.errors import UserError, some

_TOP_SPEED_M_S = 30.0  # a scene holds the lanes that an agent could reach at this speed,
_LEAST_RANGE_M = 100.0  # or else these


@dataclass(frozen=True)
class Roads:
    road_map: RoadMap = field(default_factory=MapBuilder().build)  # its lanes are its first elements
    centres: Sequence[np.ndarray] = ()  # of those lanes, each [points, 2] in the city frame


class PreparedMap:
    def __init__(self, roads: Roads, spec: Spec) -> None:
        count = len(roads.centres)
        flags = roads.road_map.elements.flags.copy()
        flags[:count] = _flags_for(flags[:count], spec)
        self.road_map = replace(roads.road_map, elements=replace(roads.road_map.elements, flags=flags))
        self.lanes, self._lane_of_piece = no_lanes(), np.zeros(0, int)
        if count:
            lines = Polylines(np.concatenate(list(roads.centres)), [len(line) for line in roads.centres])
            links = lane_links(self.road_map, np.arange(count))
            self.lanes, self._lane_of_piece = cut_lanes(lines, flags[:count], links, spec)
        self._middles = self.lanes.xy[:, PIECE_POINTS // 2]
        self._range_m = max(_LEAST_RANGE_M, _TOP_SPEED_M_S * spec.pred_len * spec.step_s)
        self._centre = self._middles[0] if count else np.zeros(2)
        self._drivable, self._crossings = polygons(self.road_map, self._centre)  # float32, so measured from nearby

    def around(self, origin: np.ndarray, agents_xy: np.ndarray) -> dict[str, Any]:
        """Return a scene's fields of the map, around its agents, [agents, 2], measured from `origin`."""
        shift = (self._centre - origin).astype(np.float32)
        fields: dict[str, Any] = {
            "drivable": [area + shift for area in self._drivable],
            "crossings": [crossing + shift for crossing in self._crossings],
        }
        if not len(self._middles):
            return fields | {"lanes": self.lanes, "map": self.road_map}

        pieces, core = pieces_near(self._middles - origin, agents_xy, self._range_m)
        is_kept = self.road_map.elements.kind != Element.LANE
        is_kept[self._lane_of_piece[pieces]] = True
        road_map = self.road_map.part_of_city(np.flatnonzero(is_kept))
        lanes = self.lanes.around(origin, pieces, core, road_map)
        return fields | {"lanes": lanes, "city_pieces": pieces, "map": road_map}


def _flags_for(flags: np.ndarray, spec: Spec) -> np.ndarray:
    """Return the flags, [lanes, Flag], as a model of this data set has met them: with types and marks, or without."""
    is_road_flag = np.arange(len(Flag)) <= Flag.INTERSECTION
    if not spec.mark_types:
        return flags & is_road_flag
    is_plain = ~flags[:, ~is_road_flag].any(1, keepdims=True)
    return flags | (is_plain & plain_lane_flags(len(flags), spec))


# --- From centrelines to a map ---


_END_M = 0.5  # over which the direction of a lane's start and end is taken


@dataclass(frozen=True)
class GivenLane:
    id: str
    points: np.ndarray  # [points, 2 or 3] in metres, in the direction of travel
    successors: Sequence[str] | None = None  # if not given, they are the lanes that begin where it ends
    predecessors: Sequence[str] = ()
    is_intersection: bool = False


def roads_of(lanes: Sequence[GivenLane]) -> tuple[Roads, list[str]]:
    """Build a map from centrelines. Also returns notes on how they were read."""
    if not lanes:
        return Roads(), []
    _check(lanes)
    centres = [lane.points[:, :2] for lane in lanes]
    inferred = _successors_by_position(centres)
    with_given_successor = {before for lane in lanes for before in lane.predecessors}

    builder = MapBuilder()
    for lane, found in zip(lanes, inferred, strict=True):
        flags = (np.arange(len(Flag)) == Flag.INTERSECTION) & lane.is_intersection
        builder.add_element(lane.id, Element.LANE, flags=flags)
        builder.add_line(Part.CENTRE, lane.points)
        successors = lane.successors or ()
        if lane.successors is None and lane.id not in with_given_successor:
            successors = [lanes[after].id for after in found]
        for kind, others in ((Link.SUCCESSOR, successors), (Link.PREDECESSOR, lane.predecessors)):
            for other in others:
                builder.add_link(kind, other)
    road_map = builder.build()

    absent = sorted(set(road_map.links.other_id.tolist()) - {lane.id for lane in lanes})
    return Roads(road_map, centres), [f"links lead to the lanes {some(absent)}, which are not there"] if absent else []


def _check(lanes: Sequence[GivenLane]) -> None:
    limits.at_most(limits.CITY_LANES, len(lanes), "lanes")
    seen = set()
    for lane in lanes:
        shape = lane.points.shape
        if len(shape) != 2 or shape[0] < 2 or shape[1] not in (2, 3) or not np.isfinite(lane.points[:, :2]).all():
            raise UserError(f"lane {lane.id} must have two or more points, each with a finite x and y")
        if lane.id in seen:
            raise UserError(f"two lanes have the id {lane.id}")
        seen.add(lane.id)
    refuse_degrees(np.concatenate([lane.points[:, :2] for lane in lanes]), "its lanes")


def _successors_by_position(centres: Sequence[np.ndarray]) -> list[list[int]]:
    lines = Polylines(np.concatenate(list(centres)), [len(line) for line in centres])
    near = _END_M / np.maximum(lines.length, _END_M)  # as a share of each lane
    ends = lines.sample(np.arange(len(centres)), np.stack([0 * near, near, 1 - near, 1 + 0 * near], 1))
    successors: list[list[int]] = [[] for _ in centres]
    for before, after in sorted(links_by_position(ends).tolist()):
        successors[before].append(after)
    return successors


# --- A file of centrelines: GeoJSON with a line a lane, or a table with a row a point ---


_MEANINGS = {
    "lane_id": Meaning("lane_id lane > id"),
    "x": position("x", "easting east utm_x"),
    "y": position("y", "northing north utm_y"),
    "z": position("z"),
    "order": Meaning("order point point_index point_idx sequence seq vertex > point_id index idx"),
    "successors": Meaning("successors successor successor_ids next"),
    "predecessors": Meaning("predecessors predecessor predecessor_ids"),
    "is_intersection": Meaning("is_intersection"),
}
_PROPERTIES = ("lane_id", "id", "successors", "predecessors", "is_intersection")


def read_lanes(path: Path) -> tuple[Roads, list[str]]:
    """Read a file of centrelines. Also returns notes on how it was read."""
    with errors_name_file(path):
        lanes, notes = _from_geojson(path) if path.suffix.lower() in (".geojson", ".json") else _from_table(path)
        if not lanes:
            raise UserError(f"it has no lanes{''.join(f'; {note}' for note in notes)}")
        roads, more_notes = roads_of(lanes)
    return roads, [f"in {path.name}, {note}" for note in notes + more_notes]


def _from_table(path: Path) -> tuple[list[GivenLane], list[str]]:
    """Read a table of points. A lane's are in the order of its rows, unless a column numbers them."""
    table = read_table(path, _MEANINGS)
    columns = table.columns(_MEANINGS, required=("lane_id", "x", "y"))
    found = cell_numbers(table, {name: columns[name] for name in ("x", "y", "z", "order") if name in columns})
    points = np.column_stack([found[axis] for axis in "xyz" if axis in found])
    ids = texts(columns["lane_id"])
    if (is_empty := (ids == "") | np.isnan(found["x"] + found["y"] + found.get("order", 0))).any():
        raise UserError(f"{table.place(table.frame.index[is_empty.argmax()])} lacks its lane's id, or its point")
    cells = {name: columns[name].cells.to_numpy() for name in _PROPERTIES[2:] if name in columns}

    lanes = []
    for lane_id, rows in pd.Series(ids).groupby(ids, sort=False).indices.items():
        if "order" in found:
            rows = rows[np.argsort(found["order"][rows], kind="stable")]
        properties = {name: values[rows].tolist() for name, values in cells.items()}
        lanes.append(_lane(lane_id, points[rows], properties))
    return lanes, table.unread(columns)


def _from_geojson(path: Path) -> tuple[list[GivenLane], list[str]]:
    lanes: list[GivenLane] = []
    other_shapes: Counter[str] = Counter()
    other_properties: dict[str, None] = {}
    try:
        content = json.loads(decode(limits.read_bytes(path, limits.CITY_BYTES)))
        for number, feature in enumerate(content.get("features", [content])):
            geometry = feature.get("geometry", feature) or {"type": "empty"}
            properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
            if geometry["type"] not in ("LineString", "MultiLineString"):
                other_shapes[geometry["type"]] += 1
                continue
            other_properties |= dict.fromkeys(name for name in properties if name not in _PROPERTIES)
            names = (properties.get("lane_id"), properties.get("id"), feature.get("id"), number)
            lane_id = _as_id(next(name for name in names if name is not None))
            lines = [geometry["coordinates"]] if geometry["type"] == "LineString" else geometry["coordinates"]
            lanes += _lanes_of_feature(lane_id, lines, properties)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"truncated, or not GeoJSON with a LineString for each lane ({error})") from error
    notes = [f"{count} {shape} features are not read" for shape, count in other_shapes.items()]
    return lanes, notes + ([f"the properties {some(other_properties)} are not read"] if other_properties else [])


def _lanes_of_feature(lane_id: str, lines: list[Any], properties: dict[str, Any]) -> list[GivenLane]:
    """Make a lane of each line of a feature. Several are linked by position."""
    if len(lines) == 1:
        return [_lane(lane_id, np.array(lines[0], np.float64), properties)]
    if properties.get("successors") or properties.get("predecessors"):
        raise UserError(f"lane {lane_id} has links, and {len(lines)} lines. Give each line a feature of its own")
    unlinked = {"is_intersection": properties.get("is_intersection")}
    return [_lane(f"{lane_id}/{part}", np.array(line, np.float64), unlinked) for part, line in enumerate(lines)]


def _lane(lane_id: str, points: np.ndarray, properties: dict[str, Any]) -> GivenLane:
    successors = properties.get("successors")
    is_intersection = any(word.lower() in ("true", "yes", "1") for word in _words(properties.get("is_intersection")))
    return GivenLane(
        id=lane_id,
        points=points,
        successors=None if successors is None else _words(successors),
        predecessors=_words(properties.get("predecessors")),
        is_intersection=is_intersection,
    )


def _words(value: Any) -> list[str]:
    """Return the distinct ids in a list, or in text such as "4;7" or "[4, 7]"."""
    if isinstance(value, list | np.ndarray):
        return list(dict.fromkeys(word for item in value for word in _words(item)))
    return [] if pd.isna(value) else re.findall(r"[^\s,;|\[\]'\"]+", _as_id(value))


def _as_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
