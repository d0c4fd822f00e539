"""The parts of a scene's figure, which `plot.py` puts together.

The colours are Okabe and Ito's, which colour-blind readers can tell apart, and no meaning rests on colour alone.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from data.road_map import Element, Part, Signal
from data.scene import Scene, select_agents
from data.spec import steps_in
from data.vocabulary import PIECE_POINTS, Flag, Kind, Role, Sketch
from evaluation.forecast import Forecast
from evaluation.metrics.displacement import errors_m
from utils.arrays import last_seen

# --- Which part of a scene is shown, and which way up ---


_ROAD_VIEW_M = (22.0, 8.0)  # the least radius of a view, and its margin
_OPEN_VIEW_M = (4.0, 1.0)  # the same, where there is no map to show
_DIRECTION_S = 0.8  # before and after a step, over which an agent's direction is taken
_MOVING_M = 2.5  # over that time. A slower vehicle's direction is mostly noise


@dataclass(frozen=True)
class Viewport:
    """A square of the scene, after it has been turned about its origin."""

    centre: np.ndarray  # [2], after the turn
    radius_m: float  # half of its side
    turn_rad: float  # anticlockwise

    def shown(self, xy: np.ndarray) -> np.ndarray | None:
        """Return these points, [points, 2], after the turn; or None if the box around them lies outside the square."""
        turned = turn(xy, self.turn_rad)
        offsets = turned - self.centre
        meets = (offsets.min(0) < self.radius_m).all() and (offsets.max(0) > -self.radius_m).all()
        return turned if meets else None


def turn(xy: np.ndarray, angle_rad: float) -> np.ndarray:
    """Turn points, [..., 2], anticlockwise about the origin."""
    cos, sin = np.cos(angle_rad), np.sin(angle_rad)
    return xy @ np.array([[cos, sin], [-sin, cos]])


def choose_view(scene: Scene, forecasts: Sequence[Forecast], zoom: float, heading_up: bool) -> Viewport:
    """Choose a square around the scored agents' tracks and the focal agent's modes."""
    tracks = scene.tracks
    turn_rad = 0.0
    if heading_up:
        now = int(last_seen(tracks.valid[0, : scene.obs_len]))
        turn_rad = np.pi / 2 - heading(scene, 0, now)

    shows_worlds = scene.spec.agents == "focal" and any(has_worlds(forecast) for forecast in forecasts)
    scored = select_agents(scene, "scored" if shows_worlds else scene.spec.agents)
    modes = [forecast.take([tracks.ids[0]]).xy.reshape(-1, 2) - scene.origin for forecast in forecasts]
    points = np.concatenate([tracks.xy[scored][tracks.valid[scored]], *modes])
    points = turn(points, turn_rad) if len(points) else np.zeros((1, 2))

    least_m, margin_m = _ROAD_VIEW_M if len(scene.lanes.xy) or scene.drivable else _OPEN_VIEW_M
    radius_m = max(least_m, np.ptp(points, axis=0).max() / 2 + margin_m)
    return Viewport((points.min(0) + points.max(0)) / 2, radius_m / zoom, turn_rad)


def has_worlds(forecast: Forecast) -> bool:
    """Whether a forecast ties several agents' modes together."""
    return forecast.joint and len(forecast.track_ids) > 1


def heading(scene: Scene, agent: int, step: int) -> float:
    """Return an agent's heading in radians: the measured one; else its motion's; else the nearest lane's."""
    tracks, lanes = scene.tracks, scene.lanes.xy
    if tracks.heading is not None:
        return float(tracks.heading[agent, step])
    reach = steps_in(_DIRECTION_S, scene.spec.step_s)
    near = slice(max(step - reach, 0), step + reach + 1)
    path = tracks.xy[agent, near][tracks.valid[agent, near]]
    if not len(path):
        return 0.0
    if np.hypot(*(path[-1] - path[0])) < _MOVING_M and len(lanes):
        squared_m = np.square(lanes - tracks.xy[agent, step]).sum(-1)  # [pieces, points]
        path = lanes[squared_m.min(1).argmin()]
    along_x, along_y = path[-1] - path[0]
    return float(np.arctan2(along_y, along_x))


