"""Maps as data sets and simulators give them: Lanelet2, SUMO's networks, and highD's lane markings."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.sax import SAXException

import numpy as np

from data.map_builder import Polylines
from data.recordings.projection import Projection, optional_package
from data.road_map import Element, Link, Part
from data.vocabulary import Flag
from utils.errors import UserError


@dataclass(frozen=True)
class GivenLane:
    id: str
    points: np.ndarray  # [points, 2 or 3] in metres, in the direction of travel
    successors: Sequence[str] | None = None  # if not given, they are the lanes that begin where it ends
    predecessors: Sequence[str] = ()
    flags: Sequence[Flag] = ()  # beside those that the fields below imply
    source_type: str = ""  # this and the marks have Argoverse 2's names, which its models know
    boundaries: Sequence[tuple[np.ndarray, str]] = ()  # the left and the right, each with its mark
    neighbours: Mapping[Link, str] = field(default_factory=dict)
    speed_limit_m_s: float = math.nan


class Feature(NamedTuple):
    """An element of a map that is no lane."""

    id: str
    kind: Element
    lines: Mapping[Part, np.ndarray]


GivenMap = tuple[list[GivenLane], list[Feature]]
_TURNS = {"left": [Flag.TURN_LEFT], "right": [Flag.TURN_RIGHT], "l": [Flag.TURN_LEFT], "r": [Flag.TURN_RIGHT]}


# --- Lanelet2. A lanelet is a stretch of lane between a left and a right way, and a way is a list of nodes ---


_LANE_TYPES = dict.fromkeys(("road", "highway", "play_street", "emergency_lane", "exit"), "VEHICLE")
_LANE_TYPES |= {"bicycle_lane": "BIKE", "bus_lane": "BUS"}
_MARKS = {"dashed": "DASHED", "solid": "SOLID", "solid_solid": "DOUBLE_SOLID"}
_MARKS |= {"dashed_solid": "DASH_SOLID", "solid_dashed": "SOLID_DASH"}  # the way's left side is named first
_FEATURES = dict.fromkeys(("curbstone", "road_border", "guard_rail"), Element.ROAD_EDGE)
_FEATURES |= {"stop_line": Element.STOP_LINE}
_SPEED_UNITS = {"": 1 / 3.6, "kmh": 1 / 3.6, "mph": 0.44704, "ms": 1.0, "mps": 1.0}
_CENTRE_SPACING_M = 1.0


class _Way(NamedTuple):
    id: str
    nodes: list[str]
    xy: np.ndarray  # [nodes, 2]
    tags: dict[str, str]
    is_reversed: bool = False

    def reversed(self) -> "_Way":
        return _Way(self.id, self.nodes[::-1], self.xy[::-1], self.tags, not self.is_reversed)


def read_lanelet2(path: Path, projection: Projection) -> GivenMap:
    root = ElementTree.parse(path).getroot()
    nodes, way_nodes, relations = (
        {one.attrib["id"]: one for one in root.iter(tag) if one.get("action") != "delete"}
        for tag in ("node", "way", "relation")
    )
    lanelets = {key: one for key, one in relations.items() if _tags(one).get("type") == "lanelet"}
    if not lanelets:
        raise UserError("it has no lanelets. For a plain OpenStreetMap file, make a network with SUMO's netconvert")
    try:
        places = dict(zip(nodes, _places(list(nodes.values()), projection), strict=True))
        ways = {}
        for key, way in way_nodes.items():
            names = [node.attrib["ref"] for node in way.iter("nd")]
            ways[key] = _Way(key, names, np.array([places[name] for name in names]), _tags(way))
        features = [
            Feature(key, _FEATURES[way.tags["type"]], {Part.SHAPE: way.xy})
            for key, way in ways.items()
            if way.tags.get("type") in _FEATURES and way.nodes
        ]
        bounds = {}  # by lane: its lanelet, and its left and right ways in the direction of travel
        for key, lanelet in lanelets.items():
            left, right = _aligned(
                *(_joined([ways[ref] for ref in _members(lanelet, side)]) for side in ("left", "right"))
            )
            if (subtype := _tags(lanelet).get("subtype", "road")) == "crosswalk":
                features.append(Feature(key, Element.CROSSING, {Part.FIRST_EDGE: left.xy, Part.SECOND_EDGE: right.xy}))
            elif subtype in _LANE_TYPES:
                bounds[key] = lanelet, left, right
                if _tags(lanelet).get("one_way") in ("no", "false"):
                    bounds[f"{key}/back"] = lanelet, right.reversed(), left.reversed()
    except KeyError as error:
        raise UserError(f"a lanelet, a way or a node lacks {error}, or the file does") from error
    return _lanelet_lanes(bounds, relations), features


def _tags(element: ElementTree.Element) -> dict[str, str]:
    return {tag.get("k", ""): tag.get("v", "") for tag in element.iter("tag")}


def _members(relation: ElementTree.Element, role: str) -> list[str]:
    return [member.attrib["ref"] for member in relation.iter("member") if member.get("role") == role]


def _places(nodes: list[ElementTree.Element], projection: Projection) -> np.ndarray:
    """Return the nodes in metres, [nodes, 2]. Autoware's have those beside their degrees."""
    tags = [_tags(node) for node in nodes]
    if all("local_x" in own for own in tags):
        return np.array([(own["local_x"], own["local_y"]) for own in tags], np.float64)
    return projection.to_metres(np.array([(node.attrib["lon"], node.attrib["lat"]) for node in nodes], np.float64))


