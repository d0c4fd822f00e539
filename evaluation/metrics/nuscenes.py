"""nuScenes' metrics: the errors of the first few modes of one list, and the share of modes that leave the road."""

import numpy as np

from data.road_map import Element, Part, RoadMap
from data.spec import NUSCENES
from evaluation.forecast import Forecast
from evaluation.metrics.base import AgentMetric, Columns
from evaluation.metrics.displacement import errors_m, in_any_polygon
from evaluation.truth import Truth

_PIXELS_PER_M = 10
_SPLINE_POINTS, _SPLINE_SMOOTHING = 200, 0.1


def in_list_order(forecast: Forecast) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort each agent's modes by falling probability. Of tied ones the later comes first, as in the official scorer.

    Returns the paths, the probabilities, and which modes are real, [agents, modes]: a file pads its shorter lists.
    """
    is_padding = (forecast.prob == 0) & (forecast.xy == forecast.xy[:, :1]).all((2, 3))
    is_padding[:, 0] = False
    order = np.arange(len(is_padding))[:, None], np.argsort(forecast.prob - is_padding, 1, kind="stable")[:, ::-1]
    return forecast.xy[order], forecast.prob[order], ~is_padding[order]


class ListErrors(AgentMetric):
    """minADE, minFDE and the miss rate, each by its own best mode. A mode misses if any of its points is far off."""

    names = (*(f"{name}_{k}" for k in (*NUSCENES.ranks, "k") for name in ("minade", "minfde", "mr")), "brier_fde_k")

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        xy, prob, _ = in_list_order(forecast)
        mean, final = errors_m(xy, truth.xy, truth.valid)  # each [agents, modes]
        largest = (np.linalg.norm(xy - truth.xy[:, None], axis=3) * truth.valid[:, None]).max(2)
        columns = {}
        for suffix, k in [*((k, k) for k in NUSCENES.ranks), ("k", self.rules.k)]:
            for name, values in (("minade", mean), ("minfde", final), ("mr", largest >= self.rules.miss_m)):
                columns[f"{name}_{suffix}"] = values[:, :k].min(1)
        best, prob = final[:, : self.rules.k].argmin(1), prob[:, : self.rules.k]
        chance = prob[np.arange(len(best)), best] / prob.sum(1)
        return columns | {"brier_fde_k": columns["minfde_k"] + (1 - chance) ** 2}


class OffRoadRate(AgentMetric):
    """The share of all an agent's modes that leave the drivable area, where the map has one."""

    names = ("off_road",)
    whole_map = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        road_map = truth.scene and truth.scene.map
        if not road_map or not (road_map.elements.kind == Element.DRIVABLE_AREA).any():
            return {}
        xy, _, is_real = in_list_order(forecast)
        paths = np.array([_smooth(path) for path in xy.reshape(-1, *xy.shape[2:])])  # [agents x modes, points, 2]
        pixels = np.trunc(_PIXELS_PER_M * paths).reshape(-1, 2)
        leaves = ~is_drivable(pixels, road_map).reshape(*is_real.shape, -1).all(2)
        return {"off_road": (leaves * is_real).sum(1) / is_real.sum(1)}


def _smooth(path: np.ndarray) -> np.ndarray:
    """Return the points at which a path is checked, [_SPLINE_POINTS, 2]: along a spline, if it has enough."""
    from scipy.interpolate import splev, splprep  # slow to load, and only a map with a drivable area needs it

    distinct = np.array(list(dict.fromkeys(map(tuple, path.tolist()))))
    if len(distinct) <= 3:
        return np.resize(distinct, (_SPLINE_POINTS, 2))
    spline, _ = splprep(list(distinct.T), k=3, s=_SPLINE_SMOOTHING)
    return np.column_stack(splev(np.linspace(0, 1, _SPLINE_POINTS), spline))


def is_drivable(pixels: np.ndarray, road_map: RoadMap) -> np.ndarray:
    """Look pixels, [points, 2], up in the official picture of the drivable area, without drawing all of it.

    That picture is painted area by area, and then its holes are cleared. Either takes in the pixels of its edges.
    """
    lines, drivable = road_map.lines, np.zeros(len(pixels), bool)
    low, high = pixels.min(0), pixels.max(0)
    line_low, line_high = (np.rint(_PIXELS_PER_M * corner) for corner in lines.boxes())
    is_near = ((line_high >= low) & (line_low <= high)).all(1)
    for line in np.flatnonzero(is_near & (road_map.elements.kind[lines.element] == Element.DRIVABLE_AREA)).tolist():
        ring = np.rint(_PIXELS_PER_M * lines.points(line)[:, :2])
        is_painted = in_any_polygon(pixels, [ring]) | np.isin(pixels @ [1, 1j], _edge_pixels(ring, low, high))
        drivable[is_painted] = lines.part[line] == Part.OUTLINE
    return drivable


def _edge_pixels(ring: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the pixels, as x + iy, that Bresenham's method draws for those of a ring's edges that are near a box."""
    ends = np.stack([ring, np.roll(ring, 1, 0)], 1)  # [edges, 2, 2]
    ends = ends[((ends.max(1) >= low) & (ends.min(1) <= high)).all(1)]
    ends = np.where((ends[:, :1, :1] <= ends[:, 1:, :1]), ends, ends[:, ::-1])  # each is drawn from left to right
    way = ends[:, 1] - ends[:, 0]
    steps = np.abs(way).max(1).astype(int)
    edge = np.arange(len(ends)).repeat(steps + 1)
    step = np.arange(len(edge)) - (np.cumsum(steps + 1) - steps - 1)[edge]
    moved = np.ceil(np.abs(way[edge]) * step[:, None] / np.maximum(steps, 1)[edge, None] - 0.5)  # a half rounds down
    return (ends[edge, 0] + np.sign(way[edge]) * moved) @ [1, 1j]