# --- A panel, and the figure that holds the panels ---


Legend = dict[str, Artist]  # a sample of each thing that was drawn, by its label
POINTS_PER_INCH = 72
_TRUETYPE = 42  # Matplotlib's default is Type 3, which publishers refuse
_NOTEBOOK_DPI = 90
_SCALE_LENGTHS_M = np.outer(10.0 ** np.arange(-3, 5), [1, 2, 5]).ravel()


class ZOrder(IntEnum):
    """The layers of a panel, from the bottom up."""

    AREA = 0
    LANE = 1
    PAINT = 2
    OTHERS_PATH = 3
    OTHERS_TRUTH = 4
    OTHERS_BODY = 5
    FOCAL_PATH = 6
    FOCAL_TRACK = 7
    FOCAL_BODY = 8
    END_POINT = 9
    LABEL = 10


class SceneFigure(Figure):
    """A figure whose text is saved as text, and which a notebook shows without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with rc_context({"pdf.fonttype": _TRUETYPE, "ps.fonttype": _TRUETYPE, "svg.fonttype": "none"}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=_NOTEBOOK_DPI)
        return picture.getvalue()


@dataclass(frozen=True)
class Canvas:
    """One panel. It takes metres from the scene's origin, and leaves out what is not in view, to keep files small.

    Each method returns whether any of it is in view.
    """

    axes: Axes
    view: Viewport
    points_per_m: float  # the scale on paper, in the unit of line widths

    def lines(self, paths: Iterable[np.ndarray], layer: ZOrder, **style: Any) -> bool:
        """Draw paths, each [points, 2]."""
        visible = self._visible(path for path in paths if len(path) > 1)
        if visible:
            self.axes.add_collection(LineCollection(visible, zorder=layer, **style), autolim=False)
        return bool(visible)

    def areas(self, outlines: Iterable[np.ndarray], layer: ZOrder, **style: Any) -> bool:
        """Fill outlines, each [points, 2]."""
        visible = self._visible(outline for outline in outlines if len(outline))
        if visible:
            self.axes.add_collection(PolyCollection(visible, zorder=layer, **style), autolim=False)
        return bool(visible)

    def points(self, places: Iterable[np.ndarray], layer: ZOrder, **style: Any) -> bool:
        """Mark places, each [2]."""
        visible = self._visible(place[None] for place in places)
        if visible:
            self.axes.plot(*np.concatenate(visible).T, linestyle="", zorder=layer, **style)
        return bool(visible)

    def _visible(self, shapes: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return the shapes that are in view, as they are drawn. Each is [points, 2]."""
        return [shape for shape in map(self.view.shown, shapes) if shape is not None]


def frame(axes: Axes, view: Viewport, inches: float) -> Canvas:
    """Fit the axes to the view, with a scale bar in place of ticks."""
    left, bottom = view.centre - view.radius_m
    right, top = view.centre + view.radius_m
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", xticks=[], yticks=[])
    axes.spines[:].set_color("#BDBDBD")

    metres = max(_SCALE_LENGTHS_M[view.radius_m / 2 > _SCALE_LENGTHS_M], default=view.radius_m / 2)
    x, y = view.centre - 0.92 * view.radius_m
    axes.plot([x, x + metres], [y, y], color="black", linewidth=2, solid_capstyle="butt", zorder=ZOrder.LABEL)
    axes.text(x, y + 0.03 * view.radius_m, f"{metres:g} m", fontsize=9, zorder=ZOrder.LABEL)
    return Canvas(axes, view, POINTS_PER_INCH * inches / (2 * view.radius_m))


# --- The map: areas, lanes, boundaries and painted marks ---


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
        if canvas.areas(outlines, ZOrder.AREA, color=colour, linewidth=0.5):
            legend[name] = Patch(color=colour)

    boundaries = list(_boundaries(scene))
    centre_style = {"color": _LANE, "linewidth": 0.4 if boundaries else 0.8}  # beside boundaries, they step back
    if canvas.lines(scene.lanes.xy, ZOrder.LANE, **centre_style):
        canvas.lines(map(_arrow, scene.lanes.xy), ZOrder.LANE, color=_LANE, linewidth=0.8)
        legend["lane centre"] = Line2D([], [], color=_LANE, linewidth=0.8, marker="4", markersize=8)
    if canvas.lines(_road_edges(scene), ZOrder.PAINT, color=_EDGE, linewidth=1):
        legend["road edge"] = Line2D([], [], color=_EDGE, linewidth=1)
    return legend | _draw_boundaries(canvas, boundaries, on_white=not scene.drivable)


