"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.

Rounding must not grow into another forecast. So each mode starts exactly on a point of the cloud, and the points near
a border are shared between the modes on either side.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.cloud import Cloud, cloud_of
from models.routecast.mixture import Mixture
from models.routecast.routes import from_axes
from utils.geometry import at_step

_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_CANDIDATES_A_MODE = 3  # on each route: the points that a mode may start from,
_CANDIDATE_SHARE = 0.75  # which are taken from this inner share of each component's points
_GREEDY_STRIDE = 3  # the modes' starts are judged on every third point
_PAIRS_A_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K
_ITERATIONS = 12
_OVERSHOOT = 1.8  # each step is so much longer than the way to the median, which about halves the steps needed
_BORDER_SOFTNESS = 0.1  # as a share of the expected error plus a point's own distance from its mode
_MEDIAN_SOFTNESS = 2.5  # in expected errors. So soft a median lies further out, which suits unfamiliar streets


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


class _Shares(NamedTuple):
    pull: Tensor  # [targets, modes, points]: the weights whose mean is a step towards each mode's median
    prob: Tensor  # [targets, modes]
    error: Tensor  # [targets, modes]


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    candidates = math.ceil(_CANDIDATES_A_MODE * modes / components_a_route)
    targets, components = mixture.log_weight.shape
    pairs_a_target = components**2 * candidates * points // _GREEDY_STRIDE
    block = max(1, _PAIRS_A_BLOCK // pairs_a_target)
    if torch.compiler.is_compiling() or targets <= block:
        return _choose(mixture, modes, points, candidates)
    blocks = zip(*(values.split(block) for values in mixture), strict=True)
    chosen = [_choose(Mixture._make(part), modes, points, candidates) for part in blocks]
    return Modes._make(torch.cat(parts) for parts in zip(*chosen, strict=True))


def _choose(mixture: Mixture, modes: int, points: int, candidates: int) -> Modes:
    """`points` and `candidates` are for each component."""
    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)
    cloud = cloud_of(mixture, points)

    # Place K centres in the cloud, and move each to the median of the points that are nearest to it.
    with torch.no_grad():
        centres = _greedy_centres(cloud, candidates, modes)
        for _ in range(_ITERATIONS):
            towards_median = _shares(centres, cloud).pull @ cloud.xy.mT - centres
            centres = centres + _OVERSHOOT * towards_median
    shares = _shares(centres, cloud)

    # A mode's path is the mean of its points' paths. Each is its component's, and the error that leads to that point.
    pull = shares.pull.unflatten(2, (-1, points))  # [targets, modes, components, points]
    mean_pattern = torch.einsum("tkcp,cpa->tkca", pull, cloud.pattern)
    along, left = (mixture.growth() * axis for axis in torch.eye(2, device=pull.device))
    basis = torch.cat([mixture.mean, from_axes(along, mixture.course), from_axes(left, mixture.course)], 1)
    waypoints = torch.cat([pull.sum(3), *mean_pattern.unbind(-1)], 2) @ basis.flatten(2)
    return Modes(mean_path + waypoints.unflatten(2, (-1, 2)), shares.prob, _error_along(shares, mixture))


def components_as_modes(mixture: Mixture) -> Modes:
    """The components overlap, so a weight is not the chance of being the nearest. That is found as for any modes."""
    shares = _shares(mixture.mean[:, :, -1], cloud_of(mixture, _POINTS_A_MODE))
    return Modes(mixture.mean, shares.prob, _error_along(shares, mixture))


def _greedy_centres(cloud: Cloud, candidates_a_component: int, modes: int) -> Tensor:
    """Start at the mean. Then add, one at a time, the candidate that most lowers the expected distance."""
    points = cloud.pattern.shape[1]
    stride = max(1, int(_CANDIDATE_SHARE * points / candidates_a_component))
    by_component = cloud.xy.unflatten(2, (-1, points))
    candidates = by_component[..., : stride * candidates_a_component : stride].flatten(2).mT  # [targets, n, 2]

    xy = cloud.xy[:, :, 1::_GREEDY_STRIDE].contiguous()
    weight = cloud.weight[:, :, 1::_GREEDY_STRIDE]
    weight = weight / weight.sum(2, keepdim=True)
    distance = _distances(candidates, xy)
    centres = [weight @ xy.mT]
    nearest = _distances(centres[0], xy)  # [targets, 1, points]
    for _ in range(modes - 1):
        gain = weight @ (nearest - distance).relu().mT  # [targets, 1, candidates]
        best = gain[:, 0].argmax(1)
        centres.append(at_step(candidates, best)[:, None])
        nearest = torch.minimum(nearest, at_step(distance, best)[:, None])
    return torch.cat(centres, 1)


def _shares(centres: Tensor, cloud: Cloud) -> _Shares:
    """Give each point to its nearest centre. Weighting points by 1 / distance is Weiszfeld's step towards a median."""
    distance = _distances(centres, cloud.xy)
    nearest = distance.amin(1, keepdim=True)
    expected = (cloud.weight * nearest).sum(2, keepdim=True) + 1e-6
    border = _BORDER_SOFTNESS * (expected + nearest)
    closeness = ((nearest - distance) / border).clamp_min(-30).exp()
    owned = closeness * ((cloud.weight + 1e-12) / closeness.sum(1, keepdim=True))
    pull = owned / (distance + _MEDIAN_SOFTNESS * expected)
    prob = owned.sum(2)
    return _Shares(pull / pull.sum(2, keepdim=True), prob, (owned * distance).sum(2) / prob)


def _error_along(shares: _Shares, mixture: Mixture) -> Tensor:
    """A mode's error at the end, carried back to earlier waypoints by its components' scales."""
    of_component = shares.pull.unflatten(2, (mixture.scale.shape[1], -1)).sum(3)
    spread = of_component @ mixture.scale.sum(3)  # [targets, modes, waypoints]
    return shares.error[..., None] * spread / spread[..., -1:]


def _distances(centres: Tensor, points: Tensor) -> Tensor:
    """[targets, centres, 2], [targets, 2, points] -> [targets, centres, points]."""
    x, y = centres[..., :1] - points[:, :1], centres[..., 1:] - points[:, 1:]
    return torch.addcmul(x * x, y, y).sqrt()
