"""Routecast's layers: from features to one token a route, and from tokens to the mixture."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.layers import mlp
from models.routecast.features import NEIGHBOUR_CHANNELS, Features, own_channels, route_channels
from models.routecast.loops.compiler import can_loop
from models.routecast.loops.routes import lay_on_in_loops
from models.routecast.mixture import Mixture
from models.routecast.route_masks import RouteMasks
from models.routecast.routes import Routes, lay_on
from models.routecast.settings import RoutecastSettings
from utils.geometry import bernstein, sunflower

# What an output of 1 stands for, in the model's unit.
_ALONG_SPEED = 2.7  # it moves a path's end as far as this speed would
_FREE_ACROSS_SPEED = 2.0  # likewise across the free route,
_LANE_ACROSS = 1.5  # and across a lane, by this much
_ROOM_AT_REST = 0.4  # all three are multiplied by this,
_ROOM_A_SPEED = 0.08  # and this more for each unit of speed

_TYPICAL_SCALE_SPEEDS = (0.45, 0.2)  # the first scales, along and across, grow at these speeds
_LEAST_SCALE = 0.03
_HIGHEST_LOG_SCALE = 4.0
_HIGHEST_CORRELATION = 0.99


class Embedding(nn.Module):
    """A route's token is the sum of three parts: the target's past, the route, and the neighbours along it."""

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        width, narrow = settings.d_embed, settings.d_neighbour
        self.own = mlp(own_channels(settings), 2 * width, width)
        self.route = mlp(route_channels(settings), 2 * width, width)
        self.neighbour = mlp(NEIGHBOUR_CHANNELS, 3 * narrow // 2, narrow)
        self.crowd = nn.Linear(2 * narrow, width)
        self.dropout = nn.Dropout(settings.input_dropout)

    def forward(self, features: Features, masks: RouteMasks) -> Tensor:
        """[targets, routes, width]."""
        is_heard = self.dropout(features.is_neighbour.float()).sign()  # [targets, neighbours]: 1 or 0
        is_heard = is_heard[:, None].expand(features.neighbour.shape[:3])
        route = masks.for_each_route(self.route, features.route)
        crowd = masks.for_each_route(self._crowd, features.neighbour, is_heard)
        surroundings = self.dropout(route) + self.dropout(crowd)
        return (self.own(features.own)[:, None] + surroundings).float()

    def _crowd(self, neighbour: Tensor, is_heard: Tensor) -> Tensor:
        neighbours = _relu(self.neighbour(neighbour)) * is_heard[..., None]  # [..., neighbours, narrow]
        return self.crowd(torch.cat([_highest(neighbours, -2), neighbours.mean(-2)], -1))


class RouteLayer(nn.Module):
    """Each route is compared with the target's other routes, through their maximum and their mean."""

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        width = settings.d_embed
        self.norm = nn.LayerNorm(width)
        self.compare = nn.Linear(2 * width, width) if settings.n_routes else None
        self.update = mlp(width, 2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, tokens: Tensor, masks: RouteMasks) -> Tensor:
        """tokens: [targets, routes, width]."""
        normed = self.norm(tokens)
        if self.compare is not None:
            highest = _highest(normed + masks.penalty, 1)
            mean = (normed * masks.share).sum(1)
            normed = normed + self.compare(torch.cat([highest, mean], 1))[:, None]
        return tokens + self.dropout(masks.for_each_route(self.update, normed))


