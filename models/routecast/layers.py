"""Routecast's layers: from features to one token a route, and from tokens to the mixture."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.layers import mlp
from models.routecast.features import NEIGHBOUR_CHANNELS, Features, own_channels, route_channels
from models.routecast.mixture import ABSENT_LOGIT, Mixture
from models.routecast.routes import Routes, lay_on
from models.routecast.settings import RoutecastSettings
from models.rows import rows_of
from utils.geometry import bernstein, from_axes, stack_last, sunflower, unit

# What an output of 1 stands for, in the model's unit.
_ALONG_SPEED = 2.7  # it moves a path's end as far as this speed would
_FREE_ACROSS_SPEED = 2.0  # likewise across the free route,
_LANE_ACROSS = 1.5  # and across a lane, by this much
_ROOM_AT_REST = 0.4  # all three are multiplied by this,
_ROOM_A_SPEED = 0.08  # and this more for each unit of speed

_TYPICAL_SCALE_SPEEDS = (0.45, 0.2)  # the first scales, along and across, grow at these speeds
_LEAST_SCALE = 0.03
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

    def forward(self, features: Features, is_real: Tensor) -> Tensor:
        """is_real: [targets, routes] -> [targets, routes, width]."""
        is_heard = self.dropout(features.is_neighbour.float()) > 0  # [targets, neighbours]
        is_heard = is_heard[:, None].expand(-1, is_real.shape[1], -1)
        surroundings = _for_each_route(self._surroundings, is_real, features.route, features.neighbour, is_heard)
        return (self.own(features.own)[:, None] + surroundings).float()

    def _surroundings(self, route: Tensor, neighbour: Tensor, is_heard: Tensor) -> Tensor:
        neighbours = self.neighbour(neighbour).relu() * is_heard[..., None]  # [..., neighbours, narrow]
        crowd = self.crowd(torch.cat([_highest(neighbours, -2), neighbours.mean(-2)], -1))
        return self.dropout(self.route(route)) + self.dropout(crowd)


class RouteLayer(nn.Module):
    """Each route is compared with the target's other routes, through their maximum and their mean."""

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        width = settings.d_embed
        self.norm = nn.LayerNorm(width)
        self.compare = nn.Linear(2 * width, width) if settings.n_routes else None
        self.update = mlp(width, 2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        """tokens: [targets, routes, width]; is_real: [targets, routes]."""
        normed = self.norm(tokens)
        if self.compare is not None:
            highest = _highest(normed + torch.where(is_real, 0.0, ABSENT_LOGIT)[..., None], 1)
            counts = is_real.float()
            mean = (normed * (counts / counts.sum(1, keepdim=True))[..., None]).sum(1)
            normed = normed + self.compare(torch.cat([highest, mean], 1))[:, None]
        return tokens + self.dropout(_for_each_route(self.update, is_real, normed))


class MixtureHead(nn.Module):
    """Each route's components. One is a Bézier curve in the route's coordinates, added to constant speed along it."""

    time_s: Tensor
    curve_basis: Tensor
    scale_basis: Tensor
    typical_scale: Tensor

    def __init__(self, settings: RoutecastSettings) -> None:
        super().__init__()
        self.settings = settings
        control_points = settings.param_order + 1
        # Two curves; the weight; the tilt of the error's axes; two correlations; two scales, each early and late.
        self.sizes = [control_points, control_points, 1, 1, 2, 4]
        self.norm = nn.LayerNorm(settings.d_embed)
        self.output = nn.Linear(settings.d_embed, settings.n_components * sum(self.sizes))
        with torch.no_grad():
            self.output.weight.mul_(0.2)
            self.output.bias.copy_(self._first_curves(control_points).flatten())

        share = (torch.tensor(settings.waypoint_steps) + 1) / settings.g_pred_len  # [waypoints], of the horizon
        later_further = torch.linspace(0.08, 1, control_points)
        typical_scale = settings.horizon_s * share[:, None] ** 0.8 * torch.tensor(_TYPICAL_SCALE_SPEEDS)
        curve_basis = (bernstein(settings.param_order, share) * later_further).T  # [control points, waypoints]
        always_and_early = torch.stack([torch.ones_like(share), 1 - share])
        self.register_buffer("time_s", share * settings.horizon_s, persistent=False)
        self.register_buffer("curve_basis", curve_basis, persistent=False)
        self.register_buffer("scale_basis", for_both_axes(always_and_early), persistent=False)
        self.register_buffer("typical_scale", typical_scale, persistent=False)

    def _first_curves(self, control_points: int) -> Tensor:
        """The components start apart: [components, outputs]."""
        count = self.settings.n_components
        progress = torch.linspace(0, 1, control_points)
        if self.settings.n_routes:  # from braking to speeding up, since the routes cover the directions
            curves = torch.linspace(-0.8, 0.8, count)[:, None] * progress**2
        else:  # in every direction
            curves = (0.5 * sunflower(count)[..., None] * progress).flatten(1)
        return F.pad(curves, (0, sum(self.sizes) - curves.shape[1]))

    def forward(self, tokens: Tensor, features: Features, routes: Routes, lost_s: Tensor) -> Mixture:
        settings = self.settings
        output = self.output(self.norm(tokens)).unflatten(2, (settings.n_components, -1))  # [targets, routes, n, _]
        along, across, logit, tilt, correlation, log_scale = output.split(self.sizes, 3)

        # A faster target has more room to depart from its course.
        room = (_ROOM_AT_REST + _ROOM_A_SPEED * features.speed.abs())[..., None, None]
        along, across = along * room, across * room

        # The mean paths, in each route's coordinates and then laid on it.
        is_free = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] == 0
        across_size = torch.where(is_free, _FREE_ACROSS_SPEED * settings.horizon_s, _LANE_ACROSS)
        steady = features.speed[..., None] * (self.time_s + lost_s[:, None, None])  # [targets, routes, waypoints]
        steady = features.start[..., :1] + steady
        along = steady[:, :, None] + _ALONG_SPEED * settings.horizon_s * (along @ self.curve_basis)
        across = features.start[..., 1, None, None] + across_size * (across @ self.curve_basis)
        mean, course = lay_on(routes, along.flatten(2), across.flatten(2))

        # Their errors. A path that leaves its route may tilt the error's axes with it.
        shape = (tokens.shape[0], -1, len(settings.waypoint_steps), 2)
        slope = (tilt * self.time_s / settings.horizon_s).flatten(2)
        course = from_axes(unit(stack_last([torch.ones_like(slope), slope])), course)
        scale = self.typical_scale * (log_scale @ self.scale_basis).clamp(max=4).exp().view(shape) + _LEAST_SCALE
        logit = torch.where(routes.is_real[..., None], 2 * logit[..., 0], ABSENT_LOGIT)
        return Mixture(
            log_weight=logit.flatten(1).log_softmax(1),
            mean=settings.unit_m * mean.view(shape),
            course=course.view(shape),
            scale=settings.unit_m * scale,
            correlation=_HIGHEST_CORRELATION * (correlation.flatten(1, 2) + 1.5).sigmoid(),
        )


