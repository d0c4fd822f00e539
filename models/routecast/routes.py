"""Routes as evenly spaced polylines, and the change between the plane and a route's own coordinates.

A route's coordinates are the distance along it, from the point beside the target, and the offset to its left.
A CPU mostly runs loops/routes.py instead. Change the two together.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.vocabulary import Flag
from models.routecast.quick_maths import LOG2_E, soft_weight
from utils.geometry import along_and_left, dot, stack_last, unit

POINTS_BEHIND = 10
POINTS_AHEAD = 29
POINTS = POINTS_BEHIND + 1 + POINTS_AHEAD
ROAD_FLAGS = Flag.INTERSECTION + 1  # the first four flags: the turns, traffic control and intersections


class Routes(NamedTuple):
    """In each target's frame. Route 0 is the free one, straight along the heading, which every target has."""

    xy: Tensor  # [targets, routes, POINTS, 2]
    course: Tensor  # [targets, routes, POINTS, 2]: the direction there
    spacing: Tensor  # [targets]: from one point to the next
    flags: Tensor  # [targets, routes, POINTS, ROAD_FLAGS], as 1 or 0: compiled code is slow to store a bool
    start_flags: Tensor  # [targets, routes, Flag]: all those of the lane beside the target
    on_lane: Tensor  # [targets, routes, POINTS]; False where the route goes straight on without a lane
    is_real: Tensor  # [targets, routes]
    signal: Tensor | None = None  # [targets, routes] of Signal: the first ahead, for a network that reads signals
    to_signal: Tensor | None = None  # [targets, routes]: the distance to its stop line


def distances_along(spacing: Tensor) -> Tensor:
    """Of a route's points: [targets] -> [targets, POINTS]."""
    return spacing[:, None] * torch.arange(-POINTS_BEHIND, POINTS_AHEAD + 1, device=spacing.device)


def project(routes: Routes, xy: Tensor) -> tuple[Tensor, Tensor]:
    """Points, [targets, n, 2], in each route's coordinates, and its direction there: both [targets, routes, n, 2].

    The nearest point of the route is a soft choice, so that a small move never makes the coordinates jump.
    """
    line_x, line_y = routes.xy.unbind(-1)  # each [targets, routes, POINTS]
    # Minus the squared distance, expanded into one product. The term |point|² is the same all along a route.
    line_terms = torch.stack([line_x, line_y, dot(routes.xy, routes.xy)], 2)
    bits_a_square = 2 * LOG2_E / routes.spacing.square()
    point_terms = F.pad(xy, (0, 1), value=-0.5) * bits_a_square[:, None, None]
    closeness = point_terms[:, None] @ line_terms  # [targets, routes, n, POINTS]
    weight = soft_weight(closeness.sub_(closeness.detach().amax(3, keepdim=True)))

    # The route's position, course and distance along, each as a mean by those weights.
    along = distances_along(routes.spacing)[:, None].expand_as(line_x)
    table = torch.stack([line_x, line_y, *routes.course.unbind(-1), along, torch.ones_like(line_x)], 2)
    sums, total = (table @ weight.mT).movedim(2, 0).contiguous().split(5)  # [5 and 1, targets, routes, n]
    foot, course, foot_along = (sums / total).movedim(0, -1).split(2, -1)

    course = unit(course)
    ahead, left = along_and_left(-foot + xy[:, None], course)
    return stack_last([foot_along[..., 0] + ahead, left]), course


def lay_on(routes: Routes, along: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse of `project`. Coordinates, [targets, routes, n], to points and courses, [targets, routes, n, 2]."""
    place = along / routes.spacing[:, None, None] + POINTS_BEHIND
    segment = place.detach().nan_to_num().clamp(0, POINTS - 2).long()
    share = place - segment  # outside 0 to 1 beyond the route's ends

    def interpolated(values: Tensor, share: Tensor) -> Tensor:
        """[targets, routes, POINTS, 2] -> [2, targets, routes, n]."""
        planes, index = values.movedim(-1, 0), segment.expand(2, -1, -1, -1)
        return torch.lerp(planes[..., :-1].gather(3, index), planes[..., 1:].gather(3, index), share)

    course = unit(interpolated(routes.course, share.detach().clamp(0, 1)).movedim(0, -1))
    cos, sin = course.unbind(-1)
    xy = interpolated(routes.xy, share) + left * torch.stack([-sin, cos])
    return xy.movedim(0, -1), course
