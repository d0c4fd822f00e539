"""Placing K centres in a cloud of weighted points, so that the expected distance to the nearest one is least.

Rounding must not grow into another forecast. So each centre starts exactly on a point of the cloud, and the points near
a border are shared between the centres on either side.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.cloud import Cloud
from models.routecast.routes import LOG2_E, soft_weight
from models.rows import rows_of

CANDIDATES_A_MODE = 3  # on each route: the points that a centre may start from,
_CANDIDATE_SHARE = 0.75  # which are taken from this inner share of each component's points
GREEDY_STRIDE = 3  # the starts are judged on every third point
_ITERATIONS = 12
_OVERSHOOT = 1.8  # each step is so much longer than the way to the median, which about halves the steps needed
_BORDER_SOFTNESS = 0.1  # as a share of the expected error plus a point's own distance from its centre
_MEDIAN_SOFTNESS = 2.5  # in expected errors. So soft a median lies further out, which suits unfamiliar streets
_WEIGHTLESS = 1e-13  # the points of a route that does not exist weigh less than this
_CPU_PAIRS_A_BLOCK = 2**18  # of centres and points. So few stay in the processor's cache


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


@torch.no_grad()
def place_centres(cloud: Cloud, modes: int, candidates_a_component: int) -> Tensor:
    """[targets, modes, 2]."""
    points = cloud.pattern.shape[1]
    stride = max(1, int(_CANDIDATE_SHARE * points / candidates_a_component))
    by_component = cloud.xy.unflatten(2, (-1, points))
    candidates = by_component[..., : stride * candidates_a_component : stride].flatten(2).mT  # [targets, n, 2]
    some = Points(cloud.xy[:, :, 1::GREEDY_STRIDE].contiguous(), cloud.weight[:, :, 1::GREEDY_STRIDE])
    starts = _in_blocks(lambda places, points: _greedy_starts(places, points, modes), candidates, some)
    return _in_blocks(_moved_to_medians, starts, Points(cloud.xy, cloud.weight))


def shares_of(centres: Tensor, cloud: Cloud) -> Shares:
    pulls = _pulls(centres, Points(cloud.xy, cloud.weight))
    owned = pulls.closeness * pulls.weight
    prob = owned.sum(2)
    return Shares(pulls.strength * pulls.weight, prob, (owned * pulls.distance).sum(2) / prob)


def _in_blocks(work: Callable[[Tensor, Points], Tensor], places: Tensor, points: Points) -> Tensor:
    """`work(places, points)`. Most targets have few routes, so a CPU saves time by leaving the absent ones' points out.

    A GPU would have to wait to learn which those are, and a compiled graph cannot depend on them.
    """
    if places.device.type != "cpu" or torch.compiler.is_compiling() or not len(places):
        return work(places, points)
    has_weight = ~(points.weight < _WEIGHTLESS)  # [targets, 1, points]; NaN stays, so that it is reported
    counts, order = has_weight.sum((1, 2)).sort(stable=True)
    distinct, targets = counts.unique_consecutive(return_counts=True)
    results = []
    for count, alike in zip(distinct.tolist(), order.split(targets.tolist()), strict=True):
        for block in alike.split(max(1, _CPU_PAIRS_A_BLOCK // (places.shape[1] * count))):
            kept = rows_of(has_weight, block).amax((0, 1)).nonzero()[:, 0]
            part = (rows_of(values, block).gather(2, kept.expand(len(block), values.shape[1], -1)) for values in points)
            results.append(work(rows_of(places, block), Points(*part)))
    return torch.cat(results)[order.argsort()]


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
    (centre_x, centre_y), (point_x, point_y) = centres.split(1, 2), points.split(1, 1)
    x, y = centre_x - point_x, centre_y - point_y
    return (x * x).addcmul_(y, y).sqrt_()
