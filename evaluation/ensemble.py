"""Several forecasts of a scene as one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evaluation.forecast import Forecast
from evaluation.metrics.displacement import MODES


def ensemble(members: Sequence[Forecast], modes: int = MODES) -> Forecast:
    """For the tracks that all members predict. Members that agree entirely have nothing to merge."""
    shared = [track for track in members[0].track_ids if all(track in other.track_ids for other in members[1:])]
    first, *others = members = [member.take(shared) for member in members]
    if all(np.array_equal(other.xy, first.xy) and np.array_equal(other.prob, first.prob) for other in others):
        return first
    xy = torch.from_numpy(np.concatenate([member.xy for member in members], 1))
    weight = torch.from_numpy(np.concatenate([m.prob / m.prob.sum(1, keepdims=True) for m in members], 1))
    shares, prob = cluster(xy[:, :, -1], weight, min(modes, weight.shape[1]))
    return Forecast(first.scene_id, shared, torch.einsum("akm,amsc->aksc", shares, xy).numpy(), prob.numpy())


def cluster(ends: Tensor, weight: Tensor, modes: int) -> tuple[Tensor, Tensor]:
    """Ward's method on end points: merge the pair of modes that adds the least spread, until few enough are left.

    [agents, many, 2], [agents, many] -> each old mode's share in each new one, [agents, modes, many], and the new
    probabilities. No shape depends on a value, so that a network can do this on the device, and be exported.
    """
    many, weight = weight.shape[1], weight + 1e-9
    slots = torch.arange(many, device=weight.device)
    mass, place, owner = weight.detach(), ends.detach(), slots.expand(weight.shape)
    for _ in range(many - modes):
        x, y = (place[:, :, None] - place[:, None]).unbind(-1)
        joint = mass[:, :, None] * mass[:, None]
        cost = (x * x + y * y) * joint / (mass[:, :, None] + mass[:, None])
        pair = torch.where((joint > 0) & (slots[:, None] < slots), cost, torch.inf).flatten(1).argmin(1, keepdim=True)
        kept, merged = pair // many, pair % many
        both = mass * ((slots == kept) | (slots == merged))
        total = both.sum(1, keepdim=True)
        place = torch.where((slots == kept)[..., None], (both / total)[:, None] @ place, place)
        mass = torch.where(slots == kept, total, mass * (slots != merged))
        owner = torch.where(owner == merged, kept, owner)
    number = ((mass > 0).long().cumsum(1) - 1).gather(1, owner)
    parts = (number[:, None] == slots[:modes, None]) * weight[:, None]
    return parts / parts.sum(2, keepdim=True), parts.sum(2) / weight.sum(1, keepdim=True)