def _for_each_route(part: Callable[..., Tensor], is_real: Tensor, *inputs: Tensor) -> Tensor:
    """`part(*inputs)`, each [targets, routes, ...]. A target's absent routes are all alike, and come last.

    So a forecast on a CPU works out only the first of them. A GPU would have to wait to learn which that is, and a
    compiled graph cannot depend on it.
    """
    if torch.is_grad_enabled() or is_real.device.type != "cpu" or torch.compiler.is_compiling():
        return part(*inputs)
    is_needed = torch.arange(is_real.shape[1]) <= is_real.sum(1, keepdim=True)
    rows = is_needed.flatten().nonzero()[:, 0]
    packed = part(*(rows_of(values.flatten(0, 1), rows) for values in inputs))
    latest_needed = is_needed.flatten().cumsum(0).view_as(is_needed) - 1
    return rows_of(packed, latest_needed)


def _highest(values: Tensor, axis: int) -> Tensor:
    """`max` also finds the places, which a backward pass gains by and a forecast only pays for."""
    return values.max(axis).values if values.requires_grad else values.amax(axis)


def for_both_axes(basis: Tensor) -> Tensor:
    """[n, waypoints] -> [n x 2, waypoints x 2], which does the same to x and y when they are stored in turns."""
    return torch.einsum("nw,ab->nawb", basis, torch.eye(2)).reshape(2 * len(basis), -1)
