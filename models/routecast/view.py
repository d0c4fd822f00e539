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
from models.rows import rows_of
from models.select import Choice, cheapest
from utils.geometry import at_step, dot, frame_of, length, stack_last, unit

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

    offsets = rows_of(everyone.now, scene) - motion.now[:, None]  # [targets, agents, 2]
    distance_m = length(offsets)
    is_other = torch.arange(kind.shape[1], device=kind.device) != agent[:, None]
    is_neighbour = rows_of(_is_present(observed, settings), scene) & is_other

    heading, nearby = headings_and_nearby_pieces(lanes, scene, motion, settings)
    if not settings.use_heading:  # a measured heading is always there
        heading = _or_towards_nearest(heading, offsets, distance_m, is_neighbour)
    frames = _frames(motion.now, heading)
    to_view = frames.frame / settings.unit_m

    local = offsets @ frames.frame
    chosen = _choose_neighbours(local, distance_m, is_neighbour, reach_m, settings.n_agents)
    share_seen = observed.valid.float().mean(2, keepdim=True)
    table = torch.cat([everyone.velocity, everyone.overall, everyone.facing, everyone.identity, share_seen], 2)
    velocity, overall, facing, identity = chosen.rows(table, scene).tensor_split([2, 4, 6], 2)
    neighbours = Neighbours(
        xy=local.gather(1, chosen.item[..., None].expand(-1, -1, 2)) / settings.unit_m,
        velocity=velocity @ to_view,
        overall=overall @ to_view,
        facing=facing @ frames.frame,
        identity=identity,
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


def _or_towards_nearest(heading: Tensor, offsets: Tensor, distance_m: Tensor, is_neighbour: Tensor) -> Tensor:
    """A target that has no heading of its own, and no lane, faces the nearest agent."""
    nearest = cheapest(distance_m, is_neighbour, 1)
    towards_nearest = unit(at_step(offsets, nearest.item[:, 0])) * nearest.real
    return torch.where(_is_direction(heading)[:, None], heading, towards_nearest)


def _is_direction(heading: Tensor) -> Tensor:
    """A heading is either a unit vector or zero."""
    return dot(heading, heading) > 0.25


def _frames(anchor: Tensor, heading: Tensor) -> Frames:
    has_heading = _is_direction(heading)
    x_axis = torch.eye(2, device=heading.device)[0]
    return Frames(anchor, frame_of(torch.where(has_heading[:, None], heading, x_axis)), has_heading)


def _is_present(observed: Paths, settings: RoutecastSettings) -> Tensor:
    """[scenes, agents]."""
    return observed.valid[:, :, -steps_in(_PRESENT_S, settings.g_step_s) :].any(2)


def _choose_neighbours(local: Tensor, distance_m: Tensor, is_neighbour: Tensor, reach_m: Tensor, count: int) -> Choice:
    """Those nearest to the target and to the way ahead of it. local: [targets, agents, 2], in its frame."""
    along, left = local.unbind(-1)
    beyond = along - along.relu().minimum(reach_m[:, None])  # either end of the way
    off_the_way_m = length(stack_last([beyond, left]))
    return cheapest(off_the_way_m.add(distance_m, alpha=_DISTANCE_COST), is_neighbour, count)
