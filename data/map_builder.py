"""Building a scene's map: the whole `RoadMap`, one element at a time, and the lane pieces that are cut from it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data import limits
from data.road_map import ABSENT, Element, Elements, Lines, Link, Links, Part, RoadMap, Signals
from data.scene import Lanes
from data.spec import DataSet, Spec, find_spec
from data.vocabulary import PIECE_POINTS, Flag
from utils.errors import UserError

_LINKED_TO = (Element.LANE, Element.ROAD_LINE, Element.ROAD_EDGE)
_NO_FLAGS = (False,) * len(Flag)
_ALL_ALONG = (ABSENT,) * 4


class MapBuilder:
    """Builds a `RoadMap`: add an element, then its lines, links and signals. Points are metres in the city frame."""

    def __init__(self) -> None:
        # Each holds a tuple a row, with the values that its `add_` method takes, after the row of their element.
        self._elements: list[tuple[Any, ...]] = []
        self._lines: list[tuple[Any, ...]] = []
        self._links: list[tuple[Any, ...]] = []
        self._signals: list[tuple[Any, ...]] = []

    def add_element(
        self,
        id: object,
        kind: Element,
        source_type: str = "",
        flags: Any = _NO_FLAGS,
        speed_limit_m_s: float = math.nan,
        interpolated: bool = False,
    ) -> None:
        self._elements.append((str(id), kind, source_type, flags, speed_limit_m_s, interpolated))

    def add_line(self, part: Part, points: Any, mark: str = "") -> None:
        """Add a line, [points, 2 or 3], to the latest element."""
        xyz = np.asarray(points, np.float64)
        if xyz.ndim != 2 or xyz.shape[1] not in (2, 3) or not len(xyz):
            raise UserError(f"a line of the map has shape {xyz.shape}; give each as [points, 2] or [points, 3]")
        if xyz.shape[1] == 2:
            xyz = np.column_stack([xyz, np.full(len(xyz), np.nan)])
        self._lines.append((self._latest, part, mark, xyz))

    def add_link(self, kind: Link, other_id: object, span: Sequence[int] | None = None) -> None:
        """Link the latest element to another, which may come later or never. Without a `span`, all along."""
        self._links.append((self._latest, kind, str(other_id), _ALL_ALONG if span is None else span))

    def add_signal(self, state: Any, stop_xyz: Any) -> None:
        """Add a signal, with its `Signal` at each step, [steps], to the latest element."""
        self._signals.append((self._latest, state, stop_xyz))

    @property
    def _latest(self) -> int:
        if not self._elements:
            raise ValueError("add an element before its lines, links and signals")
        return len(self._elements) - 1

    def build(self) -> RoadMap:
        ids, kinds, source_types, flags, speed_limits, interpolated = _columns(self._elements, 6)
        elements = Elements(
            *(np.array(ids, object), _codes(kinds), np.array(source_types, object)),
            np.array(flags, bool).reshape(len(ids), len(Flag)),
            *(np.array(speed_limits, np.float64), np.array(interpolated, bool)),
        )

        owners, parts, marks, points = _columns(self._lines, 4)
        xyz = np.ascontiguousarray(np.concatenate([np.zeros((0, 3)), *points]))
        if not (np.abs(xyz[:, :2]) < limits.COORDINATE_M).all():
            raise UserError("a line of the map has a point that is not finite or out of range")
        offsets = np.cumsum([0, *map(len, points)], dtype=np.int32)
        lines = Lines(np.array(owners, np.int32), _codes(parts), np.array(marks, object), offsets, xyz)

        # A link leads to a lane or a boundary, so a crossing or an area may share its id with one of those.
        row_of = {ids[row]: row for row in reversed(range(len(ids))) if kinds[row] in _LINKED_TO}
        owners, link_kinds, other_ids, spans = _columns(self._links, 4)
        others = np.array([row_of.get(other, ABSENT) for other in other_ids], np.int32)
        span = np.array(spans, np.int32).reshape(-1, 4)
        links = Links(np.array(owners, np.int32), _codes(link_kinds), others, np.array(other_ids, object), span)

        owners, states, stops = _columns(self._signals, 3)
        state = np.array(states, np.uint8) if states else np.zeros((0, 0), np.uint8)
        signals = Signals(np.array(owners, np.int32), state, np.array(stops, np.float64).reshape(len(stops), 3))
        return RoadMap(elements, lines, links, signals)


def _columns(rows: list[tuple[Any, ...]], count: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) or [()] * count


def _codes(members: Iterable[int]) -> np.ndarray:
    """Convert an enum's members to an array, through bytes, since NumPy is slow to read them."""
    return np.frombuffer(bytearray(members), np.uint8)