def _arrow(piece: np.ndarray) -> np.ndarray:
    """Return an arrowhead at the middle of a lane piece, in its direction of travel: [points, 2] -> [3, 2]."""
    middle = PIECE_POINTS // 2
    along_x, along_y = piece[middle + 1] - piece[middle - 1]
    return piece[middle] + turn(_ARROW_M, np.arctan2(along_y, along_x))


def _road_edges(scene: Scene) -> Iterator[np.ndarray]:
    """Yield the edges of the road, each [points, 2]. The outlines of areas count, if those are not filled in."""
    if scene.map is not None:
        lines = scene.map.lines
        is_edge = (Element.ROAD_EDGE, Element.DRIVABLE_AREA) if not scene.drivable else Element.ROAD_EDGE
        for line in np.flatnonzero(np.isin(scene.map.elements.kind[lines.element], is_edge)).tolist():
            yield lines.points(line)[:, :2] - scene.origin


def _boundaries(scene: Scene) -> Iterator[tuple[np.ndarray, str]]:
    """Yield each lane boundary's points, [points, 2], and its mark. One that two lanes share comes once.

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
    if canvas.lines(unpainted, ZOrder.LANE, color=_BOUNDARY, linewidth=0.5):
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
        if canvas.lines(paths, ZOrder.PAINT, path_effects=edged if on_white else [], **style):
            legend["lane mark"] = Line2D([], [], color=_PAINTS["WHITE"], linewidth=width, path_effects=edged)
    return legend


def _paint(mark: str) -> str | None:
    """Return the colour of a mark such as DOUBLE_SOLID_YELLOW, or None if it names none."""
    return next((colour for name, colour in _PAINTS.items() if name in mark), None)


def _pattern(mark: str) -> list[bool]:
    """Whether each of a mark's one or two lines is dashed, in the order in which its name gives them."""
    words = mark.split("_")
    named = [word != "SOLID" for word in words if word in ("SOLID", "DASH", "DASHED", "BROKEN")][:2] or [False]
    return named * 2 if "DOUBLE" in words and len(named) == 1 else named


def _to_the_left(xy: np.ndarray, metres: float) -> np.ndarray:
    """Return a parallel line, `metres` to the left: [points, 2]."""
    along_x, along_y = np.gradient(xy, axis=0).T
    angle = np.arctan2(along_y, along_x)
    return xy + metres * np.column_stack([-np.sin(angle), np.cos(angle)])


# --- Traffic signals and stop signs ---


_RED = "#D7191C"
_SIGNALS = {  # a marker as well as a colour, for readers who cannot tell red from green
    "signal: stop": ((Signal.STOP, Signal.ARROW_STOP, Signal.FLASHING_STOP), _RED, "s"),
    "signal: caution": ((Signal.CAUTION, Signal.ARROW_CAUTION, Signal.FLASHING_CAUTION), "#FFC20A", "d"),
    "signal: go": ((Signal.GO, Signal.ARROW_GO), "#3DDC5A", "P"),
}


def draw_signs(canvas: Canvas, scene: Scene, step: int | None) -> Legend:
    """Draw signals and stop signs as they stand now, or at `step`."""
    state = scene.lanes.signals_by(scene.obs_len - 1 if step is None else step)
    marks = {
        label: (scene.lanes.xy[np.isin(state, states), 0], colour, marker)
        for label, (states, colour, marker) in _SIGNALS.items()
    }
    if scene.map is not None:
        lines = scene.map.lines
        of_stop_sign = (scene.map.elements.kind[lines.element] == Element.STOP_SIGN) & (lines.part == Part.SHAPE)
        marks["stop sign"] = lines.xyz[lines.offsets[:-1][of_stop_sign], :2] - scene.origin, _RED, "8"

    legend: Legend = {}
    for label, (places, colour, marker) in marks.items():
        style: dict[str, Any] = {"marker": marker, "color": colour, "markersize": 5, "mec": "black", "mew": 0.4}
        if canvas.points(places, ZOrder.OTHERS_BODY, **style):
            legend[label] = Line2D([], [], linestyle="", **style)
    return legend


