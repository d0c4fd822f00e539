"""Routes as evenly spaced polylines, and the change between the plane and a route's own coordinates.

A route's coordinates are the distance along it, from the point beside the target, and the offset to its left.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from utils.geometry import unit

POINTS_BEHIND = 10
POINTS_AHEAD = 29
POINTS = POINTS_BEHIND + 1 + POINTS_AHEAD
LOG2_E = math.log2(math.e)
_LEAST_BITS = -30 * LOG2_E


class Routes(NamedTuple):
    """In each target's frame. Route 0 is the free one, straight along the heading, which every target has."""

    xy: Tensor  # [targets, routes, POINTS, 2]
    course: Tensor  # [targets, routes, POINTS, 2]: the direction there
    spacing: Tensor  # [targets]: from one point to the next
    flags: Tensor  # [targets, routes, POINTS, Flag]
    on_lane: Tensor  # [targets, routes, POINTS]; False where the route goes straight on without a lane
    is_real: Tensor  # [targets, routes]
    signal: Tensor | None = None  # [targets, routes] of Signal: the first ahead, for a network that reads signals
    to_signal: Tensor | None = None  # [targets, routes]: the distance to its stop line


def soft_weight(bits: Tensor) -> Tensor:
    """In place, `exp` of logits up to 0 that were multiplied by LOG2_E.

    On a CPU `exp2` is several times quicker than `exp`, and the clamp spares it slow denormals.
    """
    return bits.clamp_min_(_LEAST_BITS).exp2_()


def distances_along(spacing: Tensor) -> Tensor:
    """Of a route's points: [targets] -> [targets, POINTS]."""
    return spacing[:, None] * (torch.arange(POINTS, device=spacing.device) - POINTS_BEHIND)


def smoothed(xy: Tensor) -> tuple[Tensor, Tensor]:
    """A polyline with its corners rounded, and its direction at each point. All are [..., points, 2]."""
    inner = (xy[..., :-2, :] + 2 * xy[..., 1:-1, :] + xy[..., 2:, :]) / 4
    xy = torch.cat([xy[..., :1, :], inner, xy[..., -1:, :]], -2)
    course = unit(xy[..., 2:, :] - xy[..., :-2, :])
    return xy, torch.cat([course[..., :1, :], course, course[..., -1:, :]], -2)


def to_axes(vector: Tensor, course: Tensor) -> Tensor:
    """A vector's parts along a direction and to its left. All are [..., 2]."""
    (x, y), (cos, sin) = vector.unbind(-1), course.unbind(-1)
    return torch.stack([x * cos + y * sin, y * cos - x * sin], -1)


def from_axes(parts: Tensor, course: Tensor) -> Tensor:
    """The reverse of `to_axes`."""
    (along, left), (cos, sin) = parts.unbind(-1), course.unbind(-1)
    return torch.stack([along * cos - left * sin, along * sin + left * cos], -1)


def project(routes: Routes, xy: Tensor) -> tuple[Tensor, Tensor]:
    """Points, [targets, n, 2], in each route's coordinates, and its direction there: both [targets, routes, n, 2].

    The nearest point of the route is a soft choice, so that a small move never makes the coordinates jump.
    """
    line = routes.xy / routes.spacing[:, None, None, None]
    point = xy / routes.spacing[:, None, None]
    # Minus the squared distance, expanded into one product. The term |point|² is the same all along a route.
    line_terms = torch.cat([2 * line, -line.square().sum(-1, keepdim=True)], -1)
    point_terms = LOG2_E * torch.cat([point, torch.ones_like(point[..., :1])], -1)
    closeness = point_terms[:, None] @ line_terms.mT  # [targets, routes, n, POINTS]
    weight = soft_weight(closeness - closeness.detach().amax(3, keepdim=True))

    along = distances_along(routes.spacing)[:, None, :, None].expand(-1, line.shape[1], -1, -1)
    table = torch.cat([routes.xy, routes.course, along], -1)
    nearest = (table.mT @ weight.mT).mT / weight.sum(3, keepdim=True)  # this way round, the product is quicker
    foot, course, foot_along = nearest.split(2, -1)
    course = unit(course)
    offset = to_axes(xy[:, None] - foot, course)
    return torch.cat([foot_along + offset[..., :1], offset[..., 1:]], -1), course


def lay_on(routes: Routes, along: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse of `project`. Coordinates, [targets, routes, n], to points and courses, [targets, routes, n, 2]."""
    place = along / routes.spacing[:, None, None] + POINTS_BEHIND
    segment = place.detach().nan_to_num().floor().clamp(0, POINTS - 2)
    share = place - segment  # outside 0 to 1 beyond the route's ends
    share_within = share.detach().clamp(0, 1)

    def at_ends(values: Tensor) -> tuple[Tensor, Tensor]:
        return values[..., :-1].gather(2, segment.long()), values[..., 1:].gather(2, segment.long())

    x, y = (torch.lerp(*at_ends(values), share) for values in routes.xy.unbind(-1))
    cos, sin = (torch.lerp(*at_ends(values), share_within) for values in routes.course.unbind(-1))
    norm = (cos * cos + sin * sin).clamp_min(1e-12).sqrt()
    cos, sin = cos / norm, sin / norm
    return torch.stack([x - left * sin, y + left * cos], -1), torch.stack([cos, sin], -1)