def _joined(ways: list[_Way]) -> _Way:
    """Return a lanelet's bound, which a few maps give as several ways that meet at their ends."""
    if not ways or min(len(way.nodes) for way in ways) < 2:
        raise UserError("a lanelet lacks its left or its right way, or has one with fewer than two nodes")
    whole, *rest = ways
    while rest:
        pairs = [(a, b) for a in (whole, whole.reversed()) for way in rest for b in (way, way.reversed())]
        if not (meeting := [(a, b) for a, b in pairs if a.nodes[-1] == b.nodes[0]]):
            raise UserError(f"the ways {whole.id} and {rest[0].id} bound one side of a lanelet, and do not meet")
        first, then = meeting[0]
        whole = first._replace(nodes=first.nodes + then.nodes[1:], xy=np.concatenate([first.xy, then.xy[1:]]))
        rest = [way for way in rest if way.id != then.id]
    return whole


def _aligned(left: _Way, right: _Way) -> tuple[_Way, _Way]:
    """Turn two ways, which may be drawn in either direction, so that both run with `left` on the left."""
    ends = left.xy[[0, -1]]
    if np.hypot(*(ends - right.xy[[-1, 0]]).T).sum() < np.hypot(*(ends - right.xy[[0, -1]]).T).sum():
        right = right.reversed()
    x, y = (np.concatenate([right.xy, left.xy[::-1]]) - ends[0]).T
    is_anticlockwise = (x * np.roll(y, -1) - y * np.roll(x, -1)).sum() > 0  # by the sign of the outline's area
    return (left, right) if is_anticlockwise else (left.reversed(), right.reversed())


def _lanelet_lanes(bounds: Mapping[str, tuple[Any, _Way, _Way]], relations: Mapping[str, Any]) -> list[GivenLane]:
    """Make the lanes. A successor starts at both of a lane's end nodes, and a neighbour shares one of its ways."""
    starting_at, beside = defaultdict(list), defaultdict(list)
    for key, (_, left, right) in bounds.items():
        starting_at[left.nodes[0], right.nodes[0]].append(key)
        beside[left.id, left.is_reversed].append(key)  # by the way, and by whether the lane lies on its left
        beside[right.id, not right.is_reversed].append(key)
    lanes = []
    for key, (lanelet, left, right) in bounds.items():
        tags, lines = _tags(lanelet), Polylines(np.concatenate([left.xy, right.xy]), [len(left.xy), len(right.xy)])
        shares = np.linspace(0, 1, int(lines.length.max() / _CENTRE_SPACING_M) + 2)
        is_inside = "turn_direction" in tags or left.tags.get("type") == right.tags.get("type") == "virtual"
        others = beside[left.id, not left.is_reversed], beside[right.id, right.is_reversed]
        rules = [_tags(relations[ref]) for ref in _members(lanelet, "regulatory_element") if ref in relations]
        limits = [rule.get("sign_type", "") for rule in rules if rule.get("subtype") == "speed_limit"]
        lane = GivenLane(
            id=key,
            points=lines.sample(np.arange(2), shares).mean(0),
            successors=starting_at[left.nodes[-1], right.nodes[-1]],
            flags=[Flag.INTERSECTION] * is_inside + _TURNS.get(tags.get("turn_direction", ""), []),
            source_type=_LANE_TYPES[tags.get("subtype", "road")],
            boundaries=[(left.xy, _mark(left, not left.is_reversed)), (right.xy, _mark(right, right.is_reversed))],
            neighbours={side: ids[0] for side, ids in zip(_SIDES, others, strict=True) if ids},
            speed_limit_m_s=_speed(tags.get("speed_limit") or "".join(limits[:1])),
        )
        lanes.append(lane)
    return lanes


_SIDES = (Link.LEFT_NEIGHBOUR, Link.RIGHT_NEIGHBOUR)


