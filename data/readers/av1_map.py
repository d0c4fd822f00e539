"""Argoverse 1 city maps."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

import numpy as np

from data import limits
from data.lanes import Polylines, cut_lanes, known_links
from data.map_builder import MapBuilder
from data.readers.av1_files import find_map, read_boxes
from data.readers.reading import blame
from data.road_map import Element, Link, Part, RoadMap
from data.scene import Lanes
from data.spec import AV1
from data.vocabulary import Flag
from utils.errors import UserError
from utils.moved import moved_names

__getattr__ = moved_names(__name__)
CORE_RANGE_M = 80.0
AGENT_RANGE_M = 60.0
_HALF_LANE_M = 1.9
_PAIRS_AT_ONCE = 2**21  # of an agent and a piece, which bounds the memory


class CityMap:
    """A city's lane pieces, and the search for those that a scene needs."""

    def __init__(
        self, lanes: Lanes, boxes: np.ndarray, road_map: RoadMap | None = None, piece_lane: np.ndarray | None = None
    ) -> None:
        """boxes: [pieces, 4], the (xmin, ymin, xmax, ymax) of each piece's lane; piece_lane: its row in `road_map`."""
        self.lanes, self.road_map = lanes, road_map
        self._boxes = np.ascontiguousarray(boxes.T)
        self._piece_lane = piece_lane

    def whole_lanes(self, pieces: np.ndarray) -> RoadMap | None:
        """The uncut lanes that these pieces come from."""
        if self.road_map is None or self._piece_lane is None:
            return None
        is_used = np.zeros(len(self.road_map.elements.ids), bool)
        is_used[self._piece_lane[pieces]] = True
        return self.road_map.part_of_city(is_used.nonzero()[0].astype(np.int32))

    def select(self, agents_xy: np.ndarray) -> tuple[np.ndarray, int]:
        """The pieces around the first agent (the core), then those near any other; and the size of the core."""
        near = np.flatnonzero(_meets(self._boxes, agents_xy.min(0), agents_xy.max(0)))
        core = _meets(self._boxes[:, near], agents_xy[0], agents_xy[0])
        rest = near[~core]
        middle = self.lanes.xy[rest, 5] - agents_xy[0]
        offsets = agents_xy - agents_xy[0]
        is_near = np.zeros(len(rest), bool)
        for block in np.array_split(offsets, 1 + len(offsets) * len(rest) // _PAIRS_AT_ONCE):
            squared = np.square(middle[:, 0] - block[:, :1]) + np.square(middle[:, 1] - block[:, 1:])
            is_near |= (squared < AGENT_RANGE_M**2).any(0)
        pieces = np.concatenate([near[core], rest[is_near]])
        return pieces.astype(np.int32), int(core.sum())


def _meets(boxes: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    low, high = low - CORE_RANGE_M, high + CORE_RANGE_M
    return (boxes[2] >= low[0]) & (boxes[3] >= low[1]) & (boxes[0] <= high[0]) & (boxes[1] <= high[1])


@dataclass
class Way:
    """A lane as the map's file gives it. The tags' values are in lower case."""

    id: str
    nodes: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    links: dict[str, list[str]] = field(default_factory=lambda: {"successor": [], "predecessor": []})

    def flags(self) -> list[bool]:
        found = {
            Flag.TURN_LEFT: self.tags.get("turn_direction") == "left",
            Flag.TURN_RIGHT: self.tags.get("turn_direction") == "right",
            Flag.TRAFFIC_CONTROL: self.tags.get("has_traffic_control") == "true",
            Flag.INTERSECTION: self.tags.get("is_intersection") == "true",
            Flag.LEFT_NEIGHBOUR: self.tags.get("l_neighbor_id", "none") != "none",
            Flag.RIGHT_NEIGHBOUR: self.tags.get("r_neighbor_id", "none") != "none",
        }
        return [found.get(flag, False) for flag in Flag]


def read_city(map_dir: Path, city: str) -> CityMap:
    path = find_map(map_dir, city)
    official_boxes = read_boxes(path, city)
    with blame(path):
        nodes, ways = _parse(limits.read_bytes(path, limits.CITY_BYTES))
        try:
            centrelines = [np.array([nodes[node] for node in way.nodes]).reshape(-1, 3) for way in ways]
        except KeyError as error:
            raise UserError(f"a lane uses node {error}, which is not in the file") from error
        return build_city(ways, centrelines, official_boxes)


def build_city(ways: list[Way], centrelines: list[np.ndarray], official_boxes: dict[str, np.ndarray]) -> CityMap:
    """centrelines: [points, 3] for each way. A lane that has no official box gets one around its centreline."""
    points = np.concatenate(centrelines)[:, :2]
    counts = np.array([len(centreline) for centreline in centrelines])
    ids = [way.id for way in ways]
    links = known_links(ids, (way.links["successor"] for way in ways), (way.links["predecessor"] for way in ways))
    flags = np.array([way.flags() for way in ways])
    lanes, lane = cut_lanes(Polylines(points, counts), flags, links, AV1)

    first = np.cumsum(counts) - counts
    low, high = np.minimum.reduceat(points, first), np.maximum.reduceat(points, first)
    widened = np.hstack([low - _HALF_LANE_M, high + _HALF_LANE_M])
    boxes = np.array([official_boxes.get(name, box) for name, box in zip(ids, widened, strict=True)])
    return CityMap(lanes, boxes[lane], _road_map(ways, centrelines, flags), lane)


def _road_map(ways: list[Way], centrelines: list[np.ndarray], flags: np.ndarray) -> RoadMap:
    builder = MapBuilder()
    for way, centreline, way_flags in zip(ways, centrelines, flags, strict=True):
        builder.add_element(way.id, Element.LANE, flags=way_flags)
        builder.add_line(Part.CENTRE, centreline)
        for kind, key in ((Link.PREDECESSOR, "predecessor"), (Link.SUCCESSOR, "successor")):
            for other in way.links[key]:
                builder.add_link(kind, other)
        for kind, key in ((Link.LEFT_NEIGHBOUR, "l_neighbor_id"), (Link.RIGHT_NEIGHBOUR, "r_neighbor_id")):
            if way.tags.get(key, "none") != "none":
                builder.add_link(kind, way.tags[key])
    return builder.build()


def _parse(raw: bytes) -> tuple[dict[str, tuple[float, float, float]], list[Way]]:
    nodes: dict[str, tuple[float, float, float]] = {}
    ways: list[Way] = []
    depth = 0

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        limits.at_most(limits.XML_DEPTH, depth, "levels of nesting")
        if name == "node":
            height = float(attributes.get("height") or "nan")
            nodes[attributes["id"]] = float(attributes["x"]), float(attributes["y"]), height
        elif name == "way":
            ways.append(Way(attributes["lane_id"]))
            limits.at_most(limits.CITY_LANES, len(ways), "lanes")
        elif name == "nd" and ways:
            ways[-1].nodes.append(attributes["ref"])
        elif name == "tag" and ways and attributes["k"] in ways[-1].links:
            ways[-1].links[attributes["k"]].append(attributes["v"])
        elif name == "tag" and ways:
            ways[-1].tags[attributes["k"]] = attributes["v"].lower()

    def end(_: str) -> None:
        nonlocal depth
        depth -= 1

    def refuse_entity(*_: object) -> None:
        raise UserError("it declares XML entities, which a map has no use for and we do not expand")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler, parser.EntityDeclHandler = start, end, refuse_entity
    try:
        parser.Parse(raw, True)
    except expat.ExpatError as error:
        raise UserError(f"truncated or not XML ({error})") from error
    except KeyError as error:
        raise UserError(f"the element on line {parser.CurrentLineNumber} lacks the attribute {error}") from error
    if not ways:
        raise UserError("it has no lanes")
    return nodes, ways
