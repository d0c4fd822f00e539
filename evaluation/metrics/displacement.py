"""The Argoverse metrics, agent by agent, in float64."""

import numpy as np

MODES = 6
MISS_M = 2.0
_LEAST_PROBABILITY = 0.05


def metric_names(data_ver: str) -> list[str]:
    names = ["minade", "minfde", "mr", "brier_fde", *(["p_fde"] if data_ver == "av1" else []), "lowest_ade"]
    return [f"{name}_{suffix}" for suffix in "1k" for name in names]


def most_probable(xy: np.ndarray, prob: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` most probable modes, ties in their given order, with probabilities rescaled to sum to 1."""
    index = np.arange(len(prob))[:, None], np.argsort(-prob, axis=1, kind="stable")[:, :k]
    return xy[index], prob[index] / prob[index].sum(1, keepdims=True)


def errors_m(xy: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and final errors, each [agents, modes], over the steps at which the truth is known."""
    distance = np.hypot(xy[..., 0] - truth[:, None, :, 0], xy[..., 1] - truth[:, None, :, 1])
    last = valid.shape[1] - 1 - valid[:, ::-1].argmax(1)
    return (distance * valid[:, None]).sum(2) / valid.sum(1)[:, None], distance[np.arange(len(last)), :, last]


def agent_metrics(
    xy: np.ndarray,
    prob: np.ndarray,
    truth: np.ndarray,
    valid: np.ndarray,
    data_ver: str,
    k: int = MODES,
    miss_m: float = MISS_M,
) -> dict[str, np.ndarray]:
    """[agents, modes, steps, 2], [agents, modes], [agents, steps, 2], [agents, steps] -> one value an agent."""
    xy, prob = most_probable(xy, prob, k)
    mean, final = errors_m(xy, truth, valid)
    values: dict[str, np.ndarray] = {}
    for suffix, count in (("1", 1), ("k", k)):
        best = np.arange(len(prob)), final[:, :count].argmin(1)
        fde, p = final[best], prob[best] / prob[:, :count].sum(1)
        values |= {
            f"minade_{suffix}": mean[best],
            f"minfde_{suffix}": fde,
            f"mr_{suffix}": np.where(np.isnan(fde), np.nan, fde > miss_m),
            f"brier_fde_{suffix}": fde + (1 - p) ** 2,
            f"p_fde_{suffix}": fde - np.log(np.maximum(p, _LEAST_PROBABILITY)),
            f"lowest_ade_{suffix}": mean[:, :count].min(1),
        }
    return {name: values[name] for name in metric_names(data_ver)}
