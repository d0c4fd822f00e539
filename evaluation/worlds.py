"""Joint futures: one mode for each agent of a scene, with one probability. And the multi-agent metrics."""

import numpy as np

from evaluation.metrics.displacement import MISS_M, MODES, errors_m, most_probable

COLLISION_M = 1.0
_BEAM = 256
_COLLISION_COST = 1e5  # in nats: more than any difference in probability


def _touch(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether two paths, [..., steps, 2], come too close at the same step."""
    return (np.hypot(a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]) < COLLISION_M).any(-1)


def are_worlds(prob: np.ndarray) -> bool:
    """Agents that share their probabilities, as in a multi-agent submission, are taken to be joint already."""
    return bool((prob == prob[0]).all())


def form_worlds(xy: np.ndarray, prob: np.ndarray, count: int = MODES) -> tuple[np.ndarray, np.ndarray]:
    """[agents, modes, steps, 2], [agents, modes] -> [agents, worlds, steps, 2], [worlds], the most probable first.

    Agents are taken as independent. A beam search keeps the worlds with the fewest collisions, and of those the
    most probable; it is exact when no modes collide.
    """
    xy, ranked = most_probable(xy, prob, count)
    if are_worlds(prob):
        return xy, ranked[0]
    surprise = -np.log(np.maximum(ranked, 1e-30))
    choices, cost = np.zeros((1, 0), int), np.zeros(1)
    for agent in range(len(xy)):
        clashes = _touch(xy[:agent, :, None], xy[agent])  # [earlier agents, their modes, this one's modes]
        longer = cost[:, None] + surprise[agent] + _COLLISION_COST * clashes[np.arange(agent), choices].sum(1)
        world, mode = np.unravel_index(np.argsort(longer, axis=None, kind="stable")[:_BEAM], longer.shape)
        choices, cost = np.column_stack([choices[world], mode]), longer[world, mode]
    agents = np.arange(len(xy))[:, None]
    choices = choices[:count].T
    log_joint = -surprise[agents, choices].sum(0)
    order = np.argsort(-log_joint, kind="stable")
    joint = np.exp(log_joint[order] - log_joint.max())
    return xy[agents, choices[:, order]], joint / joint.sum()


def world_metrics(
    worlds: np.ndarray, prob: np.ndarray, truth: np.ndarray, valid: np.ndarray, miss_m: float = MISS_M
) -> dict[str, tuple[float, int]]:
    """One scene's sums and counts. The `actor_` shares count tracks, and the `world_` errors count scenes."""
    known = valid.any(1)
    mean, final = errors_m(worlds[known], truth[known], valid[known])
    best = final.mean(0).argmin()
    fde, paths = final[:, best], worlds[:, best]
    collides = (_touch(paths[:, None], paths) & ~np.eye(len(paths), dtype=bool)).any(1)
    return {
        "world_minade": (mean[:, best].mean(), 1),
        "world_minfde": (fde.mean(), 1),
        "world_brier_fde": (fde.mean() + (1 - prob[best]) ** 2, 1),
        "actor_mr": ((fde > miss_m).sum(), len(fde)),
        "actor_cr": (collides.sum(), len(paths)),
    }
