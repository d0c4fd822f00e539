"""Animated GIFs: of one scene as its steps go by, and of forecasts rolling along a recording."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from data.scene import Scene
from evaluation.figure.view import View, heading
from evaluation.plot import Panel, draw
from utils.errors import UserError

GIF_FRAMES = 25
LAST_FRAME_MS = 1500
_DPI = 80
_FOLLOWING_M = 50.0  # the radius of a view that follows one agent
_MARGIN = 1.15  # a view that stands still is so much wider than where the agents go
_LEAST_RADIUS_M = 5.0


def save_scene(scene: Scene, panels: Sequence[Panel], path: Path, options: dict[str, Any]) -> None:
    """The options are those of `draw`."""
    steps = scene.tracks.valid.shape[1] if scene.labelled else scene.obs_len
    stride = steps // GIF_FRAMES or 1
    shown = range((steps - 1) % stride, steps, stride)
    figures = [draw(scene, panels, step, **options) for step in shown]
    _save(figures, [scene.spec.step_s * stride] * (len(figures) - 1), path)


def save_recording(frames: Sequence[tuple[int, Scene, Sequence[Panel]]], path: Path, options: dict[str, Any]) -> None:
    """Each frame is the step of its present, its scene and its panels. They are shown at the recording's own speed."""
    steps, scenes, _ = zip(*frames, strict=True)
    step_s = scenes[0].spec.step_s
    title = scenes[0].city if options.get("title") is None else options["title"]
    views = _views(scenes, options.get("zoom", 1), options.get("heading_up", False))
    figures = []
    for (step, scene, panels), view in zip(frames, views, strict=True):
        own_options: dict[str, Any] = {"title": f"{title}   t = {step * step_s:.1f} s".lstrip(), "view": view}
        figures.append(draw(scene, panels, **options | own_options))
    _save(figures, np.diff(steps) * step_s, path)


def _views(scenes: Sequence[Scene], zoom: float, heading_up: bool) -> list[View]:
    """It follows the focal agent, if that stays the same. Otherwise it stands still, as a camera on a mast would."""
    now = scenes[0].obs_len - 1
    if len({scene.tracks.ids[0] for scene in scenes}) == 1:
        turns_rad = [np.pi / 2 - heading(scene, 0, now) if heading_up else 0.0 for scene in scenes]
        return [View(np.zeros(2), _FOLLOWING_M / zoom, turn_rad) for turn_rad in turns_rad]
    if heading_up:
        raise UserError("--heading_up needs a recording that has one focal agent throughout, such as an ego vehicle.")
    places = np.concatenate([scene.tracks.xy[scene.tracks.valid[:, now], now] + scene.origin for scene in scenes])
    centre = (places.min(0) + places.max(0)) / 2
    radius_m = max(_LEAST_RADIUS_M, _MARGIN * np.ptp(places, axis=0).max() / 2)
    return [View(centre - scene.origin, radius_m / zoom, 0.0) for scene in scenes]


def _save(figures: Sequence[Figure], durations_s: Iterable[float], path: Path) -> None:
    """There is a duration for each figure but the last."""
    size_in = np.max([figure.get_size_inches() for figure in figures], axis=0)  # a legend may grow as agents come
    frames = []
    for figure in figures:
        figure.set(size_inches=size_in, dpi=_DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    durations_ms = [round(1e3 * seconds) for seconds in durations_s] + [LAST_FRAME_MS]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations_ms, loop=0)
