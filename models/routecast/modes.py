"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.routecast.centres import CANDIDATES_A_MODE, GREEDY_STRIDE, Shares, place_centres, shares_of
from models.routecast.cloud import Cloud, cloud_of, point_pattern
from models.routecast.mixture import Mixture
from models.routecast.routes import from_axes
from models.rows import rows_of

_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_PAIRS_A_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K
_CPU_PAIRS_A_BLOCK = 2**21  # so few stay in the processor's cache
_LEAST_BLOCK = 16  # targets. For fewer, a block's own calls cost more than it saves


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    candidates = math.ceil(CANDIDATES_A_MODE * modes / components_a_route)
    targets, components = mixture.log_weight.shape
    device = mixture.mean.device
    pattern = point_pattern(components, points, device)
    if torch.compiler.is_compiling() or not targets:
        return _choose(mixture, pattern, modes, candidates)

    pairs = candidates * points // GREEDY_STRIDE  # between two components
    if device.type != "cpu":  # where the host would have to wait, to learn which components are real
        size = max(1, _PAIRS_A_BLOCK // (components**2 * pairs))
        parts = zip(*(values.split(size) for values in mixture), strict=True)
        return _joined([_choose(Mixture._make(part), pattern, modes, candidates) for part in parts])

    # Most targets have few routes. So those with about as many are taken together, without the absent ones.
    is_real = mixture.is_real
    counts, order = is_real.sum(1).sort(descending=True, stable=True)
    chosen = []
    for block in order.split(list(_block_sizes(counts.tolist(), pairs))):
        kept = rows_of(is_real, block).any(0).nonzero()[:, 0]
        part = Mixture._make(rows_of(values, block).index_select(1, kept) for values in mixture)
        chosen.append(_choose(part, pattern[kept], modes, candidates))
    return Modes._make(rows_of(values, order.argsort()) for values in _joined(chosen))


def _block_sizes(counts: list[int], pairs: int) -> Iterator[int]:
    """`counts` has each target's number of real components, the highest first."""
    while counts:
        fitting = min(_PAIRS_A_BLOCK, _CPU_PAIRS_A_BLOCK) // (counts[0] ** 2 * pairs)
        wanted = max(_LEAST_BLOCK, counts.count(counts[0]))
        size = max(1, min(wanted, fitting, len(counts)))
        yield size
        counts = counts[size:]


def _joined(blocks: list[Modes]) -> Modes:
    return Modes._make(torch.cat(parts) for parts in zip(*blocks, strict=True))


def _choose(mixture: Mixture, pattern: Tensor, modes: int, candidates: int) -> Modes:
    """`candidates` are for each component."""
    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)
    cloud = cloud_of(mixture, pattern)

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
