"""A Waymo scenario's whole map, with its signals."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data import limits
from data.map_builder import MapBuilder
from data.readers.waymo.messages import Points
from data.road_map import ABSENT, Element, Link, Part, RoadMap, Signal, Signals
from data.spec import WAYMO
from data.vocabulary import Flag
from utils.errors import UserError
from utils.messages import as_columns

_ELEMENTS = {  # by the field of a feature that holds it
    "lane": (Element.LANE, Part.CENTRE),
    "road_line": (Element.ROAD_LINE, Part.SHAPE),
    "road_edge": (Element.ROAD_EDGE, Part.SHAPE),
    "stop_sign": (Element.STOP_SIGN, Part.SHAPE),
    "crosswalk": (Element.CROSSING, Part.OUTLINE),
    "speed_bump": (Element.SPEED_BUMP, Part.OUTLINE),
    "driveway": (Element.DRIVEWAY, Part.OUTLINE),
}
# By Waymo's numbers. Its 0, and any number that is not here, is a type that is not known.
_LANE_TYPES = {1: "FREEWAY", 2: "SURFACE_STREET", 3: "BIKE_LANE"}
_EDGE_TYPES = {1: "ROAD_EDGE_BOUNDARY", 2: "ROAD_EDGE_MEDIAN"}
_MARKS = dict(enumerate(WAYMO.mark_types, 1))
_SIGNAL_STATES = len(Signal)
_M_S_A_MPH = 0.44704


def build_road_map(scenario: Any, merged: Any, steps: int) -> RoadMap:
    """From one record, read as a `Scenario` and as a `MergedScenario`. The elements are in the file's order."""
    features = [(feature.id, *_content(feature)) for feature in scenario.features]
    limits.at_most(limits.SCENE_LANES, len(features), "map features")
    stop_signs = [content for _, field, content in features if field == "stop_sign"]
    with_stop_sign = {lane_id for sign in stop_signs for lane_id in sign.lane_ids}
    points_of = {
        field: _each_ones_points([content for _, its_field, content in features if its_field == field], merged, field)
        for field in _ELEMENTS
    }

    builder = MapBuilder()
    for feature_id, field, content in features:
        kind, part = _ELEMENTS[field]
        if kind == Element.LANE:
            _add_lane(builder, feature_id, content, feature_id in with_stop_sign)
        else:
            edge_type = _EDGE_TYPES.get(content.type, "") if kind == Element.ROAD_EDGE else ""
            builder.add_element(feature_id, kind, edge_type)
        for lane_id in content.lane_ids if kind == Element.STOP_SIGN else ():
            builder.add_link(Link.CONTROLLED_LANE, lane_id)
        if len(xyz := next(points_of[field])):
            builder.add_line(part, xyz, _MARKS.get(content.type, "") if kind == Element.ROAD_LINE else "")

    lane_rows = {feature_id: row for row, (feature_id, field, _) in enumerate(features) if field == "lane"}
    return replace(builder.build(), signals=_signals(scenario.signal_steps, lane_rows, steps))


def _content(feature: Any) -> tuple[str, Any]:
    """Which of its fields a feature has, and what that holds."""
    for field in _ELEMENTS:
        if feature.HasField(field):
            return field, getattr(feature, field)
    raise UserError(f"map feature {feature.id} is of a kind that this release does not know")


def _each_ones_points(contents: Sequence[Any], merged: Any, field: str) -> Iterator[np.ndarray]:
    """[points, 3] for each of the features of one kind."""
    offsets = [0, *itertools.accumulate(len(content.points) for content in contents)]
    together = getattr(merged.features, field).points
    if len(together.x) == len(together.y) == len(together.z) == offsets[-1]:
        xyz = np.column_stack([together.x, together.y, together.z])
    else:
        xyz = _points([point for content in contents for point in content.points])
    return (xyz[start:stop] for start, stop in itertools.pairwise(offsets))


