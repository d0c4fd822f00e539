"""Building a `RoadMap` one element at a time, as a reader meets them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from data import limits
from data.road_map import ABSENT, Element, Elements, Lines, Link, Links, Part, RoadMap, Signals
from data.vocabulary import Flag
from utils.errors import UserError

_LINKED_TO = (Element.LANE, Element.ROAD_LINE, Element.ROAD_EDGE)
_NO_FLAGS = (False,) * len(Flag)


class _Element(msgspec.Struct, gc=False):
    id: str
    kind: Element
    source_type: str
    flags: Any
    speed_limit_m_s: float
    interpolated: bool


class _Line(msgspec.Struct, gc=False):
    element: int
    part: Part
    mark: str
    xyz: np.ndarray


class _Link(msgspec.Struct, gc=False):
    element: int
    kind: Link
    other_id: str
    span: Sequence[int] | None


class _Signal(msgspec.Struct, gc=False):
    element: int
    state: Any
    stop_xyz: Any


class MapBuilder:
    """Add an element, then its lines, links and signals. Points are in metres, in the city frame."""

    def __init__(self) -> None:
        self._elements: list[_Element] = []
        self._lines: list[_Line] = []
        self._links: list[_Link] = []
        self._signals: list[_Signal] = []

    def add_element(
        self,
        id: object,
        kind: Element,
        source_type: str = "",
        flags: Any = _NO_FLAGS,
        speed_limit_m_s: float = math.nan,
        interpolated: bool = False,
    ) -> None:
        self._elements.append(_Element(str(id), kind, source_type, flags, speed_limit_m_s, interpolated))

    def add_line(self, part: Part, points: Any, mark: str = "") -> None:
        """points: [points, 2 or 3]."""
        xyz = np.asarray(points, np.float64)
        if xyz.ndim != 2 or xyz.shape[1] not in (2, 3) or not len(xyz):
            raise UserError(f"a line of the map has shape {xyz.shape}; give each as [points, 2] or [points, 3]")
        if xyz.shape[1] == 2:
            xyz = np.column_stack([xyz, np.full(len(xyz), np.nan)])
        self._lines.append(_Line(self._latest, part, mark, xyz))

    def add_link(self, kind: Link, other_id: object, span: Sequence[int] | None = None) -> None:
        """The other element may be added later, or never. Without a `span`, the link holds all along."""
        self._links.append(_Link(self._latest, kind, str(other_id), span))

    def add_signal(self, state: Any, stop_xyz: Any) -> None:
        """state: [steps] of Signal."""
        self._signals.append(_Signal(self._latest, state, stop_xyz))

    def build(self) -> RoadMap:
        return RoadMap(self._build_elements(), self._build_lines(), self._build_links(), self._build_signals())

    @property
    def _latest(self) -> int:
        if not self._elements:
            raise ValueError("add an element before its lines, links and signals")
        return len(self._elements) - 1

    def _build_elements(self) -> Elements:
        rows = self._elements
        return Elements(
            ids=np.array([row.id for row in rows], object),
            kind=_codes(row.kind for row in rows),
            source_type=np.array([row.source_type for row in rows], object),
            flags=np.array([row.flags for row in rows], bool).reshape(len(rows), len(Flag)),
            speed_limit_m_s=np.array([row.speed_limit_m_s for row in rows], np.float64),
            interpolated=np.array([row.interpolated for row in rows], bool),
        )

    def _build_lines(self) -> Lines:
        rows = self._lines
        xyz = np.ascontiguousarray(np.concatenate([np.zeros((0, 3)), *(row.xyz for row in rows)]))
        if not (np.abs(xyz[:, :2]) < limits.COORDINATE_M).all():
            raise UserError("a line of the map has a point that is not finite or out of range")
        return Lines(
            element=np.array([row.element for row in rows], np.int32),
            part=_codes(row.part for row in rows),
            mark=np.array([row.mark for row in rows], object),
            offsets=np.cumsum([0, *(len(row.xyz) for row in rows)], dtype=np.int32),
            xyz=xyz,
        )

    def _build_links(self) -> Links:
        rows = self._links
        # A link leads to a lane or a boundary, so a crossing or an area may share its id with one of those.
        row_of: dict[str, int] = {}
        for number, element in enumerate(self._elements):
            if element.kind in _LINKED_TO:
                row_of.setdefault(element.id, number)
        span = np.full((len(rows), 4), ABSENT, np.int32)
        has_span = np.array([row.span is not None for row in rows], bool)
        span[has_span] = np.array([row.span for row in rows if row.span is not None], np.int32).reshape(-1, 4)
        return Links(
            element=np.array([row.element for row in rows], np.int32),
            kind=_codes(row.kind for row in rows),
            other=np.array([row_of.get(row.other_id, ABSENT) for row in rows], np.int32),
            other_id=np.array([row.other_id for row in rows], object),
            span=span,
        )

    def _build_signals(self) -> Signals:
        rows = self._signals
        return Signals(
            element=np.array([row.element for row in rows], np.int32),
            state=np.array([row.state for row in rows], np.uint8) if rows else np.zeros((0, 0), np.uint8),
            stop_xyz=np.array([row.stop_xyz for row in rows], np.float64).reshape(len(rows), 3),
        )


def _codes(members: Iterable[int]) -> np.ndarray:
    """Through bytes, since NumPy is slow to read the members of an enum."""
    return np.frombuffer(bytearray(members), np.uint8)
