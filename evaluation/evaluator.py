"""The evaluator that the shipped configs name."""

from typing import Any

import numpy as np

from data.batch import Batch
from evaluation.metrics.displacement import MISS_M, MODES, agent_metrics, metric_names
from utils.tensors import to_ndarray


class TrajPredictionEvaluator:
    """Scores the focal agents. `traj_pred` is in the batch's frame: metres from each scene's origin."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.data_ver: str = config["data_ver"]
        self.miss_thres: float = config.get("miss_thres", MISS_M)
        self.modes: int = min(config.get("g_num_modes", MODES), MODES)
        self.metric_names = metric_names(self.data_ver)

    def scored(self, data: Batch) -> int:
        """How many agents the means of `evaluate` are over: those whose future is known."""
        return int(data.future.valid[:, 0].any(1).sum())

    def evaluate(self, post_out: dict[str, Any], data: Batch) -> dict[str, float]:
        valid = to_ndarray(data.future.valid[:, 0])
        known = valid.any(1)
        xy, prob, truth = to_ndarray((post_out["traj_pred"], post_out["prob_pred"], data.future.xy[:, 0]), np.float64)
        values = agent_metrics(
            xy[known, ..., :2], prob[known], truth[known], valid[known], self.data_ver, self.modes, self.miss_thres
        )
        return {name: float(value.mean()) for name, value in values.items()}
