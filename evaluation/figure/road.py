"""The map: areas, lanes, and where the whole map is at hand, their boundaries and painted marks."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from data.road_map import Element, Part
from data.scene import Scene
from data.vocabulary import PIECE_POINTS, Flag
from evaluation.figure.canvas import Canvas, Layer, Legend
from evaluation.figure.view import turn

_ROAD, _CROSSING, _LANE, _BOUNDARY = "#DADADA", "#F4F1DE", "#B4B4B4", "#9A9A9A"
_EDGE = "#707070"
_PAINTS = {"WHITE": "#FFFFFF", "YELLOW": "#E3C800", "BLUE": "#0072B2"}
_DASHED = (0, (5, 4))
_ARROW_M = np.array([[-0.6, 0.35], [0, 0], [-0.6, -0.35]])  # pointing along x
_DOUBLE_GAP_M = 0.3
_PAINT_M = 0.15
_PAINT_POINTS = (0.35, 1.5)  # the least and the most width on paper


def draw_road(canvas: Canvas, scene: Scene) -> Legend:
    legend: Legend = {}
    for name, outlines, colour in (("drivable area", scene.drivable, _ROAD), ("crossing", scene.crossings, _CROSSING)):
        if canvas.areas(outlines, Layer.AREA, color=colour, linewidth=0.5):
            legend[name] = Patch(color=colour)

    boundaries = list(_boundaries(scene))
    centre_style = {"color": _LANE, "linewidth": 0.4 if boundaries else 0.8}  # beside boundaries, they step back
    if canvas.lines(scene.lanes.xy, Layer.LANE, **centre_style):
        canvas.lines(map(_arrow, scene.lanes.xy), Layer.LANE, color=_LANE, linewidth=0.8)
        legend["lane centre"] = Line2D([], [], color=_LANE, linewidth=0.8, marker="4", markersize=8)
    if canvas.lines(_road_edges(scene), Layer.PAINT, color=_EDGE, linewidth=1):
        legend["road edge"] = Line2D([], [], color=_EDGE, linewidth=1)
    return legend | _draw_boundaries(canvas, boundaries, on_white=not scene.drivable)


def _arrow(piece: np.ndarray) -> np.ndarray:
    """At the middle of a lane piece, in its direction of travel: [points, 2] -> [3, 2]."""
    middle = PIECE_POINTS // 2
    along_x, along_y = piece[middle + 1] - piece[middle - 1]
    return piece[middle] + turn(_ARROW_M, np.arctan2(along_y, along_x))


def _road_edges(scene: Scene) -> Iterator[np.ndarray]:
    """Each [points, 2]."""
    if scene.map is not None:
        lines = scene.map.lines
        for line in np.flatnonzero(scene.map.elements.kind[lines.element] == Element.ROAD_EDGE).tolist():
            yield lines.points(line)[:, :2] - scene.origin


def _boundaries(scene: Scene) -> Iterator[tuple[np.ndarray, str]]:
    """Each boundary's points, [points, 2], and its mark. One that two lanes share comes once.

    Inside an intersection only painted ones come, since the others cross and hide the forecasts.
    """
    if scene.map is None:
        return
    elements, lines = scene.map.elements, scene.map.lines
    of_lane = np.isin(lines.part, (Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY))
    on_its_own = elements.kind[lines.element] == Element.ROAD_LINE
    in_intersection = elements.flags[lines.element, Flag.INTERSECTION]
    seen = set()
    for line in np.flatnonzero(of_lane | on_its_own).tolist():
        xy, mark = lines.points(line)[:, :2] - scene.origin, str(lines.mark[line]).upper()
        points = frozenset(map(tuple, xy.round(2).tolist()))  # the same from either end
        if len(xy) > 1 and (points, mark) not in seen and (_paint(mark) or not in_intersection[line]):
            seen.add((points, mark))
            yield xy, mark


def _draw_boundaries(canvas: Canvas, boundaries: list[tuple[np.ndarray, str]], on_white: bool) -> Legend:
    legend: Legend = {}
    unpainted = [xy for xy, mark in boundaries if not _paint(mark)]
    if canvas.lines(unpainted, Layer.LANE, color=_BOUNDARY, linewidth=0.5):
        legend["lane boundary"] = Line2D([], [], color=_BOUNDARY, linewidth=0.5)

    strokes = defaultdict(list)
    for xy, mark in boundaries:
        if colour := _paint(mark):
            pattern = _pattern(mark)
            offsets_m = [0] if len(pattern) == 1 else [_DOUBLE_GAP_M / 2, -_DOUBLE_GAP_M / 2]
            for is_dashed, offset_m in zip(pattern, offsets_m, strict=True):
                strokes[colour, is_dashed].append(_to_the_left(xy, offset_m))

    width = float(np.clip(_PAINT_M * canvas.points_per_m, *_PAINT_POINTS))
    edged = [withStroke(linewidth=width + 1.5, foreground=_LANE)]  # so that white paint shows on white paper
    for (colour, is_dashed), paths in strokes.items():
        style = {"color": colour, "linewidth": width, "linestyle": _DASHED if is_dashed else "-"}
        if canvas.lines(paths, Layer.PAINT, path_effects=edged if on_white else [], **style):
            legend["lane mark"] = Line2D([], [], color=_PAINTS["WHITE"], linewidth=width, path_effects=edged)
    return legend


def _paint(mark: str) -> str | None:
    """The colour of a mark such as DOUBLE_SOLID_YELLOW; None if it names none."""
    return next((colour for name, colour in _PAINTS.items() if name in mark), None)


def _pattern(mark: str) -> list[bool]:
    """Whether each of a mark's one or two lines is dashed, in the order in which its name gives them."""
    words = mark.split("_")
    named = [word != "SOLID" for word in words if word in ("SOLID", "DASH", "DASHED", "BROKEN")][:2] or [False]
    return named * 2 if "DOUBLE" in words and len(named) == 1 else named


def _to_the_left(xy: np.ndarray, metres: float) -> np.ndarray:
    """A parallel line: [points, 2]."""
    along_x, along_y = np.gradient(xy, axis=0).T
    angle = np.arctan2(along_y, along_x)
    return xy + metres * np.column_stack([-np.sin(angle), np.cos(angle)])
