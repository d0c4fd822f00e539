"""Placing K centres in a cloud of weighted points, so that the expected distance to the nearest one is least.

Rounding must not grow into another forecast. So each centre starts exactly on a point of the cloud, and the points near
a border are shared between the centres on either side.
A CPU mostly runs loops/centres.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.cloud import Cloud
from models.routecast.quick_maths import LOG2_E, soft_weight

GREEDY_STRIDE = 3  # the starts are judged on every third point
ITERATIONS = 9
OVERSHOOT = 1.8  # each step is so much longer than the way to the median,
MOMENTUM = 0.2  # and repeats this share of the step before. Both save iterations
BORDER_SOFTNESS = 0.1  # as a share of the expected error plus a point's own distance from its centre
MEDIAN_SOFTNESS = 2.5  # in expected errors. So soft a median lies further out, which suits unfamiliar streets
LEAST_SQUARE = 1e-12  # of a distance


class Ownership(NamedTuple):
    """A centre owns `closeness * weight` of a point."""

    closeness: Tensor  # [targets, modes, points]: 1 for a point's nearest centre, and soon 0 for the others
    weight: Tensor  # [targets, 1, points]
    expected: Tensor  # [targets, 1, 1]: the mean distance from a point to its nearest centre


class Shares(NamedTuple):
    pull: Tensor  # [targets, modes, points]: the weights whose mean is a step towards each centre's median
    prob: Tensor  # [targets, modes]
    error: Tensor  # [targets, modes]


@torch.no_grad()
def place_centres(cloud: Cloud, candidates: Tensor, modes: int) -> Tensor:
    """[targets, candidates, 2] -> [targets, modes, 2]."""
    thin_cloud = Cloud._make(values[:, :, 1::GREEDY_STRIDE].contiguous() for values in cloud)
    return _moved_to_medians(_greedy_starts(candidates, thin_cloud, modes), cloud)


def shares_of(centres: Tensor, cloud: Cloud) -> Shares:
    """These are reported, so the distances come from differences, which lose less to rounding than `_distances`."""
    x, y = centres[..., :1] - cloud.xy[:, :1], centres[..., 1:] - cloud.xy[:, 1:]
    distance = (x * x).addcmul_(y, y).clamp_min_(LEAST_SQUARE).sqrt_()  # [targets, modes, points]
    closeness, weight, expected = _ownership(distance, cloud.weight)
    owned = closeness * weight
    prob = owned.sum(2)
    pull = owned / (distance + MEDIAN_SOFTNESS * expected)
    return Shares(pull, prob, (owned * distance).sum(2) / prob)


def _greedy_starts(candidates: Tensor, cloud: Cloud, modes: int) -> Tensor:
    """Start at the mean. Then add, one at a time, the candidate that most lowers the expected distance."""
    weight = cloud.weight / cloud.weight.sum(2, keepdim=True)
    mean = weight @ cloud.xy.mT
    terms = _point_terms(cloud.xy)
    cost = _distances(candidates, terms).mul_(weight)  # [targets, candidates, points]
    least_cost = _distances(mean, terms).mul_(weight)  # [targets, 1, points], with the centres so far
    centres = [mean]
    for _ in range(modes - 1):
        cost.clamp_max_(least_cost)  # each point's cost if that candidate were added
        best = cost.sum(2, keepdim=True).argmin(1, keepdim=True)  # [targets, 1, 1]
        least_cost = cost.gather(1, best.expand_as(least_cost))
        centres.append(candidates.gather(1, best.expand_as(mean)))
    return torch.cat(centres, 1)


def _moved_to_medians(centres: Tensor, cloud: Cloud) -> Tensor:
    """Each moves to the median of the points that it owns. Weiszfeld's step is their mean, by weight over distance."""
    terms = _point_terms(cloud.xy)
    xy_and_one = F.pad(cloud.xy, (0, 0, 0, 1), value=1.0)  # so that one product also sums the weights
    step = torch.zeros_like(centres)
    for _ in range(ITERATIONS):
        distance = _distances(centres, terms)
        closeness, weight, expected = _ownership(distance, cloud.weight)
        strength = closeness.div_(distance.add_(expected, alpha=MEDIAN_SOFTNESS))
        weighted_xy, total = torch.bmm(xy_and_one * weight, strength.mT).mT.split_with_sizes([2, 1], 2)
        way = weighted_xy / total - centres
        step = (OVERSHOOT * way).add_(step, alpha=MOMENTUM)
        centres = centres + step
    return centres


def _ownership(distance: Tensor, weight: Tensor) -> Ownership:
    """A point's weight goes to its nearest centre. distance: [targets, modes, points]; weight: [targets, 1, points]."""
    nearest = distance.amin(1, keepdim=True)
    expected = (weight * nearest).sum(2, keepdim=True)
    border = (expected + nearest) * (BORDER_SOFTNESS / LOG2_E)
    closeness = soft_weight((nearest - distance).div_(border))
    return Ownership(closeness, weight / closeness.sum(1, keepdim=True), expected)


def _point_terms(xy: Tensor) -> Tensor:
    """For `_distances`: [targets, 2, points] -> [targets, 5, points]."""
    x, y = xy.unbind(1)
    one = torch.ones_like(x)
    return torch.stack([-2 * x, -2 * y, one, one, x * x + y * y], 1)


def _distances(centres: Tensor, point_terms: Tensor) -> Tensor:
    """centres: [targets, centres, 2] -> [targets, centres, points].

    A squared distance is -2 c·p + |c|² + |p|², so one product gives them all.
    """
    centre_terms = torch.cat([centres, centres * centres, torch.ones_like(centres[..., :1])], 2)
    return torch.bmm(centre_terms, point_terms).clamp_min_(LEAST_SQUARE).sqrt_()
