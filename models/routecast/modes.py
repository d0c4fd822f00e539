"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.centres import CANDIDATES_A_MODE, GREEDY_STRIDE, Shares, place_centres, shares_of
from models.routecast.cloud import Cloud, cloud_of
from models.routecast.mixture import Mixture
from models.routecast.routes import from_axes

_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_PAIRS_A_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    candidates = math.ceil(CANDIDATES_A_MODE * modes / components_a_route)
    targets, components = mixture.log_weight.shape
    block = max(1, _PAIRS_A_BLOCK // (components**2 * candidates * points // GREEDY_STRIDE))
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

    shares = shares_of(place_centres(cloud, modes, candidates), cloud)

    # A mode's path is the mean of its points' paths. Each is its component's, and the error that leads to that point.
    of_component, *mean_pattern = _by_component(shares, cloud)
    growth = mixture.growth()
    along, left = (growth * axis for axis in torch.eye(2, device=growth.device))
    basis = torch.cat([mixture.mean, from_axes(along, mixture.course), from_axes(left, mixture.course)], 1)
    waypoints = torch.cat([of_component, *mean_pattern], 2) @ basis.flatten(2)
    error = _error_along(shares, of_component, mixture)
    return Modes(mean_path + waypoints.unflatten(2, (-1, 2)), shares.prob, error)


def components_as_modes(mixture: Mixture) -> Modes:
    """The components overlap, so a weight is not the chance of being the nearest. That is found as for any modes."""
    cloud = cloud_of(mixture, _POINTS_A_MODE)
    shares = shares_of(mixture.mean[:, :, -1], cloud)
    of_component, _, _ = _by_component(shares, cloud)
    return Modes(mixture.mean, shares.prob, _error_along(shares, of_component, mixture))


def _by_component(shares: Shares, cloud: Cloud) -> tuple[Tensor, ...]:
    """Each [targets, modes, components]: the share of a mode's pull, and its sums of the pattern along and across."""
    components, points, _ = cloud.pattern.shape
    pull = shares.pull.reshape(-1, components, points).permute(1, 2, 0)  # [components, points, targets x modes]
    one_and_pattern = F.pad(cloud.pattern, (1, 0), value=1.0)
    sums = torch.bmm(one_and_pattern.mT, pull).permute(1, 2, 0)  # [3, targets x modes, components]
    sums = sums.reshape(3, -1, shares.pull.shape[1], components)
    return (sums / sums[0].sum(2, keepdim=True)).unbind(0)


def _error_along(shares: Shares, of_component: Tensor, mixture: Mixture) -> Tensor:
    """A mode's error at the end, carried back to earlier waypoints by its components' scales."""
    spread = of_component @ mixture.scale.sum(3)  # [targets, modes, waypoints]
    return shares.error[..., None] * spread / spread[..., -1:]
