"""Several forecasts of a scene as one."""

from collections.abc import Sequence

import numpy as np

from utils.forecast import Forecast
from utils.metrics import MODES


def ensemble(members: Sequence[Forecast], modes: int = MODES) -> Forecast:
    """For the tracks that all members predict. Members that agree entirely have nothing to merge."""
    shared = [track for track in members[0].track_ids if all(track in other.track_ids for other in members[1:])]
    first, *others = members = [member.take(shared) for member in members]
    if all(np.array_equal(other.xy, first.xy) and np.array_equal(other.prob, first.prob) for other in others):
        return first
    weights = np.concatenate([member.prob / member.prob.sum(1, keepdims=True) for member in members], 1)
    return Forecast(first.scene_id, shared, *cluster(np.concatenate([m.xy for m in members], 1), weights, modes))


def cluster(xy: np.ndarray, weight: np.ndarray, modes: int) -> tuple[np.ndarray, np.ndarray]:
    """Ward's method on end points: merge the pair of modes that adds the least spread, until few enough are left.

    [agents, many, steps, 2], [agents, many] -> [agents, modes, steps, 2], [agents, modes]. A merged mode is the mean
    of its parts, weighted by probability.
    """
    xy, weight, agents = xy.copy(), weight + 1e-12, np.arange(len(xy))
    for left in range(xy.shape[1], modes, -1):
        i, j = np.triu_indices(left, 1)
        apart = np.square(xy[:, i, -1] - xy[:, j, -1]).sum(-1)
        pair = (apart * weight[:, i] * weight[:, j] / (weight[:, i] + weight[:, j])).argmin(1)
        kept, merged, last = (agents, i[pair]), (agents, j[pair]), (agents, left - 1)
        weight[kept] += weight[merged]
        xy[kept] += (xy[merged] - xy[kept]) * (weight[merged] / weight[kept])[:, None, None]
        xy[merged], weight[merged] = xy[last], weight[last]
    return xy[:, :modes], weight[:, :modes] / weight[:, :modes].sum(1, keepdims=True)
