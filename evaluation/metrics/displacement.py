"""How far forecasts lie from the truth, agent by agent, in float64."""

import numpy as np

from data.spec import AV1, DataSet
from evaluation.forecast import Forecast, most_probable
from evaluation.metrics.base import MISS_M, AgentMetric, Columns
from evaluation.truth import Truth
from utils.masks import last_seen

MODES = AV1.modes  # the default of the functions that take a number of modes
_LEAST_PROBABILITY = 0.05


def _keys(*names: str) -> tuple[str, ...]:
    """Each metric for the most probable mode alone, and for the K most probable."""
    return tuple(f"{name}_{suffix}" for suffix in "1k" for name in names)


class Displacement(AgentMetric):
    """The best mode is the one with the lowest final error, as in Argoverse."""

    names = _keys("minade", "minfde", "mr", "brier_fde", "lowest_ade")

    def rows(self, truth: Truth, forecast: Forecast) -> Columns:
        columns = _displacement(forecast.xy, forecast.prob, truth.xy, truth.valid, self.rules.k, self.rules.miss_m)
        return {name: columns[name] for name in self.names}


class Av1Displacement(Displacement):
    names = _keys("minade", "minfde", "mr", "brier_fde", "p_fde", "lowest_ade")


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
    return list((Av1Displacement if data_ver in (AV1, AV1.name) else Displacement).names)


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
    return {name: columns[name] for name in metric_names(data_ver)}


def _displacement(
    xy: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, k: int, miss_m: float
) -> Columns:
    xy, prob = most_probable(xy, prob, k)
    mean, final = errors_m(xy, truth, valid)
    columns: Columns = {}
    for suffix, count in (("1", 1), ("k", k)):
        best = np.arange(len(prob)), final[:, :count].argmin(1)
        final_m = final[best]
        best_prob = prob[best] / prob[:, :count].sum(1)
        columns |= {
            f"minade_{suffix}": mean[best],
            f"minfde_{suffix}": final_m,
            f"mr_{suffix}": np.where(np.isnan(final_m), np.nan, final_m > miss_m),
            f"brier_fde_{suffix}": final_m + (1 - best_prob) ** 2,
            f"p_fde_{suffix}": final_m - np.log(np.maximum(best_prob, _LEAST_PROBABILITY)),
            f"lowest_ade_{suffix}": mean[:, :count].min(1),
        }
    return columns