# --- From polylines to lane pieces, for all the lanes of a map at once ---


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
        """Return the points at shares of the lines' lengths, without z: [n], [n, k] or [k] -> [n, k, 2]."""
        at = self.start[line, None] + share * self.length[line, None]
        return np.stack([np.interp(at, self.arc, self.points[:, axis]) for axis in (0, 1)], -1)


def cut_lanes(lines: Polylines, flags: np.ndarray, links: Iterable[tuple[int, int]], data_ver: DataSet) -> Lanes:
    """Cut each centreline into equal pieces, in float64.

    The lanes are taken to be the map's first elements, in order. If they are not, replace the pieces' `element`.
    """
    counts = np.maximum(1, (lines.length / find_spec(data_ver).piece_length_m + 1e-7).astype(np.int64))
    limits.at_most(limits.CITY_LANES, counts.sum(), "lane pieces")
    lane = np.repeat(np.arange(len(counts)), counts)
    first = np.cumsum(counts) - counts
    within = np.arange(len(lane)) - first[lane]
    xy = lines.sample(lane, (within[:, None] + np.linspace(0, 1, PIECE_POINTS)) / counts[lane, None])
    inner = np.flatnonzero(within)
    before, after = np.array(sorted(set(links)), np.int64).reshape(-1, 2).T
    pairs = [np.stack([inner - 1, inner], 1), np.stack([(first + counts - 1)[before], first[after]], 1)]
    return Lanes(xy, flags[lane], np.concatenate(pairs).astype(np.int32), len(xy), element=lane)


def scene_lanes(
    centrelines: Sequence[np.ndarray] | np.ndarray,
    flags: np.ndarray,
    links: Iterable[tuple[int, int]],
    data_ver: DataSet,
) -> Lanes:
    """Cut one scene's own centrelines, which are measured from its origin, into pieces.

    With no `links` at all, lanes are linked where one ends at another's start.
    """
    if not len(centrelines):
        return no_lanes()
    limits.at_most(limits.SCENE_LANES, len(centrelines), "lanes")
    lines = Polylines(np.concatenate(list(centrelines)), [len(line) for line in centrelines])
    links = list(links)
    lanes = cut_lanes(lines, flags, links, data_ver)
    if not links:
        lanes = linked_by_position(lanes)
    return replace(lanes, xy=lanes.xy.astype(np.float32))


def no_lanes() -> Lanes:
    xy = np.zeros((0, PIECE_POINTS, 2), np.float32)
    return Lanes(xy, np.zeros((0, len(Flag)), bool), np.zeros((0, 2), np.int32), 0, element=np.zeros(0, int))


def linked_by_position(pieces: Lanes) -> Lanes:
    """Add a link wherever one piece ends at another's start."""
    found, lane = links_by_position(pieces.xy), np.asarray(pieces.element)
    before, after = found.T
    is_known = (lane[before] == lane[after]) & (after == before + 1)
    return replace(pieces, links=np.concatenate([pieces.links, found[~is_known]]))


