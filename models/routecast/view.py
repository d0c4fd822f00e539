"""What each target sees, in a frame of its own: its past, its neighbours and its routes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from data.batch import Paths
from data.spec import steps_in
from models.motion import Motion, motion_of
from models.routecast.lane_graph import Lanes
from models.routecast.route_building import build_routes, headings_and_nearby_pieces
from models.routecast.route_search import Travellers
from models.routecast.routes import Routes
from models.routecast.settings import RoutecastSettings
from models.select import Choice, cheapest
from utils.geometry import frame_of, length, unit

_ACCELERATION = 2.2  # units a second squared, by which a target may outrun its present speed
_SHORTEST_REACH = 18.0  # in units
_PRESENT_S = 0.3  # an agent is a neighbour only if it was seen so recently
_DISTANCE_COST = 0.2  # of a neighbour's distance from the target, beside its distance from the target's way


class Neighbours(NamedTuple):
    """Each [targets, neighbours, ...]."""

    xy: Tensor
    velocity: Tensor  # recent
    overall: Tensor  # the velocity over the whole past
    facing: Tensor  # the measured heading, or zero
    identity: Tensor  # as in `Motion`, and then the share of the steps at which it was seen
    is_real: Tensor


class View(NamedTuple):
    """Lengths are in the model's unit."""

    past: Tensor  # [targets, steps, 2]
    seen: Tensor  # [targets, steps]
    velocity: Tensor  # [targets, 2]
    lost_s: Tensor  # [targets]: the time since it was last seen
    identity: Tensor  # [targets, channels]: as in `Motion`
    is_mirrored: Tensor  # [targets]
    neighbours: Neighbours
    routes: Routes


class Frames(NamedTuple):
    """`local @ frame.mT + anchor` is in the scene's frame."""

    anchor: Tensor  # [targets, 2]
    frame: Tensor  # [targets, 2, 2]
    has_heading: Tensor  # [targets]; False for one that has never moved and has nothing around it


def build_view(
    observed: Paths, kind: Tensor, ego: Tensor, lanes: Lanes, targets: Tensor, settings: RoutecastSettings
) -> tuple[View, Frames]:
    """targets: [targets, 2], the scene and the agent of each."""
    scene, agent = targets.unbind(1)
    everyone = motion_of(observed, kind, ego, settings.use_heading, settings.g_step_s)
    if not settings.use_focal:
        everyone = everyone._replace(identity=F.pad(everyone.identity[..., :-1], (0, 1)))
    motion = Motion(*(values[scene, agent] for values in everyone))
    reach_m = _reach_m(motion, settings)

    offsets = everyone.now[scene] - motion.now[:, None]  # [targets, agents, 2]
    is_other = torch.arange(kind.shape[1], device=kind.device) != agent[:, None]
    is_neighbour = _is_present(observed, settings)[scene] & is_other

    # Each target's frame. One that has no heading of its own, and no lane, faces the nearest agent.
    heading, nearby = headings_and_nearby_pieces(lanes, scene, motion, settings)
    nearest = cheapest(length(offsets), is_neighbour, 1)
    towards_nearest = unit(nearest.rows(everyone.now, scene)[:, 0] - motion.now) * nearest.real
    heading = torch.where(_is_direction(heading)[:, None], heading, towards_nearest)
    frames = _frames(motion.now, heading)
    to_view = frames.frame / settings.unit_m

    chosen = _choose_neighbours(offsets @ frames.frame, is_neighbour, reach_m, settings.n_agents)
    identity = torch.cat([everyone.identity, observed.valid.float().mean(2, keepdim=True)], 2)
    neighbours = Neighbours(
        xy=(chosen.rows(everyone.now, scene) - motion.now[:, None]) @ to_view,
        velocity=chosen.rows(everyone.velocity, scene) @ to_view,
        overall=chosen.rows(everyone.overall, scene) @ to_view,
        facing=chosen.rows(everyone.facing, scene) @ frames.frame,
        identity=chosen.rows(identity, scene),
        is_real=chosen.real,
    )
    travellers = Travellers(motion.now, heading, unit(motion.overall + heading), reach_m)
    view = View(
        past=motion.past @ to_view,
        seen=observed.valid[scene, agent],
        velocity=(motion.velocity[:, None] @ to_view)[:, 0],
        lost_s=(settings.g_obs_len - 1 - motion.last) * settings.g_step_s,
        identity=motion.identity,
        is_mirrored=torch.zeros_like(frames.has_heading),
        neighbours=neighbours,
        routes=build_routes(lanes, nearby, travellers, to_view, settings),
    )
    return view, frames


def _reach_m(motion: Motion, settings: RoutecastSettings) -> Tensor:
    """How far each target may get within the horizon."""
    steady_m = length(motion.velocity.detach()) * settings.horizon_s
    speeding_up_m = settings.unit_m * _ACCELERATION * settings.horizon_s**2 / 2
    return (steady_m + speeding_up_m).clamp_min(settings.unit_m * _SHORTEST_REACH)


def _is_direction(heading: Tensor) -> Tensor:
    """A heading is either a unit vector or zero."""
    return length(heading) > 0.5


def _frames(anchor: Tensor, heading: Tensor) -> Frames:
    has_heading = _is_direction(heading)
    x_axis = (torch.arange(2, device=heading.device) == 0).float()
    return Frames(anchor, frame_of(torch.where(has_heading[:, None], heading, x_axis)), has_heading)


def _is_present(observed: Paths, settings: RoutecastSettings) -> Tensor:
    """[scenes, agents]."""
    return observed.valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(2)


def _choose_neighbours(offsets: Tensor, is_neighbour: Tensor, reach_m: Tensor, count: int) -> Choice:
    """Those nearest to the target and to the way ahead of it. offsets: [targets, agents, 2], in its frame."""
    along, left = offsets.unbind(-1)
    off_the_way = torch.stack([(along - reach_m[:, None]).relu() + (-along).relu(), left], -1)
    return cheapest(length(off_the_way) + _DISTANCE_COST * length(offsets), is_neighbour, count)
