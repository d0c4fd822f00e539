"""How far forecasts lie from the truth, agent by agent, in float64."""

import numpy as np

from data.spec import AV1, AV2, DataSet
from evaluation.forecast import Forecast, most_probable
from evaluation.metrics.base import MISS_M, AgentMetric, Columns, Rules
from evaluation.truth import Truth
from utils.masks import last_seen

MODES = AV1.modes  # the default of the functions that take a number of modes
_LEAST_PROBABILITY = 0.05


def _keys(*names: str) -> tuple[str, ...]:
    """Each metric for the most probable mode alone, and for the K most probable."""
    return tuple(f"{name}_{suffix}" for suffix in "1k" for name in names)


class Displacement(AgentMetric):
    """The best mode is the one with the lowest final error, as in Argoverse."""

    spare_names = _keys("brier_ade")
    names = _keys("minade", "minfde", "mr", "brier_fde", "lowest_ade") + spare_names

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        columns = _displacement(forecast.xy, forecast.prob, truth.xy, truth.valid, self.rules.k, self.rules.miss_m)
        return self._choose(columns)

    def _choose(self, columns: Columns) -> Columns:
        return {name: columns[name] for name in self.names if name in columns}


class Av1Displacement(Displacement):
    """Argoverse 1's scorer takes every figure from the best mode. Argoverse 2's takes `brier_ade` from another."""

    spare_names = _keys("brier_ade", "p_ade", "p_mr")
    names = _keys("minade", "minfde", "mr", "brier_fde", "p_fde", "lowest_ade") + spare_names

    def _choose(self, columns: Columns) -> Columns:
        return super()._choose(columns | {"brier_ade_k": columns["brier_minade_k"]})


class SeparateDisplacement(Displacement):
    """The mean and the final error each take their own best mode, as papers on pedestrians do."""

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        columns = super().rows(truth, forecast)
        return columns | {"minade_k": columns["lowest_ade_k"]}


def errors_m(xy: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and final errors, each [agents, modes], over the steps at which the truth is known."""
    distance = np.hypot(xy[..., 0] - truth[:, None, :, 0], xy[..., 1] - truth[:, None, :, 1])  # [agents, modes, steps]
    mean = (distance * valid[:, None]).sum(2) / valid.sum(1)[:, None]
    final = distance[np.arange(len(distance)), :, last_seen(valid)]
    return mean, final


def metric_names(data_ver: DataSet) -> list[str]:
    """The keys of `agent_metrics`."""
    return list(_metric_for(data_ver).names)


def _metric_for(data_ver: DataSet) -> Displacement:
    is_av1 = data_ver in (AV1, AV1.name)
    return Av1Displacement(Rules(AV1, MODES)) if is_av1 else Displacement(Rules(AV2, MODES))


def agent_metrics(
    xy: np.ndarray,
    prob: np.ndarray,
    truth: np.ndarray,
    valid: np.ndarray,
    data_ver: DataSet,
    k: int = MODES,
    miss_m: float = MISS_M,
) -> Columns:
    """Argoverse's metrics from plain arrays.

    [agents, modes, steps, 2], [agents, modes], [agents, steps, 2], [agents, steps] -> one value an agent.
    """
    columns = _displacement(xy, prob, truth, valid, k, miss_m)
    return _metric_for(data_ver)._choose(columns)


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
