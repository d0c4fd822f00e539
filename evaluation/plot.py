"""Figures of a scene. They are made without pyplot, so they need no display.

The colours are Okabe and Ito's, which colour-blind readers can tell apart, and no meaning rests on colour alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from data.scene import Scene, select_agents
from data.spec import steps_in
from data.vocabulary import Kind, Role
from evaluation.forecast import Forecast
from evaluation.metrics.displacement import errors_m

Panel = tuple[str, Forecast | None]  # a title, and what to draw under it
_FOCAL, _OTHER_MODE, _TRUTH, _HISTORY = "#E69F00", "#56B4E9", "#000000", "#0072B2"
_ROAD, _LANE, _CROSSING = "#ECECEC", "#BDBDBD", "#F7F2C4"
_MODES = LinearSegmentedColormap.from_list("modes", [(0, "#F6C98D"), (0.35, "#D55E00"), (1, "#5E2000")])
_CAR = np.array([[-0.5, -0.5], [0.32, -0.5], [0.5, 0], [0.32, 0.5], [-0.5, 0.5]])
_BODIES = {Kind.VEHICLE: ((4.4, 1.9), "#8795A1"), Kind.BUS: ((11.0, 2.6), "#4F5D68")}
_ROAD_VIEW_M = (22.0, 10.0)  # the least radius of a view, and its margin
_OPEN_VIEW_M = (4.0, 1.0)  # likewise where there is no map to show
_COURSE_S = 0.8  # before and after a step, over which an agent's course is taken
_MARKS = {
    Kind.PEDESTRIAN: ("o", "#009E73"),
    Kind.CYCLIST: ("^", "#CC79A7"),
    Kind.MOTORCYCLIST: ("D", "#CC79A7"),
    Kind.UNKNOWN: ("X", "#8795A1"),
    Kind.OTHER: ("s", "#8795A1"),
}


def draw(scene: Scene, panels: Sequence[Panel] = (), step: int | None = None, inches: float = 6) -> Figure:
    """One panel a forecast, all on the same view. With `step`, the scene as it stands then, for an animation."""
    panels = list(panels) or [("", None)]
    figure = Figure((inches * len(panels) + 1, inches + 1.2), dpi=150 if step is None else 80, layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    centre, radius = _view(scene, [forecast for _, forecast in panels if forecast])
    legend: dict[str, Any] = {}
    for ax, (title, forecast) in zip(axes, panels, strict=True):
        ax.set(xlim=centre[0] + radius * np.array([-1, 1]), ylim=centre[1] + radius * np.array([-1, 1]))
        ax.set(aspect="equal", xticks=[], yticks=[])
        ax.spines[:].set_color(_LANE)
        legend |= _agents(ax, scene, step, centre, radius)
        if forecast and (step is None or step >= scene.obs_len - 1):
            _modes(ax, scene, forecast)
        if forecast:
            legend["forecast"] = Line2D([], [], color=_MODES(0.35), lw=2, marker="o", markersize=5)
        if forecast and len(forecast.track_ids) > 1:
            legend["others' forecasts"] = Line2D([], [], color=_OTHER_MODE, lw=1.2)
        legend |= _map(ax, scene)
        _scale(ax, centre, radius)
        ax.set_title("\n".join(filter(None, [title, _verdict(scene, forecast)])), fontsize=10, parse_math=False)
    clock = "" if step is None else f"   t = {(step - scene.obs_len + 1) * scene.spec.step_s:+.1f} s"
    figure.suptitle(f"Scene {scene.id}{clock}", fontsize=11, parse_math=False)
    columns = 4 * len(panels)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    if any(forecast for _, forecast in panels):
        shades = ScalarMappable(cmap=_MODES)
        figure.colorbar(shades, ax=axes, label="probability of the mode", shrink=0.5, aspect=25, pad=0.02)
    return figure


def _focal_row(scene: Scene, forecast: Forecast) -> Forecast:
    return forecast.take([scene.tracks.ids[0]])


def _view(scene: Scene, forecasts: list[Forecast]) -> tuple[np.ndarray, float]:
    """The centre and the radius of a square around the scored agents' tracks and the focal agent's modes."""
    scored = select_agents(scene, scene.spec.agents)
    modes = [_focal_row(scene, forecast).xy.reshape(-1, 2) - scene.origin for forecast in forecasts]
    points = np.concatenate([scene.tracks.xy[scored][scene.tracks.valid[scored]], *modes])
    points = points if len(points) else np.zeros((1, 2))
    least_m, margin_m = _ROAD_VIEW_M if len(scene.lanes.xy) or scene.drivable else _OPEN_VIEW_M
    return (points.min(0) + points.max(0)) / 2, max(least_m, 0.5 * np.ptp(points, axis=0).max() + margin_m)


def _verdict(scene: Scene, forecast: Forecast | None) -> str:
    if not (forecast and scene.labelled):
        return ""
    future = np.s_[:1, scene.obs_len :]
    _, final = errors_m(
        _focal_row(scene, forecast).xy - scene.origin, scene.tracks.xy[future], scene.tracks.valid[future]
    )
    whose = "the" if scene.spec.agents == "focal" else "the focal agent's"
    return f"{whose} best mode ends {final.min():.2f} m off"


def _map(ax: Axes, scene: Scene) -> dict[str, Any]:
    legend: dict[str, Any] = {}
    for name, polygons, colour in (("drivable area", scene.drivable, _ROAD), ("crossing", scene.crossings, _CROSSING)):
        if polygons:
            ax.add_collection(PolyCollection(polygons, color=colour, lw=0.5, zorder=0))
            legend[name] = Patch(color=colour)
    if len(xy := scene.lanes.xy):
        ax.add_collection(LineCollection(list(xy), color=_LANE, lw=0.8, zorder=1))
        ahead = np.exp(1j * np.angle((xy[:, 6] - xy[:, 4]) @ [1, 1j]))
        barbs = (xy[:, 5] @ [1, 1j])[:, None] + ahead[:, None] * np.array([-0.6 + 0.35j, 0, -0.6 - 0.35j])
        ax.add_collection(LineCollection(list(np.stack([barbs.real, barbs.imag], -1)), color=_LANE, lw=0.8, zorder=1))
        legend["lane"] = Line2D([], [], color=_LANE)
    return legend


def _agents(ax: Axes, scene: Scene, step: int | None, centre: np.ndarray, radius: float) -> dict[str, Any]:
    tracks, now = scene.tracks, scene.obs_len - 1
    legend: dict[str, Any] = {"focal agent": Patch(facecolor=_FOCAL, edgecolor="black")}
    in_view = ((np.abs(tracks.xy - centre) < radius).all(-1) & tracks.valid).any(1)
    for agent in np.flatnonzero(in_view).tolist():
        focal, kind, seen = agent == 0, Kind(tracks.kind[agent]), np.flatnonzero(tracks.valid[agent])
        shown = seen[seen <= (now if step is None else step)]
        if not focal and not tracks.valid[agent, now]:
            continue
        style: dict[str, Any] = {"lw": 2, "zorder": 6} if focal else {"lw": 0.9, "zorder": 2, "alpha": 0.6}
        ax.plot(*tracks.xy[agent, shown[shown <= now]].T, color=_HISTORY if focal else _BODIES[Kind.BUS][1], **style)
        future = seen[seen >= now] if step is None else shown[shown >= now]
        if tracks.role[agent] <= Role.SCORED and len(future) > 1:
            ax.plot(*tracks.xy[agent, future].T, color=_TRUTH, ls=(0, (2, 1.5)), **style | {"lw": style["lw"] * 0.8})
        if focal and scene.labelled and step is None:
            ax.plot(
                *tracks.xy[0, seen[-1]], "*", color=_TRUTH, markersize=11, markeredgecolor="white", mew=0.5, zorder=8
            )
        if len(shown) and (focal or step is None or step == shown[-1]):
            _body(ax, scene, agent, shown[-1])
        if not focal:
            mark, colour = _MARKS.get(kind, (None, ""))
            patch = Line2D([], [], ls="", marker=mark, color=colour) if mark else Patch(color=_BODIES[kind][1])
            legend[kind.name.lower()] = patch
    legend["history"] = Line2D([], [], color=_HISTORY, lw=2)
    if scene.labelled:
        legend["truth"] = Line2D([], [], color=_TRUTH, ls=(0, (2, 1.5)), marker="*", markersize=8)
    return legend


def _body(ax: Axes, scene: Scene, agent: int, step: int) -> None:
    kind, place, focal = Kind(scene.tracks.kind[agent]), scene.tracks.xy[agent, step], agent == 0
    edge, layer = ("black", 7) if focal else ("white", 3)
    if kind in _MARKS:
        mark, colour = _MARKS[kind]
        ax.plot(*place, mark, color=_FOCAL if focal else colour, mec=edge, mew=0.6, markersize=7, zorder=layer)
        return
    size, colour = _BODIES[kind]
    outline = (_CAR * size) @ [1, 1j] * np.exp(1j * _heading(scene, agent, step)) + complex(*place)
    ax.fill(outline.real, outline.imag, facecolor=_FOCAL if focal else colour, edgecolor=edge, lw=0.7, zorder=layer)


def _heading(scene: Scene, agent: int, step: int) -> float:
    """The measured one; else the way that it is moving; else that of the nearest lane."""
    tracks, lanes = scene.tracks, scene.lanes.xy
    if tracks.heading is not None:
        return tracks.heading[agent, step]
    reach = steps_in(_COURSE_S, scene.spec.step_s)
    near = slice(max(step - reach, 0), step + reach + 1)
    path = tracks.xy[agent, near][tracks.valid[agent, near]]
    if np.hypot(*(path[-1] - path[0])) < 2.5 and len(lanes):
        path = lanes[np.square(lanes - tracks.xy[agent, step]).sum(-1).min(1).argmin()]
    return float(np.angle(complex(*(path[-1] - path[0]))))


def _modes(ax: Axes, scene: Scene, forecast: Forecast) -> None:
    for track, modes, prob in zip(forecast.track_ids, forecast.xy - scene.origin, forecast.prob, strict=True):
        prob = prob / prob.sum()
        if track != scene.tracks.ids[0]:
            ax.add_collection(LineCollection(modes, color=_OTHER_MODE, alpha=0.12 + 0.88 * prob, lw=1.2, zorder=2))
            continue
        for mode in np.argsort(prob):
            style = {"color": _MODES(prob[mode]), "marker": "o", "markevery": [-1], "mec": "white", "mew": 0.6}
            ax.plot(*modes[mode].T, lw=2, markersize=6 + 5 * prob[mode], zorder=5, **style)


def _scale(ax: Axes, centre: np.ndarray, radius: float) -> None:
    metres = max(m for m in (1, 2, 5, 10, 20, 50, 100, 500) if m < radius / 2)
    x, y = centre - 0.92 * radius
    ax.plot([x, x + metres], [y, y], color="black", lw=2, solid_capstyle="butt", zorder=9)
    ax.text(x + metres / 2, y + 0.02 * radius, f"{metres} m", ha="center", va="bottom", fontsize=9, zorder=9)
