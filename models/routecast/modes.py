"""Choosing the K paths of a mixture that make the expected final error of the best one least.

A cloud of weighted points in a fixed pattern stands for where the mixture ends, so nothing is random. K centres
are placed in it, and each mode is the mean path of its centre's points. A CPU mostly runs modes_cpu.py instead.
Change the two files together.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.layers import LOG2_E, rows_of, soft_weight
from models.routecast.mixture import Mixture, radius_leaving
from utils.geometry import direction_of

_LEAST_POINTS = 12  # for each component
_POINTS_PER_MODE = 16  # on each route
_PAIRS_PER_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


class ModeWeights(NamedTuple):
    """What each mode is made of. The first three are [targets, modes, components], and the others [targets, modes]."""

    share: Tensor  # of the mode's pull that comes from each component
    along: Tensor  # that share, times where those points lie in the component's pattern
    left: Tensor
    prob: Tensor
    end_error: Tensor


def choose_modes(mixture: Mixture, modes: int, components_per_route: int) -> Modes:
    """Choose `modes` paths for each target, with their probabilities and expected errors."""
    points_each = points_per_component(modes, components_per_route)
    candidates = candidates_of(mixture, points_each, modes, components_per_route)

    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)

    pattern = point_pattern(mixture.log_weight.shape[1], points_each, mixture.mean.device)
    weights = _mode_weights_in_blocks(cloud_of(mixture, pattern), pattern, candidates, modes)
    return Modes(mean_path + _paths(weights, mixture), weights.prob, _error_along(weights, mixture))


def points_per_component(modes: int, components_per_route: int) -> int:
    return max(_LEAST_POINTS, math.ceil(_POINTS_PER_MODE * modes / components_per_route))


def components_as_modes(mixture: Mixture) -> Modes:
    """Take the components' means as the modes. They overlap, so their chances are found as for any modes."""
    components, device = mixture.log_weight.shape[1], mixture.mean.device
    pattern = point_pattern(components, _POINTS_PER_MODE, device)
    shares = shares_of(mixture.mean[:, :, -1], cloud_of(mixture, pattern))
    weights = _mode_weights(shares, pattern)
    return Modes(mixture.mean, weights.prob, _error_along(weights, mixture))


