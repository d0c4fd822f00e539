"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.blocks import Block, in_blocks
from models.routecast.centres import CANDIDATES_A_MODE, Shares, candidate_pattern, place_centres, shares_of
from models.routecast.cloud import Cloud, cloud_of, point_pattern
from models.routecast.mixture import Mixture
from models.routecast.routes import from_axes
from models.rows import rows_of

_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_PAIRS_A_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    pattern = point_pattern(mixture.log_weight.shape[1], points, mixture.mean.device)

    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)

    inner_points = candidate_pattern(pattern, math.ceil(CANDIDATES_A_MODE * modes / components_a_route))
    candidates = cloud_of(mixture, inner_points).xy.mT  # [targets, candidates, 2]
    whole = Block(mixture, pattern, candidates)
    if torch.compiler.is_compiling() or not len(candidates):
        chosen = _choose(whole, modes)
    else:
        order, blocks = in_blocks(whole, _PAIRS_A_BLOCK)
        by_field = zip(*(_choose(block, modes) for block in blocks), strict=True)
        chosen = Modes._make(rows_of(torch.cat(parts), order.argsort()) for parts in by_field)
    return chosen._replace(waypoints=mean_path + chosen.waypoints)


def _choose(block: Block, modes: int) -> Modes:
    mixture = block.mixture
    cloud = cloud_of(mixture, block.pattern)
    shares = shares_of(place_centres(cloud, block.candidates, modes), cloud)

    # A mode's path is the mean of its points' paths. Each is its component's, and the error that leads to that point.
    of_component, *mean_pattern = _by_component(shares, cloud)
    growth = mixture.growth()
    along, left = (growth * axis for axis in torch.eye(2, device=growth.device))
    basis = torch.cat([mixture.mean, from_axes(along, mixture.course), from_axes(left, mixture.course)], 1)
    waypoints = torch.cat([of_component, *mean_pattern], 2) @ basis.flatten(2)
    error = _error_along(shares, of_component, mixture)
    return Modes(waypoints.unflatten(2, (-1, 2)), shares.prob, error)


def components_as_modes(mixture: Mixture) -> Modes:
    """The components overlap, so a weight is not the chance of being the nearest. That is found as for any modes."""
    cloud = cloud_of(mixture, point_pattern(mixture.mean.shape[1], _POINTS_A_MODE, mixture.mean.device))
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
