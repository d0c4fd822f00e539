"""Joint futures: one mode for each agent of a scene, with one probability."""

import numpy as np

from data.spec import AV2
from evaluation.forecast import most_probable
from utils.moved import moved_names

__getattr__ = moved_names(__name__)
COLLISION_M = AV2.collision_m
_BEAM = 256
_COLLISION_COST = 1e5  # in nats: more than any difference in probability


def collide(a: np.ndarray, b: np.ndarray, collision_m: float) -> np.ndarray:
    """Whether two paths, [..., steps, 2], come too close at the same step."""
    return (np.hypot(a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]) < collision_m).any(-1)


def are_worlds(prob: np.ndarray) -> bool:
    """Whether all agents share their probabilities, which is how a multi-agent submission shows that it is joint."""
    return bool((prob == prob[0]).all())


def form_worlds(
    xy: np.ndarray,
    prob: np.ndarray,
    count: int = AV2.modes,
    joint: bool | None = None,
    collision_m: float = COLLISION_M,
) -> tuple[np.ndarray, np.ndarray]:
    """[agents, modes, steps, 2], [agents, modes] -> [agents, worlds, steps, 2], [worlds], the most probable first.

    `joint` is as in a `Forecast`. Otherwise agents are taken as independent. A beam search keeps the worlds with the
    fewest collisions, and of those the most probable; it is exact when no modes collide.
    """
    xy, ranked = most_probable(xy, prob, count)
    if len(xy) == 1 or (are_worlds(prob) if joint is None else joint):
        return xy, ranked[0]
    surprise = -np.log(np.maximum(ranked, 1e-30))
    choices: np.ndarray = np.zeros((1, 0), int)  # [worlds, agents so far]
    cost: np.ndarray = np.zeros(1)  # [worlds]
    for agent in range(len(xy)):
        clashes = collide(xy[:agent, :, None], xy[agent], collision_m)  # [earlier agents, their modes, its modes]
        near = np.flatnonzero(clashes.any((1, 2)))
        longer = cost[:, None] + surprise[agent] + _COLLISION_COST * clashes[near, choices[:, near]].sum(1)
        world, mode = np.unravel_index(np.argsort(longer, axis=None, kind="stable")[:_BEAM], longer.shape)
        choices, cost = np.column_stack([choices[world], mode]), longer[world, mode]
    agents = np.arange(len(xy))[:, None]
    choices = choices[:count].T
    log_prob = -surprise[agents, choices].sum(0)
    order = np.argsort(-log_prob, kind="stable")
    world_prob = np.exp(log_prob[order] - log_prob.max())
    return xy[agents, choices[:, order]], world_prob / world_prob.sum()
