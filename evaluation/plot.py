"""Figures and animations of a scene. They are made without pyplot, so they need no display."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from data.scene import Scene
from data.stack import crop
from data.vocabulary import Role, Sketch
from evaluation.draw import (
    MOST_WORLDS,
    POINTS_PER_INCH,
    PROBABILITY_COLOURS,
    Canvas,
    Legend,
    SceneFigure,
    Viewport,
    ZOrder,
    choose_view,
    draw_agents,
    draw_modes,
    draw_road,
    draw_signs,
    draw_sketch,
    draw_worlds,
    final_errors_m,
    frame,
    has_worlds,
    heading,
    world_label,
)
from evaluation.forecast import Forecast
from utils.errors import UserError

Panel = tuple[str, Forecast | None]  # a title, and what to draw under it
_MOST_COLUMNS = 4  # more panels than this go into rows of three
_TEXT_LINE_IN = 0.19  # the height of a line of a title or of the legend
_LETTER_WIDTH = 0.62  # of an average letter, as a share of its font's size
_LEGEND_COLUMN_IN = 1.45
_COLOUR_BAR_IN = 0.8
_MARGIN_IN = 0.15
_PADDING_IN = 0.07


@dataclass(frozen=True)
class _Drawing:
    """What one panel shows."""

    title: str
    forecast: Forecast | None  # the focal agent first, and the modes in order of probability
    world: int | None = None  # the only world that is shown
    sketch: Sketch | None = None


def draw(
    scene: Scene,
    panels: Sequence[Panel] = (),
    step: int | None = None,
    inches: float = 6,
    *,
    title: str | None = None,
    zoom: float = 1,
    heading_up: bool = False,
    other_modes: int = 3,
    world_panels: int = 0,
    errors: bool = True,
    view: Viewport | None = None,
    sketch: Sketch | None = None,
) -> Figure:
    """Draw a scene with one panel a forecast, each `inches` wide, all on the same view.

    step: draw the scene as it stands then, for an animation.
    title: above all panels. By default it names the scene, and "" leaves it out.
    zoom: 2 shows half the width, and 0.5 twice the width.
    heading_up: turn the scene so that the focal agent heads up the page.
    other_modes: how many of each other agent's most probable modes to draw.
    world_panels: how many of a joint forecast's most probable worlds get a panel each.
    errors: say under each panel's title how far off its forecast is.
    view: what to show, in place of the view that suits this scene.
    sketch: the focal agent's routes and mixture, from `Predictor.sketch`, for one more panel.
    """
    if not (0 < zoom < math.inf and 0 < inches < math.inf and other_modes >= 0 and world_panels >= 0):
        raise UserError("zoom and inches must be above 0, and other_modes and world_panels at least 0.")
    scene = _with_focal_first(scene, panels)
    drawings = _drawings(scene, panels or [("", None)], world_panels)
    if sketch:
        drawings.append(_Drawing("routes and mixture", None, sketch=sketch))
    forecasts = [drawing.forecast for drawing in drawings if drawing.forecast]
    view = view or choose_view(scene, forecasts, zoom, heading_up)

    figure = SceneFigure(dpi=150 if step is None else 80, layout=ConstrainedLayoutEngine(h_pad=_PADDING_IN))
    columns = len(drawings) if len(drawings) <= _MOST_COLUMNS else 3
    rows = math.ceil(len(drawings) / columns)
    legend: Legend = {}
    for place, drawing in enumerate(drawings, 1):
        axes = figure.add_subplot(rows, columns, place)
        legend |= _draw_panel(frame(axes, view, inches), scene, drawing, step, other_modes)
        heading = "\n".join(filter(None, [drawing.title, _verdict(scene, drawing) if errors else ""]))
        axes.set_title(heading, fontsize=_fitting(heading, inches, 10), parse_math=False)

    title = f"Scene {scene.id}" if title is None else title
    if step is not None:
        title = f"{title}   t = {(step - scene.obs_len + 1) * scene.spec.step_s:+.1f} s".lstrip()
    has_shades = any(not has_worlds(forecast) for forecast in forecasts)
    _finish(figure, title, legend, has_shades, (rows, columns), inches)
    return figure


def plot(scene: Scene, forecasts: Forecast | Mapping[str, Forecast] | None = None, **options: Any) -> Figure:
    """Draw what `Scene.plot` asks for: one forecast, or several by their panels' titles."""
    by_title = {"": forecasts} if isinstance(forecasts, Forecast) else {} if forecasts is None else forecasts
    if not isinstance(by_title, Mapping):
        raise UserError(f"plot takes a Forecast, or a dict of them by title, and not a {type(forecasts).__name__}.")
    for forecast in by_title.values():
        if forecast.scene_id != scene.id:
            raise UserError(f"this is scene {scene.id}, but the forecast is for scene {forecast.scene_id}.")
    if by_title:  # a model may have a shorter horizon than its data set
        scene = crop(scene, scene.obs_len, max(forecast.xy.shape[2] for forecast in by_title.values()))
    return draw(scene, list(by_title.items()), **options)