# --- The agents: bodies, histories and true futures ---


_FOCAL, _HISTORY = "#E69F00", "#0072B2"
_TRUTH: dict[str, Any] = {"color": "black", "linestyle": (0, (2, 1.5))}
_CAR = np.array([[-0.5, -0.5], [0.32, -0.5], [0.5, 0], [0.32, 0.5], [-0.5, 0.5]])  # in lengths and widths
_BODIES = {Kind.VEHICLE: ((4.4, 1.9), "#8795A1"), Kind.BUS: ((11.0, 2.6), "#4F5D68")}  # size in metres, and colour
_MARKERS = {
    Kind.PEDESTRIAN: ("o", "#4F5D68"),
    Kind.CYCLIST: ("^", "#4F5D68"),
    Kind.MOTORCYCLIST: ("D", "#4F5D68"),
    Kind.UNKNOWN: ("X", "#8795A1"),
    Kind.OTHER: ("s", "#8795A1"),
}


def draw_agents(canvas: Canvas, scene: Scene, step: int | None, predicted: Iterable[str] = ()) -> Legend:
    """Draw the agents as they stand now, with their whole futures; or at `step`, with their futures until then.

    The tracks in `predicted` get their true futures, as the scored ones do.
    """
    tracks, now = scene.tracks, scene.obs_len - 1
    shown = now if step is None else step
    others = [agent for agent in range(1, len(tracks.ids)) if tracks.valid[agent, now]]

    def path(agent: int, first: int, last: int) -> np.ndarray:
        return tracks.xy[agent, first : last + 1][tracks.valid[agent, first : last + 1]]

    legend = _draw_focal_body(canvas, scene, shown)
    legend |= _draw_other_bodies(canvas, scene, [agent for agent in others if tracks.valid[agent, shown]], shown)

    histories = [path(agent, 0, min(now, shown)) for agent in (0, *others)]
    canvas.lines(histories[:1], ZOrder.FOCAL_TRACK, color=_HISTORY, linewidth=2)
    canvas.lines(histories[1:], ZOrder.OTHERS_PATH, color=_HISTORY, linewidth=0.8, alpha=0.55)
    legend["history"] = Line2D([], [], color=_HISTORY, linewidth=2)

    with_truth = (tracks.role <= Role.SCORED) | np.isin(tracks.ids, list(predicted))
    last = scene.spec.steps - 1 if step is None else step
    futures = [path(agent, now, last) for agent in (0, *others) if agent == 0 or with_truth[agent]]
    canvas.lines(futures[:1], ZOrder.FOCAL_TRACK, linewidth=1.4, **_TRUTH)
    canvas.lines(futures[1:], ZOrder.OTHERS_TRUTH, linewidth=0.7, **_TRUTH)
    if scene.labelled:
        legend["truth"] = Line2D([], [], marker="*", markersize=8, **_TRUTH)
    if scene.labelled and step is None:
        canvas.points(futures[0][-1:], ZOrder.LABEL, marker="*", color="black", markersize=11, mec="white", mew=0.5)
    return legend


def _draw_focal_body(canvas: Canvas, scene: Scene, step: int) -> Legend:
    """Draw the focal agent where it was last seen, up to `step`."""
    kind = Kind(scene.tracks.kind[0])
    last_seen_at = np.flatnonzero(scene.tracks.valid[0, : step + 1])[-1:]  # [1], or [0] before its first
    if kind in _MARKERS:
        style: dict[str, Any] = {"marker": _MARKERS[kind][0], "color": _FOCAL, "markersize": 7, "mec": "black"}
        canvas.points(scene.tracks.xy[0, last_seen_at], ZOrder.FOCAL_BODY, **style)
        return {"focal agent": Line2D([], [], linestyle="", **style)}
    outlines = [_outline(scene, 0, seen) for seen in last_seen_at]
    canvas.areas(outlines, ZOrder.FOCAL_BODY, facecolor=_FOCAL, edgecolor="black", linewidth=0.7)
    return {"focal agent": Patch(facecolor=_FOCAL, edgecolor="black")}