def _mode_weights_in_blocks(cloud: Cloud, pattern: Tensor, candidates: Tensor, modes: int) -> ModeWeights:
    """Place the centres and weigh the components, for as many targets at a time as the memory allows."""

    def weights_of(xy: Tensor, weight: Tensor, candidates: Tensor) -> ModeWeights:
        block = Cloud(xy, weight)
        offered = xy.gather(2, candidates[:, None].expand(-1, 2, -1)).mT  # [targets, candidates, 2]
        return _mode_weights(shares_of(place_centres(block, offered, modes), block), pattern)

    if torch.compiler.is_compiling():
        return weights_of(*cloud, candidates)
    pairs_per_target = candidates.shape[1] * cloud.xy.shape[2] // GREEDY_STRIDE
    size = max(1, _PAIRS_PER_BLOCK // pairs_per_target)
    blocks = map(weights_of, cloud.xy.split(size), cloud.weight.split(size), candidates.split(size))
    return ModeWeights._make(torch.cat(parts) for parts in zip(*blocks, strict=True))


def _mode_weights(shares: Shares, pattern: Tensor) -> ModeWeights:
    pull = shares.pull.unflatten(2, pattern.shape[:2])  # [targets, modes, components, points]
    along, left = pattern.movedim(2, 0).contiguous()  # each [components, points]
    sums = torch.stack([pull.sum(3), (pull * along).sum(3), (pull * left).sum(3)])  # [3, targets, modes, components]
    sums = sums / sums[0].sum(2, keepdim=True)
    return ModeWeights(sums[0], sums[1], sums[2], shares.prob, shares.error)


def _paths(weights: ModeWeights, mixture: Mixture) -> Tensor:
    """Return each mode's path: the mean of its points' paths, each its component's plus the error that leads there."""
    mean_x, mean_y = mixture.mean.unbind(-1)  # each [targets, components, waypoints]
    cos, sin = mixture.direction.unbind(-1)
    along, left = mixture.growth().unbind(-1)
    x = weights.share @ mean_x + weights.along @ (along * cos) - weights.left @ (left * sin)
    y = weights.share @ mean_y + weights.along @ (along * sin) + weights.left @ (left * cos)
    return torch.stack([x, y], -1)


def _error_along(weights: ModeWeights, mixture: Mixture) -> Tensor:
    """Carry a mode's error at the end back to earlier waypoints, by its components' scales."""
    along, left = mixture.scale.unbind(-1)
    spread = weights.share @ (along + left)  # [targets, modes, waypoints]
    return weights.end_error[..., None] * spread / spread[..., -1:]


# --- The cloud ---


LEAST_LOG_WEIGHT = -30.0  # less would make slow denormals
LEAST_WEIGHT = 1e-12  # of a point, so that every centre owns something
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Cloud(NamedTuple):
    xy: Tensor  # [targets, 2, components x points]
    weight: Tensor  # [targets, 1, components x points]


def cloud_of(mixture: Mixture, pattern: Tensor) -> Cloud:
    """Place a pattern, [components, points, 2], at each component's end: along and across, in its scales."""
    along, left = pattern.movedim(2, 0).contiguous()  # each [components, points]

    # Where a step of one scale leads, along each component's direction and to its left: [targets, 2, components, 1].
    scale_along, scale_left = mixture.scale[:, None, :, -1:].unbind(-1)
    cos, sin = mixture.direction[:, :, -1:].unbind(-1)
    step_along = scale_along * torch.stack([cos, sin], 1)
    step_left = scale_left * torch.stack([-sin, cos], 1)

    end = torch.stack(mixture.mean[:, :, -1:].unbind(-1), 1)
    ends = (step_along * along).addcmul_(step_left, left).add_(end)  # [targets, 2, components, points]
    weight = mixture.log_weight.clamp_min(LEAST_LOG_WEIGHT).exp() / pattern.shape[1] + LEAST_WEIGHT
    return Cloud(ends.flatten(2), weight[..., None].expand(-1, -1, pattern.shape[1]).flatten(1)[:, None])


def point_pattern(components: int, points: int, device: torch.device) -> Tensor:
    """Spread points evenly over a standard Student-t, from its middle outwards: [components, points, 2].

    They lie on a sunflower's spiral, which each component enters at another place.
    """
    number = torch.arange(components, device=device)[:, None]
    point = torch.arange(points, device=device)
    entry = 0.2 + 0.6 * ((0.5 + number * _GOLDEN_RATIO) % 1)
    outside = 1 - (point + entry) / points  # the share of the distribution that lies further out
    radius = radius_leaving(outside)
    turns = (point / _GOLDEN_RATIO + number * 2**0.5) % 1
    return radius[..., None] * direction_of(2 * math.pi * turns)


# --- The points of the cloud that a centre may start from ---


_OFFERED_PER_MODE = 3  # on each route,
_INNER_SHARE = 0.75  # from this inner share of each component's points
_KEPT_PER_MODE = 12  # of all that are offered
_CLAIM_POWER = 6.0  # a component's nth offer counts as its weight over n to this power
_TIE = 1e-4  # more than rounding, so that equal claims always come in the same order


@torch.no_grad()
def candidates_of(mixture: Mixture, points_each: int, modes: int, components_per_route: int) -> Tensor:
    """Choose points by number, [targets, candidates]. Each component offers as many, and heavier ones keep more."""
    components, device = mixture.log_weight.shape[1], mixture.log_weight.device
    count = math.ceil(_OFFERED_PER_MODE * modes / components_per_route)
    stride = max(1, int(_INNER_SHARE * points_each / count))
    numbers = torch.arange(components * points_each, device=device).view(components, points_each)
    offered = numbers[:, : stride * count : stride].flatten()  # [components x count]

    nth = torch.arange(1, count + 1, device=device)
    claim = mixture.log_weight.clamp_min(LEAST_LOG_WEIGHT)[..., None] - _CLAIM_POWER * nth.log()
    claim = claim.flatten(1) - _TIE * torch.arange(components * count, device=device)
    kept = claim.topk(min(_KEPT_PER_MODE * modes, components * count)).indices
    return rows_of(offered, kept)


# --- Placing the centres, so that the expected distance to the nearest one is least ---
# Rounding must not grow into another forecast. So each centre starts exactly on a point of the cloud, and the points
# near a border are shared between the centres on either side.


GREEDY_STRIDE = 3  # the starts are judged on every third point
ITERATIONS = 9
OVERSHOOT = 1.8  # each step is this multiple of the way to the median,
MOMENTUM = 0.2  # and repeats this share of the step before. Both save iterations
BORDER_SOFTNESS = 0.1  # as a share of the expected error plus a point's own distance from its centre
MEDIAN_SOFTNESS = 2.5  # in expected errors. So soft a median lies further out, which suits unfamiliar streets
LEAST_SQUARE = 1e-12  # of a distance


class Ownership(NamedTuple):
    """How the points are shared among the centres. A centre owns `closeness * weight` of a point."""

    closeness: Tensor  # [targets, modes, points]: 1 for a point's nearest centre, and soon 0 for the others
    weight: Tensor  # [targets, 1, points]
    expected: Tensor  # [targets, 1, 1]: the mean distance from a point to its nearest centre


class Shares(NamedTuple):
    pull: Tensor  # [targets, modes, points]: the weights whose mean is a step towards each centre's median
    prob: Tensor  # [targets, modes]
    error: Tensor  # [targets, modes]


@torch.no_grad()
def place_centres(cloud: Cloud, candidates: Tensor, modes: int) -> Tensor:
    """Place the centres, starting from the best candidates: [targets, candidates, 2] -> [targets, modes, 2]."""
    thin_cloud = Cloud._make(values[:, :, 1::GREEDY_STRIDE].contiguous() for values in cloud)
    return _moved_to_medians(_greedy_starts(candidates, thin_cloud, modes), cloud)


def shares_of(centres: Tensor, cloud: Cloud) -> Shares:
    """Share the cloud among the centres. The distances come from differences, which lose less than `_distances`."""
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
    """Move each centre to the median of its points. Weiszfeld's step is their mean, by weight over distance."""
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
    """Give each point to its nearest centre. distance: [targets, modes, points]; weight: [targets, 1, points]."""
    nearest = distance.amin(1, keepdim=True)
    expected = (weight * nearest).sum(2, keepdim=True)
    border = (expected + nearest) * (BORDER_SOFTNESS / LOG2_E)
    closeness = soft_weight((nearest - distance).div_(border))
    return Ownership(closeness, weight / closeness.sum(1, keepdim=True), expected)


def _point_terms(xy: Tensor) -> Tensor:
    """Prepare points for `_distances`: [targets, 2, points] -> [targets, 5, points]."""
    x, y = xy.unbind(1)
    one = torch.ones_like(x)
    return torch.stack([-2 * x, -2 * y, one, one, x * x + y * y], 1)


def _distances(centres: Tensor, point_terms: Tensor) -> Tensor:
    """Return the distance from each centre, [targets, centres, 2], to each point: [targets, centres, points].

    A squared distance is -2 c·p + |c|² + |p|², so one product gives them all.
    """
    centre_terms = torch.cat([centres, centres * centres, torch.ones_like(centres[..., :1])], 2)
    return torch.bmm(centre_terms, point_terms).clamp_min_(LEAST_SQUARE).sqrt_()