def _with_focal_first(scene: Scene, panels: Sequence[Panel]) -> Scene:
    """Put the scored focal agent first. On ETH/UCY the first may be someone who leaves, and has no forecast."""
    tracks = scene.tracks.take(np.argsort(scene.tracks.role != Role.FOCAL, kind="stable"))
    is_predicted = all(tracks.ids[0] in forecast.track_ids for _, forecast in panels if forecast)
    return replace(scene, tracks=tracks) if is_predicted else scene


def _drawings(scene: Scene, panels: Sequence[Panel], world_panels: int) -> list[_Drawing]:
    focal_id = scene.tracks.ids[0]
    drawings = []
    for title, forecast in panels:
        if forecast:
            others = [track for track in forecast.track_ids if track != focal_id]
            forecast = forecast.take([focal_id, *others]).top(forecast.prob.shape[1])
        if not (forecast and world_panels and has_worlds(forecast)):
            drawings.append(_Drawing(title, forecast))
            continue
        for world in range(min(world_panels, forecast.prob.shape[1])):
            world_title = ", ".join(filter(None, [title, world_label(forecast, world)]))
            drawings.append(_Drawing(world_title, forecast, world))
    if world_panels and all(drawing.world is None for drawing in drawings):
        raise UserError(f"world_panels needs a joint forecast of several agents, and scene {scene.id} has none.")
    return drawings


def _draw_panel(canvas: Canvas, scene: Scene, drawing: _Drawing, step: int | None, other_modes: int) -> Legend:
    forecast = drawing.forecast
    is_joint = forecast is not None and has_worlds(forecast)
    legend = draw_agents(canvas, scene, step, forecast.track_ids if forecast and is_joint else ())
    if forecast and (step is None or step >= scene.obs_len - 1):
        if not is_joint:
            legend |= draw_modes(canvas, scene, forecast, other_modes)
        elif drawing.world is not None:
            draw_worlds(canvas, scene, forecast, [drawing.world])
        else:
            _draw_likeliest_worlds(canvas, scene, forecast)
    if drawing.sketch:
        legend |= draw_sketch(canvas, scene, drawing.sketch)
    return legend | draw_road(canvas, scene) | draw_signs(canvas, scene, step)


def _draw_likeliest_worlds(canvas: Canvas, scene: Scene, forecast: Forecast) -> None:
    """Draw the most probable worlds, with a key inside the panel, since each panel has its own."""
    count = forecast.prob.shape[1]
    key = draw_worlds(canvas, scene, forecast, range(min(count, MOST_WORLDS)))
    title = f"{MOST_WORLDS} of {count} worlds" if count > MOST_WORLDS else None
    style: dict[str, Any] = {"fontsize": 8, "title_fontsize": 8, "labelspacing": 0.2, "edgecolor": "none"}
    canvas.axes.legend(key.values(), key, loc="upper left", title=title, **style).set_zorder(ZOrder.LABEL)


def _verdict(scene: Scene, drawing: _Drawing) -> str:
    if not (drawing.forecast and scene.labelled):
        return ""
    final_m = final_errors_m(scene, drawing.forecast)  # [agents, modes]
    if not len(final_m):
        return ""
    if drawing.world is not None:
        return f"its agents end {final_m[:, drawing.world].mean():.2f} m off"
    if has_worlds(drawing.forecast):
        mean_m = final_m.mean(0)  # [worlds]
        return f"the best, world {mean_m.argmin() + 1}, ends {mean_m.min():.2f} m off"
    if not scene.tracks.valid[0, scene.obs_len :].any():
        return ""
    whose = "the" if scene.spec.agents == "focal" else "the focal agent's"
    return f"{whose} best mode ends {final_m[0].min():.2f} m off"