def _draw_other_bodies(canvas: Canvas, scene: Scene, agents: list[int], step: int) -> Legend:
    legend: Legend = {}
    for kind in Kind:
        of_kind = [agent for agent in agents if scene.tracks.kind[agent] == kind]
        if kind in _MARKERS:
            marker, colour = _MARKERS[kind]
            style: dict[str, Any] = {"marker": marker, "color": colour, "markersize": 6, "mec": "white", "mew": 0.6}
            if canvas.points(scene.tracks.xy[of_kind, step], ZOrder.OTHERS_BODY, **style):
                legend[kind.name.lower()] = Line2D([], [], linestyle="", **style)
        else:
            _, colour = _BODIES[kind]
            outlines = [_outline(scene, agent, step) for agent in of_kind]
            if canvas.areas(outlines, ZOrder.OTHERS_BODY, facecolor=colour, edgecolor="white", linewidth=0.7):
                legend[kind.name.lower()] = Patch(color=colour)
    return legend


def _outline(scene: Scene, agent: int, step: int) -> np.ndarray:
    """Return an agent's outline, [points, 2], at its measured size, or else at the usual size of its kind."""
    tracks = scene.tracks
    size_m: Any = _BODIES[Kind(tracks.kind[agent])][0]
    if tracks.size is not None and (tracks.size[agent, step, :2] > 0).all():
        size_m = tracks.size[agent, step, :2]
    return tracks.xy[agent, step] + turn(_CAR * size_m, heading(scene, agent, step))


# --- A forecast: each agent's own modes, or the worlds of a joint one ---


PROBABILITY_COLOURS = LinearSegmentedColormap.from_list("modes", [(0, "#F5B971"), (0.35, "#D55E00"), (1, "#5E2000")])
_OTHERS_BEST, _OTHERS_REST = "#009E73", "#7FCEB9"
_WORLD_COLOURS = ("#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#332288")
_WORLD_MARKERS = ("o", "s", "^", "D", "v", "P")
MOST_WORLDS = len(_WORLD_COLOURS)  # that one panel can tell apart
_WHITE_EDGE: dict[str, Any] = {"markeredgecolor": "white", "markeredgewidth": 0.5}


def draw_modes(canvas: Canvas, scene: Scene, forecast: Forecast, other_modes: int) -> Legend:
    """Draw all modes of the focal agent, shaded by probability, and the most probable of the others in view.

    `forecast` has the focal agent first, and its modes in order of probability.
    """
    paths = forecast.xy - scene.origin  # [agents, modes, steps, 2]
    for path, prob in zip(paths[0, ::-1], forecast.prob[0, ::-1], strict=True):  # the most probable on top
        colour = PROBABILITY_COLOURS(prob)
        canvas.lines([path], ZOrder.FOCAL_PATH, color=colour, linewidth=2)
        canvas.points(path[-1:], ZOrder.END_POINT, marker="o", color=colour, markersize=5 + 5 * prob, **_WHITE_EDGE)
    legend: Legend = {"forecast": Line2D([], [], color=PROBABILITY_COLOURS(0.35), linewidth=2, marker="o")}

    starts_in_view = np.array([canvas.view.shown(modes[0, :1]) is not None for modes in paths[1:]], bool)
    others = paths[1:][starts_in_view, :other_modes]  # a path from outside would have no agent to belong to
    best, rest = others[:, :1], others[:, 1:]
    rest_label = "others' mode 2" if rest.shape[1] == 1 else f"others' modes 2 to {1 + rest.shape[1]}"
    rest_style: dict[str, Any] = {"color": _OTHERS_REST, "linewidth": 0.7, "marker": "o", "markersize": 3.5}
    best_style: dict[str, Any] = {"color": _OTHERS_BEST, "linewidth": 1.1, "marker": "o", "markersize": 4.5}
    shows_rest = _draw_paths(canvas, rest, ZOrder.OTHERS_PATH, rest_style)
    if _draw_paths(canvas, best, ZOrder.OTHERS_PATH, best_style):
        legend["others' likeliest mode"] = Line2D([], [], **best_style)
    if shows_rest:
        legend[rest_label] = Line2D([], [], **rest_style)
    return legend


