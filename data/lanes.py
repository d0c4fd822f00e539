"""From polylines to lane pieces, for all the lanes of a map at once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from data import limits
from data.links import links_by_position
from data.road_map import ABSENT, Link, RoadMap
from data.scene import Lanes
from data.spec import DataSet, Spec, find_spec
from data.vocabulary import PIECE_POINTS, Flag
from utils.errors import UserError
from utils.moved import moved_names

__getattr__ = moved_names(__name__)


class Polylines:
    """Many polylines laid end to end on one axis of arc length, so that one interpolation samples them all."""

    def __init__(self, points: np.ndarray, counts: Sequence[int] | np.ndarray) -> None:
        """points: [sum of counts, 2 or 3], float64."""
        if not np.all(counts):
            raise UserError("a lane has no points")
        if not (np.abs(points) < limits.COORDINATE_M).all():
            raise UserError("a lane has a point that is not finite or out of range")
        last = np.cumsum(counts) - 1
        first = last + 1 - np.asarray(counts)
        gaps = np.zeros(len(points))
        gaps[1:] = np.sqrt(np.square(np.diff(points, axis=0)).sum(1))
        gaps[first] = 1.0
        self.points, self.arc = points, np.cumsum(gaps)
        self.start, self.length = self.arc[first], self.arc[last] - self.arc[first]
        limits.at_most(limits.LANE_LENGTH_M, self.length.max(), "metres in one lane")

    def sample(self, line: np.ndarray, share: np.ndarray) -> np.ndarray:
        """Points at shares of the lines' lengths, without z: [n], [n, k] or [k] -> [n, k, 2]."""
        at = self.start[line, None] + share * self.length[line, None]
        return np.stack([np.interp(at, self.arc, self.points[:, axis]) for axis in (0, 1)], -1)


def cut_lanes(
    lines: Polylines, flags: np.ndarray, links: Iterable[tuple[int, int]], data_ver: DataSet
) -> tuple[Lanes, np.ndarray]:
    """Cut each centreline into equal pieces. Returns them, in float64, and the lane of each."""
    counts = np.maximum(1, (lines.length / find_spec(data_ver).piece_length_m + 1e-7).astype(np.int64))
    limits.at_most(limits.CITY_LANES, counts.sum(), "lane pieces")
    lane = np.repeat(np.arange(len(counts)), counts)
    first = np.cumsum(counts) - counts
    within = np.arange(len(lane)) - first[lane]
    xy = lines.sample(lane, (within[:, None] + np.linspace(0, 1, PIECE_POINTS)) / counts[lane, None])
    inner = np.flatnonzero(within)
    before, after = np.array(sorted(set(links)), np.int64).reshape(-1, 2).T
    pairs = [np.stack([inner - 1, inner], 1), np.stack([(first + counts - 1)[before], first[after]], 1)]
    return Lanes(xy, flags[lane], np.concatenate(pairs).astype(np.int32), len(xy)), lane


def scene_lanes(
    centrelines: Sequence[np.ndarray] | np.ndarray,
    flags: np.ndarray,
    links: Iterable[tuple[int, int]],
    data_ver: DataSet,
) -> Lanes:
    """The pieces of one scene's own centrelines, which are measured from its origin.

    With no `links` at all, lanes are linked where one ends at another's start.
    """
    if not len(centrelines):
        return no_lanes()
    limits.at_most(limits.SCENE_LANES, len(centrelines), "lanes")
    lines = Polylines(np.concatenate(list(centrelines)), [len(line) for line in centrelines])
    links = list(links)
    lanes, lane = cut_lanes(lines, flags, links, data_ver)
    if not links:
        lanes = linked_by_position(lanes, lane)
    return replace(lanes, xy=lanes.xy.astype(np.float32))


def no_lanes() -> Lanes:
    xy = np.zeros((0, PIECE_POINTS, 2), np.float32)
    return Lanes(xy, np.zeros((0, len(Flag)), bool), np.zeros((0, 2), np.int32), 0)


def linked_by_position(pieces: Lanes, lane: np.ndarray) -> Lanes:
    """Add a link wherever one piece ends at another's start. lane: [pieces], as from `cut_lanes`."""
    found = links_by_position(pieces.xy)
    before, after = found.T
    is_known = (lane[before] == lane[after]) & (after == before + 1)
    return replace(pieces, links=np.concatenate([pieces.links, found[~is_known]]))


def lane_links(road_map: RoadMap, lanes: np.ndarray) -> list[tuple[int, int]]:
    """Which of these elements of a map follows which, as pairs of places in `lanes`."""
    links = road_map.links
    place = np.full(len(road_map.elements.ids) + 1, ABSENT)  # the spare entry maps ABSENT to itself
    place[lanes] = np.arange(len(lanes))
    pairs = place[np.stack([links.element, links.other], 1)]
    inside = (pairs != ABSENT).all(1)
    successors = pairs[inside & (links.kind == Link.SUCCESSOR)].tolist()
    predecessors = pairs[inside & (links.kind == Link.PREDECESSOR), ::-1].tolist()
    return [(before, after) for before, after in successors + predecessors]


def plain_lane_flags(count: int, spec: Spec) -> np.ndarray:
    """The flags of unmarked lanes for vehicles, [count, Flag]. A data set without marks sets none of them."""
    flags = np.zeros((count, len(Flag)), bool)
    flags[:, [Flag.VEHICLE_LANE, Flag.LEFT_OTHER, Flag.RIGHT_OTHER]] = bool(spec.mark_types)
    return flags


def known_links(ids: Sequence[object], successors: Iterable, predecessors: Iterable) -> list[tuple[int, int]]:
    """Links as pairs of places in `ids`. A link to a lane that is absent is dropped."""
    place = {lane: i for i, lane in enumerate(ids)}
    forward = [(i, place[other]) for i, others in enumerate(successors) for other in others or () if other in place]
    back = [(place[other], i) for i, others in enumerate(predecessors) for other in others or () if other in place]
    return forward + back
