"""Argoverse 2's multi-agent metrics, which judge worlds: one mode for each scored agent of a scene."""

import numpy as np

from evaluation.forecast import Forecast
from evaluation.metrics.base import MISS_M, Columns, Metric
from evaluation.metrics.displacement import errors_m
from evaluation.truth import Truth
from evaluation.worlds import COLLISION_M, collide, form_worlds

_AGENTS_AT_ONCE = 64  # which bounds the memory


class WorldErrors(Metric):
    """The `world_` errors have one row a scene, and the `actor_` shares one row a track."""

    names = ("world_minade", "world_minfde", "world_brier_fde", "actor_mr", "actor_cr")
    multi_agent = True

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        collision_m = self.rules.spec.collision_m
        worlds, prob = form_worlds(forecast.xy, forecast.prob, self.rules.k, forecast.joint, collision_m)
        return _best_world(worlds, prob, truth.xy, truth.valid, self.rules.miss_m, collision_m)


def world_metrics(
    worlds: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, miss_m: float = MISS_M
) -> dict[str, tuple[float, int]]:
    """One scene's sums and counts."""
    rows = _best_world(worlds, prob, truth, valid, miss_m, COLLISION_M)
    return {name: (values.sum(), len(values)) for name, values in rows.items()}


def _best_world(
    worlds: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, miss_m: float, collision_m: float
) -> Columns:
    """worlds: [agents, worlds, steps, 2]; prob: [worlds]. The best has the lowest mean final error."""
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
    """[agents, steps, 2] -> [agents]."""
    pairs = np.concatenate(
        [
            collide(paths[start : start + _AGENTS_AT_ONCE, None], paths, collision_m)
            for start in range(0, len(paths), _AGENTS_AT_ONCE)
        ]
    )
    np.fill_diagonal(pairs, False)
    return np.asarray(pairs.any(1))
