"""Choosing the K paths of a mixture that make the expected final error of the best one least.

The mixture's end points are stood in for by a cloud of weighted points in a fixed pattern, so nothing is random.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from models.routecast.blocks import Block, in_blocks
from models.routecast.candidates import candidates_of
from models.routecast.centres import Shares, place_centres, shares_of
from models.routecast.cloud import cloud_of, point_pattern
from models.routecast.mixture import Mixture
from models.rows import rows_of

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
    components, device = mixture.log_weight.shape[1], mixture.mean.device
    points = max(_LEAST_POINTS, math.ceil(_POINTS_A_MODE * modes / components_a_route))
    pattern = point_pattern(components, points, device)

    # Measured from the mean path, the long sums below lose less to rounding.
    mean_path = mixture.mean_path()[:, None]
    mixture = mixture._replace(mean=mixture.mean - mean_path)

    def choose(block: Block) -> Makeup:
        centres = place_centres(block.cloud, block.candidates, modes)
        return _makeup(shares_of(centres, block.cloud), pattern, block.kept)

    candidates = candidates_of(mixture, pattern, modes, components_a_route)
    whole = Block(cloud_of(mixture, pattern), candidates, torch.arange(components, device=device))
    if torch.compiler.is_compiling() or not len(candidates):
        makeup = choose(whole)
    else:
        order, blocks = in_blocks(whole, mixture.is_real, _PAIRS_A_BLOCK)
        places = order.argsort()
        by_field = zip(*map(choose, blocks), strict=True)
        makeup = Makeup._make(rows_of(torch.cat(parts), places) for parts in by_field)
    return Modes(mean_path + _paths(makeup, mixture), makeup.prob, _error_along(makeup, mixture))


def components_as_modes(mixture: Mixture) -> Modes:
    """The components overlap, so a weight is not the chance of being the nearest. That is found as for any modes."""
    components, device = mixture.log_weight.shape[1], mixture.mean.device
    pattern = point_pattern(components, _POINTS_A_MODE, device)
    shares = shares_of(mixture.mean[:, :, -1], cloud_of(mixture, pattern))
    makeup = _makeup(shares, pattern, torch.arange(components, device=device))
    return Modes(mixture.mean, makeup.prob, _error_along(makeup, mixture))


def _makeup(shares: Shares, pattern: Tensor, kept: Tensor) -> Makeup:
    """`shares` are of the cloud of the `kept` components. The others have no part in any mode."""
    components, points, _ = pattern.shape
    pull = shares.pull.unflatten(2, (-1, points))  # [targets, modes, kept, points]
    along, left = rows_of(pattern, kept).movedim(2, 0).contiguous()  # each [kept, points]
    sums = torch.stack([pull.sum(3), (pull * along).sum(3), (pull * left).sum(3)])  # [3, targets, modes, kept]
    sums = sums / sums[0].sum(2, keepdim=True)
    of_all = sums.new_zeros(*sums.shape[:3], components).scatter(3, kept.expand_as(sums), sums)
    return Makeup(of_all[0], of_all[1], of_all[2], shares.prob, shares.error)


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
