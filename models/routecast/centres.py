"""Placing K centres in a cloud of weighted points, so that the expected distance to the nearest one is least.

Rounding must not grow into another forecast. So each centre starts exactly on a point of the cloud, and the points near
a border are shared between the centres on either side.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.cloud import Cloud
from models.routecast.routes import LOG2_E, soft_weight

CANDIDATES_A_MODE = 3  # on each route: the points that a centre may start from,
_CANDIDATE_SHARE = 0.75  # which are taken from this inner share of each component's points
GREEDY_STRIDE = 3  # the starts are judged on every third point
_ITERATIONS = 12
_OVERSHOOT = 1.8  # each step is so much longer than the way to the median, which about halves the steps needed
_BORDER_SOFTNESS = 0.1  # as a share of the expected error plus a point's own distance from its centre
_MEDIAN_SOFTNESS = 2.5  # in expected errors. So soft a median lies further out, which suits unfamiliar streets


class Points(NamedTuple):
    xy: Tensor  # [targets, 2, points]
    weight: Tensor  # [targets, 1, points]


class Pulls(NamedTuple):
    """Each [targets, modes, points], but `weight`. A centre owns `closeness * weight` of a point."""

    distance: Tensor
    closeness: Tensor  # 1 for a point's nearest centre, and soon 0 for the others
    weight: Tensor  # [targets, 1, points]
    strength: Tensor  # times `weight`, these are the weights whose mean is a step towards each centre's median


class Shares(NamedTuple):
    pull: Tensor  # [targets, modes, points]: as in `Pulls`, and with its weight
    prob: Tensor  # [targets, modes]
    error: Tensor  # [targets, modes]


def candidate_pattern(pattern: Tensor, count: int) -> Tensor:
    """The points that a centre may start from: [components, points, 2] -> [components, count, 2]."""
    stride = max(1, int(_CANDIDATE_SHARE * pattern.shape[1] / count))
    return pattern[:, : stride * count : stride]


@torch.no_grad()
def place_centres(cloud: Cloud, candidates: Tensor, modes: int) -> Tensor:
    """[targets, candidates, 2] -> [targets, modes, 2]."""
    some = Points(cloud.xy[:, :, 1::GREEDY_STRIDE].contiguous(), cloud.weight[:, :, 1::GREEDY_STRIDE])
    starts = _greedy_starts(candidates, some, modes)
    return _moved_to_medians(starts, Points(cloud.xy, cloud.weight))


def shares_of(centres: Tensor, cloud: Cloud) -> Shares:
    pulls = _pulls(centres, Points(cloud.xy, cloud.weight))
    owned = pulls.closeness * pulls.weight
    prob = owned.sum(2)
    return Shares(pulls.strength * pulls.weight, prob, (owned * pulls.distance).sum(2) / prob)


def _greedy_starts(candidates: Tensor, points: Points, modes: int) -> Tensor:
    """Start at the mean. Then add, one at a time, the candidate that most lowers the expected distance."""
    weight = points.weight / points.weight.sum(2, keepdim=True)
    mean = weight @ points.xy.mT
    cost = _distances(candidates, points.xy).mul_(weight)  # [targets, candidates, points]
    least_cost = _distances(mean, points.xy) * weight  # [targets, 1, points], with the centres so far
    chosen = []
    for _ in range(modes - 1):
        best = torch.minimum(least_cost, cost).sum(2, keepdim=True).argmin(1, keepdim=True)  # [targets, 1, 1]
        least_cost = torch.minimum(least_cost, cost.gather(1, best.expand_as(least_cost)))
        chosen.append(best)
    centres = [mean, *(candidates.gather(1, best.expand_as(mean)) for best in chosen)]
    return torch.cat(centres, 1)


def _moved_to_medians(centres: Tensor, points: Points) -> Tensor:
    """Each moves to the median of the points that are nearest to it."""
    xy_and_one = F.pad(points.xy, (0, 0, 0, 1), value=1.0)  # so that one product also sums the weights
    for _ in range(_ITERATIONS):
        pulls = _pulls(centres, points)
        weighted_xy, total = torch.bmm(xy_and_one * pulls.weight, pulls.strength.mT).mT.split(2, 2)
        centres = centres.lerp(weighted_xy / total, _OVERSHOOT)
    return centres


def _pulls(centres: Tensor, points: Points) -> Pulls:
    """A point's weight goes to its nearest centre. Dividing that by the distance is Weiszfeld's step to a median."""
    distance = _distances(centres, points.xy)
    nearest = distance.amin(1, keepdim=True)
    expected = (points.weight * nearest).sum(2, keepdim=True) + 1e-6
    sharpness = (LOG2_E / _BORDER_SOFTNESS) / (expected + nearest)
    closeness = soft_weight(torch.addcmul(nearest * sharpness, distance, sharpness, value=-1))
    weight = (points.weight + 1e-12) / closeness.sum(1, keepdim=True)
    return Pulls(distance, closeness, weight, closeness / (distance + _MEDIAN_SOFTNESS * expected))


def _distances(centres: Tensor, points: Tensor) -> Tensor:
    """[targets, centres, 2], [targets, 2, points] -> [targets, centres, points]."""
    x, y = centres[..., :1] - points[:, :1], centres[..., 1:] - points[:, 1:]
    if x.requires_grad:
        return (x * x + y * y).sqrt()
    return x.mul_(x).addcmul_(y, y).rsqrt_().reciprocal_()  # on AMD's processors, `sqrt` is slower than these two