def _points(encoded: Sequence[bytes]) -> np.ndarray:
    """[points, 3]. A writer may leave out a coordinate that is 0."""
    return as_columns(encoded, Points, absent=0.0)


def _add_lane(builder: MapBuilder, lane_id: int, lane: Any, has_stop_sign: bool) -> None:
    # A slice of a repeated field is a plain list, which is quicker to go through than the field.
    left_neighbours, right_neighbours = lane.left_neighbours[:], lane.right_neighbours[:]
    left_boundaries, right_boundaries = lane.left_boundaries[:], lane.right_boundaries[:]

    lane_type = _LANE_TYPES.get(lane.type, "")
    flags = [False] * len(Flag)
    flags[Flag.BIKE_LANE if lane_type == "BIKE_LANE" else Flag.VEHICLE_LANE] = True
    flags[Flag.TRAFFIC_CONTROL] = has_stop_sign  # a signal has a field of its own, with its state
    flags[Flag.LEFT_CROSSABLE + _mark_class(left_boundaries)] = True
    flags[Flag.RIGHT_CROSSABLE + _mark_class(right_boundaries)] = True
    flags[Flag.LEFT_NEIGHBOUR] = len(left_neighbours) > 0
    flags[Flag.RIGHT_NEIGHBOUR] = len(right_neighbours) > 0
    limit_m_s = lane.speed_limit_mph * _M_S_A_MPH or math.nan
    builder.add_element(lane_id, Element.LANE, lane_type, flags, limit_m_s, lane.interpolating)

    for kind, others in ((Link.PREDECESSOR, lane.entries[:]), (Link.SUCCESSOR, lane.exits[:])):
        for other in others:
            builder.add_link(kind, other)
    for kind, others in ((Link.LEFT_NEIGHBOUR, left_neighbours), (Link.RIGHT_NEIGHBOUR, right_neighbours)):
        for other in others:
            builder.add_link(kind, other.lane_id, (other.first, other.last, other.its_first, other.its_last))
    for kind, others in ((Link.LEFT_BOUNDARY, left_boundaries), (Link.RIGHT_BOUNDARY, right_boundaries)):
        for other in others:
            builder.add_link(kind, other.feature_id, (other.first, other.last, ABSENT, ABSENT))


def _mark_class(boundaries: Sequence[Any]) -> int:
    """Of the longest stretch on one side of a lane: 0 crossable, 1 solid or 2 other, as the flags are ordered."""
    longest = max(boundaries, key=lambda boundary: boundary.last - boundary.first, default=None)
    mark = "" if longest is None else _MARKS.get(longest.type, "")
    return 0 if mark.startswith("BROKEN") else 1 if mark.startswith("SOLID") else 2


def _signals(signal_steps: Sequence[Any], lane_rows: dict[int, int], steps: int) -> Signals:
    """One row a lane that has a signal at any step. At the other steps its state is unknown."""
    if len(signal_steps) > steps:
        raise UserError(f"it has signals for {len(signal_steps)} steps, and tracks for {steps} at most")
    states: dict[int, bytearray] = {}
    stop_points: list[bytes] = []
    for step, at_step in enumerate(signal_steps):
        for signal in at_step.signals[:]:
            lane_id, state = signal.lane_id, signal.state
            if lane_id not in states:
                states[lane_id] = bytearray(steps)
                stop_points.append(signal.stop_point)
            states[lane_id][step] = state if 0 <= state < _SIGNAL_STATES else Signal.UNKNOWN  # the numbers are the same
    stop_xyz = _points(stop_points)
    if not (np.abs(stop_xyz) < limits.COORDINATE_M).all():
        raise UserError("a signal's stop point is not finite, or out of range")
    return Signals(
        element=np.array([lane_rows.get(lane_id, ABSENT) for lane_id in states], np.int32),
        state=np.frombuffer(b"".join(states.values()), np.uint8).reshape(len(states), steps),
        stop_xyz=stop_xyz,
    )