class MixtureHead(nn.Module):
    """Each route's components. One is a Bézier curve in the route's coordinates, added to constant speed along it."""

    time_s: Tensor
    time_share: Tensor
    curve_basis: Tensor
    curve_size: Tensor
    scale_basis: Tensor
    typical_scale: Tensor

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        self.settings = settings
        control_points = settings.param_order + 1
        # Two curves; the weight; the tilt of the error's axes; two correlations; two scales, each early and late.
        self.sizes = [2 * control_points, 1, 1, 2, 4]
        self.norm = nn.LayerNorm(settings.d_embed)
        self.output = nn.Linear(settings.d_embed, settings.n_components * sum(self.sizes))
        with torch.no_grad():
            self.output.weight.mul_(0.2)
            self.output.bias.copy_(self._first_curves(control_points).flatten())

        share = (torch.tensor(settings.waypoint_steps) + 1) / settings.g_pred_len  # [waypoints], of the horizon
        later_further = torch.linspace(0.08, 1, control_points)
        typical_scale = settings.horizon_s * torch.tensor(_TYPICAL_SCALE_SPEEDS)[:, None] * share**0.8
        curve_size = torch.full((2, 1 + settings.n_routes), _LANE_ACROSS)  # along and across, on each route
        curve_size[0] = _ALONG_SPEED * settings.horizon_s
        curve_size[1, 0] = _FREE_ACROSS_SPEED * settings.horizon_s
        constants = {
            "time_s": share * settings.horizon_s,
            "time_share": share,
            "curve_basis": (bernstein(settings.param_order, share) * later_further).T,  # [control points, waypoints]
            "curve_size": curve_size[:, None],  # [2, 1, routes]
            "scale_basis": torch.stack([torch.ones_like(share), 1 - share]),  # [always and early, waypoints]
            "typical_scale": settings.unit_m * typical_scale[:, None, None],  # [2, 1, 1, waypoints], in metres
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def _first_curves(self, control_points: int) -> Tensor:
        """The components start apart: [components, outputs]."""
        count = self.settings.n_components
        progress = torch.linspace(0, 1, control_points)
        if self.settings.n_routes:  # from braking to speeding up, since the routes cover the directions
            curves = torch.linspace(-0.8, 0.8, count)[:, None] * progress**2
        else:  # in every direction
            curves = (0.5 * sunflower(count)[..., None] * progress).flatten(1)
        return F.pad(curves, (0, sum(self.sizes) - curves.shape[1]))

    def forward(self, tokens: Tensor, features: Features, routes: Routes, masks: RouteMasks, lost_s: Tensor) -> Mixture:
        settings = self.settings
        output = self.output(self.norm(tokens)).unflatten(2, (settings.n_components, -1))  # [targets, routes, n, _]
        curves, logit, tilt, correlation, log_scale = output.split(self.sizes, 3)

        along, across = self._mean_paths(curves, features, lost_s).flatten(3)
        mean, course = (lay_on_in_loops if can_loop(along, routes.xy) else lay_on)(routes, along, across)
        course = _tilted(course, slope=(tilt * self.time_share).flatten(2))

        shape = (tokens.shape[0], -1, len(settings.waypoint_steps), 2)
        return Mixture(
            log_weight=masks.penalty.add(logit.squeeze(3), alpha=2).flatten(1).log_softmax(1),
            mean=settings.unit_m * mean.view(shape),
            course=course.view(shape),
            scale=self._scales_m(log_scale.flatten(1, 2)),
            correlation=_HIGHEST_CORRELATION * (correlation.flatten(1, 2) + 1.5).sigmoid(),
        )

    def _mean_paths(self, curves: Tensor, features: Features, lost_s: Tensor) -> Tensor:
        """[targets, routes, n, 2 x control points] -> [along and across, targets, routes, n, waypoints]."""
        steady = features.speed[..., None] * (self.time_s + lost_s[:, None, None])  # [targets, routes, waypoints]
        steady = features.start.movedim(-1, 0)[..., None] + torch.stack([steady, torch.zeros_like(steady)])

        # A faster target has more room to depart from its course.
        room = _ROOM_AT_REST + _ROOM_A_SPEED * features.speed.abs()
        departure = curves.unflatten(3, (2, -1)).movedim(3, 0).contiguous() @ self.curve_basis
        return steady[:, :, :, None] + (room * self.curve_size)[..., None, None] * departure

    def _scales_m(self, log_scale: Tensor) -> Tensor:
        """[targets, components, 4] -> [targets, components, waypoints, 2]."""
        by_axis = log_scale.unflatten(2, (2, 2)).movedim(3, 0)  # [2, targets, components, always and early]
        factor = (by_axis.contiguous() @ self.scale_basis).clamp(max=_HIGHEST_LOG_SCALE).exp()
        return (self.typical_scale * factor + self.settings.unit_m * _LEAST_SCALE).movedim(0, -1)


def _tilted(course: Tensor, slope: Tensor) -> Tensor:
    """A path that leaves its route may tilt the error's axes with it. course: [..., 2]; slope: [...], to its left."""
    cos, sin = course.unbind(-1)
    to_the_left = torch.stack([-sin, cos])
    return ((course.movedim(-1, 0) + slope * to_the_left) / (1 + slope * slope).sqrt()).movedim(0, -1)


def _relu(values: Tensor) -> Tensor:
    """A compiled ReLU keeps a mask of bools for its backward pass, and a CPU is slow to store them."""
    return (values + values.abs()) / 2 if torch.compiler.is_compiling() and values.requires_grad else values.relu()


def _highest(values: Tensor, axis: int) -> Tensor:
    """`max` also finds the places, which a backward pass gains by and a forecast only pays for."""
    return values.max(axis).values if values.requires_grad else values.amax(axis)
