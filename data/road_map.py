"""The whole map as its source gives it: nothing is cut, resampled or rounded.

It is four tables of flat arrays. An element (a lane, a crossing, ...) owns lines, links to other elements and signals,
and each of those names its owner by the owner's row among the elements. The names of the fields are stored in the
feature store, so they must not change, and a new field needs a default.
"""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np

from utils.arrays import described, shapes

ABSENT = -1  # in place of a row or a point number that does not exist


class Element(IntEnum):
    LANE = 0
    CROSSING = 1
    DRIVABLE_AREA = 2
    ROAD_LINE = 3
    ROAD_EDGE = 4
    STOP_SIGN = 5
    SPEED_BUMP = 6
    DRIVEWAY = 7
    STOP_LINE = 5  # an area to stop at. It is a second name, since the number of kinds may set a layer's width


class Part(IntEnum):
    """What a line is to its element."""

    CENTRE = 0
    LEFT_BOUNDARY = 1
    RIGHT_BOUNDARY = 2
    FIRST_EDGE = 3  # of a crossing that is given as two edges
    SECOND_EDGE = 4
    OUTLINE = 5  # of an area; it is not closed by repeating its first point
    SHAPE = 6  # the element itself: a road line, a road edge, or the one point of a sign
    HOLE = 6  # in the outline before it; a second name, like STOP_LINE


class Link(IntEnum):
    """What the other element is to this one. A link does not imply its reverse."""

    PREDECESSOR = 0
    SUCCESSOR = 1
    LEFT_NEIGHBOUR = 2
    RIGHT_NEIGHBOUR = 3
    LEFT_BOUNDARY = 4  # where a boundary is an element of its own
    RIGHT_BOUNDARY = 5
    CONTROLLED_LANE = 6  # of a stop sign


class Signal(IntEnum):
    UNKNOWN = 0
    ARROW_STOP = 1
    ARROW_CAUTION = 2
    ARROW_GO = 3
    STOP = 4
    CAUTION = 5
    GO = 6
    FLASHING_STOP = 7
    FLASHING_CAUTION = 8


@dataclass(frozen=True)
class Elements:
    ids: np.ndarray  # [elements] of str, the source's own
    kind: np.ndarray  # [elements] of Element
    source_type: np.ndarray  # [elements] of str, such as "BIKE"; "" where the source has none
    flags: np.ndarray  # [elements, Flag]
    speed_limit_m_s: np.ndarray  # [elements]; NaN where the source has none
    interpolated: np.ndarray  # [elements]; whether the source made a lane up to join two others


@dataclass(frozen=True)
class Lines:
    element: np.ndarray  # [lines], rising
    part: np.ndarray  # [lines] of Part
    mark: np.ndarray  # [lines] of str: the paint, such as "DASHED_WHITE"; "" where the source has none
    offsets: np.ndarray  # [lines + 1]: line i is xyz[offsets[i] : offsets[i + 1]]
    xyz: np.ndarray  # [points, 3] float64, in the city frame; z is NaN where the source has none

    def points(self, line: int) -> np.ndarray:
        """Return one line's points: [points, 3]."""
        return self.xyz[self.offsets[line] : self.offsets[line + 1]]

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each line's lowest and highest x and y: each [lines, 2]."""
        xy, starts = self.xyz[:, :2], self.offsets[:-1]
        return np.minimum.reduceat(xy, starts), np.maximum.reduceat(xy, starts)


@dataclass(frozen=True)
class Links:
    element: np.ndarray  # [links]
    kind: np.ndarray  # [links] of Link
    other: np.ndarray  # [links]: the other element's row, or ABSENT if it lies outside this map
    other_id: np.ndarray  # [links] of str
    span: np.ndarray  # [links, 4]: where it holds, as the first and last point of each; ABSENT for all along


@dataclass(frozen=True)
class Signals:
    element: np.ndarray  # [signals]: the lane that each controls, or ABSENT if it lies outside this map
    state: np.ndarray  # [signals, steps] of Signal
    stop_xyz: np.ndarray  # [signals, 3] float64, in the city frame


@dataclass(frozen=True)
class RoadMap:
    elements: Elements
    lines: Lines
    links: Links
    signals: Signals
    city_elements: np.ndarray | None = None  # where this is a part of a city's map: its elements' rows there

    def __repr__(self) -> str:
        tables = {"elements": self.elements, "lines": self.lines, "links": self.links, "signals": self.signals}
        lines = [f"{name}: {shapes(vars(table))}" for name, table in tables.items()]
        return described(self, f"of {len(self.elements.ids)} elements", lines)

    def line(self, element: int, part: Part) -> np.ndarray | None:
        """Return the points of one of an element's lines, [points, 3], or None if the source does not give it."""
        found = np.flatnonzero((self.lines.element == element) & (self.lines.part == part))
        return self.lines.points(found[0]) if len(found) else None

    def part_of_city(self, chosen: np.ndarray) -> "RoadMap":
        """Take the elements in these rows, which must rise, with all that they own."""
        new_row = np.full(len(self.elements.ids) + 1, ABSENT, np.int32)  # the spare entry maps ABSENT to itself
        new_row[chosen] = np.arange(len(chosen))

        def owned(table: Any) -> np.ndarray:
            return np.flatnonzero(new_row.take(table.element) != ABSENT)

        lines = _take_lines(self.lines, owned(self.lines))
        links = _take(self.links, owned(self.links))
        signals = _take(self.signals, owned(self.signals))
        return RoadMap(
            elements=_take(self.elements, chosen),
            lines=replace(lines, element=new_row[lines.element]),
            links=replace(links, element=new_row[links.element], other=new_row[links.other]),
            signals=replace(signals, element=new_row[signals.element]),
            city_elements=chosen,
        )


def _take(table: Any, rows: np.ndarray) -> Any:
    return type(table)(*(getattr(table, field.name).take(rows, 0) for field in fields(table)))


def _take_lines(lines: Lines, rows: np.ndarray) -> Lines:
    starts = lines.offsets[rows]
    counts = lines.offsets[rows + 1] - starts
    offsets = np.append(0, counts.cumsum()).astype(np.int32)
    points = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
    return Lines(lines.element[rows], lines.part[rows], lines.mark[rows], offsets, lines.xyz.take(points, 0))


@dataclass(frozen=True)
class DrivableRaster:
    """A city's drivable area as a picture, which is how Argoverse 1 gives it."""

    drivable: np.ndarray  # [rows, columns] of bool
    city_to_cell: np.ndarray  # [3, 3]: takes a city's (x, y, 1) to a cell's (column, row, 1)

    def contains(self, xy: np.ndarray) -> np.ndarray:
        """Whether points in the city frame are drivable: [..., 2] -> [...].

        As in the official scorer, points are first rounded to whole metres, and row 0 and column 0 lie outside.
        """
        cell = np.trunc(np.round(xy) @ self.city_to_cell[:2, :2].T + self.city_to_cell[:2, 2])
        column, row = cell[..., 0], cell[..., 1]
        rows, columns = self.drivable.shape
        inside = (row > 0) & (row < rows) & (column > 0) & (column < columns)
        inside[inside.copy()] = self.drivable[row[inside].astype(int), column[inside].astype(int)]
        return inside
