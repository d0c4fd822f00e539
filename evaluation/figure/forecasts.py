"""A forecast: each agent's own modes, or the worlds of a joint one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D

from data.scene import Scene
from evaluation.figure.canvas import Canvas, Layer, Legend
from evaluation.forecast import Forecast
from evaluation.metrics.displacement import errors_m

PROBABILITY_COLOURS = LinearSegmentedColormap.from_list("modes", [(0, "#F5B971"), (0.35, "#D55E00"), (1, "#5E2000")])
_OTHERS_BEST, _OTHERS_REST = "#009E73", "#7FCEB9"
_WORLD_COLOURS = ("#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#332288")
_WORLD_MARKERS = ("o", "s", "^", "D", "v", "P")
MOST_WORLDS = len(_WORLD_COLOURS)  # that one panel can tell apart
_WHITE_EDGE: dict[str, Any] = {"markeredgecolor": "white", "markeredgewidth": 0.5}


def draw_modes(canvas: Canvas, scene: Scene, forecast: Forecast, other_modes: int) -> Legend:
    """All modes of the focal agent, shaded by probability, and the most probable of every other agent in view.

    `forecast` has the focal agent first, and its modes in order of probability.
    """
    paths = forecast.xy - scene.origin  # [agents, modes, steps, 2]
    for path, prob in zip(paths[0, ::-1], forecast.prob[0, ::-1], strict=True):  # the most probable on top
        colour = PROBABILITY_COLOURS(prob)
        canvas.lines([path], Layer.FOCAL_PATH, color=colour, linewidth=2)
        canvas.points(path[-1:], Layer.END_POINT, marker="o", color=colour, markersize=5 + 5 * prob, **_WHITE_EDGE)
    legend: Legend = {"forecast": Line2D([], [], color=PROBABILITY_COLOURS(0.35), linewidth=2, marker="o")}

    starts_in_view = np.array([canvas.view.shown(modes[0, :1]) is not None for modes in paths[1:]], bool)
    others = paths[1:][starts_in_view, :other_modes]  # a path from outside would have no agent to belong to
    best, rest = others[:, :1], others[:, 1:]
    rest_label = "others' mode 2" if rest.shape[1] == 1 else f"others' modes 2 to {1 + rest.shape[1]}"
    rest_style: dict[str, Any] = {"color": _OTHERS_REST, "linewidth": 0.7, "marker": "o", "markersize": 3.5}
    best_style: dict[str, Any] = {"color": _OTHERS_BEST, "linewidth": 1.1, "marker": "o", "markersize": 4.5}
    shows_rest = _draw_paths(canvas, rest, Layer.OTHERS_PATH, rest_style)
    if _draw_paths(canvas, best, Layer.OTHERS_PATH, best_style):
        legend["others' likeliest mode"] = Line2D([], [], **best_style)
    if shows_rest:
        legend[rest_label] = Line2D([], [], **rest_style)
    return legend


def draw_worlds(canvas: Canvas, scene: Scene, forecast: Forecast, worlds: Sequence[int]) -> Legend:
    """Each world has a colour and an end marker, which all its agents share. `forecast` is as for `draw_modes`."""
    paths = forecast.xy - scene.origin  # [agents, worlds, steps, 2]
    samples = []
    for world in reversed(worlds):  # the most probable on top
        place = world % MOST_WORLDS
        look: dict[str, Any] = {"color": _WORLD_COLOURS[place], "marker": _WORLD_MARKERS[place]}
        _draw_paths(canvas, paths[1:, world], Layer.OTHERS_PATH, look | {"linewidth": 1.1, "markersize": 5})
        _draw_paths(canvas, paths[:1, world], Layer.FOCAL_PATH, look | {"linewidth": 2, "markersize": 7})
        samples.append((world_label(forecast, world), Line2D([], [], linewidth=1.5, markersize=5, **look)))
    return dict(reversed(samples))


def world_label(forecast: Forecast, world: int) -> str:
    return f"world {world + 1}: {forecast.prob[0, world]:.0%}"


def _draw_paths(canvas: Canvas, paths: np.ndarray, layer: Layer, style: dict[str, Any]) -> bool:
    """Paths, [..., steps, 2], each with a marker at its end. Returns whether any is in view."""
    paths = paths.reshape(-1, *paths.shape[-2:])
    colour = style["color"]
    has_lines = canvas.lines(paths, layer, color=colour, linewidth=style["linewidth"])
    end_layer = Layer.END_POINT if layer == Layer.FOCAL_PATH else layer
    marker = {"marker": style["marker"], "markersize": style["markersize"]}
    has_ends = canvas.points(paths[:, -1], end_layer, color=colour, **marker, **_WHITE_EDGE)
    return has_lines or has_ends


def final_errors_m(scene: Scene, forecast: Forecast) -> np.ndarray:
    """Of the agents whose future is known, in the forecast's order: [known agents, modes]."""
    tracks = scene.tracks
    future = slice(scene.obs_len, scene.obs_len + forecast.xy.shape[2])
    known = {track: row for row, track in enumerate(tracks.ids) if tracks.valid[row, future].any()}
    judged = forecast.take([track for track in forecast.track_ids if track in known])
    rows = [known[track] for track in judged.track_ids]
    _, final_m = errors_m(judged.xy - scene.origin, tracks.xy[rows, future], tracks.valid[rows, future])
    return final_m