def _mark(way: _Way, is_seen_from_right: bool) -> str:
    """Name a way's paint. Of a double line, the half that is nearer to the lane is named first."""
    halves = way.tags.get("subtype", "").split("_")[:: -1 if is_seen_from_right else 1]
    if not way.tags.get("type", "").startswith("line_") or "_".join(halves) not in _MARKS:
        return "NONE" if way.tags else "UNKNOWN"
    return f"{_MARKS['_'.join(halves)]}_{'YELLOW' if way.tags.get('color') == 'yellow' else 'WHITE'}"


def _speed(text: str) -> float:
    """Return a limit such as `15mph`, `50 km/h` or `50` in m/s. The number of a traffic sign gives NaN."""
    found = re.fullmatch(r"(\d+\.?\d*)([a-z]*)", re.sub(r"[\s/]", "", text.lower()))
    return float(found[1]) * _SPEED_UNITS.get(found[2], math.nan) if found else math.nan


# --- SUMO. An edge has lanes side by side. Those inside a junction carry its connections ---


_VEHICLE_CLASSES = {"passenger": "VEHICLE", "truck": "VEHICLE", "bus": "BUS", "bicycle": "BIKE"}
_SHORTEST_M = 0.2  # SUMO gives a lane of no length 0.1 m


def read_sumo(path: Path) -> GivenMap:
    sumolib = optional_package("sumolib")
    try:
        network = sumolib.net.readNet(str(path), withInternal=True, withFoes=False, lxml=False)
    except (KeyError, IndexError, AttributeError, SAXException) as error:
        raise UserError(f"truncated, or not a network as SUMO writes it ({error})") from error
    every = {lane.getID(): lane for edge in network.getEdges() for lane in edge.getLanes()}
    shapes = {key: np.array(lane.getShape(), np.float64).reshape(-1, 2) for key, lane in every.items()}
    types = {key: [name for kind, name in _VEHICLE_CLASSES.items() if lane.allows(kind)] for key, lane in every.items()}
    kept = {key for key in every if types[key] and np.hypot(*np.diff(shapes[key], axis=0).T).sum() > _SHORTEST_M}

    def successors(key: str, passed: frozenset[str] = frozenset()) -> list[str]:
        """Follow a lane's connections, through the lanes that have no length."""
        ahead = {link.getViaLaneID() or link.getToLane().getID() for link in every[key].getOutgoing()} - passed
        through = [successors(one, passed | {one}) for one in ahead - kept if types[one]]
        return sorted((ahead & kept).union(*through))

    lanes, features = [], []
    for key, lane in every.items():
        edge, xy = lane.getEdge(), shapes[key]
        if edge.getFunction() == "crossing":
            edges = (
                np.array(sumolib.geomhelper.move2side(lane.getShape(), side * lane.getWidth())) for side in (-0.5, 0.5)
            )
            features.append(
                Feature(key, Element.CROSSING, dict(zip((Part.FIRST_EDGE, Part.SECOND_EDGE), edges, strict=True)))
            )
        if key not in kept:
            continue
        neighbours = {}
        for other in edge.getLanes():
            if abs(other.getIndex() - lane.getIndex()) == 1 and other.getID() in kept:
                (ahead_x, ahead_y), (x, y) = xy[1] - xy[0], shapes[other.getID()][0] - xy[0]
                neighbours[_SIDES[int(ahead_x * y < ahead_y * x)]] = other.getID()  # lane 0 may be on either side
        turn = "".join(link.getDirection().lower() for link in lane.getOutgoing()[:1])
        flags = [Flag.INTERSECTION, *_TURNS.get(turn, [])] if edge.getFunction() == "internal" else []
        lanes.append(GivenLane(key, xy, successors(key), (), flags, types[key][0], (), neighbours, lane.getSpeed()))
    return lanes, features


# --- highD: a straight motorway along x, whose lanes lie between the y values of its markings ---


def highd_lanes(upper: Sequence[float], lower: Sequence[float], start_m: float, end_m: float) -> list[GivenLane]:
    """Make the lanes, with y turned to point up. The upper ones run towards -x, and each side's begin at the left."""
    lanes = []
    for name, marks, x in (
        ("upper", sorted(upper)[::-1], [end_m, start_m]),
        ("lower", sorted(lower), [start_m, end_m]),
    ):
        lines = [np.column_stack([x, [-y, -y]]) for y in marks]
        paint = ["SOLID_WHITE", *["DASHED_WHITE"] * (len(marks) - 2), "SOLID_WHITE"]
        for number, (left, right) in enumerate(pairwise(zip(lines, paint, strict=False))):
            beside = zip(_SIDES, (number - 1, number + 1), strict=True)
            neighbours = {side: f"{name}{other}" for side, other in beside if 0 <= other < len(marks) - 1}
            centre = (left[0] + right[0]) / 2
            lanes.append(GivenLane(f"{name}{number}", centre, (), (), (), "VEHICLE", (left, right), neighbours))
    return lanes
