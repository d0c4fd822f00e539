"""A recording's map, from a user's own centrelines or a map's file, cut into pieces once for all its scenes."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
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
    scene_lanes,
)
from data.readers.av2 import lane_flags, polygons
from data.readers.files import decode, errors_name_file
from data.readers.source import stamp
from data.readers.tables import Meaning, as_one, cell_numbers, read_table, texts
from data.recordings.layouts import xml_root
from data.recordings.maps import Feature, GivenLane, read_lanelet2, read_sumo
from data.recordings.observations import PLACE, positions_in
from data.recordings.projection import Projection
from data.road_map import Element, Link, Part, RoadMap
from data.spec import Spec
from data.vocabulary import PIECE_POINTS, Flag
from utils.errors import UserError, some

LanesGiven = str | Path | Sequence[Any]  # a file, or centrelines of [points, 2] in the direction of travel
_TOP_SPEED_M_S = 30.0  # a scene holds the lanes that an agent could reach at this speed,
_LEAST_RANGE_M = 100.0  # or else these
_SAMPLE_M = 1.0


@dataclass(frozen=True)
class Roads:
    road_map: RoadMap = field(default_factory=MapBuilder().build)  # its lanes are its first elements
    centres: Sequence[np.ndarray] = ()  # of those lanes, each [points, 2] in the city frame
    notes: Sequence[str] = ()  # on what was not read
    _prepared: dict[Spec, "PreparedMap"] = field(default_factory=dict)

    @cached_property
    def lines(self) -> Polylines:
        return Polylines(np.concatenate(list(self.centres)), [len(line) for line in self.centres])

    @cached_property
    def samples(self) -> np.ndarray:
        """Points along the lanes, and their directions, as complex numbers: [points, 2]."""
        if not len(self.centres):
            return np.zeros((0, 2), complex)
        counts = (self.lines.length / _SAMPLE_M).astype(int) + 1
        line = np.arange(len(counts)).repeat(counts)
        start = (np.arange(len(line)) - line.searchsorted(line))[:, None]
        ends = self.lines.sample(line, (start + [0, 1]) / counts[line, None]) @ [1, 1j]
        return np.column_stack([ends.mean(1), ends[:, 1] - ends[:, 0]])

    def prepared(self, spec: Spec) -> "PreparedMap":
        if spec not in self._prepared:
            self._prepared[spec] = PreparedMap(self, spec)
        return self._prepared[spec]

    def map_for(self, spec: Spec) -> RoadMap:
        """Return the map with its lanes' flags as a model of this data set has met them: with marks, or without."""
        flags, count = self.road_map.elements.flags.copy(), len(self.centres)
        is_road_flag = np.arange(len(Flag)) <= Flag.INTERSECTION
        is_plain = ~flags[:count, ~is_road_flag].any(1, keepdims=True)
        flags[:count] |= is_plain & plain_lane_flags(count, spec)
        flags[:count] &= is_road_flag | bool(spec.mark_types)
        return replace(self.road_map, elements=replace(self.road_map.elements, flags=flags))

    def whole(self, origin: np.ndarray, spec: Spec) -> dict[str, Any]:
        """Return the fields of a scene that has all of this map, measured from `origin`."""
        road_map, lanes = self.map_for(spec), np.arange(len(self.centres))
        centres = [line - origin for line in self.centres]
        pieces = scene_lanes(centres, road_map.elements.flags[lanes], lane_links(road_map, lanes), spec)
        return {"lanes": pieces, "map": road_map, "crossings": polygons(road_map, origin)[1]}


class PreparedMap:
    def __init__(self, roads: Roads, spec: Spec) -> None:
        count, self.road_map, self.lanes = len(roads.centres), roads.map_for(spec), no_lanes()
        if count:
            links = lane_links(self.road_map, np.arange(count))
            self.lanes = cut_lanes(roads.lines, self.road_map.elements.flags[:count], links, spec)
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
        is_kept[np.asarray(self.lanes.element)[pieces]] = True
        road_map = self.road_map.part_of_city(np.flatnonzero(is_kept))
        lanes = self.lanes.around(origin, pieces, core, road_map)
        return fields | {"lanes": lanes, "city_pieces": pieces, "map": road_map}


