"""A target's view as the numbers that the network reads. `asinh` keeps small values exact and large ones in range.

A new feature is one more entry in a list of `parts`. The layers take their widths from an example.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.spec import steps_in
from models.layers import asinh
from models.routecast.routes import (
    NO_PIECE,
    POINTS_AHEAD,
    POINTS_BEHIND,
    Routes,
    project,
    signal_features,
)
from models.routecast.settings import RoutecastSettings
from models.routecast.view import View
from utils.geometry import along_and_left, length

_RECENT_S = 2.0  # of the past is also given in each route's coordinates,
_RECENT_POINTS = 7  # at no more steps than this
_STATION_STRIDE = 3  # a route's turn and flags are read at every third point,
_STATIONS = slice(POINTS_BEHIND % _STATION_STRIDE + _STATION_STRIDE, None, _STATION_STRIDE)  # the target's among them

# Typical sizes, in the model's unit, which bring each feature near 1.
_SPEED = 4.0
_LANE_WIDTH = 3.5
_HALF_LANE_WIDTH = _LANE_WIDTH / 2
_NEAR = 6.0
_FAR = 20.0
_FINE_SPEED = 2.0
_FINE_STEP = 0.2
_FINE_TURN_RAD = 0.05
_LEAST_ROUGHNESS = 0.03


class Features(NamedTuple):
    own: Tensor  # [targets, channels]
    route: Tensor  # [targets, routes, channels]
    neighbour: Tensor  # [targets, routes, neighbours, channels]
    is_neighbour: Tensor  # [targets, neighbours]
    start: Tensor  # [targets, routes, 2]: where the target is, in each route's coordinates
    speed: Tensor  # [targets, routes]: its speed along each

    def joined(self, extra: dict[str, Tensor]) -> "Features":
        """Append channels to some of the first three fields, by their names."""
        return self._replace(**{name: torch.cat([getattr(self, name), more], -1) for name, more in extra.items()})


def on_routes(view: View, settings: RoutecastSettings) -> tuple[Tensor, Tensor]:
    """Project the target's position, its recent past and its neighbours on every route, in one go."""
    past = _at_recent_steps(view.past, settings)
    points = torch.cat([torch.zeros_like(past[:, :1]), past, view.neighbours.xy], 1)
    return project(view.routes, points)


def build_features(view: View, settings: RoutecastSettings, projected: Sequence[Tensor] = ()) -> Features:
    """Build the network's inputs. `projected` is `on_routes` of this view, if that is already known."""
    recent = _recent_steps(settings)
    place, direction = projected or on_routes(view, settings)
    start, past_place, neighbour_place = place.split([1, len(recent), settings.n_agents], 2)

    steps_from_now = torch.arange(1 - settings.g_obs_len, 1, device=place.device)
    time_s = view.lost_s[:, None].add(steps_from_now, alpha=settings.g_step_s)  # [targets, steps], since last seen
    speed = view.velocity[:, :1].expand_as(view.routes.is_real)
    steady = speed[..., None] * _at_recent_steps(time_s, settings)[:, None]
    seen = _at_recent_steps(view.seen, settings)
    departure = (past_place - start - F.pad(steady[..., None], (0, 1))) * seen[:, None, :, None]
    return Features(
        own=_own_features(view, time_s),
        route=torch.cat([asinh(departure.flatten(2)), _pose(view, start[:, :, 0]), _road(view.routes, speed)], 2),
        neighbour=_neighbour_features(
            view, neighbour_place - start, direction[:, :, -settings.n_agents :], speed, settings.horizon_s
        ),
        is_neighbour=view.neighbours.is_real if settings.use_neighbours else torch.zeros_like(view.neighbours.is_real),
        start=start[:, :, 0],
        speed=speed,
    )


def _recent_steps(settings: RoutecastSettings) -> range:
    """Return evenly spaced steps, backwards from the one before now."""
    stride = steps_in(_RECENT_S / _RECENT_POINTS, settings.g_step_s)
    steps = range(settings.g_obs_len - 2, -1, -stride)[:_RECENT_POINTS]
    return steps or range(1)


def _at_recent_steps(values: Tensor, settings: RoutecastSettings) -> Tensor:
    """Pick those steps: [targets, steps, ...] -> [targets, recent steps, ...]."""
    steps = _recent_steps(settings)
    return values[:, steps[-1] : steps[0] + 1 : abs(steps.step)].flip(1)


def _own_features(view: View, time_s: Tensor) -> Tensor:
    """Describe the target's past as a departure from constant velocity, and how that changed at each step."""
    seen = view.seen.float()  # [targets, steps]
    seen_twice = seen[:, 1:] * seen[:, :-1]
    seen_thrice = seen_twice[:, 1:] * seen[:, :-2]
    steady = view.velocity[:, None] * time_s[..., None]
    departure = (view.past - steady) * seen[..., None]  # [targets, steps, 2]
    drift = (departure[:, 1:] - departure[:, :-1]) * seen_twice[..., None]
    jolt = length(drift[:, 1:] - drift[:, :-1]) * seen_thrice
    jolts = (seen.sum(1, keepdim=True) - 2).clamp_min(1)
    roughness = jolt.sum(1, keepdim=True) / jolts  # which tells how noisy the track is
    speed = length(view.velocity)[:, None]
    parts = [
        asinh(departure.flatten(1)),
        asinh(drift.flatten(1) / _FINE_STEP),
        (roughness / _LEAST_ROUGHNESS).log1p() - 1,
        seen - 1,
        view.velocity / _SPEED,
        speed.log1p(),
        speed.clamp(max=_FINE_SPEED),
        view.identity,
        2.0 * view.is_mirrored[:, None] - 1,
    ]
    if view.turned is not None:
        turned = asinh(view.turned / _FINE_TURN_RAD)
        parts += [turned, turned.abs()]
    return torch.cat(parts, 1)


