"""The agents: their bodies, their histories, and the true futures of those that are scored."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from data.scene import Scene
from data.vocabulary import Kind, Role
from evaluation.figure.canvas import Canvas, Layer, Legend
from evaluation.figure.view import heading, turn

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
    """As they stand now, with their whole futures; or as they stand at `step`, with their futures until then.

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
    canvas.lines(histories[:1], Layer.FOCAL_TRACK, color=_HISTORY, linewidth=2)
    canvas.lines(histories[1:], Layer.OTHERS_PATH, color=_HISTORY, linewidth=0.8, alpha=0.55)
    legend["history"] = Line2D([], [], color=_HISTORY, linewidth=2)

    with_truth = (tracks.role <= Role.SCORED) | np.isin(tracks.ids, list(predicted))
    last = scene.spec.steps - 1 if step is None else step
    futures = [path(agent, now, last) for agent in (0, *others) if agent == 0 or with_truth[agent]]
    canvas.lines(futures[:1], Layer.FOCAL_TRACK, linewidth=1.4, **_TRUTH)
    canvas.lines(futures[1:], Layer.OTHERS_TRUTH, linewidth=0.7, **_TRUTH)
    if scene.labelled:
        legend["truth"] = Line2D([], [], marker="*", markersize=8, **_TRUTH)
    if scene.labelled and step is None:
        canvas.points(futures[0][-1:], Layer.LABEL, marker="*", color="black", markersize=11, mec="white", mew=0.5)
    return legend


def _draw_focal_body(canvas: Canvas, scene: Scene, step: int) -> Legend:
    """Where it was last seen, up to `step`."""
    kind = Kind(scene.tracks.kind[0])
    last_sighting = np.flatnonzero(scene.tracks.valid[0, : step + 1])[-1:]  # [1], or [0] before its first
    if kind in _MARKERS:
        style: dict[str, Any] = {"marker": _MARKERS[kind][0], "color": _FOCAL, "markersize": 7, "mec": "black"}
        canvas.points(scene.tracks.xy[0, last_sighting], Layer.FOCAL_BODY, **style)
        return {"focal agent": Line2D([], [], linestyle="", **style)}
    outlines = [_outline(scene, 0, seen) for seen in last_sighting]
    canvas.areas(outlines, Layer.FOCAL_BODY, facecolor=_FOCAL, edgecolor="black", linewidth=0.7)
    return {"focal agent": Patch(facecolor=_FOCAL, edgecolor="black")}


def _draw_other_bodies(canvas: Canvas, scene: Scene, agents: list[int], step: int) -> Legend:
    legend: Legend = {}
    for kind in Kind:
        of_kind = [agent for agent in agents if scene.tracks.kind[agent] == kind]
        if kind in _MARKERS:
            marker, colour = _MARKERS[kind]
            style: dict[str, Any] = {"marker": marker, "color": colour, "markersize": 6, "mec": "white", "mew": 0.6}
            if canvas.points(scene.tracks.xy[of_kind, step], Layer.OTHERS_BODY, **style):
                legend[kind.name.lower()] = Line2D([], [], linestyle="", **style)
        else:
            _, colour = _BODIES[kind]
            outlines = [_outline(scene, agent, step) for agent in of_kind]
            if canvas.areas(outlines, Layer.OTHERS_BODY, facecolor=colour, edgecolor="white", linewidth=0.7):
                legend[kind.name.lower()] = Patch(color=colour)
    return legend


def _outline(scene: Scene, agent: int, step: int) -> np.ndarray:
    """Of its measured size, or else of the usual size of its kind: [points, 2]."""
    tracks = scene.tracks
    size_m: Any = _BODIES[Kind(tracks.kind[agent])][0]
    if tracks.size is not None and (tracks.size[agent, step, :2] > 0).all():
        size_m = tracks.size[agent, step, :2]
    return tracks.xy[agent, step] + turn(_CAR * size_m, heading(scene, agent, step))