# --- From centrelines to a map ---


_END_M = 0.5  # over which the direction of a lane's start and end is taken
_DEGREES_LONG = 0.1  # lanes that are usually shorter than this are not in metres
_NO_ROADS = Roads()


def roads_of(lanes: Sequence[GivenLane], features: Sequence[Feature] = (), notes: Sequence[str] = ()) -> Roads:
    """Build a map from lanes in metres, and its other features."""
    if not lanes:
        return _NO_ROADS
    centres = [lane.points[:, :2] for lane in lanes]
    with_given_successor = {before for lane in lanes for before in lane.predecessors}
    builder = MapBuilder()
    for lane, found in zip(lanes, _successors_by_position(centres), strict=True):
        flags = np.zeros(len(Flag), bool)
        if lane.source_type:
            flags[lane_flags(lane.source_type, *(mark for _, mark in lane.boundaries))] = True
        flags[[*lane.flags, *(Flag[side.name] for side in lane.neighbours)]] = True
        builder.add_element(lane.id, Element.LANE, lane.source_type, flags, lane.speed_limit_m_s)
        builder.add_line(Part.CENTRE, lane.points)
        for part, (points, mark) in zip((Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY), lane.boundaries, strict=False):
            builder.add_line(part, points, mark)
        successors = lane.successors or ()
        if lane.successors is None and lane.id not in with_given_successor:
            successors = [lanes[after].id for after in found]
        links = [(Link.SUCCESSOR, other) for other in successors] + [
            (Link.PREDECESSOR, one) for one in lane.predecessors
        ]
        for kind, other in [*links, *lane.neighbours.items()]:
            builder.add_link(kind, other)
    for feature in features:
        builder.add_element(feature.id, feature.kind)
        for part, points in feature.lines.items():
            builder.add_line(part, points)
    road_map = builder.build()
    if absent := sorted(set(road_map.links.other_id.tolist()) - {lane.id for lane in lanes}):
        notes = [*notes, f"links lead to the lanes {some(absent)}, which are not there"]
    return Roads(road_map, centres, notes)


def _in_metres(lanes: Sequence[GivenLane], projection: Projection) -> Sequence[GivenLane]:
    """Check a user's own centrelines, and project them if they are longitudes and latitudes."""
    limits.at_most(limits.CITY_LANES, len(lanes), "lanes")
    seen = set()
    for lane in lanes:
        shape = lane.points.shape
        if len(shape) != 2 or shape[0] < 2 or shape[1] not in (2, 3) or not np.isfinite(lane.points[:, :2]).all():
            raise UserError(f"lane {lane.id} must have two or more points, each with a finite x and y")
        if lane.id in seen:
            raise UserError(f"two lanes have the id {lane.id}")
        seen.add(lane.id)
    if not lanes or np.median([np.ptp(lane.points[:, :2], axis=0).max() for lane in lanes]) > _DEGREES_LONG:
        return lanes
    xy = projection.to_metres(np.concatenate([lane.points[:, :2] for lane in lanes]))
    lines = np.split(xy, np.cumsum([len(lane.points) for lane in lanes])[:-1])
    return [replace(one, points=np.hstack([line, one.points[:, 2:]])) for one, line in zip(lanes, lines, strict=True)]


def _successors_by_position(centres: Sequence[np.ndarray]) -> list[list[int]]:
    lines = Polylines(np.concatenate(list(centres)), [len(line) for line in centres])
    near = _END_M / np.maximum(lines.length, _END_M)  # as a share of each lane
    ends = lines.sample(np.arange(len(centres)), np.stack([0 * near, near, 1 - near, 1 + 0 * near], 1))
    successors: list[list[int]] = [[] for _ in centres]
    for before, after in sorted(links_by_position(ends).tolist()):
        successors[before].append(after)
    return successors


# --- A file of lanes: a map's, or GeoJSON with a line a lane, or a table with a row a point ---


