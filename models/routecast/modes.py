"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.
A CPU mostly runs loops/modes.py instead. Change the two together.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.candidates import candidates_of
from models.routecast.centres import GREEDY_STRIDE, Shares, place_centres, shares_of
from models.routecast.cloud import Cloud, cloud_of, point_pattern
from models.routecast.loops.compiler import can_loop
from models.routecast.loops.modes import modes_in_loops
from models.routecast.mixture import Mixture

_LEAST_POINTS = 12  # for each component
_POINTS_A_MODE = 16  # on each route
_PAIRS_A_BLOCK = 2**25  # of candidates and points, which bounds the memory for many targets or a large K


class Modes(NamedTuple):
    waypoints: Tensor  # [targets, modes, waypoints, 2]
    prob: Tensor  # [targets, modes]: the chance of being the nearest at the end
    error: Tensor  # [targets, modes, waypoints]: the distance to expect if it is


class Makeup(NamedTuple):
    """What each mode is made of. The first three are [targets, modes, components], and the others [targets, modes]."""

    share: Tensor  # of the mode's pull that comes from each component
    along: Tensor  # that share, times where those points lie in the component's pattern
    left: Tensor
    prob: Tensor
    end_error: Tensor


def choose_modes(mixture: Mixture, modes: int, components_a_route: int) -> Modes:
    points_each = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    candidates = candidates_of(mixture, points_each, modes, components_a_route)
    if can_loop(*mixture):
        return Modes(*modes_in_loops(mixture, candidates, points_each, modes))

    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)

    pattern = point_pattern(mixture.log_weight.shape[1], points_each, mixture.mean.device)
    makeup = _makeup_in_blocks(cloud_of(mixture, pattern), pattern, candidates, modes)
    return Modes(mean_path + _paths(makeup, mixture), makeup.prob, _error_along(makeup, mixture))


def components_as_modes(mixture: Mixture) -> Modes:
    """The components overlap, so a weight is not the chance of being the nearest. That is found as for any modes."""
    components, device = mixture.log_weight.shape[1], mixture.mean.device
    pattern = point_pattern(components, _POINTS_A_MODE, device)
    shares = shares_of(mixture.mean[:, :, -1], cloud_of(mixture, pattern))
    makeup = _makeup(shares, pattern)
    return Modes(mixture.mean, makeup.prob, _error_along(makeup, mixture))


def _makeup_in_blocks(cloud: Cloud, pattern: Tensor, candidates: Tensor, modes: int) -> Makeup:
    """So many targets at a time as the memory allows."""

    def makeup_of(xy: Tensor, weight: Tensor, candidates: Tensor) -> Makeup:
        block = Cloud(xy, weight)
        offered = xy.gather(2, candidates[:, None].expand(-1, 2, -1)).mT  # [targets, candidates, 2]
        return _makeup(shares_of(place_centres(block, offered, modes), block), pattern)

    if torch.compiler.is_compiling():
        return makeup_of(*cloud, candidates)
    pairs_a_target = candidates.shape[1] * cloud.xy.shape[2] // GREEDY_STRIDE
    size = max(1, _PAIRS_A_BLOCK // pairs_a_target)
    blocks = map(makeup_of, cloud.xy.split(size), cloud.weight.split(size), candidates.split(size))
    return Makeup._make(torch.cat(parts) for parts in zip(*blocks, strict=True))


def _makeup(shares: Shares, pattern: Tensor) -> Makeup:
    pull = shares.pull.unflatten(2, pattern.shape[:2])  # [targets, modes, components, points]
    along, left = pattern.movedim(2, 0).contiguous()  # each [components, points]
    sums = torch.stack([pull.sum(3), (pull * along).sum(3), (pull * left).sum(3)])  # [3, targets, modes, components]
    sums = sums / sums[0].sum(2, keepdim=True)
    return Makeup(sums[0], sums[1], sums[2], shares.prob, shares.error)


def _paths(makeup: Makeup, mixture: Mixture) -> Tensor:
    """A mode's path is the mean of its points' paths. Each is its component's, plus the error that leads there."""
    mean_x, mean_y = mixture.mean.unbind(-1)  # each [targets, components, waypoints]
    cos, sin = mixture.course.unbind(-1)
    along, left = mixture.growth().unbind(-1)
    x = makeup.share @ mean_x + makeup.along @ (along * cos) - makeup.left @ (left * sin)
    y = makeup.share @ mean_y + makeup.along @ (along * sin) + makeup.left @ (left * cos)
    return torch.stack([x, y], -1)


def _error_along(makeup: Makeup, mixture: Mixture) -> Tensor:
    """A mode's error at the end, carried back to earlier waypoints by its components' scales."""
    along, left = mixture.scale.unbind(-1)
    spread = makeup.share @ (along + left)  # [targets, modes, waypoints]
    return makeup.end_error[..., None] * spread / spread[..., -1:]
