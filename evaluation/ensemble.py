"""Several forecasts of a scene as one."""

from collections.abc import Sequence

import numpy as np
import torch

from evaluation.forecast import Forecast
from evaluation.metrics.displacement import MODES
from utils.cluster import cluster


def ensemble(members: Sequence[Forecast], modes: int = MODES) -> Forecast:
    """For the tracks that all members predict. Members that agree entirely have nothing to merge.

    Each agent's modes are merged apart from the others', so the result is not joint.
    """
    if len(members) == 1:
        return members[0]
    shared = [track for track in members[0].track_ids if all(track in other.track_ids for other in members[1:])]
    first, *others = members = [member.take(shared) for member in members]
    if all(np.array_equal(other.xy, first.xy) and np.array_equal(other.prob, first.prob) for other in others):
        return first
    xy = torch.from_numpy(np.concatenate([member.xy for member in members], 1))
    weight = torch.from_numpy(np.concatenate([m.prob / m.prob.sum(1, keepdims=True) for m in members], 1))
    shares, prob = cluster(xy[:, :, -1], weight, min(modes, weight.shape[1]))
    merged = torch.einsum("akm,amsc->aksc", shares, xy)  # agents, kept modes, members' modes, steps, coordinates
    return Forecast(first.scene_id, shared, merged.numpy(), prob.numpy(), joint=False)