def lane_links(road_map: RoadMap, lanes: np.ndarray) -> list[tuple[int, int]]:
    """Return which of these elements of a map follows which, as pairs of places in `lanes`."""
    links = road_map.links
    place = np.full(len(road_map.elements.ids) + 1, ABSENT)  # the spare entry maps ABSENT to itself
    place[lanes] = np.arange(len(lanes))
    pairs = place[np.stack([links.element, links.other], 1)]
    inside = (pairs != ABSENT).all(1)
    successors = pairs[inside & (links.kind == Link.SUCCESSOR)].tolist()
    predecessors = pairs[inside & (links.kind == Link.PREDECESSOR), ::-1].tolist()
    return [(before, after) for before, after in successors + predecessors]


def plain_lane_flags(count: int, spec: Spec) -> np.ndarray:
    """Return the flags of unmarked lanes for vehicles, [count, Flag]. A data set without marks sets none."""
    flags = np.zeros((count, len(Flag)), bool)
    flags[:, [Flag.VEHICLE_LANE, Flag.LEFT_OTHER, Flag.RIGHT_OTHER]] = bool(spec.mark_types)
    return flags


def known_links(ids: Sequence[object], successors: Iterable, predecessors: Iterable) -> list[tuple[int, int]]:
    """Return links as pairs of places in `ids`. A link to a lane that is absent is dropped."""
    place = {lane: i for i, lane in enumerate(ids)}
    forward = [(i, place[other]) for i, others in enumerate(successors) for other in others or () if other in place]
    back = [(place[other], i) for i, others in enumerate(predecessors) for other in others or () if other in place]
    return forward + back


# --- Links between lane pieces, for a map that came without any ---


GAP_M = 0.5  # a piece follows another if it begins so close to the other's end, and does not turn back
_MOST_STARTS = 16  # that are tried in one column of three grid cells, which keeps the cost linear


def links_of(links: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return lane pieces' own links, if they have any, and else those that their positions imply."""
    return links if len(links) or len(xy) < 2 else links_by_position(xy)


def links_by_position(xy: np.ndarray) -> np.ndarray:
    """Find each piece that begins where another ends: [pieces, points, 2] -> [links, 2], the earlier first."""
    points = xy[..., 0] + 1j * xy[..., 1].astype(np.float64)
    start, end = points[:, 0], points[:, -1]

    # Put the starts in a grid. Complex numbers sort by x and then by y, so a column of cells is one run.
    order = np.argsort(_cell(start), kind="stable")
    sorted_cells = _cell(start)[order]
    found = []
    for column in (-1, 0, 1):
        first = np.searchsorted(sorted_cells, _cell(end) + column - 1j)
        stop = np.searchsorted(sorted_cells, _cell(end) + column + 1j, "right")
        before, place = np.nonzero(np.arange(_MOST_STARTS) < (stop - first)[:, None])
        found.append(np.stack([before, order[first[before] + place]], 1))

    pairs = np.concatenate(found)
    before, after = pairs.T
    turn = (points[after, 1] - start[after]) * (end[before] - points[before, -2]).conj()
    follows = (np.abs(start[after] - end[before]) < GAP_M) & (turn.real > 0) & (before != after)
    return pairs[follows].astype(np.int32)


def _cell(point: np.ndarray) -> np.ndarray:
    return np.floor(point.real / GAP_M) + 1j * np.floor(point.imag / GAP_M)


CORE_RANGE_M = 100.0  # from the focal agent. A model that pays for every token keeps what lies within it


def pieces_near(middles: np.ndarray, agents_xy: np.ndarray, range_m: float) -> tuple[np.ndarray, int]:
    """Choose the pieces within `range_m` of the agents' box, those of the core first. Also returns the core's count.

    The pieces' `middles`, [pieces, 2], and `agents_xy`, [agents, 2], are measured from the scene's origin.
    """
    in_range = ((middles > agents_xy.min(0) - range_m) & (middles < agents_xy.max(0) + range_m)).all(1)
    pieces = np.flatnonzero(in_range)
    is_core = np.hypot(*middles[pieces].T) < CORE_RANGE_M
    return np.concatenate([pieces[is_core], pieces[~is_core]]), int(is_core.sum())