def _finish(figure: Figure, title: str, legend: Legend, has_shades: bool, grid: tuple[int, int], inches: float) -> None:
    """Add what the panels share, and size the figure so that each keeps its width."""
    rows, columns = grid
    panels = figure.axes
    width_in = columns * (inches + _MARGIN_IN) + has_shades * _COLOUR_BAR_IN
    legend_columns = max(1, int(width_in / _LEGEND_COLUMN_IN))
    style: dict[str, Any] = {"fontsize": 8, "columnspacing": 1, "handletextpad": 0.5, "frameon": False}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=legend_columns, **style)
    if title:
        figure.suptitle(title, fontsize=_fitting(title, width_in, 11), parse_math=False)
    if has_shades:
        shades = ScalarMappable(cmap=PROBABILITY_COLOURS)
        figure.colorbar(shades, ax=panels, label="probability of the mode", shrink=0.6, aspect=25, pad=0.02)

    title_lines = max(len(axes.get_title().splitlines()) for axes in panels)
    text_lines = bool(title) + rows * title_lines + math.ceil(len(legend) / legend_columns)
    figure.set_size_inches(width_in, rows * (inches + _MARGIN_IN) + text_lines * _TEXT_LINE_IN + 2 * _MARGIN_IN)


def _fitting(text: str, width_in: float, usual_size: float) -> float:
    """Return the size of font, in points, at which the text's longest line is no wider than `width_in`."""
    letters = max(len(line) for line in text.split("\n"))
    return min(usual_size, POINTS_PER_INCH * width_in / (_LETTER_WIDTH * max(letters, 1)))


# --- Animated GIFs: of one scene as its steps go by, and of forecasts rolling along a recording ---


GIF_FRAMES = 25
LAST_FRAME_MS = 1500
_DPI = 80
_FOLLOWING_M = 50.0  # the radius of a view that follows one agent
_MARGIN = 1.15  # a still view's width, as a multiple of the width that the agents cover
_LEAST_RADIUS_M = 5.0


def save_scene(scene: Scene, panels: Sequence[Panel], path: Path, options: dict[str, Any]) -> None:
    """Write a GIF of a scene as its steps go by. The options are those of `draw`."""
    steps = scene.tracks.valid.shape[1] if scene.labelled else scene.obs_len
    stride = steps // GIF_FRAMES or 1
    shown = range((steps - 1) % stride, steps, stride)
    figures = [draw(scene, panels, step, **options) for step in shown]
    _save(figures, [scene.spec.step_s * stride] * (len(figures) - 1), path)


def save_recording(frames: Sequence[tuple[int, Scene, Sequence[Panel]]], path: Path, options: dict[str, Any]) -> None:
    """Write a GIF at the recording's own speed. Each frame is the step of its present, its scene and its panels."""
    steps, scenes, _ = zip(*frames, strict=True)
    step_s = scenes[0].spec.step_s
    title = scenes[0].city if options.get("title") is None else options["title"]
    views = _views(scenes, options.get("zoom", 1), options.get("heading_up", False))
    figures = []
    for (step, scene, panels), view in zip(frames, views, strict=True):
        own_options: dict[str, Any] = {"title": f"{title}   t = {step * step_s:.1f} s".lstrip(), "view": view}
        figures.append(draw(scene, panels, **options | own_options))
    _save(figures, np.diff(steps) * step_s, path)


def _views(scenes: Sequence[Scene], zoom: float, heading_up: bool) -> list[Viewport]:
    """Choose each frame's view. It follows the focal agent if that stays the same, and else it stands still."""
    now = scenes[0].obs_len - 1
    if len({scene.tracks.ids[0] for scene in scenes}) == 1:
        turns_rad = [np.pi / 2 - heading(scene, 0, now) if heading_up else 0.0 for scene in scenes]
        return [Viewport(np.zeros(2), _FOLLOWING_M / zoom, turn_rad) for turn_rad in turns_rad]
    if heading_up:
        raise UserError("--heading_up needs a recording that has one focal agent throughout, such as an ego vehicle.")
    places = np.concatenate([scene.tracks.xy[scene.tracks.valid[:, now], now] + scene.origin for scene in scenes])
    centre = (places.min(0) + places.max(0)) / 2
    radius_m = max(_LEAST_RADIUS_M, _MARGIN * np.ptp(places, axis=0).max() / 2)
    return [Viewport(centre - scene.origin, radius_m / zoom, 0.0) for scene in scenes]


def _save(figures: Sequence[Figure], durations_s: Iterable[float], path: Path) -> None:
    """Write figures as a GIF. There is a duration for each but the last."""
    size_in = np.max([figure.get_size_inches() for figure in figures], axis=0)  # a legend may grow as agents come
    frames = []
    for figure in figures:
        figure.set(size_inches=size_in, dpi=_DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    durations_ms = [round(1e3 * seconds) for seconds in durations_s] + [LAST_FRAME_MS]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations_ms, loop=0)