def draw_sketch(canvas: Canvas, scene: Scene, sketch: Sketch) -> Legend:
    """Draw routes as dashed lines, and in their colours each component's path and end, the darker the heavier."""
    legend: Legend = {}
    for number, weights in enumerate(sketch.weight):
        colour = _WORLD_COLOURS[number % MOST_WORLDS]
        look: dict[str, Any] = {"color": colour, "linewidth": 0.9, "linestyle": "--"}
        canvas.lines([sketch.routes[number] - scene.origin], ZOrder.OTHERS_PATH, **look)
        marker: dict[str, Any] = {"marker": _WORLD_MARKERS[number % MOST_WORLDS], "markersize": 4}
        for path, end, weight in zip(sketch.paths[number], sketch.ends[number], weights, strict=True):
            style: dict[str, Any] = {"color": colour, "alpha": float(weight / sketch.weight.max()) ** 0.5}
            canvas.lines([path - scene.origin, end - scene.origin], ZOrder.FOCAL_PATH, linewidth=1.2, **style)
            canvas.points(path[-1:] - scene.origin, ZOrder.END_POINT, **style | marker)
        name = f"route {number}" if number else "free route"
        legend[f"{name}: {weights.sum():.0%}"] = Line2D([], [], **look | marker)
    return legend


def draw_worlds(canvas: Canvas, scene: Scene, forecast: Forecast, worlds: Sequence[int]) -> Legend:
    """Draw worlds, each with one colour and end marker for all its agents. `forecast` is as for `draw_modes`."""
    paths = forecast.xy - scene.origin  # [agents, worlds, steps, 2]
    samples = []
    for world in reversed(worlds):  # the most probable on top
        place = world % MOST_WORLDS
        look: dict[str, Any] = {"color": _WORLD_COLOURS[place], "marker": _WORLD_MARKERS[place]}
        _draw_paths(canvas, paths[1:, world], ZOrder.OTHERS_PATH, look | {"linewidth": 1.1, "markersize": 5})
        _draw_paths(canvas, paths[:1, world], ZOrder.FOCAL_PATH, look | {"linewidth": 2, "markersize": 7})
        samples.append((world_label(forecast, world), Line2D([], [], linewidth=1.5, markersize=5, **look)))
    return dict(reversed(samples))


def world_label(forecast: Forecast, world: int) -> str:
    return f"world {world + 1}: {forecast.prob[0, world]:.0%}"


def _draw_paths(canvas: Canvas, paths: np.ndarray, layer: ZOrder, style: dict[str, Any]) -> bool:
    """Draw paths, [..., steps, 2], each with a marker at its end. Returns whether any is in view."""
    paths = paths.reshape(-1, *paths.shape[-2:])
    colour = style["color"]
    has_lines = canvas.lines(paths, layer, color=colour, linewidth=style["linewidth"])
    end_layer = ZOrder.END_POINT if layer == ZOrder.FOCAL_PATH else layer
    marker = {"marker": style["marker"], "markersize": style["markersize"]}
    has_ends = canvas.points(paths[:, -1], end_layer, color=colour, **marker, **_WHITE_EDGE)
    return has_lines or has_ends


def final_errors_m(scene: Scene, forecast: Forecast) -> np.ndarray:
    """Return the final errors of the agents whose future is known, in the forecast's order: [agents, modes]."""
    tracks = scene.tracks
    future = slice(scene.obs_len, scene.obs_len + forecast.xy.shape[2])
    known = {track: row for row, track in enumerate(tracks.ids) if tracks.valid[row, future].any()}
    judged = forecast.take([track for track in forecast.track_ids if track in known])
    rows = [known[track] for track in judged.track_ids]
    _, final_m = errors_m(judged.xy - scene.origin, tracks.xy[rows, future], tracks.valid[rows, future])
    return final_m
