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
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    return np.sqrt(np.fmin.reduce(dx * dx + dy * dy, -1)) < collision_m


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
    clashes = _clashes_with_earlier(xy, collision_m)
    last_to_clash = max(clashes, default=-1)
    choices: np.ndarray = np.zeros((1, 0), int)  # [worlds, agents so far]
    cost: np.ndarray = np.zeros(1)  # [worlds]
    for agent in range(len(xy)):
        longer = cost[:, None] + surprise[agent]  # [worlds, its modes]
        if agent in clashes:
            near, by_modes = clashes[agent]
            longer += _COLLISION_COST * by_modes[np.arange(len(near)), choices[:, near]].sum(1)
        width = _BEAM if agent < last_to_clash else min(count, _BEAM)  # after it, no world can overtake another
        world, mode = np.divmod(longer.argsort(None, kind="stable")[:width], longer.shape[1])
        choices, cost = np.concatenate([choices[world], mode[:, None]], 1), longer[world, mode]
    agents = np.arange(len(xy))[:, None]
    choices = choices[:count].T
    log_prob = -surprise[agents, choices].sum(0)
    order = np.argsort(-log_prob, kind="stable")
    world_prob = np.exp(log_prob[order] - log_prob.max())
    return xy[agents, choices[:, order]], world_prob / world_prob.sum()


def _clashes_with_earlier(xy: np.ndarray, collision_m: float) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each agent that can hit earlier ones: those, and which modes collide, [those, their modes, its modes]."""
    planes = xy.reshape(len(xy), -1, 2).swapaxes(1, 2).copy()  # [agents, 2, points]
    gaps = planes.min(2)[:, None] - planes.max(2)  # [agents, agents, 2], between the boxes around their paths
    is_apart = (gaps > collision_m).any(2)
    may_meet = np.tril(~(is_apart | is_apart.T), -1)
    found = {}
    for agent in np.flatnonzero(may_meet.any(1)).tolist():
        near = np.flatnonzero(may_meet[agent])
        by_modes = collide(xy[near, :, None], xy[agent], collision_m)
        if by_modes.any():
            found[agent] = near, by_modes
    return found