def _pose(view: View, start: Tensor) -> Tensor:
    """Describe how the target lies on each route: [targets, routes, 6]."""
    direction = view.routes.direction[:, :, POINTS_BEHIND]
    left = start[..., 1]
    _, sideways_speed = along_and_left(view.velocity[:, None], direction)
    is_free = torch.arange(left.shape[1], device=left.device) == 0
    parts = [
        left / _HALF_LANE_WIDTH,
        left.abs().tanh(),
        asinh(sideways_speed),
        3 * direction[..., 1],
        1 - direction[..., 0],
        (2.0 * is_free).expand_as(left),
    ]
    return torch.stack(parts, -1)


def _road(routes: Routes, speed: Tensor) -> Tensor:
    """Describe each route: how it turns, where its flags change, and the flags of the lane that it starts on."""
    cos, sin = along_and_left(routes.direction[:, :, _STATIONS], routes.direction[:, :, POINTS_BEHIND, None])
    flags = routes.flags.mT.contiguous()  # [targets, routes, 4, POINTS]

    # The distance to the first point ahead that has each flag, as a nearness and as the braking to stop there.
    countdown = torch.arange(POINTS_AHEAD + 1, 0, -1, device=flags.device, dtype=flags.dtype)
    nearness = (countdown * flags[..., POINTS_BEHIND:]).amax(3)
    distance = (POINTS_AHEAD + 1 - nearness) * routes.spacing[:, None, None]
    is_ahead = nearness > 0
    parts = [
        1.5 * sin,
        1.5 * (1 - cos),
        0.5 * (routes.pieces[:, :, _STATIONS] != NO_PIECE),
        0.5 * flags[..., _STATIONS].mT.flatten(2),
        is_ahead * _nearness(distance),
        is_ahead * _braking(distance, speed[..., None]),
        0.5 * routes.start_flags,
    ]
    if routes.signal is not None and routes.to_signal is not None:
        to_signal = routes.to_signal.relu()
        parts.append(signal_features(routes.signal, _nearness(to_signal), _braking(to_signal, speed)))
    return torch.cat(parts, 2)


def _nearness(distance: Tensor) -> Tensor:
    return (distance / -_FAR).exp()


def _braking(distance: Tensor, speed: Tensor) -> Tensor:
    """Return how hard a target must brake to stop within this distance, from 0 to 1."""
    return (speed.square() / (2 * _SPEED * distance + _SPEED * _NEAR)).tanh()


def _neighbour_features(view: View, offset: Tensor, direction: Tensor, speed: Tensor, horizon_s: float) -> Tensor:
    """Describe each neighbour from each route: [targets, routes, neighbours, channels].

    `offset` is in the route's coordinates, and `direction` is the route's there: both [targets, routes, neighbours, 2].
    """
    others = view.neighbours
    gap, aside = offset.unbind(-1)
    vectors = torch.stack([others.velocity, others.velocity - others.overall, others.facing])[:, :, None]
    (forward, speeding_up, facing_along), (sideways, _, facing_left) = along_and_left(vectors, direction)
    closing = forward - speed[..., None]
    half_lanes_aside = aside / _HALF_LANE_WIDTH
    in_lane = (-half_lanes_aside.square().clamp(max=30)).exp()
    leads = in_lane * gap.sigmoid()
    distance = gap.abs()
    reach = horizon_s * speed[..., None].abs() + _NEAR

    # Each function is applied to all of its inputs in one call.
    wide = asinh(torch.stack([gap / _FAR, aside / _FAR, closing, sideways, speeding_up]))
    wide_gap, wide_aside, wide_closing, wide_sideways, wide_speeding_up = wide
    urgency = 2 * closing / (distance + _LANE_WIDTH)
    near_gap, gap_in_reach, near_aside, urgency = torch.stack(
        [gap / _NEAR, gap / reach, aside / _LANE_WIDTH, urgency]
    ).tanh()
    unlike = (others.overall - view.velocity[:, None]) / _FINE_SPEED
    likeness = (-length(torch.stack([others.velocity, others.xy / _NEAR, unlike]))).exp()
    at_rest, close_by, keeps_pace = likeness[:, :, None].expand(-1, *gap.shape)
    parts = [
        wide_gap,
        near_gap,
        gap_in_reach,
        wide_aside,
        near_aside,
        in_lane,
        2 * leads * _nearness(distance),
        leads * urgency,
        forward / _SPEED,
        sideways / _SPEED,
        wide_closing / 2,
        wide_sideways / 2,
        wide_speeding_up,
        at_rest,
        close_by,
        keeps_pace,
        facing_along,
        facing_left,
    ]
    identity = others.identity.movedim(-1, 0)[:, :, None].expand(-1, *gap.shape)
    return torch.cat([torch.stack(parts), identity]).movedim(0, -1)
