"""Argoverse's and ETH/UCY's metrics, in float64: errors of single agents, errors of worlds, and keeping to the road."""

import numpy as np

from evaluation.forecast import Forecast, collide, form_worlds, most_probable
from evaluation.metrics.base import AgentMetric, Columns, Metric
from evaluation.truth import Truth
from utils.arrays import last_seen

_LEAST_PROBABILITY = 0.05


def _keys(*names: str) -> tuple[str, ...]:
    """Name each metric twice: for the most probable mode alone, and for the K most probable."""
    return tuple(f"{name}_{suffix}" for suffix in "1k" for name in names)


class Displacement(AgentMetric):
    """minADE, minFDE, the miss rate and their kin. The best mode has the lowest final error, as in Argoverse."""

    names = _keys("minade", "minfde", "mr", "brier_fde", "lowest_ade") + _keys("brier_ade")
    same_as: dict[str, str] = {}  # for a key that this data set's scorer defines in another way, the column to take

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        columns = _displacement(forecast.xy, forecast.prob, truth.xy, truth.valid, self.rules.k, self.rules.miss_m)
        return {name: columns[self.same_as.get(name, name)] for name in self.names}


class Av1Displacement(Displacement):
    """Argoverse 1's errors, which all come from the best mode. Argoverse 2 takes `brier_ade` from another."""

    names = _keys("minade", "minfde", "mr", "brier_fde", "p_fde", "lowest_ade") + _keys("brier_ade", "p_ade", "p_mr")
    same_as = {"brier_ade_k": "brier_minade_k"}


class SeparateDisplacement(Displacement):
    """The errors as papers on pedestrians have them: the mean and the final one each take their best mode."""

    same_as = {"minade_k": "lowest_ade_k"}


class PixelErrors(AgentMetric):
    """The same two errors in the pixels of the scene's video, as papers on Stanford Drone have them."""

    names = ("minade_px", "minfde_px")

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if truth.metres_per_pixel is None:
            return {}
        errors = errors_m(forecast.top(self.rules.k).xy, truth.xy, truth.valid)
        return {name: error.min(1) / truth.metres_per_pixel for name, error in zip(self.names, errors, strict=True)}