_MEANINGS = PLACE | {
    "lane_id": Meaning("lane_id lane > id"),
    "road_id": Meaning("road_id"),  # within which lanes are numbered, as in OpenDRIVE
    "order": Meaning("order point point_index point_idx sequence seq vertex > point_id index idx"),
    "successors": Meaning("successors successor successor_ids next"),
    "predecessors": Meaning("predecessors predecessor predecessor_ids"),
    "is_intersection": Meaning("is_intersection"),
}
_PROPERTIES = ("lane_id", "id", "successors", "predecessors", "is_intersection")
_DOUBLING_BACK_RAD = np.radians(150)


def roads_from(lanes: LanesGiven, projection: Projection = Projection()) -> Roads:  # noqa: B008
    """Read a file of lanes, or take centrelines. Degrees become metres by the tracks' `projection`."""
    if isinstance(lanes, str | Path):
        return _read_roads(Path(lanes), Path(lanes).absolute(), stamp(Path(lanes)), projection)
    given = [GivenLane(str(number), np.asarray(line, np.float64)) for number, line in enumerate(lanes)]
    return roads_of(_in_metres(given, projection))


@lru_cache(maxsize=1)  # so that recordings share one map
def _read_roads(path: Path, _place: Path, _stamp: object, projection: Projection) -> Roads:
    with errors_name_file(path):
        root, notes = xml_root(path), list[str]()
        if root is None:
            lanes, notes = (
                _from_geojson(path) if path.suffix.lower() in (".geojson", ".json") else (_from_table(path), [])
            )
            lanes, features = list(_in_metres(lanes, projection)), list[Feature]()
        elif root in ("osm", "net"):
            lanes, features = read_lanelet2(path, projection) if root == "osm" else read_sumo(path)
        else:
            raise UserError(f"it is XML with the root <{root}>. Of maps in XML, we read Lanelet2 and SUMO's networks")
        if not lanes:
            raise UserError(f"it has no lanes{''.join(f'; {note}' for note in notes)}")
        return roads_of(lanes, features, [f"in {path.name}, {note}" for note in notes])


def _from_table(path: Path) -> list[GivenLane]:
    """Read a table of points. A lane's are in the order of its rows, unless a column numbers them."""
    table = as_one(read_table(path, _MEANINGS))
    columns = table.find(_MEANINGS, {})
    positions_in(columns, {})
    if absent := [key for key in ("lane_id", "x", "y") if key not in columns]:
        raise UserError(f"no column {some(absent)} among {some(table.frame, 20)}")
    found = cell_numbers(table, {name: columns[name] for name in ("x", "y", "z", "order") if name in columns})
    points, ids = np.column_stack([found[axis] for axis in "xyz" if axis in found]), texts(columns["lane_id"])
    table.refuse(ids == "", columns["lane_id"], ", so the row lacks its lane")
    for name in found.keys() - {"z"}:
        table.refuse(np.isnan(found[name]), columns[name], ". Is the file truncated?")
    if "road_id" in columns and (roads := texts(columns["road_id"])).groupby(ids).nunique().max() > 1:
        ids = roads + "/" + ids
    cells = {name: columns[name].cells.to_numpy() for name in _PROPERTIES[2:] if name in columns}

    lanes = []
    for lane_id, rows in ids.groupby(ids, sort=False).indices.items():
        if "order" in found:
            rows = rows[np.argsort(found["order"][rows], kind="stable")]
        moves = np.diff(points[rows, :2] @ [1, 1j])
        moves = moves[np.abs(moves) > np.abs(moves).mean() / 4] if len(moves) else moves
        if (np.abs(np.angle(moves[1:] / moves[:-1])) > _DOUBLING_BACK_RAD).any():
            raise UserError(f"lane {lane_id} doubles back. Do lanes share an id, or are its points out of order?")
        lanes.append(_lane(lane_id, points[rows], {name: values[rows].tolist() for name, values in cells.items()}))
    return lanes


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
        flags=[Flag.INTERSECTION] * is_intersection,
    )


def _words(value: Any) -> list[str]:
    """Return the distinct ids in a list, or in text such as "4;7" or "[4, 7]"."""
    if isinstance(value, list | np.ndarray):
        return list(dict.fromkeys(word for item in value for word in _words(item)))
    return [] if pd.isna(value) else re.findall(r"[^\s,;|\[\]'\"]+", _as_id(value))


def _as_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
