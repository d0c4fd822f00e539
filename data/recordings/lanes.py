"""A user's own centrelines as a map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data import limits
from data.lanes import Polylines
from data.links import links_by_position
from data.map_builder import MapBuilder
from data.recordings.plausible import refuse_degrees
from data.recordings.roads import Roads
from data.road_map import Element, Link, Part
from data.vocabulary import Flag
from utils.errors import UserError, some

_END_M = 0.5  # over which the direction of a lane's start and end is taken


@dataclass(frozen=True)
class Lane:
    id: str
    points: np.ndarray  # [points, 2 or 3] in metres, in the direction of travel
    successors: Sequence[str] | None = None  # if not given, they are the lanes that begin where it ends
    predecessors: Sequence[str] = ()
    is_intersection: bool = False


def roads_of(lanes: Sequence[Lane]) -> tuple[Roads, list[str]]:
    """And notes on how the lanes were read."""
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


def _check(lanes: Sequence[Lane]) -> None:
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