def errors_m(xy: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and final errors, each [agents, modes], over the steps at which the truth is known."""
    distance = np.hypot(xy[..., 0] - truth[:, None, :, 0], xy[..., 1] - truth[:, None, :, 1])  # [agents, modes, steps]
    mean = (distance * valid[:, None]).sum(2) / valid.sum(1)[:, None]
    final = distance[np.arange(len(distance)), :, last_seen(valid)]
    return mean, final


def _displacement(
    xy: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, k: int, miss_m: float
) -> Columns:
    xy, prob = most_probable(xy, prob, k)
    mean, final = errors_m(xy, truth, valid)

    # Each of these is [2, agents]: for the most probable mode alone, and for the K most probable.
    agents, first = np.arange(len(prob)), np.zeros(len(prob), int)
    best = agents, np.array([first, final.argmin(1)])
    closest = agents, np.array([first, mean.argmin(1)])
    total = np.array([prob[:, 0], prob.sum(1)])
    share = prob[best] / total
    best_mean, best_final, lowest_mean = mean[best], final[best], mean[closest]
    missed = np.where(np.isnan(best_final), np.nan, best_final > miss_m)
    brier = (1 - share) ** 2
    surprise = -np.log(np.maximum(share, _LEAST_PROBABILITY))
    both = {
        "minade": best_mean,
        "minfde": best_final,
        "mr": missed,
        "brier_fde": best_final + brier,
        "brier_minade": best_mean + brier,
        "p_fde": best_final + surprise,
        "p_ade": best_mean + surprise,
        "p_mr": np.maximum(missed, 1 - share),
        "lowest_ade": lowest_mean,
        "brier_ade": lowest_mean + (1 - prob[closest] / total) ** 2,
    }
    return {f"{name}_{suffix}": values[row] for row, suffix in enumerate("1k") for name, values in both.items()}


# --- Argoverse 2's multi-agent metrics, which judge worlds ---


_AGENTS_AT_ONCE = 64  # which bounds the memory


class WorldErrors(Metric):
    """The errors of the best world. The `world_` keys have one row a scene, and the `actor_` keys one a track."""

    names = ("world_minade", "world_minfde", "world_brier_fde", "actor_mr", "actor_cr")
    multi_agent = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        collision_m = self.rules.spec.collision_m
        worlds, prob = form_worlds(forecast.xy, forecast.prob, self.rules.k, forecast.joint, collision_m)
        return _best_world(worlds, prob, truth.xy, truth.valid, self.rules.miss_m, collision_m)


def _best_world(
    worlds: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, miss_m: float, collision_m: float
) -> Columns:
    """Score the world with the lowest mean final error. worlds: [agents, worlds, steps, 2]; prob: [worlds]."""
    known = valid.any(1)
    mean, final = errors_m(worlds[known], truth[known], valid[known])  # each [known agents, worlds]
    best = final.mean(0).argmin()
    final_m = final[:, best].mean(keepdims=True)
    return {
        "world_minade": mean[:, best].mean(keepdims=True),
        "world_minfde": final_m,
        "world_brier_fde": final_m + (1 - prob[best]) ** 2,
        "actor_mr": final[:, best] > miss_m,
        "actor_cr": _collides_with_another(worlds[:, best], collision_m),
    }


def _collides_with_another(paths: np.ndarray, collision_m: float) -> np.ndarray:
    """Whether each path comes too close to another: [agents, steps, 2] -> [agents]."""
    pairs = np.concatenate(
        [
            collide(paths[start : start + _AGENTS_AT_ONCE, None], paths, collision_m)
            for start in range(0, len(paths), _AGENTS_AT_ONCE)
        ]
    )
    np.fill_diagonal(pairs, False)
    return np.asarray(pairs.any(1))


class WindowErrors(Metric):
    """Social-GAN's rule: one sample serves a whole window. The means are over the people of all windows.

    Sample k is everyone's k-th most probable mode. The mean and the final error each take their best sample.
    """

    names = ("window_minade", "window_minfde")
    multi_agent = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        known = truth.valid.any(1)
        errors = errors_m(forecast.top(self.rules.k).xy[known], truth.xy[known], truth.valid[known])  # [people, modes]
        return {name: error[:, error.sum(0).argmin()] for name, error in zip(self.names, errors, strict=True)}


# --- Whether forecasts keep to the road ---


class OffRoad(AgentMetric):
    """The share of an agent's modes that leave the drivable area, where the map has one."""

    names = ("off_road",)

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if not truth.drivable:
            return {}
        scored = forecast.top(self.rules.k) if forecast.prob.shape[1] > self.rules.k else forecast  # in any order
        return {"off_road": leaves_area(scored.xy, truth.drivable).mean(1)}


class DrivableAreaCompliance(AgentMetric):
    """The share of an agent's modes that stay on Argoverse 1's raster of the drivable area, where the store has it."""

    names = ("dac_1", "dac_k")
    higher_is_better = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        if truth.drivable_raster is None:
            return {}
        on_road = truth.drivable_raster.contains(forecast.top(self.rules.k).xy)  # [agents, modes, steps]
        stays = np.asarray(on_road.all(2))
        return {"dac_1": stays[:, 0], "dac_k": stays.mean(1)}


def leaves_area(xy: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """Whether a path has a point in none of the polygons: [..., steps, 2] -> [...]."""
    is_inside = in_any_polygon(xy.reshape(-1, 2), polygons).reshape(xy.shape[:-1])
    return np.asarray(~is_inside.all(-1))


def in_any_polygon(points: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """Whether each point lies in any polygon: [points, 2], each [corners, 2] -> [points].

    A ray from a point inside a polygon crosses an odd number of its edges. A point that is not finite is in none.
    """
    if not polygons:
        return np.zeros(len(points), bool)
    order = points[:, 1].argsort()
    x, y = points[:, 0][order], points[:, 1][order]
    start_x, start_y = np.concatenate(polygons).T  # each [edges]
    end_x, end_y = np.concatenate([part for one in polygons for part in (one[1:], one[:1])]).T
    polygon_of_edge = np.arange(len(polygons)).repeat([len(one) for one in polygons])

    # The rays run along x. As the points are sorted by y, those level with an edge are a run, and most runs are empty.
    low_y: np.ndarray = np.minimum(start_y, end_y)
    high_y: np.ndarray = np.maximum(start_y, end_y)
    first = y.searchsorted(low_y, "right")
    count = y.searchsorted(high_y, "right") - first
    count[np.maximum(start_x, end_x) < x.min(initial=np.inf)] = 0  # no ray starts before such an edge
    edge = np.arange(len(count)).repeat(count)  # [pairs]
    point = np.arange(len(edge)) + (first + count - count.cumsum())[edge]

    # A ray crosses an edge if it starts on the left of one that rises, or on the right of one that falls.
    run, rise = (end_x - start_x)[edge], (end_y - start_y)[edge]
    is_left = run * (y[point] - end_y[edge]) >= rise * (x[point] - end_x[edge])
    crosses = is_left == (rise > 0)

    cell = (len(points) * polygon_of_edge)[edge] + point
    crossings = np.bincount(cell[crosses], minlength=len(polygons) * len(points))
    is_inside = np.empty(len(points), bool)
    is_inside[order] = (crossings & 1).reshape(len(polygons), len(points)).any(0)
    return is_inside & np.isfinite(points[:, 0])
